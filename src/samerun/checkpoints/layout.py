"""How torch and Paddle name and lay out the same weights."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy

from samerun.checkpoints.stored import Array, Shape, Stored

PADDLE_LEAVES = {"running_mean": "_mean", "running_var": "_variance"}
"""Paddle's names for batch norm's statistics, by torch's name."""
COUNTER = "num_batches_tracked"
"""torch's batch norm has it, and Paddle's does not."""
PROJECTIONS = ("q_proj", "k_proj", "v_proj")
"""Paddle's attention has three, and torch's has them stacked as `in_proj_weight` and `in_proj_bias`."""
LINEAR, EMBEDDING = "linear", "embedding"
"""A Linear's weight is [out, in] in torch and [in, out] in Paddle. Every other matrix lies the same in both."""

_SYNONYMS = {
    **{paddle: torch for torch, paddle in PADDLE_LEAVES.items()},
    "gamma": "weight",
    "beta": "bias",  # LayerNorm, as BERT's first checkpoints name it
    "scale": "weight",
    "_weight": "weight",  # Paddle's InstanceNorm and PReLU
}
_WRAPPERS = re.compile(
    r"^(?:(?:module|_layers|_orig_mod)\.)+|(?<=\.)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_PADDLE_CELL = re.compile(r"(.*\.)?([0-9]+)\.cell(_fw|_bw)?\.((?:weight|bias)_[ih]h)")
_TORCH_CELL = re.compile(r"(.*\.)?((?:weight|bias)_[ih]h)_l([0-9]+)(_reverse)?")
GENERATED = re.compile(r"(.+)_([0-9]{1,9})\.([wb]_[0-9]+)")
"""`linear_0.w_0`: a kind of layer, its number in the whole process, and the parameter."""


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, Stored]
    layout: str | None
    """`torch` or `paddle`. None where nothing tells."""
    ordered: bool = True

    @functools.cached_property
    def has_other_dense_layers(self) -> bool:
        """GPT-2's Conv1D is a Linear that lies as Paddle's does, in torch. Then a square weight may be either."""
        other = "paddle" if self.layout == "torch" else "torch"
        return any(_layout_by_bias(name, self.tensors) == other for name in self.tensors)

    def is_linear(self, name: str) -> bool | None:
        """Whether the other framework has this tensor transposed. None where the weights alone do not tell."""
        tensor = self.tensors[name]
        if len(tensor.shape) != 2:
            return False
        generated = GENERATED.fullmatch(tensor.internal or "")
        if (layer := tensor.layer or (generated and generated[1])) in (LINEAR, EMBEDDING):
            return layer == LINEAR
        if (leaf := split(name)[1]) == "in_proj_weight" or leaf.removesuffix("_weight") in PROJECTIONS:
            return True
        if leaf not in ("weight", "weight_v", "weight_orig") and tensor.internal != name:
            return False
        if by_bias := _layout_by_bias(name, self.tensors):
            return by_bias == self.layout
        square_with_bias = _bias_length(name, self.tensors) == tensor.shape[0] == tensor.shape[1]
        return True if square_with_bias and not self.has_other_dense_layers else None


def split(name: str) -> tuple[str, str]:
    """The layer, with its final dot, and the leaf."""
    layer, dot, leaf = name.rpartition(".")
    return layer + dot, leaf


def _bias_length(name: str, tensors: Mapping[str, Stored]) -> int | None:
    bias = tensors.get(split(name)[0] + "bias")
    return bias.shape[0] if bias is not None and len(bias.shape) == 1 else None


def _layout_by_bias(name: str, tensors: Mapping[str, Stored]) -> str | None:
    shape = tensors[name].shape
    if len(shape) != 2 or shape[0] == shape[1] or not split(name)[1].startswith("weight"):
        return None
    return {shape[0]: "torch", shape[1]: "paddle"}.get(_bias_length(name, tensors) or -1)


def told_by(tensors: Mapping[str, Stored]) -> str | None:
    """The layout that names and shapes show, for a file that does not state its own."""
    leaves = {split(name)[1] for name in tensors}
    if "_variance" in leaves or "running_var" in leaves:
        return "paddle" if "_variance" in leaves else "torch"
    votes = {_layout_by_bias(name, tensors) for name in tensors} - {None}
    return "torch" if "torch" in votes else votes.pop() if votes else None


def unwrapped(name: str) -> str:
    """The name without the parts that DataParallel, DDP, FSDP and `torch.compile` add."""
    return _WRAPPERS.sub("", name)


def wrapper(names: Mapping[str, Stored]) -> str | None:
    """The wrappers' prefix, if all names have it."""
    prefixes = {found[0] if (found := _WRAPPERS.match(name)) else None for name in names}
    return prefixes.pop() if len(prefixes) == 1 else None


