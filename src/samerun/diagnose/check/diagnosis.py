"""`samerun check`: run a command twice, and if the runs differ, find out why."""

from __future__ import annotations

import dataclasses
import functools
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from samerun.diagnose import verdicts
from samerun.diagnose.check import explain
from samerun.diagnose.check.experiments import BASELINE, Experiments, with_timed
from samerun.diagnose.check.search import Search
from samerun.diagnose.compare import Difference, RunComparison, compare
from samerun.diagnose.compare_results import ResultDifference
from samerun.diagnose.lab.files.workspace import Changes
from samerun.diagnose.lab.reruns import WHAT_IS_UNDONE, ExperimentError, Lab, LabProgress, open_lab, remarks
from samerun.findings import Diagnosis, Verdict
from samerun.record.events import GpuHazard, Sighting
from samerun.record.plan import CheckPlan, Pins, Plan, Source, Suspect
from samerun.record.run import Ending, Run
from samerun.wording import counted, duration

_USUAL_RUNS = 5
# Uninitialised memory and the order in which workers finish are often equal in two runs by chance. So a rerun fills
# such memory with other contents, and pauses its workers. A script that depends on neither computes the same bits.
_RERUN_PINS = Pins((Source.MEMORY,), released=(Suspect(Source.MEMORY),), pauses=True)
_LOG_ENDINGS = (".log", ".out", ".png", ".wandb")


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _may_have_used(written: Mapping[str, object], rerun: Run) -> bool:
    """Whether the rerun read an earlier run's file. Native code reads unseen, so any that it left as it was counts."""
    if any(sighting.source is Source.LEFTOVER for sighting in rerun.events(Sighting)):
        return True
    kept = (path for path, version in written.items() if _version(path) == version)
    return any(not path.endswith(_LOG_ENDINGS) and "tfevents" not in path for path in kept)


class _Check:
    def __init__(self, lab: Lab, command: Sequence[str], runs: int, limit: int | None) -> None:
        self._limit = limit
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
        except ExperimentError as error:
            advice = "The script may not bear one of the pins; `samerun run --pin` uses gentler ones."
            self._notes.append(f"The search for causes ended early, because an experiment failed. {advice} {error}")
        except OSError as error:
            if self._result.verdict is not Verdict.DIVERGED:
                raise
            self._notes.append(f"The search for causes ended early: {error}")
        causes = sorted(self._search.causes, key=lambda cause: cause.difference.step) if self._search else []
        findings = tuple(explain.finding(cause, self._command) for cause in causes)
        notes = (*self._notes, *self._result.notes, *self._advice())
        return dataclasses.replace(self._result, findings=findings, notes=notes, runs=self._lab.runs)

    def _compare_runs(self) -> None:
        lab = self._lab
        first = lab.observe("record", Plan(CheckPlan(), limit=self._limit))
        self._natural.append(first)
        if first.ending is Ending.TIMED_OUT and first.step_count:
            self._limit = first.step_count
        elif reason := verdicts.flaw(first, "the command"):
            self._result = verdicts.inconclusive(reason)
            return
        seconds = first.manifest.seconds
        lab.progress.say(
            f"One run takes {duration(seconds)}. Expect {duration(seconds * (self._wanted - 1))} more if it repeats, "
            f"and about {duration(seconds * _USUAL_RUNS)} if causes must be found."
        )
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

    def _rerun(self, first: Run) -> tuple[Run, RunComparison]:
        lab = self._lab
        if self._starts_afresh:
            lab.restore()
        written = {path: _version(path) for path in lab.workspace.written()}
        plan = Plan(CheckPlan(), _RERUN_PINS, self._limit, against=str(first.folder), leftovers=tuple(written))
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
        self._search.run()
        if self._search.searched_to is not None:
            self._notes.append("The unconfirmed finding hides any further cause. Check again once it is mended.")
        elif self._natural[0].ending is not Ending.FINISHED:
            self._notes.append(f"Causes were sought in the first {counted(self._natural[0].step_count, 'step')}.")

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


def check(
    command: Sequence[str], folder: Path, progress: LabProgress, *, steps: int | None, runs: int, timeout: float | None
) -> Diagnosis:
    with open_lab(command, folder, progress, timeout) as lab:
        reach = "to its end" if steps is None else f"for up to {counted(steps, 'step')}"
        progress.say(f"samerun will run your command several times, each {reach}. {WHAT_IS_UNDONE}")
        diagnosis = _Check(lab, command, runs, steps).diagnose()
    return dataclasses.replace(diagnosis, notes=(*diagnosis.notes, *dict.fromkeys(lab.workspace.notes)))
