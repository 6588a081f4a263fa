"""Saves within epochs of a shuffled loader, with a hand-made warm-up and a target network. FAULTS as elsewhere."""

import copy
import itertools
import os
import sys

import torch
from torch import nn

FAULTS = os.environ.get("FAULTS", "").split()
torch.manual_seed(0)
rows = torch.utils.data.TensorDataset(torch.randn(22, 4), torch.randint(3, (22,)))
loader = torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True)
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
teacher = copy.deepcopy(net).eval()
optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
criterion = nn.CrossEntropyLoss()

first, done, updates, saved = 0, 0, 0, None
if "--resume" in sys.argv:
    saved = torch.load("state.pt")
    net.load_state_dict(saved["net"], assign="assign" in FAULTS)
    if "teacher" not in FAULTS:
        teacher.load_state_dict(saved["teacher"])
    if "optimizer" not in FAULTS:
        optimizer.load_state_dict(saved["optimizer"])
    first, done, updates = saved["epoch"], saved["done"], 0 if "warm-up" in FAULTS else saved["updates"]
    torch.set_rng_state(saved["rng" if {"restart", "reshuffle"} & set(FAULTS) else "epoch_rng"])

for epoch in range(first, 3):
    epoch_rng = torch.get_rng_state()
    done = 0 if "restart" in FAULTS else done
    batches = enumerate(loader)
    list(itertools.islice(batches, done))
    if saved and not {"restart", "reshuffle"} & set(FAULTS):
        torch.set_rng_state(saved["rng"])
    done, saved = 0, None
    for index, (features, labels) in batches:
        updates += 1
        optimizer.param_groups[0]["lr"] = 0.1 * min(1, updates / 10)
        with torch.no_grad():
            soft = teacher(features)
        logits = net(features)
        loss = criterion(logits, labels) + (logits - soft).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for slow, fast in zip(teacher.parameters(), net.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
        if (epoch * len(loader) + index + 1) % 4 == 0:
            state = {"net": net.state_dict(), "teacher": teacher.state_dict(), "optimizer": optimizer.state_dict()}
            state |= {"epoch": epoch, "done": index + 1, "updates": updates}
            torch.save(state | {"rng": torch.get_rng_state(), "epoch_rng": epoch_rng}, "state.pt")
