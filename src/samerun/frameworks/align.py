"""What `align` asks of a framework, and the wrappers that fit torch and Paddle alike."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from samerun.callsite import Site, user_site
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import Function, Wrap, before
from samerun.record.align.sketches import Array
from samerun.record.align.steps import UpdateRule, WeightRole


class Operand(NamedTuple):
    tensor: Tensor
    role: WeightRole = WeightRole.OTHER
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

    def fetch(self, run: Callable[[], Any]) -> Any:
        """A loader is asked for a batch."""


class AlignAdapter(Protocol):
    BIASED_RUNNING_VARIANCE: bool
    """Batch norm adds a batch's biased variance to the running one, rather than the unbiased."""

    def follow(self, observer: Observer) -> None:
        """Show each forward op, and each batch that a loader hands over, to the observer."""

    def read(self, tensor: Tensor) -> Array | None:
        """Its values on the host, 16-bit ones widened. They may share its memory. None if it has no plain values."""

    def write(self, tensor: Tensor, values: Array) -> None:
        """In place, and unseen by autograd."""

    def like(self, values: Array, tensor: Tensor) -> Tensor: ...

    def memory(self, tensor: Tensor) -> Memory | None: ...

    def epsilon(self, tensor: Tensor) -> float: ...

    def base(self, tensor: Tensor) -> Tensor | None:
        """The tensor of which it is a view."""

    def usual_role(self, owner: Module, name: str) -> tuple[WeightRole, bool] | None:
        """How a library's layer uses its weight of this name, and whether it stores it transposed."""

    def remove_randomness(self, dropped: Callable[[float], None], permutation: Callable[[int], list[int]]) -> None:
        """Turn dropout off, reporting each rate, and shuffle data sets by `permutation`."""

    def follow_calls(self, called: Callable[[str], None], clipped: Callable[[Tensor, Tensor], None]) -> None:
        """Report the calls that `Step.calls` lists, and each parameter whose gradient the optimizer itself clips."""

    def update_rules(self, optimizer: Any, schedulers: list[Any]) -> list[tuple[Tensor, UpdateRule]]: ...

    def lower_scale(self, scaler: Any) -> None:
        """Give a new gradient scaler a scale so low that it skips no update."""

    def scale_of(self, scaler: Any) -> float: ...

    def gradient(self, parameter: Tensor) -> Array | None: ...

    def put_gradient(self, parameter: Tensor, values: Array) -> None:
        """Overwrite the gradient that it has."""


def adapter(framework: str) -> AlignAdapter:
    module: AlignAdapter = importlib.import_module(f"samerun.frameworks.{framework}.align")
    return module


LOW_SCALE = 1024.0
"""At this scale a gradient scaler skips no update."""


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


def fetching(observer: Observer) -> Wrap:
    """For the `__next__` of a loader's private iterator: no public hook sees a batch handed over."""
    return lambda original: lambda iterator: observer.fetch(lambda: original(iterator))


def attending_without_dropout(dropped: Callable[[float], None]) -> Wrap:
    def wrap(original: Function) -> Function:
        def attend(
            query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **more: Any
        ) -> Any:
            dropped(dropout_p if more.get("training", True) else 0.0)
            return original(query, key, value, attn_mask, 0.0, *args, **more)

        return attend

    return wrap


def recur_without_dropout(base: type, dropped: Callable[[float], None]) -> None:
    def recurring(module: Any, *_: Any, **__: Any) -> None:
        rate = vars(module).setdefault("_samerun_dropout", module.dropout)
        module.dropout = 0.0
        if module.training and module.num_layers > 1:
            dropped(rate)

    before(base, "forward", recurring)


def shuffling(permutation: Callable[[int], list[int]], unless: Callable[[Any], object] = lambda _: False) -> Wrap:
    """For the `__iter__` of a random sampler, where it yields each sample once."""

    def wrap(original: Function) -> Function:
        def iterate(sampler: Any) -> Iterator[int]:
            size = len(sampler.data_source)
            whole = not sampler.replacement and not unless(sampler) and sampler.num_samples == size
            yield from permutation(size) if whole else original(sampler)

        return iterate

    return wrap
