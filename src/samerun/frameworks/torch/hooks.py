"""Tell a listener about module calls, backward passes and updates in torch.

torch's global hooks do not serve. Module hooks put every call on a slow path and are traced by torch.compile; step
hooks fire twice through `super().step()`, and never for an update that GradScaler skips.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from samerun.frameworks import position
from samerun.frameworks.position import here
from samerun.frameworks.protocols import Listener, Module
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.graphs import gpu_hazards as gpu_hazards
from samerun.frameworks.torch.graphs import saved_targets
from samerun.patching import Function, announce, replace


@uncompiled
def in_backward() -> bool:
    """A GPU's part of the pass runs on a thread of the engine, where only this private call tells."""
    return here.differentiating or bool(torch._C._current_graph_task_id() != -1)


def install(listener: Listener) -> None:
    is_compiling = torch.compiler.is_compiling

    def building(original: Function) -> Function:
        @uncompiled
        def build(module: Module, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            if not is_compiling():
                eagerly(listener.built, module)

        return build

    def calling(original: Function) -> Function:
        @uncompiled
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(module, *args, **kwargs)
            modules = here.modules
            # Activation checkpointing calls modules again from within the backward pass.
            if not modules and not in_backward():
                eagerly(listener.called, module, (args, kwargs))
            modules.append(module)
            try:
                return original(module, *args, **kwargs)
            finally:
                modules.pop()

        return call

    def before_backward(losses: object) -> None:
        listener.aimed(saved_targets(losses))
        listener.differentiating(losses)

    def differentiating(original: Function) -> Function:
        @uncompiled
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            nested = here.differentiating
            if not in_backward():
                eagerly(before_backward, tensors)
            here.differentiating = True
            try:
                return original(tensors, *args, **kwargs)
            finally:
                here.differentiating = nested

        return backward

    def update(optimizer: Any, closure: Any = None, *_: Any, **__: Any) -> Any:
        return position.update(listener, optimizer, with_closure=callable(closure))

    def scaled_update(scaler: Any, optimizer: Any, *_: Any, **__: Any) -> Any:
        return position.scaled_update(listener, optimizer) if scaler.is_enabled() else contextlib.nullcontext()

    def iterating(original: Function) -> Function:
        def iterate(loader: Any) -> Any:
            listener.iterating(loader)
            return original(loader)

        return iterate

    replace(torch.nn.Module, "__init__", building)
    replace(torch.nn.Module, "__setstate__", building)
    replace(torch.nn.Module, "__call__", calling)
    replace(torch.autograd, "backward", differentiating)
    replace(torch.utils.data.DataLoader, "__iter__", iterating)
    torch.amp.GradScaler.step = _within(scaled_update, torch.amp.GradScaler.step)
    # Every optimizer class has its `step` passed through this method when its first instance is made.
    hook_step = torch.optim.Optimizer.profile_hook_step
    torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: _within(update, hook_step(step)))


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


def guard_saves(before_write: Callable[[Any], None]) -> None:
    scripted = (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule, torch.jit.ScriptFunction)
    for owner in (torch, torch.serialization, *scripted):
        announce(owner, "save", 1, ("f", "filename"), before_write)


def watch_optimizer_loads(loading: Callable[[Any, object], None]) -> None:
    def announcing(original: Function) -> Function:
        def load_state_dict(optimizer: Any, state_dict: object, *args: Any, **kwargs: Any) -> Any:
            loading(optimizer, state_dict)
            return original(optimizer, state_dict, *args, **kwargs)

        return load_state_dict

    replace(torch.optim.Optimizer, "load_state_dict", announcing)
