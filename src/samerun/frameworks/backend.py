"""What training may ask of a framework. Each part is a module of `torch/` and of `paddle/`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from samerun.frameworks.protocols import Framework, Module, Tensor

Array = Any
"""A numpy array. The probe imports this module, and must not import numpy."""
DeviceType = Literal["cpu", "gpu"]
HalfType = Literal["bfloat16", "float16"]


def bfloat16() -> type:
    """numpy's type for it. The import takes a second, so it waits until one is met."""
    import ml_dtypes

    kind: type = ml_dtypes.bfloat16
    return kind


class Tensors(Protocol):
    def named_state(self, model: Module) -> dict[str, Tensor]:
        """The parameters and persistent buffers themselves, a tied one under each of its names."""

    def holds_shards(self, model: Module) -> bool:
        """Whether FSDP1 wraps it, so that `named_state` gives this rank's shards."""

    def statistics(self, model: Module) -> dict[str, Tensor]:
        """Those of them that a forward pass may change."""

    def sparse_parts(self, model: Module) -> dict[str, Tensor]:
        """The sparse buffers, which the two above leave out, as dense tensors in the same memory: `NAME.values`..."""

    def to_numpy(self, tensor: Tensor) -> Array:
        """May share the tensor's memory."""

    def from_numpy(self, array: Array, like: Tensor | None = None) -> Tensor:
        """On the device of `like`, else on the CPU."""

    def assign(self, tensor: Tensor, values: Array | Tensor) -> None:
        """Overwrite in place, unseen by autograd."""

    def copy(self, tensor: Tensor) -> Tensor: ...

    def widened(self, tensor: Tensor) -> Tensor:
        """A copy with at least 32 bits a value."""

    def to_host(self, tensor: Tensor) -> Tensor:
        """A copy in the host's memory."""

    def full(self, like: Tensor, size: int, value: float | None) -> Tensor:
        """A vector with the type and device of `like`; uninitialised if `value` is None."""

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor: ...

    def times(self, tensor: Tensor, factor: float) -> Tensor:
        """A new, contiguous tensor."""

    def scale(self, tensors: Sequence[Tensor], factor: float) -> None: ...

    def clamp(self, tensors: Sequence[Tensor], limit: float) -> None: ...

    def norms(self, tensors: Sequence[Tensor]) -> list[float]:
        """Like `scale` and `clamp`, it also takes sparse gradients."""

    def take_gradient(self, parameter: Tensor) -> Tensor | None:
        """Remove it from the parameter, and return it as a dense tensor."""

    def take_rows(self, parameter: Tensor) -> tuple[Array, Array] | None:
        """Remove a sparse gradient from a parameter on the CPU, and return the numbers and the values of its rows.

        None leaves the gradient for `take_gradient`.
        """

    def set_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None: ...

    def track(self, tensor: Tensor) -> None:
        """Have the next backward pass leave a gradient on it."""

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None = None) -> None: ...


class Runtime(Protocol):
    def gpus(self) -> int: ...

    def can_fork(self) -> bool:
        """Whether a fork of this process could train on the CPU."""

    def exact(self, device: DeviceType) -> AbstractContextManager[None]:
        """One thread, deterministic kernels, and this process's own device as the current one."""

    def seed(self, seed: int, device: DeviceType) -> None: ...

    def place(self, model: Module, device: DeviceType) -> None: ...

    def move(self, tensor: Tensor, device: DeviceType) -> Tensor: ...

    def collate(self, samples: list[Any]) -> Any: ...

    def modules(self, model: Module) -> list[Module]: ...

    def after_forward(self, module: Module, hook: Callable[[Module, Any, Any], None]) -> Any:
        """Returns a handle with a `remove()`."""

    def sparse_embeddings(self, model: Module) -> AbstractContextManager[None]:
        """Within the block, the tables for which that pays give gradients that `Tensors.take_rows` can take."""

    def autocast(self, device: DeviceType, dtype: HalfType) -> AbstractContextManager[object]: ...

    def without_gradients(self) -> AbstractContextManager[object]: ...


@dataclass(frozen=True)
class Rule:
    """How to update, in terms that mean the same in both frameworks."""

    name: Literal["adamw", "adam", "sgd", "rmsprop"]
    betas: tuple[float, float]
    eps: float
    momentum: float
    rho: float


@dataclass(frozen=True)
class Group:
    parameters: Mapping[str, Tensor]
    lr: float
    weight_decay: float


class Optimizer(Protocol):
    def step(self, factor: float) -> None:
        """Update each parameter that has a gradient, at `factor` times its group's rate."""

    def slots(self) -> dict[str, Tensor]:
        """The state, keyed `<parameter name>/<slot>`."""

    def restore(self, slots: Mapping[str, Array]) -> None: ...


class Optimizers(Protocol):
    def build(self, rule: Rule, groups: Sequence[Group]) -> Optimizer: ...

    def snapshot(self, optimizer: Any) -> dict[Any, Any]:
        """A copy, in the host's memory, of what any of the framework's optimizers has learnt: not of its rates."""

    def revert(self, optimizer: Any, snapshot: Mapping[Any, Any]) -> None: ...

    def scale_of(self, scaler: Any) -> float:
        """Of a gradient scaler; 1 if it is switched off."""

    def pending_scale(self, optimizer: Any) -> float:
        """The factor that a scaler has left on the gradients, for a fused update to take out."""


class Channel(Protocol):
    """Carries tensors between processes. Every method raises LostPeer if another process is gone."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def meet(self) -> None:
        """Called by all where some may be long in coming."""

    def carry(self, tensor: Tensor | None, source: int, target: int) -> None:
        """Called by all. The target's tensor gets the values of the source's, and the others pass None."""

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""

    def close(self) -> None: ...


class Collectives(Protocol):
    def launched(self) -> int | None:
        """How many processes a launcher has started, if this is one of them."""

    def mean(self, values: Sequence[float], like: Tensor | None = None) -> Sequence[float]:
        """Over the processes that the user's script has connected, if any. `like` lies on this process's device."""

    def join(self, device: DeviceType, patience: float) -> Channel:
        """Connect to the launcher's other processes."""

    def connect(self, folder: Path, rank: int, size: int, patience: float, alive: Callable[[], bool]) -> Channel:
        """Connect over loopback to forked processes that meet in `folder`."""


@dataclass(frozen=True)
class Backend:
    framework: Framework
    tensors: Tensors
    runtime: Runtime
    optimizers: Optimizers
    collectives: Collectives
