"""Precision, recall and their harmonic mean, by the rules of ICDAR 2015, and the baseline to beat."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy
import shapely

from samerun.data.images import Pixels
from samerun.data.regions import Region
from samerun.models.sast.outlines import Points

_HALF = 0.5
_LEAST_HEIGHT = 8
_LEAST_FILL = 0.5
_LETTER_GAP = 7


class Counts(NamedTuple):
    matched: int
    found: int
    wanted: int


def count(regions: Sequence[Region], outlines: Sequence[Points]) -> Counts:
    """An outline that crosses itself is skipped, as is one that lies mostly in an ignored region."""
    truths = numpy.array([shapely.Polygon(region.points) for region in regions], object)
    found = numpy.array([shapely.Polygon(points) for points in outlines], object)
    found = found[shapely.is_valid(found)]
    wanted = sum(not region.ignored for region in regions)
    pairs = sorted(zip(*shapely.STRtree(found).query(truths).tolist(), strict=True))
    shared = {(truth, at): truths[truth].intersection(found[at]).area for truth, at in pairs}
    excused = {at for (truth, at), area in shared.items() if regions[truth].ignored and area > _HALF * found[at].area}
    matches: dict[int, int] = {}
    for (truth, at), area in shared.items():
        free = not regions[truth].ignored and at not in excused and truth not in matches and at not in matches.values()
        if free and area > _HALF * (truths[truth].area + found[at].area - area):
            matches[truth] = at
    return Counts(len(matches), len(found) - len(excused), wanted)


def scores(counts: Iterable[Counts], first: str = "hmean") -> dict[str, float]:
    """The scores of all images' counts together. The metric `first` comes first."""
    matched, found, wanted = map(sum, zip(Counts(0, 0, 0), *counts, strict=True))
    values = {
        "hmean": 2 * matched / (found + wanted or 1),
        "precision": matched / (found or 1),
        "recall": matched / (wanted or 1),
    }
    return {first: values[first]} | values


def baseline_outlines(pixels: Pixels) -> list[Points]:
    """The detector to beat. It learns nothing, and takes each wide blob of strong edges for a word."""
    edges = cv2.morphologyEx(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.MORPH_GRADIENT, numpy.ones((3, 3)))
    strong = cv2.threshold(edges, 0, 1, cv2.THRESH_OTSU)[1]
    blobs = cv2.morphologyEx(strong, cv2.MORPH_CLOSE, numpy.ones((1, _LETTER_GAP)))
    found = []
    for contour in cv2.findContours(blobs, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        rectangle = cv2.minAreaRect(contour)
        (short, long), (_, _, width, height) = sorted(rectangle[1]), cv2.boundingRect(contour)
        if short >= _LEAST_HEIGHT and width > height and cv2.contourArea(contour) > _LEAST_FILL * short * long:
            found.append(cv2.boxPoints(rectangle))
    return found
