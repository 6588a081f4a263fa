"""What a torch optimizer is set to do to each parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from samerun.frameworks.port_hooks import before
from samerun.frameworks.porting import CALM_SCALE, mark, marked
from samerun.frameworks.protocols import Tensor
from samerun.frameworks.torch import state
from samerun.frameworks.torch.optimizers import scale_of as scale_of
from samerun.frameworks.torch.porting import flow
from samerun.record.porting.sketches import Array
from samerun.record.porting.steps import Schedule, Treatment

_SETTINGS = {
    "eps": "epsilon", "alpha": "rho", "rho": "rho", "momentum": "momentum", "nesterov": "nesterov",
    "dampening": "dampening", "centered": "centered", "amsgrad": "amsgrad", "maximize": "maximize",
    "initial_accumulator_value": "initial_accumulator_value", "lr_decay": "lr_decay",
}  # fmt: skip


def watch(called: Callable[[str], None], clipped: Callable[[Tensor, Tensor], None]) -> None:
    def freeze(module: Any, *_: Any, **__: Any) -> None:
        for parameter in module.parameters():
            mark(parameter, "frozen")

    for owner in (torch.optim.Optimizer, torch.nn.Module):
        before(owner, "zero_grad", lambda *_, **__: called("clear"))
    before(torch.nn.Module, "requires_grad_", freeze)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        before(torch.nn.utils, name, lambda *_, **__: called("clip"))
    before(torch.optim.lr_scheduler.LRScheduler, "step", lambda scheduler, *_, **__: mark(scheduler, "stepped"))


def _schedule(optimizer: Any, schedulers: list[Any]) -> Schedule | None:
    # A scheduler that chains others is built after them.
    last = next((each for each in reversed(schedulers) if getattr(each, "optimizer", None) is optimizer), None)
    if last is None:
        return None
    built, stepped = marked(last, "built"), marked(last, "stepped")
    return Schedule(type(last).__name__, built, getattr(last, "last_epoch", 0), None if stepped == built else stepped)


def treatments(optimizer: Any, schedulers: list[Any]) -> list[tuple[Tensor, Treatment]]:
    found, name = [], type(optimizer).__name__
    for group in optimizer.param_groups:
        settings = {ours: group[key] for key, ours in _SETTINGS.items() if key in group}
        settings |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        treatment = Treatment(
            name,
            float(group.get("lr") or 0),
            float(group.get("weight_decay") or 0),
            bool(group.get("decoupled_weight_decay", name.endswith("W"))),
            {key: float(value) for key, value in settings.items() if isinstance(value, int | float)},
            marked(optimizer, "built"),
            schedule=_schedule(optimizer, schedulers),
            sparse=isinstance(optimizer, torch.optim.SparseAdam),
        )
        found += [(parameter, treatment) for parameter in group["params"]]
    return found


def calm(scaler: Any) -> None:
    if scaler.is_enabled():
        scaler.load_state_dict(scaler.state_dict() | {"scale": min(scaler.get_scale(), CALM_SCALE)})


def gradient(parameter: Tensor) -> Array | None:
    found = state.gradient(parameter)
    return None if found is None else flow.read(found.to_dense())


def put_gradient(parameter: Tensor, values: Array) -> None:
    if (found := state.gradient(parameter)) is None:
        return
    if found.is_sparse:  # the rows that it lists decide which are updated
        found = found.coalesce()
        flow.write(found.values(), values[tuple(found.indices().cpu().numpy())])
        parameter.grad = found
    else:
        flow.write(found, values)
