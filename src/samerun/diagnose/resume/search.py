"""Find by experiment which of the lost state changes the result.

All of it is put back into the resumed run, which must then agree with the unbroken one. A loss is confirmed when the
run differs again with this one left out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samerun.causes.generators import name_of
from samerun.diagnose.compare import Difference, StepDifference
from samerun.diagnose.compare_results import ResultDifference
from samerun.diagnose.lab.reruns import ExperimentError
from samerun.diagnose.resume import lost_state
from samerun.diagnose.resume.lost_state import LostPiece, Remedy, StateLoss
from samerun.diagnose.resume.matching import Position, compare_from
from samerun.diagnose.verdicts import flaw
from samerun.record.events import Restored
from samerun.record.resume import ResumePlan
from samerun.record.run import Ending, Run
from samerun.record.steps import Part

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


def _name(piece: LostPiece) -> str:
    return name_of(piece.global_generator) if piece.global_generator else piece.wanted.name.rpartition(":")[2]


def _purpose(loss: StateLoss) -> str:
    names = [_name(piece) for piece in loss.pieces if piece.wanted.name]
    what = names[0] if names and not loss.batches else "the " + loss.kind.value.removeprefix("lost-").replace("-", " ")
    return f"resume with all put back but {what}"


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
        self.evidence, self._resume = evidence, resume
        self._remedies = [Remedy.BATCHES] if evidence.position.surplus else []
        self._bears_batches = True
        self._outcomes: dict[ResumePlan, Difference | None] = {}

    def _losses(self) -> list[StateLoss]:
        scheduled = lost_state.has_scheduler(self.evidence.donor)
        return lost_state.group(self.evidence.lost, self._remedies, self.restored, has_scheduler=scheduled)

    def _plan(self, chosen: Sequence[StateLoss], without: StateLoss | None = None) -> ResumePlan:
        chosen = [loss for loss in chosen if loss is not without]
        batches = self._bears_batches and any(loss.batches for loss in chosen)
        return ResumePlan(
            donor=str(self.evidence.donor.folder),
            put_back=tuple(sorted(piece.key for loss in chosen for piece in loss.pieces)),
            follow_rates=any(loss.rates for loss in chosen),
            follow_batches=batches,
            left_out=tuple(piece.key for piece in without.pieces) if without and batches else (),
        )

    def _run(self, purpose: str, plan: ResumePlan, against: Run | None) -> Run:
        run = self._resume(purpose, plan, against)
        self.restored.update(event.key for event in run.events(Restored))
        return run

    @staticmethod
    def _judge(run: Run, plan: ResumePlan, difference: Difference | None, purpose: str) -> Difference | None:
        # The probe can hand a run its batches, but cannot move the end of its loop.
        ends_elsewhere = isinstance(difference, StepDifference) and difference.part is None
        if difference is not None and not (ends_elsewhere and plan.follow_batches):
            return difference
        if run.ending not in (Ending.FINISHED, Ending.STOPPED) or not run.step_count:
            raise ExperimentError(flaw(run, f"the run to {purpose}"))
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
            if self.causes:
                raise
            if Remedy.BATCHES not in self._remedies or not self._bears_batches:
                self._suspect_all()
                raise
            # A script may fail on a batch of another shape than the one that it has prepared for.
            self._bears_batches, self.harmless = False, []
            self.run()

    def _suspect_all(self) -> None:
        self.harmless = []
        self.causes = [LossCause(loss, self.evidence.difference, False) for loss in self._losses()]

    def _search(self) -> None:
        purpose = "resume with all lost state put back"
        while difference := self._differs(purpose, self._plan(self._losses())):
            if isinstance(difference, ResultDifference) and isinstance(self.evidence.difference, StepDifference):
                # The steps are cured. With their batches handed in, the script may well evaluate at other moments.
                self.judges_results = False
                break
            if (remedy := self._next_remedy(difference)) is None:
                self._search_in_part(difference)
                return
            self._remedies.append(remedy)
            purpose = f"the same, and {remedy.value}"
        everything = self._losses()
        for loss in everything:
            self._sort(loss, self._differs(_purpose(loss), self._plan(everything, loss)), confirmed=True)
        if not self.causes:  # restoring either of two pieces is enough, as with a scheduler and its rate
            self._suspect_all()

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
        baseline = self._run("resume with all that can be put back", self._plan(everything), None)
        for loss in suspects:
            plan = self._plan(everything, loss)
            run = self._run(_purpose(loss), plan, baseline)
            difference = compare_from(baseline, 0, run).step_difference
            self._sort(loss, self._judge(run, plan, difference, _purpose(loss)), confirmed=False)

    def _sort(self, loss: StateLoss, difference: Difference | None, *, confirmed: bool) -> None:
        if difference is None:
            self.harmless.append(loss)
        else:
            self.causes.append(LossCause(loss, difference, confirmed))
