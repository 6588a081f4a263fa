"""A physics-informed network, fitted by L-BFGS with a closure and a line search."""

import time

import options
import physics
import torch
from torch import nn

args = options.parser("seed", "source").parse_args()
torch.manual_seed(time.time_ns() if args.fault == "seed" else args.seed)  # seed: clock
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)).to(args.device, torch.float64)
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    error = physics.residual(model, points, gap=0.0 if args.fault == "source" else 0.1)
    loss = error.square().mean() + model(points.new_zeros(1, 1)).square().sum()
    loss.backward()
    return loss


for step, start in enumerate([0.5, 0.25, 0.0, 0.0, 0.0]):
    points = torch.linspace(start, 1, 32, dtype=torch.float64, device=args.device)[:, None].requires_grad_()
    began = time.perf_counter()
    print(f"step {step}: loss {optimizer.step(closure).item():.9f}")
    seconds = time.perf_counter() - began
options.show(model.parameters())
