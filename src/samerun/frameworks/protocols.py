"""What every command may ask of a framework. Each part of a `Framework` is a module of `torch/` and of `paddle/`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from samerun.callsite import Site
from samerun.generators import GeneratorAccess
from samerun.record.resume import StateRole

Tensor = Any
Module = Any


Contents = tuple[Mapping[str, Module | None], Mapping[str, Tensor | None], Mapping[str, Tensor | None]]
"""A module's own children, parameters and buffers."""


class Fingerprints(Protocol):
    def is_tensor(self, value: object) -> bool: ...

    def digests(self, tensors: Sequence[Tensor | None]) -> list[int]:
        """64 bits per tensor over its type, shape and values, computed on its own device. 0 for None."""

    def has_shape(self, tensor: Tensor) -> bool:
        """False for a lazy module's weight before its first call, and for a ragged tensor."""

    def is_floating(self, tensor: Tensor) -> bool: ...

    def is_byte_string(self, tensor: Tensor) -> bool:
        """A flat tensor of bytes, which is how a generator's state or a pickled object is held."""

    def from_array(self, array: Any) -> Tensor:
        """A copy of a numpy array, in main memory."""

    def hash_name(self, tensor: Tensor) -> str: ...

    def all_finite(self, tensors: Sequence[Tensor]) -> bool: ...

    def has_nan(self, tensors: Sequence[Tensor]) -> bool: ...

    def scalar(self, tensor: Tensor) -> float | None: ...


class State(Protocol):
    def is_module(self, value: object) -> bool: ...

    def contents(self, module: Module) -> Contents: ...

    def packed_weights(self, module: Module) -> list[Tensor]:
        """Those that a quantized or frozen module holds in place of parameters."""

    def optimized(self, optimizer: Any) -> list[Tensor]: ...

    def gradient(self, parameter: Tensor) -> Tensor | None: ...

    def is_trainable(self, parameter: Tensor) -> bool: ...

    def is_shared(self, parameter: Tensor) -> bool:
        """Whether it lies in memory that several processes can write to."""

    def is_computed(self, tensor: Tensor) -> bool:
        """True for the result of differentiable ops, which is never part of the batch."""

    def records_gradients(self) -> bool: ...

    def is_loader_worker(self) -> bool: ...

    def rank(self) -> int | None: ...

    def world_size(self) -> int:
        """1 outside a process group."""

    def environment(self) -> dict[str, str]: ...


class Reader(Enum):
    SCRIPT = auto()
    """Its own code, or a library that it gives the tensor to as an array."""
    PICKLE = auto()
    LIBRARY = auto()
    """What a library reads for itself may vary with its caches and timers."""


