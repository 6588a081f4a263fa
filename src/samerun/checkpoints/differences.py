"""Compare tensors and plain values, and collect how they differ."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy

from samerun.checkpoints import contents, layout, moments
from samerun.checkpoints.contents import Role
from samerun.checkpoints.stored import Array, Stored, UnknownObject, same_bits, shape_text, some
from samerun.findings import Verdict

_BLOCK = 1 << 20
_LEARNED = re.compile(r"^(weight|bias|running_|_mean|_variance|in_proj_|(gamma|beta|[wb]_\d+)$)|_weight$")


class DifferenceKind(enum.Enum):
    NON_FINITE = "non-finite"
    MISSING = "missing"
    RESHAPED = "reshaped"
    CHANGED = "changed"


@dataclass(frozen=True)
class Difference:
    name: str
    kind: DifferenceKind
    detail: str
    max_abs: float | None = None
    relative: float | None = None
    """The norm of the difference over the norm of the first."""


@dataclass(frozen=True)
class Comparison:
    first: Path
    second: Path
    compared: int
    differences: tuple[Difference, ...]
    skipped: tuple[str, ...]
    """What was met and could not be compared, and why."""
    notes: tuple[str, ...]
    part: Role | None
    """The part that was compared, if one side holds only weights or only optimizer state, and the other holds more."""

    @property
    def verdict(self) -> Verdict:
        if self.differences:
            return Verdict.DIVERGED
        return Verdict.INCONCLUSIVE if self.skipped or not self.compared else Verdict.IDENTICAL


def _blocks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    flat = [array.reshape(-1) for array in arrays]
    wide = numpy.complex128 if any(array.dtype.kind == "c" for array in arrays) else numpy.float64
    for start in range(0, flat[0].size, _BLOCK):
        yield tuple(array[start : start + _BLOCK].astype(wide) for array in flat)


def _non_finite(name: str, a: Array, b: Array) -> str | None:
    """Describe the values that are not finite. A mask or a best loss may be infinite, if it is so on both sides."""
    with numpy.errstate(invalid="ignore"):
        counts = [int(array.size - numpy.isfinite(array).sum()) for array in (a, b)]
        if not any(counts):
            return None
        learned = _LEARNED.search(layout.split(name)[1]) or "/" in name
        if not learned and all(
            numpy.array_equal(x[~numpy.isfinite(x)], y[~numpy.isfinite(y)]) for x, y in _blocks(a, b)
        ):
            return None
    return f"NaN or infinite: {counts[0]:,} of {a.size:,} values in the first, {counts[1]:,} in the second"


def measure(name: str, first: Stored, second: Stored, tolerance: float) -> Difference | None:
    a, b = first.read(), second.read()
    if detail := _non_finite(name, a, b):
        return Difference(name, DifferenceKind.NON_FINITE, detail)
    if same_bits(a, b):
        return None
    largest = squares = size = 0.0
    changed = 0
    with numpy.errstate(all="ignore"):
        for x, y in _blocks(a, b):
            gaps = numpy.where(x == y, 0, numpy.abs(x - y))
            changed += int(numpy.count_nonzero(gaps))
            largest, squares = max(largest, float(gaps.max())), squares + float(numpy.square(gaps).sum())
            size += float(numpy.square(numpy.abs(x[numpy.isfinite(x)])).sum())
    if tolerance and largest <= tolerance:
        return None
    relative = math.sqrt(squares / size) if 0 < size < math.inf and squares < math.inf else None
    detail = f"{changed:,} of {a.size:,} values, by up to {largest:.3g}" if changed else "equal as numbers, not as bits"
    detail += f" (relative {relative:.3g})" if relative else ""
    detail += f"; {first.dtype} against {second.dtype}" if first.dtype != second.dtype else ""
    return Difference(name, DifferenceKind.CHANGED, detail, largest if math.isfinite(largest) else None, relative)


@dataclass
class Differences:
    """What has been found so far in one comparison."""

    tolerance: float
    compared: int = 0
    differences: list[Difference] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    part: Role | None = None
    odd_tensors: list[str] = field(default_factory=list)
    objects: list[str] = field(default_factory=list)
    """The entries that are objects of unknown classes."""

    def result(self, first: Path, second: Path) -> Comparison:
        differences = sorted(self.differences, key=lambda difference: list(DifferenceKind).index(difference.kind))
        skipped, notes = list(self.skipped), list(self.notes)
        if self.odd_tensors:
            skipped.append(f"sparse, quantized or sharded tensors: {some(self.odd_tensors)}")
        if self.objects:
            notes.append(f"compared by their classes and the values that they hold: {some(self.objects, 2)}")
        return Comparison(first, second, self.compared, tuple(differences), tuple(skipped), tuple(notes), self.part)

    def missing(self, name: str, *, in_first: bool) -> None:
        self.differences.append(
            Difference(name, DifferenceKind.MISSING, f"only in the {'first' if in_first else 'second'}")
        )

    def reshaped(self, name: str, first: Stored, second: Stored) -> None:
        detail = f"{shape_text(first.shape)} against {shape_text(second.shape)}"
        self.differences.append(Difference(name, DifferenceKind.RESHAPED, detail))

    def value(self, name: str, first: Any, second: Any) -> None:
        if contents.is_odd_tensor(first) or contents.is_odd_tensor(second):
            self.odd_tensors.append(name)
            return
        self.compared += 1
        if isinstance(first, Stored) and isinstance(second, Stored):
            if first.shape != second.shape:
                self.reshaped(name, first, second)
            elif difference := measure(name, first, second, self.tolerance):
                self.differences.append(difference)
        elif (a := _brief(first)) != (b := _brief(second)):
            self.differences.append(Difference(name, DifferenceKind.CHANGED, f"{str(a)[:60]} against {str(b)[:60]}"))
        elif a == "nan" and not isinstance(first, str):
            self.differences.append(Difference(name, DifferenceKind.NON_FINITE, "NaN on both sides"))
        elif isinstance(first, UnknownObject):
            self._objects(name, list(first.inside()), list(second.inside()))
            self.objects.append(f"{name} ({first.name})")

    def tensors_among(self, name: str, first: Iterable[Any], second: Iterable[Any]) -> None:
        tensors = ([value for value in side if isinstance(value, Stored)] for side in (first, second))
        self.values(*({f"{name}[{at}]": tensor for at, tensor in enumerate(side)} for side in tensors))

    def include(self, file: str, other: Differences) -> None:
        """Add what was found in one file of two folders."""
        self.compared += other.compared
        self.differences += [dataclasses.replace(each, name=f"{file}: {each.name}") for each in other.differences]
        self.skipped += [f"{file}: {reason}" for reason in other.skipped]
        self.odd_tensors += [f"{file}: {name}" for name in other.odd_tensors]

    def _objects(self, name: str, first: list[Any], second: list[Any]) -> None:
        """Compare two objects of unknown classes by the values that their pickles hold, in order."""
        self.tensors_among(name, first, second)
        plain = ([repr(value) for value in side if not isinstance(value, Stored)] for side in (first, second))
        for ours, theirs in itertools.zip_longest(*plain, fillvalue="nothing more"):
            if ours != theirs:
                self.differences.append(
                    Difference(name, DifferenceKind.CHANGED, f"holds {ours[:60]} against {theirs[:60]}")
                )
                break

    def values(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
        for name in {**first, **second}:
            if name in first and name in second:
                self.value(name, first[name], second[name])
            else:
                self.missing(name, in_first=name in first)


def _brief(value: Any) -> Any:
    if isinstance(value, Stored):
        value = moments.number(value) if value.count == 1 else f"a tensor {shape_text(value.shape)}"
    return "nan" if isinstance(value, float) and math.isnan(value) else value
