"""An iterable data set over shards, read by two workers."""

import tempfile

import options
import shards
import torch
from torch import nn


def main(args, folder):
    torch.manual_seed(args.seed)
    shards.export(folder, args.seed)
    loader = torch.utils.data.DataLoader(shards.Clicks(folder, args.fault), batch_size=8, num_workers=2)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1), nn.Flatten(0)).to(args.device)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05)
    for step, (features, spend) in enumerate(loader):
        loss = nn.functional.mse_loss(model(features.to(args.device)), spend.to(args.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.6f}")
    options.show(model.parameters())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(options.parser("listing", "ratio").parse_args(), scratch)
