"""Turn non-finite tensors into a process's first fault, with its evidence. The listeners of `watch` share this."""

from __future__ import annotations

import dataclasses
import time
import weakref
from collections import Counter
from typing import Any

from samerun.callsite import Site, user_site
from samerun.frameworks import nesting, watch
from samerun.frameworks.protocols import Module, Tensor
from samerun.probe.core import lineage, variables
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch import evidence
from samerun.probe.watch.response import Response, Suspicion
from samerun.probe.watch.weights import Spoilt, WeightScreen, worst
from samerun.record.watch import Excuse, Excused, Fault, Symptom

_CALLS_KEPT = 16
_MOST_EXTRA = 4
"""A copy of a model may hold so many tensors for each trainable one, since it may include the buffers."""


class Faults:
    def __init__(self, tracker: Tracker, weights: WeightScreen, response: Response) -> None:
        self.weights, self.response = weights, response
        self.training_failed = self.evaluation_failed = False
        self.calls: list[Any] = []
        """The inputs of this step's module calls."""
        self.called: dict[int, weakref.ref[Module]] = {}
        """The models that this step has called."""
        self.sound_weights: dict[str, Any] | None = None
        """Copies from before an update by hand whose gradients are in doubt."""
        self.saved_at: int | None = None
        """How many steps had ended when a model was last saved."""
        self.gradients_overflowed_at: int | None = None
        self._tracker, self._session, self._framework = tracker, tracker.session, tracker.framework
        self._state, self._is_tensor = self._framework.state, self._framework.fingerprint.is_tensor
        self._adapter = watch.adapter(self._framework.name)
        self._excused: set[Excuse] = set()
        self._copies_unscreened_from = 0

    def non_finite(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        counted = ((name, self._adapter.stats(tensor)) for name, tensor in named.items())
        return {name: named[name] for name, stats in counted if stats is not None and not stats.finite}

    def has_nan(self, tensor: Tensor) -> bool:
        return (stats := self._adapter.stats(tensor)) is not None and stats.nan > 0

    def keep(self, inputs: object) -> None:
        """Keep a call's inputs as evidence, without the computed tensors, which would keep their graphs alive."""
        is_tensor, is_computed = self._is_tensor, self._state.is_computed
        if any(map(is_computed, nesting.find(inputs, is_tensor))):
            inputs = nesting.convert(inputs, is_tensor, lambda tensor: None if is_computed(tensor) else tensor)
        self.calls = [*self.calls[1 - _CALLS_KEPT :], inputs]

    def called_models(self) -> list[Module]:
        return [model for reference in self.called.values() if (model := reference()) is not None]

    def suspect(
        self,
        symptom: Symptom,
        named: dict[str, Tensor],
        site: Site | None = None,
        *,
        routine: bool = False,
        **facts: Any,
    ) -> Suspicion:
        step = self._tracker.steps
        if not symptom.lasts and not facts.get("doubtful") and (earlier := self.spoilt_earlier()):
            return earlier
        batch = evidence.name_batch(self.calls, self._is_tensor)
        batch = {name: tensor for name, tensor in batch.items() if not self._state.is_computed(tensor)}
        has_nan = not named or any(map(self.has_nan, named.values()))
        names = [] if symptom is Symptom.LOSS else list(named)
        stream = self._session.stream or lineage.role(self._state.rank())
        fault = Fault(
            stream, symptom, step, step, step, names, site or user_site(), has_nan, bool(self.non_finite(batch))
        )
        fault = dataclasses.replace(fault, saved_at=self.saved_at, **facts)
        return Suspicion(fault, batch, self.response.blame(fault, list(named.values()), routine=routine))

    def among(self, found: list[Spoilt], step: int) -> Suspicion | None:
        """The certain fault among what a screening has found. Possible masks are reported on the way."""
        for doubtful in (True, False):
            if spoilt := worst([each for each in found if each.doubtful is doubtful]):
                facts: dict[str, Any] = {"step": step, "since": min(step, spoilt.since), "doubtful": doubtful}
                suspicion = self.suspect(spoilt.symptom, spoilt.tensors, **facts)
                if not doubtful:
                    return suspicion
                self.report(suspicion)
        return None

    def spoilt_earlier(self) -> Suspicion | None:
        """Harm that an earlier step has done, and that has not been seen yet."""
        if not (step := self._tracker.steps):
            return None
        return self.among(self.weights.everything(step, except_buffers_of=self.called_models()), step - 1)

    def screen_everything(self, *, copies: bool) -> None:
        """Between two steps."""
        step = self._tracker.steps
        found = self.weights.everything(step)
        self.report(self.among(found or (self.spoilt_copies() if copies else []), max(0, step - 1)))

    def spoilt_copies(self) -> list[Spoilt]:
        """Screen the dicts and lists that mirror a model's weights, as a moving average written by hand does."""
        step, overflowed_at = self._tracker.steps, self.gradients_overflowed_at
        if overflowed_at is not None and step <= overflowed_at + 1:  # a list of gradients has the same shapes
            return []
        wanted = [Counter(shapes) for shapes in self.weights.trained_shapes if shapes]
        named: dict[str, Tensor] = {}
        # Reading a function's variables rewrites what its `locals()` has returned, so only a rerun may.
        walk = variables.walk if self._session.plan.is_rerun and user_site() else variables.walk_globals
        try:
            for variable in walk() if wanted else ():
                tensors = _tensors_in(variable.value, self._is_tensor)
                shapes = Counter(tuple(tensor.shape) for tensor in tensors.values())
                if any(shapes >= each and len(tensors) <= _MOST_EXTRA * each.total() for each in wanted):
                    named |= {f"{variable.name}[{key!r}]": tensor for key, tensor in tensors.items()}
        except RuntimeError:  # another thread has changed a container
            return []
        found = self.weights.outside(named, Symptom.KEPT, self._copies_unscreened_from)
        self._copies_unscreened_from = step
        return found

    def report(self, suspicion: Suspicion | None, **facts: Any) -> None:
        if suspicion is None:
            return
        fault = dataclasses.replace(suspicion.fault, seconds=time.monotonic() - self._session.began, **facts)
        in_evaluation = fault.symptom is Symptom.EVALUATION
        if self.training_failed or (in_evaluation and self.evaluation_failed):
            return
        suspicion = dataclasses.replace(suspicion, fault=fault, weights=self.sound_weights)
        if fault.doubtful:
            self.weights.doubted.update(fault.names)
            if not self.response.is_harmful(suspicion):
                return
        if in_evaluation:
            self.evaluation_failed = True
        else:
            self.training_failed = True
        self._session.report(dataclasses.replace(fault, doubtful=False))
        self.response.conclude(suspicion)

    def excuse(self, excuse: Excuse) -> None:
        if excuse not in self._excused:
            self._excused.add(excuse)
            self._session.report(Excused(excuse, self._tracker.steps, user_site()))


def _tensors_in(container: Any, is_tensor: Any) -> dict[object, Tensor]:
    """What a dict or a list holds, if it begins with a tensor. None of the container's own code is run."""
    kind = type(container)
    entries = dict.items(container) if issubclass(kind, dict) else enumerate(container) if kind is list else ()
    tensors = {}
    for key, value in entries:
        if not is_tensor(value):
            break
        tensors[key] = value
    return tensors
