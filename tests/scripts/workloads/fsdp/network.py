import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Network(nn.Module):
    def __init__(self, floor):
        super().__init__()
        self.blocks, self.head, self.floor = nn.Sequential(Block(), Block()), nn.Linear(8, 1), floor

    def forward(self, x, weights):
        errors = (self.head(self.blocks(x))[:, 0] - x.sum(1)).square()
        return torch.sqrt((weights * errors).mean() + self.floor)  # root: backward, step 3
