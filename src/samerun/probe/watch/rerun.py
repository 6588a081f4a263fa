"""The rerun of `watch`: screen as the first run did, and trace the last steps op by op."""

from __future__ import annotations

from collections.abc import Callable

from samerun.frameworks.protocols import Tensor
from samerun.patching import override
from samerun.probe.core.events import Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch import evidence
from samerun.probe.watch.response import Suspicion
from samerun.probe.watch.trace import Trace, is_harmless
from samerun.probe.watch.variables import VariableTrace
from samerun.probe.watch.weights import WHOLE_EVERY, WeightScreen
from samerun.record.watch import WEIGHTS_FILE, Blame, Cleared, Fault, Symptom, WatchPlan, batch_file

_READ_AHEAD = 8
"""A loader's thread may make a batch so many steps before it is used."""


class Rerun(Listener):
    """It listens after the screener and the trace, and is also the screener's `Response`."""

    def __init__(
        self,
        tracker: Tracker,
        watching: WatchPlan,
        weights: WeightScreen,
        trace: Trace,
        variables: VariableTrace | None,
    ) -> None:
        self._tracker, self._session, self._framework = tracker, tracker.session, tracker.framework
        self._watching, self._weights, self._trace, self._variables = watching, weights, trace, variables
        self._tracing, self._evaluations = False, 0
        weights.doubted.update(watching.cleared)
        weights.state_every = WHOLE_EVERY  # so that few steps must be traced
        self._start_tracing: Callable[[], None] = lambda: None

    def begin(self, start_tracing: Callable[[], None]) -> None:
        """`start_tracing` makes the framework report its ops to the trace."""
        self._start_tracing = start_tracing
        self.step_ended()

    @override
    def step_ended(self) -> None:
        self._trace_if_near()

    def evaluation_ended(self, count: int) -> None:
        self._evaluations = count
        if not self._tracker.steps:
            self._trace_if_near()

    def _trace_if_near(self) -> None:
        steps, watching = self._tracker.steps, self._watching
        is_near = steps >= watching.trace_from and (steps or self._evaluations >= watching.trace_from_evaluation)
        if not self._tracing and is_near:
            self._tracing = self._weights.always_whole = True
            self._start_tracing()
            if self._variables is not None:
                self._variables.follow_all_visits()
        elif not self._tracing and self._variables is not None:
            if self._tracker.steps >= self._watching.trace_from - _READ_AHEAD:
                self._variables.follow_all_visits()
            elif self._tracker.steps == 1:
                self._variables.follow_first_visits()

    def screens_before_forward(self) -> bool:
        return self._tracing and self._trace.is_before_forward

    def entered(self, batch: object, *, leading: bool) -> None:
        if self._tracing:
            self._trace.entered(batch, leading=leading)

    def before_update(self, update: Update, gradient_norm: float | None) -> None:
        if self._tracing:
            self._trace.before_update(update)
        if self._tracker.steps == self._watching.expected and self._watching.saves_weights:
            evidence.save(self._framework, self._weights.named(), self._session.folder / WEIGHTS_FILE)

    def after_update(self) -> None: ...

    def blame(self, fault: Fault, tensors: list[Tensor], *, routine: bool) -> Blame | None:
        return self._trace.blame(fault, tensors) if self._tracing else None

    def is_harmful(self, suspicion: Suspicion) -> bool:
        fault, blame = suspicion.fault, suspicion.blame
        if fault.symptom is Symptom.EVALUATION and not set(fault.names) & set(self._watching.in_doubt):
            return False
        if not isinstance(blame, Blame) or (not blame.made and fault.since < self._watching.trace_from):
            return True  # it is older than the trace, so another rerun must judge it
        if not is_harmless(fault, blame):
            return True
        self._session.report(Cleared(fault.names, blame.mask_site or blame.site, is_constant=not fault.has_nan))
        if self._watching.in_doubt and self._weights.doubted.issuperset(self._watching.in_doubt):
            self._tracker.stream.open()
            self._session.halt(differed=False)
        return False

    def conclude(self, suspicion: Suspicion) -> None:
        fault, folder = suspicion.fault, self._session.folder
        if fault.symptom is Symptom.EVALUATION and not self._watching.in_evaluation:
            return
        if suspicion.blame is not None:
            self._session.report(suspicion.blame)
        evidence.save(self._framework, suspicion.batch, folder / batch_file(fault.stream))
        if fault.symptom is Symptom.EVALUATION:
            evidence.save(self._framework, self._weights.named(), folder / WEIGHTS_FILE)
        self._tracker.stream.open()
        self._session.halt(differed=False)
