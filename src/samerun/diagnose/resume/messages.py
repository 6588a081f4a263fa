"""Put lost state into words where no fix could be tried: what is missing, and the code that should restore it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samerun.callsite import Site, place
from samerun.causes.generators import name_of
from samerun.diagnose.resume import lost_state
from samerun.diagnose.resume.checkpoints import ResumePoint
from samerun.diagnose.resume.lost_state import LostPiece, StateLoss
from samerun.diagnose.resume.matching import Position
from samerun.findings import Kind
from samerun.record.events import Held
from samerun.record.resume import BINDING, FITS_HALF, StateRole
from samerun.record.resume_trail import source_of
from samerun.wording import counted

_SHOWN = 4
_STAND_INS = {StateRole.WEIGHTS: "model", StateRole.BUFFERS: "model", StateRole.SETTINGS: "optimizer"}
_HOOKS = {
    "lightning": "in on_save_checkpoint and on_load_checkpoint",
    "pytorch_lightning": "in on_save_checkpoint and on_load_checkpoint",
    "transformers": "in a TrainerCallback's on_save and on_train_begin",
}


class LossExplanation(NamedTuple):
    message: str
    fix: str
    site: Site | None


@dataclass(frozen=True)
class ResumeFacts:
    checkpoint: ResumePoint
    position: Position
    held: Sequence[Held]
    """All state of the resumed run."""
    restored: Collection[str]
    """The generators that the script restores."""
    not_enough: Collection[str] = ()
    """The pieces whose value at the checkpoint was put back by a statement, which did not cure the run."""


def _name(piece: LostPiece) -> str:
    return piece.found.name.rpartition(":")[2] or _STAND_INS.get(piece.role, piece.role.value)


def title(piece: LostPiece, name: str = "") -> str:
    name = name or _name(piece)
    if piece.global_generator is not None:
        return name_of(piece.global_generator)
    if piece.role is StateRole.GENERATOR:
        return f"the generator `{name}`"
    return f"`{name}`" + (f" ({piece.found.type_name})" if piece.found.type_name else "")


def _sentence(subject: LostPiece, text: str) -> str:
    """The name of a global generator begins with a library's, which keeps its spelling."""
    return text if subject.global_generator else text[0].upper() + text[1:]


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f", and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


def _contrast(piece: LostPiece) -> list[str]:
    """A phrase for each number of the piece that differs, with both values."""
    pairs = ((name, piece.found.entries.get(name, "#"), piece.wanted.entries.get(name, "#")) for name in piece.entries)
    return [
        f"{name or _name(piece)} is {found} instead of {wanted}"
        for name, found, wanted in pairs
        if "#" not in found + wanted and not name.startswith("_")
    ]


def _numbers(pieces: Sequence[LostPiece]) -> str:
    contrasts = list(dict.fromkeys(text for piece in pieces for text in _contrast(piece)))
    return f": {listed(contrasts)}" if contrasts else ""


def _slot(piece: LostPiece) -> str:
    name = piece.global_generator.name.lower() if piece.global_generator else _name(piece).rpartition(".")[2]
    return f'checkpoint["{name}"]' if name.isidentifier() else f'checkpoint["{piece.role.value}"]'


def code_for(pieces: Sequence[LostPiece], checkpoint: ResumePoint, when: str = "") -> str:
    saves = dict.fromkeys(f"{_slot(piece)} = {piece.found.save.format(name=_name(piece))}" for piece in pieces)
    loads = dict.fromkeys(piece.found.load.format(name=_name(piece), saved=_slot(piece)) for piece in pieces)
    if hooks := _HOOKS.get(checkpoint.library):
        return f"{hooks}, save `{'; '.join(saves)}` and restore `{'; '.join(loads)}`"
    where = f" at {place(checkpoint.saved_at)}" if checkpoint.saved_at else ""
    return f"save `{'; '.join(saves)}`{where}, and on resume call `{'; '.join(loads)}`{when}"


def _tensors(piece: LostPiece) -> str:
    differing, total = piece.entries, len(piece.wanted.entries)
    if len(differing) == total:
        return f"all {piece.role.value} of {title(piece)}"
    return f"{len(differing)} of the {total} {piece.role.value} of {title(piece)} ({listed(differing)})"


