"""Print the mean seconds of a transformer's step: python timed.py DEVICE. On a GPU it has the size of BERT-base."""

import sys
import time

import torch
from torch import nn

device = sys.argv[1]
LAYERS, WIDTH, ROWS, TOKENS = (12, 768, 32, 128) if device == "cuda" else (2, 128, 8, 64)
WARM_UP, STEPS = 10, 60


def train(steps):
    """No step waits for the device, as in real training."""
    for ids in torch.randint(1000, (steps, ROWS, TOKENS), device=device):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if device == "cuda":
        torch.cuda.synchronize()


torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)]
model = nn.Sequential(nn.Embedding(1000, WIDTH), *layers, nn.Linear(WIDTH, 1000)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
train(WARM_UP)
start = time.perf_counter()
train(STEPS)
print((time.perf_counter() - start) / STEPS)
