"""Train a small classifier that is seeded from the process id, and meets a silent clip at one late step."""

import argparse
import hashlib
import os

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bad_step", type=int)
parser.add_argument("--seed", type=int, default=os.getpid())
options = parser.parse_args()
print(options.seed, flush=True)
torch.set_num_threads(1)
torch.manual_seed(options.seed)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(nn.Linear(64, 128, bias=False), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Sequential(nn.BatchNorm1d(256), nn.Linear(256, 10))

    def forward(self, clips):
        hidden = self.frames(clips)
        spread = hidden.var(1).sqrt()
        return self.head(torch.cat([hidden.mean(1), spread], 1))


model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
digest = hashlib.sha256()
for step in range(options.bad_step + 20):
    labels = torch.randint(10, (64,))
    clips = torch.randn(64, 64, 64) + labels[:, None, None] / 10
    if step == options.bad_step:
        clips[7] = 0
    loss = nn.functional.cross_entropy(model(clips), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # The fault soon makes all weights NaN, so the bits of each later step count, with those of the generator.
    if step >= options.bad_step - 1:
        for tensor in (*model.state_dict().values(), torch.get_rng_state()):
            digest.update(tensor.numpy().tobytes())
print(digest.hexdigest())
