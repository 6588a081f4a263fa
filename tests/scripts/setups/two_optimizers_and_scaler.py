"""A GAN under GradScaler, which skips one update, with a subclassed optimizer."""

import os

import numpy as np
import torch
from torch import nn


class Logged(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


rng = np.random.default_rng(None if os.environ.get("FAULT") else 0)  # cause: unseeded-rng
torch.manual_seed(0)
maker, judge = nn.Linear(2, 4), nn.Linear(4, 1)
optimizers = torch.optim.Adam(maker.parameters()), Logged(judge.parameters())
scaler = torch.amp.GradScaler("cpu")
for turn in range(6):
    optimizer = optimizers[turn % 2]
    optimizer.zero_grad()
    with torch.autocast("cpu"):
        score = judge(maker(torch.tensor(rng.normal(size=(8, 2)), dtype=torch.float32))).float().mean()
    scaler.scale(score * (float("inf") if turn == 3 else (-1) ** turn)).backward()
    scaler.step(optimizer)
    scaler.update()
print("final", scaler.get_scale(), maker.weight.tolist(), judge.weight.tolist())
