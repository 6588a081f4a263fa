"""Tell a listener about module calls, backward passes and updates in torch.

torch's global hooks do not serve. Module hooks put every call on a slow path and are traced by torch.compile; step
hooks fire twice through `super().step()`, and never for an update that GradScaler skips.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from samerun.frameworks import nesting, position
from samerun.frameworks.position import here
from samerun.frameworks.protocols import Listener, Module, Tensor
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.fingerprint import is_tensor
from samerun.patching import Function, announce, replace

_LOSS_NODES = 16
"""How far from the loss to look for targets."""

# From the documentation of `torch.use_deterministic_algorithms` and `scaled_dot_product_attention`. This list only
# feeds a note: findings come from replay.
_GPU_HAZARDS = {
    "AdaptiveAvgPool": "adaptive average pooling",
    "AdaptiveMaxPool2D": "adaptive max pooling",
    "AvgPool3D": "3-D average pooling",
    "Convolution": "convolution",
    "CtcLoss": "CTC loss",
    "Cumsum": "cumsum",
    "FractionalMaxPool": "fractional max pooling",
    "Gather": "gather",
    "GridSampler": "grid_sample",
    "IndexAdd": "index_add",
    "IndexCopy": "index_copy",
    "IndexPut": "index_put",
    "IndexSelect": "index_select",
    "MaxPool3D": "3-D max pooling",
    "MaxUnpool": "max unpooling",
    "NllLoss2D": "2-D NLL loss",
    "Put": "put",
    "ReflectionPad": "reflection padding",
    "ReplicationPad": "replication padding",
    "ScaledDotProduct": "scaled_dot_product_attention",
    "Scatter": "scatter",
    "UpsampleBicubic": "interpolate",
    "UpsampleBilinear": "interpolate",
    "UpsampleLinear": "interpolate",
    "UpsampleTrilinear": "interpolate",
}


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

    def scaled_update(_scaler: Any, optimizer: Any, *_: Any, **__: Any) -> Any:
        return position.scaled_update(listener, optimizer)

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


def nodes(losses: object) -> Iterator[Any]:
    """The autograd graph, nearest to the losses first."""
    queue = [loss.grad_fn for loss in nesting.find(losses, is_tensor) if loss.grad_fn is not None]
    seen = set(queue)
    for node in queue:
        yield node
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                queue.append(parent)


@functools.cache
def _target_name(node_type: type) -> str | None:
    return next((name for name in ("target", "targets") if hasattr(node_type, f"_raw_saved_{name}")), None)


def saved_targets(losses: object) -> list[Tensor]:
    """The targets that loss kernels saved for their backward pass. Wrapping the losses would break TorchScript."""
    targets = []
    for node in itertools.islice(nodes(losses), _LOSS_NODES):
        if name := _target_name(node.__class__):
            saved = getattr(node, f"_raw_saved_{name}")
            # Unpacking through a hook would run a checkpointed region once more.
            if getattr(saved, "unpack_hook", None) is None:
                with contextlib.suppress(RuntimeError):  # freed or overwritten: the backward pass will say so
                    targets.append(getattr(node, f"_saved_{name}"))
    return targets


def gpu_hazards(losses: Sequence[Tensor]) -> list[str]:
    names = {node.name() for node in nodes(losses)}
    return sorted({op for prefix, op in _GPU_HAZARDS.items() if any(name.startswith(prefix) for name in names)})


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
