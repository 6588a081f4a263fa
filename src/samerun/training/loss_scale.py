"""The factor on the loss that keeps small gradients from vanishing in fp16.

A step that overflows is computed again with half the factor, so no update is lost. All processes hold the same summed
gradients, so all take the same factor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from samerun.frameworks.backend import Tensors
from samerun.training.step import StepResult

N = TypeVar("N")
_LOWEST, _HIGHEST = 2.0**-8, 2.0**32
_STEPS_BEFORE_DOUBLING = 1000


@dataclass(frozen=True)
class LossScale:
    factor: float = 2.0**16
    """A power of two, so that dividing by it rounds nothing."""
    steps: int = 0
    """Since it last changed."""

    def apply(self, compute: Callable[[float], StepResult[N]], tensors: Tensors) -> tuple[StepResult[N], LossScale]:
        """The step's result under the largest factor that does not overflow, and the scale for the next step."""
        factor = self.factor
        while True:
            outcome = compute(factor)
            if all(map(math.isfinite, tensors.norms(list(outcome.gradients.values())))):
                return outcome, self._after_step_with(factor)
            if factor <= _LOWEST or not math.isfinite(outcome.loss):  # the factor is not to blame
                return outcome, self
            factor /= 2

    def _after_step_with(self, factor: float) -> LossScale:
        if factor != self.factor:
            return LossScale(factor)
        if self.steps + 1 < _STEPS_BEFORE_DOUBLING:
            return LossScale(factor, self.steps + 1)
        return LossScale(min(2 * factor, _HIGHEST))
