"""Turn what a script does into one fingerprint per step."""

from __future__ import annotations

import math
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from samerun.frameworks import nesting
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.core.events import ByHand, Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.record.events import GpuHazard, Landmark, Passed
from samerun.record.resume import ResumePlan
from samerun.record.steps import Layout, Part, Step, combine, summarize, tag

_NAN_SCREEN_EVERY = 64
"""A NaN in the weights stays there, so it is enough to look now and then, and at the end."""


@dataclass
class _Pending:
    """What has happened since the last update. It keeps no batch or graph alive."""

    batch: int = 0
    undifferentiated: list[int] = field(default_factory=list)
    """Inputs since the last backward pass. They join the batch unless they turn out to be an evaluation."""
    evaluating: set[int] = field(default_factory=set)
    loss: int = 0
    value: float | None = None
    finite: bool = True
    roots: dict[int, weakref.ref[Module]] = field(default_factory=dict)
    initial: list[int] | None = None
    gradients: dict[int, int] | None = None
    models: list[Module] = field(default_factory=list)
    """Without an optimizer: those of the last backward pass, kept until the update is seen."""


class _PerThread(threading.local):
    """A prefetching thread may call modules too, at moments that have nothing to do with the steps."""

    def __init__(self) -> None:
        self.pending = _Pending()


