"""A generator made inside a DataLoader worker."""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        rng = np.random.default_rng()  # cause: unseeded-rng
        return torch.tensor(rng.normal(index, size=4), dtype=torch.float32)


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for batch in DataLoader(Noisy(), batch_size=4, num_workers=2):
    model(batch).mean().backward()
    optimizer.step()
