"""Put the listeners of a comparison by sample together, and connect them to the frameworks."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from samerun.callsite import libraries_between
from samerun.frameworks import align, align_by_sample
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import Module
from samerun.patching import ByIdentity, override
from samerun.probe.align.by_sample.calls import Calls, Dropouts, is_recomputed
from samerun.probe.align.by_sample.draws import SharedDraws, SkippedDraws
from samerun.probe.align.by_sample.log import StepLog
from samerun.probe.align.by_sample.trace import StepTracer
from samerun.probe.align.by_sample.updates import Updates
from samerun.probe.align.by_sample.weights import Weights
from samerun.probe.core.events import Listener, Update
from samerun.probe.core.lines import Leaving, LineWatcher
from samerun.probe.core.tracker import Tracker
from samerun.record.align.by_sample import Line, WeightUpdate
from samerun.record.plan import AlignBySamplePlan

log_of = functools.cache(StepLog)
"""A process has one, although it may import both frameworks and an inference engine."""


class _Switches:
    """The `Switches` of one framework."""

    def __init__(self, tracker: Tracker, log: StepLog, calls: Calls, updates: Updates | None) -> None:
        self._session, self._log, self._calls, self._updates = tracker.session, log, calls, updates
        self.computes_in = log.computes_in

    def did(self, what: str) -> None:
        if not own_work.active:
            self._log.did(what)

    def deals_samples(self, seed: int) -> None:
        self._log.did(Line.RANK_SAMPLER)
        self._log.step.shuffle_seed = seed

    def gathering(self) -> None:
        step = self._log.step
        awaits_loss = step.calls and step.calls[-1].learning and step.calls[-1].passes == len(step.passes)
        if awaits_loss and not running.modules and not libraries_between():
            self.did(Line.GATHER)

    def _as_own_work(self, action: Callable[..., None], *args: Any) -> None:
        with own_work(), self._session.guarded():
            action(*args)

    def loading(self, state: object) -> None:
        if self._updates is not None and not own_work.active:
            self._as_own_work(self._updates.state_given, state)

    def clipping(self, limit: float) -> None:
        if self._updates is not None:
            self._as_own_work(self._updates.clipping, limit)

    def stepping(self) -> None:
        if self._updates is not None and not own_work.active:
            self._as_own_work(self._updates.stepping)

    def exporting(self, model: Any) -> AbstractContextManager[None]:
        return self._calls.exporting(model)


def _shuffle_as_dealt(framework: str, seed: int) -> None:
    epochs: Counter[int] = Counter()

    def permutation(size: int) -> list[int]:
        epochs[size] += 1
        with own_work():
            return align_by_sample.adapter(framework).dealt_order(size, seed, epochs[size] - 1)

    align.adapter(framework).shuffle_by(permutation)


class Evaluations(Listener):
    """Beside a training that is compared op by op, has `calls` record the evaluations of the trained models.

    No other model has the reference's weights, and neither have these before their first update.
    """

    def __init__(self, tracker: Tracker, tape: str, dropped: Callable[[str], None]) -> None:
        self._tracker, self._log, self._dropped = tracker, log_of(tracker.session, tape), dropped
        self._trained: ByIdentity[bool] = ByIdentity()
        self.calls = Calls(tracker, self._log, Weights(tracker), only=self._is_evaluated)
        switches = _Switches(tracker, self._log, self.calls, None)
        align_by_sample.adapter(tracker.framework.name).follow_switches(switches, tracker.after_import)

    def _is_evaluated(self, module: Module, *, learning: bool) -> bool:
        return not self._log.trains or (not learning and bool(self._trained.get(self._tracker.models.root(module))))

    def dropped(self, setting: str) -> None:
        self._log.step.recomputed_dropout |= is_recomputed()
        self.calls.dropped(setting)
        self._dropped(setting)

    @override
    def update_ended(self, update: Update) -> None:
        for root in self._tracker.models.owning(self._tracker.framework.state.optimized(update.optimizer)):
            self._trained.put(root, True)
        self._log.step.update = WeightUpdate()
        self._log.end_step()


def listeners(
    tracker: Tracker, plan: AlignBySamplePlan, lines: LineWatcher, after_lines: list[Leaving]
) -> list[Listener]:
    name, log, weights = tracker.framework.name, log_of(tracker.session, plan.tape), Weights(tracker)
    adapter, sampling = align.adapter(name), align_by_sample.adapter(name)
    calls, updates = Calls(tracker, log, weights), Updates(tracker, plan, log, weights)
    dropouts, switches = Dropouts(tracker, log, calls, real=plan.real_dropout), _Switches(tracker, log, calls, updates)
    calls.scale = updates.objects.scale
    adapter.replace_dropout(dropouts.stand_in)
    adapter.follow_calls(switches.did, lambda _parameter, _gradient: None)
    sampling.follow_switches(switches, tracker.after_import)
    if plan.shuffle_seed is not None:
        _shuffle_as_dealt(name, plan.shuffle_seed)
    if plan.other_draws:
        adapter.follow(skipping := SkippedDraws())
        return [updates, calls, dropouts, skipping]
    tracer = None if plan.traced_step is None else StepTracer(tracker, plan, weights, updates, lines)
    if observer := SharedDraws(tracker, plan.shared_draws, tracer) if plan.shared_draws else tracer:
        adapter.follow(observer)
    if tracer is None:
        return [updates, calls, dropouts]
    after_lines.append(tracer.line_ended)
    return [updates, calls, dropouts, tracer]
