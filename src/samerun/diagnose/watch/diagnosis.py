"""Run the user's real training under a cheap screen, rerun it for what that run could not explain, and conclude."""

from __future__ import annotations

import dataclasses
import os
import secrets
import shutil
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from samerun.callsite import at_place
from samerun.diagnose import verdicts
from samerun.diagnose.lab import folders
from samerun.diagnose.lab.launch import Launch
from samerun.diagnose.lab.reruns import WHAT_IS_UNDONE, LabProgress, open_lab, remarks
from samerun.diagnose.watch import fatal_signals, finding
from samerun.diagnose.watch.reruns import GuardTrial, RerunResult, Reruns, blame_in
from samerun.errors import SamerunError, explain
from samerun.findings import Diagnosis, Stage, Verdict
from samerun.record import host, outline
from samerun.record.events import WrongOptimizer
from samerun.record.journal import Journal
from samerun.record.outline import RunRole
from samerun.record.plan import GLOBAL_GENERATORS, Pins, Plan, Source
from samerun.record.run import Ending, Run
from samerun.record.watch import Cleared, Excuse, Excused, Fault, Screened, WatchPlan, in_order
from samerun.wording import counted, duration

_ENTROPY = (*GLOBAL_GENERATORS, Source.ENTROPY, Source.HASH)
"""All drawn from one fresh seed. An unseeded script is as random as ever, and a rerun can have the same draws."""
_PATIENCE = 30, 300
"""A factor and seconds: a rerun counts as hung after the first run's time times the factor, plus the seconds."""
_MOST_DOUBTS = 4
"""Each doubtful value costs a rerun."""
_GUARD_TRIAL_SECONDS = 120
"""The guard is tried if the first run reached the fault so soon."""
_EXCUSES = {
    Excuse.CLEANED: "The gradients of step {step} were not finite, and the script cleaned them before the update{at}.",
    Excuse.ONLY_READ: "The script read a NaN{at}, after {step} steps. It is no training loss.",
    Excuse.SAVED_NUMBER: "The script saved a NaN{at}, after {step} steps. It is a single number of no model.",
}
_INTERRUPTED = "The rerun was interrupted. This is what was known."
OpenProgress = Callable[[], AbstractContextManager[LabProgress]]


def _notes(run: Run, *, finite: bool) -> list[str]:
    notes = [load.message for load in run.events(WrongOptimizer)] + verdicts.unwatched(run)
    for each in run.events(Excused) if finite else ():
        notes.append(_EXCUSES[each.excuse].format(step=each.step, at=at_place(each.site)))
    return notes


def _what_was_screened(run: Run, screened: Screened) -> str:
    steps, parts = counted(run.step_count, "step"), []
    if run.step_count:
        reach = f"all {steps}" if run.ending is Ending.FINISHED else f"the first {steps}"
        parts.append(f"the loss, gradients, weights, buffers and optimizer state of {reach}")
    if screened.kept_models:
        models = counted(screened.kept_models, "other model" if run.step_count else "model")
        parts.append(f"the weights of {models}")
    if screened.evaluations:
        parts.append(f"the outputs of {counted(screened.evaluations, 'evaluation')}")
    if screened.saves:
        parts.append(f"the tensors of {counted(screened.saves, 'save')}")
    return "; ".join(parts)


def _screened(run: Run) -> Screened:
    """Ranks count once, as they do for steps."""
    counts = map(dataclasses.astuple, [Screened(0, 0, 0), *run.events(Screened)])
    return Screened(*map(max, zip(*counts, strict=True)))


def _without_fault(run: Run, fatal: fatal_signals.FatalSignal | None) -> Diagnosis:
    steps = run.step_count
    if fatal is not None and fatal.signal == "SIGFPE":
        found = (finding.of_signal(run, fatal),)
        return Diagnosis(Verdict.NON_FINITE, fatal.describe(), steps, first_step=fatal.step, findings=found)
    if fatal is not None:
        story = "\n".join([f"{fatal.describe()}. All was finite until then.", *fatal.stack])
        return dataclasses.replace(verdicts.inconclusive(story, steps), first_step=fatal.step)
    screened = _screened(run)
    is_inference = screened.evaluations and not steps and run.ending is Ending.FINISHED
    if not is_inference and (reason := verdicts.flaw(run, "the command")):
        return verdicts.inconclusive(f"{reason} All was finite until then." if steps else reason, steps)
    skipped = max((sum(step.skipped for step in run.steps(stream)) for stream in run.manifest.steps), default=0)
    if steps and skipped == steps:
        return verdicts.inconclusive("the gradient scaler skipped every update, so no training was watched.", steps)
    complete = run.ending is Ending.FINISHED
    summary = f"finite{'' if complete else ' so far'}: {_what_was_screened(run, screened)}"
    notes = [f"The gradient scaler skipped {counted(skipped, 'update')}, as it is meant to."] if skipped else []
    return verdicts.passing(Diagnosis(Verdict.FINITE, summary, steps, complete, notes=tuple(notes)), [run])


