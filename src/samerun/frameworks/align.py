"""What `align` asks of a framework, and the wrappers that fit torch and Paddle alike."""

from __future__ import annotations

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar, NamedTuple, Protocol

from samerun.callsite import Site, is_users, user_site
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, Function, Wrap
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
    SEES_INFERENCE_MODE: ClassVar[bool]
    """There torch's layers run as single ops, such as `linear`, whose weights have no known roles."""

    def active(self) -> bool: ...

    def op(self, op: Op) -> Any:
        """Run it, and return what the script is to see."""

    def fetch(self, run: Callable[[], Any]) -> Any:
        """A loader is asked for a batch."""


DROPOUT_KINDS = ("", " for whole channels", " as alpha dropout", " as alpha dropout for whole channels")


def dropout_kind(shared: Sequence[int], *, alpha: bool) -> int:
    """Its place in `DROPOUT_KINDS`. `shared` has the sizes of the axes along which the mask does not vary.

    An image of one pixel makes no difference. A single axis always does, since a sequence's length varies by batch.
    """
    kind = 2 if alpha else 0
    return kind + 1 if len(shared) == 1 or any(size != 1 for size in shared) else kind


@dataclass
class Dropout:
    """What stands in for a script's dropout."""

    receive: Callable[[str], None]
    """Called with the rate and kind of each dropout that is in force, outside compiled code."""
    shrink: float | None = 0.0
    """No mask is drawn, and the input is multiplied by `factor`. None leaves dropout as it is."""

    def report(self, rate: float, kind: int = 0) -> None:
        self.receive(f"{float(rate):g}{DROPOUT_KINDS[kind]}")

    def factor(self, rate: float, kind: int = 0) -> float:
        """It depends on the rate and the kind, so that another of either shows in compiled code too."""
        return 1 - (self.shrink or 0.0) * rate / (1 + kind)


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

    def replace_dropout(self, dropout: Dropout) -> None: ...

    def shuffle_by(self, permutation: Callable[[int], list[int]]) -> None:
        """Have random samplers take their order from `permutation`, which is given the size of the data set."""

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


_marks: dict[str, ByIdentity[Site]] = defaultdict(ByIdentity)


def mark(thing: Any, event: str) -> None:
    """Note the user's current line."""
    if (site := user_site()) is not None:
        _marks[event].put(thing, site)


def marked(thing: Any, event: str) -> Site | None:
    return _marks[event].get(thing)


def mark_built(module: Module) -> None:
    """A deep copy keeps the line of its original, which only the copying frames know."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_users(frame):
        original = frame.f_locals.get("x") if frame.f_globals.get("__name__") == "copy" else None
        if type(original) is type(module) and (site := marked(original, "built")) is not None:
            _marks["built"].put(module, site)
            return
        frame = frame.f_back
    mark(module, "built")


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


def attending(dropout: Dropout, report: Callable[[float], None]) -> Wrap:
    def wrap(original: Function) -> Function:
        def attend(
            query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **more: Any
        ) -> Any:
            if not dropout_p or not more.get("training", True):
                return original(query, key, value, attn_mask, dropout_p, *args, **more)
            report(dropout_p)
            if dropout.shrink is None:
                return original(query, key, value, attn_mask, dropout_p, *args, **more)
            result = original(query, key, value, attn_mask, 0.0, *args, **more)
            return result * dropout.factor(dropout_p) if dropout.shrink else result

        return attend

    return wrap


def recurring(dropout: Dropout, report: Callable[[float], None]) -> Wrap:
    """For the `forward` of a recurrent layer, whose kernel drops out between the layers of its stack."""

    def wrap(original: Function) -> Function:
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            rate = module.dropout
            if not (rate and module.training and module.num_layers > 1):
                return original(module, *args, **kwargs)
            report(rate)
            module.dropout = rate if dropout.shrink is None else 0.0
            try:
                return original(module, *args, **kwargs)
            finally:
                module.dropout = rate

        return forward

    return wrap


def shuffling(permutation: Callable[[int], list[int]], unless: Callable[[Any], object] = lambda _: False) -> Wrap:
    """For the `__iter__` of a random sampler, where it yields each sample once."""

    def wrap(original: Function) -> Function:
        def iterate(sampler: Any) -> Iterator[int]:
            size = len(sampler.data_source)
            whole = not sampler.replacement and not unless(sampler) and sampler.num_samples == size
            yield from permutation(size) if whole else original(sampler)

        return iterate

    return wrap
