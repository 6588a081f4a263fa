"""A few numbers by which a tensor is known again in the other framework, however it is laid out there."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy

Array = numpy.ndarray[Any, Any]
SAME = 4e-6
"""Sketches this close, against their largest value, are taken for one tensor. Sketches never decide a verdict."""
_RANKS = 33
_SAMPLES = 1024
MASKED = -5e3
"""-1e4, -1e9, the lowest float and -inf are one mask."""


@dataclass(frozen=True)
class Sketch:
    shape: tuple[int, ...]
    counts: tuple[int, int, int]
    """Of all values, the masked ones, and those that are NaN or +inf."""
    ranks: tuple[float, ...]
    """Evenly spaced values of the sorted rest, then their mean. Rounding moves them no more than it moves a value."""
    order: float
    """A weighted sum, which changes when the values change places."""
    whole: bool
    """They are integers or booleans."""

    @property
    def scale(self) -> float:
        return max(map(abs, self.ranks), default=0.0)

    def distance(self, other: Sketch) -> float:
        if self.counts != other.counts:
            return math.inf
        largest = max((abs(mine - theirs) for mine, theirs in zip(self.ranks, other.ranks, strict=True)), default=0.0)
        return largest and largest / max(self.scale, other.scale)

    def rearranges(self, other: Sketch) -> bool:
        return abs(self.order - other.order) > 1e-3 * self.scale

    def describe(self) -> str:
        kept = f"from {self.ranks[0]:.4g} to {self.ranks[-2]:.4g}, mean {self.ranks[-1]:.4g}" if self.ranks else ""
        odd = [
            f"{count} {what}" for count, what in zip(self.counts[1:], ("masked", "NaN or inf"), strict=True) if count
        ]
        return ", ".join(filter(None, [str(list(self.shape)), kept, *odd]))


def norm(values: Array | None) -> float:
    return 0.0 if values is None else math.sqrt(float(numpy.einsum("i,i", *[values.reshape(-1)] * 2, dtype=float)))


def gap(own: Array, ref: Array) -> Array:
    """Element by element. Infinite where only one is NaN or infinite."""
    difference: Array = numpy.atleast_1d(own - ref)
    numpy.abs(difference, out=difference)
    if not math.isfinite(difference.max(initial=0)):
        own, ref = numpy.atleast_1d(own, ref)
        difference[~numpy.isfinite(difference)] = math.inf
        difference[(own == ref) | (numpy.isnan(own) & numpy.isnan(ref))] = 0
    return difference


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


@functools.cache
def _weights() -> Array:
    return numpy.random.Generator(numpy.random.PCG64(0)).uniform(-1, 1, _SAMPLES)


@functools.lru_cache(256)
def _places(size: int) -> Array:
    return numpy.linspace(0, size - 1, min(size, _SAMPLES)).astype(numpy.int64)


def _order(values: Array) -> float:
    sample = values.flat[_places(values.size)].astype(numpy.float64)
    sample = numpy.where((sample > MASKED) & (sample < math.inf), sample, 0.0)
    return float(sample @ _weights()[: len(sample)])


def sketch(values: Array) -> Sketch:
    whole = values.dtype.kind != "f"
    ordered = numpy.sort(values.astype(numpy.float64) if whole else values, axis=None)
    low, high = map(int, ordered.searchsorted(numpy.array([-math.inf if whole else MASKED, math.inf], ordered.dtype)))
    kept, ranks = ordered[low:high], []
    if len(kept):
        places = numpy.arange(_RANKS) * (len(kept) - 1) // (_RANKS - 1)
        ranks = [*kept[places].tolist(), float(kept.mean(dtype=numpy.float64))]
    return Sketch(values.shape, (values.size, low, values.size - high), tuple(ranks), _order(values), whole)


def rearranged(known: Sketch, values: Array) -> Sketch:
    """For the same values in another layout, without sorting them again."""
    return replace(known, shape=values.shape, order=_order(values))
