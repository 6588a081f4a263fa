"""What a checkpoint holds and what it is good for, as plain data."""

from __future__ import annotations

import collections
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.checkpoints import layout, moments, owners, powers, saved
from samerun.checkpoints.contents import Contents, Role
from samerun.checkpoints.formats import trainer
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import Shape, Stored, some

_MOST_VALUES = 40


class Use(enum.Enum):
    EXACT_RESUME = "exact-resume"
    RESUME = "resume"
    """Training continues, but not on the same bits."""
    WARM_START = "warm-start"
    NOTHING = "nothing"


@dataclass(frozen=True)
class Inventory:
    """What one file holds, or what all the files of a checkpoint hold together."""

    framework: str | None
    role: Role
    optimizer: str | None
    step: int | None
    format: str
    files: tuple[Path, ...]
    size: int
    epoch: int | None
    tensors: int
    """The number of weight tensors; in a file without weights, the number of optimizer tensors."""
    parameters: int
    dtype: str | None
    """The dtype that most values have."""
    dtypes: Mapping[str, int]
    """The number of tensors of each dtype."""
    layout: str | None
    prefix: str | None
    weights_key: str | None
    optimizer_variant: str | None
    optimizer_parameters: int | None
    optimizer_settings: Mapping[str, Any]
    scheduler: bool
    scheduler_step: int | None
    generators: tuple[str, ...]
    scaler: bool
    values: Mapping[str, Any]
    """The first few numbers and texts beside the rest, such as the best metric."""
    unknown_classes: tuple[str, ...]
    good_for: Use
    missing: tuple[str, ...]
    """What an exact resume would need as well."""


@dataclass(frozen=True)
class Summary:
    path: Path
    own: Inventory
    with_siblings: Inventory | None
    shapes: Mapping[str, tuple[str, Shape]]
    """Each tensor's dtype and shape."""
    notes: tuple[str, ...]
    subfolders: tuple[Path, ...]
    """Those that hold further checkpoints."""


