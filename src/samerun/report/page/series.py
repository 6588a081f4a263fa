"""The numbers of a recorded run, step by step, and the figures that are made of them."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from samerun.patching import override
from samerun.record.run import Run
from samerun.record.steps import Step
from samerun.record.watch import GuardActed
from samerun.report.page.axes import number
from samerun.report.page.content import Cell, Chart, ChartMark, Curve, Events, Figure, PageTable, Tone

_NEAR = 40, 10
"""The steps before and after a mark that a closer look shows."""
_LISTED = 7
"""The steps in a table."""
_GUARD_TONES = {"clip": Tone.PLAIN, "skip": Tone.DOUBTFUL}


@dataclass(frozen=True)
class Series:
    loss: Curve
    gradients: Curve
    weights: Curve
    """Norms, which only `watch` records."""
    events: list[Events]


def main_stream(run: Run) -> str:
    return min(run.manifest.steps, default="main")


def guard_events(steps: Mapping[str, Sequence[int]]) -> list[Events]:
    return [Events(action, found, _GUARD_TONES.get(action, Tone.BAD)) for action, found in steps.items()]


@dataclass
class _Numbers:
    steps: int = 0
    columns: list[tuple[array[int], array[float]]] = field(
        default_factory=lambda: [(array("q"), array("d")) for _ in range(3)]
    )
    """The loss and the two norms, each with its steps."""
    skipped: list[int] = field(default_factory=list)

    def add(self, step: Step) -> None:
        self.steps += 1
        for (steps, values), value in zip(self.columns, (step.loss, *(step.norms or ())), strict=False):
            if value is not None:
                steps.append(step.index)
                values.append(value)
        if step.skipped:
            self.skipped.append(step.index)


@dataclass(frozen=True)
class NotedRun(Run):
    """Notes the numbers of its steps while they are read for a comparison, so that its curves need no further pass."""

    _noted: dict[str, _Numbers] = field(default_factory=lambda: collections.defaultdict(_Numbers))

    @override
    def steps(self, stream: str) -> Iterator[Step]:
        numbers = self._noted[stream]
        for at, step in enumerate(super().steps(stream)):
            if at == numbers.steps:
                numbers.add(step)
            yield step

    def numbers(self, stream: str) -> _Numbers:
        if self._noted[stream].steps < self.manifest.steps.get(stream, 0):
            collections.deque(self.steps(stream), maxlen=0)
        return self._noted[stream]


def read(run: Run, stream: str, label: str, colour: int = 0, start: int = 0) -> Series:
    """The run's first step is drawn as step `start`."""
    numbers = (run if isinstance(run, NotedRun) else NotedRun(run.folder, run.manifest)).numbers(stream)
    columns = [(array("q", (start + at for at in steps)), values) for steps, values in numbers.columns]
    skipped = [start + at for at in numbers.skipped]
    actions: dict[str, list[int]] = {}
    for event in run.events(GuardActed):
        if event.action and event.stream in (stream, ""):  # before its first step a process may have no stream yet
            actions.setdefault(event.action, []).append(start + event.step)
    guarded = set(itertools.chain(*actions.values()))
    events = [*guard_events(actions), Events("skipped", [at for at in skipped if at not in guarded], Tone.DOUBTFUL)]
    loss, gradients, weights = (Curve(label, steps, values, colour) for steps, values in columns)
    return Series(loss, gradients, weights, events)


def merged(events: Sequence[Events]) -> list[Events]:
    """One lane for each kind, whichever run it happened in."""
    steps: dict[tuple[str, Tone], set[int]] = {}
    for each in events:
        steps.setdefault((each.name, each.tone), set()).update(each.steps)
    return [Events(name, sorted(found), tone) for (name, tone), found in steps.items() if found]


def _part(steps: Sequence[int], first: int, last: int) -> slice:
    return slice(bisect.bisect_left(steps, first), bisect.bisect_right(steps, last))


def _within(curve: Curve, first: int, last: int) -> Curve:
    part = _part(curve.steps, first, last)
    return curve._replace(steps=curve.steps[part], values=curve.values[part])


