"""Digests of torch tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from samerun.frameworks import hashing
from samerun.frameworks.protocols import Tensor
from samerun.frameworks.torch import device_hash, shards

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_ORDINARY_TYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64}


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def has_shape(tensor: Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_nested)


def is_floating(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)


def is_byte_string(tensor: Tensor) -> bool:
    return tensor.dtype is torch.uint8 and tensor.dim() == 1


def from_array(array: Any) -> Tensor:
    return torch.from_numpy(array.astype(array.dtype.name, order="C"))


def hash_name(tensor: Tensor) -> str:
    return hashing.HOST_HASH if tensor.is_cpu or tensor.is_meta else hashing.DEVICE_HASH


def refuse_capture(tensor: Tensor) -> None:
    """Reading a value would spoil the user's capture, and the graph's replays would be steps that nobody sees."""
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("The script captures a CUDA graph, which cannot be recorded. Switch the capture off.")


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Plain strided tensors that together hold the values of a tensor of any kind."""
    if type(tensor) not in PLAIN_TYPES:
        if torch.nn.parameter.is_lazy(tensor):
            return []
        if hasattr(tensor, "__tensor_flatten__"):  # DTensor, jagged and quantised subclasses
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return [part for each in inner if is_tensor(each) for part in dense_parts(each)]
    # Inside torch.func transforms a tensor is a wrapper without memory, and only this private call unwraps it.
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return dense_parts(torch._C._functorch.get_unwrapped(tensor))
    if tensor.is_meta:
        return []
    refuse_capture(tensor)
    if tensor.is_nested:
        return [part.contiguous() for part in tensor.detach().unbind()]
    if tensor.is_mkldnn:
        return [tensor.detach().to_dense()]
    if tensor.layout is not torch.strided:
        # `indices()` would need `coalesce()`, which sums duplicates: new arithmetic that could itself vary.
        coo = tensor.detach() if tensor.is_sparse else tensor.detach().to_sparse_coo()
        return [coo._indices().contiguous(), coo._values().contiguous()]
    if tensor.is_quantized:
        return [tensor.dequantize().contiguous()]
    # FSDP frees the memory under a parameter and keeps its shape. A tracer's fake tensor has never had any.
    if (storage := tensor.untyped_storage()).nbytes() == 0 or storage.device.type == "meta":
        return [] if (shard := shards.weights(tensor)) is None else dense_parts(shard)
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return [tensor]
    return [tensor.detach().resolve_conj().resolve_neg().contiguous()]


def _ordinary_address(tensor: Tensor) -> int:
    """Where a plain tensor lies that starts its own memory, else 0. Most do, and each question costs time."""
    try:
        if tensor.dtype in _ORDINARY_TYPES and tensor.is_contiguous() and not tensor.storage_offset():
            return 0 if tensor.is_nested else int(tensor.data_ptr())
    except RuntimeError:  # sparse or wrapped
        pass
    return 0


def digests(tensors: Sequence[Tensor | None], *, as_on_device: bool = False) -> list[int]:
    results: list[int] = []
    waiting: dict[torch.device, list[tuple[int, Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        digest = 0
        if tensor is not None:
            if shards.masters and id(tensor) in shards.masters:  # a rounded weight can hide a difference for long
                address, parts = 0, [*dense_parts(tensor), shards.masters[id(tensor)]]
            else:
                address = _ordinary_address(tensor) if type(tensor) in PLAIN_TYPES else 0
                parts = [tensor] if address else dense_parts(tensor)
            for part in parts:
                digest = hashing.describe(part.dtype, part.shape) ^ (digest * 3 & hashing.MASK)
                if part.is_cpu and not as_on_device:
                    digest = hashing.host_digest(address or part.data_ptr(), part.nbytes, digest)
                else:
                    waiting.setdefault(part.device, []).append((index, part))
        results.append(digest)
    for entries in waiting.values():
        refuse_capture(entries[0][1])
        for (index, _), sums in zip(entries, device_hash.summed([part for _, part in entries]), strict=True):
            results[index] = hashing.mix_rows(results[index], *sums)
    return results


def _floating(tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = (part.detach() for tensor in tensors for part in dense_parts(tensor))
    return [part for part in parts if part.is_floating_point() and part.element_size() > 1 and part.numel()]


def all_finite(tensors: Sequence[Tensor]) -> bool:
    return all(bool(part.isfinite().all()) for part in _floating(tensors))


def has_nan(tensors: Sequence[Tensor]) -> bool:
    # `max` passes a NaN on, and reads memory many times faster than `isnan().any()`.
    return any(bool(part.max().isnan()) for part in _floating(tensors))


def scalar(tensor: Tensor) -> float | None:
    part = tensor if type(tensor) is torch.Tensor and tensor.is_cpu else next(iter(_floating([tensor])), None)
    return float(part.item()) if part is not None and part.numel() == 1 and part.is_floating_point() else None


def real_parts(tensor: Tensor) -> list[Tensor]:
    """The floating-point values of a tensor of any kind. A complex number counts as two."""
    parts = (part.detach() for part in dense_parts(tensor))
    real = (torch.view_as_real(part) if part.is_complex() else part for part in parts)
    return [part for part in real if part.is_floating_point() and part.numel()]
