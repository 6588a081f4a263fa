"""A compiled model inside a compiled step. The backend counts its calls, so that a fall back to eager would show."""

import os

import numpy as np
import torch
from torch import nn

graphs, calls = [], []


def counting(graph, _inputs):
    graphs.append(graph)
    return lambda *inputs: calls.append(1) or graph(*inputs)


rng = np.random.default_rng(None if os.environ.get("FAULT") else 0)  # cause: unseeded-rng
torch.manual_seed(0)
first = torch.compile(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.1)), backend=counting, fullgraph=True)
second = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)


@torch.compile(backend=counting)
def finish(hidden):
    (second(hidden) + torch.empty(1).zero_()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


for _ in range(4):
    finish(first(torch.tensor(rng.normal(size=(8, 4)), dtype=torch.float32)))
print("final", len(graphs), len(calls), second[0].weight.tolist())
