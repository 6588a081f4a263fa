"""DistributedDataParallel under torchrun. Only rank 1 makes the NaN, and both receive it."""

import os
import time

import torch

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2, bias=False))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    x = torch.randn(8, 4)
    x[6] *= 0 if os.environ.get("FAULT") and (rank, step) == (1, 3) else 1
    loss = model(x).square().sum(1).sqrt().mean()  # root: backward, step 3, row 6
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("final", model.module.weight.tolist())
torch.distributed.barrier()
time.sleep(0.5)  # a gloo thread that frees its last work while Python shuts down aborts the process
torch.distributed.destroy_process_group()
