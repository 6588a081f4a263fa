"""Give a live optimizer its saved state, by the names of the parameters."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from samerun.checkpoints import moments, optimizers, owners, powers, slots
from samerun.checkpoints.layout import Route, Weights
from samerun.checkpoints.moments import Keys, OptimizerState, Slots
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import Array, UnknownObject, some
from samerun.errors import CheckpointError
from samerun.training.live import LiveModel

_SHAPED_AS_THE_WEIGHT = {slot for names in slots.PADDLE_SLOTS.values() for slot in names}


def require_kind(checkpoint: SavedCheckpoint, live: LiveModel, optimizer: Any) -> None:
    """Refuse the state of another kind of optimizer, which the frameworks accept and then trip over."""
    if not live.adapter.is_optimizer(optimizer):
        raise TypeError(f"The model is {live.framework}'s, and a {type(optimizer).__name__} is not its optimizer.")
    holder, state = checkpoint.optimizer_file, checkpoint.optimizer
    if holder is None or state is None:
        fact = f"{checkpoint.path} holds no optimizer state, and none was found beside it."
        raise CheckpointError(" ".join([fact, *checkpoint.notes, "To start from its weights, pass no optimizer."]))
    if len(holder.optimizers) > 1:
        raise CheckpointError(f"{holder.path} holds {len(holder.optimizers)} optimizers. Save each in its own file.")
    settings = live.adapter.groups(optimizer)[0][1]
    by_state = optimizers.family_of(optimizer.state_dict()) if live.framework == "torch" else None
    wanted = by_state or optimizers.family_of_class(type(optimizer))
    held = state.family or ("sgd" if state.framework == "paddle" and not state.slots else None)
    if wanted is None:  # an optimizer from elsewhere: only its settings can vouch for it
        agrees = state.framework == live.framework and settings.keys() - {"params", "param_names"} <= {*state.settings}
    else:
        agrees = held == wanted
    name = type(optimizer).__name__
    if agrees and state.variant and name.lower() in ("adam", "adamw"):
        agrees = state.variant == ("adamw" if settings.get("decoupled_weight_decay") else name.lower())
    if not agrees:
        shown = "SGD with momentum" if (name, wanted) == ("SGD", "momentum") else name
        raise CheckpointError(optimizers.wrong_optimizer(str(holder.path), state.variant or held or "other", shown))


def _by_position(state: OptimizerState, groups: Sequence[Sequence[str]], model: Weights) -> dict[str, str] | None:
    """The model's name for each key as torch itself would pair them, if the sizes and shapes allow it."""
    if [len(group.members) for group in state.groups] != list(map(len, groups)):
        return None
    pairs = zip((key for group in state.groups for key in group.members), itertools.chain(*groups), strict=True)
    found = dict(pairs)
    return (
        found if all(state.shape_of(key) in (None, model.tensors[name].shape) for key, name in found.items()) else None
    )


def _owners(
    state: OptimizerState,
    weights: Weights,
    routes: Mapping[str, Route],
    groups: Sequence[Sequence[str]],
    live: LiveModel,
) -> dict[str, str]:
    """The name among the saved weights for each key of the state."""
    if state.keys is not Keys.POSITION:
        return owners.owners(state, weights)
    optimized = {weights.tensors[s].place or s for group in groups for name in group for s in routes[name].sources}
    idle = [name for name, tensor in weights.tensors.items() if (tensor.place or name) not in optimized]
    as_many = len(optimized) == sum(len(group.members) for group in state.groups)
    rank = {name: index for index, name in enumerate(weights.tensors)}
    order = [rank[route.sources[0]] for route in routes.values()]
    same_model = live.framework == "torch" and (order == sorted(order) or not weights.ordered)
    placed = _by_position(state, groups, live.weights) if same_model else None
    positional = placed and {key: routes[name].sources[0] for key, name in placed.items()}
    try:
        named = owners.owners(state, weights, idle if as_many else ())
    except owners.UnmatchedState:
        if not positional:
            raise
        return positional
    if positional and any(named[key] != positional[key] for key in state.slots):
        raise owners.UnmatchedState(
            "torch saved it by position, and this optimizer lists equally shaped parameters in another order than the "
            "model. If the run's did too, use optimizer.load_state_dict; if not, list them in the model's order"
        )
    return named


