"""A small ReLU network. In bfloat16 one of its units tips over at step 13, and the gradient jumps."""

import sys

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(8)
model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 10))
batches, labels = torch.randn(20, 4, 6), torch.randint(10, (20, 4))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for rows, classes in zip(batches, labels, strict=True):
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in sys.argv):
        scores = model(rows)
    nn.functional.cross_entropy(scores.float(), classes).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
