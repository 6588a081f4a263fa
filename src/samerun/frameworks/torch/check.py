"""Trace, replay and pin single torch ops, through a dispatch mode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import torch

from samerun.frameworks import check, hashing, nesting, position
from samerun.frameworks.check import OpMemory, OpPins, OpTracer, Variation
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Place
from samerun.frameworks.torch import generators
from samerun.frameworks.torch.fingerprint import digests, is_tensor
from samerun.frameworks.torch.ops import Mode, OpKind, deterministic, in_users_backward, kind_of, overwritten
from samerun.frameworks.torch.tensors import from_numpy, to_numpy


class _Pin(NamedTuple):
    name: str
    switched: bool


class _NoCpuKernelError(Exception):
    """As for cuDNN's and attention's own ops."""


def _switch(name: str) -> AbstractContextManager[None]:
    # Attention heeds the switch only where it is strict. Other ops might then raise.
    return deterministic(strict="attention" in name)


def _run_on_one_thread(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # The switch also fills scratch memory, which some kernels read before they write it.
        with deterministic():
            return run_on_host(op, args, kwargs)
    finally:
        torch.set_num_threads(threads)


def run_on_host(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, always_copy: bool = False) -> Any:
    """Run an op on CPU copies of its tensors, and bring its results and what it overwrote back to their device."""
    away = [tensor for tensor in nesting.find((args, kwargs), is_tensor) if always_copy or not tensor.is_cpu]
    if not away:
        return op(*args, **kwargs)
    copies = {id(tensor): tensor.to("cpu", copy=True) for tensor in away}
    originals = {id(copies[id(tensor)]): tensor for tensor in away}
    host_args, host_kwargs = nesting.convert((args, kwargs), is_tensor, lambda tensor: copies.get(id(tensor), tensor))
    try:
        result = op(*host_args, **host_kwargs)
    except RuntimeError as error:
        raise _NoCpuKernelError from error
    for tensor in overwritten(op, args, kwargs):
        tensor.copy_(copies.get(id(tensor), tensor))
    device = away[0].device
    return nesting.convert(
        result, is_tensor, lambda out: originals[id(out)] if id(out) in originals else out.to(device)
    )


def _generators(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    private = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
    return [torch.default_generator, *generators.on_gpus(), *private]


def _name(op: Any) -> str:
    return str(op._schema.name).replace("::", ".")


def _input_digests(op: Any, args: Any, kwargs: Any) -> list[int]:
    draws = _generators(args, kwargs) if torch.Tag.nondeterministic_seeded in op.tags else []
    inputs = digests(nesting.find((args, kwargs), is_tensor) + [generator.get_state() for generator in draws])
    return [*inputs, hashing.plain_digest(nesting.constants((args, kwargs)))]


def _run_from_memory(memory: OpMemory, op: Any, args: Any, kwargs: Any) -> Any:
    inputs = _input_digests(op, args, kwargs)
    result = op(*args, **kwargs)
    outputs = nesting.find(result, is_tensor) + overwritten(op, args, kwargs)
    with own_work():
        for output, array in zip(outputs, memory.recall(_name(op), inputs, list(map(to_numpy, outputs))), strict=True):
            (output if output.shape == array.shape else output.resize_(array.shape)).copy_(from_numpy(array))
    return result


class _Interceptor(Mode):
    def __init__(self, tracer: OpTracer | None, pins: OpPins, memory: OpMemory) -> None:
        super().__init__()
        self._tracer, self._pins, self._memory = tracer, pins, memory
        self._pins_by_op: dict[Any, _Pin | None] = {}
        # Autograd nodes are numbered as they are made; no public API ties a backward op to its forward call.
        self._places: dict[int, Place] = {}
        self._pinned_nodes: dict[int, _Pin] = {}
        self._last_node = -1

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if own_work.active or not hasattr(op, "_schema"):
            return op(*args, **kwargs)
        if self._memory.holds(_name(op)):
            return _run_from_memory(self._memory, op, args, kwargs)
        node = torch._C._current_autograd_node()
        made = torch.autograd._get_sequence_nr() - 1
        # Autograd makes an op's node just before the op runs, so the first op to see a number owns it.
        owns_node, self._last_node = made != self._last_node, made
        pin = self._pin_of(op, node, made if owns_node else None)

        def run(args: Any, kwargs: Any) -> Any:
            return op(*args, **kwargs) if pin is None else self._run_pinned(pin, op, args, kwargs)

        if self._tracer is None or not self._tracer.active():
            self._places.clear()
            return run(args, kwargs)
        place = position.current_place()
        if node is not None and not in_users_backward():
            place = self._places.get(node._sequence_nr(), place)
        self._places.setdefault(made, place)
        if kind_of(op) not in (OpKind.COMPUTES, OpKind.READS_NUMBER, OpKind.FOREACH):
            return run(args, kwargs)
        return self._trace(self._tracer, op, run, args, kwargs, place, backward=node is not None)

    def _pin_named_for(self, op: Any) -> _Pin | None:
        for names, switched in ((self._pins.on_one_thread, False), (self._pins.switched, True)):
            if (name := check.matching(op._schema.name, names)) is not None:
                self._pins.matched(name)
                return _Pin(name, switched)
        return None

    def _pin_of(self, op: Any, node: Any, own_node: int | None) -> _Pin | None:
        if op not in self._pins_by_op:
            self._pins_by_op[op] = self._pin_named_for(op)
        if op.is_view:
            return None
        if (pin := self._pins_by_op[op]) is None:
            return None if node is None else self._pinned_nodes.get(node._sequence_nr())
        if own_node is not None and node is None:
            self._pinned_nodes[own_node] = pin
            if len(self._pinned_nodes) > 100_000:  # far more than one graph holds
                del self._pinned_nodes[next(iter(self._pinned_nodes))]
        return pin

    def _run_pinned(self, pin: _Pin, op: Any, args: Any, kwargs: Any) -> Any:
        if pin.switched:
            with _switch(_name(op)):
                return op(*args, **kwargs)
        with suppress(_NoCpuKernelError):
            return _run_on_one_thread(op, args, kwargs)
        try:
            with deterministic(strict=True):
                result, switched = op(*args, **kwargs), True
        except RuntimeError as error:  # torch refuses such an op before it has changed anything
            if "does not have a deterministic implementation" not in str(error):
                raise
            result, switched = op(*args, **kwargs), False
        self._pins.lacks_cpu_kernel(pin.name, _name(op), switched=switched)
        return result

    @staticmethod
    def _trace(
        tracer: OpTracer, op: Any, run: Callable[..., Any], args: Any, kwargs: Any, place: Place, *, backward: bool
    ) -> Any:
        def results(result: Any, args: Any, kwargs: Any) -> list[int]:
            return digests(nesting.find(result, is_tensor) + overwritten(op, args, kwargs))

        def replay() -> list[int]:
            states = [(generator, generator.get_state()) for generator in _generators(args, kwargs)]
            copies = nesting.convert((args, kwargs), is_tensor, torch.Tensor.clone)
            try:
                return results(run(*copies), *copies)
            finally:
                for generator, state in states:
                    generator.set_state(state)

        name = _name(op)
        tensors = nesting.find((args, kwargs), is_tensor)
        # An op on a DTensor may hold a collective, and the ranks do not replay equally often.
        if not any(hasattr(tensor, "device_mesh") for tensor in tensors):
            on_gpu = not all(tensor.is_cpu for tensor in tensors)
            tracer.replay(name, place, Variation(backward, replay, functools.partial(_switch, name), on_gpu))
        inputs = _input_digests(op, args, kwargs)
        result = run(args, kwargs)
        tracer.ran(name, place, backward=backward, inputs=inputs, outputs=results(result, args, kwargs))
        return result


def intercept(tracer: OpTracer | None, pins: OpPins, memory: OpMemory) -> None:
    _Interceptor(tracer, pins, memory).stay()
