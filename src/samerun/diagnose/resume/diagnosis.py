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
from samerun.diagnose.resume import checkpoints, explain, lost_state, matching
from samerun.diagnose.resume.checkpoints import ResumePoint
from samerun.diagnose.resume.search import EarlierRuns, ResumeSearch
from samerun.errors import SamerunError
from samerun.findings import Diagnosis, Verdict
from samerun.record import outline
from samerun.record.outline import RunRole
from samerun.record.plan import Plan
from samerun.record.resume import STATE_FOLDER, ResumePlan
from samerun.record.run import Ending, Run
from samerun.wording import counted, duration, enumerated

_USUAL_RUNS = 5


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
        self._search: tuple[ResumeSearch, ResumePoint] | None = None
        self._result = verdicts.inconclusive("interrupted before the resume was tested in full.")

    def diagnose(self) -> Diagnosis:
        try:
            self._test()
        except _NoConclusionError as error:
            self._result = verdicts.inconclusive(str(error))
        except KeyboardInterrupt:
            self._notes.append("The check was interrupted. This is what it had learned.")
        except (ExperimentError, OSError) as error:
            if self._result.verdict is not Verdict.DIVERGED:
                raise
            self._notes.append(f"The search for causes ended early: {error}")
        findings = self._result.findings
        if self._search is not None:
            search, checkpoint = self._search
            findings, given = explain.findings(search, checkpoint), any(each.loss.batches for each in search.causes)
            self._notes += explain.notes(search.harmless, checkpoint, batches_given=given)
        harmless = self._harmless if self._result.verdict is Verdict.IDENTICAL else []
        notes = tuple(dict.fromkeys([*self._notes, *harmless, *remarks(self._lab)]))
        return dataclasses.replace(self._result, findings=findings, notes=notes, runs=self._lab.runs)

    def _test(self) -> None:
        cuts = self._run_unbroken()
        agreed: list[tuple[_Attempt, RunComparison]] = []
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
            agreed.append((attempt, comparison))
            if cuts:
                others = checkpoints.cuts(self._unbroken, next(iter(attempt.checkpoint.files), None))
                cuts = [other for other in others if other not in (cut, attempt.checkpoint.steps)][:1]
        self._result = self._identical(agreed)

    def _run_unbroken(self) -> list[int]:
        plan = Plan(ResumePlan(window=self._window))
        unbroken = self._unbroken = self._lab.trial("run unbroken", plan, role=RunRole.UNBROKEN)
        no_step = None if unbroken.step_count else "the command took no step."
        if reason := verdicts.flaw(unbroken, "the command") or no_step:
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
            f"One run takes {duration(seconds)}. Expect about {duration(seconds * _USUAL_RUNS)} more."
        )
        return cuts

    def _repeat(self, purpose: str, plan: ResumePlan, limit: int | None = None) -> Run:
        keep = plan.stop_at is not None  # the resume starts from these files
        run = self._lab.trial(purpose, Plan(plan, limit=limit, against=str(self._unbroken.folder)), keep=keep)
        if difference := compare(self._unbroken, run).difference:
            raise _NoConclusionError(
                f"the command does not repeat, so its resume cannot be judged. Two unbroken runs "
                f"{difference.describe()}. Find the cause first: samerun check -- {shlex.join(self._command)}"
            )
        if reason := verdicts.flaw(run, "the command's second run"):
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
        plan = ResumePlan(
            describe_at=start, capture=True, capture_batches=position.batches_differ or position.surplus != 0
        )
        # Only now is it known that the script repeats after the stop too, and so that the resume is to blame.
        donor = self._repeat("run unbroken again, and keep its state", plan, None if finished else unbroken.step_count)
        self._result = result

        def resume(purpose: str, plan: ResumePlan, against: Run | None) -> Run:
            whole = Plan(plan, limit=self._limit(start), against=str(against.folder) if against else None)
            return lab.trial(purpose, whole, command=self._resume, files=attempt.files)

        lost = lost_state.between(donor, start, attempt.resumed)
        search = ResumeSearch(resume, EarlierRuns(donor, start, attempt.resumed, difference, position, lost))
        self._search = search, checkpoint
        search.run()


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
        reach = "to its end" if steps is None else f"until {counted(steps, 'step')} after its first checkpoint"
        progress.say(f"samerun will run your command {reach}, then stop and resume it several times. {WHAT_IS_UNDONE}")
        try:
            diagnosis = _ResumeCheck(lab, command, resume, steps).diagnose()
        finally:
            for captured in folder.glob(f"run-*/{STATE_FOLDER}"):
                shutil.rmtree(captured, ignore_errors=True)
    return dataclasses.replace(diagnosis, notes=(*diagnosis.notes, *dict.fromkeys(lab.workspace.notes)))
