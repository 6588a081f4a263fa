"""Paddle's optimizers, with their state keyed by parameter name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from samerun.frameworks.backend import Array, Group, Rule
from samerun.frameworks.paddle import tensors
from samerun.frameworks.protocols import Tensor


def _for_group(rule: Rule, group: Group) -> Any:
    common = {"learning_rate": group.lr, "parameters": list(group.parameters.values())}
    if rule.name == "adamw":
        return paddle.optimizer.AdamW(
            beta1=rule.betas[0], beta2=rule.betas[1], epsilon=rule.eps, weight_decay=group.weight_decay, **common
        )
    common["weight_decay"] = group.weight_decay or None
    if rule.name == "adam":
        return paddle.optimizer.Adam(beta1=rule.betas[0], beta2=rule.betas[1], epsilon=rule.eps, **common)
    if rule.name == "sgd":
        return paddle.optimizer.Momentum(momentum=rule.momentum, **common)
    return paddle.optimizer.RMSProp(rho=rule.rho, epsilon=rule.eps, momentum=rule.momentum, **common)


class _Optimizer:
    """One of Paddle's optimizers per group, since their own groups cannot each have a rate and a decay.

    The public `state_dict` is keyed by generated names, which shift with every layer and optimizer that the process
    has built. So the slots are made at once, and reached through the private `_accumulators`.
    """

    def __init__(self, rule: Rule, groups: Sequence[Group]) -> None:
        self._parts = [(_for_group(rule, group), group) for group in groups]
        block = paddle.base.framework.default_main_program().global_block()
        for inner, group in self._parts:
            inner._create_accumulators(block, list(group.parameters.values()))

    def step(self, factor: float) -> None:
        for inner, group in self._parts:
            inner.set_lr(group.lr * factor)
            inner.step()

    def slots(self) -> dict[str, Tensor]:
        return {
            f"{name}/{slot}": by_parameter[parameter.name]
            for inner, group in self._parts
            for slot, by_parameter in inner._accumulators.items()
            for name, parameter in group.parameters.items()
        }

    def restore(self, slots: Mapping[str, Array]) -> None:
        for key, tensor in self.slots().items():
            tensors.assign(tensor, slots[key])


def build(rule: Rule, groups: Sequence[Group]) -> _Optimizer:
    return _Optimizer(rule, groups)


def _learnt(optimizer: Any) -> dict[str, Tensor]:
    state = optimizer.state_dict()
    masters = {f"master {name}": tensor for name, tensor in state.get("master_weights", {}).items()}
    return {name: value for name, value in state.items() if isinstance(value, paddle.Tensor)} | masters


def snapshot(optimizer: Any) -> dict[Any, Any]:
    return {name: tensors.to_host(tensor) for name, tensor in _learnt(optimizer).items()}


def revert(optimizer: Any, snapshot: Mapping[Any, Any]) -> None:
    for name, tensor in _learnt(optimizer).items():
        if name in snapshot:
            tensors.assign(tensor, snapshot[name])


def scale_of(scaler: Any) -> float:
    return float(scaler.state_dict()["scale"].item()) if scaler.is_enable() else 1.0


def pending_scale(optimizer: Any) -> float:
    return 1.0
