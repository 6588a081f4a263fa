"""Read torch's autograd graph: its nodes, the targets that its losses saved, and its ops that vary on a GPU."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from samerun.frameworks import nesting
from samerun.frameworks.protocols import Tensor
from samerun.frameworks.torch.fingerprint import is_tensor

_LOSS_NODES = 16
"""How far from the loss to look for targets."""

# From the documentation of `torch.use_deterministic_algorithms` and `scaled_dot_product_attention`. This list only
# feeds a note: findings come from replay.
_GPU_HAZARDS = {
    "AdaptiveAvgPool": "adaptive average pooling",
    "AdaptiveMaxPool2D": "adaptive max pooling",
    "AvgPool3D": "3-D average pooling",
    "Convolution": "convolution",
    "CtcLoss": "CTC loss",
    "Cumsum": "cumsum",
    "FractionalMaxPool": "fractional max pooling",
    "Gather": "gather",
    "GridSampler": "grid_sample",
    "IndexAdd": "index_add",
    "IndexCopy": "index_copy",
    "IndexPut": "index_put",
    "IndexSelect": "index_select",
    "MaxPool3D": "3-D max pooling",
    "MaxUnpool": "max unpooling",
    "NllLoss2D": "2-D NLL loss",
    "Put": "put",
    "ReflectionPad": "reflection padding",
    "ReplicationPad": "replication padding",
    "ScaledDotProduct": "scaled_dot_product_attention",
    "Scatter": "scatter",
    "UpsampleBicubic": "interpolate",
    "UpsampleBilinear": "interpolate",
    "UpsampleLinear": "interpolate",
    "UpsampleTrilinear": "interpolate",
}


def nodes(losses: object) -> Iterator[Any]:
    """The autograd graph, nearest to the losses first."""
    queue = [loss.grad_fn for loss in nesting.find(losses, is_tensor) if loss.grad_fn is not None]
    seen = set(queue)
    for node in queue:
        yield node
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                queue.append(parent)


def leaves(losses: object) -> list[Tensor]:
    return [node.variable for node in nodes(losses) if node.__class__.__name__ == "AccumulateGrad"]


@functools.cache
def _target_name(node_type: type) -> str | None:
    return next((name for name in ("target", "targets") if hasattr(node_type, f"_raw_saved_{name}")), None)


def saved_targets(losses: object) -> list[Tensor]:
    """The targets that loss kernels saved for their backward pass. Wrapping the losses would break TorchScript."""
    targets = []
    for node in itertools.islice(nodes(losses), _LOSS_NODES):
        if name := _target_name(node.__class__):
            saved = getattr(node, f"_raw_saved_{name}")
            # Unpacking through a hook would run a checkpointed region once more.
            if getattr(saved, "unpack_hook", None) is None:
                with contextlib.suppress(RuntimeError):  # freed or overwritten: the backward pass will say so
                    targets.append(getattr(node, f"_saved_{name}"))
    return targets


def gpu_hazards(losses: Sequence[Tensor]) -> list[str]:
    names = {node.name() for node in nodes(losses)}
    return sorted({op for prefix, op in _GPU_HAZARDS.items() if any(name.startswith(prefix) for name in names)})
