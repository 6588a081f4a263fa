"""Carry an optimizer's slots along with their weights, and restate them in the other framework's terms."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy

from samerun.checkpoints import moments, optimizers, powers
from samerun.checkpoints.layout import Route, Weights
from samerun.checkpoints.moments import OptimizerState, Slots
from samerun.checkpoints.stored import Stored, numpy_type, some
from samerun.errors import CheckpointError

PADDLE_SLOTS = {
    "sgd": {},
    "momentum": {"momentum_buffer": "velocity"},
    "adam": {"exp_avg": "moment1", "exp_avg_sq": "moment2", "max_exp_avg_sq": "moment2_max"},
    "adamax": {"exp_avg": "moment", "exp_inf": "inf_norm"},
    "rmsprop": {"square_avg": "mean_square", "momentum_buffer": "momentum", "grad_avg": "mean_grad"},
    "adagrad": {"sum": "moment"},
    "adadelta": {"square_avg": "_avg_squared_grad", "acc_delta": "_avg_squared_update"},
}
"""Paddle's name for each slot, by optimizer family and torch's name for the slot."""
PADDLE_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.001, "momentum": 0, "dampening": 0, "nesterov": False},
    "momentum": {"lr": 0.001, "momentum": 0.9, "dampening": 0, "nesterov": False},
    "adam": {"lr": 0.001, "betas": powers.DEFAULT_BETAS, "eps": 1e-8},
    "adamax": {"lr": 0.001, "betas": powers.DEFAULT_BETAS, "eps": 1e-8},
    "rmsprop": {"lr": 0.001, "alpha": 0.95, "eps": 1e-3, "momentum": 0, "centered": False},
    "adagrad": {"lr": 0.001, "lr_decay": 0, "eps": 1e-6, "initial_accumulator_value": 0},
    "adadelta": {"lr": 0.001, "rho": 0.95, "eps": 1e-6},
}
"""As torch names the settings. Paddle adds RMSProp's epsilon of 1e-6 under the root, and torch after it."""
_POWERS_KEPT = {"adam": 2, "adamax": 1}
_LONG_AGO = 1_000_000
"""A step count at which both powers have underflowed, so that Adam's bias correction is over."""


def carried(slots: Mapping[str, Slots], weights: Weights, routes: Mapping[str, Route]) -> dict[str, Slots]:
    """Move the slots from the source's weight names to the target's, along the same routes as the weights."""
    by_place = {weights.tensors[name].place or name: held for name, held in slots.items()}
    result: dict[str, Slots] = {}
    for name, route in routes.items():
        held = {source: by_place.get(weights.tensors[source].place or source, {}) for source in route.sources}
        first = held[route.sources[0]]
        if first and all(each.keys() == first.keys() for each in held.values()):
            result[name] = {slot: _carry(slot, held, weights, route) for slot in first}
    return result


def _carry(slot: str, held: Mapping[str, Slots], weights: Weights, route: Route) -> Stored:
    if moments.is_counter(slot) or route == Route(route.sources[:1]):
        return held[route.sources[0]][slot]
    if any(each[slot].shape != weights.tensors[source].shape for source, each in held.items()):
        raise CheckpointError(f"the slot {slot} of {route.sources[0]} does not have the shape of its weight.")
    return route.carry({source: each[slot] for source, each in held.items()})


def restated(slots: Slots, state: OptimizerState, to: str, settings: Mapping[str, Any], step: int | None) -> Slots:
    """One parameter's slots for framework `to`. `settings` are its group's, and `step` the checkpoint's own count."""
    if state.framework == to:
        return slots
    family = state.family or "sgd"
    names = PADDLE_SLOTS.get(family, {})
    known = {*names, *names.values(), *moments.POWERS, "step", moments.MASTER}
    if family not in PADDLE_SLOTS or not known.issuperset(slots):
        raise CheckpointError(
            f"{optimizers.title(family)} state with {some(slots)} has no counterpart in the other framework. "
            "Only the weights can move."
        )
    if to == "paddle":
        return _for_paddle(slots, family, settings, step)
    return _for_torch(slots, family, settings, step)


