"""Evaluates the classifier in batches."""

import torch
from photos import classifier, photos

model = classifier().eval()
with torch.no_grad():
    for batch in photos().split(4):
        print(model(batch.permute(0, 3, 1, 2) / 255).argmax(1).tolist())
