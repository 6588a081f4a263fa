"""Paddle's Adam saves no step count, only each beta to the power of the count plus one. Nor does it save the betas."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy

DEFAULT_BETAS = (0.9, 0.999)
_USUAL_BETAS = ((0.9, 0.5, 0.8, 0.85, 0.95, 0.98, 0.99, 0.0), (0.999, 0.99, 0.98, 0.95, 0.9, 0.995, 0.998, 0.9999))
_SMALLEST = 1e-37
"""Below this a float32 loses precision, and finally stops changing when multiplied by a beta."""
_MOST_STEPS = 10_000_000


def power(beta: float, steps: int) -> float:
    """What Paddle holds after `steps` updates, to the bit: it multiplies in float32, once for each."""
    factors = numpy.full(min(steps, _MOST_STEPS) + 1, beta, numpy.float32)
    return float(numpy.multiply.accumulate(factors)[-1])


def underflowed(powers: Sequence[float]) -> bool:
    return all(0 <= value < _SMALLEST for value in powers)


def steps_from(powers: Sequence[float], betas: Sequence[float] = DEFAULT_BETAS) -> int | None:
    """The number of updates, if the powers bear these betas out."""
    pairs = list(zip(powers, betas, strict=False))
    alive = [(value, beta) for value, beta in pairs if _SMALLEST <= value < 1 and 0 < beta < 1]
    if not alive:
        return None
    value, beta = max(alive)
    steps = round(math.log(value) / math.log(beta)) - 1
    if not 0 <= steps <= _MOST_STEPS:
        return None
    # Two powers vouch for each other. One alone is near some power of any beta, so it must be exact.
    tolerance = 1e-4 if len(alive) > 1 else 1e-9

    def fits(value: float, beta: float) -> bool:
        expected = (power(beta, steps), beta ** (steps + 1), float(numpy.float32(beta)) ** (steps + 1))
        return any(underflowed((value, one)) or math.isclose(value, one, rel_tol=tolerance) for one in expected)

    return steps if all(itertools.starmap(fits, pairs)) else None


def usual_betas(powers: Sequence[float]) -> tuple[float, float] | None:
    """The usual pair of betas that fits the powers, if just one does."""
    fitting = [betas for betas in itertools.product(*_USUAL_BETAS) if steps_from(powers, betas) is not None]
    return fitting[0] if len(fitting) == 1 else None
