"""Join and leave torchrun's group."""

import os
import time

import torch


def join(kind):
    """This rank's device. Ranks that must share a GPU talk through gloo, since NCCL refuses them."""
    gpus = torch.cuda.device_count() if kind == "cuda" else 0
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device(kind)
    if gpus:
        torch.cuda.set_device(device)
    torch.distributed.init_process_group("nccl" if gpus >= int(os.environ["WORLD_SIZE"]) else "gloo")
    return device


def leave():
    torch.distributed.barrier()
    time.sleep(0.5)  # a gloo thread that frees its last work while Python shuts down aborts the process
    torch.distributed.destroy_process_group()
