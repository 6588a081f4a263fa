"""What `watch` asks of a framework: to screen tensors, and to report the ops that return non-finite values."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from samerun.frameworks import nesting
from samerun.frameworks.protocols import Place, Tensor
from samerun.record.watch import TensorStats

STAND_IN = 0.5
"""Takes the place of values that are not finite when an op is tried without them. It lies in most ops' domain."""


class Value(NamedTuple):
    stats: TensorStats
    memory: Hashable = None
    """For a tensor that is not finite: equal for all that share its memory, and never used for other memory."""
    indices: tuple[tuple[int, ...], ...] = ()
    """For each of its first two axes, the indices that hold NaN; failing that inf; failing that -inf."""
    gradient: bool = False
    """The tensor is a gradient, which autograd may have summed from others without a visible op."""
    producer: str | None = None
    """The differentiable function that returned it, if one did."""
    rewritten: bool = False
    """An op has written into its memory since it was allocated."""


class Slot(NamedTuple):
    """One tensor of an optimizer's state."""

    parameter: Tensor | None
    name: str
    tensor: Tensor


Declare = Callable[[int, int], None]
"""Told the batch axis that a layer's class prescribes, and the length of that axis in the layer's input."""


class Call(NamedTuple):
    """An op that has returned something that is not finite."""

    op: str
    place: Place
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    constants: Sequence[float] = ()
    learns: bool = False
    forward_inputs: Sequence[Value] | None = None
    """Set where the op is autograd's gradient of a forward op."""
    without: Callable[[Collection[int]], int] | None = None
    """Runs the op again with these inputs made finite, and counts the results that still are not."""
    shared: bool = False
    """Other ops have added to its outputs."""
    forward_finite: bool = True
    """For such a gradient: the result of the forward op was finite."""


class WatchAdapter(Protocol):
    def size(self, tensor: Tensor) -> int:
        """How many floating-point values it holds."""

    def norms(self, tensors: Sequence[Tensor]) -> list[float]:
        """A cheap test. A finite norm proves the values finite, but large finite values may overflow the norm."""

    def stats(self, tensor: Tensor) -> TensorStats | None:
        """None for a tensor without floating-point values."""

    def settings(self, optimizer: Any) -> dict[str, float]:
        """The rate and epsilon in force."""

    def slots(self, optimizer: Any) -> Callable[[], list[Slot]]:
        """A function that lists the optimizer's state. It does not keep the optimizer alive, and outlives it."""

    def value(self, tensor: Tensor) -> Value | None: ...

    def follow(self, report: Callable[[Call], None], declare: Declare) -> Callable[[], None]:
        """Prepare to report ops. Returns the function that starts the reporting, for good."""

    def tracing(self, report: Callable[[Call], None], declare: Declare | None) -> AbstractContextManager[None]:
        """Report this thread's ops for a while, those of samerun's own work too."""


def adapter(framework: str) -> WatchAdapter:
    module: WatchAdapter = importlib.import_module(f"samerun.frameworks.{framework}.watch")
    return module


def non_finite_constants(arguments: object) -> list[float]:
    return [each for each in nesting.constants(arguments) if isinstance(each, float) and not math.isfinite(each)]
