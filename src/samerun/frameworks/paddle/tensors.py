"""Read, write and combine Paddle tensors and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy
import paddle

from samerun.frameworks.backend import Array, bfloat16
from samerun.frameworks.paddle import state
from samerun.frameworks.protocols import Module, Tensor

STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")
"""Batch norm and spectral norm keep these among the parameters."""


def holds_shards(model: Module) -> bool:
    return False


def named_state(model: Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if not value.is_sparse()}


def sparse_parts(model: Module) -> dict[str, Tensor]:
    return {
        f"{name}.{part}": getattr(value, part)()
        for name, value in model.state_dict().items()
        if value.is_sparse()
        for part in (("indices", "values") if value.is_sparse_coo() else ("crows", "cols", "values"))
    }


def statistics(model: Module) -> dict[str, Tensor]:
    parameters = set(map(id, model.parameters()))
    return {
        name: value
        for name, value in named_state(model).items()
        if id(value) not in parameters or (value.stop_gradient and name.endswith(STATISTICS))
    }


def to_numpy(tensor: Tensor) -> Array:
    array = tensor.numpy()
    return array.view(bfloat16()) if tensor.dtype == paddle.bfloat16 else array


def from_numpy(array: Array, like: Tensor | None = None) -> Tensor:
    array = numpy.require(array, requirements="C")
    if array.dtype.name == "bfloat16":
        array = array.view(numpy.uint16)  # which Paddle takes to mean bfloat16
    return paddle.to_tensor(array, place=paddle.CPUPlace() if like is None else like.place)


def assign(tensor: Tensor, values: Array | Tensor) -> None:
    if not isinstance(values, paddle.Tensor):
        values = from_numpy(values, tensor)
    tensor.copy_(values.detach().astype(tensor.dtype), True)


def copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().astype("float32") if tensor.element_size() < 4 else copy(tensor)


def to_host(tensor: Tensor) -> Tensor:
    return copy(tensor) if tensor.place.is_cpu_place() else tensor.detach().cpu()


def _values(tensor: Tensor) -> Tensor:
    """A sparse embedding's gradient has no public way to its values. These are in the same memory."""
    return tensor._get_tensor_from_selected_rows() if tensor.is_selected_rows() else tensor


def full(like: Tensor, size: int, value: float | None) -> Tensor:
    if value is None:
        return paddle.empty([size], like.dtype)
    return from_numpy(numpy.full(size, value), like).astype(like.dtype)  # `paddle.full` drops the sign of -0.0


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return paddle.concat([tensor.reshape([-1]) for tensor in tensors])


def times(tensor: Tensor, factor: float) -> Tensor:
    return tensor.contiguous() * factor


def scale(tensors: Sequence[Tensor], factor: float) -> None:
    for tensor in tensors:
        _values(tensor).detach().scale_(factor)


def clamp(tensors: Sequence[Tensor], limit: float) -> None:
    for tensor in tensors:
        _values(tensor).detach().clip_(-limit, limit)


def norms(tensors: Sequence[Tensor]) -> list[float]:
    flat = (_values(tensor).detach().reshape([-1]) for tensor in tensors)
    wide = (values.astype("float32") if values.element_size() < 4 else values for values in flat)
    squares = [paddle.matmul(values, values).astype("float64") for values in wide]
    values: list[float] = paddle.stack(squares).sqrt().tolist() if squares else []
    return values


def take_gradient(parameter: Tensor) -> Tensor | None:
    gradient = state.gradient(parameter)
    if gradient is None:
        return None
    if gradient.is_selected_rows():
        rows = paddle.to_tensor(gradient.rows(), "int64")
        gradient = paddle.index_add(paddle.zeros(parameter.shape, parameter.dtype), rows, 0, _values(gradient))
    else:
        gradient = copy(gradient)  # clearing frees the memory even under a detached tensor
    parameter.clear_gradient(False)
    return gradient


def take_rows(parameter: Tensor) -> tuple[Array, Array] | None:
    """Paddle copies an array that becomes a tensor, so the update would need a pass over the whole table anyway."""
    return None


def set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    if gradient is None:
        parameter.clear_gradient(False)
    else:
        # Assigning to `grad` fails where the last gradient was sparse.
        parameter._copy_gradient_from(gradient)


def track(tensor: Tensor) -> None:
    tensor.stop_gradient = False


def backward(outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None = None) -> None:
    paddle.autograd.backward(list(outputs), None if gradients is None else list(gradients))
