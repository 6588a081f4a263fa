"""Follow the non-finite values of traced ops, and say what is to blame. A replay and a rerun share this."""

from __future__ import annotations

import dataclasses
import math
import re

from samerun.callsite import user_site
from samerun.findings import Stage
from samerun.frameworks import nesting, position, watch
from samerun.frameworks.protocols import Place, Tensor
from samerun.frameworks.watch import Call, Value
from samerun.patching import override
from samerun.probe.core import lineage
from samerun.probe.core.events import ByHand, Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch.rows import BatchAxis
from samerun.probe.watch.taint import Origin, Taints, first
from samerun.probe.watch.variables import VariableTrace
from samerun.probe.watch.weights import WeightScreen
from samerun.record.watch import Blame, Fault, Symptom

_MOST_OPERANDS = 6
_RATIOS = re.compile("div|mean|median|std|var")


class Trace(Listener):
    """In a rerun it listens after the screener. A replay calls the events itself."""

    def __init__(
        self, tracker: Tracker, weights: WeightScreen, batch_axis: BatchAxis, variables: VariableTrace | None = None
    ) -> None:
        self.batch_axis = batch_axis
        self._tracker, self._session, self._weights = tracker, tracker.session, weights
        self._state, self._fingerprint = tracker.framework.state, tracker.framework.fingerprint
        self._adapter, self._settings = watch.adapter(tracker.framework.name), ""
        self._taints = Taints(self._holder, variables.line if variables else lambda _: None)
        self._taints.begin(tracker.steps)
        self._rate_is_finite = True

    @property
    def is_before_forward(self) -> bool:
        return self._taints.stage is Stage.DATA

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

    def entered(self, batch: object, *, leading: bool) -> None:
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
        if not isinstance(optimizer := update.optimizer, ByHand):
            settings = self._adapter.settings(optimizer)
            self._rate_is_finite = math.isfinite(settings.get("lr", 0))
            self._settings = ", ".join([type(optimizer).__name__, *(f"{k}={v:.3g}" for k, v in settings.items())])

    def _origin(self, fault: Fault, tensors: list[Tensor]) -> Origin | None:
        odd = (value for value in map(self._adapter.value, tensors) if value and not value.stats.finite)
        values = (value._replace(gradient=fault.symptom is Symptom.GRADIENTS) for value in odd)
        origins = [self._taints.origin(value, position.current_place()) for value in values]
        return first(origins) if tensors else self._taints.latest

    def blame(self, fault: Fault, tensors: list[Tensor]) -> Blame | None:
        origin = self._origin(fault, tensors)
        return None if origin is None else self._describe(origin, _stage(origin, fault))

    def blame_within(self, fault: Fault, tensors: list[Tensor]) -> Blame | None:
        """For a trace of one pass or one update. None if the cause may lie before it, or in code that is not traced."""
        if (origin := self._origin(fault, tensors)) is None:
            return None
        if not origin.made and origin.in_optimizer and origin.holder is None and not self._rate_is_finite:
            origin = dataclasses.replace(origin, made=True, operands=())  # Paddle keeps the rate in a tensor
        if not origin.made or origin.is_uninitialised:
            return None
        blame, mask = self._describe(origin, _stage(origin, fault)), origin.mask
        if mask is None or mask.made or mask.holder is not None:
            return blame
        # Infinities that came with the batch are a mask only beside zeros. Their line is not known.
        return dataclasses.replace(blame, mask_site=None) if mask.result.zeros else None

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


def is_harmless(fault: Fault, blame: Blame) -> bool:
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
