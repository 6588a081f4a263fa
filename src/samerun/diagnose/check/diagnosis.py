"""`samerun check`: run a command twice, and if the runs differ, find out why."""

from __future__ import annotations

import dataclasses
import functools
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from samerun.diagnose import verdicts
from samerun.diagnose.check import explain
from samerun.diagnose.check.experiments import ALL_RELEASED, BASELINE, RERUN_PINS, Experiments, with_timed
from samerun.diagnose.check.fixes import patches
from samerun.diagnose.check.fixes.trials import Trials
from samerun.diagnose.check.search import Search
from samerun.diagnose.check.suspects import is_log
from samerun.diagnose.compare import Difference, RunComparison, compare
from samerun.diagnose.compare_results import ResultDifference
from samerun.diagnose.lab.files.workspace import Changes
from samerun.diagnose.lab.reruns import (
    WHAT_IS_UNDONE,
    ExperimentError,
    ExperimentTimeoutError,
    Lab,
    LabProgress,
    open_lab,
    remarks,
)
from samerun.errors import SamerunError
from samerun.errors import explain as explain_error
from samerun.findings import Diagnosis, Finding, Verdict
from samerun.record.events import EVENTS_FILE, GpuHazard, Sighting
from samerun.record.plan import REMEMBERED_RESULTS, CheckPlan, Plan, Source
from samerun.record.run import MANIFEST_FILE, Ending, Run
from samerun.wording import counted, duration

_WHOLE_EXPERIMENTS, _SHORT_EXPERIMENTS = 6, 2
"""What one cause and its fix usually take. The slow baseline counts twice, and some causes need it repeated."""
_FRESH_STARTS = 1.5
"""The second run imports everything anew, and so does an experiment in about every other diagnosis."""
_SECONDS_AROUND_RUN = 0.1


class CheckProgress(LabProgress, Protocol):
    def found(self, findings: Sequence[Finding]) -> None:
        """The causes are known, and their fixes are about to be tried."""


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _may_have_used(written: Mapping[str, object], rerun: Run) -> bool:
    """Whether the rerun read an earlier run's file. Native code reads unseen, so any that it left as it was counts."""
    if any(sighting.source is Source.LEFTOVER and sighting.direct for sighting in rerun.events(Sighting)):
        return True
    kept = (path for path, version in written.items() if _version(path) == version)
    return not all(map(is_log, kept))


def _teardown_seconds(run: Run) -> float:
    """From the script's last event until its record was sealed. Experiments skip most of that."""
    return (run.folder / MANIFEST_FILE).stat().st_mtime - (run.folder / EVENTS_FILE).stat().st_mtime


