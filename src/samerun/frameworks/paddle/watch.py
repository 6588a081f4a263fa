"""Tell cheaply whether Paddle tensors are finite, and report each op that returns something that is not.

Backward ops never pass through Python, so they are seen through private hooks on the nodes of the graph.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import paddle

from samerun.frameworks import nesting, position
from samerun.frameworks.paddle import ops, state
from samerun.frameworks.paddle.fingerprint import floating, host_values, is_tensor
from samerun.frameworks.paddle.generators import under_same_draws
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.watch import STAND_IN, Call, Declare, Slot, Value, non_finite_constants
from samerun.patching import Function, before, replace
from samerun.record.watch import TensorStats


def size(tensor: Tensor) -> int:
    return sum(math.prod(part.shape) for part in floating([tensor]))


def _square(part: Tensor) -> Tensor:
    if part.element_size() < 4:  # the CPU lacks most kernels for half types
        part = part.astype("float32")
    flat = part.reshape([-1])
    return paddle.matmul(flat, flat)


def norms(tensors: Sequence[Tensor]) -> list[float]:
    # Under `auto_cast` the squares would be taken in 16 bits.
    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        squares = [[_square(part) for part in floating([tensor])] for tensor in tensors]
    return [math.sqrt(sum(square.item() for square in parts)) for parts in squares]


def stats(tensor: Tensor) -> TensorStats | None:
    if not (parts := floating([tensor])):
        return None
    values = host_values(parts[-1])
    dtype, shape = str(tensor.dtype).removeprefix("paddle."), tuple(tensor.shape)
    low, high, zeros = float(values.min()), float(values.max()), int(values.size - numpy.count_nonzero(values))
    if math.isfinite(low) and math.isfinite(high):
        return TensorStats(dtype, shape, low, high, zeros)
    finite = values[numpy.isfinite(values)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    counts = (int(test(values).sum()) for test in (numpy.isnan, numpy.isposinf, numpy.isneginf))
    return TensorStats(dtype, shape, least, most, zeros, *counts)


def settings(optimizer: Any) -> dict[str, float]:
    rate = optimizer.get_lr() if hasattr(optimizer, "get_lr") else None
    found = {"lr": rate, "eps": getattr(optimizer, "_epsilon", None)}  # no public method gives it
    return {name: float(value) for name, value in found.items() if isinstance(value, int | float)}


def slots(optimizer: Any) -> Callable[[], list[Slot]]:
    # The public `state_dict` needs the optimizer, and does not say which parameter a tensor belongs to.
    accumulators, masters = getattr(optimizer, "_accumulators", {}), getattr(optimizer, "_master_weights", {})
    parameters = {parameter.name: parameter for parameter in state.optimized(optimizer)}
    others = vars(optimizer).get("state", {})  # of L-BFGS

    def read() -> list[Slot]:
        owners = parameters | {master.name: parameters.get(name) for name, master in masters.items()}
        tables = {**accumulators, "master weight": masters}
        found = [Slot(owners.get(key), name, each) for name, table in tables.items() for key, each in table.items()]
        return found + [Slot(None, "state", each) for each in nesting.find(others, is_tensor)]

    return read


_IGNORE_FIRST = {
    "full_", "fill_", "full_like", "uniform_", "gaussian_", "uniform_inplace_", "gaussian_inplace_", "copy_",
}  # fmt: skip
"""They overwrite or ignore the values of their first argument."""
Report = Callable[[Call], None]
Handler = Callable[[str, Function, Any, Any], Any]
"""Given an op's name, its binding, and the arguments and keyword arguments."""


@dataclass(frozen=True)
class _Memory:
    address: int
    holder: Tensor = field(compare=False)
    """Keeps the address from being used again."""


def value(tensor: Tensor) -> Value | None:
    if (held := stats(tensor)) is None:
        return None
    if held.finite:
        return Value(held)
    part = floating([tensor])[-1]
    bad = (numpy.isnan if held.nan else numpy.isposinf if held.plus_inf else numpy.isneginf)(host_values(part))
    by_axis = (numpy.moveaxis(bad, axis, 0) for axis in range(min(2, bad.ndim)))
    indices = tuple(tuple(numpy.flatnonzero(each.reshape(len(each), -1).any(1)).tolist()) for each in by_axis)
    holder = tensor.detach() if tensor.is_dense() else part
    node = None if _node(tensor) is None else tensor.grad_fn.name()
    producer = node and re.sub(r"^GradNodePyLayer_|_backward$|GradNode$", "", node)
    return Value(held, _Memory(holder.data_ptr(), holder), indices, producer=producer)


