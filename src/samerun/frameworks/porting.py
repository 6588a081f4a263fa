"""What `align` asks of a framework."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from samerun.callsite import Site, user_site
from samerun.frameworks.protocols import Module, Tensor
from samerun.record.porting.sketches import Array
from samerun.record.porting.steps import Role, Treatment


class Operand(NamedTuple):
    tensor: Tensor
    role: Role = Role.OTHER
    summed: int = -1
    """For a matrix, the axis that the product sums over."""


class Draw(NamedTuple):
    """`normal` with mean and deviation, `uniform` or `integers` with bounds, `permutation`, `coin` or `choice`."""

    kind: str
    first: Any = 0.0
    second: Any = 1.0


class Op(NamedTuple):
    name: str
    operands: list[Operand]
    run: Callable[[], Any]
    settings: str = ""
    moves: bool = False
    """It only copies or rearranges."""
    overwrites: Tensor | None = None
    draw: Draw | None = None
    imports: bool = False
    """It makes a tensor from Python's or numpy's values."""
    selects: bool = False
    """It may pick rows of its first operand."""
    momentum: float = 0.0
    """For batch norm in training, the weight of the batch in the running statistics."""


class Memory(NamedTuple):
    address: int
    element: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Observer(Protocol):
    def active(self) -> bool: ...

    def op(self, op: Op) -> Any:
        """Run it, and return what the script is to see."""

    def backward(self, losses: list[Tensor], run: Callable[[], Any]) -> Any: ...

    def fetch(self, run: Callable[[], Any]) -> Any:
        """A loader is asked for a batch."""


class Flow(Protocol):
    def follow(self, observer: Observer) -> None: ...

    def read(self, tensor: Tensor) -> Array | None:
        """Its values on the host, 16-bit ones widened. They may share its memory. None if it has no plain values."""

    def write(self, tensor: Tensor, values: Array) -> None:
        """In place, and unseen by autograd."""

    def like(self, values: Array, tensor: Tensor) -> Tensor: ...

    def memory(self, tensor: Tensor) -> Memory | None: ...

    def epsilon(self, tensor: Tensor) -> float: ...

    def base(self, tensor: Tensor) -> Tensor | None:
        """The tensor of which it is a view."""

    def usual_role(self, owner: Module, name: str) -> tuple[Role, bool] | None:
        """How a library's layer uses its weight of this name, and whether it stores it transposed."""


class Chance(Protocol):
    def neutralise(self, dropped: Callable[[float], None], permutation: Callable[[int], list[int]]) -> None:
        """Turn dropout off, reporting each rate, and shuffle data sets by `permutation`."""


class Updates(Protocol):
    def watch(self, called: Callable[[str], None], clipped: Callable[[Tensor, Tensor], None]) -> None:
        """Report the calls that `Step.calls` lists, and each parameter whose gradient the optimizer itself clips."""

    def treatments(self, optimizer: Any, schedulers: list[Any]) -> list[tuple[Tensor, Treatment]]: ...

    def calm(self, scaler: Any) -> None:
        """Give a new gradient scaler a scale so low that it skips no update."""

    def scale_of(self, scaler: Any) -> float: ...

    def gradient(self, parameter: Tensor) -> Array | None: ...

    def put_gradient(self, parameter: Tensor, values: Array) -> None:
        """Overwrite the gradient that it has."""


@dataclass(frozen=True)
class Porting:
    flow: Flow
    chance: Chance
    updates: Updates


def porting_of(name: str) -> Porting:
    parts = ("flow", "chance", "updates")
    return Porting(*(importlib.import_module(f"samerun.frameworks.{name}.porting.{part}") for part in parts))


CALM_SCALE = 1024.0


def mark(thing: Any, event: str) -> None:
    """Keep the user's current line on the object itself, so that a deep copy of it keeps the line too."""
    if (site := user_site()) is not None:
        vars(thing)[f"_samerun_{event}"] = site


def marked(thing: Any, event: str) -> Site | None:
    site: Site | None = getattr(thing, "__dict__", {}).get(f"_samerun_{event}")
    return site


def describe_settings(values: Any) -> str:
    """An op's arguments other than tensors."""

    def plain(value: object) -> bool:
        if isinstance(value, list | tuple):
            return 0 < len(value) < 9 and all(map(plain, value))
        return isinstance(value, bool | int | float | str)

    args, kwargs = values
    words = [f"{value:.6g}" if isinstance(value, float) else repr(value) for value in args if plain(value)]
    return ", ".join(words + [f"{key}={value!r}" for key, value in kwargs.items() if plain(value)])[:200]
