"""What the floors above may ask of a framework. Each part is a module of `torch/` and of `paddle/`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from samerun.callsite import Site
from samerun.record.resuming import Role

Tensor = Any
Module = Any


Contents = tuple[Mapping[str, Module | None], Mapping[str, Tensor | None], Mapping[str, Tensor | None]]
"""A module's own children, parameters and buffers."""


class Fingerprints(Protocol):
    def is_tensor(self, value: object) -> bool: ...

    def digests(self, tensors: Sequence[Tensor | None]) -> list[int]:
        """64 bits per tensor over its type, shape and values, computed on its own device. 0 for None."""

    def hash_name(self, tensor: Tensor) -> str: ...

    def all_finite(self, tensors: Sequence[Tensor]) -> bool: ...

    def has_nan(self, tensors: Sequence[Tensor]) -> bool: ...

    def scalar(self, tensor: Tensor) -> float | None: ...


class State(Protocol):
    def is_module(self, value: object) -> bool: ...

    def contents(self, module: Module) -> Contents: ...

    def optimized(self, optimizer: Any) -> list[Tensor]: ...

    def gradient(self, parameter: Tensor) -> Tensor | None: ...

    def is_trainable(self, parameter: Tensor) -> bool: ...

    def is_computed(self, tensor: Tensor) -> bool:
        """It is the result of differentiable ops, so not part of the batch."""

    def records_gradients(self) -> bool: ...

    def rank(self) -> int | None: ...

    def environment(self) -> dict[str, str]: ...


class Listener(Protocol):
    """Hears what a training script does. Calls never raise."""

    def built(self, module: Module) -> None: ...

    def called(self, module: Module, inputs: object) -> None:
        """An outermost module call begins."""

    def aimed(self, targets: object) -> None:
        """A loss outside any module was given these targets."""

    def differentiating(self, losses: object) -> None: ...

    def updating(self, optimizer: Any, *, with_closure: bool) -> None: ...

    def updated(self, optimizer: Any, *, skipped: bool) -> None: ...

    def iterating(self, loader: object) -> None: ...


class Hooks(Protocol):
    def install(self, listener: Listener) -> None: ...

    def guard_saves(self, before_write: Callable[[Any], None]) -> None:
        """Call back with the path before each write that bypasses Python's audit hook."""

    def watch_optimizer_loads(self, loading: Callable[[Any, object], None]) -> None:
        """Call back with the optimizer and the state before each load."""

    def gpu_hazards(self, losses: Sequence[Tensor]) -> list[str]:
        """Ops in the losses' graph that the framework documents as nondeterministic on a GPU."""


class PassFollower(Protocol):
    """Hears of outermost backward passes, those of `grad` too. Calls never raise."""

    def optimizer_built(self, optimizer: Any) -> None: ...

    def before_pass(self, losses: object, inputs: Sequence[Tensor] | None) -> None:
        """`inputs` are those whose gradients the pass returns. None where it accumulates them in the leaves."""

    def after_pass(self, gradients: Sequence[Tensor | None] | None) -> None: ...


class Passes(Protocol):
    def follow(self, follower: PassFollower) -> None: ...

    def leaves(self, losses: object) -> list[Tensor]:
        """The tensors in which a backward pass from these losses would accumulate gradients."""

    def targets(self, losses: object) -> list[Tensor]:
        """Those of the losses' targets that a `Listener` is only told of as `backward` begins."""


class Place(NamedTuple):
    site: Site | None
    module: Module | None


class Variation(NamedTuple):
    """How to run an op again on copies of its inputs, under the same generator state."""

    backward: bool
    replay: Callable[[], list[int]]
    switch: Callable[[], AbstractContextManager[None]] | None = None
    """Turns on the framework's deterministic algorithms, if it has a switch for this op."""


