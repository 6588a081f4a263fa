"""Work out what a checkpoint becomes in another format. Nothing is written here."""

from __future__ import annotations

import dataclasses
import fnmatch
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy

from samerun.checkpoints import layout, matching, moments, optimizers, owners, powers, saved, slots, translating
from samerun.checkpoints.layout import Route, Weights
from samerun.checkpoints.moments import Group, Keys, OptimizerState, Slots
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import Stored, shape_text, some
from samerun.errors import CheckpointError


@dataclass(frozen=True)
class Hints:
    """What the source alone cannot tell."""

    like: Path | None = None
    """A checkpoint of the target model, whose names, order and shapes are taken."""
    weights: Path | None = None
    """The weights that an optimizer's file belongs to."""
    linear: Sequence[str] = ()
    embedding: Sequence[str] = ()
    rename: Sequence[tuple[str, str]] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The optimizer's settings, as torch names them."""
    key: str | None = None
    layout: str | None = None
    """The layout of a safetensors output, which can hold torch's or Paddle's."""
    source_layout: str | None = None


@dataclass(frozen=True)
class PortedWeights:
    source: Weights
    routes: Mapping[str, Route]
    result: Weights
    notes: tuple[str, ...]


def hinted(weights: Weights, hints: Hints) -> Weights:
    """The weights, with those marked that the user has said belong to a Linear or an Embedding."""
    tensors = dict(weights.tensors)
    for kind, patterns in ((layout.EMBEDDING, hints.embedding), (layout.LINEAR, hints.linear)):
        for pattern in patterns:
            matrices = (name for name, tensor in tensors.items() if len(tensor.shape) == 2)
            meant = [name for name in matrices if _matches(name, pattern)]
            if not meant:
                raise CheckpointError(f"--{kind} {pattern} matches no matrix. Give a tensor's or a layer's name.")
            # A wildcard fills in only what is still open, so that `--linear '*'` can mean "all the others".
            so_far = dataclasses.replace(weights, tensors=dict(tensors))
            for name in meant:
                if "*" not in pattern or so_far.is_linear(name) is None:
                    tensors[name] = dataclasses.replace(tensors[name], layer=kind)
    return dataclasses.replace(weights, tensors=tensors)


def _matches(name: str, pattern: str) -> bool:
    forms = (name, layout.unwrapped(name))
    return any(fnmatch.fnmatchcase(form, glob) for form in forms for glob in (pattern, f"{pattern}.weight"))


def _new_names(weights: Weights, hints: Hints) -> dict[str, str]:
    """Maps each new name to the old one."""
    names = {name: layout.unwrapped(name) for name in weights.tensors}
    for old, new in hints.rename:
        if not any(old in name for name in names.values()):
            raise CheckpointError(f"--rename {old}={new} matches no name. `samerun ckpt inspect --tensors` lists them.")
        names = {original: name.replace(old, new, 1) for original, name in names.items()}
    reverse = {name: original for original, name in names.items()}
    if clashes := [original for original, name in names.items() if reverse[name] != original]:
        raise CheckpointError(f"{clashes[0]} and {reverse[names[clashes[0]]]} would get the same name.")
    return reverse


def _cannot_tell(names: Sequence[str], weights: Weights) -> CheckpointError:
    listed = some((f"{name} {shape_text(weights.tensors[name].shape)}" for name in names), 8)
    example = f"--embedding {shlex.quote(names[0])} or --linear {shlex.quote(names[0])}. Both take wildcards"
    if len(names) > 1 and any("embed" in name for name in names):
        example = "if the names can be trusted, --embedding '*embed*' --linear '*'"
    return CheckpointError(
        f"the file does not show whether these belong to a Linear, which is transposed, or to an Embedding, which is "
        f"not: {listed}. Give a checkpoint of the target model with --like FILE, or say which: "
        f"{example}."
    )


def _routes_like(weights: Weights, target: Weights, like: Path) -> tuple[dict[str, Route], list[str]]:
    found = matching.match(weights, target)
    if found.undecided:
        raise _cannot_tell([found.routes[name].sources[0] for name in found.undecided], weights)
    routes = dict(found.routes)
    by_place = {target.tensors[name].place: route for name, route in routes.items() if target.tensors[name].place}
    routes |= {name: by_place[place] for name in found.missing if (place := target.tensors[name].place) in by_place}
    if lacking := [name for name in (*found.misfits, *found.missing) if name not in routes]:
        raise CheckpointError(
            f"nothing of the right name and shape was found for {some(lacking)} of {like}. "
            "If the names differ, map them with --rename OLD=NEW; `samerun ckpt diff` shows both sides."
        )
    dropped = [f"left out, as {like} lacks them: {some(found.unused)}"] if found.unused else []
    return {name: routes[name] for name in target.tensors if name in routes}, [*found.notes, *dropped]


