"""It evaluates without `eval()` and `no_grad`, on samples from a reseeded generator, and has a scheduler of its own.

Its checkpoint holds no generator and no scheduler.
"""

import sys

import numpy
import torch
from torch import nn


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 8 for rate in self.base_lrs]


def draw():
    return torch.from_numpy(numpy.random.rand(4, 6)).float()


def evaluate():
    numpy.random.seed(0)
    return sum(model(draw()).square().mean().item() for _ in range(3))


torch.manual_seed(0)
numpy.random.seed(0)
model = nn.Linear(6, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = WarmUp(optimizer)
first = 0
if "--resume" in sys.argv:
    checkpoint = torch.load("last.pt", weights_only=False)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    first = checkpoint["done"]
for step in range(first, 4):
    optimizer.zero_grad()
    model(draw()).square().mean().backward()
    optimizer.step()
    scheduler.step()
    if step == 1:
        print(evaluate())
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": step + 1}, "last.pt")
