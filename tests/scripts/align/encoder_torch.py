"""A text classifier on the library's Transformer."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, LENGTH = 30, 16, 7
angles = np.arange(LENGTH)[:, None] / 10000 ** (np.arange(0, WIDTH, 2) / WIDTH)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH, padding_idx=0)
        self.kinds = nn.Embedding(2, WIDTH)
        self.register_buffer("waves", torch.tensor(np.stack([np.sin(angles), np.cos(angles)], -1)).flatten(1).float())
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.pooler = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, ids):
        x = self.words(ids) * math.sqrt(WIDTH)
        x = x + self.waves + self.kinds((ids > 15).long())
        x = self.encoder(x.transpose(0, 1), src_key_padding_mask=ids == 0).transpose(0, 1)
        pooled = x.masked_fill((ids == 0)[..., None], -1e9).max(1).values
        pooled = torch.tanh(self.pooler(pooled))
        return self.head(pooled)


torch.manual_seed(1)
rng, model = np.random.default_rng(1), Model()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(3):
    ids = rng.integers(1, VOCAB, (8, LENGTH)) * (np.arange(LENGTH) < rng.integers(3, LENGTH + 1, (8, 1)))
    loss = F.cross_entropy(model(torch.tensor(ids)), torch.tensor(ids[:, 0] % 3), label_smoothing=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
