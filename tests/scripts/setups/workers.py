"""One epoch on forked workers, and one on spawned ones."""

import os

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self, seeded):
        self.seeded = seeded

    def __len__(self):
        return 8

    def __getitem__(self, index):
        rng = np.random.default_rng(index if self.seeded else None)  # cause: unseeded-rng
        return torch.rand(4) + float(rng.random())


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for method, workers in (("fork", 2), ("spawn", 1)):
        data = Noisy(seeded=method == "fork" or not os.environ.get("FAULT"))
        for batch in DataLoader(data, batch_size=4, num_workers=workers, multiprocessing_context=method):
            model(batch).square().mean().backward()
            optimizer.step()
    print("final", model.weight.tolist())
