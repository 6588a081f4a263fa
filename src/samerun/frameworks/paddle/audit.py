"""What `audit` needs of Paddle."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase  # the class of parameters has no public name

from samerun.frameworks import audit, nesting
from samerun.frameworks.audit import Array, AuditEvents, Emit, Group, Op, OpRole, OpSink, Worker
from samerun.frameworks.paddle import graphs, ops, state
from samerun.frameworks.paddle.fingerprint import floating, host_values, is_floating, is_tensor
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import Function, before, replace, replace_for_user

_OP_NAMES = {
    OpRole.SOFTMAX: "softmax",
    OpRole.LOG_SOFTMAX: "log_softmax",
    OpRole.SIGMOID: "sigmoid",
    OpRole.GATHER: "take_along_axis index_sample getitem",
    OpRole.ONE_HOT: "one_hot",
    OpRole.ADDITION: "add add_",
    OpRole.SUBTRACTION: "sub subtract",
    OpRole.RESHAPE: "reshape view_shape",
    OpRole.READ: "numpy item",
    OpRole.TEMPLATE: "full_like shape shape64",
    OpRole.CONVERSION: "expand_as",
}
_OP_ROLES = {name: role for role, names in _OP_NAMES.items() for name in names.split()}
_LOSS_ROLES = {
    "cross_entropy": OpRole.SOFTMAX_LOSS,
    "softmax_with_cross_entropy": OpRole.SOFTMAX_LOSS,
    "nll_loss": OpRole.LIKELIHOOD_LOSS,
    "binary_cross_entropy_with_logits": OpRole.SIGMOID_LOSS,
    "sigmoid_focal_loss": OpRole.SIGMOID_LOSS,
} | dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "square_error_cost"), OpRole.ELEMENTWISE_LOSS)
_METHODS = {name: name for name in ("clone", "contiguous", "detach", "numpy", "sigmoid")}
_METHODS |= {"__neg__": "neg", "_getitem_from_offset": "item"}  # `item` is no binding, and calls this one
_MOVING_NODES = (
    "Reshape", "View", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "StridedSlice", "Gather", "Assign",
    "Cast", "Contiguous",
)  # fmt: skip
_MAKERS = {
    "SoftmaxGradNode": OpRole.SOFTMAX,
    "LogSoftmaxGradNode": OpRole.LOG_SOFTMAX,
    "SigmoidGradNode": OpRole.SIGMOID,
}
_DROPOUTS = (nn.Dropout, nn.Dropout2D, nn.Dropout3D, nn.AlphaDropout)
_RECURRENT = (nn.LSTM, nn.GRU, nn.SimpleRNN)


class _Tracing(threading.local):
    sink: OpSink | None = None


_thread = _Tracing()


def trace(sink: OpSink | None) -> OpSink | None:
    earlier, _thread.sink = _thread.sink, sink
    return earlier


def _traced(name: str, original: Function, role_of: Callable[[dict[Any, Any]], OpRole], skipped: int = 0) -> Function:
    """`role_of` gets the arguments by position and by keyword. The ops within the function are not reported."""

    def op(*args: Any, **kwargs: Any) -> Any:
        if (sink := _thread.sink) is None or not paddle.in_dynamic_mode():
            return original(*args, **kwargs)
        _thread.sink = None
        try:
            result = original(*args, **kwargs)
            inputs = nesting.find([*args[skipped:], *kwargs.values()], is_tensor)
            results = inputs[:1] if name == "setitem_" else nesting.find(result, is_tensor)
            numbers = [each for each in args if isinstance(each, float)]
            sink(Op(role_of(dict(enumerate(args)) | kwargs), name, inputs, results, numbers))
        finally:
            _thread.sink = sink
        return result

    return op


def _follow_ops() -> None:
    def binding(name: str, original: Function) -> Function | None:
        role = _OP_ROLES.get(name, OpRole.OTHER)
        return None if name.startswith(ops.OPAQUE_PREFIXES) else _traced(name, original, lambda _: role)

    def follow_loss(name: str, role: OpRole) -> None:
        def role_of(given: dict[Any, Any]) -> OpRole:
            return role if given.get("use_softmax", given.get(7, True)) else OpRole.OTHER

        replace(nn.functional, name, lambda original: _traced(name, original, role_of))

    def dropout_role(given: dict[Any, Any]) -> OpRole:
        rate = given.get("p", given.get(1, 0.5))
        return OpRole.DROPOUT if given.get("training", given.get(3, True)) and rate else OpRole.OTHER

    def set_flag(tensor: Tensor, stop: bool) -> None:
        flag.__set__(tensor, stop)
        if stop and _thread.sink is not None:
            _thread.sink(Op(OpRole.OTHER, "stop_gradient", [tensor], [tensor]))

    flag = paddle.Tensor.stop_gradient
    paddle.Tensor.stop_gradient = property(flag.__get__, set_flag, doc=flag.__doc__)
    ops.wrap_bindings(binding, _METHODS)
    for name, role in _LOSS_ROLES.items():
        follow_loss(name, role)
    replace(nn.MSELoss, "forward", lambda original: _traced("MSELoss", original, lambda _: OpRole.ELEMENTWISE_LOSS, 1))
    for owner in (nn.functional, nn.functional.common):
        replace(owner, "dropout", lambda original: _traced("dropout", original, dropout_role))


def _worker() -> Worker | None:
    info = paddle.io.get_worker_info()
    return None if info is None else Worker(info.id, int(info.seed))


def _saving_static(original: Function) -> Function:
    def save(*args: Any, **kwargs: Any) -> Any:
        paddle.jit.enable_to_static(True)
        try:
            return original(*args, **kwargs)
        finally:
            paddle.jit.enable_to_static(False)

    return save


def _gather_copies(tensor_list: list[Tensor], tensor: Tensor, group: Any = None, sync_op: bool = True) -> None:
    tensor_list[:] = [tensor.detach().clone() for _ in range(paddle.distributed.get_world_size(group))]


def follow(emit: Emit, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    def group_added(optimizer: Any, group: dict[str, Any]) -> None:
        emit(AuditEvents.group_added, optimizer, group)

    io, optimizer = paddle.io, paddle.optimizer.Optimizer
    paddle.jit.enable_to_static(False)
    replace(paddle.jit, "save", _saving_static)
    _follow_ops()
    before(optimizer, "_add_param_group", group_added)  # the constructor reads some keys there, and only there
    for owner, name in ((optimizer, "clear_grad"), (optimizer, "clear_gradients"), (nn.Layer, "clear_gradients")):
        before(owner, name, lambda *_, **__: emit(AuditEvents.gradients_cleared))
    before(nn.Layer, "train", lambda layer, mode=True: emit(AuditEvents.mode_set, layer, mode))
    before(nn.Layer, "eval", lambda layer: emit(AuditEvents.mode_set, layer, False))
    audit.follow_gradient_reads(EagerParamBase, emit)
    audit.follow_clipping(nn.utils, is_tensor, emit)
    audit.follow_freezing(nn.Layer, emit)
    audit.follow_loads(nn.Layer, ["set_state_dict", "set_dict", "load_dict"], emit)
    iterator = io.dataloader.dataloader_iter._DataLoaderIterBase
    audit.follow_loaders(io.DataLoader, io.BatchSampler, iterator, emit)
    audit.follow_fetchers(io.dataloader.fetcher, _worker, emit)
    audit.keep_experiments_local(paddle.distributed, _gather_copies)
    replace_for_user(paddle, "randperm", audit.shuffling(emit))


def is_transforming() -> bool:
    return False


@contextlib.contextmanager
def experimenting(as_called: bool) -> Iterator[None]:
    if as_called:
        yield
    else:
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            yield


def copy(tensor: Tensor) -> Tensor:
    copied = tensor.detach().clone()
    copied.stop_gradient = tensor.stop_gradient
    return copied


@contextlib.contextmanager
def holding(weight: Tensor, values: Tensor) -> Iterator[None]:
    # `set_value` would write into memory that a pending backward pass needs.
    own = paddle.base.core.DenseTensor() if hasattr(paddle.base.core, "DenseTensor") else paddle.base.core.LoDTensor()
    own._share_data_with(weight.get_tensor())
    weight.get_tensor()._share_data_with(values.get_tensor())
    try:
        yield
    finally:
        weight.get_tensor()._share_data_with(own)


def with_noise(weight: Tensor) -> Tensor:
    noise = numpy.random.default_rng(0).standard_normal(weight.shape, numpy.float32)
    return like(numpy.asarray(array(weight) + noise / 10), weight)


def array(tensor: Tensor, most: int | None = None) -> Array | None:
    if not tensor._is_initialized() or not tensor.is_dense():  # no public method tells the first
        return None
    values = host_values(tensor.detach())
    if values.dtype.kind == "c":
        return None
    if most is not None:
        values = values.reshape(-1)[:: values.size // most | 1]
    return values.astype(numpy.float32) if is_floating(tensor) else values


def like(array: Array, tensor: Tensor) -> Tensor:
    return paddle.to_tensor(array, place=tensor.place).astype(tensor.dtype)


def is_zero(tensor: Tensor) -> bool:
    return not any(host_values(part).any() for part in floating([tensor]))


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (paddle.float16, paddle.bfloat16)


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, EagerParamBase)


def is_sharded(module: Module) -> bool:
    own = (each for each in state.contents(module)[1].values() if each is not None)
    parallel = ".meta_parallel." in type(module).__module__
    return parallel or any(each.is_dist() or getattr(each, "is_distributed", False) for each in own)


def replicated(module: Module) -> Module | None:
    return state.contents(module)[0].get("_layers") if isinstance(module, paddle.DataParallel) else None


def node(tensor: Tensor) -> object | None:
    return _Node(tensor.grad_fn) if state.is_computed(tensor) and tensor.grad_fn is not None else None


class _Node(int):
    """A node's address. It keeps the node alive, so that no other takes that address."""

    node: Any

    def __new__(cls, node: Any) -> _Node:
        key = super().__new__(cls, node.node_ptr())
        key.node = node
        return key


