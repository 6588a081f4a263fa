"""The rerun of `watch`: screen as the first run did, trace the last steps op by op, and say what is to blame."""

from __future__ import annotations

import re
from collections.abc import Callable

from samerun.callsite import user_site
from samerun.findings import Stage
from samerun.frameworks import nesting, position, watch
from samerun.frameworks.protocols import Place, Tensor
from samerun.frameworks.watch import Call, Value
from samerun.patching import override
from samerun.probe.core import lineage
from samerun.probe.core.events import ByHand, Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch import evidence
from samerun.probe.watch.response import Suspicion
from samerun.probe.watch.rows import BatchAxis
from samerun.probe.watch.taint import Origin, Taints, first
from samerun.probe.watch.variables import VariableTrace
from samerun.probe.watch.weights import WHOLE_EVERY, WeightScreen
from samerun.record.watch import WEIGHTS_FILE, Blame, Cleared, Fault, Symptom, WatchPlan, batch_file

_MOST_OPERANDS = 6
_RATIOS = re.compile("div|mean|median|std|var")
_READ_AHEAD = 8
"""A loader's thread may make a batch so many steps before it is used."""


class Rerun(Listener):
    """It listens after the screener, and is also the screener's `Response`."""

    def __init__(
        self, tracker: Tracker, watching: WatchPlan, weights: WeightScreen, variables: VariableTrace | None
    ) -> None:
        self._tracker, self._session, self._framework = tracker, tracker.session, tracker.framework
        self._state, self._fingerprint = self._framework.state, self._framework.fingerprint
        self._watching, self._weights, self._variables = watching, weights, variables
        self._adapter = watch.adapter(self._framework.name)
        self._taints = Taints(self._holder, variables.line if variables else lambda _: None)
        self._tracing, self._settings, self._evaluations = False, "", 0
        self.batch_axis = BatchAxis(tracker)
        weights.doubted.update(watching.cleared)
        weights.state_every = WHOLE_EVERY  # so that few steps must be traced
        self._start_tracing: Callable[[], None] = lambda: None

    def begin(self, start_tracing: Callable[[], None]) -> None:
        """`start_tracing` makes the framework report its ops to `ran`."""
        self._start_tracing = start_tracing
        self.step_ended()

    def ran(self, call: Call) -> None:
        with self._session.guarded(), self._tracker.lock:
            self._taints.in_optimizer = self._tracker.is_updating
            self._taints.ran(call)

    def _holder(self, value: Value) -> str | None:
        for name, tensor in self._weights.held():
            if (held := self._adapter.value(tensor)) and not held.stats.finite and held.memory == value.memory:
                return name
        return None

    @override
    def step_ended(self) -> None:
        self._taints.begin(self._tracker.steps)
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
        return self._tracing and self._taints.stage is Stage.DATA

    def entered(self, batch: object, *, leading: bool) -> None:
        if not self._tracing:
            return
        tensors = [t for t in nesting.find(batch, self._fingerprint.is_tensor) if not self._state.is_computed(t)]
        if leading:
            self._taints.stage = Stage.FORWARD
            self.batch_axis.begin(tensors)
        for value in filter(None, map(self._adapter.value, tensors)):
            if not value.stats.finite:
                self._taints.enter(value, Place(user_site(), None))

    @override
    def backward_begins(self, losses: object) -> None:
        self._taints.stage = Stage.BACKWARD

    @override
    def backward_ended(self) -> None:
        self._taints.stage = Stage.UPDATE

    def before_update(self, update: Update) -> None:
        self._taints.stage = Stage.DATA if update.with_closure else Stage.UPDATE
        if self._tracing and not isinstance(optimizer := update.optimizer, ByHand):
            settings = self._adapter.settings(optimizer)
            self._settings = ", ".join([type(optimizer).__name__, *(f"{k}={v:.3g}" for k, v in settings.items())])
        if self._tracker.steps == self._watching.expected and self._watching.saves_weights:
            evidence.save(self._framework, self._weights.named(), self._session.folder / WEIGHTS_FILE)

    def blame(self, fault: Fault, tensors: list[Tensor]) -> Blame | None:
        if not self._tracing:
            return None
        odd = (value for value in map(self._adapter.value, tensors) if value and not value.stats.finite)
        values = (value._replace(gradient=fault.symptom is Symptom.GRADIENTS) for value in odd)
        origins = [self._taints.origin(value, position.current_place()) for value in values]
        origin = first(origins) if tensors else self._taints.latest
        return None if origin is None else self._describe(origin, _stage(origin, fault))

    def is_harmful(self, suspicion: Suspicion) -> bool:
        fault, blame = suspicion.fault, suspicion.blame
        if fault.symptom is Symptom.EVALUATION and not set(fault.names) & set(self._watching.in_doubt):
            return False
        if blame is None or (not blame.made and fault.since < self._watching.trace_from):
            return True  # it is older than the trace, so another rerun must judge it
        if not _is_harmless(fault, blame):
            return True
        self._session.report(Cleared(fault.names, blame.mask_site or blame.site, is_constant=not fault.has_nan))
        if self._watching.in_doubt and self._weights.doubted.issuperset(self._watching.in_doubt):
            self._tracker.stream.open()
            self._session.halt(differed=False)
        return False

    def _describe(self, origin: Origin, stage: Stage) -> Blame:
        module, mask = origin.place.module, origin.mask or (origin if origin.is_mask else None)
        return Blame(
            stream=self._session.stream or lineage.role(self._state.rank()),
            step=origin.step,
            stage=stage,
            op=origin.op if origin.made or stage is not Stage.DATA else None,
            site=origin.line or origin.place.site,
            module=None if module is None else self._tracker.models.name(module) or type(module).__name__,
            operands=list(origin.operands[:_MOST_OPERANDS]) if origin.made else [],
            result=origin.result,
            constants=list(origin.constants),
            rows=[] if stage in (Stage.UPDATE, Stage.SAVE) else self.batch_axis.rows(origin.carriers.values()),
            made=origin.made,
            discarded=stage is Stage.BACKWARD and origin.stage is Stage.FORWARD,
            line_found=origin.line is not None,
            holder=mask.holder if mask else origin.holder,
            masked=mask is not None,
            mask_site=(mask.line or mask.place.site) if mask else None,
            settings=self._settings if origin.in_optimizer else "",
            hand_written=origin.hand_written,
            forward_finite=origin.forward_finite,
            untraced=origin.untraced,
        )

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


