"""Follow torch's ops outside modules, and keep a replay from reaching the training or the other ranks.

The ops are followed by a function mode. A dispatch mode would make some composite ops, such as `matmul`, take another
path, and so change the training's bits.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import overrides  # the stack of modes has only private accessors

from samerun.frameworks import nesting
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.torch import ops, watch
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.fingerprint import dense_parts, has_shape, is_tensor
from samerun.frameworks.watch import Call, Declare
from samerun.frameworks.watch_replay import APPLY, NoReplay, Op, OpReceiver, relay_at
from samerun.patching import Function, before, replace

TENSOR = torch.Tensor
HOOKS = "_forward_pre_hooks", "_forward_hooks"
STATISTICS = ()
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_EXPOSING = {"data_ptr", "numpy", "__array__", "__dlpack__", "untyped_storage"}
_NOT_COMPUTING = {"__deepcopy__", "__reduce_ex__", "tolist"}
_COLLECTIVES = "torch.distributed.distributed_c10d"


class _Following(threading.local):
    receiver: OpReceiver | None = None
    in_op = False


class _Compiled:
    """What the script has given to torch.compile."""

    anything = False
    function = False
    """The compiler would trace a mode that is active as it calls the function."""


_following = _Following()


def _tell(receiver: OpReceiver, op: Op, result: object, caller: FrameType) -> None:
    name = op.name
    if name in ("__get__", "__set__"):
        attribute = getattr(getattr(op.function, "__self__", None), "__name__", "")
        if (name, attribute) == ("__set__", "data"):
            receiver.exposed(op.args[0])
        elif is_tensor(result) and "grad" not in attribute:
            receiver.after_op(op, result)
    elif name in _EXPOSING or _COLLECTIVES in (
        getattr(op.function, "__module__", ""),
        caller.f_globals.get("__name__"),
    ):
        receiver.exposed((op.args, op.kwargs))
    elif name == "register_hook":
        receiver.hooked()
    elif op.args and result is None and name.endswith("_"):  # such as `__setitem__`
        receiver.after_op(op, op.args[0])
    elif isinstance(result, torch.Tensor | tuple | list) and name not in _NOT_COMPUTING:
        receiver.after_op(op, result)


class _OutsideModules(overrides.TorchFunctionMode):  # type: ignore[misc]
    @uncompiled
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or own_work.active or (receiver := _following.receiver) is None:
            return function(*args, **kwargs)
        caller: Any = sys._getframe(1)
        if caller.f_code is overrides.handle_torch_function.__code__:  # a function written in Python calls itself anew
            caller = caller.f_back.f_back or caller
        name = getattr(function, "__name__", "")
        receiver.before_op(name)
        _following.in_op = True
        try:
            # A warning names the line that has called the function.
            result = relay_at(caller.f_code.co_filename, caller.f_lineno or 1, caller.f_globals)(function, args, kwargs)
        finally:
            _following.in_op = False
        _tell(receiver, Op(name, function, args, kwargs), result, caller)
        return result


_MODE = _OutsideModules()


def install() -> None:
    def compiling(model: Any = None, **_: Any) -> None:
        is_module = isinstance(model, torch.nn.Module) or getattr(model, "__name__", "") == "_call_impl"
        _Compiled.anything = True
        if model is not None and not is_module:
            _Compiled.function = True
            follow(None)

    def unfollowed(original: Function, *, resumes: bool) -> Function:
        @uncompiled
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (receiver := _following.receiver) is None:
                return original(*args, **kwargs)
            eagerly(follow, None)
            result = original(*args, **kwargs)
            if resumes:
                eagerly(follow, receiver)
            return result

        return call

    # A classmethod, written in Python up to torch 2.13 and in C++ after it. Both kinds can be bound to a subclass.
    original_apply = vars(torch.autograd.Function)["apply"]

    @functools.wraps(getattr(original_apply, "__func__", original_apply))
    @uncompiled
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """A mode sees only the ops within a differentiable function, which would lose its `backward`."""
        if torch.compiler.is_compiling() or _following.in_op or (receiver := _following.receiver) is None:
            return original_apply.__get__(None, cls)(*args, **kwargs)
        follow(None)
        receiver.before_op(APPLY)
        result = original_apply.__get__(None, cls)(*args, **kwargs)
        follow(None)  # a module that it has called may have resumed the following
        receiver.after_op(Op(APPLY, cls.apply, args, kwargs), result)
        follow(receiver)
        return result

    torch.autograd.Function.apply = classmethod(apply)
    before(torch, "compile", compiling)
    # A mode cannot leave from within one of its calls, and would see several calls for each gradient that is cleared.
    replace(torch.Tensor, "backward", functools.partial(unfollowed, resumes=False))
    replace(torch.optim.Optimizer, "zero_grad", functools.partial(unfollowed, resumes=True))


def can_follow() -> bool:
    if _Compiled.function or _following.in_op or torch.jit.is_tracing():
        return False
    # No public call tells of a dispatch mode, or of a transform of torch.func.
    if torch._C._len_torch_dispatch_stack() or torch._C._functorch.peek_interpreter_stack():
        return False
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    # Any other mode would pop ours in place of itself.
    others = (mode for mode in overrides._get_current_function_mode_stack() if mode is not _MODE)
    return all(type(mode).__name__ == "DeviceContext" for mode in others)


def follow(receiver: OpReceiver | None) -> None:
    _following.receiver = receiver
    if _following.in_op:  # the mode is off the stack until the op returns
        return
    popped = [overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for mode in reversed(popped):
        if mode is not _MODE:
            overrides._push_mode(mode)
    if receiver is not None:
        overrides._push_mode(_MODE)


def alone(module: Module) -> Module:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return alone(module.module)
    inner = (
        vars(module).get("_modules", {}).get("_orig_mod")
    )  # asking for the wrapper's class would import the compiler
    return module if inner is None else alone(inner)


def is_replayable(kind: type) -> bool:
    packages = ("torch.distributed.", "torch.nn.parallel.", "torch.jit.", "deepspeed.")
    return not any(base.__module__.startswith(packages) for base in kind.__mro__)


def draws_unseen(module: Module) -> bool:
    return isinstance(module, torch.nn.RNNBase) and module.dropout > 0 and torch.cuda.is_initialized()


def rebinder(tensor: Tensor) -> Callable[[], bool]:
    if not (tensor.is_leaf and has_shape(tensor) and watch.has_own_storage(tensor)):
        return lambda: False
    data, learns, gradient = tensor.detach(), tensor.requires_grad, tensor.grad

    def undo() -> bool:
        if tensor.is_set_to(data) and tensor.requires_grad == learns and tensor.grad is gradient:
            return False
        tensor.data = data
        tensor.requires_grad, tensor.grad = learns, gradient
        return True

    return undo


def are_finite(tensors: Sequence[Tensor]) -> bool:
    return math.isfinite(sum(watch.norms(tensors)))


def has_values(tensor: Tensor) -> bool:
    return has_shape(tensor)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)  # no public attribute counts writes


def modes() -> Hashable:
    if not torch._C._is_any_autocast_enabled():  # the public call asks about one device, and this runs for each op
        return torch.is_grad_enabled(), ()
    devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return torch.is_grad_enabled(), tuple((device, torch.get_autocast_dtype(device)) for device in devices)


@contextlib.contextmanager
def in_modes(modes: Any) -> Iterator[None]:
    dtypes = dict(modes[1])
    with torch.set_grad_enabled(modes[0]), contextlib.ExitStack() as stack:
        for device in _AUTOCAST_DEVICES:
            if device in dtypes or torch.is_autocast_enabled(device):
                # The cache of cast weights belongs to the training.
                stack.enter_context(torch.autocast(device, dtypes.get(device), device in dtypes, cache_enabled=False))
        yield


def kernels() -> Hashable:
    if _Compiled.anything:
        return None
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return attention, torch.backends.cudnn.enabled, torch.get_default_dtype()


def _addresses(tensors: object) -> set[int]:
    plain = (each for each in nesting.find(tensors, is_tensor) if each.numel())
    parts = (each for one in plain for each in ([one] if watch.has_own_storage(one) else dense_parts(one)))
    return {each.untyped_storage().data_ptr() for each in parts}


class _Confined(ops.Mode):
    """Lets ops write only to the memory that was allocated under it."""

    def __init__(self) -> None:
        super().__init__()
        self._allocated: set[int] = set()

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(op, "_schema"):
            raise NoReplay(f"the step runs {op}")
        tensors = nesting.find(args, is_tensor)
        if "c10d" in op.namespace or any(hasattr(each, "device_mesh") for each in tensors):
            raise NoReplay("the step talks to other ranks")
        if not all(each.is_cpu or each.is_cuda for each in tensors):
            raise NoReplay("the step uses a device whose random generator cannot be put back")
        if not _addresses(ops.overwritten(op, args, kwargs)) <= self._allocated:
            raise NoReplay("the step writes to a tensor of which no copy was kept")
        result = op(*args, **kwargs)
        self._allocated |= _addresses(result) - _addresses((args, kwargs))
        return result


@contextlib.contextmanager
def replaying(report: Callable[[Call], None], declare: Declare) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _Compiled.anything:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.cuda.is_initialized():  # the training's own activations may still fill the device
            stack.enter_context(torch.autograd.graph.save_on_cpu())
        stack.enter_context(_Confined())
        stack.enter_context(watch.tracing(report, declare))
        yield


def gradients(losses: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
    # The graph is retained, since a part of the script's own may be reached.
    found: Sequence[Tensor | None] = torch.autograd.grad(losses, parameters, retain_graph=True, allow_unused=True)
    return found
