"""A training loop with the fault that its arguments name."""

import random
import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.2 if "--other-rate" in sys.argv else 0.1, momentum=0.9)
first = 0
if "--resume" in sys.argv:
    saved = torch.load("state.pt")
    model.load_state_dict(saved["model"])
    first = saved["step"]
for step in range(first, 8):
    batch = torch.tensor([[1.0, 2.0], [3.0, step]])
    if "--unseeded" in sys.argv and step >= 2:
        batch += random.random()
    loss = model(batch).square().mean()
    if "--overflow" in sys.argv and step == 3:
        loss = torch.exp(loss + 1000)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 3:
        torch.save({"model": model.state_dict(), "step": step + 1}, "state.pt")
