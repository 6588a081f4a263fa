import torch
from torch import nn


class Styles(nn.Module):
    """Adds the mean of many learnt vectors."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(50, 16))

    def forward(self, hidden):
        chosen = torch.randint(50, (len(hidden), 1024), device=hidden.device)
        return hidden + self.table[chosen].mean(1)  # race: nondeterministic-kernel


def generator(styled):
    first = nn.Linear(4, 16), Styles() if styled else nn.Identity()
    return nn.Sequential(*first, nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


def critic():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(0.2), nn.Linear(16, 1))


def initialise(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight.data, 0, 0.2)


def gradient_penalty(critic, real, fake, keep, eps):
    share = torch.rand(len(real), 1, device=real.device)
    between = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad((critic(between) * keep).sum(), between, create_graph=True)
    length = (slope.square().sum(1) + eps).sqrt()  # penalty: backward, step 4
    return (length - 1).square().mean()
