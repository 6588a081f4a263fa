"""Screen each step for harm: a loss, gradient, weight, buffer or optimizer state that is not finite."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samerun import frameworks
from samerun.frameworks import hashing, nesting, watch
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.core import lineage
from samerun.probe.core.events import ByHand, Listener, Update
from samerun.probe.core.listeners import LiveOptimizers
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch import evidence
from samerun.probe.watch.faults import Faults
from samerun.probe.watch.response import Suspicion
from samerun.probe.watch.weights import RARELY, WHOLE_EVERY
from samerun.record.steps import Layout, Part, Step
from samerun.record.watch import Excuse, Symptom, Unguardable

_LAYOUT = Layout((), ("the norms of watch",))
_MOST_SKIPS = 32
"""A scaler halves its scale at each skip. After so many in a row, the scale is not the cause."""
_MOST_LAST_SKIPS = 4
"""So many at the end of a run are a fault too, if an earlier update has shown that the scale was low enough."""


@dataclass
class _Step:
    losses: list[float] = field(default_factory=list)
    path: int = 0
    """A digest of the gradients' norms. With the losses it tells whether a rerun goes the same way."""
    norm: float | None = None
    skipped: bool = False
    closure_passes: int = 0


class Screener(Listener):
    def __init__(self, tracker: Tracker, optimizers: LiveOptimizers, faults: Faults) -> None:
        self._tracker, self._session, self._framework = tracker, tracker.session, tracker.framework
        self._state, self._fingerprint = self._framework.state, self._framework.fingerprint
        self._models, self._adapter = tracker.models, watch.adapter(self._framework.name)
        self._optimizers, self._faults = optimizers, faults
        self._weights, self._response = faults.weights, faults.response
        self._now = _Step()
        self._first_model: weakref.ref[Module] | None = None
        """The first model called since the last backward pass."""
        self._first_was_evaluating = False
        self._scaler: Any = None
        self._unscaled: object = None
        self._non_finite_ids: set[int] = set()
        self._skips: Counter[int] = Counter()
        # These three are not yet certain to be faults.
        self._suspect_loss: Suspicion | None = None
        """A non-finite loss that the script has read. It is a fault if the script drops the batch because of it."""
        self._suspect_gradients: Suspicion | None = None
        """Non-finite gradients, which the script may still clean, or a gradient scaler skip."""
        self._last_skip: Suspicion | None = None
        """The latest update that a gradient scaler has skipped, until it makes one again."""

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if self._faults.training_failed:
            return
        self._weights.meet_new_models(self._tracker.steps)
        model = self._models.model_of(module)
        if model is not None:
            self._weights.meet(model, self._tracker.steps).used = True
            # What the script does to its weights after an update belongs to that update.
            if not self._faults.called and self._tracker.steps and self._response.screens_before_forward():
                self._faults.screen_everything(copies=True)
            self._faults.called[id(model)] = weakref.ref(model)
        if not self._state.records_gradients():
            return
        first_model = None if self._first_model is None else self._first_model()
        if first_model is module and self._suspect_loss is not None:
            self._faults.report(self._suspect_loss, dropped=True)
        training = getattr(module, "training", True)
        if model is not None and (first_model is None or (training and self._first_was_evaluating)):
            first_model, self._first_model = module, weakref.ref(module)
            self._first_was_evaluating, self._faults.calls = not training, []
        self._faults.keep(inputs)
        if first_model is module and self._response.screens_before_forward():  # an evaluation may have come between
            self._faults.report(self._faults.spoilt_earlier())
        self._response.entered(inputs, leading=first_model is module)

    @override
    def targets_given(self, targets: object) -> None:
        if not self._faults.training_failed and self._state.records_gradients():
            self._faults.keep(((), {"target": targets}))
            self._response.entered(targets, leading=False)

    @override
    def non_finite_read(self, tensor: Tensor) -> None:
        first_model = None if self._first_model is None else self._first_model()
        if self._faults.training_failed or self._suspect_loss is not None:
            return
        computed, nan = self._state.is_computed(tensor), self._faults.has_nan(tensor)
        if first_model is not None and getattr(first_model, "training", True) and (computed or nan):
            self._suspect_loss = self._faults.suspect(Symptom.LOSS, {"loss": tensor})
        elif first_model is not None and computed and not self._faults.evaluation_failed:
            self._faults.report(
                self._faults.suspect(Symptom.EVALUATION, {"loss": tensor}, step=max(0, self._tracker.steps - 1))
            )
        elif nan and self._scaler is None:
            self._faults.excuse(Excuse.ONLY_READ)

    @override
    def scaling(self, scaler: Any, losses: object) -> None:
        self._scaler, self._unscaled = scaler, losses

    @override
    def backward_begins(self, losses: object) -> None:
        self._tracker.stream.open()
        if self._unscaled is None:
            self._scaler = None
        else:  # a scaled loss may overflow, and the scaler is there for that
            losses, self._unscaled = self._unscaled, None
        self._first_model = self._suspect_loss = None
        for tensor in nesting.find(losses, self._fingerprint.is_tensor):
            value = self._fingerprint.scalar(tensor)
            self._now.losses.append(value := self._adapter.norms([tensor])[0] if value is None else value)
            if (
                not self._faults.training_failed
                and not math.isfinite(value)
                and (odd := self._faults.non_finite({"loss": tensor}))
            ):
                self._faults.report(self._faults.suspect(Symptom.LOSS, odd))

    @override
    def backward_ended(self) -> None:
        if self._tracker.is_updating:
            self._now.closure_passes += 1
        if self._now.closure_passes == 2:
            self._session.report_once(Unguardable("several backward passes within one update"))
        if not self._faults.training_failed and not self._session.step_may_be_over:
            self._screen_gradients(self._optimizers.parameters())
        # Within a closure, the script has no chance to drop or clean the gradients before the update.
        if self._suspect_gradients is not None and self._tracker.is_updating and self._scaler is None:
            self._faults.report(self._suspect_gradients)

    @override
    def hand_update_expected(self, update: ByHand, gradients: dict[int, Tensor | None]) -> None:
        if self._faults.training_failed:
            return
        self._weights.meet_optimizer(update, self._tracker.steps)
        had_doubt = self._suspect_gradients is not None
        self._screen_gradients(update.parameters, lambda parameter: gradients[id(parameter)])
        # By the time that the fault is certain, the update has spoilt the weights, so they are copied now.
        if self._suspect_gradients is not None and not had_doubt:
            self._faults.sound_weights = evidence.arrays(self._framework, self._weights.named())
        self._response.before_update(Update(update), self._now.norm)

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        reached = zip(update.parameters, update.origins(), strict=True)
        harmed = {str(origin): parameter for parameter, origin in reached if origin in self._non_finite_ids}
        if not self._faults.training_failed and self._suspect_gradients is not None and harmed:
            if self._faults.non_finite(harmed):
                self._faults.report(self._suspect_gradients)
            else:
                self._faults.excuse(Excuse.CLEANED)
        self.hand_update_cancelled()
        self._end_step(update, skipped=False)

    @override
    def hand_update_cancelled(self) -> None:
        self._suspect_gradients, self._non_finite_ids, self._faults.sound_weights = None, set(), None

    def _screen_gradients(
        self, parameters: list[Tensor], read: Callable[[Tensor], Tensor | None] | None = None
    ) -> None:
        read = read or self._state.gradient
        gradients = {id(each): found for each in parameters if (found := read(each)) is not None}
        norms = self._adapter.norms(list(gradients.values()))
        self._now.path, self._now.norm = hashing.digest_of_numbers(norms, self._now.path), math.hypot(*norms)
        self._non_finite_ids = set()
        if not math.isfinite(self._now.norm):
            doubtful = {str(key): gradients[key] for key, n in zip(gradients, norms, strict=True) if not n < math.inf}
            self._non_finite_ids = set(map(int, self._faults.non_finite(doubtful)))
        if self._non_finite_ids:
            self._faults.gradients_overflowed_at = self._tracker.steps
        if self._non_finite_ids and self._suspect_gradients is None:
            named = self._models.tensors(self._models.owning(parameters), parameters)[0].items()
            odd = {name: gradients[id(tensor)] for name, tensor in named if id(tensor) in self._non_finite_ids}
            routine = self._scaler is not None and max(self._skips.values(), default=0) + 1 < _MOST_SKIPS
            self._suspect_gradients = self._faults.suspect(Symptom.GRADIENTS, odd, routine=routine)
        elif not self._non_finite_ids and self._suspect_gradients is not None and self._scaler is None:
            self._faults.report(self._suspect_gradients, dropped=True)

    @override
    def update_begins(self, update: Update) -> None:
        if self._faults.training_failed:
            return
        optimizer = update.optimizer
        if not self._weights.knows(optimizer):
            self._weights.meet_optimizer(optimizer, self._tracker.steps)
        # Gradients from `grad`, from an engine's reduction or from no pass at all have not been screened yet.
        unscreened = self._now.norm is None or (update.by_engine and self._suspect_gradients is None)
        if self._optimizers.add(optimizer) or (unscreened and not update.with_closure):
            self._screen_gradients(self._optimizers.parameters())
        parameters = self._state.optimized(optimizer) if self._non_finite_ids else []
        odd = [each for each in parameters if id(each) in self._non_finite_ids]
        if odd and self._suspect_gradients is not None:
            self._judge_gradients(optimizer, odd, self._suspect_gradients)
        elif self._skips.pop(id(optimizer), None):
            self._last_skip = None
        self._response.before_update(update, self._now.norm)

    def _judge_gradients(self, optimizer: Any, odd: list[Tensor], doubt: Suspicion) -> None:
        gradients = {str(id(each)): found for each in odd if (found := self._state.gradient(each)) is not None}
        if self._scaler is not None and doubt.fault.symptom is Symptom.GRADIENTS:
            self._now.skipped = True
            self._skips[id(optimizer)] += 1
            skips = self._skips[id(optimizer)]
            fault = dataclasses.replace(doubt.fault, step=max(0, self._tracker.steps - skips + 1), skips=skips)
            self._last_skip = dataclasses.replace(doubt, fault=fault)
            if skips >= _MOST_SKIPS:
                self._faults.report(self._last_skip)
        elif self._faults.non_finite(gradients) or doubt.fault.symptom is not Symptom.GRADIENTS:
            self._faults.report(doubt)
        else:
            self._faults.excuse(Excuse.CLEANED)
        self._non_finite_ids -= set(map(id, odd))
        self._suspect_gradients = self._suspect_gradients if self._non_finite_ids else None

    @override
    def update_ended(self, update: Update) -> None:
        self._response.after_update()
        self._end_step(update.optimizer, skipped=update.skipped)

    def _screen_weights(self, optimizer: Any) -> None:
        faults, step = self._faults, self._tracker.steps
        for each in self._optimizers.alive():
            self._weights.meet_state(each, step)
        found = self._weights.after_update(optimizer, faults.called_models(), step)
        if found:  # the cause may lie in something that was not due
            found += self._weights.everything(step)
        elif self._is_time_for_copies(step + 1):
            found = faults.spoilt_copies()
        if found:
            faults.report(faults.among(found, step))

    def _is_time_for_copies(self, steps: int) -> bool:
        """Searching the script's variables is slow, so the real training does it ever more rarely."""
        if self._session.plan.is_rerun:
            return self._weights.always_whole or steps % WHOLE_EVERY == 0
        return steps >= RARELY and steps.bit_count() == 1

    def _end_step(self, optimizer: Any, *, skipped: bool) -> None:
        now, self._now = self._now, _Step()
        step, screened = self._tracker.steps, not self._faults.training_failed
        if screened:
            self._screen_weights(optimizer)
        self._faults.called = {}
        digests = {Part.LOSS: hashing.digest_of_numbers(now.losses), Part.GRADIENTS: now.path}
        loss = sum(now.losses) if now.losses else None
        norms = (None if self._scaler else now.norm, self._weights.norm) if screened else None
        named = {part: f"{digest:016x}" for part, digest in digests.items()}
        finite = not self._faults.training_failed
        self._tracker.stream.write(Step(step, named, _LAYOUT, {}, loss, skipped or now.skipped, finite, norms))

    @override
    def run_ended(self) -> None:
        if (skip := self._last_skip) is not None and skip.fault.step and skip.fault.skips >= _MOST_LAST_SKIPS:
            self._faults.report(skip)

    @override
    def script_ended(self) -> None:
        """Decide on what is still in doubt. A loader's worker has nothing to decide."""
        if self._faults.training_failed or (self._tracker.stream.writer is None and lineage.worker_number()):
            return
        if (left := self._suspect_loss or (None if self._scaler else self._suspect_gradients)) is not None:
            self._faults.report(left, dropped=True)
        elif self._last_skip is not None and self._scaler is not None and self._scale() <= 1:
            self._faults.report(self._last_skip)
        elif crash := evidence.last_crash(self._fingerprint.is_tensor):
            odd = {name: tensor for name, tensor in crash.tensors.items() if self._faults.has_nan(tensor)}
            if self._faults.calls and (odd or crash.names_nan):
                self._faults.report(self._faults.suspect(Symptom.CRASH, odd, crash.site))

    def _scale(self) -> float:
        return frameworks.backend(self._framework.name).optimizers.scale_of(self._scaler)
