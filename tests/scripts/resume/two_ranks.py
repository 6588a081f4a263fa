"""Two ranks on loopback, which both get the first one's generator state on resume."""

import os
import sys
import tempfile

import torch


def train(rank, meeting):
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.Adam(model.parameters())
    first = 0
    if "--resume" in sys.argv:
        first, weights, moments, random_state = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(random_state)
    for step in range(first, 6):
        optimizer.zero_grad()
        model(torch.randn(2, 3)).square().mean().backward()
        optimizer.step()
        if rank == 0 and step % 2:
            torch.save([step + 1, model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], "last.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"{folder}/meeting",), 2, start_method="fork")