def _values(tensors: object) -> list[tuple[Tensor, Value]]:
    return [(tensor, found) for tensor in nesting.find(tensors, is_tensor) if (found := value(tensor)) is not None]


def _count_without(run: Function, args: Any, kwargs: Any, left_out: list[Tensor]) -> int:
    def made_finite(tensor: Tensor) -> Tensor:
        values = numpy.nan_to_num(host_values(tensor), nan=STAND_IN, posinf=STAND_IN, neginf=STAND_IN)
        return paddle.to_tensor(values, place=tensor.place).astype(tensor.dtype)

    def count() -> list[int]:
        finite = {id(tensor): made_finite(tensor) for tensor in left_out}
        changed = nesting.convert((args, kwargs), is_tensor, lambda tensor: finite.get(id(tensor), tensor))
        with paddle.no_grad():
            return [found.stats.nan + found.stats.infinite for _, found in _values(run(*changed[0], **changed[1]))]

    return sum(under_same_draws(count)())


def _node(tensor: Tensor) -> int | None:
    return None if tensor.stop_gradient or tensor.is_leaf or tensor.grad_fn is None else int(tensor.grad_fn.node_ptr())


class _ThisThread(threading.local):
    handler: Handler | None = None
    """It makes this thread's ops in their place."""


this_thread = _ThisThread()


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    handler, this_thread.handler = this_thread.handler, None
    try:
        with own_work():
            yield
    finally:
        this_thread.handler = handler


@dataclass
class _Tracer:
    report: Report
    hooks: list[tuple[Tensor, int]] | None = None
    """Those on the weights, where the tracing is to end and leave none behind."""

    def __call__(self, name: str, run: Function, args: Any, kwargs: Any) -> Any:
        if name.startswith(ops.UNTRACED_PREFIXES):
            return run(*args, **kwargs)
        with own_work():
            return _trace(self, name, run, args, kwargs)


def _follow_gradients(
    tracer: _Tracer, forward: Call, inputs: list[Tensor], outputs: list[Tensor], *, has_own_node: bool
) -> None:
    arrived: list[Value] = []

    def at_output(gradient: Tensor | None) -> None:
        with _untraced():  # by the time of the node's own hook it may be overwritten
            arrived.extend(found._replace(gradient=True) for _, found in _values(gradient))

    def produced(gradients: object) -> None:
        with _untraced():
            results = [found for _, found in _values(gradients)]
            if not all(found.stats.finite for found in results):
                read = [*arrived, *forward.inputs, *forward.outputs]
                backward = Call(forward.op, forward.place, read, results, forward_inputs=forward.inputs)
                finite = all(each.stats.finite for each in forward.outputs)
                tracer.report(backward._replace(shared=not has_own_node, forward_finite=finite))

    def after_node(gradients: object, _incoming: object) -> object:
        produced(gradients)
        return gradients

    for output in outputs:
        output._register_grad_hook(at_output)  # the public `register_hook` cannot take the None of an unused output
    if has_own_node:
        outputs[0].grad_fn._register_post_hook(after_node)
        return
    for tensor in inputs:
        if not tensor.stop_gradient and not any(tensor is output for output in outputs):
            hook = tensor._register_grad_hook(produced)
            if tracer.hooks is not None:
                tracer.hooks.append((tensor, hook))


def overwritten(name: str, args: Any) -> Any:
    """Batch norm writes its running statistics without saying so in its name."""
    return args[1:3] if "batch_norm" in name else args[:1] if name.endswith("_") else ()


