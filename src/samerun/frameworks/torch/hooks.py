"""Patch torch's functions, each once, to report what a script does.

torch's global hooks do not serve. Module hooks put every call on a slow path and are traced by torch.compile; step
hooks fire twice through `super().step()`, and never for an update that GradScaler skips.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samerun.frameworks import nesting, reads
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import HookReceiver, Module, Tensor
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.deepspeed import EngineHooks
from samerun.frameworks.torch.fingerprint import is_tensor, real_parts
from samerun.patching import Function, after_init, announce, before, replace, replace_for_user
from samerun.record.resume import StateRole

_is_compiling = torch.compiler.is_compiling


@dataclass
class _PinHooks:
    """What a pin adds to the functions that are patched here, so that it need not patch them again."""

    before_call: Callable[[], None] | None = None
    """Called before every module call."""


for_pins = _PinHooks()


@uncompiled
def in_backward() -> bool:
    """A GPU's part of the pass runs on a thread of the engine, where only this private call tells."""
    return running.backward or bool(torch._C._current_graph_task_id() != -1)


def install(receiver: HookReceiver) -> None:
    def building(original: Function) -> Function:
        @uncompiled
        def build(module: Module, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            if not _is_compiling():
                eagerly(receiver.module_built, module)

        return build

    def calling(original: Function) -> Function:
        @uncompiled
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return original(module, *args, **kwargs)
            if for_pins.before_call is not None:
                eagerly(for_pins.before_call)
            modules = running.modules
            # Activation checkpointing calls modules again from within the backward pass.
            outermost = not modules and not in_backward()
            if outermost:
                eagerly(receiver.call_begins, module, (args, kwargs))
            modules.append(module)
            try:
                outputs = original(module, *args, **kwargs)
            finally:
                modules.pop()
            if outermost:
                eagerly(receiver.call_ended, module, (args, kwargs), outputs)
            return outputs

        return call

    def differentiating(original: Function) -> Function:
        @uncompiled
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            was_running, outermost = running.backward, not in_backward()
            if outermost:
                eagerly(receiver.backward_begins, tensors)
            running.backward = True
            try:
                result = original(tensors, *args, **kwargs)
            finally:
                running.backward = was_running
            if outermost:
                eagerly(receiver.backward_ended)
            return result

        return backward

    def loading(original: Function) -> Function:
        def load_state_dict(optimizer: Any, state_dict: object, *args: Any, **kwargs: Any) -> Any:
            receiver.optimizer_loading(optimizer, state_dict)
            return original(optimizer, state_dict, *args, **kwargs)

        return load_state_dict

    def saving(original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(("obj", "f"), args, strict=False)) | kwargs
            receiver.saving(given.get("obj"), [given.get("f", given.get("filename"))])
            return original(*args, **kwargs)

        return save

    def update(optimizer: Any, closure: Any = None, *_: Any, **__: Any) -> Any:
        return receiver.updating(optimizer, with_closure=callable(closure))

    def scaled_update(scaler: Any, optimizer: Any, *_: Any, **__: Any) -> Any:
        return receiver.scaler_updating(optimizer) if scaler.is_enabled() else contextlib.nullcontext()

    replace(torch.nn.Module, "__init__", building)
    replace(torch.nn.Module, "__setstate__", building)
    replace(torch.nn.Module, "__call__", calling)
    replace(torch.autograd, "backward", differentiating)
    announce(torch.utils.data.DataLoader, "__iter__", 0, (), receiver.epoch_begins)
    replace(torch.optim.Optimizer, "load_state_dict", loading)
    scripted = (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule, torch.jit.ScriptFunction)
    for owner in (torch, torch.serialization, *scripted):
        replace(owner, "save", saving)
    # An optimizer calls this private method when it is built, and when it is unpickled.
    before(torch.optim.Optimizer, "_patch_step_function", receiver.optimizer_created)
    torch.amp.GradScaler.step = _within(scaled_update, torch.amp.GradScaler.step)
    # Every optimizer class has its `step` passed through this method when its first instance is made.
    hook_step = torch.optim.Optimizer.profile_hook_step
    torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: _within(update, hook_step(step)))
    _ignore_dummy_steps(receiver)
    EngineHooks(receiver).install()


def _ignore_dummy_steps(receiver: HookReceiver) -> None:
    """Before it saves or loads a new optimizer, torch.distributed steps it on zeros to give its state a shape."""
    preparing = functools.partial(_within, lambda *_, **__: receiver.preparing_optimizers())

    def patch_state_dicts() -> None:
        # The public functions that call this private one are many, and other modules import them by name.
        replace(sys.modules["torch.distributed.checkpoint.state_dict"], "_init_optim_state", preparing)

    def patch_named_optimizer() -> None:
        replace(sys.modules["torch.distributed.optim.named_optimizer"]._NamedOptimizer, "init_state", preparing)

    receiver.after_import("torch.distributed.checkpoint.state_dict", patch_state_dicts)
    receiver.after_import("torch.distributed.optim.named_optimizer", patch_named_optimizer)


def prevent_hangs(receiver: HookReceiver) -> None:
    """Freeing a gloo group holds the GIL and waits for a thread that may need the GIL, and the run never ends.

    A script frees its group as its `main` returns, just after the last step. So the group is kept until the exit.
    """
    distributed, kept = torch.distributed, []
    before(distributed, "destroy_process_group", lambda *_, **__: kept.append(distributed.group.WORLD))
    before(distributed, "init_process_group", lambda *_, **__: kept.clear())