class OpTracer(Protocol):
    def active(self) -> bool: ...

    def replay(self, op: str, place: Place, variation: Variation) -> None: ...

    def ran(self, op: str, place: Place, *, backward: bool, inputs: list[int], outputs: list[int]) -> None: ...


class Ops(Protocol):
    def intercept(self, tracer: OpTracer | None, pinned: Sequence[str], on_pin: Callable[[str], None]) -> None:
        """Show each op to `tracer`, and run the `pinned` ones, forward and backward, on one CPU thread."""


class GlobalGenerator(Protocol):
    def seed(self, seed: int) -> None:
        """Seed it without it counting as seeded by the script."""

    def unseeded(self) -> bool: ...

    def position(self) -> object:
        """A value that changes with every draw."""


class Filler(Protocol):
    def __call__(self, size: int, *, through_library: bool = False) -> float | None:
        """The value for so many bytes that the user's line allocates without initialising, or None to leave them."""


class Pins(Protocol):
    def generator(self) -> GlobalGenerator: ...

    def pin_entropy(self, fresh_seed: Callable[[str], int]) -> None:
        """Take seeds from `fresh_seed` wherever the framework would ask the operating system."""

    def fill_empty(self, value: Filler) -> None: ...

    def order_loaders(self, keep_order: Callable[[str], bool]) -> None:
        """Ask `keep_order` wherever a loader is set to yield in completion order."""

    def switch_to_deterministic(self, cannot: Callable[[str], None], *, one_thread: bool) -> None: ...


class Dial(NamedTuple):
    """The way to a random generator's state."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    mark: Callable[[Any], str]
    """A short text that is equal for equal states, in any process."""
    seed: Callable[[], object]
    """A value that changes when the generator is seeded or made anew."""
    save: str
    load: str
    """The user's code for `read` and `write`, with the fields `name` and `saved`."""


class Resumable(Protocol):
    LOAD_METHOD: str
    GLOBAL_GENERATOR: str

    def watch_objects(self, built: Callable[[Role, Any], None], loading: Callable[[Any], None]) -> None:
        """Report each new optimizer, scheduler and scaler, and each load into one of these or into a module."""

    def watch_fetches(self, fetching: Callable[[object], AbstractContextManager[None]]) -> None:
        """Enter `fetching(indices)` while a loader reads and collates a batch."""

    def global_generator(self) -> Dial: ...

    def generator(self, value: Any) -> Dial | None:
        """For a private generator of this framework."""

    def is_statistic(self, name: str) -> bool:
        """The parameter of this name is a buffer in all but name."""

    def freeze(self, tensor: Tensor) -> Any:
        """A copy that can be pickled."""

    def thaw(self, frozen: Any) -> Tensor: ...

    def overwrite(self, tensor: Tensor, value: Tensor) -> None: ...

    def rebind(self, tensor: Tensor, value: Tensor) -> None:
        """Make `tensor` show `value`, of any shape, and leave the memory that it showed alone."""

    def fits_half(self, tensor: Tensor) -> bool:
        """It is float32, and a 16-bit type would hold its values exactly."""

    def put_gradient(self, parameter: Tensor, gradient: Tensor) -> None: ...

    def put_parameters(self, optimizer: Any, parameters: Sequence[Tensor]) -> None:
        """Make it update these in place of its own, one for one."""

    def slots(self, optimizer: Any) -> dict[str, Any]: ...

    def put_slots(self, optimizer: Any, values: Mapping[str, Any]) -> None: ...

    def settings(self, optimizer: Any) -> dict[str, Any]: ...

    def put_settings(self, optimizer: Any, values: Mapping[str, Any]) -> None: ...

    def saved_with(self, optimizer: Any) -> tuple[bool, Any]:
        """Whether the optimizer's state dict holds its settings, and the scheduler that it holds, if any."""


@dataclass(frozen=True)
class Framework:
    name: str
    fingerprint: Fingerprints
    state: State
    hooks: Hooks
    ops: Ops
    pins: Pins
    resuming: Resumable
    passes: Passes
