"""Run the user's real training under a cheap screen, and conclude."""

from __future__ import annotations

import dataclasses
import os
import secrets
import shutil
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from samerun.callsite import place
from samerun.diagnose import verdicts
from samerun.diagnose.lab import folders
from samerun.diagnose.lab.launch import Launch
from samerun.diagnose.lab.reruns import WHAT_IS_UNDONE, LabProgress, open_lab, remarks
from samerun.diagnose.watch import fatal_signals, finding
from samerun.diagnose.watch.reruns import RerunResult, Reruns
from samerun.errors import SamerunError, explain
from samerun.findings import Diagnosis, Verdict
from samerun.record import host, outline
from samerun.record.events import WrongOptimizer
from samerun.record.journal import Journal
from samerun.record.outline import RunRole
from samerun.record.plan import GLOBAL_GENERATORS, Pins, Plan, Source
from samerun.record.run import Ending, Run
from samerun.record.watch import Excuse, Excused, Fault, Symptom, WatchPlan, first_fault
from samerun.wording import counted, duration

_ENTROPY = (*GLOBAL_GENERATORS, Source.ENTROPY, Source.HASH)
"""All drawn from one fresh seed. An unseeded script is as random as ever, and a rerun can have the same draws."""
_PATIENCE = 30, 300
"""A factor and seconds: a rerun counts as hung after the first run's time times the factor, plus the seconds."""
_EXCUSES = {
    Excuse.CLEANED: "The gradients of step {step} were not finite, and the script cleaned them before the update{at}.",
    Excuse.ONLY_READ: "The script read a NaN{at}, after {step} steps. It is no training loss.",
}
_INTERRUPTED = "The rerun was interrupted. This is what was known."
OpenProgress = Callable[[], AbstractContextManager[LabProgress]]


def _notes(run: Run, *, finite: bool) -> list[str]:
    notes = [load.message for load in run.events(WrongOptimizer)] + verdicts.unwatched(run)
    for each in run.events(Excused) if finite else ():
        notes.append(_EXCUSES[each.excuse].format(step=each.step, at=f" at {place(each.site)}" if each.site else ""))
    return notes


def _without_fault(run: Run, fatal: fatal_signals.FatalSignal | None) -> Diagnosis:
    steps = run.step_count
    if fatal is not None and fatal.signal == "SIGFPE":
        found = (finding.of_signal(run, fatal),)
        return Diagnosis(Verdict.NON_FINITE, fatal.describe(), steps, first_step=fatal.step, findings=found)
    if fatal is not None:
        story = "\n".join([f"{fatal.describe()}. All was finite until then.", *fatal.stack])
        return dataclasses.replace(verdicts.inconclusive(story, steps), first_step=fatal.step)
    if reason := verdicts.flaw(run, "the command"):
        return verdicts.inconclusive(f"{reason} All was finite until then." if steps else reason, steps)
    skipped = max(sum(step.skipped for step in run.steps(stream)) for stream in run.manifest.steps)
    if skipped == steps:
        return verdicts.inconclusive("the gradient scaler skipped every update, so no training was watched.", steps)
    complete = run.ending is Ending.FINISHED
    reach = f"all {counted(steps, 'step')}" if complete else f"the first {counted(steps, 'step')}"
    summary = f"finite{'' if complete else ' so far'}: the loss, gradients, weights and buffers of {reach}"
    notes = [f"The gradient scaler skipped {counted(skipped, 'update')}, as it is meant to."] if skipped else []
    return verdicts.passing(Diagnosis(Verdict.FINITE, summary, steps, complete, notes=tuple(notes)), [run])


def _announce(progress: LabProgress, first: Run, fault: Fault) -> None:
    """Tell the user what the first run showed, and how long the rerun will take."""
    names = f" ({', '.join(fault.names[:3])}{', ...' if len(fault.names) > 3 else ''})" if fault.names else ""
    share = min(1.0, (fault.seen + 1) / max(1, first.step_count))
    seconds = min(fault.seconds, first.manifest.seconds) if fault.seconds else first.manifest.seconds * share
    progress.say(f"The run is {fault.describe()}{names}.")
    progress.say(
        f"A rerun to that step will take about {duration(max(1, seconds * 1.2))}; Ctrl-C reports what is known "
        f"now. {WHAT_IS_UNDONE}"
    )