def _within(context: Function, original: Function) -> Function:
    @functools.wraps(original)
    @uncompiled
    def step(*args: Any, **kwargs: Any) -> Any:
        manager = eagerly(context, *args, **kwargs)
        eagerly(manager.__enter__)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            eagerly(manager.__exit__, type(error), error, error.__traceback__)
            raise
        eagerly(manager.__exit__, None, None, None)
        return result

    # torch.compile calls a function with this mark instead of inlining it, which would hide the step.
    step._torchdynamo_disable = True  # type: ignore[attr-defined]
    return step


def follow_grad(receiver: HookReceiver) -> None:
    def returning(original: Function) -> Function:
        @uncompiled
        def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_forward = kwargs.get("create_graph", args[2:3] == (True,))  # as in a gradient penalty
            # Within torch.func, tensors are wrappers that end with the transform. No public call tells.
            if is_forward or _is_compiling() or in_backward() or torch._C._functorch.peek_interpreter_stack():
                return original(outputs, inputs, *args, **kwargs)
            inputs = inputs if hasattr(inputs, "__len__") or not hasattr(inputs, "__iter__") else tuple(inputs)
            eagerly(receiver.grad_begins, outputs, eagerly(nesting.find, _listed(inputs), is_tensor))
            gradients = original(outputs, inputs, *args, **kwargs)
            eagerly(receiver.grad_ended, _listed(gradients))
            return gradients

        return grad

    replace_for_user(torch.autograd, "grad", returning)


@uncompiled
def _listed(tensors: Any) -> list[Any]:
    if is_tensor(tensors) or not hasattr(tensors, "__iter__"):
        return [tensors]
    return list(tensors.values() if hasattr(tensors, "values") else tensors)


def follow_objects(receiver: HookReceiver) -> None:
    patched: set[type] = set()

    def scaling(original: Function) -> Function:
        @uncompiled
        def scale(scaler: Any, outputs: Any) -> Any:
            if not _is_compiling() and scaler.is_enabled():
                eagerly(receiver.scaling, scaler, outputs)
            return original(scaler, outputs)

        return scale

    def follow_scale(scaler_class: type) -> None:
        owner = next(cls for cls in scaler_class.__mro__ if "scale" in vars(cls))
        if owner not in patched:
            patched.add(owner)
            replace(owner, "scale", scaling)

    def scaler_built(scaler: Any) -> None:
        follow_scale(type(scaler))  # FSDP's scaler has a `scale` of its own, and is imported later
        receiver.object_built(StateRole.SCALER, scaler)

    optimizer, scaler = torch.optim.Optimizer, torch.amp.GradScaler
    scheduler = torch.optim.lr_scheduler.LRScheduler
    follow_scale(scaler)
    after_init(scaler, scaler_built)
    after_init(optimizer, functools.partial(receiver.object_built, StateRole.OPTIMIZER))
    after_init(scheduler, functools.partial(receiver.object_built, StateRole.SCHEDULER))
    # `install` has patched the method of `Optimizer` itself.
    for cls in (torch.nn.Module, scaler, scheduler, *optimizer.__subclasses__()):
        before(cls, "load_state_dict", lambda thing, /, *_, **__: receiver.loading(thing))


def follow_fetches(receiver: HookReceiver) -> None:
    def fetching(original: Function) -> Function:
        def fetch(fetcher: Any, indices: Any) -> Any:
            with receiver.fetching(indices):
                return original(fetcher, indices)

        return fetch

    # No public hook sees which samples a loader reads and collates, and loaders may do so ahead of the step.
    replace(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch", fetching)


class _Announced:
    """A method that tells when it is looked up. A wrapper's frame would take the user's place in torch's warning."""

    def __init__(self, method: Any, notify: Callable[[Tensor], None]) -> None:
        self._method, self._notify = method, notify

    @uncompiled
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None and not _is_compiling():
            eagerly(self._notify, tensor)
        return self._method.__get__(tensor, owner)


def follow_values(receiver: HookReceiver) -> None:
    def reading(method: str, tensor: Tensor) -> None:
        # Within torch.func, a tensor stands for a whole batch of them. No public call tells.
        if (reader := reads.reader_of(method)) is not None and not torch._C._functorch.peek_interpreter_stack():
            receiver.tensor_read(tensor, reader)

    numbers, texts = ("item", "__float__", "__int__"), ("__format__", "__repr__")
    for name in (*numbers, *texts, "tolist", "numpy", "__array__", "__reduce_ex__"):
        setattr(torch.Tensor, name, _Announced(getattr(torch.Tensor, name), functools.partial(reading, name)))


def follow_reads(receiver: HookReceiver) -> None:
    item = torch.Tensor.item

    def reading(original: Function) -> Function:
        @uncompiled
        def read(tensor: Tensor) -> Any:
            number = original(tensor)
            if not _is_compiling() and type(number) is float and not math.isfinite(number):
                eagerly(receiver.non_finite_read, tensor)
            return number

        return read

    def look_at(tensor: Tensor) -> None:
        if type(tensor) is torch.Tensor and not own_work.active and tensor.numel() == 1:
            with own_work():
                finite = all(math.isfinite(item(part.sum())) for part in real_parts(tensor))
            if not finite:
                receiver.non_finite_read(tensor)

    def testing(original: Function) -> Function:
        @uncompiled
        def test(*args: Any, **kwargs: Any) -> Any:
            if args and not _is_compiling():
                eagerly(look_at, args[0])
            return original(*args, **kwargs)

        return test

    EngineHooks.keeps_overflows = True
    torch.Tensor.__float__ = _Announced(torch.Tensor.__float__, look_at)
    replace(torch.Tensor, "item", reading)
    for name in ("isnan", "isinf", "isfinite"):
        replace(torch.Tensor, name, testing)
        replace_for_user(torch, name, testing)
