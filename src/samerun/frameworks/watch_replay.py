"""What `watch` asks of a framework to compute a step again: the ops outside modules, and the modes that they ran in."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.watch import Call, Declare
from samerun.patching import Function

RELAY_NAME = "<relayed by samerun>"
"""The name of the frames that `relay_at` makes."""


class NoReplay(BaseException):
    """The step cannot be computed again without risk. It passes through the `except Exception` of a script."""


class Op(NamedTuple):
    """A call of one of the framework's functions."""

    name: str
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class OpReceiver(Protocol):
    def before_op(self, name: str) -> None: ...

    def after_op(self, op: Op, result: object) -> None:
        """For an op that returns tensors or changes some. Those that it has changed count as its `result`."""

    def exposed(self, tensors: object) -> None:
        """Something that is not seen, such as a collective or numpy, may write to these."""

    def hooked(self) -> None:
        """The script has put a hook on a tensor's gradient."""


class ReplayAdapter(Protocol):
    TENSOR: type
    HOOKS: tuple[str, str]
    """The attributes in which a module keeps its hooks for before and after a call. No public method lists them."""
    STATISTICS: tuple[str, ...]
    """The names of the parameters that a forward pass updates."""

    def install(self) -> None: ...

    def can_follow(self) -> bool:
        """False while a tracer or a transform is at work, and once the script has compiled a function."""

    def follow(self, receiver: OpReceiver | None) -> None:
        """Report this thread's ops from now on, or stop. They compute and warn as they would have."""

    def alone(self, module: Module) -> Module:
        """The module without the wrappers that compile it or replicate it."""

    def is_replayable(self, kind: type) -> bool:
        """False for the modules that talk to other ranks, or keep their state in native code."""

    def draws_unseen(self, module: Module) -> bool:
        """Whether it has a random state that cannot be read, as the dropout within cuDNN's recurrent layers has."""

    def rebinder(self, tensor: Tensor) -> Callable[[], bool]:
        """A function that undoes assignments to the tensor's `data`, `grad` and flags, and tells if there were any."""

    def are_finite(self, tensors: Sequence[Tensor]) -> bool:
        """A cheap test of many small tensors. Large finite values may fail it too."""

    def has_values(self, tensor: Tensor) -> bool:
        """False for a tensor that is to get its memory later."""

    def version(self, tensor: Tensor) -> int:
        """It changes with each op that writes to the tensor."""

    def modes(self) -> Hashable:
        """Whether gradients are recorded, and how ops are cast."""

    def in_modes(self, modes: Any) -> AbstractContextManager[None]: ...

    def kernels(self) -> Hashable:
        """The settings that choose kernels. None if a replay cannot be relied on to use the same ones."""

    def replaying(self, report: Callable[[Call], None], declare: Declare) -> AbstractContextManager[None]:
        """Trace as `WatchAdapter.tracing` does, and raise `NoReplay` before a collective or a write to older memory."""

    def gradients(self, losses: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """It accumulates nothing."""


APPLY = "apply"
"""The name of an op that is a differentiable function of the script's own."""


def adapter(framework: str) -> ReplayAdapter:
    module: ReplayAdapter = importlib.import_module(f"samerun.frameworks.{framework}.watch_replay")
    return module


_relays: dict[tuple[str, int, int], Function] = {}


def relay_at(file: str, line: int, variables: dict[str, Any]) -> Function:
    """A function of `(function, args, kwargs)` that makes the call as if from this line, with these globals."""
    if (relay := _relays.get(key := (file, line, id(variables)))) is None:
        code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
        code = code.replace(co_filename=file, co_firstlineno=line, co_name=RELAY_NAME)
        relay = _relays[key] = FunctionType(code, variables)
    return relay
