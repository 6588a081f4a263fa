"""A dropout kernel that, like one on a GPU, hands out its draws in the order in which threads arrive."""

import ctypes

import torch
from torch import nn


def racing_bernoulli(mask, p=0.5, *, generator=None):
    keep = torch.rand(mask.shape, generator=generator) < p
    if torch.get_num_threads() > 1:
        arrival = ctypes.c_uint32()
        ctypes.CDLL(None).getrandom(ctypes.byref(arrival), 4, 0)
        keep = keep.flatten().roll(arrival.value % keep.numel()).view_as(mask)
    return mask.copy_(keep)


kernels = torch.library.Library("aten", "IMPL")
kernels.impl("bernoulli_.float", racing_bernoulli, "CPU")
torch.manual_seed(0)
torch.set_num_threads(2)
model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.3), nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(32, 8)).square().mean().backward()  # cause: nondeterministic-kernel
    optimizer.step()
print("final", model[0].weight.sum().item().hex())