def nodes(losses: object) -> set[object]:
    return {each.node_ptr() for each in graphs.nodes(nesting.find(losses, is_tensor))}


def maker(tensor: Tensor) -> OpRole:
    made_by = tensor.grad_fn
    while made_by is not None and made_by.name().startswith(_MOVING_NODES):
        made_by = next(iter(made_by.next_functions), None)
    return OpRole.OTHER if made_by is None else _MAKERS.get(made_by.name(), OpRole.OTHER)


def was_unsqueezed(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and bool(tensor.grad_fn.name().startswith("Unsqueeze"))


def time_axis(module: Module) -> int | None:
    if isinstance(module, (*_RECURRENT, nn.RNN, nn.BiRNN)):
        return int(not module.time_major)
    return 1 if isinstance(module, nn.MultiHeadAttention) else None


def drops(module: Module) -> bool:
    if isinstance(module, (*_RECURRENT, nn.MultiHeadAttention)):
        return bool(module.dropout) and getattr(module, "num_layers", 2) > 1
    return isinstance(module, _DROPOUTS) and bool(module.p)


def running_mean(module: Module) -> Tensor | None:
    # Batch norm has only a private name for its statistics.
    return state.contents(module)[1].get("_mean")


def groups(optimizer: Any) -> list[Group]:
    rate = float(optimizer.get_lr()) if hasattr(optimizer, "get_lr") else None
    return [Group(rate, state.optimized(optimizer))]


def settings(optimizer: Any) -> list[dict[str, Any]]:
    # An optimizer has no public list of its groups. It copies the script's dicts, and keeps both.
    lists = (getattr(optimizer, name, None) or () for name in ("_param_groups", "_parameter_list"))
    return [each for entries in lists for each in entries if isinstance(each, dict)]


def known_keys(optimizer: Any) -> list[str]:
    derived = ["regularization_method", "regularization_coeff"]  # Momentum adds them
    return [*getattr(optimizer, "_default_dict", ()), "params", "learning_rate", "weight_decay", *derived]


def updates_in_place(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("paddle.optimizer.") and not getattr(optimizer, "_master_weights", 0)


def loss_scale(scaler: Any) -> float:
    return float(scaler.get_init_loss_scaling())


def drives(scheduler: Any, optimizer: Any) -> bool:
    return getattr(optimizer, "_learning_rate", None) is scheduler  # `get_lr` gives only the number


def shuffles(sampler: Any) -> bool:
    random = paddle.io.RandomSampler | paddle.io.WeightedRandomSampler
    return isinstance(sampler, random) or getattr(sampler, "shuffle", None) is True
