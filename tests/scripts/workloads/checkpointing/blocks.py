import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, margin):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True)
        self.mix, self.margin = nn.Linear(16, 16), margin

    def forward(self, x, gain):
        x = x + self.attention(x, x, x, need_weights=False)[0]
        cosine = (gain * self.mix(x)).tanh() * (1 - self.margin)
        return x + torch.acos(cosine)  # angle: backward, step 3


class Tower(nn.Module):
    """Stochastic depth over blocks that are recomputed, in both of torch's ways."""

    def __init__(self, margin):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 16), nn.Linear(16, 3)
        self.blocks = nn.ModuleList(Block(margin) for _ in range(4))

    def forward(self, x, gain):
        x = self.stem(x)
        for number, block in enumerate(self.blocks):
            share = np.random.uniform(0.5, 1)  # depth: unseeded-rng
            x = torch.lerp(x, checkpoint(block, x, gain, use_reentrant=number % 2 == 1), share)
        return self.head(x.mean(1))