class _Check:
    def __init__(
        self,
        lab: Lab,
        progress: CheckProgress,
        command: Sequence[str],
        runs: int,
        limit: int | None,
        *,
        for_patch: bool,
    ) -> None:
        self.trials: Trials | None = None
        self._limit, self._progress, self._for_patch = limit, progress, for_patch
        self._lab, self._command, self._wanted = lab, command, runs
        self._natural: list[Run] = []
        self._notes: list[str] = []
        self._search: Search | None = None
        self._left: Changes = {}
        """What the plain runs have left on disk."""
        self._starts_afresh = False
        """Each further run starts from the original files, and not from those that the last one left."""
        self._result = verdicts.inconclusive("interrupted before two runs were compared.")

    def diagnose(self) -> Diagnosis:
        try:
            self._compare_runs()
        except KeyboardInterrupt:
            self._notes.append("The check was interrupted. This is what it had learned.")
        except ExperimentTimeoutError as error:
            self._notes.append(f"The search for causes ended early, and this is what it had learned: {error}")
        except ExperimentError as error:
            advice = "The script may not bear one of the pins; `samerun run --pin` uses gentler ones."
            self._notes.append(f"The search for causes ended early, because an experiment failed. {advice} {error}")
        except OSError as error:
            if self._result.verdict is not Verdict.DIVERGED:
                raise
            self._notes.append(f"The search for causes ended early: {error}")
        notes = (*self._notes, *self._result.notes, *self._advice())
        return dataclasses.replace(self._result, findings=self._findings(), notes=notes, runs=self._lab.runs)

    def _findings(self) -> tuple[Finding, ...]:
        causes = self._search.causes if self._search else []
        findings = []
        for number, cause in sorted(enumerate(causes), key=lambda pair: pair[1].difference.step):
            finding = explain.finding(cause, self._command)
            if self.trials is not None and (outcome := self.trials.outcomes.get(number)):
                finding = dataclasses.replace(finding, fix_evidence=outcome.evidence)
                if (edit := outcome.cure) is not None:
                    finding = dataclasses.replace(finding, fix=edit.words, fix_verified=True, diff=patches.shown(edit))
            findings.append(finding)
        return tuple(findings)

    def _compare_runs(self) -> None:
        lab = self._lab
        Experiments(lab, None).preload(BASELINE)
        first = lab.observe("record", Plan(CheckPlan(), limit=self._limit))
        self._natural.append(first)
        if first.ending is Ending.TIMED_OUT and first.step_count:
            self._limit = first.step_count
        elif reason := verdicts.flaw(first, "the command"):
            self._result = verdicts.inconclusive(reason)
            return
        lab.progress.say(self._estimate(first))
        self._experiments.preload(ALL_RELEASED)
        comparison = RunComparison(0, None)
        while len(self._natural) < self._wanted:
            rerun, comparison = self._rerun(first)
            self._natural.append(rerun)
            if comparison.results.differing_keys and not self._experiments.knows_timed:
                first = self._natural[0] = self._without_timed(first)
                comparison = compare(first, rerun)
            if comparison.difference is not None:
                self._investigate(comparison, comparison.difference)
                return
            if verdicts.flaw(rerun, "") is not None:
                break
            so_far = f"interrupted after {len(self._natural)} of {self._wanted} runs, which agreed."
            self._result = verdicts.inconclusive(so_far, comparison.steps)
        named = [(f"run {run.folder.name.removeprefix('run-')}", run) for run in self._natural]
        self._result = verdicts.without_difference(named, comparison, "To compare to the end, use --steps all.")

    def _estimate(self, first: Run) -> str:
        seconds = first.manifest.seconds
        setup = min(seconds, self._lab.seconds_to_first_step or seconds)
        saved = self._lab.preloaders.seconds_saved(setup)
        short = setup - saved + _SECONDS_AROUND_RUN  # it ends at an early difference, as the second run does
        whole = max(short, seconds - saved - _teardown_seconds(first) + _SECONDS_AROUND_RUN)
        search = _FRESH_STARTS * setup + _WHOLE_EXPERIMENTS * whole + _SHORT_EXPERIMENTS * short
        # Where the second run may have used the first one's files, a further run follows.
        reruns = self._wanted - (1 if all(map(is_log, self._lab.workspace.written())) else 0.5)
        return (
            f"One run takes {duration(seconds)}. Expect {duration(seconds * reruns)} more if it repeats, "
            f"and about {duration(search)} if causes must be found."
        )

    def _rerun(self, first: Run) -> tuple[Run, RunComparison]:
        lab = self._lab
        if self._starts_afresh:
            lab.restore()
        written = {path: _version(path) for path in lab.workspace.written()}
        checking = CheckPlan(files_unread=self._starts_afresh)
        plan = Plan(checking, RERUN_PINS, self._limit, against=str(first.folder), leftovers=tuple(written))
        rerun = lab.observe("rerun from the original files" if self._starts_afresh else "rerun and compare", plan)
        comparison = compare(first, rerun)
        found = comparison.difference
        left_work_out = isinstance(found, ResultDifference) and found.is_one_sided
        if self._starts_afresh or not written or (found is not None and not left_work_out):
            return rerun, comparison
        if rerun.ending is not Ending.FAILED and not (left_work_out or _may_have_used(written, rerun)):
            return rerun, comparison
        self._starts_afresh = True
        fresh, comparison = self._rerun(first)
        if rerun.ending is Ending.FAILED and fresh.ending is not Ending.FAILED:
            self._notes.append(
                "The command fails when it finds the files of an earlier run, so each run started without them."
                + verdicts.last_output(rerun)
            )
        elif rerun.ending is not Ending.FAILED and comparison.difference is not None and found is None:
            self._notes.append(
                "A second run agrees with the first only while it finds that one's files, such as a cache. "
                "Runs that start without them differ."
            )
        return fresh, comparison

    @functools.cached_property
    def _experiments(self) -> Experiments:
        return Experiments(self._lab, self._limit)

    def _put_files_back(self) -> None:
        self._left |= self._lab.restore(keep=not self._starts_afresh)

    def _without_timed(self, first: Run) -> Run:
        """The record keeps what is found, so that it can be stored for a regression test."""
        self._put_files_back()
        experiments = self._experiments
        experiments.find_timed(experiments.run("pin everything", BASELINE))
        if experiments.timed:
            self._notes.append("Some numbers or checkpoints follow the elapsed time alone, and were not compared.")
            first = with_timed(first, experiments.timed)
            first.manifest.write(first.folder)
        return first

    def _investigate(self, comparison: RunComparison, difference: Difference) -> None:
        self._result = verdicts.diverged(comparison, difference, self._natural)
        self._lab.progress.say(f"The runs {difference.describe()}. Looking for the causes.")
        self._put_files_back()
        self._search = Search(self._experiments, self._natural, difference, self._left)
        try:
            self._search.run()
        finally:
            self._notes += self._experiments.notes
        if self._search.searched_to is not None:
            self._notes.append("The unconfirmed finding hides any further cause. Check again once it is fixed.")
        elif self._natural[0].ending is not Ending.FINISHED:
            self._notes.append(f"Causes were sought in the first {counted(self._natural[0].step_count, 'step')}.")
        self.trials = Trials(
            self._experiments, self._search, thorough=self._for_patch, starts_afresh=self._starts_afresh
        )
        if self.trials.has_work:
            self._progress.found(self._findings())
            self.trials.run()

    def _advice(self) -> list[str]:
        notes: list[str] = []
        first = self._natural[0] if self._natural else None
        if first is not None and not first.is_empty and first.ending is not Ending.BROKEN:
            notes += verdicts.unwatched(first)
            hazards = sorted({op for event in first.events(GpuHazard) for op in event.ops})
            if hazards and not any(cause.op for cause in (self._search.causes if self._search else ())):
                notes.append(
                    "These ops were not seen to vary here, but the framework documents them as nondeterministic on a "
                    f"GPU: {', '.join(hazards)}. There, use: samerun run --pin -- {shlex.join(self._command)}"
                )
        return notes + remarks(self._lab)


