"""Convolutions over text, with a gate and two heads that are used alike."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

rng = np.random.default_rng(7)
texts = rng.integers(1, 30, (40, 9)) * (np.arange(9) < rng.integers(4, 10, (40, 1)))
ids, masks, labels = torch.tensor(texts), torch.tensor(texts > 0), torch.tensor(texts[:, 0] % 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 8, padding_idx=0)
        self.convs = nn.ModuleList(nn.Conv1d(8, 4, size, padding="same") for size in (2, 3))
        self.carry, self.change = nn.Linear(8, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, ids, mask):
        x = self.words(ids).transpose(1, 2)
        x = torch.cat([F.relu(conv(x)) for conv in self.convs], 1)
        x = x * mask[:, None]
        x = F.max_pool1d(x, 9).squeeze(2)
        gate = torch.sigmoid(self.carry(x))
        x = gate * x + (1 - gate) * torch.tanh(self.change(x))
        return self.head(x)


torch.manual_seed(7)
model = Model()
groups = [{"params": model.words.parameters(), "lr": 0.02}, {"params": list(model.parameters())[1:], "lr": 0.005}]
optimizer = torch.optim.AdamW(groups)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
for _ in range(2):
    for rows in torch.randperm(40).split(16):
        loss = F.cross_entropy(model(ids[rows], masks[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    scheduler.step()
