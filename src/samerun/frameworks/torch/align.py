"""What `align` needs of torch: its forward ops, a run without dropout or shuffling, and the optimizers' settings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy
import torch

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
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.torch import ops, state
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.fingerprint import is_tensor
from samerun.frameworks.torch.optimizers import scale_of as scale_of
from samerun.patching import Function, before, replace, replace_below, replace_for_user
from samerun.record.align.sketches import Array
from samerun.record.align.steps import RateSchedule, UpdateRule, WeightRole

BIASED_RUNNING_VARIANCE = False
_LEFT, _RIGHT = (WeightRole.MATRIX, -1), (WeightRole.MATRIX, -2)
_SCALE, _SHIFT = (WeightRole.SCALE,), (WeightRole.SHIFT,)
_BATCH_NORM = {1: _SCALE, 2: _SHIFT, 3: (WeightRole.MEAN,), 4: (WeightRole.VARIANCE,)}
_ROLES: dict[str, dict[int, tuple[Any, ...]]] = {
    "mm": {0: _LEFT, 1: _RIGHT},
    "bmm": {0: _LEFT, 1: _RIGHT},
    "mv": {0: _LEFT},
    "addmm": {0: _SHIFT, 1: _LEFT, 2: _RIGHT},
    "baddbmm": {0: _SHIFT, 1: _LEFT, 2: _RIGHT},
    "addmv": {0: _SHIFT, 1: _LEFT},
    "embedding": {0: (WeightRole.TABLE,)},
    "convolution": {1: (WeightRole.KERNEL,), 2: _SHIFT},
    "native_layer_norm": {2: _SCALE, 3: _SHIFT},
    "native_group_norm": {1: _SCALE, 2: _SHIFT},
    "native_batch_norm": _BATCH_NORM,
    "cudnn_batch_norm": _BATCH_NORM,
    "add": {0: _SHIFT, 1: _SHIFT},
    "mul": {0: _SCALE, 1: _SCALE},
}
_MOVES = {"_to_copy", "clone", "_unsafe_view", "cat", "stack", "repeat", "flip", "roll", "copy", "unsafe_split"}
_SELECTS = {"index", "index_select", "slice"}
_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full")
_SEEN = (ops.OpKind.COMPUTES, ops.OpKind.VIEW)


def _draw(name: str, given: dict[str, Any]) -> Draw | None:
    name = name.removesuffix("_like")
    if name in ("randn", "normal"):
        return Draw("normal", given.get("mean", 0.0), given.get("std", 1.0))
    if name in ("rand", "uniform"):
        return Draw("uniform", given.get("from", 0.0), given.get("to", 1.0))
    if name == "randint":
        return Draw("integers", given.get("low", 0), given["high"])
    if name == "bernoulli":
        return Draw("coin", given.get("p", given["self"]))
    if name == "multinomial":
        return Draw("choice", given["self"], given.get("replacement", False))
    return Draw("permutation") if name == "randperm" else None


def _describe(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
    full = op._schema.name.partition("::")[2]
    name = full.removesuffix("_")
    roles, operands = _ROLES.get(name, {}), []
    for place, value in enumerate((*args, *kwargs.values())):
        if place or not name.endswith(_SHAPE_ONLY):
            operands += [Operand(tensor, *roles.get(place, ())) for tensor in nesting.find(value, is_tensor)]
    draw = None
    if torch.Tag.nondeterministic_seeded in op.tags:
        draw = _draw(name, dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs)
    return Op(
        f"{op.namespace}.{full}",
        operands,
        lambda: op(*args, **kwargs),
        describe_settings((args, kwargs)),
        moves=op.is_view or name in _MOVES,
        overwrites=args[0] if full.endswith("_") and args and is_tensor(args[0]) else None,
        draw=draw,
        imports=name == "lift_fresh",
        selects=name in _SELECTS,
        momentum=args[6] if roles is _BATCH_NORM and args[5] else 0.0,
    )


class _FollowingMode(ops.Mode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._observer.active() or ops.kind_of(op) not in _SEEN:
            return op(*args, **kwargs)
        if torch.is_inference_mode_enabled() and not self._observer.SEES_INFERENCE_MODE:
            return op(*args, **kwargs)
        return self._observer.op(_describe(op, args, kwargs))


def follow(observer: Observer) -> None:
    # Fused kernels would hide the ops that the other side's are compared with.
    for kernel in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp", bool)(False)
    replace(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", align.fetching(observer))
    _FollowingMode(observer).stay(eager=True)


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return ordinary and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized) and tensor.numel() > 0


def read(tensor: Tensor) -> Array | None:
    if not _is_plain(tensor) or tensor.is_complex() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    tensor = tensor.detach().cpu().resolve_neg()
    if not tensor.untyped_storage().nbytes():  # FSDP has freed it
        return None
    if tensor.dtype is torch.bool:  # which older versions of DLPack lack
        return numpy.from_dlpack(tensor.view(torch.uint8)).view(bool)
    # `numpy()` would forbid the script to resize the tensor's storage ever after.
    return numpy.from_dlpack(tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor)


def _from(values: Array) -> Tensor:
    return torch.from_numpy(numpy.require(values, requirements=["C", "W"]))


def write(tensor: Tensor, values: Array) -> None:
    tensor.data.copy_(_from(values))


def like(values: Array, tensor: Tensor) -> Tensor:
    return _from(values).to(tensor.device, tensor.dtype)


def memory(tensor: Tensor) -> Memory | None:
    if not _is_plain(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    return Memory(tensor.data_ptr(), tensor.element_size(), tuple(tensor.shape), tensor.stride())


def epsilon(tensor: Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0.0


def base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def usual_role(owner: Module, name: str) -> tuple[WeightRole, bool] | None:
    nn = torch.nn
    if name in ("running_mean", "running_var"):
        return WeightRole.MEAN if name == "running_mean" else WeightRole.VARIANCE, False
    if "weight" not in name or name.endswith("_g"):  # the lengths of a normalised weight
        return None
    if isinstance(owner, nn.Linear | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
        return WeightRole.MATRIX, False
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return WeightRole.TABLE, False
    return (WeightRole.KERNEL, False) if hasattr(owner, "kernel_size") else None


_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def _dropout_kind(name: str, input: Any) -> int:
    if name in ("dropout", "alpha_dropout") or not isinstance(input, torch.Tensor):
        return align.dropout_kind((), alpha="alpha" in name)
    is_batch = input.ndim == {"dropout1d": 3, "dropout3d": 5}.get(name, input.ndim)
    return align.dropout_kind(input.shape[2 if is_batch else 1 :], alpha="alpha" in name)


def replace_dropout(dropout: Dropout) -> None:
    @uncompiled
    def report(rate: float, kind: int = 0) -> None:
        if not torch.compiler.is_compiling():
            eagerly(dropout.report, rate, kind)

    def without_mask(name: str, original: Function) -> Function:
        default = inspect.signature(original).parameters["training"].default if inspect.isfunction(original) else True

        def drop(input: Any, *args: Any, **kwargs: Any) -> Any:
            rate = args[0] if args else kwargs.get("p", 0.5)
            if not (rate and (args[1] if len(args) > 1 else kwargs.get("training", kwargs.get("train", default)))):
                return original(input, *args, **kwargs)
            kind = _dropout_kind(name, input)
            report(rate, kind)
            if dropout.shrink is None:
                return original(input, *args, **kwargs)
            return input * dropout.factor(rate, kind) if dropout.shrink else input

        drop.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        return drop

    functional = torch.nn.functional
    for name in _DROPOUTS:
        replace(functional, name, functools.partial(without_mask, name))
    replace_for_user(torch, "dropout", functools.partial(without_mask, "dropout"))
    replace(functional, "scaled_dot_product_attention", align.attending(dropout, report))
    # TorchScript knows built-in functions by their identity, and has no public way to learn of another.
    torch.jit._builtins._register_builtin(functional.scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    replace_below(torch.nn.RNNBase, "forward", align.recurring(dropout, report))


def shuffle_by(permutation: Callable[[int], list[int]]) -> None:
    replace(torch.utils.data.RandomSampler, "__iter__", align.shuffling(permutation))


_SETTINGS = {
    "eps": "epsilon", "alpha": "rho", "rho": "rho", "momentum": "momentum", "nesterov": "nesterov",
    "dampening": "dampening", "centered": "centered", "amsgrad": "amsgrad", "maximize": "maximize",
    "initial_accumulator_value": "initial_accumulator_value", "lr_decay": "lr_decay",
}  # fmt: skip


def follow_calls(called: Callable[[str], None], clipped: Callable[[Tensor, Tensor], None]) -> None:
    def freeze(module: Any, *_: Any, **__: Any) -> None:
        for parameter in module.parameters():
            mark(parameter, "frozen")

    for owner in (torch.optim.Optimizer, torch.nn.Module):
        before(owner, "zero_grad", lambda *_, **__: called("clear"))
    before(torch.nn.Module, "requires_grad_", freeze)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        before(torch.nn.utils, name, lambda *_, **__: called("clip"))
    before(torch.optim.lr_scheduler.LRScheduler, "step", lambda scheduler, *_, **__: mark(scheduler, "stepped"))


def _schedule(optimizer: Any, schedulers: list[Any]) -> RateSchedule | None:
    # A scheduler that chains others is built after them.
    last = next((each for each in reversed(schedulers) if getattr(each, "optimizer", None) is optimizer), None)
    if last is None:
        return None
    built, stepped = marked(last, "built"), marked(last, "stepped")
    return RateSchedule(
        type(last).__name__, built, getattr(last, "last_epoch", 0), None if stepped == built else stepped
    )


def update_rules(optimizer: Any, schedulers: list[Any]) -> list[tuple[Tensor, UpdateRule]]:
    found, name = [], type(optimizer).__name__
    for group in optimizer.param_groups:
        settings = {ours: group[key] for key, ours in _SETTINGS.items() if key in group}
        settings |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        update_rule = UpdateRule(
            name,
            float(group.get("lr") or 0),
            float(group.get("weight_decay") or 0),
            bool(group.get("decoupled_weight_decay", name.endswith("W"))),
            {key: float(value) for key, value in settings.items() if isinstance(value, int | float)},
            marked(optimizer, "built"),
            schedule=_schedule(optimizer, schedulers),
            sparse=isinstance(optimizer, torch.optim.SparseAdam),
        )
        found += [(parameter, update_rule) for parameter in group["params"]]
    return found


def lower_scale(scaler: Any) -> None:
    if scaler.is_enabled():
        scaler.load_state_dict(scaler.state_dict() | {"scale": min(scaler.get_scale(), LOW_SCALE)})


def gradient(parameter: Tensor) -> Array | None:
    found = state.gradient(parameter)
    return None if found is None else read(found.to_dense())


def put_gradient(parameter: Tensor, values: Array) -> None:
    if (found := state.gradient(parameter)) is None:
        return
    if found.is_sparse:  # the rows that it lists decide which are updated
        found = found.coalesce()
        write(found.values(), values[tuple(found.indices().cpu().numpy())])
        parameter.grad = found
    else:
        write(found, values)
