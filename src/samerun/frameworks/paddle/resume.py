"""Read and replace what a Paddle training holds besides its models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import paddle

from samerun.frameworks.paddle.tensors import STATISTICS
from samerun.frameworks.protocols import Tensor

LOAD_METHOD = "set_state_dict"

_SCHEDULER_KEY = "LR_Scheduler"


def is_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in STATISTICS


def freeze(tensor: Tensor) -> Any:
    return tensor.numpy().copy(), tensor.stop_gradient


def thaw(frozen: Any) -> Tensor:
    return paddle.to_tensor(frozen[0], stop_gradient=frozen[1])


def overwrite(tensor: Tensor, value: Tensor) -> None:
    tensor.set_value(value)


def rebind(tensor: Tensor, value: Tensor) -> None:
    # The public setters write into the memory, which a slice shares with the whole data set.
    tensor.get_tensor()._share_data_with(value.get_tensor())


def put_gradient(parameter: Tensor, gradient: Tensor) -> None:
    parameter.grad = gradient


def fits_half(tensor: Tensor) -> bool:
    if tensor.dtype != paddle.float32:
        return False
    values = tensor.numpy()
    with numpy.errstate(over="ignore"):
        return bool((values.astype("float16") == values).all() or not (values.view("uint32") & 0xFFFF).any())


def _scheduler(optimizer: Any) -> Any:
    # An optimizer has no public way to its scheduler.
    rate = getattr(optimizer, "_learning_rate", None)
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def put_parameters(optimizer: Any, parameters: Sequence[Tensor]) -> None:
    # An optimizer has no public list of its parameters.
    others = iter(parameters)
    groups = [group["params"] for group in optimizer._param_groups if isinstance(group, dict)]
    for members in groups or [optimizer._param_groups]:
        members[:] = [next(others) for _ in members]


def slots(optimizer: Any) -> dict[str, Any]:
    return {key: value for key, value in optimizer.state_dict().items() if key != _SCHEDULER_KEY}


def put_slots(optimizer: Any, values: Mapping[str, Any]) -> None:
    scheduler = _scheduler(optimizer)
    optimizer.set_state_dict({**values, **({_SCHEDULER_KEY: scheduler.state_dict()} if scheduler else {})})


def settings(optimizer: Any) -> dict[str, Any]:
    return {"lr": optimizer.get_lr()}


def put_settings(optimizer: Any, values: Mapping[str, Any]) -> None:
    if scheduler := _scheduler(optimizer):
        scheduler.last_lr = values["lr"]
    else:
        optimizer.set_lr(values["lr"])


def saved_with(optimizer: Any) -> tuple[bool, Any]:
    scheduler = _scheduler(optimizer)
    return scheduler is not None, scheduler
