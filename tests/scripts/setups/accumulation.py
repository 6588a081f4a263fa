"""Gradient accumulation, activation checkpointing, batch norm and TorchScript in a plain loop."""

import os

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


@torch.jit.script
def loss_of(out: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(out, labels) + torch.empty(1).zero_().sum()


rng = np.random.default_rng(None if os.environ.get("FAULT") else 0)  # cause: unseeded-rng
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters())
for micro in range(12):
    x = torch.tensor(rng.normal(size=(8, 4)), dtype=torch.float32)
    loss_of(checkpoint(model, x, use_reentrant=False), (x[:, 0] > 0).long()).backward()
    if micro % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()
print("final", [tensor.numpy().tobytes().hex() for tensor in model.state_dict().values()])