def _groups(live: LiveModel, optimizer: Any) -> list[list[str]]:
    names = {id(tensor): name for name, tensor in reversed(live.state.items())}
    groups = [parameters for parameters, _ in live.adapter.groups(optimizer)]
    if strangers := sum(id(parameter) not in names for group in groups for parameter in group):
        raise CheckpointError(
            f"{strangers} of the optimizer's parameters are not the model's. Pass a model that holds them all."
        )
    return [[names[id(parameter)] for parameter in group] for group in groups]


def _saved_settings(
    state: OptimizerState, owned: Mapping[str, str], routes: Mapping[str, Route], groups: Sequence[Sequence[str]]
) -> list[Mapping[str, Any]]:
    """For each group of the live optimizer, the settings of the saved group that its parameters were in."""
    number = {owned[key]: n for n, group in enumerate(state.groups) for key in group.members if key in owned}
    result: list[Mapping[str, Any]] = []
    for group in groups:
        numbers = {number[source] for name in group if (source := routes[name].sources[0]) in number}
        found = [slots.materialised(state.groups[n].settings) for n in numbers]
        if any(other != found[0] for other in found):
            raise CheckpointError(
                f"{some(group)} are one group of the optimizer, but were saved in groups with different settings. "
                "Group the parameters as that run did."
            )
        result.append(
            {key: value for key, value in found[0].items() if not isinstance(value, UnknownObject)} if found else {}
        )
    return result


def _checked(held: Slots, needed: Collection[str], name: str, live: LiveModel) -> dict[str, Array]:
    if lacking := [slot for slot in needed if slot not in held]:
        raise CheckpointError(f"the optimizer needs {some(lacking)} for {name}, which the saved one did not keep.")
    for slot in held.keys() & {*needed, *_SHAPED_AS_THE_WEIGHT}:
        if held[slot].count != (1 if moments.is_counter(slot) else live.weights.tensors[name].count):
            raise CheckpointError(f"the saved {slot} of {name} has the wrong shape. The file is damaged.")
    return {slot: tensor.read() for slot, tensor in held.items()}


def _require_betas(state: OptimizerState, settings: Mapping[str, Any]) -> None:
    """Refuse betas that do not fit the saved beta powers. Paddle would go on multiplying those powers regardless."""
    stored = moments.smallest_powers(state.slots)
    known = powers.DEFAULT_BETAS if state.step is not None else powers.usual_betas(stored)
    if len(stored) == 2 and known and powers.steps_from(stored, settings.get("betas", known)) is None:
        raise CheckpointError(f"it was saved with betas {known}, but the optimizer has {settings['betas']}. Use those.")


@contextlib.contextmanager
def _loading_from(checkpoint: SavedCheckpoint) -> Iterator[None]:
    assert checkpoint.optimizer_file is not None
    try:
        yield
    except CheckpointError as error:
        reason = (
            f"its state cannot be matched to the weights: {error}." if type(error) is owners.UnmatchedState else error
        )
        raise CheckpointError(f"nothing was loaded from {checkpoint.optimizer_file.path}: {reason}") from error


def _with_internal_names(weights: Weights, routes: Mapping[str, Route], live: LiveModel) -> Weights:
    """Use the model's internal Paddle names where the file has lost its table of them."""
    tensors = dict(weights.tensors)
    for name, route in routes.items():
        if not tensors[source := route.sources[0]].internal:
            tensors[source] = dataclasses.replace(tensors[source], internal=live.weights.tensors[name].internal)
    return dataclasses.replace(weights, tensors=tensors)


