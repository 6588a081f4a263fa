"""Load a checkpoint of any format into a live torch or Paddle model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from samerun.checkpoints import contents, layout, matching, saved, slots
from samerun.checkpoints.layout import Route, Weights
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import Array, same_bits, shape_text, some
from samerun.errors import CheckpointError
from samerun.training import optimizer_loading
from samerun.training.live import LiveModel

_NAMES_SHOWN, _REASONS_SHOWN = 8, 5
_NO_SUCH_TENSOR = "the model has no such tensor"


@dataclass(frozen=True)
class Loaded:
    source: Path
    loaded: tuple[str, ...]
    """The model's tensors that now hold the file's values."""
    skipped: Mapping[str, str]
    """The file's tensors that were not used, each with the reason."""
    drawn: tuple[str, ...]
    """The model's tensors that keep their initial values."""
    notes: tuple[str, ...] = ()
    step: int | None = None
    epoch: int | None = None
    scheduler: Mapping[str, Any] | None = None
    """For a torch scheduler's `load_state_dict`. Paddle's is restored with its optimizer."""

    def describe(self) -> str:
        counts = f"{len(self.loaded)} tensors loaded, {len(self.skipped)} skipped, {len(self.drawn)} newly drawn"
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            told = len(by_reason) < _REASONS_SHOWN or reason in by_reason or reason == _NO_SUCH_TENSOR
            by_reason.setdefault(reason if told else "for other such reasons", []).append(name)
        lists = {
            "loaded": self.loaded,
            **{f"skipped ({reason})": names for reason, names in by_reason.items()},
            "newly drawn": self.drawn,
        }
        lines = [f"{what}: {some(_condensed(names), _NAMES_SHOWN)}" for what, names in lists.items() if names]
        return "\n  ".join([f"{self.source}: {counts}", *lines, *(f"note: {note}" for note in self.notes)])


def _condensed(names: Sequence[str]) -> list[str]:
    """Shorten a long list of names to their prefixes, as in `encoder.* (192)`.

    The longest prefixes that fit are used.
    """
    for depth in (None, 3, 2, 1):
        branches: dict[str, list[str]] = {}
        for name in names:
            branches.setdefault(".".join(name.split(".")[:depth]), []).append(name)
        if len(branches) <= _NAMES_SHOWN:
            break
    return [f"{branch}.* ({len(held)})" if len(held) > 1 else held[0] for branch, held in branches.items()]


@dataclass(frozen=True)
class _Plan:
    """Everything is read before the model is touched, so that a damaged file changes nothing."""

    arrays: Mapping[str, Array]
    routes: Mapping[str, Route]
    outcome: Loaded


def _read(route: Route, weights: Weights, dtype: str) -> Array:
    array = route.carry(weights.tensors).read()
    # The frameworks take no float8 from numpy, and Paddle takes uint16 for bfloat16.
    return array.astype(dtype) if array.dtype.name.startswith(("float8", "uint16", "uint32", "uint64")) else array


def _sparse(weights: Weights, live: LiveModel) -> tuple[dict[str, Array], list[str]]:
    """The parts of sparse buffers as the trainer saves them, each whole or not at all, and those not taken."""
    shapes = {name: tuple(stored.shape) for name, stored in weights.tensors.items()}
    kept = {name.rpartition(".")[0] for name, part in live.sparse.items() if shapes.get(name) != tuple(part.shape)}
    taken = (name for name in live.sparse if name.rpartition(".")[0] not in kept)
    return {name: weights.tensors[name].read() for name in taken}, sorted(kept)


def _plan(holder: contents.Contents, live: LiveModel) -> _Plan:
    weights, model = holder.weights, live.weights.tensors
    assert weights is not None
    try:
        found = matching.match(weights, live.weights)
    except CheckpointError as error:
        raise CheckpointError(f"{holder.path} cannot be matched to the model: {error}") from error
    notes = list(found.notes)
    if found.undecided and weights.layout is not None:
        raise CheckpointError(
            f"neither {holder.path} nor the model shows whether {some(found.undecided)} must be transposed. "
            "Convert it first, and say so: `samerun ckpt convert --linear NAME` or `--embedding NAME`."
        )
    if found.undecided:
        notes.append(f"the file does not state its layout, and these were taken as they lie: {some(found.undecided)}")

    arrays, skipped = {}, {}
    filled: dict[Hashable, str] = {}
    for name, route in found.routes.items():
        first = filled.setdefault(model[name].place, name)
        if first == name:
            arrays[name] = _read(route, weights, model[name].dtype)
        elif not same_bits(_read(route, weights, model[name].dtype), arrays[first]):
            skipped[route.sources[0]] = f"the model ties it to {first}, which has other values in the file"
    for name, route in found.misfits.items():
        held = weights.tensors[route.sources[0]].shape
        skipped[route.sources[0]] = f"it is {shape_text(held)}, and the model's is {shape_text(model[name].shape)}"
    used = {weights.tensors[name].place or name for route in found.routes.values() for name in route.sources}
    skipped |= {name: _NO_SUCH_TENSOR for name in found.unused if (weights.tensors[name].place or name) not in used}
    skipped |= {key: "it is sparse or quantized" for key, value in holder.rest.items() if contents.is_odd_tensor(value)}
    if spoilt := [name for name, array in arrays.items() if array.dtype.kind in "fV" and numpy.isnan(array).any()]:
        notes.append(f"these hold NaN: {some(spoilt)}")

    parts, kept = _sparse(weights, live)
    skipped = {name: reason for name, reason in skipped.items() if name not in parts}
    if kept:
        notes.append(f"the file has no sparse buffer with as many entries as {some(kept)}, so the model keeps its own")

    loaded = (*(name for name, tensor in model.items() if tensor.place in filled), *parts)
    drawn = (name for name in (*found.misfits, *found.missing) if model[name].place not in filled)
    # torch's batch norm counts its batches, but nothing depends on that, and older files lack it.
    drawn_names = tuple(name for name in drawn if layout.split(name)[1] != layout.COUNTER)
    return _Plan(arrays | parts, found.routes, Loaded(holder.path, loaded, skipped, drawn_names, tuple(notes)))


