"""A persistent worker augments the samples with a module. No checkpoint holds its generator, or the scheduler."""

import sys

import torch
from torch import nn


class Noisy(torch.utils.data.Dataset):
    transform = nn.Dropout(0.5)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(torch.full([6], index / 8 + 1))


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 8 for rate in self.base_lrs]


torch.manual_seed(0)
loader = torch.utils.data.DataLoader(Noisy(), batch_size=4, num_workers=1, persistent_workers=True)
model = nn.Linear(6, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scheduler = WarmUp(optimizer)
first = 0
if "--resume" in sys.argv:
    first, weights, settings = torch.load("last.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(settings)
for epoch in range(first, 2):
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        scheduler.step()
    torch.save([epoch + 1, model.state_dict(), optimizer.state_dict()], "last.pt")
