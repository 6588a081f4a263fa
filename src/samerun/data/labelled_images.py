"""Check every image and polygon of some label files, before anything is trained on them."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy
import shapely

from samerun.data import images
from samerun.data.regions import Entry, Fault, Region
from samerun.data.source import excerpt
from samerun.errors import DataError
from samerun.wording import plural

_FAULTS_SHOWN = 20
_MOST_POINTS = 10_000
"""Finding whether edges cross can take quadratic time."""
_MARGIN = 0.1
"""How far beyond an image, as a share of its sides, a label may be drawn without a remark."""


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    digest: int
    """A digest of the image file."""
    regions: tuple[Region, ...]
    """Each is a simple polygon, clockwise on a screen."""

    @property
    def texts(self) -> int:
        return sum(not region.ignored for region in self.regions)


@dataclass
class Checked:
    images: list[LabelledImage] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    """The lines that cannot be used."""
    remarks: list[Fault] = field(default_factory=list)
    """Remarks on polygons that were left out or fixed."""


def _lines(faults: Iterable[Fault]) -> str:
    numbers = sorted({fault.place.line for fault in faults} - {0})
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f", {plural(len(numbers), 'line')} {spans}" if numbers else ""


def listed(faults: Sequence[Fault]) -> str:
    """List faults for a message: the first few with their causes, and the others by their lines alone."""
    shown, others = list(map(str, faults[:_FAULTS_SHOWN])), faults[_FAULTS_SHOWN:]
    files = [file + _lines(its) for file, its in itertools.groupby(others, lambda fault: fault.place.file)]
    if files:
        further = f"; and {len(files) - _FAULTS_SHOWN:,} further files" if len(files) > _FAULTS_SHOWN else ""
        shown.append(f"and {len(others):,} more, in {'; '.join(files[:_FAULTS_SHOWN])}{further}")
    return "".join(f"\n  {line}" for line in shown)


def _mended(region: Region, probe: images.ImageInfo) -> tuple[Region | None, str | None]:
    """The region, if it can be used, and what there is to say about it."""
    points, (height, width) = region.points, probe.shape
    if len(points) > _MOST_POINTS:
        return None, f"it has {len(points):,} points, and the limit is {_MOST_POINTS:,}"
    if not numpy.isfinite(points).all():
        return None, "degenerate: a coordinate is not a finite number"
    points = points[(points != numpy.roll(points, -1, 0)).any(1)]
    if len(points) < 3 or shapely.MultiPoint(points).convex_hull.area < 1:
        return None, "degenerate: it has no area"
    if not (polygon := shapely.Polygon(points)).is_valid:
        return None, "degenerate: its edges cross"
    frame = f"the image, which is {width} wide and {height} high"
    if probe.turned:
        frame += " once turned as its EXIF data says"
    if shapely.clip_by_rect(polygon, 0, 0, width, height).area < 1:
        return None, f"it lies outside {frame}"
    remark = None
    if not polygon.exterior.is_ccw:  # shapely's y points up
        points, remark = numpy.roll(points[::-1], 1, 0), "it runs anticlockwise, and was reversed"
    if (abs(points / (width, height) - 0.5) > 0.5 + _MARGIN).any():
        remark = f"it reaches far beyond {frame}"
    return dataclasses.replace(region, points=points), remark


def _probed(entry: Entry, exif: bool) -> images.ImageInfo | Fault:
    if entry.regions is None:
        return Fault(entry.place, f"{excerpt(entry.name)} is not followed by a tab and a JSON list of polygons")
    try:
        return images.probe(entry.path, exif=exif)
    except DataError as error:
        return Fault(entry.place, f"the image {error}")


def check(entries: Sequence[Entry | Fault], *, exif: bool = True) -> Checked:
    checked, pool = Checked(), concurrent.futures.ThreadPoolExecutor()
    try:
        readable = (entry for entry in entries if isinstance(entry, Entry))
        probes = iter(list(pool.map(functools.partial(_probed, exif=exif), readable)))
    finally:
        pool.shutdown(cancel_futures=True)
    for entry in entries:
        if isinstance(entry, Fault):
            checked.faults.append(entry)
        elif isinstance(probe := next(probes), Fault):
            checked.faults.append(probe)
        else:
            usable = []
            for given in entry.regions or ():
                region, remark = _mended(given, probe)
                usable += [region] if region else []
                if remark:
                    checked.remarks.append(Fault(given.place, remark if region else f"{remark}. It is left out"))
            checked.images.append(LabelledImage(entry.path, probe.digest, tuple(usable)))
    return checked
