"""Read, write and combine torch tensors and their gradients."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy
import torch

from samerun.frameworks.backend import Array, bfloat16
from samerun.frameworks.protocols import Module, Tensor


def holds_shards(model: Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in model.modules())


def _own_shards(model: Module) -> dict[str, Tensor]:
    """What a state dict would hold without its hooks. Only a private set tells which buffers it leaves out."""
    held = dict(model.named_parameters())
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                held[name] = buffer
    return {name.replace("_fsdp_wrapped_module.", ""): tensor for name, tensor in held.items()}


def named_state(model: Module) -> dict[str, Tensor]:
    # FSDP1's state dict gathers copies of all weights from all ranks.
    state = _own_shards(model) if holds_shards(model) else model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if torch.is_tensor(value) and value.layout is torch.strided}


def _parts(tensor: Tensor) -> dict[str, Tensor]:
    if tensor.is_sparse:  # the public methods need a coalesced tensor
        return {"indices": tensor._indices(), "values": tensor._values()}
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    names = ("crow_indices", "col_indices", "values") if by_row else ("ccol_indices", "row_indices", "values")
    return {name: getattr(tensor, name)() for name in names}


def sparse_parts(model: Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True).items()
    sparse = ((name, value) for name, value in state if torch.is_tensor(value) and "sparse" in str(value.layout))
    return {f"{name}.{part}": dense for name, value in sparse for part, dense in _parts(value.detach()).items()}


def statistics(model: Module) -> dict[str, Tensor]:
    return {name: value for name, value in named_state(model).items() if not isinstance(value, torch.nn.Parameter)}


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu().resolve_conj()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16())
    return tensor.numpy()


def from_numpy(array: Array, like: Tensor | None = None) -> Tensor:
    array = numpy.require(array, requirements=["C", "W"])
    if array.dtype.name == "bfloat16":
        tensor = torch.from_numpy(array.view(numpy.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    return tensor if like is None else tensor.to(like.device)


def assign(tensor: Tensor, values: Array | Tensor) -> None:
    # Through `data`, so that a graph which saved the tensor does not refuse its backward pass.
    _local(tensor.data).copy_(_local(values.detach()) if torch.is_tensor(values) else from_numpy(values))


def copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.element_size() < 4 else copy(tensor)


def to_host(tensor: Tensor) -> Tensor:
    return _local(tensor.detach()).to("cpu", copy=True)


def _local(tensor: Tensor) -> Tensor:
    """The values that this process holds, as a dense tensor in the same memory."""
    if hasattr(tensor, "to_local"):  # a DTensor
        return tensor.to_local()
    if tensor.is_sparse:
        # The public `values()` needs a coalesced tensor, and coalescing would change the order of the update's sums.
        return tensor._values()
    return tensor


def full(like: Tensor, size: int, value: float | None) -> Tensor:
    return like.new_empty(size) if value is None else like.new_full([size], value)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def times(tensor: Tensor, factor: float) -> Tensor:
    product = tensor.contiguous() * factor
    # A complex sum's signs of zero depend on who added it up. This makes them all positive.
    return product + 0 if product.is_complex() else product


def scale(tensors: Sequence[Tensor], factor: float) -> None:
    for tensor in tensors:
        _local(tensor).mul_(factor)


def clamp(tensors: Sequence[Tensor], limit: float) -> None:
    for tensor in tensors:
        _local(tensor).clamp_(-limit, limit)


def _square(tensor: Tensor) -> Tensor:
    values = _local(tensor.coalesce() if tensor.is_sparse else tensor)
    values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    if values.element_size() < 4:
        values = values.float()
    return torch.dot(values, values)  # on a CPU, several times faster than `vector_norm`


def norms(tensors: Sequence[Tensor]) -> list[float]:
    if not (squares := [_square(tensor) for tensor in tensors]):
        return []
    # They are widened on the host, since Apple's GPUs have no float64.
    values: list[float] = torch.stack([each.to(squares[0].device) for each in squares]).cpu().double().sqrt().tolist()
    return values


def take_gradient(parameter: Tensor) -> Tensor | None:
    gradient, parameter.grad = parameter.grad, None
    return gradient if gradient is None else gradient.to_dense()


def take_rows(parameter: Tensor) -> tuple[Array, Array] | None:
    gradient = parameter.grad
    if gradient is None or not (gradient.is_sparse and gradient.is_cpu and gradient.dtype is torch.float32):
        return None
    if gradient.sparse_dim() != 1:
        return None
    gradient, parameter.grad = gradient.coalesce(), None
    return gradient.indices()[0].numpy(), gradient.values().numpy()


def set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and not parameter.is_contiguous():  # fused optimizers need the same layout
        gradient = torch.empty_like(parameter).copy_(gradient)
    parameter.grad = gradient


def track(tensor: Tensor) -> None:
    tensor.requires_grad_()


def backward(outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None = None) -> None:
    torch.autograd.backward(outputs, gradients)
