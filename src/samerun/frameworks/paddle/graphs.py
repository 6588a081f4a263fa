"""Read Paddle's autograd graph: the tensors that it gives gradients to, and its ops that vary on a GPU.

The graph does not lead to its leaves, so the tensors that are made to learn are noted as they appear.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from samerun.frameworks import nesting
from samerun.frameworks.paddle.fingerprint import is_tensor
from samerun.frameworks.protocols import Tensor
from samerun.patching import Function, replace

# From the documentation of FLAGS_cudnn_deterministic and FLAGS_embedding_deterministic. This list only feeds a note:
# findings come from replay.
_GPU_HAZARDS = {"Conv": "convolution", "DepthwiseConv": "convolution", "Pool": "pooling", "Embedding": "embedding"}
_learning: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def nodes(losses: Sequence[Tensor]) -> list[Any]:
    queue = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set()
    for node in queue:
        for parent in node.next_functions:
            if parent is not None and parent.node_ptr() not in seen:
                seen.add(parent.node_ptr())
                queue.append(parent)
    return queue


def gpu_hazards(losses: Sequence[Tensor]) -> list[str]:
    names = {node.name() for node in nodes(losses)}
    return sorted({op for prefix, op in _GPU_HAZARDS.items() if any(name.startswith(prefix) for name in names)})


def leaves(losses: object) -> list[Tensor]:
    reached = {node.node_ptr() for node in nodes(nesting.find(losses, is_tensor))}
    alive = ((each, each.grad_fn) for each in list(_learning.values()) if each.is_leaf and not each.stop_gradient)
    return [tensor for tensor, node in alive if node is not None and node.node_ptr() in reached]


def saved_targets(losses: object) -> list[Tensor] | None:
    return None


def note_learners() -> None:
    flag = paddle.Tensor.stop_gradient

    def set_flag(tensor: Tensor, stop: bool) -> None:
        flag.__set__(tensor, stop)
        if not stop:
            _learning[id(tensor)] = tensor

    def noting(original: Function) -> Function:
        def convert(*args: Any, **kwargs: Any) -> Tensor:
            tensor = original(*args, **kwargs)
            if is_tensor(tensor) and not tensor.stop_gradient:
                _learning[id(tensor)] = tensor
            return tensor

        return convert

    paddle.Tensor.stop_gradient = property(flag.__get__, set_flag, doc=flag.__doc__)
    # `to_tensor` sets the flag in C++. This private function lies behind all of its names.
    replace(paddle.tensor.creation, "_to_tensor_non_static", noting)
