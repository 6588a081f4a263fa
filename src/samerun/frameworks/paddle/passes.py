"""Tell which tensors each backward pass in Paddle gives gradients to.

Its graph does not lead to its leaves, so the tensors that are made to learn are noted as they appear.
"""

from __future__ import annotations

import weakref
from typing import Any

import paddle

from samerun.frameworks import nesting
from samerun.frameworks.births import after_init
from samerun.frameworks.paddle.fingerprint import is_tensor
from samerun.frameworks.paddle.hooks import nodes
from samerun.frameworks.position import here
from samerun.frameworks.protocols import PassFollower, Tensor
from samerun.patching import Function, replace
from samerun.record.resuming import Role

_learning: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def leaves(losses: object) -> list[Tensor]:
    reached = {node.node_ptr() for node in nodes(nesting.find(losses, is_tensor))}
    alive = ((each, each.grad_fn) for each in list(_learning.values()) if each.is_leaf and not each.stop_gradient)
    return [tensor for tensor, node in alive if node is not None and node.node_ptr() in reached]


def targets(losses: object) -> list[Tensor]:
    return []


def _note_learners() -> None:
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


def follow(follower: PassFollower) -> None:
    def accumulating(original: Function) -> Function:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if here.differentiating:
                return original(tensors, *args, **kwargs)
            follower.before_pass(tensors, None)
            result = original(tensors, *args, **kwargs)
            follower.after_pass(None)
            return result

        return backward

    def returning(original: Function) -> Function:
        def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_forward = kwargs.get("create_graph", args[2:3] == (True,))  # as in a gradient penalty
            if is_forward or here.differentiating or not paddle.in_dynamic_mode():
                return original(outputs, inputs, *args, **kwargs)
            follower.before_pass(outputs, nesting.find(inputs, is_tensor))
            gradients = original(outputs, inputs, *args, **kwargs)
            follower.after_pass(gradients)
            return gradients

        return grad

    _note_learners()
    replace(paddle.Tensor, "backward", accumulating)
    replace(paddle.autograd, "backward", accumulating)
    for owner in (paddle, paddle.autograd):
        replace(owner, "grad", returning)
    after_init(paddle.optimizer.Optimizer, lambda _, built: follower.optimizer_built(built), Role.OPTIMIZER)
