"""Tell a listener about layer calls, backward passes and updates in Paddle, which has no global hooks."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import paddle

import samerun
from samerun.frameworks import position
from samerun.frameworks.paddle import threads
from samerun.frameworks.position import here
from samerun.frameworks.protocols import Listener, Module, Tensor
from samerun.patching import Function, announce, replace

# From the documentation of FLAGS_cudnn_deterministic and FLAGS_embedding_deterministic. This list only feeds a note:
# findings come from replay.
_GPU_HAZARDS = {"Conv": "convolution", "DepthwiseConv": "convolution", "Pool": "pooling", "Embedding": "embedding"}


def _stay_out_of_translation() -> None:
    """`to_static` would translate each function of ours that runs within the user's, an audit hook too.

    No public call exempts a package. This one is what Paddle exempts the standard library with.
    """
    if skip := getattr(paddle.base.core, "eval_frame_skip_file_prefix", None):
        skip((os.path.join(os.path.dirname(samerun.__file__), ""),))


def install(listener: Listener) -> None:
    def building(original: Function) -> Function:
        def build(layer: Module, *args: Any, **kwargs: Any) -> None:
            original(layer, *args, **kwargs)
            listener.built(layer)

        return build

    def calling(original: Function) -> Function:
        def call(layer: Module, /, *args: Any, **kwargs: Any) -> Any:
            layers = here.modules
            if not layers and not here.differentiating and paddle.in_dynamic_mode():
                listener.called(layer, (args, kwargs))
            layers.append(layer)
            try:
                return original(layer, *args, **kwargs)
            finally:
                layers.pop()

        return call

    def aiming(original: Function) -> Function:
        def loss(*args: Any, **kwargs: Any) -> Any:
            if not here.modules and paddle.in_dynamic_mode():
                listener.aimed((args[1:], kwargs))
            return original(*args, **kwargs)

        return loss

    def differentiating(original: Function) -> Function:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if not here.differentiating:
                listener.differentiating(tensors)
            with position.flagged("differentiating"):
                return original(tensors, *args, **kwargs)

        return backward

    def updating(original: Function) -> Function:
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not paddle.in_dynamic_mode():  # there `minimize` only adds ops to a program
                return original(optimizer, *args, **kwargs)
            with_closure = callable(args[0] if args else kwargs.get("closure"))
            with position.update(listener, optimizer, with_closure=with_closure):
                return original(optimizer, *args, **kwargs)

        return step

    def scaling(original: Function) -> Function:
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enable():
                return original(scaler, optimizer, *args, **kwargs)
            with position.scaled_update(listener, optimizer):
                return original(scaler, optimizer, *args, **kwargs)

        return step

    def iterating(original: Function) -> Function:
        def iterate(loader: Any) -> Any:
            listener.iterating(loader)
            return original(loader)

        return iterate

    def watch_optimizer(cls: Any, /, **_: Any) -> None:
        for name in {"step", "minimize"}.intersection(vars(cls)):
            replace(cls, name, updating)
        for subclass in cls.__subclasses__():
            watch_optimizer(subclass)

    _stay_out_of_translation()
    threads.follow()
    replace(paddle.nn.Layer, "__init__", building)
    replace(paddle.nn.Layer, "__setstate__", building)
    replace(paddle.nn.Layer, "__call__", calling)
    for name in dir(paddle.nn.functional):
        if name.endswith("_loss") or "cross_entropy" in name:
            replace(paddle.nn.functional, name, aiming)
    replace(paddle.Tensor, "backward", differentiating)
    replace(paddle.autograd, "backward", differentiating)
    replace(paddle.io.DataLoader, "__iter__", iterating)
    for name in ("step", "minimize"):
        replace(paddle.amp.GradScaler, name, scaling)
    watch_optimizer(paddle.optimizer.Optimizer)
    paddle.optimizer.Optimizer.__init_subclass__ = classmethod(watch_optimizer)


def nodes(losses: Sequence[Tensor]) -> list[Any]:
    queue = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set()
    for node in queue:
        for parent in node.next_functions:
            if parent is not None and parent.node_ptr() not in seen:
                seen.add(parent.node_ptr())
                queue.append(parent)
    return queue


def gpu_hazards(losses: Sequence[Tensor]) -> list[str]:
    names = {node.name() for node in nodes(losses)}
    return sorted({op for prefix, op in _GPU_HAZARDS.items() if any(name.startswith(prefix) for name in names)})


def guard_saves(before_write: Callable[[Any], None]) -> None:
    def before_export(prefix: Any) -> None:
        for suffix in (".pdmodel", ".json", ".pdiparams"):
            before_write(f"{prefix}{suffix}")

    announce(paddle, "save", 1, ("path",), before_write)
    announce(paddle.jit, "save", 1, ("path",), before_export)


def watch_optimizer_loads(loading: Callable[[Any, object], None]) -> None:
    def announcing(original: Function) -> Function:
        def set_state_dict(optimizer: Any, state_dict: object) -> Any:
            loading(optimizer, state_dict)
            return original(optimizer, state_dict)

        return set_state_dict

    for name in ("set_state_dict", "load_state_dict"):
        replace(paddle.optimizer.Optimizer, name, announcing)