def _routes_alone(weights: Weights, to: str | None) -> tuple[dict[str, Route], list[str]]:
    if to is None or weights.layout == to:
        return {name: Route((name,)) for name in weights.tensors}, []
    if weights.layout is None:
        if any(weights.is_linear(name) is not False for name in weights.tensors):
            raise CheckpointError(
                "the file does not show whether its matrices lie as torch's or as Paddle's do. "
                "Say which with --from torch or --from paddle."
            )
    elif names := translating.unsure(weights):
        raise _cannot_tell(names, weights)
    routes = translating.routes_to(weights, to)
    turned = [name for name, route in routes.items() if route.transposed]
    renamed = [f"{route.sources[0]} to {name}" for name, route in routes.items() if route.sources != (name,)]
    notes = [f"{what}: {some(names)}" for what, names in (("transposed", turned), ("renamed", renamed)) if names]
    kept = {weights.tensors[r.sources[0]].place for r in routes.values() if not r.transposed} - {None}
    if untied := [name for name in turned if weights.tensors[routes[name].sources[0]].place in kept]:
        notes.append(f"no longer tied to the embedding, which is not transposed: {some(untied)}")
    if any(len(route.sources) > 1 for route in routes.values()):
        notes.append("the projections were stacked for nn.MultiheadAttention. To keep them apart, use --like")
    return routes, notes


def port(weights: Weights, to: str | None, hints: Hints) -> PortedWeights:
    """The weights in the layout `to`, or in their own."""
    weights = hinted(weights, hints)
    old = _new_names(weights, hints)
    renamed = dataclasses.replace(weights, tensors={name: weights.tensors[was] for name, was in old.items()})
    target = _target(hints.like, to) if hints.like else None
    routes, notes = _routes_like(renamed, target, hints.like) if target and hints.like else _routes_alone(renamed, to)
    routes = {name: dataclasses.replace(r, sources=tuple(old[s] for s in r.sources)) for name, r in routes.items()}
    if prefix := layout.wrapper(weights.tensors):
        notes.insert(0, f"the prefix {prefix} was dropped")
    to = (target and target.layout) or to or weights.layout

    tensors = {}
    for name, route in routes.items():
        tensors[name] = route.carry(weights.tensors)
        if target and (model := target.tensors[name]).place:
            tensors[name] = dataclasses.replace(tensors[name], internal=model.internal, place=model.place)
        counter = layout.split(name)[0] + layout.COUNTER
        if to == "torch" != weights.layout and name.endswith("running_var") and counter not in routes:
            tensors[counter] = Stored.of(numpy.array(0, numpy.int64))
    if to == "paddle" and not any(tensor.internal for tensor in tensors.values()):
        linear = {name: bool(weights.is_linear(route.sources[0])) for name, route in routes.items()}
        tensors = translating.with_internal_names(tensors, linear)
    return PortedWeights(weights, routes, Weights(tensors, to, (target or weights).ordered), tuple(notes))


def _target(like: Path, to: str | None) -> Weights:
    weights = saved.find(like, weights_only=True).weights
    if weights is None:
        raise CheckpointError(f"--like {like} holds no weights. Give a saved state dict of the target model.")
    if to and weights.layout not in (None, to):
        raise CheckpointError(f"--like {like} has {weights.layout}'s layout, but the output is for {to}.")
    return dataclasses.replace(weights, layout=weights.layout or to)


def implied_weights(state: OptimizerState, *, ordered: bool = True) -> Weights | None:
    """Placeholder weights for an optimizer's file that comes alone. Paddle's internal names show its layers."""
    if state.keys is Keys.POSITION:
        return None
    tensors = {}
    for key, held in state.slots.items():
        if shaped := [tensor for slot, tensor in held.items() if not moments.is_counter(slot)]:
            internal = key if state.keys is Keys.INTERNAL else None
            tensors[key] = dataclasses.replace(shaped[0], internal=internal, place=None)
    return Weights(tensors, state.framework, ordered)


