"""A torch device that keeps its values in main memory. Like a GPU, it has an autograd thread of its own."""

import torch
from torch.utils import _pytree, backend_registration


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("other", _Backend())


class _Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="other:0")
        tensor.held = values
        return tensor

    def __tensor_flatten__(self):
        return ["held"], None

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        args, kwargs = _pytree.tree_map_only(cls, lambda tensor: tensor.held, (args, kwargs or {}))
        return _pytree.tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(_context, tensor):
        return tensor.held.clone() if isinstance(tensor, _Away) else _Away(tensor.detach().clone())

    @staticmethod
    def backward(context, gradient):
        return _Move.forward(context, gradient)


move = _Move.apply
"""To the device, or back."""
