"""Patch Paddle's functions, each once, to report what a script does. Paddle has no global hooks."""

from __future__ import annotations

import functools
import os
from typing import Any

import paddle

import samerun
from samerun.frameworks import nesting, reads
from samerun.frameworks.paddle import graphs, loader_errors, threads
from samerun.frameworks.paddle.fingerprint import all_finite, is_tensor
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import HookReceiver, Module, Tensor
from samerun.patching import Function, Wrap, after_init, announce, before, replace
from samerun.record.resume import StateRole


def _stay_out_of_translation() -> None:
    """`to_static` would translate each function of ours that runs within the user's, an audit hook too.

    No public call exempts a package. This one is what Paddle exempts the standard library with.
    """
    if skip := getattr(paddle.base.core, "eval_frame_skip_file_prefix", None):
        skip((os.path.join(os.path.dirname(samerun.__file__), ""),))


def install(receiver: HookReceiver) -> None:
    def building(original: Function) -> Function:
        def build(layer: Module, *args: Any, **kwargs: Any) -> None:
            original(layer, *args, **kwargs)
            receiver.module_built(layer)

        return build

    def calling(original: Function) -> Function:
        def call(layer: Module, /, *args: Any, **kwargs: Any) -> Any:
            layers = running.modules
            outermost = not layers and not running.backward and paddle.in_dynamic_mode()
            if outermost:
                receiver.call_begins(layer, (args, kwargs))
            layers.append(layer)
            try:
                outputs = original(layer, *args, **kwargs)
            finally:
                layers.pop()
            if outermost:
                receiver.call_ended(layer, (args, kwargs), outputs)
            return outputs

        return call

    def taking_targets(original: Function) -> Function:
        def loss(*args: Any, **kwargs: Any) -> Any:
            if not running.modules and paddle.in_dynamic_mode():
                receiver.targets_given((args[1:], kwargs))
            return original(*args, **kwargs)

        return loss

    def differentiating(original: Function) -> Function:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if running.backward:
                return original(tensors, *args, **kwargs)
            receiver.backward_begins(tensors)
            running.backward = True
            try:
                result = original(tensors, *args, **kwargs)
            finally:
                running.backward = False
            receiver.backward_ended()
            return result

        return backward

    def updating(original: Function) -> Function:
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not paddle.in_dynamic_mode():  # there `minimize` only adds ops to a program
                return original(optimizer, *args, **kwargs)
            with_closure = callable(args[0] if args else kwargs.get("closure"))
            with receiver.updating(optimizer, with_closure=with_closure):
                return original(optimizer, *args, **kwargs)

        return step

    def scaling(original: Function) -> Function:
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enable():
                return original(scaler, optimizer, *args, **kwargs)
            with receiver.scaler_updating(optimizer):
                return original(scaler, optimizer, *args, **kwargs)

        return step

    def loading(original: Function) -> Function:
        def set_state_dict(optimizer: Any, state_dict: object) -> Any:
            receiver.optimizer_loading(optimizer, state_dict)
            return original(optimizer, state_dict)

        return set_state_dict

    def saving(keyword: str, suffixes: tuple[str, ...]) -> Wrap:
        def wrap(original: Function) -> Function:
            def save(*args: Any, **kwargs: Any) -> Any:
                given = dict(zip((keyword, "path"), args, strict=False)) | kwargs
                path = given.get("path")
                receiver.saving(given.get(keyword), [f"{path}{suffix}" for suffix in suffixes] or [path])
                return original(*args, **kwargs)

            return save

        return wrap

    def optimizer_built(optimizer: Any) -> None:
        receiver.optimizer_created(optimizer)
        receiver.object_built(StateRole.OPTIMIZER, optimizer)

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
            replace(paddle.nn.functional, name, taking_targets)
    replace(paddle.Tensor, "backward", differentiating)
    replace(paddle.autograd, "backward", differentiating)
    announce(paddle.io.DataLoader, "__iter__", 0, (), receiver.epoch_begins)
    for name in ("step", "minimize"):
        replace(paddle.amp.GradScaler, name, scaling)
    for name in ("set_state_dict", "load_state_dict"):
        replace(paddle.optimizer.Optimizer, name, loading)
    replace(paddle, "save", saving("obj", ()))
    replace(paddle.jit, "save", saving("layer", (".pdmodel", ".json", ".pdiparams")))
    after_init(paddle.optimizer.Optimizer, optimizer_built)
    watch_optimizer(paddle.optimizer.Optimizer)
    paddle.optimizer.Optimizer.__init_subclass__ = classmethod(watch_optimizer)


def follow_grad(receiver: HookReceiver) -> None:
    def returning(original: Function) -> Function:
        def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_forward = kwargs.get("create_graph", args[2:3] == (True,))  # as in a gradient penalty
            if is_forward or running.backward or not paddle.in_dynamic_mode():
                return original(outputs, inputs, *args, **kwargs)
            receiver.grad_begins(outputs, nesting.find(inputs, is_tensor))
            gradients = original(outputs, inputs, *args, **kwargs)
            receiver.grad_ended(gradients)
            return gradients

        return grad

    graphs.note_learners()
    for owner in (paddle, paddle.autograd):
        replace(owner, "grad", returning)


def follow_objects(receiver: HookReceiver) -> None:
    def scaling(original: Function) -> Function:
        def scale(scaler: Any, var: Any) -> Any:
            if scaler.is_enable() and paddle.in_dynamic_mode():
                receiver.scaling(scaler, var)
            return original(scaler, var)

        return scale

    scheduler = paddle.optimizer.lr.LRScheduler
    replace(paddle.amp.GradScaler, "scale", scaling)
    after_init(paddle.amp.GradScaler, functools.partial(receiver.object_built, StateRole.SCALER))
    after_init(scheduler, functools.partial(receiver.object_built, StateRole.SCHEDULER))
    # `install` has patched the constructors of the optimizers, and the methods of `Optimizer` itself.
    for cls in (paddle.nn.Layer, paddle.amp.AmpScaler, scheduler, *paddle.optimizer.Optimizer.__subclasses__()):
        for name in ("set_state_dict", "set_dict", "load_dict", "load_state_dict"):
            before(cls, name, lambda thing, /, *_, **__: receiver.loading(thing))


def prevent_hangs(receiver: HookReceiver) -> None:
    loader_errors.raise_in_script(receiver)


def follow_fetches(receiver: HookReceiver) -> None:
    """Paddle's loaders always fetch in another thread or process, at moments that no run repeats."""


def follow_values(receiver: HookReceiver) -> None:
    def reading(method: str, tensor: Tensor, *_: Any, **__: Any) -> None:
        if (reader := reads.reader_of(method)) is not None:
            receiver.tensor_read(tensor, reader)

    for name in ("item", "__float__", "__int__", "__format__", "__str__", "__repr__", "tolist", "numpy", "__array__"):
        before(paddle.Tensor, name, functools.partial(reading, name))


def follow_reads(receiver: HookReceiver) -> None:
    def reading(original: Function) -> Function:
        def read(*args: Any, **kwargs: Any) -> Any:
            if args and not own_work.active and is_tensor(args[0]) and args[0].shape in ([], [1]):
                with own_work():
                    finite = all_finite(args[:1])
                if not finite:
                    receiver.non_finite_read(args[0])
            return original(*args, **kwargs)

        return read

    for name in ("item", "__float__", "numpy", "isnan", "isinf", "isfinite"):
        replace(paddle.Tensor, name, reading)
        if name.startswith("is"):
            replace(paddle, name, reading)
