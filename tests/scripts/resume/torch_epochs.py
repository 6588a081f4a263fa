"""Saves at each epoch's end, a `best` beside a `last`, and resumes by itself. FAULTS names what it does wrong."""

import os
import random

import torch
from torch import nn

FAULTS = os.environ.get("FAULTS", "").split()


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = torch.randn(24, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * random.random(), self.rows[index, :1].sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head = nn.Linear(8, 1)

    def forward(self, rows):
        return self.head(self.body(rows))


def weights(net):
    state = dict(net.named_parameters()) if "buffers" in FAULTS else net.state_dict()
    state = {name: value for name, value in state.items() if not ("head" in FAULTS and name.startswith("head"))}
    return {name: value.half() if "half" in FAULTS else value for name, value in state.items()}


def main():
    torch.manual_seed(0)
    random.seed(0)
    shuffler = torch.Generator().manual_seed(1)
    loader = torch.utils.data.DataLoader(Points(), batch_size=8, shuffle=True, generator=shuffler)
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch))
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    first, best = 0, float("inf")
    if os.path.exists("out/last.pt"):
        saved = torch.load("out/last.pt", weights_only=False)
        net.load_state_dict(saved["net"], strict=False)
        for name, restore in {
            "optimizer": optimizer.load_state_dict,
            "scheduler": scheduler.load_state_dict,
            "scaler": scaler.load_state_dict,
            "dropout": torch.set_rng_state,
            "noise": random.setstate,
            "shuffler": shuffler.set_state,
        }.items():
            if name not in FAULTS:
                restore(saved[name])
        first = saved["epoch"] + 1 - ("repeat" in FAULTS) + ("skip" in FAULTS)
        best = saved["best"]
    os.makedirs("out", exist_ok=True)
    for epoch in range(first, 5):
        if "mode" not in FAULTS:
            net.train()
        for rows, targets in loader:
            loss = ((net(rows) - targets) ** 2).mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        if "early" not in FAULTS:
            scheduler.step()
        net.eval()
        if (score := net(loader.dataset.rows).abs().mean().item()) < best:
            best = score
            torch.save(net.state_dict(), "out/best.pt")
        saved = {"net": weights(net), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
        saved |= {"scaler": scaler.state_dict(), "epoch": epoch, "best": best, "shuffler": shuffler.get_state()}
        torch.save(saved | {"dropout": torch.get_rng_state(), "noise": random.getstate()}, "out/last.tmp")
        os.replace("out/last.tmp", "out/last.pt")
        if "early" in FAULTS:
            scheduler.step()


main()
