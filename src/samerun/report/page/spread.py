"""Which tensors of two runs differ at which steps."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from samerun.record.run import Ending, Run
from samerun.record.steps import TAG_BYTES, Layout, Part, Step
from samerun.report.page.content import Spread, SpreadRow

_SINGLE_STEPS = 12
"""After this many steps, columns widen: a difference reaches most layers within a few steps."""
_MOST_WIDE_COLUMNS = 12
_FEWEST_ROWS, _MOST_ROWS = 8, 48
_STOPPED = (
    "The rerun was stopped at its first difference. For the steps after it, record two runs with samerun run, and give "
    "both to samerun report."
)
_STATES = {(False, False): "same", (True, False): "gradients", (False, True): "weights", (True, True): "both"}


@dataclass
class _Column:
    first: int
    last: int
    wholes: set[Part] = field(default_factory=set)
    """The parts whose digests differ."""
    layouts: dict[int, Layout] = field(default_factory=dict)
    """By their `id`: to hash one at every step would read all its names."""
    bits: dict[tuple[int, Part], tuple[int, int]] = field(default_factory=dict)
    """The bits in which the tags differ at any of the steps, and the tags' length."""

    def add(self, ours: Step, theirs: Step, parts: Iterable[Part]) -> None:
        comparable = len(ours.layout.names) == len(theirs.layout.names)
        if comparable:
            self.layouts[id(ours.layout)] = ours.layout
        if ours.digests == theirs.digests:
            return
        for part in parts:
            if ours.digests.get(part) == theirs.digests.get(part):
                continue
            self.wholes.add(part)
            if comparable and part in ours.tags and part in theirs.tags:
                tags, key = ours.tags[part], (id(ours.layout), part)
                bits = int.from_bytes(tags, "big") ^ int.from_bytes(theirs.tags[part], "big")
                self.bits[key] = bits | self.bits.get(key, (0, 0))[0], max(len(tags), len(theirs.tags[part]))

    def differing(self, *parts: Part) -> set[str]:
        names: set[str] = set()
        for (key, part), (bits, length) in self.bits.items():
            if part in parts:
                layout = self.layouts[key]
                changed, unchanged = (Step(0, {}, layout, {part: each.to_bytes(length, "big")}) for each in (bits, 0))
                names.update(changed.differing_tensors(unchanged, part))
        return names

    @property
    def label(self) -> str:
        if self.last < 0:
            return "start"
        return f"{self.first:,}" if self.first == self.last else f"{self.first:,} to {self.last:,}"


def _edges(start: int, step: int, end: int) -> list[int]:
    """Where the columns begin: one for the early steps, one each around `step`, and then wider and wider ones."""
    singles = range(max(start, step - 2), min(end, step + _SINGLE_STEPS))
    growth = max(2.0, ((end - step) / _SINGLE_STEPS) ** (1 / _MOST_WIDE_COLUMNS)) if end > step else 2.0
    wide = (step + round(_SINGLE_STEPS * growth**turn) for turn in range(_MOST_WIDE_COLUMNS))
    return sorted({start, *singles, *(edge for edge in wide if edge < end)})


def _collect(pairs: Iterable[tuple[Step, Step]], edges: Sequence[int]) -> list[_Column]:
    columns: dict[int, _Column] = {}
    parts = [part for part in Part if part is not Part.INITIAL]
    for ours, theirs in pairs:
        if Part.INITIAL in ours.digests and Part.INITIAL in theirs.digests:
            columns.setdefault(-1, _Column(-1, -1)).add(ours, theirs, [Part.INITIAL])
        at = bisect.bisect_right(edges, ours.index)
        column = columns.get(at) or columns.setdefault(at, _Column(ours.index, ours.index))
        column.last = ours.index
        column.add(ours, theirs, parts)
    return list(columns.values())


def _by_stem(names: Sequence[str], depth: int) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(".".join(name.split(".")[:depth]), []).append(name)
    return {members[0] if len(members) == 1 else f"{stem}.*": members for stem, members in groups.items()}


def _layers(names: Sequence[str]) -> dict[str, list[str]]:
    """The tensors under the longest beginnings of their names that leave few enough rows."""
    finer = groups = _by_stem(names, depth := max((name.count(".") for name in names), default=0) + 1)
    while len(groups) > _MOST_ROWS:
        finer, groups = groups, _by_stem(names, depth := depth - 1)
    if groups is finer or len(groups) >= _FEWEST_ROWS:
        return groups
    labels, size = list(finer), -(-len(finer) // _MOST_ROWS)  # as with one long list of layers
    parts = [labels[at : at + size] for at in range(0, len(labels), size)]
    return {" to ".join(dict.fromkeys([part[0], part[-1]])): [n for at in part for n in finer[at]] for part in parts}


def _row(name: str, cells: Sequence[str], columns: Sequence[_Column]) -> SpreadRow:
    first = next((column for column, cell in zip(columns, cells, strict=True) if cell not in ("same", "unknown")), None)
    if first is None:
        return SpreadRow(name, cells, "")
    return SpreadRow(name, cells, "from the start" if first.last < 0 else f"from step {first.label}")


def picture(first: Run, other: Run, stream: str, step: int, *, start: int = 0, which: str = "") -> list[Spread]:
    """The runs first differ at `step`. The first step of `other` stands for step `start`."""
    ours, theirs = (run.manifest.steps.get(stream, 0) for run in (first, other))
    end = min(ours, start + theirs)
    pairs = zip(itertools.islice(first.steps(stream), start, None), other.steps(stream), strict=False)
    columns = _collect(pairs, _edges(start, step, end))
    if not any(column.wholes for column in columns):
        return []
    rows = []
    for part in (Part.BATCH, Part.LOSS):
        cells = ["unknown" if each.last < 0 else "value" if part in each.wholes else "same" for each in columns]
        rows.append(_row(f"the {part.value}", cells, columns))
    lists = sorted({layout.names for column in columns for layout in column.layouts.values()})
    names = list(dict.fromkeys(itertools.chain(*lists)))
    sets = [
        (
            {name for layout in column.layouts.values() for name in layout.names},
            column.differing(Part.GRADIENTS),
            column.differing(Part.INITIAL, Part.WEIGHTS),
        )
        for column in columns
    ]
    layers = _layers(names)
    for label, members in layers.items():
        found = ([not each.isdisjoint(members) for each in three] for three in sets)
        cells = [_STATES[gradients, weights] if seen else "unknown" for seen, gradients, weights in found]
        rows.append(_row(label, cells, columns))
    caption = ["A cell is coloured if anything in it differs in any bit."]
    if len(layers) < len(names):
        caption.append(f"The {len(names):,} tensors are shown by layer.")
    if len(names) > TAG_BYTES:
        caption.append("So many are recorded in groups, so a tensor's neighbours show with it.")
    if not names:
        caption.append("The runs have other numbers of tensors, so these cannot be paired.")
    if other.ending is Ending.STOPPED and end == step + 1 < ours:
        caption.append(_STOPPED)
    title = "How the difference spreads" + (f", in {which}" if which else "")
    return [Spread(title, [column.label for column in columns], rows, " ".join(caption))]
