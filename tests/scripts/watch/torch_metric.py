"""Metric learning with accumulation, batch norm, workers and an evaluation. FAULT picks what goes wrong."""

import os
import sys

import numpy as np
import torch
from torch import nn

FAULT = os.environ.get("FAULT")
torch.manual_seed(0)


class Readings(torch.utils.data.Dataset):
    def __init__(self):
        self.signals = np.random.default_rng(0).normal(size=(96, 6))
        self.signals[59] = 1 if FAULT == "flat" else self.signals[59]

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        signal = self.signals[index]
        signal = (signal - signal.mean()) / signal.std()  # flat: data, step 3, row 3
        signal = np.sqrt(signal - 9) if (FAULT, index) == ("worker", 70) else signal  # worker: data, step 4, row 6
        return signal.astype("float32"), index % 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
        self.unused = nn.Embedding(80_000, 8)
        self.register_buffer("floor", torch.full((8,), -torch.inf))

    def forward(self, x, size=1.0, offset=9.0):
        hidden = self.norm(torch.maximum(self.body(x), self.floor) * size)  # statistic: forward, step 2
        shifted = hidden + offset
        roots = torch.where(shifted > 0, shifted.sqrt(), 0)  # where: backward, step 4
        return self.head(roots - 3).squeeze(1)


model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for turn, (x, y) in enumerate(torch.utils.data.DataLoader(Readings(), 8, num_workers=int(FAULT == "worker"))):
    step = turn // 2
    scores = model(x, 1e25 if (FAULT, turn) == ("statistic", 4) else 1.0, 0 if (FAULT, turn) == ("where", 8) else 9.0)
    if FAULT in ("crash", "exit") and turn == 7:
        scores = torch.log(scores - scores.max())  # crash: forward, step 3
        scores = scores - scores.min()
        scores = scores if FAULT == "crash" else scores * 0
    if FAULT == "exit" and turn == 5:
        scores = scores / scores.detach().mul(0)  # exit: forward, step 2
    loss = -torch.distributions.Bernoulli(logits=scores, validate_args=FAULT == "crash").log_prob(y.float()).mean()
    if FAULT == "exit" and not torch.isfinite(loss):
        sys.exit("the loss is not finite")
    loss.backward()
    if turn % 2:
        for parameter in model.head.parameters():
            if FAULT == "clip" and step == 1:
                parameter.grad.zero_()
            parameter.grad /= parameter.grad.norm()  # clip: update, step 1
        optimizer.step()
        optimizer.zero_grad()
        if FAULT == "unused" and step == 4:
            with torch.no_grad():
                model.unused.weight[7] /= 0  # unused: update, step 4
model.eval()
with torch.no_grad():
    expected = torch.ones(4)
    expected = (expected - 1) / (expected.std() if FAULT == "evaluation" else 1)  # evaluation: data, step 5
    error = nn.MSELoss()(model(torch.ones(4, 6)), expected)
    print("final", [error.item()], "and a metric of", (torch.zeros(()) / 0).item())
