"""Follow Paddle's ops outside layers, and keep a replay from reaching the training or the other ranks."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import paddle

from samerun.frameworks import nesting
from samerun.frameworks.paddle import ops, state, watch
from samerun.frameworks.paddle.fingerprint import all_finite, is_tensor
from samerun.frameworks.paddle.tensors import STATISTICS as STATISTICS
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.watch import Call, Declare
from samerun.frameworks.watch_replay import APPLY, NoReplay, Op, OpReceiver
from samerun.patching import Function, before

TENSOR = paddle.Tensor
HOOKS = "_forward_pre_hooks", "_forward_post_hooks"
_LOCAL_PREFIXES = ("empty", "broadcast_tensors", "share_")
"""Those of the untraced ops that involve no other rank and no program."""


class _Following(threading.local):
    receiver: OpReceiver | None = None


_following = _Following()


def install() -> None:
    def hooking(*_: Any, **__: Any) -> None:
        if _following.receiver is not None:
            _following.receiver.hooked()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """The ops within a differentiable function would lose its `backward`."""
        original = super(paddle.autograd.PyLayer, cls).apply
        if (receiver := _following.receiver) is None or own_work.active:
            return original(*args, **kwargs)
        follow(None)
        receiver.before_op(APPLY)
        result = original(*args, **kwargs)
        follow(None)  # a layer that it has called may have resumed the following
        receiver.after_op(Op(APPLY, original, args, kwargs), result)
        follow(receiver)
        return result

    watch.bindings.wrap()
    watch.bindings.add(paddle.autograd.PyLayer, "apply", classmethod(apply))
    before(paddle.Tensor, "register_hook", hooking)
    # The translator knows the bindings by their identity.
    before(paddle.jit, "to_static", lambda *_, **__: watch.bindings.unwrap())


def can_follow() -> bool:
    has_known_generator = paddle.get_device().startswith(("cpu", "gpu"))
    return watch.bindings.are_wrapped and bool(paddle.in_dynamic_mode() and has_known_generator)


def _told(receiver: OpReceiver, name: str, run: Function, args: Any, kwargs: Any) -> Any:
    if own_work.active:
        return run(*args, **kwargs)
    receiver.before_op(name)
    result = run(*args, **kwargs)
    if _is_opaque(name):
        receiver.exposed((args, kwargs))
    else:
        again = watch.bindings.wrapper(name, run)
        receiver.after_op(Op(name, again, args, kwargs), args[0] if result is None and name.endswith("_") else result)
    return result


def _is_opaque(name: str) -> bool:
    return name.startswith(ops.UNTRACED_PREFIXES) and not name.startswith(_LOCAL_PREFIXES)


def follow(receiver: OpReceiver | None) -> None:
    _following.receiver = receiver
    watch.this_thread.handler = None if receiver is None else functools.partial(_told, receiver)


def alone(module: Module) -> Module:
    return state.contents(module)[0]["_layers"] if isinstance(module, paddle.DataParallel) else module


def is_replayable(kind: type) -> bool:
    return not any(base.__module__.startswith(("paddle.distributed.", "paddle.jit.")) for base in kind.__mro__)


def draws_unseen(module: Module) -> bool:
    return isinstance(module, paddle.nn.LSTM | paddle.nn.GRU | paddle.nn.SimpleRNN) and module.dropout > 0


def rebinder(tensor: Tensor) -> Callable[[], bool]:
    if not (tensor.is_leaf and _addresses(tensor)):
        return lambda: False
    data, stops = tensor.detach(), tensor.stop_gradient

    def undo() -> bool:
        if tensor.data_ptr() == data.data_ptr() and tensor.stop_gradient == stops:
            return False
        tensor.data, tensor.stop_gradient = data, stops
        return True

    return undo


def are_finite(tensors: Sequence[Tensor]) -> bool:
    # Each call of an op costs far more than reading such a tensor does.
    alike: dict[object, list[Tensor]] = {}
    for tensor in filter(paddle.Tensor.is_dense, tensors):
        alike.setdefault((tensor.dtype, str(tensor.place)), []).append(tensor if tensor.ndim == 1 else tensor.flatten())
    return all_finite([paddle.concat(group) for group in alike.values()])


def has_values(tensor: Tensor) -> bool:
    return bool(tensor._is_initialized())  # no public method tells


def version(tensor: Tensor) -> int:
    return int(tensor.inplace_version)


def _casting() -> tuple[Any, ...]:
    # No public call reads what `auto_cast` has set. Calling that anew would also register hooks.
    tracer = paddle.base.framework._dygraph_tracer()
    return tracer._amp_level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list()


def _cast(casting: tuple[Any, ...]) -> None:
    tracer = paddle.base.framework._dygraph_tracer()
    tracer._amp_level, tracer._amp_dtype, tracer._use_promote, lists = casting
    tracer._set_amp_op_list(*lists)


def modes() -> Hashable:
    return paddle.is_grad_enabled(), _casting() if paddle.base.framework._dygraph_tracer()._amp_level.value else None


@contextlib.contextmanager
def in_modes(modes: Any) -> Iterator[None]:
    casting = _casting()
    try:
        _cast(modes[1] or (paddle.base.core.AmpLevel.O0, *casting[1:]))
        with paddle.set_grad_enabled(modes[0]):
            yield
    finally:
        _cast(casting)


def kernels() -> Hashable:
    # A collective changes its tensors unseen.
    return paddle.get_default_dtype() if state.rank() is None else None


def _addresses(tensors: object) -> set[int]:
    # No public method tells whether a tensor has memory, or where the memory of a view begins.
    held = (each for each in nesting.find(tensors, is_tensor) if each.is_dense() and each._is_initialized())
    return {each.data_ptr() - each._offset() for each in held if 0 not in each.shape}


@contextlib.contextmanager
def replaying(report: Callable[[Call], None], declare: Declare) -> Iterator[None]:
    allocated: set[int] = set()

    def confined(traced: watch.Handler, name: str, run: Function, args: Any, kwargs: Any) -> Any:
        if _is_opaque(name):
            raise NoReplay(f"the step runs paddle.{name}")
        if not _addresses(watch.overwritten(name, args)) <= allocated:
            raise NoReplay("the step writes to a tensor of which no copy was kept")
        result = traced(name, run, args, kwargs)
        allocated.update(_addresses(result) - _addresses((args, kwargs)))
        return result

    with watch.tracing(report, declare):
        watch.this_thread.handler = functools.partial(confined, watch.this_thread.handler)  # type: ignore[arg-type]
        yield


def gradients(losses: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
    # The graph is retained, since a part of the script's own may be reached.
    found: Sequence[Tensor | None] = paddle.grad(list(losses), list(parameters), retain_graph=True, allow_unused=True)
    return found