def _tensors(checkpoint: SavedCheckpoint) -> Mapping[str, Stored]:
    if checkpoint.weights:
        return checkpoint.weights.tensors
    slots = checkpoint.optimizer.slots if checkpoint.optimizer else {}
    return {f"{key}/{slot}": tensor for key, held in slots.items() for slot, tensor in held.items()}


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, short texts and pairs of numbers."""
    plain: dict[str, Any] = {}
    for key, value in values.items():
        if len(plain) >= _MOST_VALUES:
            break
        if isinstance(value, list | tuple) and len(value) == 2:
            plain[key] = [moments.number(part) for part in value]
        elif isinstance(value, bool | str) or (value := moments.number(value)) is not None:
            plain[key] = value[:200] if isinstance(value, str) else value
    return plain


def _values(member: Contents) -> dict[str, Any]:
    shallow = {key: value for key, value in member.rest.items() if key.count(".") <= 1}
    noise = ("loops.", "callbacks.", moments.PADDLE_SCHEDULER, "scheduler.", "lr_scheduler.", "scaler.")
    if member.role is Role.METADATA and (member.scheduler or member.generators or member.scaler):
        return {}
    return {key: v for key, v in shallow.items() if not key.startswith(noise) and not key.rpartition(".")[2].isdigit()}


def _fitness(checkpoint: SavedCheckpoint, generators: tuple[str, ...]) -> tuple[Use, tuple[str, ...]]:
    if checkpoint.members[0].document.format == trainer.FORMAT:
        return Use.EXACT_RESUME, ()
    held = {
        "weights": checkpoint.weights is not None,
        "optimizer state": checkpoint.optimizer is not None,
        "step or epoch": checkpoint.step is not None or checkpoint.epoch is not None,
        "generator state": bool({"torch", "paddle"}.intersection(generators)),
    }
    settings = checkpoint.optimizer.settings if checkpoint.optimizer else {}
    if "initial_lr" in settings:  # which only a scheduler adds
        held["scheduler state"] = checkpoint.scheduler is not None
    missing = tuple(part for part, present in held.items() if not present)
    if not held["weights"]:
        return Use.NOTHING, missing
    if not held["optimizer state"]:
        return Use.WARM_START, missing
    return Use.RESUME if missing else Use.EXACT_RESUME, missing


def _holdings(checkpoint: SavedCheckpoint) -> Inventory:
    members, weights, state = checkpoint.members, checkpoint.weights, checkpoint.optimizer
    main = checkpoint.weights_file or checkpoint.optimizer_file or members[0]
    tensors = _tensors(checkpoint)
    values: collections.Counter[str] = collections.Counter()
    for tensor in {tensor.place or name: tensor for name, tensor in tensors.items()}.values():
        values[tensor.dtype] += tensor.count
    generators = tuple(dict.fromkeys(kind for member in members for kind in member.generators))
    good_for, missing = _fitness(checkpoint, generators)
    return Inventory(
        framework=main.document.framework,
        role=Role.BUNDLE if weights and len(members) > 1 else main.role,
        optimizer=state.family if state else None,
        step=checkpoint.step,
        format=main.document.format,
        files=checkpoint.files,
        size=sum(file.stat().st_size for file in checkpoint.files),
        epoch=checkpoint.epoch,
        tensors=len(tensors),
        parameters=values.total() if weights else 0,
        dtype=values.most_common(1)[0][0] if values else None,
        dtypes=dict(collections.Counter(tensor.dtype for tensor in tensors.values()).most_common()),
        layout=weights.layout if weights else None,
        prefix=layout.wrapper(weights.tensors) if weights else None,
        weights_key=main.weights_key or None,
        optimizer_variant=state.variant if state else None,
        optimizer_parameters=len(state.slots) if state else None,
        optimizer_settings=_plain(state.settings) if state else {},
        scheduler=checkpoint.scheduler is not None,
        scheduler_step=moments.count((checkpoint.scheduler or {}).get("last_epoch")),
        generators=generators,
        scaler=any(member.scaler for member in members),
        values=_plain({key: value for member in members for key, value in _values(member).items()}),
        unknown_classes=tuple(dict.fromkeys(name for member in members for name in member.document.classes)),
        good_for=good_for,
        missing=missing,
    )


def _optimizer_notes(checkpoint: SavedCheckpoint) -> list[str]:
    state, holder, notes = checkpoint.optimizer, checkpoint.optimizer_file, []
    if state is None or holder is None:
        return []
    if len(holder.optimizers) > 1:
        notes.append(f"{holder.path.name} holds {len(holder.optimizers)} optimizers. The first is described.")
    elif checkpoint.weights and state.keys is not moments.Keys.POSITION:
        try:
            owners.owners(state, checkpoint.weights)
        except owners.UnmatchedState as error:
            notes.append(f"The optimizer state does not belong to these weights: {error}.")
    if state.framework == "paddle" and not state.slots and state.family is None:
        notes.append("The optimizer has no state: it is SGD, or it has not stepped.")
    stored = moments.smallest_powers(state.slots)
    if stored and state.step is None:
        if betas := powers.usual_betas(stored):
            why = f"Betas of {betas[0]} and {betas[1]} would fit, and give step {powers.steps_from(stored, betas)}"
        else:
            why = "They have underflowed, as in any long run" if powers.underflowed(stored) else "The betas are unusual"
        notes.append(f"Paddle saves no step count or betas, only the betas' powers, which do not give it here. {why}.")
    return notes


def _further_tensors(checkpoint: SavedCheckpoint) -> list[str]:
    holders = collections.Counter(
        key.partition(".")[0]
        for member in checkpoint.members
        for key, value in member.rest.items()
        if isinstance(value, Stored) and "float" in value.dtype and value.count > 1
    )
    listed = some((f"{count} under {key}" for key, count in holders.items()), 8)
    return [f"Further tensors: {listed}."] if holders else []


def summarise(path: Path) -> Summary:
    whole = saved.find(path)
    own = saved.named(whole)
    notes = [*whole.notes, *_optimizer_notes(whole), *_further_tensors(own)]
    if path.is_file() and own.members[0].document.format != trainer.FORMAT and trainer.recognises(path.parent, b""):
        notes.append(f"It is part of a samerun checkpoint, which resumes exactly: inspect {path.parent}.")
    shapes = {name: (tensor.dtype, tensor.shape) for name, tensor in _tensors(own).items()}
    with_siblings = _holdings(whole) if len(whole.members) > len(own.members) else None
    return Summary(whole.path, _holdings(own), with_siblings, shapes, tuple(notes), tuple(saved.further(whole)))
