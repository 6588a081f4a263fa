"""Join what the first run and the rerun have shown into one finding."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import shlex
from collections.abc import Sequence

from samerun.callsite import Site, at_place
from samerun.diagnose import verdicts
from samerun.diagnose.quoting import quote
from samerun.diagnose.watch import messages
from samerun.diagnose.watch.fatal_signals import FatalSignal
from samerun.diagnose.watch.reruns import GuardTrial, RerunResult, blame_in, streams_with
from samerun.findings import Finding, Kind, Stage
from samerun.record.run import Ending, Run
from samerun.record.steps import Step
from samerun.record.watch import WEIGHTS_FILE, Blame, Fault, Outcome, Replayed, Symptom, Unguardable, batch_file
from samerun.wording import counted

_HISTORY = 50


def _at(finding: Finding, site: Site | None) -> Finding:
    return finding if site is None else dataclasses.replace(finding, **quote(site))


def _saved(runs: Sequence[Run], stream: str) -> list[str]:
    lines = []
    for what, name in (("batch", batch_file(stream)), ("weights before the update", WEIGHTS_FILE)):
        if path := next((run.folder / name for run in runs if (run.folder / name).exists()), None):
            lines.append(f"{what}: {os.path.relpath(path)}")
    return lines


def _evidence_of_first_run(fault: Fault) -> str:
    if fault.symptom.follows_update:
        return "confirmed: the training's own update was traced op by op."
    return "confirmed: the step was computed again in the running process, had the same fault, and was traced op by op."


def _evidence_of_rerun(fault: Fault, rerun: RerunResult | None) -> str:
    if rerun is None:
        return "not confirmed: there was no rerun."
    if rerun.repeats(fault) and rerun.blame is not None:
        which = "a rerun" if rerun.resumed_at is None else f"a rerun from the checkpoint of step {rerun.resumed_at}"
        return f"confirmed: {which} took the same path to the same fault, and was traced op by op."
    path = "" if rerun.parted_at is None else f" It had left the first run's path at step {rerun.parted_at}."
    if rerun.fault is not None:
        traced = "This is the cause of that one." if rerun.blame else "That one could not be traced."
        return f"not confirmed: the rerun was {rerun.fault.describe()}.{path} {traced}"
    if rerun.run.ending not in (Ending.FINISHED, Ending.STOPPED):
        return f"not confirmed: {verdicts.flaw(rerun.run, 'the rerun')}"
    return (
        f"not confirmed: a rerun with the same entropy stayed finite for {counted(rerun.run.step_count, 'step')}"
        f".{path} Something that samerun cannot replay takes part, such as a race or a failing device."
    )


def _circumstances(fault: Fault) -> list[str]:
    if fault.skips:
        return [f"The gradient scaler skipped {counted(fault.skips, 'update')} in a row, and it did not help."]
    where = at_place(fault.site)
    if fault.symptom is Symptom.CRASH:
        return [f"The script failed on it{where}."]
    return [f"The script made no update from it, having seen it{where}."] if fault.dropped else []


def _about_op(blame: Blame, fault: Fault) -> list[str]:
    whose = "forward input" if blame.stage is Stage.BACKWARD and not blame.hand_written else "input"
    lines = [f"{whose} {number}: {messages.describe(each)}" for number, each in enumerate(blame.operands, 1)]
    if blame.settings:
        lines.append(f"optimizer: {blame.settings}")
    if blame.rows:
        lines.append(messages.rows(blame.rows))
    if blame.stream != "main" or fault.stream != "main":
        lines.append(f"It arose in {blame.stream}.")
    return lines


def guard_might_help(first: Run, fault: Fault) -> bool:
    """Skipping cannot help where the update itself, every step, or no step does the harm."""
    harms_step = fault.symptom in (Symptom.LOSS, Symptom.GRADIENTS, Symptom.STATISTICS, Symptom.STATE)
    return harms_step and fault.step > 0 and not (fault.skips or fault.dropped or first.events(Unguardable))


def with_guard(finding: Finding, command: Sequence[str], trial: GuardTrial | None) -> Finding:
    """Offer the guard. Without a `trial`, the reason is that only some rows of the batch do the harm."""
    reason = "The guard was not tried, since a rerun takes long. It would skip this batch, whose rows do the harm."
    if trial is not None:
        acted = f"skipped {counted(trial.skipped, 'update')}" if trial.skipped else "clipped the gradients"
        reason = f"The guard was tried: it {acted}, and all {counted(trial.steps, 'step')} of that rerun were finite."
    workaround = f"samerun run --guard -- {shlex.join(command)}"
    return dataclasses.replace(finding, workaround=workaround, details=(*finding.details, reason))


def _replays(first: Run, fault: Fault) -> list[Replayed | None]:
    """One for each process that had this fault."""
    replays = {each.stream: each for each in first.events(Replayed)}
    return [replays.get(stream) for stream in sorted(streams_with(first, fault))]


def was_transient(first: Run, fault: Fault) -> bool:
    replays = _replays(first, fault)
    return bool(replays) and all(each is not None and each.outcome is Outcome.TRANSIENT for each in replays)


def why_rerun(first: Run, fault: Fault) -> str | None:
    """What became of the replay in the running process, if there was one."""
    replays = list(filter(None, _replays(first, fault)))
    if failed := next((each for each in replays if each.outcome is Outcome.FAILED), None):
        return f"A replay of the step in the running process did not show the cause: {failed.reason}."
    if replays:
        return "A replay of the step in the running process was finite, so the fault may be transient."
    return None


def of_transient(first: Run, fault: Fault) -> Finding:
    history = _history(first, fault)
    finding = Finding(
        Kind.NON_FINITE,
        messages.TRANSIENT.message,
        messages.TRANSIENT.fix,
        evidence="not confirmed: the fault did not come back, so no op could be named.",
        step=fault.step,
        stage=Stage.FORWARD,
        details=(*_circumstances(fault), *messages.growth(history), *_saved([first], fault.stream)),
    )
    return _at(finding, fault.site)


def _history(first: Run, fault: Fault) -> list[Step]:
    return list(collections.deque(itertools.islice(first.steps(fault.stream), fault.step + 1), _HISTORY))


def of_fault(first: Run, fault: Fault, rerun: RerunResult | None) -> Finding:
    history, found_at_once = _history(first, fault), blame_in(first, fault)
    blame, repeated = found_at_once or (rerun and rerun.blame), rerun is not None and rerun.repeats(fault)
    evidence = _evidence_of_first_run(fault) if found_at_once else _evidence_of_rerun(fault, rerun)
    if blame is None and (reason := why_rerun(first, fault)):
        evidence += f" {reason}"
    stage, text = (blame.stage, messages.explain(blame, history[:-1])) if blame else messages.untraced(fault)
    runs = [first, rerun.run] if rerun and repeated else [first]
    # The first run may have seen a lasting value only at a later step.
    saved = _saved(runs[::-1] if fault.symptom.lasts else runs, blame.stream if blame else fault.stream)
    details = [*_circumstances(fault), *(_about_op(blame, fault) if blame else ()), *messages.growth(history), *saved]
    finding = Finding(
        Kind.NON_FINITE,
        text.message,
        text.fix,
        confirmed=found_at_once is not None or (repeated and blame is not None),
        evidence=evidence,
        step=fault.step if first.step_count or not fault.before_training else None,
        stage=stage,
        op=blame.op if blame else None,
        module=blame.module if blame else None,
        details=tuple(details),
        rows=tuple(blame.rows) if blame else (),
    )
    return _at(finding, (blame and blame.site) or fault.site)


def of_signal(first: Run, fatal: FatalSignal) -> Finding:
    history = list(collections.deque(first.steps(fatal.stream), _HISTORY))
    finding = Finding(
        Kind.NON_FINITE,
        "Native code below this line trapped an overflow or an invalid operation, or divided an integer by zero.",
        "look for an empty tensor or a divisor of 0; if floating-point traps are on (feenableexcept), switch them "
        "off and watch again to have the op named",
        evidence="not confirmed: the process died, so no value could be traced.",
        step=fatal.step,
        details=(*fatal.stack, *messages.growth(history)),
    )
    return _at(finding, fatal.site)