def _trace(tracer: _Tracer, name: str, run: Function, args: Any, kwargs: Any) -> Any:
    read = _values((args[1:] if name in _IGNORE_FIRST else args, kwargs))
    inputs = [tensor for tensor, _ in read]
    learns = paddle.is_grad_enabled() and any(not tensor.stop_gradient for tensor in inputs)
    earlier_nodes = set(map(_node, inputs)) if learns else set()
    result = run(*args, **kwargs)
    written = _values((result, overwritten(name, args)))
    given, results = ([each for _, each in pairs] for pairs in (read, written))
    call = Call(
        f"paddle.{name}", position.current_place(), given, results, non_finite_constants((args, kwargs)), learns
    )

    def without(indices: Collection[int]) -> int:
        return _count_without(run, args, kwargs, [inputs[index] for index in indices])

    if not all(each.stats.finite for each in call.outputs):
        tracer.report(call._replace(without=None if overwritten(name, args) else without))
    outputs = [tensor for tensor, _ in written if _node(tensor) not in (None, *earlier_nodes)] if learns else []
    if outputs:
        # A hook on its node makes the backward pass raise if the op takes a list of tensors, as indexing may.
        lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
        takes_list = name.startswith(("getitem", "setitem")) or bool(nesting.find(lists, is_tensor))
        _follow_gradients(tracer, call, inputs, outputs, has_own_node=not takes_list)
    return result


@functools.cache
def _follow_batch_axes() -> None:
    def before_layer(layer: Module, given: Tensor = None, /, *_: Any, **__: Any) -> None:
        if bindings.declare is not None and is_tensor(given) and len(shape := given.shape) > 1:
            axis = 1 if getattr(layer, "time_major", False) else 0
            bindings.declare(axis, shape[axis])

    nn = paddle.nn
    sequential = (nn.LSTM, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.SimpleRNNCell, nn.MultiHeadAttention)
    for kind in (*sequential, nn.Conv1D, nn.Conv2D, nn.Conv3D, nn.BatchNorm2D):
        # Related layers, such as LSTM and GRU, share the class that defines it.
        before(next(base for base in kind.__mro__ if "forward" in vars(base)), "forward", before_layer)


class _Bindings:
    """Paddle's ops, wrapped so that a handler can be put in front of them at any time."""

    def __init__(self) -> None:
        self.in_all_threads: Handler | None = None
        self.declare: Declare | None = None
        self._replaced: list[tuple[object, str, Function]] = []

    @property
    def are_wrapped(self) -> bool:
        return bool(self._replaced)

    def wrapper(self, name: str, original: Function) -> Function:
        def op(*args: Any, **kwargs: Any) -> Any:
            if (handler := this_thread.handler) is not None and paddle.in_dynamic_mode():
                this_thread.handler = None
                try:
                    return handler(name, original, args, kwargs)
                finally:
                    this_thread.handler = handler
            if self.in_all_threads is None or own_work.active or not paddle.in_dynamic_mode():
                return original(*args, **kwargs)
            return self.in_all_threads(name, original, args, kwargs)

        # The translator of `jit.save` leaves alone what belongs to Paddle.
        op.__module__, op.__name__ = "paddle", name
        return op

    def wrap(self) -> None:
        def setting(original: Function) -> Function:
            traced = self.wrapper("copy_", original)

            def set_value(tensor: Tensor, value: Any) -> Any:
                return (traced if is_tensor(value) or this_thread.handler else original)(tensor, value)

            return set_value

        set_value = paddle.Tensor, "set_value", paddle.Tensor.set_value
        replace(paddle.Tensor, "set_value", setting)
        methods = {"clone": "clone", "contiguous": "contiguous", "copy_": "copy_", "__neg__": "neg"}
        self._replaced = [set_value, *ops.wrap_bindings(self.wrapper, methods)]

    def add(self, cls: type, name: str, method: object) -> None:
        """Override an inherited method, until `unwrap`."""
        self._replaced.append((cls, name, next(vars(base)[name] for base in cls.__mro__ if name in vars(base))))
        setattr(cls, name, method)

    def unwrap(self) -> None:
        this_thread.handler = None
        while self._replaced:
            setattr(*self._replaced.pop())


bindings = _Bindings()


def follow(report: Report, declare: Declare) -> Callable[[], None]:
    def start() -> None:
        bindings.in_all_threads, bindings.declare = _Tracer(report), declare
        paddle.jit.enable_to_static(False)  # a program would hide its ops
        _follow_batch_axes()

    bindings.wrap()
    return start


@contextlib.contextmanager
def tracing(report: Report, declare: Declare | None) -> Iterator[None]:
    hooks: list[tuple[Tensor, int]] = []
    if declare is not None:
        _follow_batch_axes()
    handler, this_thread.handler, bindings.declare = this_thread.handler, _Tracer(report, hooks), declare
    try:
        yield
    finally:
        this_thread.handler, bindings.declare = handler, None
        for tensor, hook in hooks:
            tensor._remove_grad_hook(hook)