def _with_patch(diagnosis: Diagnosis, trials: Trials | None, path: Path) -> Diagnosis:
    """A patch is written only if it cures all, so that applying one always gives a script that repeats."""
    edits = trials.whole_cure if trials else []
    if not diagnosis.findings:
        reason = "there is nothing to cure" if diagnosis.verdict is Verdict.IDENTICAL else "no cause is known"
    elif not edits:
        reason = "not every finding has an edit that was shown to cure it"
    elif outside := patches.out_of_reach(edits):
        reason = f"{outside[0]} lies outside the working folder, where `patch -p1` cannot change it"
    else:
        try:
            patches.write(patches.exact(edits), path)
            return dataclasses.replace(diagnosis, patch=str(path))
        except (SamerunError, OSError) as error:
            reason = explain_error(error).removesuffix(".")
    older = f" {path} is from an earlier time." if path.is_file() and path.stat().st_size else ""
    return dataclasses.replace(diagnosis, notes=(*diagnosis.notes, f"No patch was written: {reason}.{older}"))


def check(
    command: Sequence[str],
    folder: Path,
    progress: CheckProgress,
    *,
    steps: int | None,
    runs: int,
    timeout: float | None,
    patch: Path | None = None,
) -> Diagnosis:
    with open_lab(command, folder, progress, timeout) as lab:
        reach = "all steps" if steps is None else f"up to {counted(steps, 'step')}"
        progress.say(f"Comparing {reach} of several runs. {WHAT_IS_UNDONE}")
        checking = _Check(lab, progress, command, runs, steps, for_patch=patch is not None)
        try:
            diagnosis = checking.diagnose()
        finally:
            shutil.rmtree(folder / REMEMBERED_RESULTS, ignore_errors=True)  # they are the user's data
    diagnosis = dataclasses.replace(diagnosis, notes=(*diagnosis.notes, *dict.fromkeys(lab.workspace.notes)))
    return diagnosis if patch is None else _with_patch(diagnosis, checking.trials, patch)
