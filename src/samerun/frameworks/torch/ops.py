"""What the dispatch modes of all commands share: how one is entered, and what kind of op it sees."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # the documented way to see ops, despite its underscore

from samerun.callsite import is_users
from samerun.frameworks import nesting
from samerun.frameworks.protocols import Tensor
from samerun.frameworks.torch.fingerprint import is_tensor


class OpKind(Enum):
    COMPUTES = auto()
    FOREACH = auto()
    """It computes on a list of tensors at once, as optimizers and clipping do."""
    READS_NUMBER = auto()
    VIEW = auto()
    ALLOCATES = auto()
    """Its result is uninitialised."""
    MANAGES_MEMORY = auto()
    OPAQUE = auto()
    """No command follows it: a collective, which would wait for ever if it were replayed, or no tensor op at all."""


_OPAQUE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "profiler", "prim", "fsdp", "_dtensor")
_PREFIXES = {
    OpKind.ALLOCATES: ("empty", "new_empty"),
    OpKind.MANAGES_MEMORY: ("resize", "set_", "record_stream"),
    OpKind.READS_NUMBER: ("_local_scalar_dense",),
    OpKind.FOREACH: ("_foreach",),
}


@functools.cache
def kind_of(op: Any) -> OpKind:
    if not hasattr(op, "_schema") or op.namespace in _OPAQUE_NAMESPACES:
        return OpKind.OPAQUE
    name = op._schema.name.partition("::")[2]
    by_name = (kind for kind, prefixes in _PREFIXES.items() if name.startswith(prefixes))
    return next(by_name, OpKind.VIEW if op.is_view else OpKind.COMPUTES)


_staying: list[Mode] = []


class Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise compiled functions run eagerly, and so compute other bits."""
        return True

    def stay(self, *, eager: bool = False) -> None:
        """Enter for good, and keep backward passes on this thread, as they are on a CPU.

        A GPU's own autograd thread has none of the user's frames, and numbers the nodes that it makes from 0 again.
        `eager` switches torch.compile off, since a fused kernel would hide its ops.
        """
        # A mode imports the compiler at its first op, which may come in the middle of another import.
        import torch._dynamo

        if eager:
            with suppress(AttributeError, RuntimeError):
                torch.compiler.set_stance("force_eager")
        torch.autograd.set_multithreading_enabled(False)
        _staying.append(self)  # torch 2.6 frees a mode that only its stack holds, as soon as a tensor is printed
        self.__enter__()


@contextmanager
def deterministic(*, strict: bool = False) -> Iterator[None]:
    # The public function also imports and configures the compiler, which is too slow to do around one op.
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarks = torch._C._get_cudnn_benchmark()  # it would choose among the deterministic kernels by timing them
    torch._C._set_deterministic_algorithms(True, warn_only=not strict)
    torch._C._set_cudnn_benchmark(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
        torch._C._set_cudnn_benchmark(benchmarks)


def overwritten(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an op writes to. Only its schema tells."""
    arguments = op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    # Batch norm updates its running statistics without declaring it.
    names = [a.name for a in arguments if (a.alias_info and a.alias_info.is_write) or a.name.startswith("running_")]
    return nesting.find([given.get(name) for name in names], is_tensor)


def in_users_backward() -> bool:
    """The op is called by the user's own `Function.backward` or hook, so it has a line of its own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.autograd":
        if is_users(frame):
            return True
        frame = frame.f_back
    return False
