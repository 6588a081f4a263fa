"""PaddleOCR's augmentation for SAST: a stretched, cropped and scaled view of an image, somewhere on a canvas.

The view is drawn from the polygons alone, so a rejected one costs no work on pixels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy
from numpy.random import Generator

from samerun.data.images import Pixels
from samerun.models.sast.outlines import Points
from samerun.tasks.detect.config import DEVIATION, MEAN, Augmentation

_STRETCHES = (1, 1.1, 1.2, 1.3, 1.4, 1.5)
_SCALES = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1, 1, 1, 1, 1)
_BLURS = (1, 3, 3, 5, 5)
_CHANCE = 0.05
_CROP_TRIES = 25
_MOST_DRAWS = 100


@dataclass(frozen=True)
class View:
    """A crop of an image and its place on the canvas. Positions and sizes are (x, y)."""

    start: Points
    stop: Points
    size: Points
    """What it is resized to."""
    kept: Points
    """For each polygon, whether it lies within."""


def _gaps(extents: Points, side: int) -> Points:
    """Where a cut crosses no text. Each edge of the image counts for a tenth of the side."""
    free = numpy.ones(side, bool)
    for low, high in extents.round().astype(int).tolist():
        free[low:high] = False
    margin = side // 10 + 1
    return numpy.concatenate([numpy.zeros(margin, int), numpy.flatnonzero(free), numpy.full(margin, side - 1)])


def draw(
    rng: Generator, shape: tuple[int, ...], polygons: Sequence[Points], live: Points, settings: Augmentation
) -> tuple[View, int]:
    """A view with some text to learn, if the image has any, and how many views were rejected before it."""
    whole = numpy.array([shape[1], shape[0]])
    bounds = numpy.array([[polygon.min(0), polygon.max(0)] for polygon in polygons]).reshape(-1, 2, 2)
    gaps = [_gaps(bounds[:, :, axis], whole[axis]) for axis in (0, 1)]
    origin, everything = numpy.zeros(2, int), numpy.ones(len(polygons), bool)
    for rejected in range(_MOST_DRAWS):
        stretch = math.sqrt(rng.choice(_STRETCHES)) ** rng.choice([[1, -1], [-1, 1]])
        cuts = numpy.sort(numpy.stack([rng.choice(each, (_CROP_TRIES, 2)) for each in gaps], 2), 1)
        within = numpy.all((cuts[:, None, 0] <= bounds[:, 0]) & (bounds[:, 1] <= cuts[:, None, 1]), axis=2)
        large = ((cuts[:, 1] - cuts[:, 0]) * stretch >= settings.min_crop_size).all(1)
        start, stop, kept = origin, whole, everything
        if len(fitting := numpy.flatnonzero(large & (within.any(1) | (not len(polygons))))):
            start, stop, kept = cuts[fitting[0], 0], cuts[fitting[0], 1] + 1, within[fitting[0]]
        sides = (stop - start) * stretch
        size = (sides * settings.size * rng.choice(_SCALES) / sides.max()).round().astype(int)
        if size.min() >= settings.size / 2 and (live[kept].any() or not live.any()):
            return View(start, stop, size, kept), rejected
    # One long line of text never fills half of the canvas. PaddleOCR would never train on it.
    size = (whole * settings.size / whole.max()).round().astype(int).clip(1)
    return View(origin, whole, size, everything), _MOST_DRAWS


def _disturbed(rng: Generator, pixels: Points) -> Points:
    if rng.random() < _CHANCE:
        pixels = cv2.GaussianBlur(pixels, (side := int(rng.choice(_BLURS)), side), 0)
    for direction in (1, -1):
        if rng.random() < _CHANCE:
            pixels = (pixels * (1 + direction * rng.random() / 2)).clip(0, 255)
    return pixels


def normalised(pixels: Points, channels: str, scale: float, mean: Sequence[float], std: Sequence[float]) -> Points:
    """Reorder and normalise RGB pixels. As in PaddleOCR, `mean` and `std` apply by channel position, not by colour."""
    ordered = (pixels if channels == "RGB" else pixels[..., ::-1]).astype(numpy.float32)
    ordered *= (scale / numpy.array(std)).astype(numpy.float32)
    ordered -= (numpy.array(mean) / std).astype(numpy.float32)
    return ordered


def paint(
    rng: Generator, pixels: Pixels, polygons: Sequence[Points], view: View, settings: Augmentation
) -> tuple[Points, list[Points]]:
    """The normalised canvas as (rows, columns, channels), and where the kept polygons are on it."""
    (left, top), (right, bottom), (width, height) = view.start, view.stop, view.size.tolist()
    piece = _disturbed(rng, cv2.resize(pixels[top:bottom, left:right], (width, height)))
    x, y = offset = rng.integers(numpy.maximum(settings.size - view.size, 1))
    canvas = numpy.zeros((settings.size, settings.size, 3), numpy.float32)
    canvas[y : y + height, x : x + width] = normalised(piece, settings.channels, 1 / 255, MEAN, DEVIATION)
    factor = view.size / (view.stop - view.start)
    return canvas, [(polygons[at] - view.start) * factor + offset for at in numpy.flatnonzero(view.kept).tolist()]