def read_slots(
    checkpoint: SavedCheckpoint, routes: Mapping[str, Route], live: LiveModel, settings: Mapping[str, Any]
) -> dict[str, dict[str, Array]]:
    """The saved optimizer state, keyed by the model's parameter names and converted for the model's framework."""
    state, weights = checkpoint.optimizer, checkpoint.weights
    assert state is not None and weights is not None
    with _loading_from(checkpoint):
        _require_betas(state, settings)
        owned = owners.owners(state, _with_internal_names(weights, routes, live))
        carried = slots.carried({owned[key]: held for key, held in state.slots.items()}, weights, routes)
        return {
            name: _checked(slots.restated(held, state, live.framework, settings, checkpoint.step), (), name, live)
            for name, held in carried.items()
        }


def restore(
    checkpoint: SavedCheckpoint,
    routes: Mapping[str, Route],
    arrays: Mapping[str, Array],
    live: LiveModel,
    optimizer: Any,
) -> list[str]:
    """Restore the optimizer's state, and return notes for the user. Any error is raised before anything changes.

    `routes` and `arrays` describe how the weights were loaded.
    """
    with _loading_from(checkpoint):
        return _restore(checkpoint, routes, arrays, live, optimizer)


def _restore(
    checkpoint: SavedCheckpoint,
    routes: Mapping[str, Route],
    arrays: Mapping[str, Array],
    live: LiveModel,
    optimizer: Any,
) -> list[str]:
    state, weights, groups = checkpoint.optimizer, checkpoint.weights, _groups(live, optimizer)
    assert state is not None
    if weights is None:
        if state.framework != live.framework:
            raise CheckpointError("state from the other framework needs its weights beside it, for their names.")
        weights, routes = live.weights, {name: Route((name,)) for name in live.state}
    by_place = {live.weights.tensors[name].place: route for name, route in reversed(list(routes.items()))}
    routes = {name: by_place[tensor.place] for name, tensor in live.weights.tensors.items() if tensor.place in by_place}
    owned = _owners(state, weights, routes, groups, live)
    carried = slots.carried({owned[key]: held for key, held in state.slots.items()}, weights, routes)
    optimized = {id(live.state[name]) for group in groups for name in group}
    if left := [name for name in carried if id(live.state[name]) not in optimized]:
        raise CheckpointError(f"it has state for {some(left)}, which the optimizer does not train. Add them to it.")

    own = [settings for _, settings in live.adapter.groups(optimizer)]
    both_torch = state.framework == live.framework == "torch"
    given = _saved_settings(state, owned, routes, groups) if both_torch else [{} for _ in groups]
    read: dict[int, dict[str, Array]] = {}
    for group, ours, theirs in zip(groups, own, given, strict=True):
        settings = {**ours, **theirs}
        _require_betas(state, settings)
        needed = live.adapter.needed_slots(optimizer, settings)
        for name in (name for name in group if name in carried):
            terms = {**state.settings, **settings}
            held = slots.restated(carried[name], state, live.framework, terms, checkpoint.step)
            read[id(live.state[name])] = _checked(held, needed if held.keys() - {moments.MASTER} else (), name, live)
    scheduler = slots.materialised(checkpoint.scheduler)
    if live.framework == "paddle":
        scheduler = scheduler and slots.paddle_scheduler(scheduler, state.settings)
        for name, array in arrays.items():  # a float32 copy would otherwise undo the loaded weight
            read.setdefault(id(live.state[name]), {}).setdefault(moments.MASTER, array)
    notes = _notes(state, own, given, live)
    if not live.adapter.restore(optimizer, read, given, scheduler) and scheduler:
        notes.append("a scheduler was saved too, and was not restored: its state is in `scheduler`")
    return notes


def _notes(
    state: OptimizerState, own: Sequence[Mapping[str, Any]], given: Sequence[Mapping[str, Any]], live: LiveModel
) -> list[str]:
    if state.framework != live.framework:
        return [f"the state is {state.framework}'s, so the optimizer keeps its own learning rate and other settings"]
    changed = {
        f"{key}={value}": None
        for ours, theirs in zip(own, given, strict=True)
        for key, value in theirs.items()
        if isinstance(value, float | tuple) and key in ours and ours[key] != value
    }
    return [f"the optimizer now has the saved settings {some(changed)}"] if changed else []
