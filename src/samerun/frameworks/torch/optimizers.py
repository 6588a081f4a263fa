"""torch's optimizers, with their state keyed by parameter name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samerun.frameworks import nesting
from samerun.frameworks.backend import Array, Group, Rule
from samerun.frameworks.protocols import Tensor
from samerun.frameworks.torch import tensors


class _Optimizer:
    def __init__(self, inner: Any, groups: Sequence[Group]) -> None:
        self._inner, self._groups = inner, groups
        self._parameters = {name: parameter for group in groups for name, parameter in group.parameters.items()}

    def step(self, factor: float) -> None:
        for theirs, ours in zip(self._inner.param_groups, self._groups, strict=True):
            theirs["lr"] = ours.lr * factor
        self._inner.step()

    def slots(self) -> dict[str, Tensor]:
        return {
            f"{name}/{slot}": value
            for name, parameter in self._parameters.items()
            for slot, value in self._inner.state.get(parameter, {}).items()
            if value is not None
        }

    def restore(self, slots: Mapping[str, Array]) -> None:
        numbers = {name: number for number, name in enumerate(self._parameters)}
        state: dict[int, dict[str, Tensor]] = {}
        for key, array in slots.items():
            name, _, slot = key.rpartition("/")
            value, parameter = tensors.from_numpy(array.copy()), self._parameters[name]
            if value.shape == parameter.shape and not parameter.is_contiguous():
                value = torch.empty_like(parameter).copy_(value)
            state.setdefault(numbers[name], {})[slot] = value
        self._inner.load_state_dict({**self._inner.state_dict(), "state": state})


def build(rule: Rule, groups: Sequence[Group]) -> _Optimizer:
    entries = [{"params": list(g.parameters.values()), "lr": g.lr, "weight_decay": g.weight_decay} for g in groups]
    if rule.name == "sgd":
        # Fused SGD fails when a parameter gets its first gradient later than the others.
        inner = torch.optim.SGD(entries, momentum=rule.momentum)
    elif rule.name == "rmsprop":
        inner = torch.optim.RMSprop(entries, alpha=rule.rho, eps=rule.eps, momentum=rule.momentum)
    else:
        real = all(parameter.is_floating_point() for group in groups for parameter in group.parameters.values())
        adam = torch.optim.AdamW if rule.name == "adamw" else torch.optim.Adam
        inner = adam(entries, betas=rule.betas, eps=rule.eps, fused=real and torch.__version__ >= (2, 4))
    # Even with CPU tensors, these private checks for a CUDA graph ask the GPU, which a forked process must not.
    inner._accelerator_graph_capture_health_check = inner._cuda_graph_capture_health_check = lambda: None
    return _Optimizer(inner, groups)


def snapshot(optimizer: Any) -> dict[Any, Any]:
    def copied(tensor: Tensor) -> Tensor:
        # A DTensor moves its shard and keeps its mesh. Other subclasses, such as 8-bit state, may not bear a move.
        if type(tensor) is torch.Tensor or hasattr(tensor, "to_local"):
            return tensor.detach().to("cpu", copy=True)
        return tensor.detach().clone()

    return dict(nesting.convert(optimizer.state_dict()["state"], torch.is_tensor, copied))


def revert(optimizer: Any, snapshot: Mapping[Any, Any]) -> None:
    groups = optimizer.param_groups  # loading replaces them, but the script may hold on to them
    state = nesting.convert(dict(snapshot), torch.is_tensor, torch.clone)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    optimizer.param_groups = groups


def scale_of(scaler: Any) -> float:
    return float(scaler.get_scale())


def pending_scale(optimizer: Any) -> float:
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else float(scale)
