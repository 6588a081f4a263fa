"""Two recurrent layers under an attention pooling."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(25, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 4, 2, bidirectional=True, batch_first=True, dropout=0.2)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.query = nn.Parameter(torch.randn(8))
        self.head = nn.Linear(16, 1)

    def forward(self, ids):
        states, _ = self.lstm(self.words(ids))
        _, last = self.gru(states)
        weights = (states @ self.query).masked_fill(ids == 0, -1e9).softmax(1)
        pooled = torch.einsum("bt,btd->bd", weights, states)
        return self.head(torch.cat([pooled, last[0]], 1)).squeeze(1)


torch.manual_seed(3)
rng, model = np.random.default_rng(3), Model()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(3):
    ids = rng.integers(1, 25, (6, 5)) * (np.arange(5) < rng.integers(2, 6, (6, 1)))
    loss = F.binary_cross_entropy_with_logits(model(torch.tensor(ids)), torch.tensor(ids[:, 0] % 2).float())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.02)
    optimizer.step()
