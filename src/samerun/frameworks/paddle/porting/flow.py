"""Show Paddle's forward ops to an observer, and let it read and write their tensors."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import numpy
import paddle

from samerun.frameworks import nesting, port_hooks, position
from samerun.frameworks.paddle import ops
from samerun.frameworks.paddle.fingerprint import host_values, is_tensor
from samerun.frameworks.porting import Draw, Memory, Observer, Op, Operand, describe_settings
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import Function, replace
from samerun.record.porting.sketches import Array
from samerun.record.porting.steps import Role

_SCALE, _SHIFT = (Role.SCALE,), (Role.SHIFT,)
_NORM = {1: _SCALE, 2: _SHIFT}
_BATCH_NORM = {1: (Role.MEAN,), 2: (Role.VARIANCE,), 3: _SCALE, 4: _SHIFT}
_ROLES: dict[str, dict[int, tuple[Any, ...]]] = {
    "embedding": {1: (Role.TABLE,)},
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
        return {0: (Role.MATRIX, -2 if left else -1), 1: (Role.MATRIX, -1 if right else -2)}
    if name in ("linear", "linear_v2"):
        return {1: (Role.MATRIX, -1 if flag(3, "transpose_weight") else -2), 2: _SHIFT}
    return {1: (Role.KERNEL,), 2: _SHIFT} if "conv" in name else _ROLES.get(name, {})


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
        return position.flagged("inside_probe")(original)

    replace(paddle.nn.initializer.Constant.__base__.__base__, "__call__", unseen_by_observer)
    paddle.jit.enable_to_static(False)  # a static graph would hide its ops
    unseen = tuple(prefix for prefix in ops.UNTRACED_PREFIXES if prefix not in ("sync_", "broadcast"))
    ops.wrap_bindings(lambda name, original: None if name.startswith(unseen) else wrap(name, original), _METHODS)
    replace(paddle, "to_tensor", lambda original: wrap("to_tensor", original))
    for owner in (paddle.Tensor, paddle.autograd):
        replace(owner, "backward", port_hooks.differentiating(observer, is_tensor))
    iterators = sys.modules["paddle.io.dataloader.dataloader_iter"]
    for cls in (iterators._DataLoaderIterSingleProcess, iterators._DataLoaderIterMultiProcess):
        replace(cls, "__next__", port_hooks.fetching(observer))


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


def usual_role(owner: Module, name: str) -> tuple[Role, bool] | None:
    nn = paddle.nn
    if name in ("_mean", "_variance"):
        return Role.MEAN if name == "_mean" else Role.VARIANCE, False
    if "weight" not in name or name.endswith("_g"):  # the lengths of a normalised weight
        return None
    if isinstance(owner, nn.Linear | nn.RNNCellBase | nn.LSTM | nn.GRU | nn.SimpleRNN):
        return Role.MATRIX, isinstance(owner, nn.Linear)
    if isinstance(owner, nn.Embedding):
        return Role.TABLE, False
    return (Role.KERNEL, False) if "Conv" in type(owner).__name__ else None
