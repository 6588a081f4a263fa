"""Rerun the command with the first run's entropy and files, and trace the steps that went wrong."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from samerun.diagnose.lab.reruns import Lab
from samerun.diagnose.watch.rewind import rewind
from samerun.findings import Stage
from samerun.record.events import Landmark, NotFollowed, Passed
from samerun.record.journal import Journal
from samerun.record.plan import Plan, RunPlan
from samerun.record.run import Ending, Run
from samerun.record.steps import Step
from samerun.record.watch import (
    Blame,
    Cleared,
    Fault,
    GuardActed,
    MadeInWorker,
    Symptom,
    WatchPlan,
    first_fault,
    in_order,
)

_SLACK = 20
"""Steps by which a rerun that has left the first run's path may be late with its fault."""
_MOST_RERUNS = 3
_ROUNDING = 1e-4
_MOST_SKIPPED = 1 / 3
"""A guard that skips a greater share of the updates does not carry the training on."""


@dataclass(frozen=True)
class RerunResult:
    run: Run
    fault: Fault | None
    blame: Blame | None
    parted_at: int | None
    """The first step whose loss or gradient norms are not those of the first run."""
    resumed_at: int | None = None
    """The step of the first run with which a rerun from a checkpoint began. The steps above count as in that run."""

    def repeats(self, fault: Fault) -> bool:
        """Whether the rerun took the same steps to the same fault. It screens every weight, so may see it sooner."""
        own = self.fault
        if own is None or own.stream != fault.stream or self.parted_at is not None or own.seen > fault.seen:
            return False
        return own.symptom.lasts or (own.symptom is fault.symptom and fault.since <= own.seen)

    def cleared(self, doubt: Fault) -> list[Cleared]:
        """The harmless origins of the values in doubt. Empty if the rerun has not cleared them."""
        return self.run.events(Cleared) if self.fault is None or self.fault.seen > doubt.seen else []


@dataclass(frozen=True)
class GuardTrial:
    """What the guard did in a rerun that it carried past the fault."""

    skipped: int
    steps: int


def _agree(ours: Step, theirs: Step, *, traced: bool) -> bool:
    """Whether two steps agree. A traced step may round differently, since compiled code is traced uncompiled."""
    if ours.digests == theirs.digests or not traced:
        return ours.digests == theirs.digests
    pairs = zip(*((step.loss, step.norms and step.norms[0]) for step in (ours, theirs)), strict=True)
    measured = [(one, other) for one, other in pairs if one is not None and other is not None]
    return bool(measured) and all(math.isclose(one, other, rel_tol=_ROUNDING) for one, other in measured)


def parting(first: Run, rerun: Run, before: int, traced_from: int, start: int = 0) -> int | None:
    """`start` is the step of the first run with which the rerun began. All steps count as in the first run."""
    steps: list[int] = []
    for stream in first.manifest.steps:
        pairs = zip(itertools.islice(first.steps(stream), start, max(start, before)), rerun.steps(stream), strict=False)
        parted = (one.index for one, other in pairs if not _agree(one, other, traced=one.index >= traced_from))
        steps += itertools.islice(parted, 1)
    return min(steps, default=None)


def resumed_at(first: Run, rerun: Run, fault: Fault) -> int:
    """The step of the first run with which a rerun from a checkpoint began: the one it equals, or that of the save."""
    saved_at = _saved_at(first)
    if (opening := next(iter(rerun.steps(fault.stream)), None)) is None:
        return saved_at
    before = itertools.islice(first.steps(fault.stream), fault.step)
    equal = [step.index for step in before if step.digests == opening.digests]
    return min(equal, key=lambda index: abs(index - saved_at), default=saved_at)


def _saved_at(first: Run) -> int:
    """Often only one rank saves."""
    faults = in_order(first.events(Fault))
    return max((each.saved_at or 0 for each in faults if each.seen == faults[0].seen), default=0)


def streams_with(run: Run, fault: Fault) -> set[str]:
    """Of the processes that have had this fault, and been certain of it."""
    certain = (each for each in run.events(Fault) if not each.doubtful)
    return {each.stream for each in certain if (each.step, each.symptom) == (fault.step, fault.symptom)}


def blame_in(run: Run, fault: Fault) -> Blame | None:
    """A rank that only received the value cannot say where it is from."""
    alike = streams_with(run, fault)
    blames = [blame for blame in run.events(Blame) if blame.stream in alike]

    def only_received(blame: Blame) -> bool:
        # DeepSpeed reduces the gradients after the backward pass.
        is_gradient = blame.stage is Stage.BACKWARD or fault.symptom is Symptom.GRADIENTS
        return "empty" in (blame.op or "") or (not blame.made and is_gradient)

    blame = min(blames, key=lambda blame: (only_received(blame), blame.stream), default=None)
    # The training process first sees such a value at the line that reads the loader.
    in_workers = {event.site for event in run.events(MadeInWorker)}
    if blame and blame.stage is Stage.DATA and not blame.made and len(in_workers) == 1:
        return dataclasses.replace(blame, site=in_workers.pop(), line_found=True)
    return blame


