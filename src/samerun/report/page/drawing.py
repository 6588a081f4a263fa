"""Lay a chart out. Curves are SVG paths that stretch with the window; labels are HTML, and so keep their size."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from samerun.report.page import axes
from samerun.report.page.axes import Axis, number
from samerun.report.page.content import Chart, Curve, Events, Tone

SIZE = 2000
"""The width and the height of the square in which paths are drawn."""
_DOTTED = 48
"""A curve with no more steps than this gets a dot at each."""
_COLUMNS_PER_READING = 8
_CURVES_READ = 4
_STEPS_NAMED = 6


class Column(NamedTuple):
    """The finite values of some neighbouring steps. Keeping both extremes lets every spike through."""

    step: float
    low: float
    middle: float
    high: float


class DrawnLine(NamedTuple):
    label: str
    colour: int
    path: Markup
    band: Markup
    dots: Markup


class Lane(NamedTuple):
    name: str
    tone: Tone
    path: Markup
    words: str


class Reading(NamedTuple):
    """What the pointer shows over a strip of the chart."""

    left: int
    width: int
    steps: Markup
    values: list[tuple[str, Markup]]


@dataclass(frozen=True)
class Drawing:
    x: Axis
    y: Axis
    lines: list[DrawnLine]
    lanes: list[Lane]
    readings: list[Reading]
    steps_per_column: int


def _groups(curve: Curve, first: int, stride: int) -> Iterator[tuple[int, slice]]:
    """The parts of the curve within each `stride` steps from `first`, and where those begin."""
    start = 0
    while start < len(curve.steps):
        begins = curve.steps[start] - (curve.steps[start] - first) % stride
        stop = bisect.bisect_left(curve.steps, begins + stride, start + 1)
        yield begins, slice(start, stop)
        start = stop


def thin(curve: Curve, first: int, stride: int) -> list[Column | None]:
    """None stands for a column without a finite value, where the line breaks."""
    columns: list[Column | None] = []
    for _, part in _groups(curve, first, stride):
        steps, values = curve.steps[part], sorted(filter(math.isfinite, curve.values[part]))
        middle = (steps[0] + steps[-1]) / 2
        columns.append(Column(middle, values[0], values[len(values) // 2], values[-1]) if values else None)
    return columns


def _line(curve: Curve, columns: Sequence[Column | None], x: Axis, y: Axis, *, dotted: bool) -> DrawnLine:
    def points(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{x.place(step) * SIZE:.0f} {(1 - y.place(value)) * SIZE:.0f}" for step, value in pairs)

    path, band, dots = "", "", ""
    for _, group in itertools.groupby(columns, key=lambda column: column is None):
        if not (stretch := [column for column in group if column is not None]):
            continue
        path += "M" + points((each.step, each.middle) for each in stretch)
        if any(each.low < each.high for each in stretch):
            outline = [(each.step, each.high) for each in stretch] + [(each.step, each.low) for each in stretch[::-1]]
            band += f"M{points(outline)}Z"
        if dotted or len(stretch) == 1:
            dots += "".join(f"M{points([(each.step, each.middle)])}h0" for each in stretch)
    return DrawnLine(curve.label, curve.colour, Markup(path), Markup(band), Markup(dots))


def _not_finite(curves: Sequence[Curve]) -> list[Events]:
    steps: dict[str, set[int]] = {"NaN": set(), "+inf": set(), "-inf": set()}
    for curve in curves:
        if not math.isfinite(sum(curve.values)):
            for step, value in zip(curve.steps, curve.values, strict=True):
                if not math.isfinite(value):
                    steps["NaN" if math.isnan(value) else "+inf" if value > 0 else "-inf"].add(step)
    return [Events(name, sorted(found), Tone.BAD) for name, found in steps.items()]


def _lane(events: Events, x: Axis) -> Lane:
    places = dict.fromkeys(round(x.place(step) * SIZE / 4) * 4 for step in events.steps)
    first, count = events.steps[0], len(events.steps)
    words = f"at step {first:,}" if count == 1 else f"at steps {', '.join(map(str, events.steps))}"
    if count > _STEPS_NAMED:
        words = f"at {count:,} steps, from {first:,} to {events.steps[-1]:,}"
    return Lane(events.name, events.tone, Markup("".join(f"M{at} 0v1" for at in places)), words)


def _extent(values: Sequence[float]) -> Markup:
    finite = list(filter(math.isfinite, values))
    ends = dict.fromkeys(number(end, 6) for end in (min(finite), max(finite))) if finite else {}
    others = sorted(set(map(number, itertools.filterfalse(math.isfinite, values))))
    return Markup(", ".join(filter(None, [" to ".join(ends), *others])))


def _readings(curves: Sequence[Curve], first: int, last: int, stride: int, x: Axis) -> list[Reading]:
    values: dict[int, list[tuple[str, Markup]]] = {}
    for curve in curves[:_CURVES_READ]:
        for begins, part in _groups(curve, first, stride):
            values.setdefault(begins, []).append((curve.label, _extent(curve.values[part])))
    readings = []
    for begins, pairs in values.items():
        ends = min(last, begins + stride - 1)
        left, right = (round(x.place(step) * SIZE) for step in (begins - 0.5, ends + 0.5))
        steps = f"step {begins:,}" if begins == ends else f"steps {begins:,} to {ends:,}"
        readings.append(Reading(left, max(right - left, SIZE // 200), Markup(steps), pairs))
    return readings


def draw(chart: Chart, columns: int) -> Drawing:
    curves = [curve for curve in chart.curves if curve.steps]
    events = [each for each in (*_not_finite(curves), *chart.events) if each.steps]
    ends = [each.steps[at] for group in (curves, events) for each in group for at in (0, -1)]
    ends += [mark.step for mark in chart.marks]
    first, last = min(ends, default=0), max(ends, default=0)
    columns = columns // 2 if chart.half else columns
    stride = math.ceil((last - first + 1) / columns)
    thinned = [thin(curve, first, stride) for curve in curves]
    shown = [value for each in thinned for column in each if column for value in column[1:]]
    x, y = axes.over_steps(first, last), axes.over_values(shown + ([chart.level[1]] if chart.level else []))
    dotted = last - first < _DOTTED or all(len(curve.steps) <= _DOTTED for curve in curves)
    lines = [_line(curve, each, x, y, dotted=dotted) for curve, each in zip(curves, thinned, strict=True)]
    strip = math.ceil((last - first + 1) * _COLUMNS_PER_READING / columns)
    readings = _readings(curves, first, last, strip, x)
    lanes = [_lane(each, x) for each in events]
    return Drawing(x, y, lines, lanes, readings, stride if any(line.band for line in lines) else 1)
