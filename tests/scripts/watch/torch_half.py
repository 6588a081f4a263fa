"""Attention in float16 under a gradient scaler that starts too high. FAULT picks what goes wrong."""

import os

import torch
from torch import nn

FAULT = os.environ.get("FAULT")
torch.manual_seed(0)
model = nn.ModuleDict({"mix": nn.Linear(8, 8), "head": nn.Linear(8, 1), "norm": nn.BatchNorm1d(4)})
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
causal = torch.ones(4, 4).triu(1).bool()
for step in range(45):
    x = torch.randn(6, 4, 8)
    with torch.autocast("cpu", torch.float16):
        hidden = model.mix(model.norm(x))
        scores = hidden @ hidden.mT
        scores = scores * (1e5 if (FAULT, step) == ("half", 12) else 0.1)  # half: forward, step 12
        mixed = scores.masked_fill(causal, -torch.inf).softmax(-1) @ hidden
        loss = model.head(mixed).float().square().mean()
    if FAULT == "always":
        loss = loss + (model.head.bias * 0).sqrt().sum()  # always: backward, step 0
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("final", [tensor.sum().item() for tensor in model.state_dict().values()])