def flat_cell_name(name: str) -> str | None:
    """Paddle lists each recurrent weight twice. From `lstm.0.cell_bw.weight_ih`, the name that torch shares."""
    found = _PADDLE_CELL.fullmatch(name)
    return found and f"{found[1] or ''}{found[4]}_l{found[2]}{'_reverse' if found[3] == '_bw' else ''}"


def nested_cell_name(name: str, names: Mapping[str, object]) -> str | None:
    """The reverse of `flat_cell_name`."""
    if not (found := _TORCH_CELL.fullmatch(name)):
        return None
    direction = "_bw" if found[4] else "_fw" if f"{name}_reverse" in names else ""
    return f"{found[1] or ''}{found[3]}.cell{direction}.{found[2]}"


def common_names(names: Mapping[str, object]) -> dict[str, str]:
    """For each name, one that is the same in both frameworks and under any wrapper."""
    common = {}
    for name in names:
        layer, leaf = split(name)
        if (flat := flat_cell_name(name)) and flat in names:
            layer, leaf = split(flat)
        elif leaf in _SYNONYMS and layer + _SYNONYMS[leaf] not in names:
            leaf = _SYNONYMS[leaf]
        common[name] = re.sub(r"\bmultihead_attn\.", "cross_attn.", unwrapped(layer + leaf))
    clashes = collections.Counter(common[name] for name in names if flat_cell_name(name) not in names)
    return {name: name if clashes[shared] > 1 else shared for name, shared in common.items()}


def is_buffer(name: str, tensor: Stored) -> bool:
    """Whether a tensor is a buffer and not a parameter, as far as its names and dtype show."""
    if split(name)[1] in (*PADDLE_LEAVES, *PADDLE_LEAVES.values(), COUNTER):
        return True
    if "float" not in tensor.dtype and "complex" not in tensor.dtype:
        return True
    return (tensor.internal or "").startswith(("eager_tmp", "generated_tensor", "generated_var", "_generated_var"))


@dataclass(frozen=True)
class Route:
    """How a tensor is made from those of another checkpoint. It serves for a weight and for its moments alike."""

    sources: tuple[str, ...]
    """The tensors that it is made from. If there are several, each is transposed first, and then they are stacked."""
    third: int | None = None
    transposed: bool = False
    reshaped: Shape | None = None

    def carry(self, tensors: Mapping[str, Stored]) -> Stored:
        parts = [tensors[name] for name in self.sources]
        if self == Route(self.sources[:1]):
            return parts[0]
        shape = parts[0].shape
        rows = slice(None)
        if self.third is not None:
            shape = (shape[0] // 3, *shape[1:])
            rows = slice(self.third * shape[0], (self.third + 1) * shape[0])
        shape = shape[::-1] if self.transposed else shape
        shape = (shape[0] * len(parts), *shape[1:]) if len(parts) > 1 else shape
        shape = shape if self.reshaped is None else self.reshaped

        def read() -> Array:
            arrays = [part.read() if self.third is None else part.read()[rows] for part in parts]
            arrays = [array.T for array in arrays] if self.transposed else arrays
            return (numpy.concatenate(arrays) if len(arrays) > 1 else arrays[0]).reshape(shape)

        place = parts[0].place and (parts[0].place, self.third, self.transposed, len(parts))
        return Stored(parts[0].dtype, shape, read, place=place)


def attention_routes(tensors: Mapping[str, Stored]) -> dict[str, Route]:
    """The other framework's form of each attention layer's projections, by name, before any transposition."""
    routes = {}
    for name, tensor in tensors.items():
        layer, leaf = split(name)
        if leaf in ("in_proj_weight", "in_proj_bias") and tensor.shape and tensor.shape[0] % 3 == 0:
            for third, projection in enumerate(PROJECTIONS):
                routes[f"{layer}{projection}.{leaf.removeprefix('in_proj_')}"] = Route((name,), third)
        elif leaf.removesuffix("_weight") in PROJECTIONS:  # torch's form where keys and values have other widths
            routes[f"{layer}{leaf.removesuffix('_weight')}.weight"] = Route((name,))
        elif split(layer[:-1])[1] == PROJECTIONS[0] and leaf in ("weight", "bias") and tensor.shape:
            attention = split(layer[:-1])[0]
            three = tuple(f"{attention}{projection}.{leaf}" for projection in PROJECTIONS)
            if not all(one in tensors for one in three):
                continue
            if all(tensors[one].shape == tensor.shape for one in three):
                routes[f"{attention}in_proj_{leaf}"] = Route(three)
            elif leaf == "weight":
                routes |= {f"{one.removesuffix('.weight')}_weight": Route((one,)) for one in three}
    return routes
