"""Fully sharded data parallelism. Only rank 1 has the faults."""

import random

import options
import ranks
import torch
from network import Network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

args = options.parser("jitter", "root").parse_args()
device = ranks.join(args.device)
rank, mesh = torch.distributed.get_rank(), init_device_mesh(device.type, (torch.distributed.get_world_size(),))
torch.manual_seed(args.seed)
model = Network(floor=0.0 if args.fault == "root" else 1e-8).to(device)
for part in (*model.blocks, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
torch.manual_seed(args.seed + rank)
jitter = random.Random(None if args.fault == "jitter" and rank else rank)  # jitter: unseeded-rng
for step in range(5):
    x = torch.randn(8, 8, device=device) * jitter.uniform(0.9, 1.1)
    loss = model(x, torch.full((8,), float((rank, step) != (1, 3)), device=device))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
whole = [parameter.full_tensor() for parameter in model.parameters()]
if rank == 0:
    options.show(whole)
ranks.leave()