class StepFingerprints(Listener):
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._session, self._models = tracker, tracker.session, tracker.models
        self._state, self._fingerprint = tracker.framework.state, tracker.framework.fingerprint
        self._begin_process()

    def _begin_process(self) -> None:
        self._thread = _PerThread()
        self._layout = Layout((), ())
        self._loaders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._landmarks: set[Landmark] = set()
        self._last_models: list[weakref.ref[Module]] = []

    @override
    def forked(self) -> None:
        self._begin_process()

    def _pass(self, landmark: Landmark) -> None:
        if landmark not in self._landmarks:
            self._landmarks.add(landmark)
            self._session.report(Passed(landmark, self._tracker.steps))

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        pending, training = self._thread.pending, getattr(module, "training", True)
        if not self._state.records_gradients():
            if self._tracker.steps and not training:
                self._pass(Landmark.EVALUATION)
            return
        if not training:
            pending.evaluating.add(id(module))
        elif id(module) in pending.evaluating:  # those calls were an evaluation without `no_grad`
            pending.evaluating.clear()
            pending.undifferentiated.clear()
            if self._tracker.steps:
                self._pass(Landmark.EVALUATION)
        if (root := self._models.model_of(module)) is not None:
            pending.roots[id(root)] = weakref.ref(root)
        self._add_to_batch(inputs)

    @override
    def targets_given(self, targets: object) -> None:
        if self._state.records_gradients():
            self._add_to_batch(targets)

    def _add_to_batch(self, inputs: object) -> None:
        tensors = [t for t in nesting.find(inputs, self._fingerprint.is_tensor) if not self._state.is_computed(t)]
        so_far = self._thread.pending.undifferentiated
        so_far[:] = [combine(so_far + self._fingerprint.digests(tensors))]

    def _close_batch(self) -> None:
        pending = self._thread.pending
        pending.batch = combine([pending.batch, *pending.undifferentiated])
        pending.undifferentiated.clear()
        pending.evaluating.clear()

    @override
    def backward_begins(self, losses: object) -> None:
        self._tracker.stream.open()  # before the ranks wait for each other, so that the launcher knows them all
        self._close_batch()
        pending, tensors = self._thread.pending, nesting.find(losses, self._fingerprint.is_tensor)
        pending.loss = combine([pending.loss, *self._fingerprint.digests(tensors)])
        for tensor in tensors:
            if (value := self._fingerprint.scalar(tensor)) is not None:
                pending.value = (pending.value or 0.0) + value
                pending.finite &= math.isfinite(value)
            else:
                pending.finite &= self._fingerprint.all_finite([tensor])
        is_early_in_diagnosis = self._tracker.steps < 2 and self._session.plan.is_rerun
        if is_early_in_diagnosis and (ops := self._tracker.framework.graphs.gpu_hazards(tensors)):
            self._session.report_once(GpuHazard(ops))

    @override
    def epoch_begins(self, loader: Any) -> None:
        if self._loaders.get(loader, self._tracker.steps) < self._tracker.steps:
            self._pass(Landmark.EPOCH)
        self._loaders[loader] = self._tracker.steps

    def _named_tensors(self, parameters: list[Tensor]) -> tuple[dict[str, Tensor], set[int]]:
        called = (root for reference in self._thread.pending.roots.values() if (root := reference()) is not None)
        roots = [*self._models.owning(parameters), *called]
        if [id(reference()) for reference in self._last_models] != list(map(id, roots)):
            self._last_models = list(map(weakref.ref, roots))
        return self._models.tensors(roots, parameters)

    def _gradients(self, parameters: list[Tensor]) -> dict[int, int]:
        digests = self._fingerprint.digests([self._state.gradient(parameter) for parameter in parameters])
        return dict(zip(map(id, parameters), digests, strict=True))

    @override
    def update_begins(self, update: Update) -> None:
        pending, parameters = self._thread.pending, self._state.optimized(update.optimizer)
        if self._tracker.steps == 0 and not isinstance(self._session.plan.command, ResumePlan):
            named, buffers = self._named_tensors(parameters)
            # The forward pass has already changed the buffers, and Paddle keeps its own among frozen parameters.
            learning = {id(parameter) for parameter in parameters if self._state.is_trainable(parameter)} - buffers
            pending.initial = self._fingerprint.digests([t if id(t) in learning else None for t in named.values()])
        pending.gradients = None if update.with_closure else self._gradients(parameters)

    @override
    def update_ended(self, update: Update) -> None:
        self._close_batch()
        pending, parameters = self._thread.pending, self._state.optimized(update.optimizer)
        gradients = pending.gradients if pending.gradients is not None else self._gradients(parameters)
        self._record(parameters, self._named_tensors(parameters)[0], gradients, update)

    @override
    def hand_update_expected(self, update: ByHand, gradients: dict[int, Tensor | None]) -> None:
        pending = self._thread.pending
        pending.gradients = dict(zip(gradients, self._fingerprint.digests(list(gradients.values())), strict=True))
        pending.models = [root for reference in pending.roots.values() if (root := reference()) is not None]
        pending.roots = {}

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        pending = self._thread.pending
        following = _Pending(undifferentiated=pending.undifferentiated, roots=pending.roots)
        pending.roots = {id(root): weakref.ref(root) for root in pending.models}
        named, _ = self._named_tensors(update.parameters)
        origins = dict(zip(map(id, update.parameters), update.origins(), strict=True))
        if self._tracker.steps == 0 and not isinstance(self._session.plan.command, ResumePlan):
            pending.initial = [update.before.get(origins.get(id(tensor), 0), 0) for tensor in named.values()]
        pending.finite &= not self._fingerprint.has_nan(update.parameters)
        gradients = {key: (pending.gradients or {}).get(origin, 0) for key, origin in origins.items()}
        self._record(update.parameters, named, gradients, Update(update))
        self._thread.pending = following

    @override
    def hand_update_cancelled(self) -> None:
        pending = self._thread.pending
        pending.roots = {id(root): weakref.ref(root) for root in pending.models} | pending.roots
        pending.models = []

    def _record(
        self, parameters: list[Tensor], named: dict[str, Tensor], gradients: dict[int, int], update: Update
    ) -> None:
        pending, tensors = self._thread.pending, list(named.values())
        per_tensor = {
            Part.GRADIENTS: [gradients.get(id(tensor), 0) for tensor in tensors],
            Part.WEIGHTS: self._fingerprint.digests(tensors),
        }
        if pending.initial is not None:
            per_tensor[Part.INITIAL] = pending.initial
        # A scaler is there to skip the steps that overflow, so those are no fault.
        finite = pending.finite or update.skipped or update.scaled
        if self._tracker.steps % _NAN_SCREEN_EVERY == 0:
            finite = finite and not self._fingerprint.has_nan(parameters)
        names = tuple(named)
        if self._layout.names != names or self._tracker.steps % _NAN_SCREEN_EVERY == 0:
            self._layout = Layout(names, tuple(sorted(set(map(self._fingerprint.hash_name, tensors)))))
        step = Step(
            index=self._tracker.steps,
            digests={Part.BATCH: f"{pending.batch:016x}", Part.LOSS: f"{pending.loss:016x}"}
            | {part: summarize(digests) for part, digests in per_tensor.items()},
            layout=self._layout,
            tags={part: tag(digests) for part, digests in per_tensor.items()},
            loss=pending.value,
            skipped=update.skipped,
            finite=finite,
        )
        self._thread.pending = _Pending()
        self._tracker.stream.write(step)

    @override
    def last_weights(self, parameters: list[Tensor]) -> None:
        if self._fingerprint.has_nan(parameters):
            self._pass(Landmark.NON_FINITE)

    @override
    def run_ended(self) -> None:
        roots = [root for reference in self._last_models if (root := reference()) is not None]
        named, buffers = self._models.tensors(roots, [])
        self.last_weights([tensor for tensor in named.values() if id(tensor) not in buffers])
