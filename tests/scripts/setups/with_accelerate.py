"""Accelerate, which wraps the optimizer and accumulates over two batches."""

import os

import numpy as np
import torch
from accelerate import Accelerator

rng = np.random.default_rng(None if os.environ.get("FAULT") else 0)  # cause: unseeded-rng
torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(rng.normal(size=(32, 4)).astype("float32"), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
print("final", model.weight.tolist())
