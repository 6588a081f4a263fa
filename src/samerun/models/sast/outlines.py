"""The outline of a text: points (x, y) along its top from the start, and as many back along its bottom."""

from __future__ import annotations

from typing import Any

import cv2
import numpy
from numpy.typing import NDArray

Points = NDArray[Any]
STRIDE = 4
"""An image's pixels to one of a map."""


def length(vectors: Points) -> Points:
    return numpy.asarray(numpy.sqrt((vectors * vectors).sum(-1)))


def area(points: Points) -> Points:
    """Positive for points that run clockwise on a screen. Leading axes are kept."""
    following = numpy.roll(points, -1, -2)
    return numpy.asarray((points[..., 0] * following[..., 1] - points[..., 1] * following[..., 0]).sum(-1) / 2)


def edges(outline: Points) -> tuple[Points, Points]:
    """The top and the bottom, both from the start of the text."""
    half = len(outline) // 2
    return outline[:half], outline[: half - 1 : -1]


def joined(top: Points, bottom: Points) -> Points:
    return numpy.concatenate([top, bottom[::-1]])


def sides(quad: Points) -> tuple[float, float]:
    """Its mean length, and its mean height."""
    top, end, bottom, start = length(quad - quad[[1, 2, 3, 0]]).tolist()
    return (top + bottom) / 2, (start + end) / 2


def _rectangle(points: Points, corners: Points) -> Points:
    """The smallest rectangle around the points, turned so that its first corners lie nearest to those given."""
    rectangle = cv2.boxPoints(cv2.minAreaRect(points.astype(numpy.int32)))
    turns = [numpy.roll(rectangle, -turn, 0) for turn in range(4)]
    nearest: Points = min(turns, key=lambda turned: float(length(turned[: len(corners)] - corners).sum()))
    return nearest


def box(outline: Points) -> Points:
    """Four corners."""
    half = len(outline) // 2
    return outline if half == 2 else _rectangle(outline, outline[[0, half - 1, half, -1]])


def outline_of(polygon: Points) -> Points:
    """An odd number of points cannot be paired into a top and a bottom, so their rectangle stands in."""
    return _rectangle(polygon, polygon[:1]) if len(polygon) % 2 else polygon
