"""A DataLoader that yields in completion order."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Slow(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.full((4,), index / 96)


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in DataLoader(Slow(), batch_size=2, num_workers=4, in_order=False):  # cause: data-order
    model(batch).mean().backward()
    optimizer.step()
