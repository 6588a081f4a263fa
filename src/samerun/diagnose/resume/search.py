"""Find by experiment which of the lost state changes the result.

All of it is put back into the resumed run, which must then agree with the unbroken one. A loss is confirmed when the
run differs again with this one left out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from samerun.causes.generators import name_of
from samerun.diagnose.compare import Difference, StepDifference
from samerun.diagnose.compare_results import ResultDifference
from samerun.diagnose.lab.reruns import ExperimentError
from samerun.diagnose.resume import lost_state
from samerun.diagnose.resume.lost_state import LostPiece, Remedy, StateLoss
from samerun.diagnose.resume.matching import Position, compare_from
from samerun.diagnose.verdicts import flaw, last_output
from samerun.record.events import Restored
from samerun.record.resume import ResumePlan, StateRole
from samerun.record.run import Ending, Run
from samerun.record.steps import Part
from samerun.wording import counted

T = TypeVar("T")

Resume = Callable[[str, ResumePlan, Run | None], Run]
"""Runs the resume command under a plan, and stops it where it parts from a record."""

_REMEDIES = {
    None: (Remedy.BATCHES,),
    Part.BATCH: (Remedy.BATCHES, Remedy.VARIABLES),
    Part.WEIGHTS: (Remedy.RATES, Remedy.VARIABLES),
}


@dataclass(frozen=True)
class LossCause:
    loss: StateLoss
    difference: Difference
    """What this loss alone does. Its steps count from the resume."""
    confirmed: bool


@dataclass(frozen=True)
class EarlierRuns:
    """What the runs before the search have shown."""

    donor: Run
    """Unbroken, with its state captured as step `start` opened."""
    start: int
    resumed: Run
    difference: Difference
    position: Position
    lost: Sequence[LostPiece]


def name_of_piece(piece: LostPiece) -> str:
    return name_of(piece.global_generator) if piece.global_generator else piece.wanted.name.rpartition(":")[2]


def _purpose(loss: StateLoss) -> str:
    names = [name_of_piece(piece) for piece in loss.pieces if piece.wanted.name]
    what = names[0] if names and not loss.batches else "the " + loss.kind.value.removeprefix("lost-").replace("-", " ")
    if len(names) > 1 and loss.pieces[0].role is StateRole.VARIABLE:
        what = "the script's variables"
    return f"resume with all put back but {what}"


def _is_of_variables(loss: StateLoss) -> bool:
    return any(piece.role is StateRole.VARIABLE and not lost_state.is_mode(piece) for piece in loss.pieces)


def why_unusable(run: Run, name: str, advice: str = "") -> str | None:
    """As `flaw`, with advice on a timeout that fits how far the run had come."""
    if run.ending is not Ending.TIMED_OUT:
        return flaw(run, name)
    seconds = f"{run.manifest.seconds:.0f}"
    if not run.step_count:
        advice = f"It may be waiting for something. If it is only slow to start, give a --timeout above {seconds}."
    reached = f"and {counted(run.step_count, 'step')}" if run.step_count else "before its first step"
    advice = advice or f"Give a --timeout above {seconds}, or compare fewer steps with --steps."
    return f"{name} timed out after {seconds} s {reached}. {advice}{last_output(run)}"


def name_of_run(run: Run, purpose: str) -> str:
    """As the progress has announced it."""
    return f"{run.folder.name.replace('-', ' ')} ({purpose})"


def failure(run: Run, purpose: str) -> ExperimentError:
    return ExperimentError(why_unusable(run, name_of_run(run, purpose)))


def smallest_part(items: Sequence[T], suffices: Callable[[Sequence[T]], bool], given: Sequence[T] = ()) -> list[T]:
    """A part of `items` that suffices beside `given`, and from which no item can be left out.

    All of them must suffice, and none must not. It takes fewest trials if the needed items come first.
    """
    if len(items) <= 1:
        return list(items)
    first, second = items[: (len(items) + 1) // 2], items[(len(items) + 1) // 2 :]
    if suffices([*given, *first]):
        return smallest_part(first, suffices, given)
    later = smallest_part(second, suffices, [*given, *first])
    return later if suffices([*given, *later]) else [*smallest_part(first, suffices, [*given, *later]), *later]


class ResumeSearch:
    def __init__(self, resume: Resume, evidence: EarlierRuns) -> None:
        self.causes: list[LossCause] = []
        """Grows as the search goes, so that an interrupted one has something to show."""
        self.harmless: list[StateLoss] = []
        self.unexplained: Difference | None = None
        """What remains with everything put back."""
        self.restored: set[str] = set()
        self.judges_results = True
        """False if the experiments show only what changes the steps."""
        self.evidence, self.resume = evidence, resume
        self._remedies = [Remedy.BATCHES] if evidence.position.surplus else []
        self._bears_batches, self._has_timed_out = True, False
        self._outcomes: dict[ResumePlan, Difference | None] = {}

    def _losses(self) -> list[StateLoss]:
        scheduled = lost_state.has_scheduler(self.evidence.donor)
        return lost_state.group(self.evidence.lost, self._remedies, self.restored, has_scheduler=scheduled)

    def plan(self, chosen: Sequence[StateLoss], keeping: Sequence[str] = ()) -> ResumePlan:
        """Put back these losses. Handing in the batches leaves the pieces in `keeping` as the script has them."""
        batches = self._bears_batches and any(loss.batches for loss in chosen)
        return ResumePlan(
            donor=str(self.evidence.donor.folder),
            put_back=tuple(sorted(piece.key for loss in chosen for piece in loss.pieces)),
            follow_rates=any(loss.rates for loss in chosen),
            follow_batches=batches,
            left_out=tuple(keeping) if batches else (),
        )

    def _without(self, everything: Sequence[StateLoss], loss: StateLoss) -> ResumePlan:
        return self.plan([other for other in everything if other is not loss], [piece.key for piece in loss.pieces])

    def _run(self, purpose: str, plan: ResumePlan, against: Run | None) -> Run:
        run = self.resume(purpose, plan, against)
        self._has_timed_out = run.ending is Ending.TIMED_OUT
        self.restored.update(event.key for event in run.events(Restored))
        return run

    @staticmethod
    def _judge(run: Run, plan: ResumePlan, difference: Difference | None, purpose: str) -> Difference | None:
        # The probe can hand a run its batches, but cannot move the end of its loop.
        ends_elsewhere = isinstance(difference, StepDifference) and difference.part is None
        if difference is not None and not (ends_elsewhere and plan.follow_batches):
            return difference
        if run.ending not in (Ending.FINISHED, Ending.STOPPED) or not run.step_count:
            raise failure(run, purpose)
        return None

    def _differs(self, purpose: str, plan: ResumePlan) -> Difference | None:
        evidence = self.evidence
        if not (plan.put_back or plan.follow_batches or plan.follow_rates):
            return evidence.difference
        if plan not in self._outcomes:
            run = self._run(purpose, dataclasses.replace(plan, against_from=evidence.start), evidence.donor)
            difference = compare_from(evidence.donor, evidence.start, run).difference
            self._outcomes[plan] = self._judge(run, plan, difference, purpose)
        found = self._outcomes[plan]
        return found if self.judges_results or isinstance(found, StepDifference) else None

    def _next_remedy(self, difference: Difference) -> Remedy | None:
        position = self.evidence.position
        wanted: tuple[Remedy, ...] = (Remedy.VARIABLES, Remedy.BATCHES)
        if isinstance(difference, StepDifference):
            wanted = _REMEDIES.get(difference.part, wanted)
        useless = [] if position.batches_differ or position.surplus else [Remedy.BATCHES]
        return next((remedy for remedy in wanted if remedy not in (*self._remedies, *useless)), None)

    def run(self) -> None:
        try:
            self._search()
        except ExperimentError:
            if self.causes or self.harmless:
                self.suspect_rest()
                raise
            if Remedy.BATCHES not in self._remedies or not self._bears_batches or self._has_timed_out:
                self.suspect_rest()
                raise
            # A script may fail on a batch of another shape than the one that it has prepared for.
            self._bears_batches, self.harmless = False, []
            self.run()

    def suspect_rest(self) -> None:
        """Whatever no experiment has blamed or cleared is a suspect, but no variable: most only count or log."""
        judged = [*self.harmless, *(cause.loss for cause in self.causes)]
        rest = (loss for loss in self._losses() if loss not in judged and not _is_of_variables(loss))
        self.causes += [LossCause(loss, self.evidence.difference, False) for loss in rest]

    def _search(self) -> None:
        purpose = "resume with all lost state put back"
        while difference := self._differs(purpose, self.plan(self._losses())):
            if isinstance(difference, ResultDifference) and isinstance(self.evidence.difference, StepDifference):
                # The steps are cured. With their batches handed in, the script may well evaluate at other moments.
                self.judges_results = False
                break
            if (remedy := self._next_remedy(difference)) is None:
                self._search_in_part(difference)
                return
            self._remedies.append(remedy)
            purpose = f"resume with all lost state put back, and {remedy.value}"
        everything = self._losses()
        for loss in everything:
            difference = self._differs(_purpose(loss), self._without(everything, loss))
            if difference is not None and _is_of_variables(loss):
                self._narrow(loss, [other for other in everything if other is not loss])
            else:
                self._sort(loss, difference, confirmed=True)
        if not self.causes:  # restoring either of two pieces is enough, as with a scheduler and its rate
            self.harmless = []
            self.suspect_rest()

    def _narrow(self, variables: StateLoss, others: Sequence[StateLoss]) -> None:
        """Blame only the variables without which the run differs."""

        def differs(pieces: Sequence[LostPiece]) -> Difference | None:
            purpose = f"resume with {counted(len(pieces), 'variable')} of {len(variables.pieces)} put back"
            return self._differs(purpose, self.plan([*others, StateLoss(variables.kind, list(pieces))]))

        needed = smallest_part(variables.pieces, lambda pieces: differs(pieces) is None)
        for piece in needed:
            if difference := differs([other for other in needed if other is not piece]):
                kind = lost_state.kind_of_variable(piece, changes_steps=isinstance(difference, StepDifference))
                self.causes.append(LossCause(StateLoss(kind, [piece]), difference, True))

    def _search_in_part(self, remainder: Difference) -> None:
        """The runs differ even with all state put back. Find what changes the run, without confirming it."""
        if Remedy.VARIABLES in self._remedies:  # restoring variables did not help, and some only hold the batch
            self._remedies.remove(Remedy.VARIABLES)
        everything = self._losses()
        self.causes += [LossCause(loss, remainder, False) for loss in everything if loss.batches]
        self.unexplained = None if self.causes else remainder
        suspects = [loss for loss in everything if not loss.batches]
        if not suspects:
            return
        baseline = self._run("resume with all that can be put back", self.plan(everything), None)
        for loss in suspects:
            plan = self._without(everything, loss)
            run = self._run(_purpose(loss), plan, baseline)
            difference = compare_from(baseline, 0, run).step_difference
            self._sort(loss, self._judge(run, plan, difference, _purpose(loss)), confirmed=False)

    def _sort(self, loss: StateLoss, difference: Difference | None, *, confirmed: bool) -> None:
        if difference is None:
            self.harmless.append(loss)
        else:
            self.causes.append(LossCause(loss, difference, confirmed))
