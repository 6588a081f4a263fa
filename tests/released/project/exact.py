"""All its numbers are small multiples of 1/8. Nothing is rounded, so every processor computes the same bits."""

import sys

import torch

rate = 0.25 if "--faster" in sys.argv else 0.125
model = torch.nn.Linear(2, 1)
model.load_state_dict({"weight": torch.tensor([[40.0, 50.0]]), "bias": torch.tensor([60.0])})
optimizer = torch.optim.SGD(model.parameters(), rate)
for step in range(4):
    loss = model(torch.tensor([[1.0, 2.0], [3.0, 4.0]]) + step).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