def _announce(progress: LabProgress, first: Run, fault: Fault, *, resumes: bool) -> None:
    """Tell the user what the first run showed, and how long the rerun will take."""
    names = f" ({', '.join(fault.names[:3])}{', ...' if len(fault.names) > 3 else ''})" if fault.names else ""
    share = min(1.0, (fault.seen + 1) / max(1, first.step_count))
    seconds = min(fault.seconds, first.manifest.seconds) if fault.seconds else first.manifest.seconds * share
    if resumes:
        seconds *= 1 - (fault.saved_at or 0) / (fault.seen + 1)
    progress.say(
        f"In the run, {fault.describe_doubt()}." if fault.doubtful else f"The run is {fault.describe()}{names}."
    )
    if not fault.doubtful and (reason := finding.why_rerun(first, fault)):
        progress.say(reason)
    progress.say(
        f"A rerun to that step will take about {duration(max(1, seconds * 1.2))}; Ctrl-C reports what is known "
        f"now. {WHAT_IS_UNDONE}"
    )


def _to_trace(run: Run) -> list[Fault]:
    """The doubtful values, each once, up to the first fault that is certain."""
    faults: dict[tuple[str, ...], Fault] = {}
    for fault in in_order(run.events(Fault)):
        if not fault.doubtful:
            return [*faults.values(), fault]
        faults.setdefault(tuple(fault.names), fault)
    return list(faults.values())


def _cleared_note(cleared: Cleared) -> str:
    at = at_place(cleared.site)
    if cleared.is_constant:
        return f"The infinities in {', '.join(cleared.names)} are no fault: they are a constant{at}."
    return f"The NaN in {', '.join(cleared.names)} is no fault: it is a placeholder, or a ratio of no samples{at}."


