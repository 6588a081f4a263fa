"""Locality-aware non-maximum suppression: from the quad that each pixel proposes to one for each text."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy

from samerun.models.sast.outlines import Points

_MOST_CANDIDATES = 5000
"""The most quads that are compared, which is far more than a dense page gives.

An untrained model can propose a different quad at every pixel.
"""

Corners = Sequence[Sequence[float]]


def _area(corners: Corners) -> float:
    total, (x0, y0) = 0.0, corners[-1]
    for x1, y1 in corners:
        total, x0, y0 = total + x0 * y1 - x1 * y0, x1, y1
    return total / 2


def _convex(quad: Corners) -> Corners:
    """Clockwise on a screen. A dented or twisted quad counts as its hull."""
    (ax, ay), (bx, by), (cx, cy), (dx, dy) = quad
    ux, uy, vx, vy = cx - ax, cy - ay, dx - bx, dy - by
    # Each diagonal has one of the other corners on either side.
    if (
        ux * (by - ay) < uy * (bx - ax)
        and ux * (dy - ay) > uy * (dx - ax)
        and vx * (cy - by) < vy * (cx - bx)
        and vx * (ay - by) > vy * (ax - bx)
    ):
        return quad
    hull: Corners = cv2.convexHull(numpy.array(quad, numpy.float32)).reshape(-1, 2).tolist()
    return hull


def overlap(first: Corners, second: Corners) -> float:
    """Intersection over union. It runs once a pixel and in sequence, where shapely takes ten times as long."""
    inside, window = _convex(first), _convex(second)
    both, (x0, y0) = _area(inside) + _area(window), window[-1]
    if len(window) < 3:
        return 0
    for x1, y1 in window:
        (px, py), run, rise = inside[-1], x1 - x0, y1 - y0
        before, kept = run * (py - y0) - rise * (px - x0), []
        for x, y in inside:
            side = run * (y - y0) - rise * (x - x0)
            if (side >= 0) != (before >= 0):
                share = before / (before - side)
                kept.append((px + (x - px) * share, py + (y - py) * share))
            if side >= 0:
                kept.append((x, y))
            px, py, before = x, y, side
        if not kept:
            return 0
        inside, x0, y0 = kept, x1, y1
    shared = _area(inside)
    return shared / (both - shared) if both > shared > 0 else 0


def _runs(quads: Points, scores: Points, threshold: float) -> tuple[Points, Points]:
    """Merge each run of consecutive overlapping quads.

    Returns their means, weighted by score, and their total scores.
    """
    means: list[Corners] = []
    totals: list[float] = []
    for quad, score in zip(quads.tolist(), scores.tolist(), strict=True):
        if means and overlap(quad, means[-1]) > threshold:
            totals[-1] += score
            share, pairs = score / totals[-1], zip(means[-1], quad, strict=True)
            means[-1] = [(x + (u - x) * share, y + (v - y) * share) for (x, y), (u, v) in pairs]
        else:
            means.append(quad)
            totals.append(score)
    return numpy.array(means), numpy.array(totals)


def merged(quads: Points, scores: Points, threshold: float) -> Points:
    """The quads that survive suppression, the strongest first. `quads` must be in the order of their pixels."""
    means, totals = _runs(quads, scores, threshold)
    means = means[numpy.argsort(-totals, kind="stable")[:_MOST_CANDIDATES]]
    (left, top), (right, bottom), corners = means.min(1).T, means.max(1).T, means.tolist()
    alive = numpy.ones(len(means), bool)
    for at in range(len(means)):
        if alive[at]:
            near = alive & (left < right[at]) & (right > left[at]) & (top < bottom[at]) & (bottom > top[at])
            for other in (numpy.flatnonzero(near[at + 1 :]) + at + 1).tolist():
                alive[other] = overlap(corners[other], corners[at]) <= threshold
    return means[alive]