def port_optimizer(source: SavedCheckpoint, ported: PortedWeights, hints: Hints) -> tuple[OptimizerState, list[str]]:
    """The state by the names of the ported weights, with torch's groups in the order that `parameters()` gives."""
    state = source.optimizer
    assert state is not None
    to = ported.result.layout or state.framework
    if state.odd:
        raise CheckpointError(f"its state holds lists or sparse tensors, which are not carried: {some(state.odd)}.")
    if to != state.framework and (state.family or "sgd") not in slots.PADDLE_DEFAULTS:
        raise CheckpointError(f"{optimizers.title(state.family or '')} has no counterpart that samerun converts to.")
    try:
        owned = owners.owners(state, _in_target_order(ported))
    except owners.UnmatchedState as error:
        advice = "" if ported.source.ordered else ". Give a checkpoint that keeps it with --like FILE"
        raise CheckpointError(f"the optimizer state cannot be matched to the weights: {error}{advice}.") from error
    carried = slots.carried({owned[key]: held for key, held in state.slots.items()}, ported.source, ported.routes)
    names = owners.parameters(ported.result)
    groups, notes = _groups(source, state, owned, ported, names, hints) if to == "torch" else ([], [])
    settings = {name: group.settings for group in groups for name in group.members}
    original = {owned[key]: group.settings for group in state.groups for key in group.members if key in owned}
    result: dict[str, Slots] = {}
    for name in names:
        if name in carried:
            own = settings.get(name) or {
                **original.get(ported.routes[name].sources[0], state.settings),
                **hints.settings,
            }
            result[name] = slots.restated(carried[name], state, to, own, source.step)
    if to == "paddle" != state.framework:
        stated = _settings_text({**state.settings, **hints.settings}, slots.PADDLE_DEFAULTS[state.family or "sgd"])
        notes.append(f"Paddle's files hold no settings. Build the optimizer with those of the run: {stated}")
    scheduler = source.scheduler and slots.materialised(source.scheduler)
    first = groups[0].settings if groups else state.settings
    return OptimizerState(to, state.family, Keys.NAME, result, tuple(groups), first, source.step, scheduler), notes


def _in_target_order(ported: PortedWeights) -> Weights:
    """The source weights. If their order is lost, they take the target's order, provided both are of one framework."""
    source = ported.source
    if source.ordered or not ported.result.ordered or source.layout != ported.result.layout:
        return source
    names = [name for route in ported.routes.values() for name in route.sources]
    return Weights({name: source.tensors[name] for name in (*names, *source.tensors)}, source.layout)


def _settings_text(settings: Mapping[str, Any], keys: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={slots.materialised(settings[key])}" for key in {**keys, "weight_decay": 0} if key in settings
    )


def _groups(
    source: SavedCheckpoint,
    state: OptimizerState,
    owned: Mapping[str, str],
    ported: PortedWeights,
    names: list[str],
    hints: Hints,
) -> tuple[list[Group], list[str]]:
    if state.groups:
        numbers = {owned.get(key): number for number, group in enumerate(state.groups) for key in group.members}
        held: dict[int | None, list[str]] = {}
        for name in names:
            held.setdefault(numbers.get(ported.routes[name].sources[0]), []).append(name)
        groups = [
            Group(tuple(held.get(number, ())), {**slots.materialised(group.settings), **hints.settings})
            for number, group in enumerate(state.groups)
        ]
        return groups, []
    family = state.family or "sgd"
    defaults = {**slots.PADDLE_DEFAULTS.get(family, {}), "weight_decay": 0}
    known = {key: value for key, value in state.settings.items() if key in defaults and value is not None}
    if rate := moments.number((source.scheduler or {}).get("last_lr")):
        known["lr"] = rate
    stored = moments.smallest_powers(state.slots)
    if family == "adam" and (betas := powers.DEFAULT_BETAS if state.step is not None else powers.usual_betas(stored)):
        known.setdefault("betas", betas)
    known |= hints.settings
    if any("moment2_max" in held or "max_exp_avg_sq" in held for held in state.slots.values()):
        known["amsgrad"] = True
    assumed = _settings_text({key: value for key, value in defaults.items() if key not in known}, defaults)
    note = (
        f"ASSUMED {assumed}: the source does not hold these, and torch's load_state_dict replaces the optimizer's own "
        "with them. Give the run's with --set KEY=VALUE, or use samerun.load_checkpoint, which keeps the optimizer's"
    )
    return [Group(tuple(names), defaults | known)], [note] if assumed else []
