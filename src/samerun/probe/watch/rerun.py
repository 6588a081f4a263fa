"""The rerun of `watch`: screen as the first run did, trace the last steps op by op, and say what is to blame."""

from __future__ import annotations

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
from samerun.probe.watch.taint import Origin, Taints, first
from samerun.probe.watch.variables import VariableTrace
from samerun.probe.watch.weights import WeightScreen
from samerun.record.watch import WEIGHTS_FILE, Blame, Symptom, WatchPlan, batch_file

_MOST_OPERANDS = 6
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
        self._tracing, self._settings = False, ""
        self._start_tracing: Callable[[], None] = lambda: None

    def begin(self, start_tracing: Callable[[], None]) -> None:
        """`start_tracing` makes the framework report its ops to `ran`."""
        self._start_tracing = start_tracing
        self.step_ended()

    def ran(self, call: Call) -> None:
        with self._session.guarded(), self._tracker.lock:
            self._taints.ran(call)

    def _holder(self, value: Value) -> str | None:
        for name, tensor in self._weights.named().items():
            if (held := self._adapter.value(tensor)) and not held.stats.finite and held.memory == value.memory:
                return name
        return None

    @override
    def step_ended(self) -> None:
        self._taints.begin(self._tracker.steps)
        if not self._tracing and self._tracker.steps >= self._watching.trace_from:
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
            self._taints.batch_size = next((tensor.shape[0] for tensor in tensors if tensor.shape), None)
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

    def blame(self, symptom: Symptom, tensors: list[Tensor]) -> Blame | None:
        if not self._tracing:
            return None
        odd = (value for value in map(self._adapter.value, tensors) if value and not value.stats.finite)
        values = (value._replace(gradient=symptom is Symptom.GRADIENTS) for value in odd)
        origins = [self._taints.origin(value, position.current_place()) for value in values]
        origin = first(origins) if tensors else self._taints.latest
        return None if origin is None else self._describe(origin, _stage(origin, symptom))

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
            rows=[] if stage is Stage.UPDATE else list(origin.rows),
            made=origin.made,
            discarded=stage is Stage.BACKWARD and origin.stage is Stage.FORWARD,
            line_found=origin.line is not None,
            holder=mask.holder if mask else origin.holder,
            masked=mask is not None,
            mask_site=(mask.line or mask.place.site) if mask else None,
            settings=self._settings if stage is Stage.UPDATE else "",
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


def _stage(origin: Origin, symptom: Symptom) -> Stage:
    """Ops between a backward pass and the next model call may belong to either step. The symptom decides."""
    if symptom is Symptom.WEIGHTS and origin.stage is Stage.DATA and not origin.in_batch:
        return Stage.UPDATE
    if symptom is Symptom.WEIGHTS and origin.after_pass and origin.made and origin.place.module is None:
        return Stage.UPDATE
    if symptom is Symptom.LOSS and origin.stage is Stage.UPDATE and not origin.result.minus_inf:
        return Stage.DATA
    if symptom is Symptom.GRADIENTS and origin.stage is Stage.FORWARD:
        return Stage.BACKWARD
    return origin.stage
