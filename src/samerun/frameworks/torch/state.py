"""Read the state of torch modules, optimizers and the library itself."""

from __future__ import annotations

from typing import Any

import torch

from samerun.frameworks.protocols import Contents, Module, Tensor
from samerun.frameworks.torch import shards

_NONE: dict[str, Any] = {}


def is_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def contents(module: Module) -> Contents:
    # The public `named_*` methods are slow, overridden by wrappers, and fail on a half-built module.
    fields = module.__dict__
    return fields.get("_modules", _NONE), fields.get("_parameters", _NONE), fields.get("_buffers", _NONE)


def packed_weights(module: Module) -> list[Tensor]:
    values: Any = ()
    if type(module).__module__.startswith("torch.ao.nn") and callable(getattr(module, "weight", None)):
        values = [module.weight()]
    elif isinstance(module, torch.jit.RecursiveScriptModule) and hasattr(module, "forward"):
        values = module.code_with_constants[1].const_mapping.values()
    return [value for value in values if isinstance(value, torch.Tensor)]


def optimized(optimizer: Any) -> list[Tensor]:
    """The script's parameters that the optimizer updates, if need be through copies."""
    held = shards.of_optimizer(optimizer)
    return stepped(optimizer) if held is None else list(held.parameters)


def stepped(optimizer: Any) -> list[Tensor]:
    """The tensors by which the optimizer keeps its state."""
    if (held := shards.of_optimizer(optimizer)) is not None:
        return held.stepped()
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradient(parameter: Tensor) -> Tensor | None:
    if (held := shards.of_parameter(parameter)) is not None:
        return held.gradient(parameter)
    return parameter.grad if parameter.is_leaf else None


def is_trainable(parameter: Tensor) -> bool:
    return bool(parameter.requires_grad)


def is_shared(parameter: Tensor) -> bool:
    # torch calls every tensor on a GPU shared. Sparse tensors and those of subclasses may have no storage to ask.
    is_plain = type(parameter) in (torch.Tensor, torch.nn.Parameter) and parameter.layout is torch.strided
    return bool(is_plain and parameter.is_cpu and parameter.is_shared())


def is_computed(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None


def records_gradients() -> bool:
    return bool(torch.is_grad_enabled())


def is_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def rank() -> int | None:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None


def world_size() -> int:
    return 1 if rank() is None else int(torch.distributed.get_world_size())


def environment() -> dict[str, str]:
    facts = {
        "torch": torch.__version__,
        "torch threads": torch.get_num_threads(),
        "torch CPU kernels": torch.backends.cpu.get_cpu_capability(),
        "torch default dtype": torch.get_default_dtype(),
        "torch deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }
    if torch.cuda.is_initialized():
        facts |= {
            "GPU": torch.cuda.get_device_name(),
            "CUDA": torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version(),
            "cudnn.benchmark": torch.backends.cudnn.benchmark,
            "cudnn.deterministic": torch.backends.cudnn.deterministic,
        }
    try:
        facts["torch matmul precision"] = torch.get_float32_matmul_precision()
    except RuntimeError:  # raised once a script has used the per-backend setting
        facts["torch matmul precision"] = torch.backends.cuda.matmul.fp32_precision
    return {name: str(value) for name, value in facts.items()}
