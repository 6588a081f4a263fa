"""Turn the causes that a search has found into findings and notes."""

from __future__ import annotations

from collections.abc import Sequence

from samerun.callsite import short_path
from samerun.diagnose.compare import Difference
from samerun.diagnose.quoting import quote
from samerun.diagnose.resume.checkpoints import ResumePoint
from samerun.diagnose.resume.lost_state import StateLoss
from samerun.diagnose.resume.messages import EXPLAINERS, LossExplanation, ResumeFacts, code_for, title
from samerun.diagnose.resume.search import LossCause, ResumeSearch
from samerun.findings import Finding, Kind, Stage
from samerun.record.resume import StateRole

_CONFIRMED = "confirmed: the resumed run agrees with all lost state put back, and differs with this left out"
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
        step=step,
        stage=stage,
        **quote(words.site),
    )


def _step(difference: Difference, checkpoint: ResumePoint) -> int | None:
    return None if difference.first_step is None else checkpoint.steps + difference.step


def _of_kind(causes: Sequence[LossCause], facts: ResumeFacts) -> Finding:
    first, checkpoint = causes[0], facts.checkpoint
    kind, parts = first.loss.kind, [cause.loss for cause in causes]
    if kind is Kind.LOST_RNG:
        parts = [StateLoss(kind, [piece for loss in parts for piece in loss.pieces])]
    each = [EXPLAINERS[kind](loss, facts) for loss in parts]
    site = each[0].site or checkpoint.loaded_at or checkpoint.saved_at
    words = LossExplanation(" ".join(part.message for part in each), "; ".join(part.fix for part in each), site)
    evidence = _CONFIRMED if first.confirmed else None
    return _finding(kind, words, evidence, _step(first.difference, checkpoint), first.difference.stage)


def findings(search: ResumeSearch, checkpoint: ResumePoint) -> tuple[Finding, ...]:
    """One for each kind of state."""
    facts = ResumeFacts(checkpoint, search.evidence.position, search.evidence.lost, search.restored)
    by_kind: dict[Kind, list[LossCause]] = {}
    for cause in sorted(search.causes, key=lambda cause: cause.difference.step):
        by_kind.setdefault(cause.loss.kind, []).append(cause)
    found = [_of_kind(causes, facts) for causes in by_kind.values()]
    return (*found, *([_unexplained(search.unexplained, checkpoint)] if search.unexplained else []))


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
