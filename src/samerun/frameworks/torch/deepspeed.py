"""Patch DeepSpeed's engine, so that each of its updates is reported once, also if it is skipped.

The engine steps the user's optimizer once for each parameter group, and not at all after an overflow. In float32
without ZeRO it wraps no optimizer, and torch's own hooks see an ordinary training.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, ClassVar

import torch

from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import HookReceiver, Tensor
from samerun.frameworks.torch import shards
from samerun.frameworks.torch.shards import Shards
from samerun.patching import Function, before, replace

_NAME = "DeepSpeed"
_FOLLOWED = {
    "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer", "FP16_Optimizer",
    "FP16_UnfusedOptimizer",
}  # fmt: skip
"""By exact class. Their subclasses, such as ZenFlow's, update in the background or keep their shards elsewhere."""
_SHARDS = "_samerun_shards"
"""The engine's attribute that holds its `Shards`, or None if they cannot be read."""


class _LossScale:
    """Stands for a gradient scaler."""

    def __init__(self, wrapper: Any) -> None:
        self._scale = float(getattr(wrapper, "loss_scale_config", wrapper).cur_scale)

    def get_scale(self) -> float:
        return self._scale


def _obstacle(engine: Any) -> str | None:
    """What keeps this engine's weights or gradients out of sight."""
    wrapper = engine.optimizer
    if type(wrapper).__name__ not in _FOLLOWED:
        return f"DeepSpeed's {type(wrapper).__name__}"
    if not hasattr(engine, "_take_model_step"):
        return f"DeepSpeed {sys.modules['deepspeed'].__version__}"
    if getattr(wrapper, "swap_optimizer", False) or getattr(wrapper, "params_in_nvme_and_cpu", False):
        return "DeepSpeed's offload to NVMe"
    if hasattr(engine, "is_deepcompile_enabled") and engine.is_deepcompile_enabled():
        return "DeepSpeed's DeepCompile"
    if engine.pipeline_parallelism:
        return "DeepSpeed's pipeline parallelism"
    return None


def _has_dynamic_scale(engine: Any) -> bool:
    """Only then is an overflow a matter of course. A fixed scale never settles."""
    return bool(engine.fp16_enabled() and engine.dynamic_loss_scale())


class EngineHooks:
    keeps_overflows: ClassVar[bool] = False
    """Whether to screen each gradient as it is computed, which only `watch` needs."""

    def __init__(self, receiver: HookReceiver) -> None:
        self._receiver = receiver
        self._is_updating = False
        self._wrapper_classes: set[type] = set()

    def install(self) -> None:
        # Not after the package itself, whose import is what imports torch in some scripts.
        self._receiver.after_import("deepspeed.runtime.engine", self._patch_engine)
        self._receiver.after_import(
            "deepspeed.inference.engine", lambda: _hide_calls(sys.modules["deepspeed.inference.engine"].InferenceEngine)
        )

    def _patch_engine(self) -> None:
        engine = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine
        _hide_calls(engine)
        replace(engine, "__init__", self._building)
        # The public `step` is called for every micro-batch. It calls this method for those that end in an update.
        replace(engine, "_take_model_step", self._updating)
        for name in ("backward", "scale"):
            before(engine, name, self._loss_given)
        for name in ("safe_set_full_grad", "safe_set_local_grad"):
            before(sys.modules["deepspeed.utils"], name, _gradient_replaced)

    def _building(self, original: Function) -> Function:
        def build(engine: Any, *args: Any, **kwargs: Any) -> None:
            with self._receiver.preparing_optimizers():
                original(engine, *args, **kwargs)
            with self._receiver.guarded():
                self._built(engine)

        return build

    def _built(self, engine: Any) -> None:
        if engine.basic_optimizer is None or engine.basic_optimizer is engine.optimizer:
            return
        if obstacle := _obstacle(engine):
            self._receiver.cannot_follow(obstacle)
        vars(engine)[_SHARDS] = None if obstacle else Shards(engine.optimizer)
        self._receiver.engine_built(_NAME, engine.basic_optimizer)
        if (wrapper_class := type(engine.optimizer)) not in self._wrapper_classes:
            self._wrapper_classes.add(wrapper_class)
            before(wrapper_class, "step", self._wrapper_stepped)

    def _wrapper_stepped(self, *_: Any, **__: Any) -> None:
        if not self._is_updating:
            self._receiver.cannot_follow("a DeepSpeed optimizer that is stepped without its engine")

    def _loss_given(self, engine: Any, loss: Tensor = None, *_: Any, **__: Any) -> None:
        if (held := vars(engine).get(_SHARDS)) is None:
            return
        with self._receiver.guarded():
            if self.keeps_overflows:  # only now, so that hooks by which the script cleans its gradients come first
                held.keep_overflows()
            if _has_dynamic_scale(engine):
                self._receiver.scaling(_LossScale(engine.optimizer), loss)

    def _updating(self, original: Function) -> Function:
        def update(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if _SHARDS not in vars(engine):
                return original(engine, *args, **kwargs)
            held, skips = vars(engine)[_SHARDS], engine.skipped_steps
            if held is not None:
                with self._receiver.guarded():
                    _expose(held)
            reporting = self._receiver.engine_updating(
                engine.basic_optimizer, scaled=_has_dynamic_scale(engine), skipped=lambda: engine.skipped_steps > skips
            )
            self._is_updating = True
            try:
                with reporting:
                    if held is not None:
                        held.forget_gradients()
                    return original(engine, *args, **kwargs)
            finally:
                self._is_updating = False
                shards.masters.clear()

        return update


def _hide_calls(engine_class: Any) -> None:
    """An engine stays in training mode whatever its model's mode is, so the model's own call is the one to report."""
    engine_class.__call__ = inspect.unwrap(torch.nn.Module.__call__)


def _expose(held: Shards) -> None:
    # Gradients are reduced and offloaded on streams of their own.
    sys.modules["deepspeed"].get_accelerator().synchronize()
    held.are_reduced = True
    with own_work():
        shards.masters.update(held.masters())


def _gradient_replaced(param: Tensor, *_: Any, **__: Any) -> None:
    if (held := shards.of_parameter(param)) is not None:
        with own_work():
            held.forget_overflow(param)
