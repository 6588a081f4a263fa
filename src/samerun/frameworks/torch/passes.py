"""Tell which tensors each backward pass in torch gives gradients to."""

from __future__ import annotations

from typing import Any

import torch

from samerun.frameworks import nesting
from samerun.frameworks.protocols import PassFollower, Tensor
from samerun.frameworks.torch.compiler import eagerly, uncompiled
from samerun.frameworks.torch.fingerprint import is_tensor
from samerun.frameworks.torch.graphs import nodes, saved_targets
from samerun.frameworks.torch.hooks import in_backward
from samerun.patching import Function, replace, replace_for_user

_is_compiling = torch.compiler.is_compiling


def leaves(losses: object) -> list[Tensor]:
    return [node.variable for node in nodes(losses) if node.__class__.__name__ == "AccumulateGrad"]


def targets(losses: object) -> list[Tensor]:
    return saved_targets(losses)


def follow(follower: PassFollower) -> None:
    def accumulating(original: Function) -> Function:
        @uncompiled
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if in_backward():
                return original(tensors, *args, **kwargs)
            eagerly(follower.before_pass, tensors, None)
            result = original(tensors, *args, **kwargs)
            eagerly(follower.after_pass, None)
            return result

        return backward

    def returning(original: Function) -> Function:
        @uncompiled
        def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_forward = kwargs.get("create_graph", args[2:3] == (True,))  # as in a gradient penalty
            # Within torch.func, tensors are wrappers that end with the transform. No public call tells.
            if is_forward or _is_compiling() or in_backward() or torch._C._functorch.peek_interpreter_stack():
                return original(outputs, inputs, *args, **kwargs)
            inputs = inputs if hasattr(inputs, "__len__") or not hasattr(inputs, "__iter__") else tuple(inputs)
            eagerly(follower.before_pass, outputs, eagerly(nesting.find, _listed(inputs), is_tensor))
            gradients = original(outputs, inputs, *args, **kwargs)
            eagerly(follower.after_pass, _listed(gradients))
            return gradients

        return grad

    def announcing(original: Function) -> Function:
        def hook_step(optimizer: Any) -> None:
            follower.optimizer_built(optimizer)
            original(optimizer)

        return hook_step

    replace(torch.autograd, "backward", accumulating)
    replace_for_user(torch.autograd, "grad", returning)
    # An optimizer calls this private method when it is built, and when it is unpickled.
    replace(torch.optim.Optimizer, "_patch_step_function", announcing)


@uncompiled
def _listed(tensors: Any) -> list[Any]:
    if is_tensor(tensors) or not hasattr(tensors, "__iter__"):
        return [tensors]
    return list(tensors.values() if hasattr(tensors, "values") else tensors)
