"""Which of the reference's data tensors stands for one of the port's."""

from __future__ import annotations

import numpy

from samerun.record.align.sketches import Array, squeezed
from samerun.record.align.steps import Batch


def is_mask(values: Array) -> bool:
    """Rows of zeros and of one other value, in whatever type."""
    if not squeezed(values.shape[1:]):
        return False
    other = values.max() or values.min()
    return bool(((values == 0) | (values == other)).all())


def kind(batch: Batch) -> tuple[str, int, int]:
    """A tensor's type, rows and rank. These identify a field in every batch, whatever its padding."""
    values = batch.values
    what = "mask" if batch.mask else "real" if numpy.dtype(values.dtype).kind == "f" else "whole"
    return what, values.shape[0], len(squeezed(values.shape[1:]))


def label(batch: Batch) -> str:
    """A name for the tensor that is the same in every run, and at every step if its shape stays."""
    return f"{batch.site} {batch.values.dtype} {batch.values.shape}"


class Counterparts:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, int, int], list[Batch]] = {}

    def add(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._waiting.setdefault(kind(batch), []).append(batch)

    def take(self, own: Batch) -> Batch | None:
        waiting = self._waiting.get(kind(own))
        return waiting.pop(0) if waiting else None


def _as_marked(values: Array, own: Array) -> Array:
    """A mask may mark what is kept or what is hidden. The first position of each row tells which: it is kept."""
    ours, theirs = (each.reshape(len(each), -1)[:, 0] != 0 for each in (own, values))
    if ours.all() != ours.any() or theirs.all() != theirs.any():
        return values
    marked = (values != 0) == (ours[0] == theirs[0])
    return numpy.where(marked, own.max() or own.min() or 1, 0).astype(own.dtype)


def laid_out(values: Array, own: Array) -> Array:
    """The reference's batch in the layout of the port's. It keeps its own lengths."""
    shape = own.shape
    if is_mask(values) and is_mask(own):
        values = _as_marked(values, own)
    if values.ndim == len(shape) >= 3 and values.shape != shape:
        for source, target in ((1, -1), (-1, 1)):  # channels first against channels last
            if (moved := numpy.moveaxis(values, source, target)).shape == shape:
                return moved
    if len(lengths := squeezed(values.shape[1:])) == len(squeezed(shape[1:])):
        sizes = iter(lengths)
        return values.reshape([len(values), *(size if size == 1 else next(sizes) for size in shape[1:])])
    return values
