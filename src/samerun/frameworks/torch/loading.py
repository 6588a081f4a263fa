"""What loading a checkpoint needs to know of a live torch model and optimizer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from samerun.errors import CheckpointError
from samerun.frameworks.backend import Array
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.torch import tensors

_SLOTS_BY_SETTING = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum_decay": "mu_product"}
_OF_THIS_MACHINE = ("foreach", "fused", "capturable", "differentiable")


def layers(model: Module) -> dict[str, str]:
    kinds = {torch.nn.Linear: "linear", torch.nn.Embedding: "embedding", torch.nn.EmbeddingBag: "embedding"}
    return {
        f"{name}.weight".removeprefix("."): kind
        for name, module in model.named_modules(remove_duplicate=False)
        for base, kind in kinds.items()
        if isinstance(module, base)
    }


def form(name: str, tensor: Tensor) -> tuple[str, tuple[int, ...], str | None]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise CheckpointError(f"{name} has no memory to load into yet. Call the model once, or model.to_empty().")
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), None


def is_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer)


def groups(optimizer: Any) -> list[tuple[list[Tensor], Mapping[str, Any]]]:
    return [(list(group["params"]), group) for group in optimizer.param_groups]


def needed_slots(optimizer: Any, settings: Mapping[str, Any]) -> Collection[str]:
    needed = [slot for setting, slot in _SLOTS_BY_SETTING.items() if settings.get(setting)]
    if "centered" in settings and settings.get("momentum"):  # RMSprop
        needed.append("momentum_buffer")
    return needed


def _slot(slot: str, array: Array, parameter: Tensor) -> Tensor:
    value = tensors.from_numpy(array.copy())
    if slot != "step" and value.shape == parameter.shape and not parameter.is_contiguous():
        return torch.empty_like(parameter).copy_(value)  # fused optimizers need the parameter's layout
    return value


def restore(
    optimizer: Any,
    slots: Mapping[int, Mapping[str, Array]],
    settings: Sequence[Mapping[str, Any]],
    scheduler: Mapping[str, Any] | None,
) -> bool:
    saved = optimizer.state_dict()
    state = {}
    for live, group, given in zip(optimizer.param_groups, saved["param_groups"], settings, strict=True):
        group.update({key: value for key, value in given.items() if key not in _OF_THIS_MACHINE})
        if torch.is_tensor(live.get("lr")):
            group["lr"] = torch.as_tensor(group["lr"]).to(live["lr"])
        for position, parameter in zip(group["params"], live["params"], strict=True):
            if held := slots.get(id(parameter)):
                state[position] = {slot: _slot(slot, array, parameter) for slot, array in held.items()}
    optimizer.load_state_dict({**saved, "state": state})
    return False
