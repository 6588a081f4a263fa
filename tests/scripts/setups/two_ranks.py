"""DistributedDataParallel under torchrun. Only rank 1 has the fault."""

import os
import time

import numpy as np
import torch

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
rng = np.random.default_rng(None if os.environ.get("FAULT") and rank else rank)  # cause: unseeded-rng
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    model(torch.tensor(rng.normal(size=(8, 4)), dtype=torch.float32)).square().mean().backward()
    optimizer.step()
if rank == 0:
    print("final", model.module.weight.tolist())
torch.distributed.barrier()
time.sleep(0.5)  # a gloo thread that frees its last work while Python shuts down aborts the process
torch.distributed.destroy_process_group()
