"""The figures of an `align`: both losses, and each compared thing's error against its tolerance."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from samerun.record.align.measures import Alignment, Measure
from samerun.report.page import axes, series
from samerun.report.page.axes import Axis, number
from samerun.report.page.content import Bar, Bars, Cell, Curve, Figure, PageTable, Tone

_RANGE = 1e-6, 1e8
"""Of errors as multiples of their tolerance. Bars end there."""
_MOST_BARS = 200
_MOST_ROWS, _NEIGHBOURS = 30, 6


def _excess(measure: Measure) -> float:
    return math.inf if math.isnan(measure.excess) else measure.excess


def _tone(measure: Measure) -> Tone:
    return Tone.BAD if _excess(measure) > 1 else Tone.GOOD


def _axis(measures: Sequence[Measure]) -> Axis:
    sizes = [min(max(_excess(each), _RANGE[0]), _RANGE[1]) for each in measures if 0 < _excess(each) < math.inf]
    return axes.logarithmic(0, max([10, *sizes]), min([0.01, *sizes]))


def _height(measure: Measure, axis: Axis) -> float:
    return min(1.0, axis.place(min(_excess(measure), 100 * _RANGE[1])))


def _bars(measures: Sequence[Measure], axis: Axis) -> Bars:
    def bar(measure: Measure) -> Bar:
        words = f"error {number(measure.error, 3)}, tolerance {number(measure.tolerance, 3)}, step {measure.step}"
        return Bar(f"{measure.name}: {words}", _height(measure, axis), _tone(measure))

    groups, size = {}, math.ceil(len(measures) / _MOST_BARS)
    for what in dict.fromkeys(each.what for each in measures):
        alike = [each for each in measures if each.what == what]
        groups[what] = [bar(max(alike[at : at + size], key=_excess)) for at in range(0, len(alike), size)]
    caption = "A bar for each layer or parameter" if size == 1 else f"Each bar is the worst of {size} neighbours"
    caption += ", in the order in which a step meets them. Its height is the error as a multiple of the tolerance."
    return Bars("Error against tolerance", groups, axis.ticks, ("tolerance", axis.place(1)), caption)


def _table(measures: Sequence[Measure], axis: Axis) -> PageTable:
    everything = range(len(measures))
    first = min((at for at in everything if _excess(measures[at]) > 1), key=lambda at: measures[at].step, default=None)
    near = [] if first is None else everything[max(0, first - _NEIGHBOURS) : first + _NEIGHBOURS + 1]
    worst = sorted(everything, key=lambda at: -_excess(measures[at]))
    shown = sorted(itertools.islice(dict.fromkeys([*near, *worst]), _MOST_ROWS))
    rows = [
        [
            Cell(each.name),
            Cell(each.what),
            Cell("", _tone(each), bar=(_height(each, axis), axis.place(1))),
            Cell(number(each.error, 3), Tone.BAD if _tone(each) is Tone.BAD else Tone.PLAIN),
            *(Cell(number(value, 3)) for value in (each.tolerance, each.scale)),
            Cell(f"{each.step:,}"),
        ]
        for each in (measures[at] for at in shown)
    ]
    caption = "The error is the largest difference of any element, at the step where it was worst. For two runs of one "
    caption += "model it is a norm of the differences. The bar shows it "
    caption += "on a logarithmic scale, the mark is the tolerance, and the size is that of the reference's values."
    if len(shown) < len(measures):
        which = "the worst" if first is None else "those around the first that fails, and the worst"
        caption += f" Of {len(measures):,} rows, these are {which}; alignment.json has them all."
    head = ["layer or parameter", "compared", "", "error", "tolerance", "size", "step"]
    marked = None if first is None else shown.index(first)
    return PageTable("Error per layer", head, rows, caption, range(3, len(head)), marked)


def _curve(label: str, losses: Sequence[float | None], colour: int) -> Curve:
    known = {step: float(loss) for step, loss in enumerate(losses) if loss is not None}
    return Curve(label, list(known), list(known.values()), colour)


def figures(alignment: Alignment, step: int | None) -> list[Figure]:
    # Each parameter has a learning rate, and those that agree would fill a third of the table.
    measures = [each for each in alignment.measures if each.what != "rate" or _tone(each) is Tone.BAD]
    axis = _axis(measures)
    curves = [_curve("reference", alignment.ref_losses, 0), _curve("port", alignment.port_losses, 1)]
    overview: list[Figure] = [_bars(measures, axis)] if len(measures) > _MOST_ROWS else []
    losses = series.losses(curves, step)
    if all(_tone(each) is Tone.GOOD for each in measures if each.what == "loss"):  # their last digits are only rounding
        losses = [figure for figure in losses if not isinstance(figure, PageTable)]
    return [*overview, *([_table(measures, axis)] if measures else []), *losses]
