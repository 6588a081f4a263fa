"""What a Paddle optimizer is set to do to each parameter. It has no public way to any of its settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import paddle

from samerun.callsite import libraries_between
from samerun.frameworks.paddle import state
from samerun.frameworks.paddle.optimizers import scale_of as scale_of
from samerun.frameworks.paddle.porting import flow
from samerun.frameworks.port_hooks import before
from samerun.frameworks.porting import CALM_SCALE, mark, marked
from samerun.frameworks.protocols import Tensor
from samerun.patching import Function, replace
from samerun.record.porting.sketches import Array
from samerun.record.porting.steps import Schedule, Treatment

_SETTINGS = {
    "epsilon": "epsilon", "beta1": "beta1", "beta2": "beta2", "rho": "rho", "momentum": "momentum",
    "use_nesterov": "nesterov", "centered": "centered", "amsgrad": "amsgrad",
    "initial_accumulator_value": "initial_accumulator_value",
}  # fmt: skip
_FREEZING = ("stop_gradient", "requires_grad", "trainable")


def watch(called: Callable[[str], None], clipped: Callable[[Tensor, Tensor], None]) -> None:
    def clipping(original: Function) -> Function:
        def clip(clipper: Any, pairs: Any) -> Any:
            result = original(clipper, pairs)
            for parameter, gradient in result:
                if gradient is not None:
                    clipped(parameter, gradient)
            return result

        return clip

    def stop(tensor: Tensor, value: bool) -> None:
        if value and getattr(tensor, "persistable", False):
            mark(tensor, "frozen")
        stop_gradient.__set__(tensor, value)

    def set_on_layer(layer: Any, name: str, value: object) -> None:
        if name in _FREEZING and not libraries_between():  # it freezes nothing, but was meant to
            for parameter in layer.parameters():
                mark(parameter, "frozen")

    before(paddle.nn.Layer, "__setattr__", set_on_layer)
    optimizer, clipper = paddle.optimizer.Optimizer, paddle.nn.ClipGradByNorm.__base__
    for owner, name in (
        (optimizer, "clear_grad"),
        (optimizer, "clear_gradients"),
        (paddle.nn.Layer, "clear_gradients"),
    ):
        before(owner, name, lambda *_, **__: called("clear"))
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        before(paddle.nn.utils, name, lambda *_, **__: called("clip"))
    before(optimizer, "set_lr", lambda *_, **__: called("rate"))
    before(paddle.Tensor, "set_value", lambda *_, **__: called("write"))
    before(paddle.optimizer.lr.LRScheduler, "step", lambda scheduler, *_, **__: mark(scheduler, "stepped"))
    before(clipper, "__init__", lambda built, *_, **__: mark(built, "built"))
    replace(clipper, "__call__", clipping)
    stop_gradient = paddle.Tensor.stop_gradient
    paddle.Tensor.stop_gradient = property(stop_gradient.__get__, stop)


def _schedule(rate: Any) -> Schedule | None:
    if not isinstance(rate, paddle.optimizer.lr.LRScheduler):
        return None
    inner, count = getattr(rate, "learning_rate", None), rate.last_epoch
    warmed_up = isinstance(inner, paddle.optimizer.lr.LRScheduler) and count > getattr(rate, "warmup_steps", count)
    acting, stepped = inner if warmed_up else rate, marked(rate, "stepped")
    stepped = None if stepped == marked(rate, "built") else stepped
    return Schedule(type(acting).__name__, marked(acting, "built"), count, stepped)


def _decay(optimizer: Any, group: dict[str, Any], parameter: Tensor) -> tuple[float, bool]:
    if isinstance(optimizer, paddle.optimizer.AdamW):
        chosen = optimizer._apply_decay_param_fun
        decay = group.get("weight_decay", optimizer._default_dict["weight_decay"])
        return float(decay) if chosen is None or chosen(parameter.name) else 0.0, True
    regularizer = getattr(parameter, "regularizer", None) or getattr(optimizer, "regularization", None)
    fused = group.get("regularization_coeff", getattr(optimizer, "_regularization_coeff", 0.0))  # in Momentum
    return float(getattr(regularizer, "_coeff", fused) or 0), False


def treatments(optimizer: Any, schedulers: list[Any]) -> list[tuple[Tensor, Treatment]]:
    found, groups = [], [each for each in getattr(optimizer, "_param_groups", ()) if isinstance(each, dict)]
    for group in groups or [{"params": state.optimized(optimizer)}]:
        given = {ours: group.get(key, getattr(optimizer, f"_{key}", None)) for key, ours in _SETTINGS.items()}
        settings = {key: float(value) for key, value in given.items() if isinstance(value, int | float)}
        clipper = group.get("grad_clip", getattr(optimizer, "_grad_clip", None))
        for parameter in group["params"]:
            factor = float((getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0))
            factor *= ratio(parameter) if (ratio := getattr(optimizer, "_lr_ratio", None)) else 1.0
            treatment = Treatment(
                type(optimizer).__name__,
                float(optimizer.get_lr()) * factor,
                *_decay(optimizer, group, parameter),
                settings,
                marked(optimizer, "built"),
                factor,
                _schedule(getattr(optimizer, "_learning_rate", None)),
                type(clipper).__name__ if clipper else "",
                marked(clipper, "built"),
                sparse=(rows := state.gradient(parameter)) is not None and rows.is_selected_rows(),
            )
            found.append((parameter, treatment))
    return found


def calm(scaler: Any) -> None:
    if scaler.is_enable():
        scaler.set_init_loss_scaling(min(scaler.get_init_loss_scaling(), CALM_SCALE))


def gradient(parameter: Tensor) -> Array | None:
    found = state.gradient(parameter)
    if found is None or not found._is_initialized():
        return None
    if not found.is_selected_rows():
        return flow.read(found)
    rows = flow.read(found._get_tensor_from_selected_rows())
    dense = numpy.zeros(parameter.shape, numpy.float32 if rows is None else rows.dtype)
    numpy.add.at(dense, found.rows(), 0 if rows is None else rows)
    return dense


def put_gradient(parameter: Tensor, values: Array) -> None:
    found = state.gradient(parameter)
    if found is None or not found._is_initialized():
        return
    if found.is_selected_rows():  # it may list a row many times, and the rows that it lists decide which are updated
        rows = numpy.array(found.rows())
        first = numpy.zeros(len(rows), bool)
        first[numpy.unique(rows, return_index=True)[1]] = True
        flow.write(found._get_tensor_from_selected_rows(), values[rows] * first[:, None])
    elif found.is_contiguous():
        flow.write(found, values)
    else:
        parameter._copy_gradient_from(flow.like(values, found))
