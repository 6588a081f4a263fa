"""The rerun of `watch`: screen as the first run did, trace the last steps op by op, and say what is to blame."""

from __future__ import annotations

from typing import Any

from samerun.callsite import user_site
from samerun.findings import Stage
from samerun.frameworks import nesting, position
from samerun.frameworks.instruments import Call, Value
from samerun.frameworks.protocols import Framework, Place, Tensor
from samerun.probe import lineage
from samerun.probe.optimizers import ByHand
from samerun.probe.overflow import evidence
from samerun.probe.overflow.makers import Makers
from samerun.probe.overflow.taint import Origin, Taints, first
from samerun.probe.overflow.watcher import Suspicion, Watcher
from samerun.probe.session import Session
from samerun.record.overflows import WEIGHTS_FILE, Blame, Symptom, batch_file

_MOST_OPERANDS = 6
_READ_AHEAD = 8
"""A loader's thread may make a batch so many steps before it is used."""


class Retracer(Watcher):
    def __init__(self, makers: Makers | None, session: Session, framework: Framework) -> None:
        super().__init__(session, framework)
        self._makers, self._flow = makers, self.instruments.flow
        self._taints = Taints(self._holder, makers.line if makers else lambda _: None)
        self._tracing, self._settings = False, ""
        self._start = self._flow.follow(self._ran)
        if makers is not None:
            makers.flows.append((framework.fingerprint.is_tensor, self._flow))

    def attach(self) -> None:
        super().attach()
        self.after_step()

    def _ran(self, call: Call) -> None:
        with self.session.guarded(), self.lock:
            self._taints.ran(call)

    def _holder(self, value: Value) -> str | None:
        for name, tensor in self.weights.named().items():
            if (held := self._flow.value(tensor)) and not held.census.finite and held.memory == value.memory:
                return name
        return None

    def after_step(self) -> None:
        self._taints.begin(self._steps)
        if not self._tracing and self._steps >= self.watching.trace_from:
            self._tracing = self.weights.always_whole = True
            self._start()
            if self._makers is not None:
                self._makers.wake()
        elif not self._tracing and self._makers is not None:
            if self._steps >= self.watching.trace_from - _READ_AHEAD:
                self._makers.wake()
            elif self._steps == 1:
                self._makers.rest()

    def entered(self, batch: object, *, leading: bool) -> None:
        if not self._tracing:
            return
        tensors = [t for t in nesting.find(batch, self._fingerprint.is_tensor) if not self._state.is_computed(t)]
        if leading and self._taints.stage is Stage.DATA and self._steps:
            self._look_at_weights()
        if leading:
            self._taints.stage = Stage.FORWARD
            self._taints.batch_size = next((tensor.shape[0] for tensor in tensors if tensor.shape), None)
        for value in filter(None, map(self._flow.value, tensors)):
            if not value.census.finite:
                self._taints.enter(value, Place(user_site(), None))

    def _look_at_weights(self) -> None:
        """What the script does to its weights after an update belongs to that update."""
        if (spoilt := self.weights.everything(self._steps)) and spoilt.learnt:
            self._convict(self._spoilt(spoilt, self._steps - 1))

    def differentiating(self, losses: object) -> None:
        super().differentiating(losses)
        self._taints.stage = Stage.BACKWARD

    def differentiated(self) -> None:
        super().differentiated()
        self._taints.stage = Stage.UPDATE

    def before_update(self, optimizer: Any, *, with_closure: bool) -> None:
        self._taints.stage = Stage.DATA if with_closure else Stage.UPDATE
        if self._tracing and not isinstance(optimizer, ByHand):
            settings = self.instruments.screening.settings(optimizer)
            self._settings = ", ".join([type(optimizer).__name__, *(f"{k}={v:.3g}" for k, v in settings.items())])
        if self._steps == self.watching.expected and self.watching.saves_weights:
            evidence.save(self._framework, self.weights.named(), self.session.folder / WEIGHTS_FILE)

    def blame(self, symptom: Symptom, tensors: list[Tensor]) -> Blame | None:
        if not self._tracing:
            return None
        odd = (value for value in map(self._flow.value, tensors) if value and not value.census.finite)
        values = (value._replace(gradient=symptom is Symptom.GRADIENTS) for value in odd)
        origins = [self._taints.origin(value, position.current_place()) for value in values]
        origin = first(origins) if tensors else self._taints.latest
        return None if origin is None else self._describe(origin, _stage(origin, symptom))

    def _describe(self, origin: Origin, stage: Stage) -> Blame:
        module, mask = origin.place.module, origin.mask or (origin if origin.is_mask else None)
        return Blame(
            stream=self.session.stream or lineage.role(self._state.rank()),
            step=origin.step,
            stage=stage,
            op=origin.op if origin.made or stage is not Stage.DATA else None,
            site=origin.line or origin.place.site,
            module=None if module is None else self.models.name(module) or type(module).__name__,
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
        fault, folder = suspicion.fault, self.session.folder
        if fault.symptom is Symptom.EVALUATION and not self.watching.in_evaluation:
            return
        if suspicion.blame is not None:
            self.session.report(suspicion.blame)
        evidence.save(self._framework, suspicion.batch, folder / batch_file(fault.stream))
        if fault.symptom is Symptom.EVALUATION:
            evidence.save(self._framework, self.weights.named(), folder / WEIGHTS_FILE)
        self.halt()


def _stage(origin: Origin, symptom: Symptom) -> Stage:
    """What runs between a backward pass and the next call is told apart by what it has harmed."""
    if symptom is Symptom.WEIGHTS and origin.stage is Stage.DATA and not origin.in_batch:
        return Stage.UPDATE
    if symptom is Symptom.WEIGHTS and origin.after_pass and origin.made and origin.place.module is None:
        return Stage.UPDATE
    if symptom is Symptom.LOSS and origin.stage is Stage.UPDATE and not origin.result.minus_inf:
        return Stage.DATA
    if symptom is Symptom.GRADIENTS and origin.stage is Stage.FORWARD:
        return Stage.BACKWARD
    return origin.stage
