"""What `check` and `--pin-op` ask of a framework: to trace, replay and pin single ops."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from samerun.frameworks.protocols import Place

_ALIASES = {
    # On the CPU torch builds dropout from a Bernoulli draw, and on a GPU it has a kernel of its own.
    "dropout": ("native_dropout", "bernoulli", "fused_dropout"),
}


class Variation(NamedTuple):
    """How to run an op again on copies of its inputs, under the same generator state."""

    backward: bool
    replay: Callable[[], list[int]]
    switch: Callable[[], AbstractContextManager[None]] | None = None
    """Turns on the framework's deterministic algorithms, if it has a switch for this op."""
    on_gpu: bool = False


class OpTracer(Protocol):
    def active(self) -> bool: ...

    def replay(self, op: str, place: Place, variation: Variation) -> None: ...

    def ran(self, op: str, place: Place, *, backward: bool, inputs: list[int], outputs: list[int]) -> None: ...


class OpMemory(Protocol):
    """Holds an op fixed that nothing else makes repeat."""

    def holds(self, op: str) -> bool: ...

    def recall(self, op: str, inputs: list[int], outputs: list[Any]) -> list[Any]:
        """The arrays that this call returned in the first run that made it. In that run, they are `outputs`."""


class OpPins(Protocol):
    """The ops to pin, forward and backward, by the names that the user or a trace gave them."""

    on_one_thread: Sequence[str]
    switched: Sequence[str]
    """These stay on their device, and run under the framework's determinism switch."""

    def matched(self, pin: str) -> None: ...

    def lacks_cpu_kernel(self, pin: str, op: str, *, switched: bool) -> None:
        """The op has stayed on its device. It ran under the switch, unless it has no deterministic form."""


class CheckAdapter(Protocol):
    def intercept(self, tracer: OpTracer | None, pins: OpPins, memory: OpMemory) -> None:
        """Show each op to `tracer`, and hold those fixed that `pins` and `memory` name."""


def adapter(framework: str) -> CheckAdapter:
    module: CheckAdapter = importlib.import_module(f"samerun.frameworks.{framework}.check")
    return module


@functools.cache
def _stem(name: str) -> str:
    """`aten._index_put_impl_`, `aten::index_put_` and `index_put` are one op."""
    parts = name.replace("::", ".").split(".")
    stem = parts[1] if len(parts) > 1 else parts[0]
    for suffix in ("_impl", "_grad", "_backward"):
        stem = stem.strip("_").removesuffix(suffix)
    return stem


def matching(op: str, wanted: Sequence[str]) -> str | None:
    """Which of the op names that the user has typed names `op`."""
    stem = _stem(op)
    return next((name for name in wanted if stem == _stem(name) or stem in _ALIASES.get(_stem(name), ())), None)
