"""Trace, replay and pin single Paddle ops.

Paddle has no dispatch hook, so this wraps the private bindings that every public function ends in. Its backward ops
never pass through Python: they are replayed at forward time, on a small graph of their own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import numpy
import paddle

from samerun.frameworks import hashing, nesting, opnames, position
from samerun.frameworks.paddle import pinned_op, pins
from samerun.frameworks.paddle.fingerprint import digests, is_tensor
from samerun.frameworks.position import here
from samerun.frameworks.protocols import OpTracer, Place, Tensor, Variation
from samerun.patching import Function

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod", "matmul")
_TENSOR_METHODS = {
    "_getitem_dygraph": "getitem",
    "_setitem_dygraph": "setitem_",
    **{f"__{side}{name}__": name for name in _OPERATORS for side in ("", "r")},
}
# Uninitialised by design, whole programs, and collectives, whose replay would wait for ever for the other ranks.
UNTRACED_PREFIXES = (
    "empty", "run_program", "share_", "c_", "mp_", "all_", "broadcast", "barrier", "send_v2", "recv", "partial_",
    "global_", "reduce_scatter", "p_send", "p_recv", "sync_",
)  # fmt: skip


def _tensors(value: object) -> list[Tensor]:
    return nesting.find(value, is_tensor)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def under_same_draws(compute: Callable[[], list[int]]) -> Callable[[], list[int]]:
    def replay() -> list[int]:
        # The public `set_rng_state` raises for the CPU in Paddle 2.6.
        host = paddle.base.core.default_cpu_generator()
        state, on_gpu = host.get_state(), paddle.get_cuda_rng_state() if paddle.get_device().startswith("gpu") else None
        try:
            return compute()
        finally:
            host.set_state(state)
            if on_gpu is not None:
                paddle.set_cuda_rng_state(on_gpu)

    return replay


def _replay_forward(run: Function, args: Any, kwargs: Any) -> list[int]:
    copies = nesting.convert((args, kwargs), is_tensor, _copy)
    with paddle.no_grad():
        return digests(_tensors((run(*copies[0], **copies[1]), copies)))


def _replay_backward(run: Function, args: Any, kwargs: Any) -> list[int]:
    leaves: list[Tensor] = []

    def branch(tensor: Tensor) -> Tensor:
        copy = _copy(tensor)
        if tensor.stop_gradient:
            return copy
        copy.stop_gradient = False
        leaves.append(copy)
        return copy.clone()  # an in-place op refuses a leaf

    copies = nesting.convert((args, kwargs), is_tensor, branch)
    results = _tensors(run(*copies[0], **copies[1])) or _tensors(copies)[:1]
    # Every output gets a gradient: a kernel that misses the one it needs, as cross entropy's does, crashes.
    outputs = [output for output in results if not output.stop_gradient and output._is_initialized()]
    outputs = [output for output in outputs if paddle.is_floating_point(output)]
    draw = numpy.random.Generator(numpy.random.PCG64(0)).standard_normal
    noise = [paddle.to_tensor(draw(out.shape, numpy.float32), place=out.place).astype(out.dtype) for out in outputs]
    paddle.autograd.backward(outputs, noise)
    return digests([leaf._grad_ivar() for leaf in leaves])


def _trace_gradients(
    tracer: OpTracer, name: str, place: Place, inputs: list[Tensor], outputs: list[Tensor], given: list[int]
) -> None:
    """Report the gradient that reaches each input, against what the op was `given` and what reached its outputs."""
    arrived = list(given)

    def at_output(gradient: Tensor | None) -> None:
        with position.flagged("inside_probe"):
            arrived.extend(digests([gradient]))

    def at_input(gradient: Tensor | None) -> None:
        if tracer.active():
            with position.flagged("inside_probe"):
                tracer.ran(name, place, backward=True, inputs=arrived, outputs=digests([gradient]))

    # The public `register_hook` cannot take the None that an unused output gets.
    for tensors, hook in ((outputs, at_output), (inputs, at_input)):
        for tensor in tensors:
            if not tensor.stop_gradient and not (hook is at_input and any(tensor is output for output in outputs)):
                tensor._register_grad_hook(hook)


def _trace(tracer: OpTracer, name: str, run: Function, args: Any, kwargs: Any) -> Any:
    place, inputs = position.current_place(), _tensors((args, kwargs))
    learns = paddle.is_grad_enabled() and any(not tensor.stop_gradient for tensor in inputs)
    # What cannot be copied, such as a parameter that is being initialised, a replay would change for good.
    if all(tensor._is_initialized() and tensor.is_dense() for tensor in inputs):
        tracer.replay(name, place, Variation(False, under_same_draws(lambda: _replay_forward(run, args, kwargs))))
        if learns:
            tracer.replay(name, place, Variation(True, under_same_draws(lambda: _replay_backward(run, args, kwargs))))
    before = [*digests(inputs), hashing.plain_digest((nesting.constants((args, kwargs)), pins.generator().position()))]
    result = run(*args, **kwargs)
    outputs = _tensors(result) or inputs[:1]
    tracer.ran(name, place, backward=False, inputs=before, outputs=digests(outputs))
    if learns and any(not output.stop_gradient for output in outputs):
        _trace_gradients(tracer, name, place, inputs, outputs, before)
    return result


def intercept(tracer: OpTracer | None, pinned: Sequence[str], on_pin: Callable[[str], None]) -> None:
    def wrap(short_name: str, original: Function) -> Function | None:
        name = f"paddle.{short_name}"
        pin = opnames.matching(name, pinned)
        if pin is None and (tracer is None or short_name.startswith(UNTRACED_PREFIXES)):
            return None
        run = original if pin is None else pinned_op.pin(original, in_place=short_name.endswith("_"))

        def op(*args: Any, **kwargs: Any) -> Any:
            if here.inside_probe or not paddle.in_dynamic_mode():
                return original(*args, **kwargs)
            if pin is not None:
                on_pin(pin)
            with position.flagged("inside_probe"):
                if tracer is not None and tracer.active():
                    return _trace(tracer, name, run, args, kwargs)
                return run(*args, **kwargs)

        return op

    paddle.jit.enable_to_static(False)  # a program would hide its ops
    wrap_bindings(wrap, {})


def wrap_bindings(wrap: Callable[[str, Function], Function | None], more_methods: dict[str, str]) -> None:
    """Replace each op by `wrap(name, op)`, unless that is None."""
    wrappers: dict[int, Function] = {}
    for bindings in (paddle._C_ops, paddle._legacy_C_ops):
        for name, value in vars(bindings).items():
            if isinstance(value, BuiltinFunctionType) and (wrapper := wrap(name, value)):
                wrappers[id(value)] = wrapper
    # Some public functions are the bindings themselves, imported under other names.
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "paddle" and "libpaddle" not in module_name:
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in wrappers:
                    setattr(module, name, wrappers[id(value)])
    for method, name in (_TENSOR_METHODS | more_methods).items():
        value = vars(paddle.Tensor).get(method)
        if isinstance(value, MethodDescriptorType | WrapperDescriptorType) and (wrapper := wrap(name, value)):
            setattr(paddle.Tensor, method, wrapper)
