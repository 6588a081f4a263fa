"""Read and replace what a torch training holds besides its models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samerun.frameworks.protocols import Tensor
from samerun.frameworks.torch.state import stepped

LOAD_METHOD = "load_state_dict"


def is_statistic(name: str) -> bool:
    return False


def freeze(tensor: Tensor) -> Any:
    return tensor.detach().clone()


def thaw(frozen: Any) -> Tensor:
    return frozen.clone()


def overwrite(tensor: Tensor, value: Tensor) -> None:
    tensor.data.copy_(value)


def rebind(tensor: Tensor, value: Tensor) -> None:
    tensor.data = value


def put_gradient(parameter: Tensor, gradient: Tensor) -> None:
    parameter.grad = gradient


def fits_half(tensor: Tensor) -> bool:
    if tensor.dtype != torch.float32:
        return False
    return any(torch.equal(tensor.detach().to(half).float(), tensor) for half in (torch.float16, torch.bfloat16))


def put_parameters(optimizer: Any, parameters: Sequence[Tensor]) -> None:
    state, others = slots(optimizer), iter(parameters)
    for group in optimizer.param_groups:
        group["params"] = [next(others) for _ in group["params"]]
    put_slots(optimizer, state)


def slots(optimizer: Any) -> dict[str, Any]:
    states = (optimizer.state.get(parameter, {}) for parameter in stepped(optimizer))
    return {f"{index}.{slot}": value for index, state in enumerate(states) for slot, value in state.items()}


def put_slots(optimizer: Any, values: Mapping[str, Any]) -> None:
    parameters = stepped(optimizer)
    optimizer.state.clear()
    for key, value in values.items():
        index, _, slot = key.partition(".")
        optimizer.state[parameters[int(index)]][slot] = value


def _suffix(index: int) -> str:
    return f" of group {index}" if index else ""


def settings(optimizer: Any) -> dict[str, Any]:
    groups = enumerate(optimizer.param_groups)
    return {key + _suffix(index): group[key] for index, group in groups for key in group if key != "params"}


def put_settings(optimizer: Any, values: Mapping[str, Any]) -> None:
    for index, group in enumerate(optimizer.param_groups):
        group.update({key: values[key + _suffix(index)] for key in group if key + _suffix(index) in values})


def saved_with(optimizer: Any) -> tuple[bool, Any]:
    return True, None
