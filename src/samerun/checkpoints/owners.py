"""Find the weight that each piece of optimizer state belongs to. Neither framework saves it under the weight's name."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Sequence

from samerun.checkpoints import layout
from samerun.checkpoints.layout import Weights
from samerun.checkpoints.moments import Keys, OptimizerState
from samerun.checkpoints.stored import some
from samerun.errors import CheckpointError

_MOST_GROUPS_PERMUTED = 5
_DEEPEST_SUBMODULE = 16


class UnmatchedState(CheckpointError):
    """The message completes "its optimizer state cannot be matched to the weights: "."""


def parameters(weights: Weights, buffers: Collection[str] = ()) -> list[str]:
    """The names of the parameters, as `model.parameters()` lists them: without buffers, and tied weights once."""
    first: dict[Hashable, str] = {}
    for name, tensor in weights.tensors.items():
        if name not in buffers and not layout.is_buffer(name, tensor):
            first.setdefault(tensor.place or name, name)
    return list(first.values())


def owners(state: OptimizerState, weights: Weights, buffers: Collection[str] = ()) -> dict[str, str]:
    """The weight's name for each key of the state. `buffers` are names that are known to be no parameters."""
    if state.keys is Keys.INTERNAL:
        found = _by_internal_name(state, weights)
    elif state.keys is Keys.NAME:
        found = _by_name(state, weights)
    else:
        found = _by_position(state, weights, parameters(weights, buffers))
    for key, name in found.items():
        if not _fits(state, key, weights, name):
            raise UnmatchedState(
                f"the state of {key} does not have the shape of {name}. They come from different models"
            )
    return found


def _fits(state: OptimizerState, key: str, weights: Weights, name: str) -> bool:
    return state.shape_of(key) in (None, weights.tensors[name].shape)


def _by_name(state: OptimizerState, weights: Weights) -> dict[str, str]:
    names = {layout.unwrapped(name): name for name in weights.tensors}
    keys = dict.fromkeys([*state.slots, *(key for group in state.groups for key in group.members)])
    found, by_ending = {}, {} if all(layout.unwrapped(key) in names for key in keys) else _by_ending(names)
    for key in keys:
        bare = layout.unwrapped(key)
        # The optimizer may have been given the names of a submodule.
        fitting = [bare] if bare in names else by_ending.get(bare, [])
        if len(fitting) == 1:
            found[key] = names[fitting[0]]
    if state.groups and not found:  # the names are of some other scheme
        return _by_position(state, weights, parameters(weights))
    if lost := [key for key in state.slots if key not in found]:
        raise UnmatchedState(f"it has state for {some(lost)}, which the weights lack")
    return found


def _by_ending(names: Iterable[str]) -> dict[str, list[str]]:
    endings: dict[str, list[str]] = {}
    for name in names:
        for ending in itertools.islice(re.finditer(r"\.", name), _DEEPEST_SUBMODULE):
            endings.setdefault(name[ending.end() :], []).append(name)
    return endings


def _by_internal_name(state: OptimizerState, weights: Weights) -> dict[str, str]:
    table: dict[str, str] = {}
    for name, tensor in weights.tensors.items():
        table.setdefault(tensor.internal or name, name)
    if all(key in table and _fits(state, key, weights, table[key]) for key in state.slots):
        return {key: table[key] for key in state.slots}
    # Each model that the process built earlier shifts the numbers, but keeps their order.
    ours, theirs = _numbers(state.slots), _numbers(table)
    found = {}
    for key in state.slots:
        parts = layout.GENERATED.fullmatch(key)
        shifted = key
        if parts and len(ours[parts[1]]) == len(theirs.get(parts[1], ())):
            shifted = f"{parts[1]}_{theirs[parts[1]][bisect.bisect_left(ours[parts[1]], int(parts[2]))]}.{parts[3]}"
        if shifted not in table:
            raise UnmatchedState(f"it has state for {key}, and no weight has that internal name or takes its place")
        found[key] = table[shifted]
    return found


def _numbers(names: Iterable[str]) -> dict[str, list[int]]:
    """The numbers in use for each kind of layer."""
    numbers: dict[str, set[int]] = {}
    for parts in filter(None, map(layout.GENERATED.fullmatch, names)):
        numbers.setdefault(parts[1], set()).add(int(parts[2]))
    return {kind: sorted(used) for kind, used in numbers.items()}


def _by_position(state: OptimizerState, weights: Weights, names: list[str]) -> dict[str, str]:
    """Match state to weights, assuming that each group lists its parameters in the model's order.

    The shapes must allow exactly one such match.
    """
    groups = [group.members for group in state.groups if group.members]
    keys = [key for group in groups for key in group]
    by_shape = {weights.tensors[name].shape: name for name in names}
    shapes = [state.shape_of(key) for key in keys]
    if len(by_shape) == len(names) and len(set(shapes)) == len(keys) and all(shape in by_shape for shape in shapes):
        return {key: by_shape[shape] for key, shape in zip(keys, shapes, strict=True) if shape is not None}
    if not state.slots:
        return dict(zip(keys, names, strict=False)) if len(groups) == 1 else {}
    if not weights.ordered:
        raise UnmatchedState("torch saves it by position, and this format does not keep the order of the weights")

    ways = []
    if len(keys) == len(names):
        matrices_first = sorted(names, key=lambda name: len(weights.tensors[name].shape) < 2)  # the usual weight decay
        orders = list(itertools.permutations(groups)) if len(groups) <= _MOST_GROUPS_PERMUTED else [tuple(groups)]
        for order, listed in itertools.product(orders, [names, matrices_first][: len(groups)]):
            way = dict(zip(itertools.chain(*order), listed, strict=True))
            if way not in ways and all(_fits(state, key, weights, name) for key, name in way.items()):
                ways.append(way)
    if len(ways) == 1:
        return ways[0]
    if not ways and (found := _by_elimination(state, weights, groups, names)):
        return found
    raise UnmatchedState(
        f"torch saves it by position, and the shapes do not show which of {len(names)} weights its {len(keys)} "
        "parameters are. Build the optimizer from named_parameters(), and torch saves the names"
    )


def _by_elimination(
    state: OptimizerState, weights: Weights, groups: list[tuple[str, ...]], names: list[str]
) -> dict[str, str] | None:
    """Match state to weights when some weights have none, such as frozen layers and unknown buffers.

    A group is placed once it fits the unmatched weights in only one way.
    """

    def earliest(keys: Sequence[str], free: Sequence[str]) -> list[str | None]:
        ahead = iter(free)
        return [next((name for name in ahead if _fits(state, key, weights, name)), None) for key in keys]

    found: dict[str, str] = {}
    while groups:
        taken = set(found.values())
        free = [name for name in names if name not in taken]
        for group in groups:
            placed = earliest(group, free)
            if None not in placed and placed == earliest(group[::-1], free[::-1])[::-1]:
                found.update(zip(group, filter(None, placed), strict=False))
                groups = [other for other in groups if other is not group]
                break
        else:
            return None
    return found
