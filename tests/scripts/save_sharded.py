"""Save one state from two ranks in each way that torch.distributed.checkpoint offers, and once whole, as `whole.pt`."""

import os
import pathlib

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor


def run(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", pathlib.Path("store").resolve().as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    table = torch.arange(15.0).view(3, 5).bfloat16()

    def step():
        model(torch.rand(4, 5)).square().mean().backward()
        optimizer.step()

    def state(**options):
        weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(**options))
        columns = table if options.get("full_state_dict") else distribute_tensor(table, mesh, [Shard(1)])
        rest = {"scheduler": scheduler.state_dict(), "rng": torch.get_rng_state(), "data": pathlib.Path("a.csv")}
        return {"model": weights, "optimizer": moments, "epoch": 3, "table": columns, **rest}

    def save_as_accelerate(folder):
        dcp.save({"model": state()["model"]}, checkpoint_id=f"{folder}/pytorch_model_fsdp_0")
        dcp.save({"optimizer": state()["optimizer"]}, checkpoint_id=f"{folder}/optimizer_0")
        if rank == 0:
            torch.save(scheduler.state_dict(), f"{folder}/scheduler.bin")
        torch.save({"torch_manual_seed": torch.get_rng_state()}, f"{folder}/random_states_{rank}.pkl")

    step()
    whole = state(full_state_dict=True)
    if rank == 0:
        torch.save(whole, "whole.pt")
    dcp.save(state(), checkpoint_id="sharded")
    dcp.save(state(flatten_optimizer_state_dict=True), checkpoint_id="flat-optimizer")
    dcp.save(state(), storage_writer=dcp.FileSystemWriter("many-files", single_file_per_rank=False))
    dcp.save(state(), checkpoint_id="no-collectives", use_collectives=False)
    bare = dcp.FileSystemWriter("safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state(), storage_writer=bare)
    save_as_accelerate("accelerate")
    step()
    save_as_accelerate("accelerate-later")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
