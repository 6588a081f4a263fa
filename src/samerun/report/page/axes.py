"""Choose an axis for some values, with round ticks, and write numbers for people."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_TICKS = 5
_WIDEST_LINEAR = 50
"""Where the largest value is more times the usual one, a linear axis would show nothing else."""
_FLAT = 1e-6
_EXTREME = 1e100
"""Arithmetic on a linear axis could overflow beyond this, and underflow beyond its inverse."""


class Tick(NamedTuple):
    at: float
    """From 0 to 1."""
    label: str


@dataclass(frozen=True)
class Axis:
    place: Callable[[float], float]
    """From 0 to 1."""
    ticks: list[Tick]
    logarithmic: bool = False


def number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "NaN"
    mantissa, _, exponent = f"{value:.{digits}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def _round_stride(span: float) -> float:
    power: float = 10.0 ** math.floor(math.log10(span / _TICKS))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= _TICKS + 1)


def over_steps(first: int, last: int) -> Axis:
    margin = max(0.5, (last - first) / 100)

    def place(step: float) -> float:
        return (step - first + margin) / (last - first + 2 * margin)

    stride = max(1, round(_round_stride(max(1, last - first))))
    steps = range(-(-first // stride) * stride, last + 1, stride)
    return Axis(place, [Tick(place(step), f"{step:,}") for step in steps])


def _linear(low: float, high: float) -> Axis:
    size = max(abs(low), abs(high))
    if high - low <= size * _FLAT:
        low, high = (low - size / 10, high + size / 10) if size else (0, 1)
    stride = _round_stride(high - low)
    first, last = math.floor(low / stride), math.ceil(high / stride)
    digits = max(4, math.ceil(math.log10(max(abs(first), abs(last)))) + 2)

    def place(value: float) -> float:
        return (value / stride - first) / (last - first)

    values = [count * stride for count in range(first, last + 1)]
    return Axis(place, [Tick(place(value), number(value, digits)) for value in values])


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -3 <= exponent <= 3 else f"1e{exponent}"


def logarithmic(low: float, high: float, smallest: float) -> Axis:
    """In decades from `smallest`, the least size to tell apart. Zero lies one tick below, and negatives mirror it."""
    floor = math.floor(math.log10(smallest))
    decades = sum(max(0.0, math.log10(size) - floor) for size in (-low, high) if size > 0)
    stride = max(1, math.ceil(decades / (_TICKS + 1)))
    floor -= floor % stride

    def height(value: float) -> float:
        above = (math.log10(abs(value)) - floor) / stride if value else -math.inf
        return math.copysign(above + 1 if above >= 0 else 10 ** (above * stride), value)

    first = math.floor(height(low))
    last = max(first + 1, math.ceil(height(high)))

    def place(value: float) -> float:
        return (height(value) - first) / (last - first)

    def label(level: int) -> str:
        sign = "-" if level < 0 else ""
        return sign + _power(floor + (abs(level) - 1) * stride) if level else "0"

    ticks = [Tick((level - first) / (last - first), label(level)) for level in range(first, last + 1)]
    return Axis(place, ticks, logarithmic=True)


def over_values(values: Sequence[float]) -> Axis:
    """The values are finite."""
    low, high = min(values, default=0), max(values, default=0)
    sizes = sorted(abs(value) for value in values if value)
    if not sizes:
        return _linear(low, high)
    usual, largest = sizes[len(sizes) // 2], sizes[-1]
    smallest = sizes[0] if low >= 0 else usual
    steep = largest / _WIDEST_LINEAR > usual or (low >= 0 and largest / _WIDEST_LINEAR**2 > sizes[len(sizes) // 10])
    if steep or not 1 / _EXTREME < largest < _EXTREME:
        return logarithmic(low, high, smallest)
    return _linear(low, high)