def closer(chart: Chart, step: int) -> list[Chart]:
    """The steps around `step`, if the chart has too many to tell them apart."""
    if max((len(curve.steps) for curve in chart.curves), default=0) <= 3 * sum(_NEAR):
        return []
    first = max(0, step - _NEAR[0])
    last = first + sum(_NEAR)
    curves = [_within(curve, first, last) for curve in chart.curves]
    marks = [mark for mark in chart.marks if first <= mark.step <= last]
    events = [each._replace(steps=each.steps[_part(each.steps, first, last)]) for each in chart.events]
    return charts(Chart(f"{chart.title} near step {step:,}", curves, marks, events, half=True))


def charts(*candidates: Chart) -> list[Chart]:
    return [chart for chart in candidates if any(curve.steps for curve in chart.curves)]


def _gap(reference: Curve, other: Curve) -> Curve:
    """The absolute difference of two curves, without the steps at which neither is finite."""
    theirs = dict(zip(reference.steps, reference.values, strict=True))
    pairs = (
        (step, value, theirs[step]) for step, value in zip(other.steps, other.values, strict=True) if step in theirs
    )
    gaps = {step: abs(one - two) for step, one, two in pairs if math.isfinite(one) or math.isfinite(two)}
    return other._replace(steps=array("q", gaps), values=array("d", gaps.values()))


def _exactly(value: float | None, reference: float | None) -> Cell:
    """With enough digits to show a difference, and those that differ stressed."""
    if value is None or reference is None or number(value, 17) == number(reference, 17):
        return Cell("" if value is None else number(value, 9))
    digits = 9 if number(value, 9) != number(reference, 9) else 17
    ours, theirs = number(value, digits), number(reference, digits)
    alike = ours.partition("e")[2] == theirs.partition("e")[2]
    shared = next(size for size in range(len(ours), -1, -1) if theirs.startswith(ours[:size])) if alike else 0
    return Cell(ours[:shared], stressed=ours[shared:])


def listing(title: str, curves: Sequence[Curve], step: int, *, compared: bool) -> list[PageTable]:
    """The values around `step`. Where they are `compared`, the first curve is the reference."""
    last = max(step + _LISTED - 3, _LISTED - 1) if compared else step + 1
    if compared:  # list only steps that at least two curves reach
        last = min(last, max([step, *sorted(curve.steps[-1] for curve in curves if curve.steps)[:-1]]))
    parts = [_within(curve, last - _LISTED + 1, last) for curve in curves]
    near = [dict(zip(part.steps, part.values, strict=True)) for part in parts]
    steps = sorted(set(itertools.chain(*near)))

    def cell(values: Mapping[int, float], at: int) -> Cell:
        if compared:
            others = [each[at] for each in near if at in each and each is not values]
            return _exactly(values.get(at), near[0].get(at) if values is not near[0] else next(iter(others), None))
        value = values.get(at)
        return Cell("") if value is None else Cell(number(value, 6), Tone.PLAIN if math.isfinite(value) else Tone.BAD)

    rows = [[Cell(f"{at:,}"), *(cell(values, at) for values in near)] for at in steps]
    head, marked = ["step", *(curve.label for curve in curves)], steps.index(step) if step in steps else None
    return [PageTable(title, head, rows, numbers=range(len(head)), marked=marked, half=True)] if rows else []


def losses(
    curves: Sequence[Curve],
    step: int | None,
    marks: Sequence[ChartMark] = (),
    events: Sequence[Events] = (),
    note: str = "",
) -> list[Figure]:
    """The runs' losses, and if they first differ at a `step`, how."""
    parting = [] if step is None else [ChartMark(step, f"first difference, step {step:,}")]
    whole = Chart("Loss", curves, [*marks, *parting], merged(events), caption=note)
    # A single step is better read from the table, as is a distance that only the last step has.
    figures: list[Figure] = [whole] if any(len(curve.steps) > (step is not None) for curve in curves) else []
    gaps = [gap for curve in curves[1:] if any((gap := _gap(curves[0], curve)).values[:-1])]
    figures += charts(Chart(f"Distance in loss from the first run ({curves[0].label})", gaps, parting, half=True))
    if step is not None:
        figures += [*closer(whole, step), *listing("The losses in full", curves[:3], step, compared=True)]
    return figures
