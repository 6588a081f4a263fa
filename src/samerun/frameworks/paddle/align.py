"""What `align` needs of Paddle: its forward ops, a run without dropout or shuffling, and the optimizers' settings."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy
import paddle

from samerun.callsite import libraries_between
from samerun.frameworks import align, nesting
from samerun.frameworks.align import (
    LOW_SCALE,
    Draw,
    Dropout,
    Memory,
    Observer,
    Op,
    Operand,
    describe_settings,
    mark,
    marked,
)
from samerun.frameworks.paddle import ops, state
from samerun.frameworks.paddle.fingerprint import host_values, is_tensor
from samerun.frameworks.paddle.optimizers import scale_of as scale_of
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import Function, before, replace, replace_below
from samerun.record.align.sketches import Array
from samerun.record.align.steps import RateSchedule, UpdateRule, WeightRole

BIASED_RUNNING_VARIANCE = True
_SCALE, _SHIFT = (WeightRole.SCALE,), (WeightRole.SHIFT,)
_NORM = {1: _SCALE, 2: _SHIFT}
_BATCH_NORM = {1: (WeightRole.MEAN,), 2: (WeightRole.VARIANCE,), 3: _SCALE, 4: _SHIFT}
_ROLES: dict[str, dict[int, tuple[Any, ...]]] = {
    "embedding": {1: (WeightRole.TABLE,)},
    "layer_norm": _NORM,
    "group_norm": _NORM,
    "instance_norm": _NORM,
    "batch_norm": _BATCH_NORM,
    "sync_batch_norm": _BATCH_NORM,
    "add": {0: _SHIFT, 1: _SHIFT},
    "mul": {0: _SCALE, 1: _SCALE},
    "multiply": {0: _SCALE, 1: _SCALE},
}
_MOVES = {
    "reshape", "transpose", "squeeze", "unsqueeze", "flatten", "expand", "expand_as", "tile", "concat", "stack",
    "split", "split_with_num", "unbind", "unstack", "slice", "strided_slice", "getitem", "cast", "astype", "assign",
    "clone", "contiguous", "detach", "flip", "roll", "view_shape", "to_tensor",
}  # fmt: skip
_SELECTS = {"getitem", "gather", "index_select", "slice"}
_OPERATORS = ("neg", "abs", "invert", "and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge")
_METHODS = {f"__{name}__": name for name in _OPERATORS} | {
    name: name for name in ("astype", "clone", "contiguous", "detach")
}
_EPSILONS = {paddle.float16: 2.0**-10, paddle.bfloat16: 2.0**-7, paddle.float32: 2.0**-23, paddle.float64: 2.0**-52}


def _roles(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, tuple[Any, ...]]:
    def flag(place: int, keyword: str) -> bool:
        return (args[place] if len(args) > place else kwargs.get(keyword)) is True

    if name in ("matmul", "mm", "bmm", "mv"):
        left, right = flag(2, "transpose_x"), flag(3, "transpose_y")
        return {0: (WeightRole.MATRIX, -2 if left else -1), 1: (WeightRole.MATRIX, -1 if right else -2)}
    if name in ("linear", "linear_v2"):
        return {1: (WeightRole.MATRIX, -1 if flag(3, "transpose_weight") else -2), 2: _SHIFT}
    return {1: (WeightRole.KERNEL,), 2: _SHIFT} if "conv" in name else _ROLES.get(name, {})


def _draw(name: str, args: tuple[Any, ...]) -> Draw | None:
    if name in ("gaussian", "gaussian_inplace"):
        return Draw("normal", *args[1:3])
    if name == "uniform":
        return Draw("uniform", *args[2:4])
    if name == "uniform_inplace":
        return Draw("uniform", *args[1:3])
    if name == "randint":
        return Draw("integers", *args[:2])
    if name == "bernoulli":
        return Draw("coin", args[0])
    if name == "multinomial":
        return Draw("choice", args[0], args[2])
    return Draw("permutation") if name == "randperm" else None


def _describe(full: str, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
    name = full.removesuffix("_")
    roles, operands = _roles(name, args, kwargs), []
    for place, value in enumerate((*args, *kwargs.values())):
        if (place or not name.endswith("_like")) and (name != "to_tensor" or is_tensor(value)):
            operands += [Operand(tensor, *roles.get(place, ())) for tensor in nesting.find(value, is_tensor)]
    return Op(
        f"paddle.{full}",
        operands,
        lambda: original(*args, **kwargs),
        "" if name == "to_tensor" else describe_settings((args, kwargs)),
        moves=name in _MOVES,
        overwrites=args[0] if full.endswith("_") and args and is_tensor(args[0]) and roles is not _BATCH_NORM else None,
        draw=_draw(name, args),
        imports=name == "to_tensor" and not operands,
        selects=name in _SELECTS,
        momentum=1 - args[6] if roles is _BATCH_NORM and not args[5] else 0.0,
    )


def follow(observer: Observer) -> None:
    def wrap(name: str, original: Function) -> Function:
        def op(*args: Any, **kwargs: Any) -> Any:
            if not observer.active() or not paddle.in_dynamic_mode():
                return original(*args, **kwargs)
            return observer.op(_describe(name, original, args, kwargs))

        return op

    def unseen_by_observer(original: Function) -> Function:
        return own_work()(original)

    replace(paddle.nn.initializer.Constant.__base__.__base__, "__call__", unseen_by_observer)
    paddle.jit.enable_to_static(False)  # a static graph would hide its ops
    ops.wrap_bindings(
        lambda name, original: None if name.startswith(ops.OPAQUE_PREFIXES) else wrap(name, original), _METHODS
    )
    replace(paddle, "to_tensor", lambda original: wrap("to_tensor", original))
    iterators = sys.modules["paddle.io.dataloader.dataloader_iter"]
    for cls in (iterators._DataLoaderIterSingleProcess, iterators._DataLoaderIterMultiProcess):
        replace(cls, "__next__", align.fetching(observer))


def _is_plain(tensor: Tensor) -> bool:
    return bool(tensor._is_initialized() and tensor.is_dense() and 0 not in tensor.shape)


def _in_place(tensor: Tensor, dtype: Any) -> Array:
    """A CPU tensor's own memory. `numpy()` copies, and the setters count as a change that backward then refuses."""
    size, shape = tensor.element_size(), tensor.shape
    strides = [stride * size for stride in tensor.strides]
    layout = {"shape": tuple(shape), "strides": tuple(strides), "typestr": numpy.dtype(dtype).str, "version": 3}
    return numpy.asarray(SimpleNamespace(__array_interface__=layout | {"data": (tensor.data_ptr(), False)}, of=tensor))


