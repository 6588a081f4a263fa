"""The samples in the recorded calls of a model, and a sample's part of any tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy

from samerun.record.align.by_sample import Call
from samerun.record.align.sketches import Array, gap, norm
from samerun.record.align.step_files import Arrays
from samerun.record.align.steps import StoredArray


@dataclass(eq=False)
class LoadedCall:
    call: Call
    rank: int
    number: int
    """Its place among the calls of its rank and step."""
    arrays: Arrays
    unbatched: bool = False
    """It is given one sample without a batch axis, and the other side's calls have that axis."""
    rows: int = 1
    width: int = 1
    """The length to which its sequences are padded."""

    def _load(self, stored: Mapping[str, StoredArray]) -> dict[str, Array]:
        return {name: self.arrays.get(each) for name, each in stored.items()}

    @cached_property
    def inputs(self) -> dict[str, Array]:
        return self._load(self.call.inputs)

    @cached_property
    def outputs(self) -> dict[str, Array]:
        return self._load(self.call.outputs)

    @cached_property
    def slopes(self) -> dict[str, Array]:
        return self._load(self.call.slopes)


class Sample(NamedTuple):
    call: LoadedCall
    row: int
    start: int = 0
    length: int = 1
    """Its positions in the row, without padding."""


class Pair(NamedTuple):
    own: Sample
    ref: Sample

    @property
    def length(self) -> int:
        """A language model's inputs lack the last token of the longest row, which is another row in another batch."""
        return min(self.own.length, self.ref.length)


def matching_names(own: Mapping[str, StoredArray], ref: Mapping[str, StoredArray]) -> list[tuple[str, str]]:
    """Pair the tensors of two calls: by name, and else those of one type in their order. An export renames them."""

    def kind(stored: StoredArray) -> tuple[bool, bool]:
        return numpy.dtype(stored.dtype).kind == "f", not stored.shape

    rules = (
        lambda ours, theirs: ours == theirs and len(own[ours].shape) == len(ref[theirs].shape),
        lambda ours, theirs: kind(own[ours]) == kind(ref[theirs]) and len(own[ours].shape) == len(ref[theirs].shape),
        lambda ours, theirs: not found and kind(own[ours]) == kind(ref[theirs]),
        lambda ours, theirs: not found and bool(own[ours].shape) and bool(ref[theirs].shape),
    )
    found: dict[str, str] = {}
    for fits in rules:
        for ours, theirs in itertools.product(own, ref):
            if ours not in found and theirs not in found.values() and fits(ours, theirs):  # type: ignore[no-untyped-call]
                found[ours] = theirs
    return [(name, found[name]) for name in own if name in found]


def _rows_of(values: Array, sample: Sample) -> Iterator[Array]:
    rows, row = sample.call.rows, sample.row
    if rows == 1:
        yield values
        return
    if values.shape[:1] == (rows,):
        yield values[row]
    if values.shape[1:2] == (rows,):
        yield values[:, row]
    if values.ndim and len(values) > rows and len(values) % rows == 0:  # flattened with its positions or its heads
        yield values.reshape(rows, -1, *values.shape[1:])[row]


def views(values: Array, sample: Sample, length: int) -> list[Array]:
    """The ways in which a tensor of the sample's call may hold the sample's values, with and without its padding.

    Only sizes tell which axes run over the batch and over the positions, so there may be several.
    """
    found, width = [], sample.call.width
    for row in _rows_of(values, sample):
        axes = [axis for axis, size in enumerate(row.shape) if size in (width, width - 1) and width > max(length, 1)]
        for chosen in itertools.chain.from_iterable(itertools.combinations(axes, n) for n in range(len(axes) + 1)):
            spans = [
                slice(sample.start, sample.start + length - (width - size)) if axis in chosen else slice(None)
                for axis, size in enumerate(row.shape)
            ]
            if (view := row[tuple(spans)] if spans else row).size:
                found.append(numpy.squeeze(view))
    return found


def root_mean_square(values: Array) -> float:
    return norm(values.astype(float)) / math.sqrt(values.size or 1)


def difference(own: Array, ref: Array) -> Array:
    with numpy.errstate(all="ignore"):
        return gap(own.astype(float), ref.astype(float))


class Closest(NamedTuple):
    error: float
    """The root mean square of the differences."""
    own_view: int
    ref_view: int


def closest(own: Sequence[Array], ref: Sequence[Array], counted: Sequence[Array] | None = None) -> Closest | None:
    """The two views that agree best. Where `counted` has a zero, in the layout of `ref`, a difference is ignored."""
    found = []
    for (here, ours), (there, theirs) in itertools.product(enumerate(own), enumerate(ref)):
        if ours.shape == theirs.shape:
            errors = difference(ours, theirs)
            if counted is not None:
                errors = errors[numpy.atleast_1d(counted[there]) != 0]
            found.append(Closest(root_mean_square(errors), here, there))
    return min(found, default=None)