class _Watch:
    def __init__(
        self,
        command: Sequence[str],
        resume: Sequence[str] | None,
        folder: Path,
        plan: Plan,
        before: Journal,
        first: Run,
    ) -> None:
        self._resume = resume
        self._command, self._folder, self._plan, self._before, self._first = command, folder, plan, before, first
        self.notes: list[str] = []
        self.runs = 1
        self.in_doubt: list[Fault] = []
        """The values that no rerun has shown to be either harmless or harmful."""
        self._fault: Fault | None = None
        self._rerun: RerunResult | None = None
        self._guard_trial: GuardTrial | None = None
        self._guard_was_tried = False

    def _settle_doubts(self, reruns: Reruns, progress: LabProgress) -> bool:
        """True if one has turned out to be the fault."""
        for doubt in self.in_doubt[:_MOST_DOUBTS]:
            if set(reruns.cleared_names()).issuperset(doubt.names):
                self.in_doubt.remove(doubt)
                continue
            _announce(progress, self._first, doubt, resumes=bool(self._resume))
            reruns.trace(doubt)
            if (rerun := reruns.latest) is not None and (cleared := rerun.cleared(doubt)):
                self.in_doubt.remove(doubt)
                self.notes += map(_cleared_note, cleared)
            elif rerun is not None and rerun.fault is not None and rerun.blame is not None:
                self._fault, self._rerun = dataclasses.replace(doubt, doubtful=False), rerun
                return True
        return False

    def _is_explained(self, fault: Fault) -> bool:
        """By the first run alone."""
        return blame_in(self._first, fault) is not None or finding.was_transient(self._first, fault)

    def _trace(self, reruns: Reruns, progress: LabProgress) -> None:
        if self._settle_doubts(reruns, progress):
            return
        if (fault := self._fault) is None or self._is_explained(fault):
            return
        _announce(progress, self._first, fault, resumes=bool(self._resume))
        try:
            reruns.trace(fault)
        finally:
            self._rerun = reruns.latest
        fault = self._dated(fault)
        if finding.guard_might_help(self._first, fault) and fault.seconds < _GUARD_TRIAL_SECONDS and not self._resume:
            self._guard_was_tried = True
            self._guard_trial = reruns.try_guard(fault)

    def _in_lab(self, progress: LabProgress) -> None:
        try:
            timeout = self._first.manifest.seconds * _PATIENCE[0] + _PATIENCE[1]
            with open_lab(self._command, self._folder, progress, timeout) as lab:
                lab.runs = 1
                try:
                    self._trace(Reruns(lab, self._first, self._plan, self._before, self._resume), progress)
                except KeyboardInterrupt:
                    self.notes.append(_INTERRUPTED)
            self.runs = lab.runs
            self.notes += [*remarks(lab), *lab.workspace.notes]
        except KeyboardInterrupt:
            self.notes.append(_INTERRUPTED)
        except (SamerunError, OSError) as error:
            self.notes.append(f"The fault could not be traced: {explain(error)}")

    def _dated(self, fault: Fault) -> Fault:
        """A rerun screens everything at every step, so it may show an earlier stage of the same harm."""
        if self._rerun is None or (own := self._rerun.fault) is None or not self._rerun.repeats(fault):
            return fault
        if own.symptom.lasts:
            return dataclasses.replace(own, since=own.step, seconds=fault.seconds)
        return dataclasses.replace(fault, step=min(fault.step, own.step))

    def diagnose(self, open_progress: OpenProgress) -> Diagnosis | None:
        """None if there is no fault, as far as is known."""
        first, faults = self._first, _to_trace(self._first)
        if not faults:
            return None
        self.in_doubt = [fault for fault in faults if fault.doubtful]
        self._fault = None if faults[-1].doubtful else faults[-1]
        if self._fault is not None and not self.in_doubt and self._is_explained(self._fault):
            return self._conclude(self._fault)
        if first.manifest.exit_status in (-signal.SIGTERM, -signal.SIGHUP):
            self.notes.append("The command was told to end, so no rerun was started.")
        elif first.ending is Ending.BROKEN:
            self.notes.append(f"No rerun was started: {verdicts.flaw(first, 'the command')}")
        else:
            with open_progress() as progress:
                self._in_lab(progress)
        return None if self._fault is None else self._conclude(self._dated(self._fault))

    def _conclude(self, fault: Fault) -> Diagnosis:
        first = self._first
        if finding.was_transient(first, fault):
            found = finding.of_transient(first, fault)
        else:
            found = finding.of_fault(first, fault, self._rerun)
        if fault.since < fault.step and fault.symptom.lasts and blame_in(first, fault) is None:
            self.notes.append(f"Not everything is screened at every step: it may date from step {fault.since}.")
        in_some_rows = found.stage is Stage.DATA and found.rows and finding.guard_might_help(first, fault)
        if self._guard_trial is not None or (in_some_rows and not self._guard_was_tried):
            found = finding.with_guard(found, self._command, self._guard_trial)
        return Diagnosis(
            Verdict.NON_FINITE, fault.describe(), first.step_count, first.ending is Ending.FINISHED, found.step,
            tuple(fault.names), (found,),
        )  # fmt: skip


def watch(
    command: Sequence[str],
    folder: Path,
    open_progress: OpenProgress,
    *,
    steps: int | None,
    stop: bool,
    resume: Sequence[str] | None,
) -> Diagnosis:
    # No recovery ever plays this journal back: it only shows a rerun the files of the start, or of the fault.
    before = Journal(folder / "before")
    before.folder.mkdir(0o700)
    plan = Plan(
        WatchPlan(os.getpid(), stop=stop, resumes=resume is not None),
        Pins(_ENTROPY, seed=secrets.randbits(63)),
        limit=steps,
        journal=str(before.folder),
        ignored=(str(folder), str(Path.cwd() / folders.HOME)),
    )
    try:
        outline.add(folder / "run-1", RunRole.WATCHED)
        first = Launch(command, folder / "run-1", plan, host.facts()).in_foreground_until_halted()
        fatal, watching = fatal_signals.find(first), _Watch(command, resume, folder, plan, before, first)
        faulty = watching.diagnose(open_progress)
    finally:
        shutil.rmtree(before.folder, ignore_errors=True)
    diagnosis = faulty or _without_fault(first, fatal)
    if diagnosis.verdict is Verdict.FINITE and watching.in_doubt:
        reason = f"{watching.in_doubt[0].describe_doubt()}. No rerun has shown that it is."
        diagnosis = verdicts.inconclusive(reason, first.step_count)
    notes = [*diagnosis.notes, *watching.notes, *_notes(first, finite=faulty is None)]
    notes += ["\n".join([f"Later {fatal.describe()}.", *fatal.stack])] if fatal and faulty else []
    diagnosis = dataclasses.replace(diagnosis, runs=watching.runs, evaluations=_screened(first).evaluations)
    return dataclasses.replace(diagnosis, notes=tuple(dict.fromkeys(notes)))