def _is_harmless(fault: Fault, blame: Blame) -> bool:
    if fault.has_nan:  # a number that the script has read after an evaluation
        is_ratio = blame.made and blame.module is None and bool(_RATIOS.search(blame.op or ""))
        return is_ratio or (not blame.made and not blame.result.shape)
    # A model may add a table that it keeps outside its buffers, and that no traced op has made.
    is_table = fault.symptom is Symptom.EVALUATION and not (blame.made or blame.untraced or fault.in_batch)
    return blame.masked or is_table


def _stage(origin: Origin, fault: Fault) -> Stage:
    """Ops between a backward pass and the next model call may belong to either step. The symptom decides."""
    symptom = fault.symptom
    outside_model = origin.made and origin.place.module is None and not origin.in_batch
    if symptom is Symptom.SAVED and origin.step == fault.seen and not origin.in_batch and not origin.holder:
        return Stage.SAVE
    if symptom.follows_update and origin.stage is Stage.DATA and not origin.in_batch:
        return Stage.UPDATE
    if symptom.lasts and origin.between_passes and outside_model:
        return Stage.UPDATE
    made_in_evaluation = origin.stage is Stage.FORWARD or (outside_model and fault.doubtful)
    if symptom is Symptom.EVALUATION and made_in_evaluation and origin.step == fault.seen:
        return Stage.EVALUATION
    if symptom is Symptom.LOSS and origin.stage is Stage.UPDATE and not origin.result.minus_inf:
        return Stage.DATA
    if symptom is Symptom.GRADIENTS and origin.stage is Stage.FORWARD:
        return Stage.BACKWARD
    return origin.stage
