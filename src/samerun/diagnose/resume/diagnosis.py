"""Run a command through, stop it after a checkpoint, resume it, and compare."""

from __future__ import annotations

import dataclasses
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samerun.callsite import short_path
from samerun.diagnose import verdicts
from samerun.diagnose.compare import Difference, RunComparison, compare
from samerun.diagnose.lab.files.workspace import Changes
from samerun.diagnose.lab.reruns import WHAT_IS_UNDONE, ExperimentError, Lab, LabProgress, open_lab, remarks
from samerun.diagnose.resume import checkpoints, explain, fixes, lost_state, matching
from samerun.diagnose.resume.checkpoints import ResumePoint
from samerun.diagnose.resume.fixes import FixSearch
from samerun.diagnose.resume.search import EarlierRuns, ResumeSearch, failure, name_of_run, why_unusable
from samerun.errors import SamerunError
from samerun.findings import Diagnosis, Verdict
from samerun.record import outline
from samerun.record.events import Holding
from samerun.record.outline import RunRole
from samerun.record.plan import Plan
from samerun.record.resume import STATE_FOLDER, ResumePlan, StateRole
from samerun.record.run import Ending, Run
from samerun.wording import counted, duration, enumerated

_USUAL_RUNS = 4, 9
"""How many runs follow the first: for a sound resume, and for one with a fault or two."""


class _NoConclusionError(SamerunError):
    """The script cannot be tested as it is."""


class _NotResumedError(_NoConclusionError):
    """The resume command failed before its first step, or took none."""


@dataclass(frozen=True)
class _Attempt:
    """A stop, and the resume after it."""

    cut: int
    stopped: Run
    files: Changes
    resumed: Run
    checkpoint: ResumePoint
    from_scratch: bool


def _oldest_first(files: Changes) -> Changes:
    """Scripts look for the newest checkpoint, also by the times that a copy does not keep."""

    def age(path: str) -> int:
        kept = files[path]
        return kept.lstat().st_mtime_ns if kept else 0

    return {path: files[path] for path in sorted(files, key=age)}


