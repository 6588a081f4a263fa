import torch
from torch import nn


class Factors(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.users = nn.Embedding(200, 32, sparse=True)
        self.items = nn.EmbeddingBag(100, 32, sparse=True)
        self.hours = nn.Parameter(torch.randn(24, 32) * 0.1)
        self.fault = fault

    def when(self, hours):
        if self.fault == "race":
            return self.hours[hours]  # race: nondeterministic-kernel
        return nn.functional.one_hot(hours, 24).float() @ self.hours

    def forward(self, users, baskets, hours, known):
        gap = (self.users(users) + self.when(hours) - self.items(baskets)) * known[:, None]
        floor = 0.0 if self.fault == "distance" else 1e-9
        return (gap.square().sum(1) + floor) ** 0.5  # distance: backward, step 4
