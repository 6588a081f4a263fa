"""Rerun the command with the first run's entropy and files, and trace the steps that went wrong."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from dataclasses import dataclass

from samerun.diagnose.lab.reruns import Lab
from samerun.diagnose.watch.rewind import rewind
from samerun.findings import Stage
from samerun.record.journal import Journal
from samerun.record.plan import Plan
from samerun.record.run import Run
from samerun.record.steps import Step
from samerun.record.watch import Blame, Fault, MadeInWorker, Symptom, WatchPlan, first_fault

_SLACK = 20
"""Steps by which a rerun that has left the first run's path may be late with its fault."""
_MOST_RERUNS = 3
_ROUNDING = 1e-4


@dataclass(frozen=True)
class RerunResult:
    run: Run
    fault: Fault | None
    blame: Blame | None
    parted_at: int | None
    """The first step whose loss or gradient norms are not those of the first run."""

    def repeats(self, fault: Fault) -> bool:
        """Whether the rerun took the same steps to the same fault. It screens every weight, so may see it sooner."""
        own = self.fault
        same = own is not None and own.symptom is fault.symptom and own.stream == fault.stream
        return same and self.parted_at is None and own is not None and fault.since <= own.seen <= fault.seen


def _agree(ours: Step, theirs: Step, *, traced: bool) -> bool:
    """Whether two steps agree. A traced step may round differently, since compiled code is traced uncompiled."""
    if ours.digests == theirs.digests or not traced:
        return ours.digests == theirs.digests
    pairs = zip(*((step.loss, step.norms and step.norms[0]) for step in (ours, theirs)), strict=True)
    measured = [(one, other) for one, other in pairs if one is not None and other is not None]
    return bool(measured) and all(math.isclose(one, other, rel_tol=_ROUNDING) for one, other in measured)


def parting(first: Run, rerun: Run, before: int, traced_from: int) -> int | None:
    steps: list[int] = []
    for stream in first.manifest.steps:
        pairs = itertools.islice(zip(first.steps(stream), rerun.steps(stream), strict=False), before)
        parted = (one.index for one, other in pairs if not _agree(one, other, traced=one.index >= traced_from))
        steps += itertools.islice(parted, 1)
    return min(steps, default=None)


def _blame(run: Run, fault: Fault) -> Blame | None:
    """A rank that only received the value cannot say where it is from."""
    alike = {each.stream for each in run.events(Fault) if (each.step, each.symptom) == (fault.step, fault.symptom)}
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


class Reruns:
    def __init__(self, lab: Lab, first: Run, plan: Plan, before: Journal) -> None:
        self._lab, self._first, self._plan, self._before = lab, first, plan, before
        self.latest: RerunResult | None = None
        """The one that has shown most."""

    def _once(self, purpose: str, fault: Fault, watching: WatchPlan) -> RerunResult:
        rewind(self._before, self._lab.workspace)
        run = self._lab.trial(purpose, Plan(watching, self._plan.pins, limit=fault.seen + _SLACK))
        own = first_fault(run.events(Fault))
        if own is not None and own.symptom is Symptom.EVALUATION and not watching.in_evaluation:
            own = None
        parted_at = parting(self._first, run, fault.step, watching.trace_from)
        return RerunResult(run, own, _blame(run, own) if own else None, parted_at)

    def trace(self, fault: Fault) -> None:
        # From one step earlier, which may have fetched the batch or left a hidden state.
        watching = WatchPlan(
            os.getpid(),
            first_run=str(self._first.folder),
            trace_from=max(0, fault.since - 1),
            expected=fault.step,
            saves_weights=fault.symptom is Symptom.WEIGHTS,
            in_evaluation=fault.symptom is Symptom.EVALUATION,
            find_lines=fault.in_batch,
        )
        purpose = f"rerun with the same entropy, and trace step {fault.step}"
        for _ in range(_MOST_RERUNS):
            rerun = self._once(purpose, fault, watching)
            if self.latest is None or rerun.blame is not None:
                self.latest = rerun
            if rerun.fault is not None and rerun.blame is None and rerun.fault.since <= watching.trace_from:
                purpose = f"it went wrong sooner; rerun and trace from step {rerun.fault.step}"
                watching = dataclasses.replace(watching, trace_from=max(0, rerun.fault.since // 2 - 1))
            elif rerun.blame and not rerun.blame.made and not watching.find_lines:
                purpose = "no traced op made the value; rerun and follow the script's variables"
                watching = dataclasses.replace(watching, find_lines=True)
            else:
                return
