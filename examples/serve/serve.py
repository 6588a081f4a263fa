"""Exports the classifier, and answers for one photo at a time. With --fault it reads the channels as OpenCV does."""

import sys

import torch
from photos import classifier, photos

exported = torch.export.export(classifier().eval(), (torch.zeros(1, 3, 16, 16),)).module()
for photo in photos():
    pixels = photo.flip(2) if "--fault" in sys.argv else photo
    scores = exported(pixels.permute(2, 0, 1)[None] / 255)
    print(scores.argmax().item())
