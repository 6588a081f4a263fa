"""Write the checkpoints in this folder: one step of one model on two ranks, in each ZeRO stage.

Stage 0 splits nothing, so it shows what the others must join to. DeepSpeed is no dependency, so the files are kept.
They were made with DeepSpeed 0.20.4, in this folder: DS_ACCELERATOR=cpu python make.py
"""

import os
from pathlib import Path

import deepspeed
import torch


def build():
    """It has tied and frozen weights, a buffer, two groups, and sizes that two ranks cannot share evenly."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in ((5, 3), (3, 3), (3, 3), (3, 1))))
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    model.register_buffer("offset", torch.rand(2))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, vectors = ([parameter for parameter in trained if parameter.ndim == axes] for axes in (2, 1))
    return model, torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}])


def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29878", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo")
    for stage in range(4):
        model, optimizer = build()
        zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 8}
        config = {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0, "zero_optimization": zero}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(torch.arange(15.0).view(3, 5)).square().mean())
        engine.step()
        engine.save_checkpoint(f"stage{stage}")
        engine.destroy()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    for script in Path().glob("stage*/*.py"):
        script.unlink()
