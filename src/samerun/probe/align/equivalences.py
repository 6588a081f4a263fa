"""The declared equivalences: where a faithful port cannot do exactly what its reference does."""

from __future__ import annotations

import math

import numpy

from samerun.record.align.sketches import Array
from samerun.record.align.steps import UpdateRule

RUNNING_VARIANCE = "running-variance"
RMSPROP_EPSILON = "rmsprop-epsilon"
ADAMAX_EPSILON = "adamax-epsilon"


class RunningVariances:
    """torch adds a batch's unbiased variance to the running one, and Paddle on a CPU the biased one."""

    def __init__(self) -> None:
        self._corrections: dict[int, Array] = {}

    def add(self, number: int, before: Array, after: Array, momentum: float, count: int, *, biased: bool) -> None:
        if count > 1:
            added = after - (1 - momentum) * before
            earlier = (1 - momentum) * self._corrections.get(number, 0.0)
            self._corrections[number] = earlier + (added / (count - 1) if biased else -added / count)

    def corrected(self, number: int, values: Array) -> Array | None:
        correction = self._corrections.pop(number, None)
        return None if correction is None else values + correction


class RmspropEpsilons:
    """torch divides by sqrt(v) + eps, and Paddle by sqrt(v + epsilon). With epsilon = eps², tiny gradients differ."""

    def __init__(self) -> None:
        self._carried: dict[int, Array] = {}

    @staticmethod
    def applies(ours: UpdateRule, theirs: UpdateRule) -> bool:
        low, high = sorted(each.settings.get("epsilon", 0.0) for each in (ours, theirs))
        return ours.optimizer.lower() == theirs.optimizer.lower() == "rmsprop" and math.isclose(
            low, high**2, rel_tol=1e-3
        )

    def allowance(self, number: int, gradient: Array, ours: UpdateRule, theirs: UpdateRule) -> Array:
        epsilon = max(each.settings["epsilon"] for each in (ours, theirs))
        least = math.sqrt(1 - ours.settings.get("rho", 0.0)) * numpy.abs(gradient.astype(float))  # of sqrt(v)
        step = ours.rate * numpy.abs(gradient) * (1 / numpy.hypot(least, epsilon) - 1 / (least + epsilon))
        self._carried[number] = 2 * step + ours.settings.get("momentum", 0.0) * self._carried.get(number, 0.0)
        return self._carried[number]


class AdamaxEpsilons:
    """torch adds epsilon to the new gradient before it takes the maximum, and Paddle to the old maximum."""

    def __init__(self) -> None:
        self._maxima: dict[int, tuple[int, Array]] = {}

    @staticmethod
    def applies(ours: UpdateRule, theirs: UpdateRule) -> bool:
        return ours.optimizer == theirs.optimizer == "Adamax" and ours.settings["epsilon"] == theirs.settings["epsilon"]

    def allowance(self, number: int, gradient: Array, ours: UpdateRule) -> Array:
        steps, maxima = self._maxima.get(number, (0, numpy.zeros_like(gradient)))
        maxima = numpy.maximum(ours.settings["beta2"] * maxima, numpy.abs(gradient))
        self._maxima[number] = steps + 1, maxima
        added = (steps + 1) * ours.settings["epsilon"]
        allowed: Array = 2 * ours.rate * added / (maxima + added)
        return allowed