def _scaled(tensor: Stored, factor: float) -> Stored:
    return dataclasses.replace(tensor, read=lambda: (tensor.read() * factor).astype(tensor.dtype), place=None)


_power = functools.lru_cache(maxsize=64)(powers.power)
_steps_from = functools.lru_cache(maxsize=64)(powers.steps_from)


def _betas(settings: Mapping[str, Any]) -> tuple[float, ...]:
    given = settings.get("betas", powers.DEFAULT_BETAS)
    betas = tuple(map(moments.number, given)) if isinstance(given, list | tuple) else ()
    valid = tuple(beta for beta in betas if beta is not None and 0 <= beta < 1)
    if len(valid) != 2 or len(betas) != 2:
        raise CheckpointError("the optimizer's betas are not two numbers from 0 to 1.")
    return valid


def _for_paddle(slots: Slots, family: str, settings: Mapping[str, Any], step: int | None) -> Slots:
    names = PADDLE_SLOTS[family]
    result = {theirs: slots[ours] for ours, theirs in names.items() if ours in slots}
    if family == "rmsprop" and "mean_square" in result:
        squares = result["mean_square"]
        zeros = Stored(squares.dtype, squares.shape, lambda: numpy.zeros(squares.shape, numpy_type(squares.dtype)))
        if "momentum" in result:  # Paddle's includes the learning rate
            result["momentum"] = _scaled(result["momentum"], moments.number(settings.get("lr")) or 0)
        result = {"momentum": zeros, "mean_grad": zeros, **result}
    if kept := _POWERS_KEPT.get(family):
        steps = moments.count(slots.get("step", step))
        if steps is None or not result:
            raise CheckpointError(f"the {optimizers.title(family)} state lacks its moments or its step count.")
        dtype = "float64" if next(iter(result.values())).dtype == "float64" else "float32"
        for slot, beta in zip(moments.POWERS[:kept], _betas(settings), strict=False):
            value = beta ** (steps + 1) if dtype == "float64" else _power(beta, steps)
            result[slot] = Stored.of(numpy.array([value], dtype))
    return result


def _for_torch(slots: Slots, family: str, settings: Mapping[str, Any], step: int | None) -> Slots:
    result = {ours: slots[theirs] for ours, theirs in PADDLE_SLOTS[family].items() if theirs in slots}
    if family == "rmsprop":
        velocity, rate = result.pop("momentum_buffer", None), moments.number(settings.get("lr"))
        if velocity and rate and settings.get("momentum"):
            result["momentum_buffer"] = _scaled(velocity, 1 / rate)
        if not settings.get("centered"):
            result.pop("grad_avg", None)
    if family in _POWERS_KEPT:
        stored, betas = tuple(moments.powers_in(slots)), _betas(settings)
        step = step or _LONG_AGO if powers.underflowed(stored) else _steps_from(stored, betas)
        if step is None:
            raise CheckpointError(
                f"the saved powers of the betas do not fit betas={betas}, so the run used others. "
                "Paddle does not save them: give the run's own."
            )
    if family not in ("sgd", "momentum"):
        result["step"] = Stored.of(numpy.array(step or 0, numpy.float32))
    return result


def paddle_scheduler(scheduler: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a torch scheduler, as Paddle's take it."""
    if "last_lr" in scheduler:
        return dict(scheduler)
    return {"last_epoch": scheduler.get("last_epoch"), "last_lr": moments.number(settings.get("lr"))}


def materialised(value: Any) -> Any:
    """Settings and scheduler states may hold a tensor where a number is meant."""
    if isinstance(value, Mapping):
        return {key: materialised(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(materialised, value))
    return value.read().tolist() if isinstance(value, Stored) else value
