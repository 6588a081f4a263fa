"""Turn the causes that a search has found into findings and notes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from samerun.callsite import at_place, place, short_path
from samerun.diagnose.compare import Difference
from samerun.diagnose.compare_results import Aspect, ResultDifference
from samerun.diagnose.quoting import quote
from samerun.diagnose.resume import cure_words, lost_state
from samerun.diagnose.resume.checkpoints import ResumePoint
from samerun.diagnose.resume.fixes import Cure, FixSearch
from samerun.diagnose.resume.lost_state import StateLoss
from samerun.diagnose.resume.messages import EXPLAINERS, LossExplanation, ResumeFacts, code_for, position_message, title
from samerun.diagnose.resume.search import LossCause, ResumeSearch
from samerun.findings import Finding, Kind, Stage
from samerun.record.resume import StateRole

_CONFIRMED = "confirmed: the resumed run agrees with all lost state put back, and differs with this left out"
_TRIED = "tried: the resumed run agrees with these statements added, and differs with any of them left out"
_UNCONFIRMED = "not confirmed: no experiment made the resumed run agree, and differ again without this"


def _finding(
    kind: Kind, words: LossExplanation, evidence: str | None, step: int | None, stage: Stage | None
) -> Finding:
    """`evidence` is what has confirmed it, if anything has."""
    return Finding(
        kind,
        words.message,
        words.fix,
        confirmed=evidence is not None,
        evidence=evidence or _UNCONFIRMED,
        fix_evidence="not tried",
        step=step,
        stage=stage,
        **quote(words.site),
    )


def _step(difference: Difference, checkpoint: ResumePoint) -> int | None:
    return None if difference.first_step is None else checkpoint.steps + difference.step


def _effect_on_results(cause: LossCause) -> str:
    """A loss that leaves the steps alone needs a word on why it matters."""
    difference = cause.difference
    if not isinstance(difference, ResultDifference):
        return ""
    where = at_place(difference.ours.site)
    if difference.aspect is Aspect.SAVED_ONCE:
        effect = f"the last model that is saved{where} is not the one that the unbroken run keeps"
        if all(piece.role is StateRole.VARIABLE and piece.is_fresh for piece in cause.loss.pieces):
            effect += ". With a best score that starts again, a worse model overwrites the best one"
    else:
        effect = f"{'the model that is saved' if difference.stage is Stage.SAVE else 'an evaluation'}{where} differs"
    return f"The steps stay the same, but {effect}."


def _untried(causes: Sequence[LossCause], facts: ResumeFacts, fixes: FixSearch | None) -> list[LossExplanation]:
    losses = [cause.loss for cause in causes]
    if losses and losses[0].kind is Kind.LOST_RNG:
        losses = [StateLoss(Kind.LOST_RNG, [piece for loss in losses for piece in loss.pieces])]
    parts = []
    for loss in losses:
        failed = [edit for edit in fixes.failed if edit.piece in loss.pieces] if fixes else []
        tried = {edit.piece.key for edit in failed if edit.piece}
        words = EXPLAINERS[loss.kind](loss, dataclasses.replace(facts, not_enough=tried))
        if failed:
            more = f" Putting it back after {place(failed[0].insertion.place)} was tried, and is not enough."
            words = words._replace(message=words.message + more)
        parts.append(words)
    return parts


def _of_kind(cures: Sequence[Cure], facts: ResumeFacts, fixes: FixSearch | None) -> Finding:
    """A cure without edits stands for a cause whose fix could not be tried."""
    first, checkpoint = cures[0].cause, facts.checkpoint
    parts = _untried([cure.cause for cure in cures if not cure.edits], facts, fixes)
    is_verified, opening = not parts, ""
    if fixes and (edits := [edit for cure in cures for edit in cure.edits]):
        parts.insert(0, cure_words.explained(edits, fixes, checkpoint))
        opening = position_message(facts) if first.loss.kind is Kind.LOST_DATA_POSITION else ""
    message = " ".join(filter(None, [opening, *(part.message for part in parts), _effect_on_results(first)]))
    site = parts[0].site or checkpoint.loaded_at or checkpoint.saved_at
    words = LossExplanation(message, "; ".join(part.fix for part in parts), site)
    evidence = _CONFIRMED if is_verified or first.confirmed else None
    finding = _finding(first.loss.kind, words, evidence, _step(first.difference, checkpoint), first.difference.stage)
    return dataclasses.replace(finding, fix_verified=True, fix_evidence=_TRIED) if is_verified else finding


def findings(search: ResumeSearch, checkpoint: ResumePoint, fixes: FixSearch | None) -> tuple[Finding, ...]:
    """One for each kind of state."""
    opening = lost_state.opening(search.evidence.resumed, 0)
    facts = ResumeFacts(checkpoint, search.evidence.position, opening.pieces if opening else (), search.restored)
    cures, rest, unexplained = list(fixes.cures) if fixes else [], search.causes, search.unexplained
    if fixes and fixes.is_complete:  # any other cause was a knock-on effect
        rest, unexplained = fixes.without_edit, None
    cures += [Cure(cause, []) for cause in rest if not any(cure.cause is cause for cure in cures)]
    by_kind: dict[Kind, list[Cure]] = {}
    for cure in sorted(cures, key=lambda cure: cure.cause.difference.step):
        by_kind.setdefault(cure.cause.loss.kind, []).append(cure)
    found = [_of_kind(each, facts, fixes) for each in by_kind.values()]
    return (*found, *([_unexplained(unexplained, checkpoint)] if unexplained else []))


def search_notes(search: ResumeSearch, checkpoint: ResumePoint, fixes: FixSearch | None) -> list[str]:
    restored = [edit.piece for cure in fixes.cures for edit in cure.edits] if fixes else []
    harmless = [loss for loss in search.harmless if not any(piece in restored for piece in loss.pieces)]
    batches_given = any(cause.loss.batches for cause in search.causes) and not (fixes and fixes.is_complete)
    texts = notes(harmless, checkpoint, batches_given=batches_given)
    if fixes and fixes.remainder:
        later = dataclasses.replace(fixes.remainder, step=checkpoint.steps + fixes.remainder.step)
        texts.append(f"With the steps cured, the runs still {later.describe()}. Check again after the fix.")
    return texts


def _unexplained(difference: Difference, checkpoint: ResumePoint) -> Finding:
    message = (
        "The resumed run differs even with all state put back that samerun can reach. The rest may lie in a loader's "
        "workers, inside a library, in a file, or in the resume command's arguments."
    )
    fix = "give both commands the same settings, and save whatever else training changes"
    words = LossExplanation(message, fix, checkpoint.loaded_at or checkpoint.saved_at)
    return _finding(Kind.UNKNOWN, words, None, _step(difference, checkpoint), difference.stage)


def from_scratch(checkpoint: ResumePoint) -> Finding:
    if checkpoint.files:
        message = f"The resume command reads {short_path(checkpoint.files[0])}, but trains from the start all the same."
        fix = (
            'load it into the model that trains, `model.load_state_dict(checkpoint["model"])`, and go on from its step'
        )
    else:
        message = "The resume command reads none of the files that are saved here, and trains from the start."
        fix = "give --resume-with the option that makes the script resume, and make it look where this line saves"
    evidence = "confirmed: the resumed run's first step is the unbroken run's step 0, bit for bit"
    words = LossExplanation(message, fix, checkpoint.loaded_at or checkpoint.saved_at)
    return _finding(Kind.LOST_WEIGHTS, words, evidence, checkpoint.steps, None)


def notes(harmless: Sequence[StateLoss], checkpoint: ResumePoint, *, batches_given: bool = False) -> list[str]:
    texts = []
    for loss in harmless:
        piece = loss.pieces[0] if loss.pieces else None
        if piece is not None and piece.moves and piece.role not in (StateRole.VARIABLE, StateRole.GRADIENTS):
            what = {StateRole.WEIGHTS: "the weights of ", StateRole.BUFFERS: "the buffers of "}.get(piece.role, "")
            effect, advice = "on the steps compared", "To keep it"
            if batches_given and piece.role is StateRole.GENERATOR:
                effect, advice = "once the batches are right", "If it shuffles or alters the data"
            code = code_for([piece], checkpoint)
            texts.append(f"Lost, but without effect {effect}: {what}{title(piece)}. {advice}, {code}.")
    return texts
