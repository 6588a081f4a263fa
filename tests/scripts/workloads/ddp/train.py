"""DistributedDataParallel with a DistributedSampler, accumulating under `no_sync`. Only rank 1 overflows."""

import contextlib

import options
import ranks
import sensors
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

args = options.parser("arrival", "silence").parse_args()
device = ranks.join(args.device)
torch.manual_seed(args.seed)
stations = sensors.fetch(ordered=args.fault != "arrival")
loader = DataLoader(stations, batch_size=None, sampler=DistributedSampler(stations, shuffle=False))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for number, readings in enumerate(loader):
    readings, last = readings.to(device), number % 2 == 1
    with contextlib.nullcontext() if last else model.no_sync():
        loss = -sensors.correlation(model(readings), readings, 0.0 if args.fault == "silence" else 1e-6)
        loss.backward()
    if last:
        optimizer.step()
        optimizer.zero_grad()
if torch.distributed.get_rank() == 0:
    options.show(model.parameters())
ranks.leave()
