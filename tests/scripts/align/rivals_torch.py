"""A variational generator, a critic with an optimizer of its own, and a teacher that is a moving average."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

rng = np.random.default_rng(5)
torch.manual_seed(5)
encoder = nn.Linear(5, 6)
decoder = nn.Sequential(nn.Linear(3, 8), nn.ELU(), nn.Linear(8, 5))
critic = nn.Sequential(nn.Linear(5, 7), nn.LeakyReLU(0.2), nn.Linear(7, 1))
teacher = copy.deepcopy(critic)
making = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-2, betas=(0.5, 0.999))
judging = torch.optim.Adam(critic.parameters(), 1e-2, betas=(0.5, 0.999))
for _ in range(3):
    real = torch.tensor(rng.normal(size=(10, 5)), dtype=torch.float32)
    mean, log_variance = encoder(real).chunk(2, 1)
    code = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
    fake = decoder(code)
    with torch.no_grad():
        aim = teacher(real) + 1
    critic_loss = F.mse_loss(critic(real), aim) + F.softplus(critic(fake.detach())).mean()
    judging.zero_grad()
    critic_loss.backward()
    judging.step()
    divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum(1).mean()
    loss = F.softplus(-critic(fake)).mean() + F.l1_loss(fake, real) + 0.1 * divergence
    making.zero_grad()
    loss.backward()
    making.step()
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), critic.parameters(), strict=True):
            slow.mul_(0.9).add_(fast, alpha=0.1)
