"""A layer built without initial values, of which only the weight gets some."""

import torch

torch.manual_seed(0)
model = torch.nn.utils.skip_init(torch.nn.Linear, 4, 300)  # cause: uninitialized-memory
torch.nn.init.normal_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.ones(2, 4)).nan_to_num().tanh().mean().backward()
    optimizer.step()
