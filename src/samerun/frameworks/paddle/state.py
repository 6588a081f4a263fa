"""Read the state of Paddle layers, optimizers and the library itself."""

from __future__ import annotations

from typing import Any

import paddle

from samerun.frameworks.paddle import threads
from samerun.frameworks.protocols import Contents, Module, Tensor

_NONE: dict[str, Any] = {}


def is_module(value: object) -> bool:
    return isinstance(value, paddle.nn.Layer)


def contents(module: Module) -> Contents:
    # The public `named_*` methods are slow, overridden by wrappers, and fail on a half-built layer.
    fields = module.__dict__
    return fields.get("_sub_layers", _NONE), fields.get("_parameters", _NONE), fields.get("_buffers", _NONE)


def packed_weights(module: Module) -> list[Tensor]:
    return []


def optimized(optimizer: Any) -> list[Tensor]:
    # An optimizer has no public list of its parameters.
    entries = getattr(optimizer, "_param_groups", None) or getattr(optimizer, "_parameter_list", None) or []
    return [parameter for entry in entries for parameter in (entry["params"] if isinstance(entry, dict) else [entry])]


def gradient(parameter: Tensor) -> Tensor | None:
    # Mixed-precision wrappers move the gradient to `main_grad`. The public `grad` prints a warning in some versions.
    main = getattr(parameter, "main_grad", None)
    return main if main is not None else parameter._grad_ivar()


def is_trainable(parameter: Tensor) -> bool:
    return not parameter.stop_gradient


def is_shared(parameter: Tensor) -> bool:
    """Paddle has no public way to put a model into shared memory."""
    return False


def is_computed(tensor: Tensor) -> bool:
    return not tensor.is_leaf and not tensor.stop_gradient


def records_gradients() -> bool:
    return bool(paddle.is_grad_enabled())


def is_loader_worker() -> bool:
    return paddle.io.get_worker_info() is not None


def rank() -> int | None:
    return paddle.distributed.get_rank() if paddle.distributed.is_initialized() else None


def world_size() -> int:
    return 1 if rank() is None else int(paddle.distributed.get_world_size())


def environment() -> dict[str, str]:
    facts = {
        "paddle": paddle.__version__,
        "paddle threads": threads.count(),
        "paddle default dtype": paddle.get_default_dtype(),
    }
    if paddle.get_device().startswith("gpu"):
        facts |= {
            "GPU": paddle.device.cuda.get_device_name(),
            "CUDA": paddle.version.cuda(),
            "cuDNN": paddle.version.cudnn(),
            **paddle.get_flags(["FLAGS_cudnn_deterministic", "FLAGS_cudnn_exhaustive_search"]),
        }
    return {name: str(value) for name, value in facts.items()}
