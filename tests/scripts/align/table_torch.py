"""A small network on a table, whose loss, optimizer and schedule the pairs exchange."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

rng = np.random.default_rng(4)
features = rng.normal(size=(64, 6)).astype("float32")
targets = (2 * np.sin(features[:, :4]) + features[:, 2:]).astype("float32")
torch.manual_seed(4)
body = nn.Sequential(nn.Linear(6, 12), nn.SiLU(), nn.Dropout(0.2), nn.Linear(12, 12), nn.Tanh())
head = nn.Linear(12, 4)
parameters = [*body.parameters(), *head.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
for step in range(8):
    if step % 4 == 0:
        order = np.arange(64)
    rows = order[step % 4 * 16 :][:16]
    x, y = torch.from_numpy(features[rows]), torch.from_numpy(targets[rows])
    hidden = body(x)
    out = head(hidden)
    loss = F.mse_loss(out, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
