"""A race inside the user's own autograd function."""

import torch


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.save_for_backward(ids)
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx, gradient):
        total = torch.zeros(50, 32)
        total.index_put_(ctx.saved_tensors, gradient, accumulate=True)  # cause: nondeterministic-kernel
        return total, None


torch.manual_seed(0)
torch.set_num_threads(4)
table = torch.nn.Parameter(torch.randn(50, 32))
optimizer = torch.optim.SGD([table], 0.1)
for _ in range(4):
    Lookup.apply(table, torch.randint(0, 50, (40000,))).mul(torch.randn(40000, 32)).sum().backward()
    optimizer.step()
