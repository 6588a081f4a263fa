"""A GAN in float16 that keeps both optimizers, with loader workers, and forgets its scaler."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(12, 2) * 4, batch_size=4, shuffle=True, num_workers=1)
maker, judge = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
parts = [maker, judge, torch.optim.Adam(maker.parameters()), torch.optim.Adam(judge.parameters())]
scaler = torch.amp.GradScaler("cpu", init_scale=2**18)
first = 0
if "--resume" in sys.argv:
    first, random_state, *states = torch.load("gan.pt")
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(random_state)
for epoch in range(first, 4):
    for real in loader:
        for optimizer, sign in zip(parts[2:], (1, -1), strict=True):
            with torch.autocast("cpu", torch.float16):
                loss = sign * (judge(real) - judge(maker(torch.randn(4, 2)))).float().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        scaler.update()
    torch.save([epoch + 1, torch.get_rng_state(), *(part.state_dict() for part in parts)], "gan.pt")
