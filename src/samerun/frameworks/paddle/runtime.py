"""Devices, threads, generators and modes under which Paddle trains."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import paddle
from paddle.io.dataloader.collate import default_collate_fn

from samerun.frameworks import nesting
from samerun.frameworks.backend import DeviceType, HalfType
from samerun.frameworks.paddle import pins, threads
from samerun.frameworks.protocols import Module, Tensor


def gpus() -> int:
    return int(paddle.device.cuda.device_count()) if paddle.is_compiled_with_cuda() else 0


def can_fork() -> bool:
    return True


@contextmanager
def exact(device: DeviceType) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(threads.only_one())
        undo.callback(paddle.set_device, paddle.get_device())
        if device == "gpu":
            paddle.set_device(f"gpu:{os.environ.get('FLAGS_selected_gpus', '0').split(',')[0]}")  # noqa: SIM112
            switches = pins.switches()
            undo.callback(paddle.set_flags, paddle.get_flags(list(switches)))
            paddle.set_flags(switches)
        else:
            paddle.set_device("cpu")
        yield


def seed(seed: int, device: DeviceType) -> None:
    paddle.seed(seed)


def place(model: Module, device: DeviceType) -> None:
    if any(parameter.place.is_gpu_place() != (device == "gpu") for parameter in model.parameters()):
        model.to(paddle.get_device())


def move(tensor: Tensor, device: DeviceType) -> Tensor:
    is_there = isinstance(tensor, paddle.Tensor) and tensor.place.is_gpu_place() == (device == "gpu")
    return tensor if is_there else tensor.to(paddle.get_device())


def collate(samples: list[Any]) -> Any:
    # Unlike torch's, it leaves numpy arrays as they are.
    return nesting.convert(default_collate_fn(samples), lambda part: hasattr(part, "__array__"), paddle.to_tensor)


def modules(model: Module) -> list[Module]:
    return list(model.sublayers(include_self=True))


def after_forward(module: Module, hook: Callable[[Module, Any, Any], None]) -> Any:
    return module.register_forward_post_hook(hook)


def sparse_embeddings(model: Module) -> AbstractContextManager[None]:
    return nullcontext()


def autocast(device: DeviceType, dtype: HalfType) -> AbstractContextManager[object]:
    if device == "cpu":
        raise ValueError("Paddle computes in 16 bits only on a GPU")
    context: AbstractContextManager[object] = paddle.amp.auto_cast(dtype=dtype)
    return context


def without_gradients() -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = paddle.no_grad()
    return context
