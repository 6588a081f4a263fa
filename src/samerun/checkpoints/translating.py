"""Name and lay out weights for the other framework, from the file alone."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Hashable, Mapping

from samerun.checkpoints import layout
from samerun.checkpoints.layout import Route, Weights
from samerun.checkpoints.stored import Stored

_TORCH_LEAVES = {**{paddle: torch for torch, paddle in layout.PADDLE_LEAVES.items()}, "_weight": "weight"}
_CELLS = {1: "simple_rnn_cell", 3: "gru_cell", 4: "lstm_cell"}
"""Paddle's name for a recurrent cell, by its number of gates."""


def unsure(weights: Weights) -> list[str]:
    """The matrices that may be a Linear's, which is transposed, or an Embedding's, which is not."""
    return [name for name in weights.tensors if weights.is_linear(name) is None]


def routes_to(weights: Weights, to: str) -> dict[str, Route]:
    """The route to each tensor, keyed by the name that framework `to` gives it."""
    tensors = weights.tensors
    attention: dict[str, dict[str, Route]] = collections.defaultdict(dict)
    for name, route in layout.attention_routes(tensors).items():
        if _is_own_attention(name, tensors, to):
            attention[route.sources[0]][_attention_name(name, tensors, to)] = route
    absorbed = {source for each in attention.values() for route in each.values() for source in route.sources}
    routes = {}
    for name in tensors:
        if name in absorbed:
            routes.update(attention[name])
        elif new := _paddle_name(name) if to == "paddle" else _torch_name(name, tensors):
            routes[_attention_name(new, tensors, to)] = Route((name,))
    if to == "paddle":
        routes |= {nested: routes[name] for name in routes if (nested := layout.nested_cell_name(name, tensors))}
    return {
        name: dataclasses.replace(route, transposed=bool(weights.is_linear(route.sources[0])))
        for name, route in routes.items()
    }


def _is_own_attention(name: str, tensors: Mapping[str, Stored], to: str) -> bool:
    """Whether a route of `attention_routes` leads to the attention layer of `to` itself."""
    layer, leaf = layout.split(name)
    if to == "paddle":
        return leaf in ("weight", "bias")
    return leaf not in ("weight", "bias") and f"{layer}out_proj.weight" in tensors


def _attention_name(name: str, tensors: Mapping[str, Stored], to: str) -> str:
    """The two frameworks' TransformerDecoderLayer differ in one name."""
    ours, theirs = ("multihead_attn", "cross_attn") if to == "paddle" else ("cross_attn", "multihead_attn")
    found = re.match(rf"(.*\.)?{ours}\.", name)
    in_decoder = found and f"{found[1] or ''}norm3.weight" in tensors and f"{found[1] or ''}linear1.weight" in tensors
    return f"{found[1] or ''}{theirs}.{name[found.end() :]}" if found and in_decoder else name


def _paddle_name(name: str) -> str | None:
    layer, leaf = layout.split(name)
    return None if leaf == layout.COUNTER else layer + layout.PADDLE_LEAVES.get(leaf, leaf)


def _torch_name(name: str, tensors: Mapping[str, Stored]) -> str | None:
    layer, leaf = layout.split(name)
    if layout.flat_cell_name(name) in tensors:
        return None
    if leaf == "scale" and (tensors[name].internal or "").startswith("instance_norm"):
        return f"{layer}weight"
    return layer + _TORCH_LEAVES.get(leaf, leaf)


def _kind(leaves: Mapping[str, Stored], linear: bool | None, axes: int) -> str:
    """Paddle's word for the class of a layer. `axes` is the number of spatial axes that the layer before leaves."""
    weight, bias = leaves.get("weight"), leaves.get("bias")
    if "_mean" in leaves:
        return f"batch_norm{max(axes, 1)}d"
    if weight is None:
        return "create_parameter"
    if len(weight.shape) > 2:
        transposed = bias is not None and bias.shape != weight.shape[:1]
        return f"conv{len(weight.shape) - 2}d" + ("_transpose" if transposed else "")
    if len(weight.shape) == 2:
        return layout.LINEAR if linear else layout.EMBEDDING
    return "group_norm" if axes else "layer_norm"


def _layers(tensors: Mapping[str, Stored]) -> dict[tuple[str, str], dict[str, str]]:
    """Each layer's names by leaf. A recurrent layer counts once for each of its cells."""
    layers: dict[tuple[str, str], dict[str, str]] = {}
    for name in tensors:
        layer, leaf = layout.split(name)
        cell = re.fullmatch(r"((?:weight|bias)_[ih]h)(_l[0-9]+(?:_reverse)?)?", leaf)
        layers.setdefault((layer, (cell[2] or "") if cell else ""), {})[cell[1] if cell else leaf] = name
    return layers


def with_internal_names(tensors: Mapping[str, Stored], linear: Mapping[str, bool]) -> dict[str, Stored]:
    """Name Paddle's tensors as Paddle would, were this the first model that the process builds, in this order."""
    counts: collections.Counter[str] = collections.Counter()
    given: dict[Hashable, str] = {}
    axes = 0
    for names in _layers(
        {name: t for name, t in tensors.items() if layout.flat_cell_name(name) not in tensors}
    ).values():
        leaves = {leaf: tensors[name] for leaf, name in names.items()}
        if (hidden := leaves.get("weight_hh")) and len(hidden.shape) == 2 and hidden.count:
            kind = _CELLS.get(hidden.shape[0] // hidden.shape[1], "rnn_cell")
        else:
            kind = _kind(leaves, linear.get(names.get("weight", "")), axes)
        if "weight" in leaves and len(leaves["weight"].shape) > 1:
            axes = len(leaves["weight"].shape) - 2
        used: collections.Counter[str] = collections.Counter()
        for leaf, name in names.items():
            letter = "b" if leaf.startswith("bias") else "w"
            given.setdefault(tensors[name].place or name, f"{kind}_{counts[kind]}.{letter}_{used[letter]}")
            used[letter] += 1
        counts[kind] += 1

    def internal(name: str) -> str:
        flat = layout.flat_cell_name(name)
        name = flat if flat and flat in tensors else name
        return given[tensors[name].place or name]

    return {name: dataclasses.replace(t, internal=internal(name), place=internal(name)) for name, t in tensors.items()}
