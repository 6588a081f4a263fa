"""Activation checkpointing, reentrant and not, around attention with dropout."""

import numpy as np
import options
import torch
from blocks import Tower

args = options.parser("depth", "angle").parse_args()
torch.manual_seed(args.seed)
if args.fault != "depth":
    np.random.seed(args.seed)
model = Tower(margin=0.0 if args.fault == "angle" else 1e-3).to(args.device)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for step, gain in enumerate([0.1, 0.1, 0.1, 20.0, 0.1, 0.1]):
    x, y = torch.randn(8, 6, 4, device=args.device), torch.randint(3, (8,), device=args.device)
    loss = torch.nn.functional.cross_entropy(model(x, gain), y)
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    print(f"step {step}: loss {loss.item():.6f}")
options.show(model.parameters())