class _Watch:
    def __init__(self, command: Sequence[str], folder: Path, plan: Plan, before: Journal) -> None:
        self._command, self._folder, self._plan, self._before = command, folder, plan, before
        self._notes: list[str] = []
        self._runs = 1

    def _rerun(self, first: Run, fault: Fault, progress: LabProgress) -> RerunResult | None:
        reruns = None
        try:
            timeout = first.manifest.seconds * _PATIENCE[0] + _PATIENCE[1]
            with open_lab(self._command, self._folder, progress, timeout) as lab:
                lab.runs = 1
                reruns = Reruns(lab, first, self._plan, self._before)
                try:
                    reruns.trace(fault)
                except KeyboardInterrupt:
                    self._notes.append(_INTERRUPTED)
            self._runs = lab.runs
            self._notes += [*remarks(lab), *lab.workspace.notes]
        except KeyboardInterrupt:
            self._notes.append(_INTERRUPTED)
        except (SamerunError, OSError) as error:
            self._notes.append(f"The fault could not be traced: {explain(error)}")
        return reruns.latest if reruns else None

    def diagnose(self, first: Run, fault: Fault, open_progress: OpenProgress) -> Diagnosis:
        rerun = None
        if first.manifest.exit_status in (-signal.SIGTERM, -signal.SIGHUP):
            self._notes.append("The command was told to end, so no rerun was started.")
        elif first.ending is Ending.BROKEN:
            self._notes.append(f"No rerun was started: {verdicts.flaw(first, 'the command')}")
        else:
            with open_progress() as progress:
                _announce(progress, first, fault)
                rerun = self._rerun(first, fault, progress)
        if rerun is not None and rerun.fault is not None and rerun.repeats(fault):
            fault = dataclasses.replace(fault, step=min(fault.step, rerun.fault.step))
        elif fault.since < fault.step and fault.symptom in (Symptom.WEIGHTS, Symptom.STATISTICS):
            self._notes.append(f"Large tensors are not screened at every step: it may date from step {fault.since}.")
        found = finding.of_fault(first, fault, rerun, self._command)
        return Diagnosis(
            Verdict.NON_FINITE, fault.describe(), first.step_count, first.ending is Ending.FINISHED, fault.step,
            tuple(fault.names), (found,), tuple(self._notes), self._runs,
        )  # fmt: skip


def watch(
    command: Sequence[str], folder: Path, open_progress: OpenProgress, *, steps: int | None, stop: bool
) -> Diagnosis:
    # No recovery ever plays this journal back: it only shows a rerun what the first run found.
    before = Journal(folder / "before")
    before.folder.mkdir(0o700)
    plan = Plan(
        WatchPlan(os.getpid(), stop=stop),
        Pins(_ENTROPY, seed=secrets.randbits(63)),
        limit=steps,
        journal=str(before.folder),
        ignored=(str(folder), str(Path.cwd() / folders.HOME)),
    )
    try:
        outline.add(folder / "run-1", RunRole.WATCHED)
        first = Launch(command, folder / "run-1", plan, host.facts()).in_foreground_until_halted()
        fatal, fault = fatal_signals.find(first), first_fault(first.events(Fault))
        if fault is None:
            diagnosis = dataclasses.replace(_without_fault(first, fatal), runs=1)
        else:
            diagnosis = _Watch(command, folder, plan, before).diagnose(first, fault, open_progress)
    finally:
        shutil.rmtree(before.folder, ignore_errors=True)
    notes = [*diagnosis.notes, *_notes(first, finite=fault is None)]
    notes += ["\n".join([f"Later {fatal.describe()}.", *fatal.stack])] if fatal and fault else []
    return dataclasses.replace(diagnosis, notes=tuple(dict.fromkeys(notes)))