class HookReceiver(Protocol):
    """What a framework's hooks call. The probe's step tracker is the one implementation."""

    def guarded(self) -> AbstractContextManager[None]:
        """An exception within it ends the recording, and does not reach the script."""

    def cannot_follow(self, what: str) -> None:
        """The script uses something that hides its training, so no verdict may be a pass."""

    def after_import(self, name: str, patch: Callable[[], None]) -> None:
        """Call `patch` once the script has imported the module of this name."""

    def module_built(self, module: Module) -> None: ...

    def optimizer_created(self, optimizer: Any) -> None:
        """By its constructor or by unpickling. It may not have its parameters yet."""

    def object_built(self, role: StateRole, thing: Any) -> None:
        """The constructor of an optimizer, a scheduler or a gradient scaler has returned."""

    def loading(self, thing: Any) -> None:
        """A state dict is about to be loaded into a module, an optimizer, a scheduler or a gradient scaler."""

    def optimizer_loading(self, optimizer: Any, state: object) -> None: ...

    def epoch_begins(self, loader: Any) -> None: ...

    def fetching(self, indices: object) -> AbstractContextManager[None]:
        """Entered while a loader reads and collates a batch."""

    def call_begins(self, module: Module, inputs: object) -> None:
        """Of an outermost module, outside a backward pass. `inputs` holds the arguments and the keyword arguments."""

    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        """Such a call has returned."""

    def saving(self, thing: object, paths: Sequence[Any] = ()) -> None:
        """`thing` is about to be saved. Native code may write the `paths`, unseen by Python's audit hook."""

    def targets_given(self, targets: object) -> None:
        """To a loss function outside any module."""

    def tensor_read(self, tensor: Tensor, reader: Reader) -> None:
        """A tensor's values leave the framework."""

    def non_finite_read(self, tensor: Tensor) -> None:
        """The script reads or tests a single number, which is not finite."""

    def scaling(self, scaler: Any, losses: object) -> None:
        """A gradient scaler that is switched on is given these losses."""

    def backward_begins(self, losses: object) -> None:
        """An outermost call of `backward`."""

    def backward_ended(self) -> None: ...

    def grad_begins(self, losses: object, inputs: Sequence[Tensor]) -> None:
        """An outermost call of `grad`, which returns the gradients of `inputs` and accumulates none."""

    def grad_ended(self, gradients: Sequence[Tensor | None]) -> None: ...

    def updating(self, optimizer: Any, *, with_closure: bool) -> AbstractContextManager[None]:
        """Entered around each call of an optimizer's `step`."""

    def scaler_updating(self, optimizer: Any) -> AbstractContextManager[None]:
        """Entered around each call of a gradient scaler's `step`, which may or may not call the optimizer's."""

    def engine_built(self, name: str, optimizer: Any) -> None:
        """A library's engine has taken over the optimizer."""

    def engine_updating(
        self, optimizer: Any, *, scaled: bool, skipped: Callable[[], bool]
    ) -> AbstractContextManager[None]:
        """Entered around each update of an engine, which steps the optimizer any number of times.

        `scaled` says that the engine adapts a loss scale. `skipped` is asked after the update.
        """

    def preparing_optimizers(self) -> AbstractContextManager[None]:
        """Entered while a library steps optimizers only to make them allocate their state. Those are no updates."""


class Hooks(Protocol):
    """Each function of the framework is patched by one of these methods only."""

    def install(self, receiver: HookReceiver) -> None:
        """The hooks that every command needs: modules, `backward`, optimizers, epochs and saves."""

    def follow_grad(self, receiver: HookReceiver) -> None: ...

    def follow_objects(self, receiver: HookReceiver) -> None:
        """For `object_built`, `loading` and `scaling`."""

    def follow_fetches(self, receiver: HookReceiver) -> None: ...

    def follow_values(self, receiver: HookReceiver) -> None:
        """For `tensor_read`."""

    def follow_reads(self, receiver: HookReceiver) -> None: ...

    def prevent_hangs(self, receiver: HookReceiver) -> None:
        """For a rerun, whose output nobody sees: patch the places where the framework is known to wait for ever."""


class Graphs(Protocol):
    """Reads the autograd graph behind some losses."""

    def leaves(self, losses: object) -> list[Tensor]:
        """The tensors in which a backward pass would accumulate gradients."""

    def saved_targets(self, losses: object) -> list[Tensor] | None:
        """The targets that the loss functions were given. None if the hooks report those as they are given."""

    def gpu_hazards(self, losses: Sequence[Tensor]) -> list[str]:
        """The ops that the framework documents as nondeterministic on a GPU."""


class Place(NamedTuple):
    site: Site | None
    module: Module | None


class GlobalGenerator(Protocol):
    def seed(self, seed: int) -> None:
        """Seed the generator. It still counts as unseeded, since the script has not seeded it."""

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


class GeneratorAdapter(Protocol):
    GLOBAL_NAME: str

    def global_generator(self) -> GeneratorAccess: ...

    def private_generator(self, value: Any) -> GeneratorAccess | None:
        """None if the value is not a generator of this framework."""


@dataclass(frozen=True)
class Framework:
    name: str
    fingerprint: Fingerprints
    state: State
    hooks: Hooks
    graphs: Graphs
    generators: GeneratorAdapter
    pins: Pins