class _ResumeCheck:
    def __init__(self, lab: Lab, command: Sequence[str], resume: Sequence[str], steps: int | None) -> None:
        self._lab, self._command, self._resume, self._window = lab, command, resume, steps
        self._unbroken: Run
        self._notes: list[str] = []
        self._harmless: list[str] = []
        self._agreed: list[tuple[_Attempt, RunComparison]] = []
        self._search: tuple[ResumeSearch, ResumePoint] | None = None
        self._fixes: FixSearch | None = None
        self._result = verdicts.inconclusive("interrupted before the resume was tested in full.")

    def diagnose(self) -> Diagnosis:
        try:
            self._test()
        except _NoConclusionError as error:
            self._result = verdicts.inconclusive(str(error))
            self._notes += [self._agreement(*each) for each in self._agreed]
        except KeyboardInterrupt:
            self._notes.append("The check was interrupted. This is what it had learned.")
        except (ExperimentError, OSError) as error:
            if self._result.verdict is not Verdict.DIVERGED:
                raise
            self._notes.append(f"The search for {'a fix' if self._fixes else 'causes'} ended early: {error}")
        findings = self._result.findings
        if self._search is not None:
            search, checkpoint = self._search
            findings = explain.findings(search, checkpoint, self._fixes)
            self._notes += explain.search_notes(search, checkpoint, self._fixes)
        harmless = self._harmless if self._result.verdict is Verdict.IDENTICAL else []
        notes = tuple(dict.fromkeys([*self._notes, *harmless, *remarks(self._lab)]))
        return dataclasses.replace(self._result, findings=findings, notes=notes, runs=self._lab.runs)

    def _test(self) -> None:
        cuts = self._run_unbroken()
        while cuts:
            cut, *cuts = cuts
            # The checkpoint that the script resumes from may be one that is first written later.
            may_be_early = cut < max(cuts, default=0) and not checkpoints.has_all_series(self._unbroken, cut)
            try:
                attempt = self._stop_and_resume(cut)
            except _NotResumedError:
                if may_be_early:
                    continue
                raise
            if attempt.from_scratch and may_be_early:
                continue
            comparison = matching.compare_from(self._unbroken, attempt.checkpoint.steps, attempt.resumed)
            if comparison.difference is not None:
                self._investigate(attempt, comparison, comparison.difference)
                return
            self._accept(attempt, comparison)
            self._agreed.append((attempt, comparison))
            if cuts:
                others = checkpoints.cuts(self._unbroken, next(iter(attempt.checkpoint.files), None))
                cuts = [other for other in others if other not in (cut, attempt.checkpoint.steps)][:1]
        self._result = self._identical(self._agreed)

    @staticmethod
    def _agreement(attempt: _Attempt, comparison: RunComparison) -> str:
        start, steps = counted(attempt.checkpoint.steps, "step"), counted(comparison.steps, "step")
        return f"Resumed after {start}, the run agreed with the unbroken one for {steps}."

    def _run_unbroken(self) -> list[int]:
        plan = Plan(ResumePlan(window=self._window))
        unbroken = self._unbroken = self._lab.trial("run unbroken", plan, role=RunRole.UNBROKEN)
        no_step = None if unbroken.step_count else "the command took no step."
        if reason := why_unusable(unbroken, "the command", self._advice_on_timeout()) or no_step:
            headline, line_break, rest = reason.partition("\n")
            if unbroken.ending is Ending.FINISHED and not unbroken.step_count:
                headline += " If it has found a finished checkpoint, move that away."
            raise _NoConclusionError(headline + line_break + rest)
        self._notes += verdicts.unwatched(unbroken)
        if not (cuts := checkpoints.cuts(unbroken)):
            steps = counted(unbroken.step_count, "step")
            what = f"saves only after the last of its {steps}" if checkpoints.saves(unbroken) else None
            raise _NoConclusionError(
                f"the command {what or f'never saves a checkpoint in its {steps}'}, so there is nothing to resume "
                "from. Make it save while it trains, or more often."
            )
        seconds = unbroken.manifest.seconds
        self._lab.progress.say(
            f"One run takes {duration(seconds)}. Expect about {duration(seconds * _USUAL_RUNS[0])} more, or "
            f"{duration(seconds * _USUAL_RUNS[1])} if the resume has a fault."
        )
        return cuts

    def _advice_on_timeout(self) -> str:
        if not (cuts := checkpoints.cuts(self._unbroken)):
            return "It had saved no checkpoint yet. Make it save earlier, or raise --timeout."
        steps = max(1, (self._unbroken.step_count - min(each.steps for each in checkpoints.saves(self._unbroken))) // 2)
        return (
            f"It had passed the checkpoint after {counted(min(cuts), 'step')}. Use --steps {steps}, or raise --timeout."
        )

    def _repeat(self, purpose: str, plan: ResumePlan, limit: int | None = None) -> Run:
        """An unbroken run that captures may time out. That is left to the caller, which has a verdict by then."""
        keep = plan.stop_at is not None  # the resume starts from these files
        run = self._lab.trial(
            purpose, Plan(plan, limit=limit, against=str(self._unbroken.folder)), keep=keep, is_slowed=plan.capture
        )
        if difference := compare(self._unbroken, run).difference:
            raise _NoConclusionError(
                f"the command does not repeat, so its resume cannot be judged. Two unbroken runs "
                f"{difference.describe()}. Find the cause first: samerun check -- {shlex.join(self._command)}"
            )
        is_too_slow = plan.capture and run.ending is Ending.TIMED_OUT
        if not is_too_slow and (reason := why_unusable(run, name_of_run(run, purpose))):
            raise _NoConclusionError(reason)
        return run

    def _limit(self, start: int) -> int:
        """The step limit of a resumed run. Twice the unbroken run's length is enough to show that it runs too long."""
        total = self._unbroken.step_count
        return 2 * total if self._unbroken.ending is Ending.FINISHED else total - start

    def _stop_and_resume(self, cut: int) -> _Attempt:
        lab = self._lab
        after = f"the checkpoint after {counted(cut, 'step')}"
        stopped = self._repeat(f"stop at {after}", ResumePlan(stop_at=cut, describe_at=cut))
        files = _oldest_first(lab.changes[stopped.folder])
        plan = Plan(ResumePlan(describe_at=0), limit=self._limit(cut))
        resumed = lab.trial("resume", plan, command=self._resume, files=files)
        if resumed.ending is Ending.TIMED_OUT and not resumed.step_count:
            raise _NoConclusionError(why_unusable(resumed, "the resume command"))
        checkpoint = checkpoints.taken_up(self._unbroken, stopped, cut, resumed)
        if not checkpoint.files and (others := checkpoints.foreign(stopped, resumed)):
            raise _NotResumedError(
                f"the resume command read {short_path(others[0])}, which was there before the test, and not {after}. "
                "Name the checkpoint that the command writes, or let both commands use an empty folder."
            )
        if not resumed.step_count:
            raise _NotResumedError(f"at {after} ({self._names(stopped, cut)}), {self._why_no_step(resumed, cut)}")
        outline.add(resumed.folder, RunRole.RESUMED, checkpoint.steps)
        from_scratch = checkpoints.same_steps_so_far(self._unbroken, resumed, cut) == [0]
        return _Attempt(cut, stopped, files, resumed, checkpoint, from_scratch)

    @staticmethod
    def _names(stopped: Run, cut: int) -> str:
        paths = dict.fromkeys(short_path(each.path) for each in checkpoints.saves(stopped) if each.steps == cut)
        return ", ".join(list(paths)[:3])

    def _why_no_step(self, resumed: Run, cut: int) -> str:
        if resumed.ending is not Ending.FINISHED:
            return verdicts.flaw(resumed, "the resume command") or ""
        return (
            f"the resume command took no step, where the unbroken run takes {self._unbroken.step_count - cut} more. "
            f"Check where it starts to count.{verdicts.last_output(resumed)}"
        )

    def _accept(self, attempt: _Attempt, comparison: RunComparison) -> None:
        if attempt.resumed.ending is Ending.TIMED_OUT:
            self._notes.append(self._agreement(attempt, comparison))
            raise _NoConclusionError(why_unusable(attempt.resumed, "the resume command"))
        named = [("the command", self._unbroken), ("the resume command", attempt.resumed)]
        verdict = verdicts.without_difference(named, comparison, "")
        if verdict.verdict is not Verdict.IDENTICAL:
            raise _NoConclusionError(verdict.summary.removeprefix("inconclusive: "))
        lost = lost_state.between(attempt.stopped, attempt.checkpoint.steps, attempt.resumed)
        harmless = lost_state.group(lost, has_scheduler=lost_state.has_scheduler(attempt.stopped))
        self._harmless += verdict.notes
        self._harmless += explain.notes(harmless, attempt.checkpoint)

    def _identical(self, agreed: Sequence[tuple[_Attempt, RunComparison]]) -> Diagnosis:
        starts = sorted({attempt.checkpoint.steps for attempt, _ in agreed})
        steps = max(comparison.steps for _, comparison in agreed)
        complete = all(run.ending is Ending.FINISHED for run in (self._unbroken, *(each.resumed for each, _ in agreed)))
        after = " and after ".join(counted(start, "step") for start in starts)
        what = f"resumed after {after}, the run agrees bit for bit with the unbroken one in gradients and weights"
        results = max((comparison.results for _, comparison in agreed), key=lambda each: each.evaluations + each.saves)
        besides = f", and in {enumerated(counts)}" if (counts := verdicts.results_compared(results)) else ""
        summary = f"identical: {what}, to the end of its {self._unbroken.step_count} steps{besides}"
        if not complete:
            reach = f"over {counted(steps, 'step')}{besides}"
            summary = f"identical so far: {what}, {reach}. To compare to the end, use --steps all."
        return Diagnosis(Verdict.IDENTICAL, summary, steps, complete, evaluations=results.evaluations)

    def _investigate(self, attempt: _Attempt, comparison: RunComparison, difference: Difference) -> None:
        lab, unbroken, checkpoint = self._lab, self._unbroken, attempt.checkpoint
        start, finished = checkpoint.steps, unbroken.ending is Ending.FINISHED
        seen = dataclasses.replace(difference, step=start + difference.step)
        summary = f"{seen.describe()}\nThe run was resumed from its checkpoint after {counted(start, 'step')}."
        result = dataclasses.replace(verdicts.diverged(comparison, seen, (unbroken, attempt.resumed)), summary=summary)
        if attempt.from_scratch:
            self._result = dataclasses.replace(result, findings=(explain.from_scratch(checkpoint),))
            return
        lab.progress.say(f"The resumed run {seen.describe()}. Looking for the causes.")
        position = matching.position(unbroken, start, attempt.resumed)
        opening = lost_state.opening(attempt.resumed, 0)
        plan = self._capturing(attempt, position, opening)
        # Only now is it known that the script repeats after the stop too, and so that the resume is to blame.
        purpose = "run unbroken again, and keep its state"
        donor = self._repeat(purpose, plan, None if finished else unbroken.step_count)
        self._result = result

        def resume(purpose: str, given: ResumePlan, against: Run | None) -> Run:
            given = dataclasses.replace(given, has_private_generators=plan.has_private_generators)
            whole = Plan(given, limit=self._limit(start), against=str(against.folder) if against else None)
            return lab.trial(purpose, whole, command=self._resume, files=attempt.files, is_slowed=True)

        has_timed_out = donor.ending is Ending.TIMED_OUT
        described = attempt.stopped if has_timed_out else donor
        lost = lost_state.between(described, start, attempt.resumed, attempt.stopped)
        search = ResumeSearch(resume, EarlierRuns(described, start, attempt.resumed, difference, position, lost))
        self._search = search, checkpoint
        if has_timed_out:
            search.suspect_rest()
            raise failure(donor, purpose)
        search.run()
        if opening is not None and plan.follows:
            self._fixes = FixSearch(search, checkpoint, opening)
            self._fixes.run()

    def _capturing(self, attempt: _Attempt, position: matching.Position, opening: Holding | None) -> ResumePlan:
        checkpoint, start = attempt.checkpoint, attempt.checkpoint.steps
        held = [
            piece for run in (attempt.stopped, attempt.resumed) for each in run.events(Holding) for piece in each.pieces
        ]
        plan = ResumePlan(
            describe_at=start,
            capture=True,
            capture_batches=position.batches_differ or position.surplus != 0,
            has_private_generators=any(each.role is StateRole.GENERATOR and "{name}" in each.save for each in held),
        )
        if opening is None or not fixes.can_be_tried(opening, self._unbroken, checkpoint):
            return plan
        # The stopped run has described another step if the script went on from an older checkpoint.
        lost = [piece.wanted for piece in lost_state.between(attempt.stopped, start, attempt.resumed)]
        followed = fixes.followed(lost if start == attempt.cut else opening.pieces)
        return dataclasses.replace(
            plan, follows=True, followed=followed, saved_from=checkpoint.saved_from, opened_from=opening.stack
        )


def check(
    command: Sequence[str],
    resume: Sequence[str],
    folder: Path,
    progress: LabProgress,
    *,
    steps: int | None,
    timeout: float | None,
) -> Diagnosis:
    with open_lab(command, folder, progress, timeout) as lab:
        reach = "all steps" if steps is None else f"up to {counted(steps, 'step')}"
        progress.say(f"Comparing {reach} after a resume. {WHAT_IS_UNDONE}")
        try:
            diagnosis = _ResumeCheck(lab, command, resume, steps).diagnose()
        finally:
            for captured in folder.glob(f"run-*/{STATE_FOLDER}"):
                shutil.rmtree(captured, ignore_errors=True)
    return dataclasses.replace(diagnosis, notes=(*diagnosis.notes, *dict.fromkeys(lab.workspace.notes)))
