"""Compare the weights, optimizers and other values of two checkpoints by name, whatever their formats."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from samerun.checkpoints import convert, matching, moments, optimizers, owners, saved, slots
from samerun.checkpoints.contents import Role
from samerun.checkpoints.differences import Differences, measure
from samerun.checkpoints.layout import Route, Weights
from samerun.checkpoints.moments import Keys, OptimizerState, Slots
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import Stored, UnknownObject, some
from samerun.errors import CheckpointError


def _pair(collected: Differences, first: Weights, second: Weights) -> matching.Match:
    """The routes that make the first's tensors from the second's."""
    if {first.layout, second.layout} <= {None, "torch"}:  # without a sign of Paddle, nothing is transposed
        first, second = (dataclasses.replace(side, layout="torch") for side in (first, second))
    try:
        found = matching.match(second, first, swap=False)
    except CheckpointError:  # several prefixes fit: then none is ignored
        shared = {name: tensor for name, tensor in second.tensors.items() if name in first.tensors}
        routes = {name: Route((name,)) for name in shared}
        only = [tuple(name for name in side.tensors if name not in shared) for side in (first, second)]
        return matching.Match(routes, {}, (), only[0], only[1], ())
    routes = dict(found.routes)
    for name in found.undecided:
        ways = [dataclasses.replace(routes[name], transposed=way) for way in (False, True)]
        gaps = [measure(name, first.tensors[name], way.carry(second.tensors), 0) for way in ways]
        sizes = [gap.max_abs or 0 if gap else -1 for gap in gaps]
        routes[name] = ways[sizes.index(min(sizes))]
    if found.undecided:
        collected.skipped.append(
            f"whether these square matrices lie the right way round, which neither file shows: {some(found.undecided)}."
            " Convert one side first, with --linear or --embedding"
        )
    return dataclasses.replace(found, routes=routes)


def _weights(collected: Differences, first: Weights, second: Weights, found: matching.Match) -> None:
    collected.notes += found.notes
    if empty := [name for name, tensor in first.tensors.items() if tensor.shape == (0,) and name.endswith("weight")]:
        collected.skipped.append(
            f"{some(empty)}: saved without values, as ZeRO-3 and FSDP leave the weights that other files or ranks hold."
            " Name the folder of the whole checkpoint"
        )
    for name, route in {**found.routes, **found.misfits}.items():
        if name in found.routes:
            collected.value(name, first.tensors[name], route.carry(second.tensors))
        else:
            collected.compared += 1
            collected.reshaped(name, first.tensors[name], route.carry(second.tensors))
    for names, in_first in ((found.missing, True), (found.unused, False)):
        for name in names:
            collected.missing(name, in_first=in_first)


def _flat(state: Mapping[str, Slots]) -> dict[str, Stored]:
    return {f"{name}/{slot}": tensor for name, held in state.items() for slot, tensor in held.items()}


def _named_slots(state: OptimizerState, weights: Weights) -> dict[str, Slots]:
    owned = owners.owners(state, weights)
    return {owned[key]: held for key, held in state.slots.items()}


def _by_weights(
    first: SavedCheckpoint, second: SavedCheckpoint, a: OptimizerState, b: OptimizerState
) -> tuple[dict[str, Slots], ...]:
    """Both optimizer states, keyed by the first checkpoint's weight names.

    States of different frameworks are both converted to Paddle's form, since that direction needs no guess.
    """
    ours, theirs = first.weights, second.weights
    if ours is None or theirs is None:
        if a.keys is not Keys.INTERNAL or b.keys is not Keys.INTERNAL:
            raise CheckpointError("the weights that would name its state are not there")
        ours = convert.implied_weights(a)
        assert ours is not None
        return dict(a.slots), _named_slots(b, ours)
    routes = _pair(Differences(0), ours, theirs).routes
    held, routed = _named_slots(b, theirs), {name for route in routes.values() for name in route.sources}
    carried = slots.carried(held, theirs, routes)
    unrouted = {name: each for name, each in held.items() if name not in routed}
    sides = _named_slots(a, ours), unrouted | {n: carried[n] for n in owners.parameters(ours) if n in carried}
    if a.framework == b.framework:
        return sides
    return tuple(
        {name: slots.restated(held, state, "paddle", state.settings, side.step) for name, held in named.items()}
        for named, state, side in zip(sides, (a, b), (first, second), strict=True)
    )


def _optimizers(
    collected: Differences, first: SavedCheckpoint, second: SavedCheckpoint, a: OptimizerState, b: OptimizerState
) -> None:
    if a.family != b.family:
        kinds = (state.family or ("an unknown kind" if state.slots or state.odd else "sgd") for state in (a, b))
        collected.value("optimizer", *map(optimizers.title, kinds))
        return
    collected.values(a.odd, b.odd)
    try:
        ours, theirs = _by_weights(first, second, a, b)
    except CheckpointError as error:
        if a.keys is not b.keys or a.framework != b.framework:
            collected.skipped.append(f"the optimizer: {error}")
            return
        ours, theirs = _by_key(a), _by_key(b)
    if not ours and not theirs:
        collected.compared += 1
    collected.values(_flat(ours), _flat(theirs))
    if not a.groups and not b.groups:
        _settings(collected, "", a.settings, b.settings)
    if a.groups and b.groups:
        collected.value("optimizer: number of groups", len(a.groups), len(b.groups))
        for number, (one, other) in enumerate(zip(a.groups, b.groups, strict=False)):
            collected.value(f"optimizer: size of group {number}", len(one.members), len(other.members))
            _settings(collected, f" of group {number}", one.settings, other.settings)


def _settings(collected: Differences, where: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
    """Only the settings that both have are compared, since each version of torch adds some."""
    for key in (key for key in first if key in second):
        values = (slots.materialised(settings[key]) for settings in (first, second))
        collected.value(f"optimizer: {key}{where}", *(list(v) if type(v) is tuple else v for v in values))


def _by_key(state: OptimizerState) -> dict[str, Slots]:
    """The state by its own keys. Old torch uses memory addresses as keys, so positions are numbered afresh."""
    if state.keys is not Keys.POSITION:
        return dict(state.slots)
    keys = (key for group in state.groups for key in group.members)
    return {f"parameter {index}": state.slots[key] for index, key in enumerate(keys) if key in state.slots}


def _rest(side: SavedCheckpoint, *, by_file: bool) -> dict[str, dict[str, Any]]:
    """The values outside the weights and optimizers, by key and then by label.

    Where several files have a key, the label includes the file's suffix, or else its name.
    """
    keys = collections.Counter(key for member in side.members for key in member.rest)
    suffixes_tell = len({member.path.suffix for member in side.members}) == len(side.members) and not by_file
    found: dict[str, dict[str, Any]] = {key: {} for key in keys}
    for member in side.members:
        file = member.path.suffix if suffixes_tell else member.path.name
        for key, value in member.rest.items():
            found[key][f"{file}: {key}" if by_file or keys[key] > 1 else key] = value
    return found


def _shared_key(collected: Differences, key: str, ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """Compare a key of checkpoints that consist of unlike files. Returns the labels that have no counterpart."""
    if shared := [label for label in ours if label in theirs]:
        for label in shared:
            collected.value(label, ours[label], theirs[label])
        return [label for label in ours | theirs if label not in shared]
    if len(ours) > 1 and len(theirs) > 1:
        collected.skipped.append(f"{key} is in several files on each side, whose names do not match")
        return []
    for one, other in itertools.product(ours, theirs):
        collected.value(one if len(ours) > 1 else other, ours[one], theirs[other])
    return []


def _may_be_weights(value: Any) -> bool:
    if isinstance(value, UnknownObject):
        return value.is_tensor or any(map(_may_be_weights, value.inside()))
    return isinstance(value, Stored) and value.count > 1 and ("float" in value.dtype or len(value.shape) > 1)


def _others(collected: Differences, first: SavedCheckpoint, second: SavedCheckpoint) -> list[str]:
    """Compare everything else: epochs, metrics, schedulers, generators and further tensors.

    Returns the keys of the further weights that only one side holds.
    """
    names = [{member.path.name for member in side.members} for side in (first, second)]
    by_file = len(names[0] & names[1]) > 1 and (names[0] <= names[1] or names[1] <= names[0])
    ours, theirs = (_rest(side, by_file=by_file) for side in (first, second))
    kinds = [{(member.document.framework, member.role) for member in side.members} for side in (first, second)]
    alone: dict[str, None] = {}
    further_weights: dict[str, None] = {}
    for key in ours | theirs:
        held = ours.get(key, {}) | theirs.get(key, {})
        if kinds[0] == kinds[1]:
            collected.values(ours.get(key, {}), theirs.get(key, {}))
            continue
        shared = key in ours and key in theirs
        for label in _shared_key(collected, key, ours[key], theirs[key]) if shared else held:
            (further_weights if _may_be_weights(held[label]) else alone)[label if shared else key.split(".")[0]] = None
    if alone:
        collected.notes.append(f"further values without a counterpart on the other side: {some(alone, 8)}")
        if first.scheduler and second.scheduler:  # which may be among them, under different keys
            positions = (moments.count(each.get("last_epoch")) for each in (first.scheduler, second.scheduler))
            collected.value("the scheduler's step", *positions)
    return list(further_weights)


def compare_checkpoints(
    collected: Differences, first: SavedCheckpoint, second: SavedCheckpoint, *, may_be_part: bool
) -> None:
    a, b = saved.named(first), saved.named(second)
    collected.notes += [*a.notes, *b.notes]
    held = [[member.optimizers for member in side.members if member.optimizers] for side in (a, b)]
    only_metadata = all(member.role is Role.METADATA for side in (a, b) for member in side.members)
    if not (a.weights and b.weights) and not all(held) and not only_metadata:
        roles = [" and ".join(dict.fromkeys(member.role.value for member in side.members)) for side in (a, b)]
        raise CheckpointError(f"{a.path} ({roles[0]}) and {b.path} ({roles[1]}) hold nothing of one kind to compare.")
    if a.weights and b.weights:
        _weights(collected, a.weights, b.weights, _pair(collected, a.weights, b.weights))
    if all(held):
        if len(held[0][0]) > 1 or len(held[1][0]) > 1:
            collected.value("number of optimizers", len(held[0][0]), len(held[1][0]))
        for ours, theirs in zip(held[0][0], held[1][0], strict=False):
            _optimizers(collected, first, second, ours, theirs)
    modules = [[m.document.attributes for m in side.members if m.document.attributes] for side in (a, b)]
    for one, other in zip(*modules, strict=False):
        collected.tensors_among("a tensor outside the state dict", one.inside(), other.inside())
    one_sided = [
        f"only {a.path if sides[0] else b.path} holds {what}"
        for what, sides in (("weights", (a.weights, b.weights)), ("optimizer state", held))
        if any(sides) and not all(sides)
    ]
    if further_weights := _others(collected, a, b):
        one_sided.append(f"only one side holds the tensors under {some(further_weights, 8)}")
    # To name weights alone, or optimizer state alone, is to ask about that part.
    parts = [{member.role for member in side.members} - {Role.METADATA} for side in (a, b)]
    asked = next((role for role in (Role.WEIGHTS, Role.OPTIMIZER) if {role} in parts), None)
    if asked and may_be_part and one_sided:
        collected.part = asked
        collected.notes += one_sided
    else:
        collected.skipped += [f"{fact}. To compare one part alone, name its file" for fact in one_sided]
