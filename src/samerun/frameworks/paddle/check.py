"""Trace, replay and pin single Paddle ops.

Backward ops never pass through Python, so they are replayed at forward time, on a small graph of their own.
"""

from __future__ import annotations

from typing import Any

import numpy
import paddle

from samerun.frameworks import check, hashing, nesting, position
from samerun.frameworks.check import OpMemory, OpPins, OpTracer, Variation
from samerun.frameworks.paddle import generators, pinned_op
from samerun.frameworks.paddle.fingerprint import digests, is_tensor
from samerun.frameworks.paddle.generators import under_same_draws
from samerun.frameworks.paddle.ops import UNTRACED_PREFIXES, wrap_bindings
from samerun.frameworks.paddle.tensors import from_numpy, to_numpy
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Place, Tensor
from samerun.patching import Function


def _tensors(value: object) -> list[Tensor]:
    return nesting.find(value, is_tensor)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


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
        with own_work():
            arrived.extend(digests([gradient]))

    def at_input(gradient: Tensor | None) -> None:
        if tracer.active():
            with own_work():
                tracer.ran(name, place, backward=True, inputs=arrived, outputs=digests([gradient]))

    # The public `register_hook` cannot take the None that an unused output gets.
    for tensors, hook in ((outputs, at_output), (inputs, at_input)):
        for tensor in tensors:
            if not tensor.stop_gradient and not (hook is at_input and any(tensor is output for output in outputs)):
                tensor._register_grad_hook(hook)


def _run_with_inputs(run: Function, args: Any, kwargs: Any) -> tuple[Any, list[int]]:
    """The op's result, and the digests of what it was given. That includes the generator if the op drew from it."""
    given, before = digests(_tensors((args, kwargs))), generators.position()
    result = run(*args, **kwargs)
    drawn_from = before if generators.position() != before else None
    return result, [*given, hashing.plain_digest((nesting.constants((args, kwargs)), drawn_from))]


def _run_from_memory(memory: OpMemory, name: str, run: Function, args: Any, kwargs: Any) -> Any:
    result, inputs = _run_with_inputs(run, args, kwargs)
    outputs = [output for output in _tensors(result) or _tensors(args)[:1] if output._is_initialized()]
    for output, array in zip(outputs, memory.recall(name, inputs, list(map(to_numpy, outputs))), strict=True):
        remembered = from_numpy(array, output)  # `get_tensor` does not keep its tensor alive
        # The public `set_value` refuses another shape, and counts as a change that autograd would object to.
        output.get_tensor()._share_data_with(remembered.get_tensor())
    return result


def _trace(tracer: OpTracer, name: str, run: Function, args: Any, kwargs: Any) -> Any:
    place, inputs = position.current_place(), _tensors((args, kwargs))
    learns = paddle.is_grad_enabled() and any(not tensor.stop_gradient for tensor in inputs)
    # What cannot be copied, such as a parameter that is being initialised, a replay would change for good.
    if all(tensor._is_initialized() and tensor.is_dense() for tensor in inputs):
        tracer.replay(name, place, Variation(False, under_same_draws(lambda: _replay_forward(run, args, kwargs))))
        if learns:
            tracer.replay(name, place, Variation(True, under_same_draws(lambda: _replay_backward(run, args, kwargs))))
    result, before = _run_with_inputs(run, args, kwargs)
    outputs = _tensors(result) or inputs[:1]
    tracer.ran(name, place, backward=False, inputs=before, outputs=digests(outputs))
    if learns and any(not output.stop_gradient for output in outputs):
        _trace_gradients(tracer, name, place, inputs, outputs, before)
    return result


def intercept(tracer: OpTracer | None, pins: OpPins, memory: OpMemory) -> None:
    def wrap(short_name: str, original: Function) -> Function | None:
        name = f"paddle.{short_name}"
        pin = check.matching(name, pins.on_one_thread)
        is_traced = tracer is not None and not short_name.startswith(UNTRACED_PREFIXES)
        if pin is None and not is_traced and not memory.holds(name):
            return None
        run = original if pin is None else pinned_op.pin(original, in_place=short_name.endswith("_"))

        def op(*args: Any, **kwargs: Any) -> Any:
            if own_work.active or not paddle.in_dynamic_mode():
                return original(*args, **kwargs)
            if pin is not None:
                pins.matched(pin)
            with own_work():
                if memory.holds(name):
                    return _run_from_memory(memory, name, run, args, kwargs)
                if tracer is not None and tracer.active():
                    return _trace(tracer, name, run, args, kwargs)
                return run(*args, **kwargs)

        return op

    paddle.jit.enable_to_static(False)  # a program would hide its ops
    wrap_bindings(wrap, {})