def _holder(checkpoint: SavedCheckpoint) -> contents.Contents:
    if checkpoint.weights_file is None:
        held = "optimizer state, but " if checkpoint.optimizer else ""
        raise CheckpointError(
            " ".join([f"{checkpoint.path} holds {held}no weights. Name their file.", *checkpoint.notes])
        )
    return checkpoint.weights_file


def warm_start(path: Path, model: Any) -> Loaded:
    """Take every weight that fits. Matching nothing is a CheckpointError."""
    live, checkpoint = LiveModel(model), saved.find(path, weights_only=True)
    holder = _holder(checkpoint)
    plan = _plan(holder, live)
    if all(layout.split(name)[1] == layout.COUNTER for name in plan.arrays):
        assert holder.weights is not None
        misfit = next((f" {name}: {why}." for name, why in plan.outcome.skipped.items() if why != _NO_SUCH_TENSOR), "")
        raise CheckpointError(
            f"nothing in {holder.path} fits the model. It has {some(holder.weights.tensors, 3)}; the model has "
            f"{some(live.state, 3)}.{misfit} If it is the right model under other names, map them with "
            "`samerun ckpt convert --rename OLD=NEW`."
        )
    live.assign(plan.arrays)
    notes = [*checkpoint.notes, *plan.outcome.notes]
    if sum(why != _NO_SUCH_TENSOR for why in plan.outcome.skipped.values()) > len(plan.arrays):
        notes.append("most tensors do not fit, so this is close to training from nothing. Is the model of that size?")
    return dataclasses.replace(plan.outcome, notes=tuple(notes))


def _require_all(outcome: Loaded) -> None:
    faults = [f"{name}: {reason}" for name, reason in outcome.skipped.items()]
    faults += [f"the file has nothing for {some(outcome.drawn)}"] if outcome.drawn else []
    if faults:
        more = [f"and {len(faults) - 5} more"] if len(faults) > 5 else []
        listed = "; ".join([*faults[:4], *more, *faults[4:][-1:]])
        raise CheckpointError(
            f"{outcome.source} does not fit the model, so nothing was loaded: {listed}. Build the model of that run."
        )


def with_slots(
    checkpoint: SavedCheckpoint, model: Any, settings: Mapping[str, Any]
) -> tuple[Loaded, dict[str, dict[str, Array]]]:
    """Load every weight, and return each parameter's optimizer state for an optimizer with these settings."""
    live = LiveModel(model)
    plan = _plan(_holder(checkpoint), live)
    _require_all(plan.outcome)
    held = optimizer_loading.read_slots(checkpoint, plan.routes, live, settings)
    live.assign(plan.arrays)
    return dataclasses.replace(plan.outcome, notes=(*checkpoint.notes, *plan.outcome.notes)), held


def load_checkpoint(path: str | os.PathLike[str], model: Any, optimizer: Any = None) -> Loaded:
    """Load all of a checkpoint into a torch or Paddle model and optimizer, or raise CheckpointError and change nothing.

    `path` is a file, a folder or a Paddle prefix, from either framework. The weights and the optimizer's state may be
    in files beside each other.
    """
    live, checkpoint = LiveModel(model), saved.find(Path(path), weights_only=optimizer is None)
    if optimizer is not None:
        optimizer_loading.require_kind(checkpoint, live, optimizer)
    if checkpoint.weights is None and optimizer is not None:
        note = "it holds no weights, so the model is unchanged, and the state was matched by order and shape"
        plan = _Plan({}, {}, Loaded(checkpoint.path, (), {}, (), (note,)))
    else:
        plan = _plan(_holder(checkpoint), live)
        _require_all(plan.outcome)
    scheduler = slots.materialised(checkpoint.scheduler)
    notes = [*checkpoint.notes, *plan.outcome.notes]
    if optimizer is not None:
        notes += optimizer_loading.restore(checkpoint, plan.routes, plan.arrays, live, optimizer)
        if checkpoint.optimizer_file and checkpoint.optimizer_file.path != plan.outcome.source:
            notes.append(f"the optimizer's state is from {checkpoint.optimizer_file.path}")
    live.assign(plan.arrays)
    return dataclasses.replace(
        plan.outcome, notes=tuple(notes), step=checkpoint.step, epoch=checkpoint.epoch, scheduler=scheduler
    )
