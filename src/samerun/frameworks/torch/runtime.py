"""Devices, threads, generators and modes under which torch trains."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from samerun.frameworks.backend import DeviceType, HalfType
from samerun.frameworks.protocols import Module, Tensor

_DEVICES = {"cpu": "cpu", "gpu": "cuda"}
_FEWEST_SPARSE_ROWS = 2048
"""A step looks up much of a smaller table."""


def gpus() -> int:
    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def can_fork() -> bool:
    """Where there is a GPU, the first backward pass starts a thread for it, and autograd then refuses every fork."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has just ended
            if name.read_bytes().startswith(b"pt_autograd"):
                return False
    return True


@contextmanager
def exact(device: DeviceType) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if device == "gpu":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % gpus())
            before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, before[0], warn_only=before[1])
            # An op without a deterministic form then raises, which is better than a broken promise.
            torch.use_deterministic_algorithms(True)
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = False
        yield


def seed(seed: int, device: DeviceType) -> None:
    # `torch.manual_seed` would also queue a call for every kind of device that is not in use.
    torch.default_generator.manual_seed(seed)
    if device == "gpu":
        torch.cuda.manual_seed(seed)


def place(model: Module, device: DeviceType) -> None:
    model.to(_DEVICES[device])


def move(tensor: Tensor, device: DeviceType) -> Tensor:
    return tensor.to(_DEVICES[device])


def collate(samples: list[Any]) -> Any:
    return torch.utils.data.default_collate(samples)


def modules(model: Module) -> list[Module]:
    return list(model.modules())


def after_forward(module: Module, hook: Callable[[Module, Any, Any], None]) -> Any:
    return module.register_forward_hook(hook)


@contextmanager
def sparse_embeddings(model: Module) -> Iterator[None]:
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    tables = (each for each in model.modules() if type(each) is torch.nn.Embedding and not each.scale_grad_by_freq)
    with ExitStack() as undo:
        for table in tables:
            # A table that is tied to an output layer gets a gradient for every row.
            if table.num_embeddings >= _FEWEST_SPARSE_ROWS and uses[id(table.weight)] == 1:
                undo.callback(setattr, table, "sparse", table.sparse)
                table.sparse = True
        yield


def autocast(device: DeviceType, dtype: HalfType) -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch.autocast(_DEVICES[device], getattr(torch, dtype))
    return context


def without_gradients() -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch.no_grad()
    return context