def _model(loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    piece, checkpoint = loss.pieces[0], facts.checkpoint
    if piece.role is StateRole.VARIABLE:
        return _variables(loss, facts)
    site, code = piece.found.loaded_at, code_for([piece], checkpoint)
    if piece.found.detail == FITS_HALF != piece.wanted.detail:
        message = f"The weights of {title(piece)} come back rounded to half precision."
        return LossExplanation(
            message, f"keep float32 in the checkpoint that you resume from: {code}", checkpoint.saved_at
        )
    if not piece.is_fresh:
        message = f"After the resume, {_tensors(piece)} differ from those that the run had at the checkpoint."
        fix = f"save the model that trains, with the rest of the checkpoint, and change nothing after the load: {code}"
        return LossExplanation(message, fix, site or checkpoint.loaded_at)
    message = f"After the resume, {_tensors(piece)} are as they were before training."
    if site is None:
        return LossExplanation(f"{message} Nothing is loaded into this model.", code, piece.found.site)
    fix = f"save the whole state of the object that you load into, and load it strictly: {code}"
    return LossExplanation(
        f"{message} This load leaves them out: their keys are missing, or have another prefix.", fix, site
    )


def _binding(piece: LostPiece, facts: ResumeFacts) -> LossExplanation:
    message = f"{title(piece)} is bound to a copy: it updates the tensors that the model had when this line built it."
    fix = "build the optimizer only after the model or its tensors have been replaced, and then load its state"
    loads = filter(None, (held.loaded_at for held in facts.held if held.role is StateRole.WEIGHTS))
    if load := next((site for site in loads if re.search(r"\bassign\s*=", source_of(site))), None):
        message += f" The load at {place(load)} replaces them."
        fix = f"load without `assign=True` at {place(load)}, or {fix}"
    return LossExplanation(message, fix, piece.found.site)


def _optimizer(loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    piece = loss.pieces[0]
    if piece.role is StateRole.GRADIENTS:
        message = "The checkpoint is written while gradients are being accumulated, and does not hold them."
        fix = "save right after an update, or end the accumulation first: `optimizer.step()`, then clear the gradients"
        return LossExplanation(message, fix, facts.checkpoint.saved_at)
    if BINDING in piece.wanted.entries:
        return _binding(piece, facts)
    site, numbers = (
        piece.found.loaded_at,
        _numbers([each for each in loss.pieces if each.role is not StateRole.OPTIMIZER]),
    )
    if site is None:
        message = f"Nothing is loaded into {title(piece)}, the optimizer that trains, so it starts afresh{numbers}."
        return LossExplanation(
            message, code_for([piece], facts.checkpoint, ", after this line has built it"), piece.found.site
        )
    what = "no state" if not piece.found.entries else "another state than it had at the checkpoint"
    fix = f"save it after the update, and leave the loaded state as it is: {code_for([piece], facts.checkpoint)}"
    return LossExplanation(f"{title(piece)} has {what} when training goes on, in spite of this load.", fix, site)


def _schedule(loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    checkpoint, numbers = facts.checkpoint, _numbers(loss.pieces)
    schedulers = [piece for piece in loss.pieces if piece.role is StateRole.SCHEDULER]
    if any(piece.role is StateRole.VARIABLE for piece in loss.pieces):
        return _variables(loss, facts)
    if not schedulers:
        return _rate(loss, facts)
    # The outermost is built last, and its state holds that of the others.
    piece = schedulers[0]
    if piece.is_fresh and piece.found.loaded_at is None:
        unloaded = [each for each in loss.pieces if each.role is StateRole.SETTINGS and each.found.loaded_at is None]
        code = code_for([*(each for each in unloaded if each.wanted.saved_with), piece], checkpoint)
        return LossExplanation(f"{title(piece)} starts its schedule again{numbers}.", code, piece.found.site)
    message = f"{title(piece)} goes on from another point of its schedule{numbers}."
    code = code_for([piece], checkpoint)
    if piece.found.loaded_at is None:
        return LossExplanation(message, code, piece.found.site)
    # The counters tell whether it is behind, as after a save before its step, or ahead.
    counts = [held.entries.get("last_epoch", "") for held in (piece.found, piece.wanted)]
    if all(count.isdecimal() for count in counts) and int(counts[0]) > int(counts[1]):
        return LossExplanation(message, f"do not call `{_name(piece)}.step()` again on resume", piece.found.loaded_at)
    return LossExplanation(message, f"save after `{_name(piece)}.step()`, not before it", checkpoint.saved_at)


def _rate(loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    message = f"The learning rate takes another course after the resume{_numbers(loss.pieces)}."
    site = facts.checkpoint.loaded_at
    fix = (
        "save the rate, and set it on resume: build the scheduler before you load the optimizer's state, and load "
        "both; for a rate set by hand, compute it from the step"
    )
    return LossExplanation(message, fix, next((piece.found.loaded_at for piece in loss.pieces), None) or site)


def _variables(loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    names = listed([title(piece) for piece in loss.pieces])
    message = f"Training changes {names}, which the resume does not restore{_numbers(loss.pieces)}."
    fix = code_for(loss.pieces[:_SHOWN], facts.checkpoint)
    if all(map(lost_state.is_mode, loss.pieces)):
        message = f"The model trains in another mode after the resume{_numbers(loss.pieces[:1])}."
        fix = "call `model.train()` at the start of every epoch, and after every evaluation"
    return LossExplanation(message, fix, facts.checkpoint.loaded_at)


def _scaler(loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    piece, checkpoint = loss.pieces[0], facts.checkpoint
    message = f"{title(piece)} has another state after the resume{_numbers(loss.pieces)}. So other updates overflow."
    if piece.found.loaded_at is None:
        return LossExplanation(message, code_for(loss.pieces, checkpoint), piece.found.site)
    return LossExplanation(
        message, f"save after `{_name(piece)}.update()`: {code_for(loss.pieces, checkpoint)}", checkpoint.saved_at
    )


def _generators_within_epoch(loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    names = listed([title(piece) for piece in loss.pieces])
    message = (
        f"The resumed run needs an earlier state of {names} too, as it does to shuffle an epoch that is under way."
    )
    fix = (
        "also save the state with which the epoch began. On resume restore that, shuffle, and skip the batches that "
        f"are done. For the rest, {code_for(loss.pieces, facts.checkpoint, ' after the skipping')}"
    )
    return LossExplanation(message, fix, facts.checkpoint.loaded_at)


def _generators(loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    checkpoint = facts.checkpoint
    missing = [piece for piece in loss.pieces if piece.key not in facts.restored]
    mistimed = [piece for piece in loss.pieces if piece.key in facts.restored]
    if checkpoint.within_epoch is not False and any(piece.key in facts.not_enough for piece in loss.pieces):
        return _generators_within_epoch(loss, facts)
    messages, fixes = [], []
    for piece in missing:
        where = f" Training draws from it at {place(piece.wanted.site)}." if piece.wanted.site else ""
        messages.append(_sentence(piece, f"{title(piece)} is not restored, so other random numbers follow.{where}"))
    if missing:
        fixes.append(code_for(missing, checkpoint, ", last before the loop"))
    names = listed([title(piece) for piece in mistimed])
    if mistimed and checkpoint.library == "transformers":
        messages.append(
            f"Trainer restores {names} only after it has fetched the first batches, and its loader reads one batch "
            "ahead. So a collator or data set that draws random numbers, as for masking, makes other batches."
        )
        fixes.append(
            'save at the ends of epochs, with `save_strategy="epoch"`, or let the collator draw from a generator that '
            "it seeds from the batch itself: `torch.Generator().manual_seed(int(input_ids.sum()))`"
        )
    elif mistimed:
        messages.append(
            _sentence(mistimed[0], f"{names} is restored, but the way from there to the next step draws other ")
            + "numbers than in the unbroken run, as does a model built after the load, a new pass over a loader, "
            "or an evaluation."
        )
        fixes.append(
            "take its state last before the next batch, and within an epoch also keep the state with which the epoch "
            f"began, to shuffle and skip with: {code_for(mistimed, checkpoint, ', last before the next batch')}"
        )
    return LossExplanation(" ".join(messages), "; ".join(fixes), checkpoint.loaded_at)


def position_message(facts: ResumeFacts) -> str:
    position, start = facts.position, facts.checkpoint.steps
    message = "The resumed run gets other batches than the unbroken one."
    if position.first_batch_of not in (None, start):
        message = f"The resumed run goes on with the batch of step {position.first_batch_of}, not of step {start}."
    elif not position.batches_differ:
        message = "The resumed run does not end where the unbroken one does."
    if position.surplus:
        message += f" It {'repeats' if position.surplus > 0 else 'skips'} {counted(abs(position.surplus), 'step')}."
    return message


def _data_position(_loss: StateLoss, facts: ResumeFacts) -> LossExplanation:
    position, start = facts.position, facts.checkpoint.steps
    first = position.first_batch_of
    if (second := facts.checkpoint.unfinished_pass) and position.batches_differ and not position.surplus:
        message = (
            f"{position_message(facts)} This line reads a second loader. The unbroken run goes on with its pass over "
            "that loader, and the resumed run starts a new one."
        )
        fix = (
            "as each epoch begins, seed the random generators from its number, and then start a new pass over the "
            f"loader that {place(second)} reads"
        )
        return LossExplanation(message, fix, second)
    if not position.batches_differ or (position.surplus and facts.checkpoint.within_epoch is False):
        fix = 'go on with the first step or epoch that is not done, as in `start = checkpoint["last_done"] + 1`'
    elif first is not None and first > start:
        fix = f"skip only the batches that are done, and in one place only: here {first - start} too many are skipped"
    elif facts.checkpoint.within_epoch or (
        first is not None and first < start and facts.checkpoint.within_epoch is None
    ):
        fix = (
            "save how many batches of the epoch are done, and on resume rebuild that epoch's order and skip them: "
            '`batches = itertools.islice(batches, checkpoint["batches_done"], None)`'
        )
    else:
        fix = (
            "make each epoch's order and augmentation depend on its number alone: seed them from it as the epoch "
            "begins, in a loader's workers too, which must then not be persistent (`persistent_workers=False`)"
        )
    return LossExplanation(position_message(facts), fix, facts.checkpoint.loaded_at)


EXPLAINERS: dict[Kind, Callable[[StateLoss, ResumeFacts], LossExplanation]] = {
    Kind.LOST_WEIGHTS: _model,
    Kind.LOST_BUFFERS: _model,
    Kind.LOST_OPTIMIZER: _optimizer,
    Kind.LOST_SCHEDULER: _schedule,
    Kind.LOST_SCALER: _scaler,
    Kind.LOST_RNG: _generators,
    Kind.LOST_DATA_POSITION: _data_position,
}