def read(tensor: Tensor) -> Array | None:
    if not _is_plain(tensor) or tensor.dtype in (paddle.complex64, paddle.complex128):
        return None
    if tensor.dtype == paddle.float32 and tensor.place.is_cpu_place():
        return _in_place(tensor, numpy.float32)
    values: Array = host_values(tensor)
    return values.astype(numpy.float32) if values.dtype == numpy.float16 else values


def like(values: Array, tensor: Tensor) -> Tensor:
    return paddle.to_tensor(numpy.require(values, requirements="C"), place=tensor.place).astype(tensor.dtype)


def write(tensor: Tensor, values: Array) -> None:
    if tensor.dtype != paddle.float32 or values.dtype != numpy.float32:
        values = like(values, tensor).numpy()
    if tensor.place.is_cpu_place():
        _in_place(tensor, values.dtype)[...] = values.reshape(tensor.shape)
    elif tensor.is_contiguous():
        place = paddle.CUDAPlace(tensor.place.gpu_device_id())
        tensor.get_tensor().set(numpy.require(values, requirements="C").reshape(tensor.shape), place)


def memory(tensor: Tensor) -> Memory | None:
    if not _is_plain(tensor):
        return None
    return Memory(tensor.data_ptr(), tensor.element_size(), tuple(tensor.shape), tuple(tensor.strides))


def epsilon(tensor: Tensor) -> float:
    return _EPSILONS.get(tensor.dtype, 0.0)


def base(tensor: Tensor) -> Tensor | None:
    return None


def usual_role(owner: Module, name: str) -> tuple[WeightRole, bool] | None:
    nn = paddle.nn
    if name in ("_mean", "_variance"):
        return WeightRole.MEAN if name == "_mean" else WeightRole.VARIANCE, False
    if "weight" not in name or name.endswith("_g"):  # the lengths of a normalised weight
        return None
    if isinstance(owner, nn.Linear | nn.RNNCellBase | nn.LSTM | nn.GRU | nn.SimpleRNN):
        return WeightRole.MATRIX, isinstance(owner, nn.Linear)
    if isinstance(owner, nn.Embedding):
        return WeightRole.TABLE, False
    return (WeightRole.KERNEL, False) if "Conv" in type(owner).__name__ else None


def _dropout_kind(name: str, shape: list[int], axis: int | list[int] | None) -> int:
    """`axis` names the axes along which the mask varies."""
    varying = [0, 1] if name == "feature_alpha_dropout" else [axis] if isinstance(axis, int) else axis
    shared = [] if varying is None else [size for at, size in enumerate(shape) if at not in varying]
    return align.dropout_kind(shared, alpha="alpha" in name)


