"""Screen a run's results: what its models return in evaluations, what it saves, and what it holds at the end."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from samerun.callsite import place, user_site
from samerun.frameworks import nesting, watch
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.core import lineage
from samerun.probe.core.events import Listener, Save
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch.faults import Faults
from samerun.probe.watch.response import Suspicion
from samerun.record.resume import StateRole
from samerun.record.watch import Excuse, Screened, Symptom

_MOST_LEAVES = 100_000


class ResultScreen(Listener):
    """It listens after the screener of steps, whose faults come first."""

    def __init__(self, tracker: Tracker, faults: Faults) -> None:
        self._tracker, self._faults, self._weights = tracker, faults, faults.weights
        self._adapter, self._is_tensor = watch.adapter(tracker.framework.name), tracker.framework.fingerprint.is_tensor
        self.forked()

    @override
    def forked(self) -> None:
        self._evaluations = self._saves = self._saves_unscreened_from = 0
        self._has_differentiated = False
        self._calls_like_training = 0
        """Calls in training mode and with gradients, while there is neither an optimizer nor a backward pass."""
        self._unless_differentiated: Suspicion | None = None
        """What the first of them that is not finite has returned."""
        self._latest_outputs: tuple[str, list[Tensor]] | None = None
        """In a script that trains: those of the latest such call, until its backward pass."""
        self._evaluated_last = False
        """The latest call of a model was an evaluation."""

    @override
    def module_built(self, module: Module) -> None:
        self._weights.built(module)

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        if role is StateRole.OPTIMIZER:
            self._weights.meet_new_models(self._tracker.steps, just_built=True)

    @override
    def loading(self, thing: Any) -> None:
        self._weights.meet_new_models(self._tracker.steps, just_built=True)  # what a checkpoint brings is no constant

    @override
    def optimizer_loading(self, optimizer: Any, state: object) -> None:
        self._weights.replacing_state(optimizer)

    @override
    def evaluated(self, module: Module, inputs: object, outputs: object) -> None:
        number, is_model = self._evaluations, self._tracker.models.model_of(module) is not None
        if is_model:
            self._evaluations, self._evaluated_last = number + 1, True
        tensors = nesting.find(outputs, self._is_tensor) or self._within_objects(outputs)
        if not is_model:  # a loss gives one number; a transform may pass gaps on
            tensors = [tensor for tensor in tensors if self._adapter.size(tensor) == 1]
        self._faults.report(self._among_outputs(type(module).__name__, inputs, tensors, number))
        self._faults.response.evaluation_ended(self._evaluations)

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        """A call that looks like training is an evaluation all the same if no backward pass follows."""
        state, models = self._tracker.framework.state, self._tracker.models
        if not (state.records_gradients() and getattr(module, "training", True)) or models.model_of(module) is None:
            return
        name, tensors = type(module).__name__, [each.detach() for each in nesting.find(outputs, self._is_tensor)]
        if self._has_differentiated or self._tracker.session.optimizers:
            self._latest_outputs = name, tensors
            return
        self._calls_like_training += 1
        self._unless_differentiated = self._unless_differentiated or self._among_outputs(name, inputs, tensors, None)

    def _among_outputs(self, model: str, inputs: object, tensors: list[Tensor], number: int | None) -> Suspicion | None:
        faults = self._faults
        if faults.training_failed or faults.evaluation_failed:
            return None
        harmed, masked = self._sort_outputs(model, tensors)
        if not (harmed or masked):
            return None
        faults.response.entered(inputs, leading=True)
        return self._suspect(harmed or masked, [inputs], evaluation=number, doubtful=not harmed)

    def _suspect(self, named: dict[str, Tensor], calls: list[Any], **facts: Any) -> Suspicion:
        faults = self._faults
        of_step, faults.calls = faults.calls, calls
        suspicion = faults.suspect(Symptom.EVALUATION, named, step=max(0, self._tracker.steps - 1), **facts)
        faults.calls = of_step
        return suspicion

    def _within_objects(self, outputs: object) -> list[Tensor]:
        """For a model that returns a distribution, an object of its own, numpy arrays or plain numbers."""
        framework = self._tracker.framework

        def parts(value: object) -> Iterable[Any] | None:
            if self._is_tensor(value) or framework.state.is_module(value) or isinstance(value, type | ModuleType):
                return None
            return nesting.items(value) or getattr(value, "__dict__", {}).values() or None

        leaves = list(itertools.islice(nesting.leaves(outputs, parts), _MOST_LEAVES))
        tensors = list(filter(self._is_tensor, leaves))
        if numpy := sys.modules.get("numpy"):
            arrays = [leaf for leaf in leaves if isinstance(leaf, numpy.ndarray) and leaf.dtype.kind == "f"]
            if numbers := [leaf for leaf in leaves if isinstance(leaf, float | numpy.floating)]:
                arrays.append(numpy.array(numbers))
            tensors += map(framework.fingerprint.from_array, arrays)
        return tensors

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if self._evaluated_last and self._tracker.models.model_of(module) is not None:
            self._evaluated_last = False

    @override
    def backward_begins(self, losses: object) -> None:
        self._evaluated_last, self._has_differentiated = False, True
        self._calls_like_training, self._unless_differentiated, self._latest_outputs = 0, None, None

    @override
    def non_finite_read(self, tensor: Tensor) -> None:
        """A loss or a score that the script computes from an evaluation's outputs."""
        faults, site = self._faults, user_site()
        if not self._evaluated_last or site is None or faults.training_failed or faults.evaluation_failed:
            return
        name, is_computed = f"the number read at {place(site)}", self._tracker.framework.state.is_computed
        if name not in self._weights.doubted and not is_computed(tensor) and faults.has_nan(tensor):
            faults.report(self._suspect({name: tensor}, [], evaluation=self._evaluations - 1, doubtful=True))

    def _sort_outputs(self, model: str, tensors: list[Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The outputs with NaN or inf, and those with only -inf, as masked scores have."""
        harmed, masked = {}, {}
        for at, (tensor, norm) in enumerate(zip(tensors, self._adapter.norms(tensors), strict=True)):
            if not math.isfinite(norm) and (stats := self._adapter.stats(tensor)) is not None:
                name = f"output {at} of {model}"
                if stats.nan or stats.plus_inf:
                    harmed[name] = tensor
                elif stats.minus_inf and name not in self._weights.doubted:
                    masked[name] = tensor
        return harmed, masked

    @override
    def saving(self, save: Save) -> None:
        faults, step = self._faults, self._tracker.steps
        # What is saved before any model has run is data, whose gaps may be filled later.
        if faults.training_failed or not (save.is_model or step or self._evaluations):
            return
        self._saves += 1
        self._weights.meet_new_models(step)
        found = self._weights.outside(save.tensors, Symptom.SAVED, self._saves_unscreened_from)
        logged = [each for each in found if all(map(self._is_logged_number, each.tensors.items()))]
        if any(not each.doubtful for each in logged):
            faults.excuse(Excuse.SAVED_NUMBER)
        found = [each for each in found if all(each is not other for other in logged)]
        if found and not (faults.evaluation_failed and not save.is_model):  # its predictions show the same fault
            masks = set(self._weights.doubted)
            faults.screen_everything(copies=False)  # the file may only show what a model or an optimizer holds
            if masks != self._weights.doubted:
                self._weights.everything(step)  # notes the new masks as constants
                names = {name: tensor for each in found for name, tensor in each.tensors.items()}
                found = self._weights.outside(names, Symptom.SAVED, self._saves_unscreened_from)
            faults.report(faults.among(found, max(0, step - 1)))
        self._saves_unscreened_from = step
        if save.is_model:
            faults.saved_at = step

    def _is_logged_number(self, entry: tuple[str, Tensor]) -> bool:
        name, tensor = entry
        return len(tensor.shape) == 0 and not self._weights.has_tensor_called(name.rpartition(".")[2])

    @override
    def script_ended(self) -> None:
        self._evaluations += self._calls_like_training
        if self._latest_outputs is not None:
            model, tensors = self._latest_outputs
            self._unless_differentiated = self._among_outputs(model, ((), {}), tensors, None)
        self._faults.report(self._unless_differentiated)
        if self._has_differentiated and self._tracker.session.optimizers and not self._tracker.steps:
            self._tracker.session.cannot_follow(
                "the training: there were backward passes and an optimizer, but no update"
            )
        if self._tracker.stream.writer is not None or not self._evaluations:
            return
        if lineage.worker_number():  # it may be a loader's, which gets no stream
            self._count()
        else:
            self._tracker.stream.open()  # the record then tells whether the inference crashed

    @override
    def run_ended(self) -> None:
        faults = self._faults
        if not faults.training_failed and (self._tracker.steps or not faults.evaluation_failed):
            faults.screen_everything(copies=True)
        self._count()
        self._weights.close()

    def _count(self) -> None:
        self._tracker.session.report(Screened(self._evaluations, self._saves, self._weights.kept_models()))
