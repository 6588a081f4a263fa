"""Digests of Paddle tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy
import paddle

from samerun.frameworks import hashing
from samerun.frameworks.protocols import Tensor

_FLOATING = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64)


def is_tensor(value: object) -> bool:
    return isinstance(value, paddle.Tensor)


def has_shape(tensor: Tensor) -> bool:
    return True


def is_floating(tensor: Tensor) -> bool:
    return tensor.dtype in (*_FLOATING, paddle.complex64, paddle.complex128)


def is_byte_string(tensor: Tensor) -> bool:
    return tensor.dtype == paddle.uint8 and len(tensor.shape) == 1


def from_array(array: Any) -> Tensor:
    return paddle.to_tensor(array.astype(array.dtype.name, order="C"), place=paddle.CPUPlace())


def hash_name(tensor: Tensor) -> str:
    return hashing.DEVICE_HASH if tensor.place.is_gpu_place() else hashing.HOST_HASH


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    """Plain contiguous tensors that together hold the values of a tensor of any kind."""
    if not tensor._is_initialized():  # no public method tells, and reading such a tensor crashes
        return []
    if tensor.is_selected_rows():  # the gradient of a sparse embedding
        return [paddle.to_tensor(tensor.rows(), "int64"), tensor._get_tensor_from_selected_rows()]
    if tensor.is_sparse():
        indices = [tensor.indices()] if tensor.is_sparse_coo() else [tensor.crows(), tensor.cols()]
        return [*indices, tensor.detach().values()]
    if tensor.is_dist():
        return _dense_parts(tensor._local_value())
    if not tensor.place.is_cpu_place() and not tensor.place.is_gpu_place():
        tensor = tensor.detach().cpu()
    # In Paddle 2.6 `contiguous` changes the tensor that it is called on, so it gets a detached one.
    return [tensor if tensor.is_contiguous() else tensor.detach().contiguous()]


@functools.cache
def _weights(gpu: int | None) -> Tensor:
    return paddle.to_tensor(hashing.row_weights(), place=paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu))


def _device_sums(part: Tensor) -> list[Tensor]:
    if 0 in part.shape:
        return []
    # `view` ignores the offset of a slice, so it gets a copy.
    words = part.detach().clone().reshape([-1])
    if words.dtype not in (paddle.bool, paddle.uint8, paddle.int8, paddle.int16, paddle.int32):
        words = words.view("int16" if part.element_size() == 2 else "int32")
    weights = _weights(part.place.gpu_device_id() if part.place.is_gpu_place() else None)
    return hashing.row_sums(words, words.shape[0], weights, lambda block: block.astype("int64"))


def digests(tensors: Sequence[Tensor | None], *, as_on_device: bool = False) -> list[int]:
    results: list[int] = []
    waiting: list[tuple[int, Tensor]] = []
    for index, tensor in enumerate(tensors):
        digest = 0
        for part in _dense_parts(tensor) if tensor is not None else ():
            digest = hashing.describe(part.dtype.name, tuple(part.shape)) ^ (digest * 3 & hashing.MASK)
            if part.place.is_cpu_place() and not as_on_device:
                digest = hashing.host_digest(part.data_ptr(), int(part.size) * part.element_size(), digest)
            else:
                waiting.extend((index, sums) for sums in _device_sums(part))
        results.append(digest)
    if waiting:
        # One transfer, since each one waits for the device.
        values, start = paddle.concat([sums for _, sums in waiting]).tolist(), 0
        for index, sums in waiting:
            results[index] = hashing.mix(results[index], values[start : start + sums.shape[0]])
            start += sums.shape[0]
    return results


def floating(tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = (part for tensor in tensors for part in _dense_parts(tensor))
    return [part.detach() for part in parts if part.dtype in _FLOATING and 0 not in part.shape]


def host_values(part: Tensor) -> Any:
    # Through numpy, since the CPU lacks most kernels for half types. bfloat16 arrives as its raw bits.
    values = part.numpy()
    return (values.astype(numpy.uint32) << 16).view(numpy.float32) if values.dtype == numpy.uint16 else values


def all_finite(tensors: Sequence[Tensor]) -> bool:
    return all(numpy.isfinite(host_values(part)).all() for part in floating(tensors))


def has_nan(tensors: Sequence[Tensor]) -> bool:
    return any(
        bool(paddle.isnan(part).any() if part.place.is_gpu_place() else numpy.isnan(host_values(part)).any())
        for part in floating(tensors)
    )


def scalar(tensor: Tensor) -> float | None:
    parts = floating([tensor])
    return float(host_values(parts[0]).item()) if len(parts) == 1 and int(parts[0].size) == 1 else None