def replace_dropout(dropout: Dropout) -> None:
    def without_mask(name: str, original: Function) -> Function:
        signature = inspect.signature(original)

        def drop(*args: Any, **kwargs: Any) -> Any:
            if "input" in kwargs:
                kwargs["x"] = kwargs.pop("input")
            given = signature.bind(*args, **kwargs).arguments
            if not (given.get("training", True) and (rate := float(given.get("p", 0.5)))):
                return original(*args, **kwargs)
            kind = _dropout_kind(name, given["x"].shape, given.get("axis"))
            dropout.report(rate, kind)
            if dropout.shrink is None:
                return original(*args, **kwargs)
            factor = dropout.factor(rate, kind)
            if given.get("mode") == "downscale_in_infer":  # it does not scale up what it keeps
                factor *= 1 - rate
            return given["x"] if factor == 1 else given["x"] * factor

        return drop

    functional = paddle.nn.functional
    for module in (functional, functional.common):
        for name in ("dropout", "alpha_dropout", "feature_alpha_dropout"):
            replace(module, name, functools.partial(without_mask, name))
    replace(functional, "scaled_dot_product_attention", align.attending(dropout, dropout.report))
    replace_below(paddle.nn.LSTM.__base__, "forward", align.recurring(dropout, dropout.report))


def shuffle_by(permutation: Callable[[int], list[int]]) -> None:
    # Paddle's `generator` is one of indices, which the script has chosen.
    replace(paddle.io.RandomSampler, "__iter__", align.shuffling(permutation, lambda sampler: sampler.generator))


# An optimizer has no public way to any of its settings.
_SETTINGS = {
    "epsilon": "epsilon", "beta1": "beta1", "beta2": "beta2", "rho": "rho", "momentum": "momentum",
    "use_nesterov": "nesterov", "centered": "centered", "amsgrad": "amsgrad",
    "initial_accumulator_value": "initial_accumulator_value",
}  # fmt: skip
_FREEZING = ("stop_gradient", "requires_grad", "trainable")


def follow_calls(called: Callable[[str], None], clipped: Callable[[Tensor, Tensor], None]) -> None:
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


def _schedule(rate: Any) -> RateSchedule | None:
    if not isinstance(rate, paddle.optimizer.lr.LRScheduler):
        return None
    inner, count = getattr(rate, "learning_rate", None), rate.last_epoch
    warmed_up = isinstance(inner, paddle.optimizer.lr.LRScheduler) and count > getattr(rate, "warmup_steps", count)
    acting, stepped = inner if warmed_up else rate, marked(rate, "stepped")
    stepped = None if stepped == marked(rate, "built") else stepped
    return RateSchedule(type(acting).__name__, marked(acting, "built"), count, stepped)


def _decay(optimizer: Any, group: dict[str, Any], parameter: Tensor) -> tuple[float, bool]:
    if isinstance(optimizer, paddle.optimizer.AdamW):
        chosen = optimizer._apply_decay_param_fun
        decay = group.get("weight_decay", optimizer._default_dict["weight_decay"])
        return float(decay) if chosen is None or chosen(parameter.name) else 0.0, True
    regularizer = getattr(parameter, "regularizer", None) or getattr(optimizer, "regularization", None)
    fused = group.get("regularization_coeff", getattr(optimizer, "_regularization_coeff", 0.0))  # in Momentum
    return float(getattr(regularizer, "_coeff", fused) or 0), False


def update_rules(optimizer: Any, schedulers: list[Any]) -> list[tuple[Tensor, UpdateRule]]:
    found, groups = [], [each for each in getattr(optimizer, "_param_groups", ()) if isinstance(each, dict)]
    for group in groups or [{"params": state.optimized(optimizer)}]:
        given = {ours: group.get(key, getattr(optimizer, f"_{key}", None)) for key, ours in _SETTINGS.items()}
        settings = {key: float(value) for key, value in given.items() if isinstance(value, int | float)}
        clipper = group.get("grad_clip", getattr(optimizer, "_grad_clip", None))
        for parameter in group["params"]:
            factor = float((getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0))
            factor *= ratio(parameter) if (ratio := getattr(optimizer, "_lr_ratio", None)) else 1.0
            update_rule = UpdateRule(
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
            found.append((parameter, update_rule))
    return found


def lower_scale(scaler: Any) -> None:
    if scaler.is_enable():
        scaler.set_init_loss_scaling(min(scaler.get_init_loss_scaling(), LOW_SCALE))


def gradient(parameter: Tensor) -> Array | None:
    found = state.gradient(parameter)
    if found is None or not found._is_initialized():
        return None
    if not found.is_selected_rows():
        return read(found)
    rows = read(found._get_tensor_from_selected_rows())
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
        write(found._get_tensor_from_selected_rows(), values[rows] * first[:, None])
    elif found.is_contiguous():
        write(found, values)
    else:
        parameter._copy_gradient_from(like(values, found))
