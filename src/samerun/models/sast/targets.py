"""The maps that the network should give for an image's texts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy

from samerun.models.sast import outlines
from samerun.models.sast.outlines import STRIDE, Points, length

_BAND = 0.3
"""The centre band's share of a text's height."""
_TRIM = 0.15
"""What the score leaves out at each end, in heights."""
_IGNORED_WEIGHT = 0.15
_UPRIGHT = 1.5
_SHARP_TURN = math.cos(math.radians(70))


class Targets(NamedTuple):
    """As the network's maps, for one image. The last channel of the three offsets is each pixel's weight."""

    score: Points
    mask: Points
    border: Points
    corners: Points
    centre: Points


def _pixels(polygon: Points, shape: tuple[int, ...]) -> tuple[Points, Points]:
    canvas = numpy.zeros(shape, numpy.uint8)
    cv2.fillPoly(canvas, [polygon.astype(numpy.int32)], (1,))
    return numpy.divmod(numpy.flatnonzero(canvas.view(bool)), shape[1])


def _band(outline: Points) -> tuple[Points, Points]:
    top, bottom = outlines.edges(outline)
    return top + (bottom - top) * (0.5 - _BAND / 2), top + (bottom - top) * (0.5 + _BAND / 2)


def _trimmed(top: Points, bottom: Points) -> list[tuple[int, Points]]:
    """The band's quads without its two ends, each with its place in the outline."""
    steps = length(numpy.diff(top, axis=0))
    ends = numpy.cumsum(steps)
    trim = _TRIM * min(*(length(top[[0, -1]] - bottom[[0, -1]]) / _BAND), ends[-1])
    quads = []
    for at in numpy.flatnonzero(steps > 0).tolist():
        start = ends[at] - steps[at]
        shares = numpy.clip((numpy.array([[trim], [ends[-1] - trim]]) - start) / steps[at], 0, 1)
        if shares[0] < shares[1]:
            upper, lower = (edge[at] + (edge[at + 1] - edge[at]) * shares for edge in (top, bottom))
            quads.append((at, outlines.joined(upper, lower)))
    return quads


def _to_edges(quad: Points, rows: Points, columns: Points) -> list[Points]:
    """The offsets from each pixel to the top and bottom edges, along the mean direction of the quad's two ends."""
    (ax, ay), (bx, by), (cx, cy), (dx, dy) = quad.tolist()
    angle = (math.atan2(ay - dy, ax - dx) + math.atan2(by - cy, bx - cx)) / 2
    across, down, offsets = math.cos(angle), math.sin(angle), []
    for x, y, run, rise in ((ax, ay, bx - ax, by - ay), (dx, dy, cx - dx, cy - dy)):
        slant = across * rise - down * run
        distance = ((x - columns) * rise - (y - rows) * run) / (slant if abs(slant) > 1e-6 else math.inf)
        offsets += [distance * down, distance * across]
    return offsets


def _mark_band(targets: Targets, outline: Points) -> None:
    top, bottom = outlines.edges(outline)
    for at, piece in _trimmed(*_band(outline)):
        quad = outlines.joined(top[at : at + 2], bottom[at : at + 2])
        rows, columns = _pixels(piece.round(), targets.score.shape[1:])
        targets.score[0, rows, columns] = 1
        targets.border[:4, rows, columns] = _to_edges(quad, rows, columns)
        targets.border[4, rows, columns] = 2 / max(1, min(outlines.sides(quad)))


def _lengthwise(outline: Points) -> Points:
    """An upright text's corners are counted from the next one, so that its first edge is a long one."""
    if len(outline) == 4:
        along, across = outlines.sides(outline)
        upright = across > _UPRIGHT * along
    else:
        first, second = numpy.diff(outline[:3], axis=0)
        upright = first @ second < _SHARP_TURN * length(first) * length(second)
    return numpy.roll(outline, -1, 0) if upright else outline


def _mark_instance(targets: Targets, outline: Points) -> None:
    height, width = targets.score.shape[1:]
    rows, columns = _pixels(outlines.joined(*_band(outline)).round(), (height, width))
    pixels, quad = numpy.stack([columns, rows]), outlines.box(outline)
    for target, points in ((targets.corners, quad.clip(0, (width, height))), (targets.centre, quad.mean(0)[None])):
        target[:-1, rows, columns] = (pixels - points[:, :, None]).reshape(2 * len(points), len(rows))
        target[-1, rows, columns] = 1 / max(1, min(outlines.sides(quad)))


def make(
    polygons: Sequence[Points], ignored: Sequence[bool], shape: tuple[int, int], text_sizes: tuple[float, float]
) -> Targets:
    """The target maps for an image of this height and width.

    A text whose short side is outside `text_sizes` gets no score.
    """
    rows, columns = shape[0] // STRIDE, shape[1] // STRIDE
    targets = Targets(*(numpy.zeros((channels, rows, columns), numpy.float32) for channels in (1, 1, 5, 9, 3)))
    targets.mask[:] = 1
    for polygon, ignore in zip(polygons, ignored, strict=True):
        outline = outlines.outline_of(polygon).astype(numpy.float32) / STRIDE
        sized = text_sizes[0] <= STRIDE * min(outlines.sides(outlines.box(outline))) <= text_sizes[1]
        if sized and ignore:
            targets.mask[0][_pixels(outline, (rows, columns))] = _IGNORED_WEIGHT
        elif sized:
            _mark_band(targets, outline)
        if not ignore:
            _mark_instance(targets, _lengthwise(outline))
    return targets