def _is_older_than_trace(fault: Fault, blame: Blame | None, trace_from: int) -> bool:
    return fault.since <= trace_from if blame is None else not blame.made and fault.since < trace_from


class Reruns:
    def __init__(self, lab: Lab, first: Run, plan: Plan, before: Journal, resume: Sequence[str] | None) -> None:
        """With `resume`, that command is run in place of the first, from the checkpoint that it finds."""
        self._lab, self._first, self._plan, self._before, self._resume = lab, first, plan, before, resume
        self._start = _saved_at(first) if resume else 0
        """The step of the first run with which a rerun is expected to begin."""
        self.latest: RerunResult | None = None
        """The one that has shown most of the fault last traced."""
        self.cleared: list[Cleared] = []

    def cleared_names(self) -> list[str]:
        return [name for each in self.cleared for name in each.names]

    def _once(self, purpose: str, fault: Fault, watching: WatchPlan) -> RerunResult:
        rewind(self._before, self._lab.workspace)
        start = self._start
        shifted = dataclasses.replace(
            watching, trace_from=max(0, watching.trace_from - start), expected=watching.expected - start
        )
        run = self._lab.trial(purpose, Plan(shifted, self._plan.pins, limit=fault.seen + _SLACK), command=self._resume)
        own = first_fault(run.events(Fault))
        if own is not None and own.symptom is Symptom.EVALUATION and not watching.in_evaluation:
            own = None
        blame = blame_in(run, own) if own else None
        if not self._resume:
            return RerunResult(run, own, blame, parting(self._first, run, fault.step, watching.trace_from))
        self._start = start = resumed_at(self._first, run, fault)
        if own is not None:
            own = dataclasses.replace(own, step=own.step + start, since=own.since + start, seen=own.seen + start)
        if blame is not None and not blame.made and blame.holder is not None:
            blame = None  # the checkpoint has brought the value
        parted_at = parting(self._first, run, fault.step, shifted.trace_from + start, start)
        return RerunResult(run, own, blame, parted_at, start)

    def trace(self, fault: Fault) -> None:
        self.latest = None
        # From one step earlier, which may have fetched the batch or left a hidden state. Where the harm may be much
        # older, the rerun's own screening dates it, which is far faster than tracing.
        watching = WatchPlan(
            os.getpid(),
            first_run=str(self._first.folder),
            trace_from=max(0, fault.since - 1, fault.seen - _SLACK),
            expected=fault.step,
            saves_weights=fault.symptom.follows_update,
            in_evaluation=fault.symptom is Symptom.EVALUATION,
            find_lines=fault.in_batch,
            trace_from_evaluation=0 if fault.seen else max(0, (fault.evaluation or 0) - 1),
            cleared=self.cleared_names(),
            in_doubt=fault.names if fault.doubtful else [],
        )
        what = "what came before the first step" if fault.before_training else f"step {fault.step}"
        purpose = f"{'resume from the checkpoint' if self._resume else 'rerun with the same entropy'}, and trace {what}"
        for _ in range(_MOST_RERUNS):
            rerun = self._once(purpose, fault, watching)
            cleared = rerun.cleared(fault) if fault.doubtful else []
            if self.latest is None or rerun.blame is not None or cleared:
                self.latest = rerun
            if cleared:
                self.cleared += cleared
                return
            if rerun.fault is not None and _is_older_than_trace(rerun.fault, rerun.blame, watching.trace_from):
                purpose = f"it went wrong sooner; rerun and trace from step {rerun.fault.step}"
                # A rerun that has left the first run's path may go wrong sooner yet.
                since = rerun.fault.since if rerun.parted_at is None else rerun.fault.since // 2
                watching = dataclasses.replace(watching, trace_from=max(0, since - 1), trace_from_evaluation=0)
            elif rerun.blame and not rerun.blame.made and not watching.find_lines:
                purpose = "no traced op made the value; rerun and follow the script's variables"
                watching = dataclasses.replace(watching, find_lines=True)
            else:
                return

    def try_guard(self, fault: Fault) -> GuardTrial | None:
        """Rerun under the guard to some steps past the fault. None unless it acts, and keeps the training finite."""
        rewind(self._before, self._lab.workspace)
        plan = Plan(RunPlan(), self._plan.pins, limit=fault.step + _SLACK, guard=True)
        run = self._lab.trial("rerun with the guard, to see whether skipping helps", plan)
        acts, steps = run.events(GuardActed), run.step_count
        ended_well = run.ending in (Ending.FINISHED, Ending.STOPPED) and not run.events(NotFollowed)
        if not (ended_well and acts and all(act.action in ("skip", "clip") for act in acts)):
            return None
        overflowed = any(each.landmark is Landmark.NON_FINITE for each in run.events(Passed))
        if overflowed or not all(step.finite for step in run.steps(fault.stream)):
            return None
        skipped = len({act.step for act in acts if act.action == "skip"})
        return GuardTrial(skipped, steps) if skipped <= max(1, (steps - fault.step) * _MOST_SKIPPED) else None
