"""How far two sides may lie apart by rounding alone.

Each tolerance is a multiple of what the twin measured, plus a few units in the last place for what it cannot show:
another library sums in another order.
"""

from __future__ import annotations

import math

import numpy

from samerun.record.align.sketches import Array

SINGLE = 2.0**-23
_TIMES_NOISE = 4
_UNITS = 16
_UNEXPLAINED = 32
"""A gradient's tolerance is this many times wider while no layer's output differs. Faults of the backward pass are
large, and its rounding is the least well measured."""
_ALL_NOISE = 0.05
_WIDEST = 3e-3
"""The measured part of a relative tolerance is at most this. The twin strays far where a maximum changes places."""


class Tolerances:
    def __init__(self, noise: dict[tuple[str, int], float]) -> None:
        self._noise = noise
        self.epsilon = SINGLE

    def _relative(self, what: str, number: int, terms: int = 0) -> float:
        measured = _TIMES_NOISE * self._noise.get((what, number), 0.0)
        # A 16-bit type rounds a result once, and sums in single precision.
        least = (_UNITS + math.sqrt(terms) / 2) * SINGLE + (4 * self.epsilon if self.epsilon > SINGLE else 0)
        return least + min(measured, max(_WIDEST, 8 * self.epsilon))

    def output(self, number: int, scale: float, terms: int) -> float:
        return self._relative("output", number, terms) * scale

    def loss(self, scale: float, terms: int) -> float:
        return 2 * self._relative("loss", 0, terms) * scale

    def statistic(self, scale: float, terms: int) -> float:
        return 8 * self._relative("statistic", 0, terms) * scale

    def is_all_noise(self, number: int, scale: float, largest: float) -> bool:
        """True for a weight whose gradient is only rounding noise, such as the bias of attention's keys."""
        return self._noise.get(("gradient", number), 0.0) > _ALL_NOISE and scale < self.negligible(largest)

    def negligible(self, largest: float) -> float:
        return max(1e-4, 4 * self.epsilon) * largest

    def gradient(self, number: int, scale: float, largest: float, terms: int, *, explained: bool) -> float:
        if self.is_all_noise(number, scale, largest):
            return self.negligible(largest)
        relative = self._relative("gradient", number, terms)
        if not explained:
            relative = max(relative, min(relative * _UNEXPLAINED, 1e-2))
        return relative * scale + self.epsilon * largest / (8 if explained else 1)

    def update(self, after: Array, change: float, epsilon: float) -> Array:
        """Both rules got the same gradients, so only the weight and the rule's constants are rounded."""
        allowed: Array = numpy.abs(numpy.atleast_1d(after))
        allowed *= 5 * max(epsilon, SINGLE)
        allowed += max(max(1e-4, 4 * epsilon) * change, 1e-37)
        return allowed


def disturbed(values: Array, epsilon: float, salt: int) -> Array:
    """Each value moved by up to two units in its last place."""
    draws = numpy.random.Generator(numpy.random.PCG64(salt)).uniform(-2, 2, min(values.size, 8191))
    factors = numpy.resize((1 + max(epsilon, SINGLE) * draws).astype(values.dtype), values.shape)
    return numpy.asarray(values * factors)
