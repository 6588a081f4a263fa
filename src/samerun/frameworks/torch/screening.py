"""Tell cheaply whether torch tensors are finite, and hear of the moments at which to ask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samerun.frameworks import position
from samerun.frameworks.instruments import Lookout, Sentry
from samerun.frameworks.position import here
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.fingerprint import PLAIN_TYPES, dense_parts, refuse_capture
from samerun.frameworks.torch.hooks import in_backward
from samerun.patching import Function, replace, replace_for_user
from samerun.record.overflows import Census

_WORTH_A_CALL = 4096
"""From so many values, `dot` gains more on the CPU than a call of its own costs."""
_TESTS = ("isnan", "isinf", "isfinite")
_is_compiling = torch.compiler.is_compiling


def follow_steps(sentry: Sentry) -> None:
    def differentiating(original: Function) -> Function:
        @uncompiled
        def backward(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not in_backward():
                eagerly(sentry.differentiated)
            return result

        return backward

    def scaling(original: Function) -> Function:
        @uncompiled
        def scale(scaler: Any, outputs: Any) -> Any:
            if not _is_compiling() and scaler.is_enabled():
                eagerly(sentry.scaling, scaler, outputs)
            return original(scaler, outputs)

        return scale

    followed: set[type] = set()

    def building(original: Function) -> Function:
        def build(scaler: Any, *args: Any, **kwargs: Any) -> None:
            original(scaler, *args, **kwargs)
            # FSDP's scaler has a `scale` of its own, and is imported later.
            owner = next(cls for cls in type(scaler).__mro__ if "scale" in vars(cls))
            if owner is not torch.amp.GradScaler and owner not in followed:
                followed.add(owner)
                replace(owner, "scale", scaling)

        return build

    replace(torch.autograd, "backward", differentiating)
    replace(torch.amp.GradScaler, "scale", scaling)
    replace(torch.amp.GradScaler, "__init__", building)


class _Announced:
    """A method that tells when it is looked up. A wrapper's frame would take the user's place in torch's warning."""

    def __init__(self, method: Any, notify: Callable[[Tensor], None]) -> None:
        self._method, self._notify = method, notify

    @uncompiled
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None and not _is_compiling():
            eagerly(self._notify, tensor)
        return self._method.__get__(tensor, owner)


def follow_reads(lookout: Lookout) -> None:
    item = torch.Tensor.item

    def calling(original: Function) -> Function:
        @uncompiled
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            outputs = original(module, *args, **kwargs)
            if _is_compiling() or here.modules or in_backward():
                return outputs
            if not (torch.is_grad_enabled() and getattr(module, "training", True)):
                eagerly(lookout.evaluated, module, (args, kwargs), outputs)
            return outputs

        return call

    def reading(original: Function) -> Function:
        @uncompiled
        def read(tensor: Tensor) -> Any:
            number = original(tensor)
            if not _is_compiling() and type(number) is float and not math.isfinite(number):
                eagerly(lookout.inspected, tensor)
            return number

        return read

    def look_at(tensor: Tensor) -> None:
        if type(tensor) is torch.Tensor and not here.inside_probe and tensor.numel() == 1:
            with position.flagged("inside_probe"):
                finite = all(math.isfinite(item(part.sum())) for part in _real_parts(tensor))
            if not finite:
                lookout.inspected(tensor)

    def testing(original: Function) -> Function:
        @uncompiled
        def test(*args: Any, **kwargs: Any) -> Any:
            if args and not _is_compiling():
                eagerly(look_at, args[0])
            return original(*args, **kwargs)

        return test

    replace(torch.nn.Module, "__call__", calling)
    torch.Tensor.__float__ = _Announced(torch.Tensor.__float__, look_at)
    replace(torch.Tensor, "item", reading)
    for name in _TESTS:
        replace(torch.Tensor, name, testing)
        replace_for_user(torch, name, testing)


def _real_parts(tensor: Tensor) -> list[Tensor]:
    parts = (part.detach() for part in dense_parts(tensor))
    real = (torch.view_as_real(part) if part.is_complex() else part for part in parts)
    return [part for part in real if part.is_floating_point() and part.numel()]


def size(tensor: Tensor) -> int:
    if type(tensor) in PLAIN_TYPES:
        return tensor.numel() if tensor.is_floating_point() or tensor.is_complex() else 0
    return sum(part.numel() for part in _real_parts(tensor))


def _any_norm(tensor: Tensor) -> float:
    parts = (part if part.element_size() > 1 else part.float() for part in _real_parts(tensor))
    wide = ((part, torch.promote_types(part.dtype, torch.float32)) for part in parts)
    return math.hypot(*(torch.linalg.vector_norm(part, dtype=dtype).tolist() for part, dtype in wide))


def norms(tensors: Sequence[Tensor]) -> list[float]:
    results = [0.0] * len(tensors)
    together: dict[torch.device, dict[int, Tensor]] = {}
    with torch.no_grad():
        for at, tensor in enumerate(tensors):
            plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_meta
            if not plain or tensor.dtype not in (torch.float32, torch.bfloat16) or not tensor.data_ptr():
                results[at] = _any_norm(tensor)
            elif tensor.numel() >= _WORTH_A_CALL and tensor.is_cpu and tensor.dtype is torch.float32:
                flat = tensor.reshape(-1)
                results[at] = math.sqrt(torch.dot(flat, flat).tolist())
            else:
                together.setdefault(tensor.device, {})[at] = tensor
        for group in together.values():
            refuse_capture(next(iter(group.values())))
            # One call and one transfer per device. The public `get_total_norm` gives only the total.
            values = torch.stack(torch._foreach_norm(list(group.values()))).tolist()
            for at, value in zip(group, values, strict=True):
                results[at] = value
    return results


def census(tensor: Tensor) -> Census | None:
    if not (parts := _real_parts(tensor)):
        return None
    values = parts[0] if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])
    values = values if values.element_size() > 1 else values.float()
    dtype = str(tensor.dtype).removeprefix("torch.")
    shape = tuple(map(int, values.shape if tensor.is_nested else tensor.shape))
    low, high = (each.tolist() for each in torch.aminmax(values))
    zeros = 0 if low > 0 or high < 0 else values.numel() - int(torch.count_nonzero(values))
    if math.isfinite(low) and math.isfinite(high):
        return Census(dtype, shape, low, high, zeros)
    finite = values[values.isfinite()]
    low, high = (each.tolist() for each in torch.aminmax(finite)) if finite.numel() else (None, None)
    counts = (int(test(values).sum()) for test in (torch.isnan, torch.isposinf, torch.isneginf))
    return Census(dtype, shape, low, high, zeros, *counts)


def settings(optimizer: Any) -> dict[str, float]:
    groups = optimizer.param_groups
    group = next((group for group in groups if not math.isfinite(group.get("lr") or 0)), groups[0])
    return {name: float(group[name]) for name in ("lr", "eps") if isinstance(group.get(name), float | torch.Tensor)}


def pending_scale(optimizer: Any) -> float:
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else float(scale)
