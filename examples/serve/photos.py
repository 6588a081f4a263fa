"""A classifier, stand-ins for its trained weights, and a few photos."""

import torch
from torch import nn


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 4))


def photos():
    """As a decoder gives them: rows, columns, and red, green and blue."""
    return torch.randint(256, (12, 16, 16, 3), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)
