"""`samerun check`: run a command twice, and if the runs differ, find out why."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from samerun.diagnose import verdicts
from samerun.diagnose.check import explain
from samerun.diagnose.check.experiments import Experiments
from samerun.diagnose.check.search import Search
from samerun.diagnose.compare import RunComparison, StepDifference, compare
from samerun.diagnose.lab.reruns import WHAT_IS_UNDONE, ExperimentError, Lab, LabProgress, open_lab, remarks
from samerun.findings import Diagnosis, Verdict
from samerun.record.events import GpuHazard
from samerun.record.plan import CheckPlan, Pins, Plan, Source, Suspect
from samerun.record.run import Ending, Run
from samerun.wording import counted, duration

_USUAL_RUNS = 5
# Uninitialised memory and the order in which workers finish are often equal in two runs by chance. So a rerun fills
# such memory with other contents, and pauses its workers. A script that depends on neither computes the same bits.
_RERUN_PINS = Pins((Source.MEMORY,), released=(Suspect(Source.MEMORY),), pauses=True)


class _Check:
    def __init__(self, lab: Lab, command: Sequence[str], runs: int, limit: int | None) -> None:
        self._limit = limit
        self._lab, self._command, self._wanted = lab, command, runs
        self._natural: list[Run] = []
        self._notes: list[str] = []
        self._search: Search | None = None
        self._trips_on_leftovers = False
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
        notes = (*self._notes, *self._advice())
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
            rerun = self._rerun(first)
            self._natural.append(rerun)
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

    def _rerun(self, first: Run) -> Run:
        lab = self._lab
        if self._trips_on_leftovers:
            lab.restore()
        written = tuple(lab.workspace.written())
        plan = Plan(CheckPlan(), _RERUN_PINS, self._limit, against=str(first.folder), leftovers=written)
        rerun = lab.observe("rerun and compare", plan)
        if rerun.ending is not Ending.FAILED or not written or compare(first, rerun).difference is not None:
            return rerun
        self._trips_on_leftovers = True
        fresh = self._rerun(first)
        if fresh.ending is not Ending.FAILED:
            self._notes.append(
                "The command fails when it finds the files of an earlier run, so each run started without them."
                + verdicts.last_output(rerun)
            )
        return fresh

    def _investigate(self, comparison: RunComparison, difference: StepDifference) -> None:
        complete = all(run.ending is Ending.FINISHED for run in self._natural)
        self._result = Diagnosis(
            Verdict.DIVERGED, difference.describe(), comparison.steps, complete, difference.step, difference.tensors
        )
        self._lab.progress.say(f"The runs {difference.describe()}. Looking for the causes.")
        left = self._lab.restore(keep=not self._trips_on_leftovers)
        self._search = Search(Experiments(self._lab, self._limit), self._natural, difference, left)
        self._search.run()
        if self._search.searched_to is not None:
            self._notes.append("The unconfirmed finding hides any further cause. Check again once it is mended.")
        elif self._natural[0].ending is not Ending.FINISHED:
            self._notes.append(f"Causes were sought in the first {counted(self._natural[0].step_count, 'step')}.")

    def _advice(self) -> list[str]:
        notes: list[str] = []
        first = self._natural[0] if self._natural else None
        if first is not None and first.step_count and first.ending is not Ending.BROKEN:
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
