"""Find the steps of a script that updates its weights by hand.

No call announces such an update. It shows when the tensors that a backward pass gave gradients to have changed, or
have been replaced, by the next module call, the next pass or the script's end. Once an optimizer has been built, only
its updates are steps: what is done by hand around them is clipping, averaging or an inner loop.
"""

from __future__ import annotations

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from samerun.frameworks.position import flagged, here
from samerun.frameworks.protocols import Framework, Module, Tensor
from samerun.patching import Function, replace
from samerun.probe.optimizers import ByHand
from samerun.probe.recorder import Recorder
from samerun.probe.resume import variables

P = ParamSpec("P")
_MOST_SEARCHES = 8
"""For the names of bare tensors. An input that takes a gradient is a new one at every pass."""


@dataclass
class _Pass:
    leaves: list[Tensor]
    models: list[Module]
    """Kept alive: the last step is closed after the script's `main` has returned."""
    in_models: set[int]
    digests: list[int]
    calls: int = 0
    """Module calls since."""
    model_called: bool = False


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.running: list[Tensor] = []
        self.ended: _Pass | None = None
        self.called_backward = False
        self.loss_of_grad: object = None
        """Since the last update. It is the step's loss unless the step has a `backward` too."""


def _guarded(method: Callable[Concatenate[HandSteps, P], None]) -> Callable[Concatenate[HandSteps, P], None]:
    @functools.wraps(method)
    def call(steps: HandSteps, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not (steps.session.broken or here.inside_probe):
            with steps.session.guarded():
                method(steps, *args, **kwargs)

    return call


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


class HandSteps:
    """Stands between the framework's hooks and the recorder, and adds the steps that no optimizer takes."""

    def __init__(self, recorder: Recorder, framework: Framework) -> None:
        self.session, self._recorder, self._models = recorder.session, recorder, recorder.models
        self._framework, self._update = framework, ByHand()
        self.built, self.aimed, self.iterating = recorder.built, recorder.aimed, recorder.iterating
        self._has_optimizer = self._replaces = False
        self._names: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._searches = self._longest = 0
        self._forget_passes()
        os.register_at_fork(after_in_child=self._forget_passes)
        self.session.catch_up.append(self._close_if_moved)
        atexit.register(self._at_exit)  # after the recorder's, and so called before it
        replace(os, "_exit", self._exiting)

    def _forget_passes(self) -> None:
        self._thread = _PerThread()
        self.session.step_may_be_over = False
        self._passes = 0
        """Since an optimizer's last update."""
        self._sampled: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._drifting: _Pass | None = None

    def optimizer_built(self, optimizer: Any) -> None:
        self.session.optimizers.add(id(optimizer))
        self._leave_to_optimizers()

    def _leave_to_optimizers(self) -> None:
        if not self._has_optimizer:
            self._has_optimizer, self._update.parameters, self._models.labels = True, [], {}
            self._forget_passes()
            self._recorder.unmoved()

    def differentiating(self, losses: object) -> None:
        self._thread.called_backward, self._thread.loss_of_grad = True, None
        self._recorder.differentiating(losses)

    def updating(self, optimizer: Any, *, with_closure: bool) -> None:
        if (losses := self._thread.loss_of_grad) is not None and not with_closure:
            self._recorder.differentiating(losses)
        self._recorder.updating(optimizer, with_closure=with_closure)

    def updated(self, optimizer: Any, *, skipped: bool) -> None:
        self._thread.called_backward, self._thread.loss_of_grad = False, None
        self._leave_to_optimizers()
        self._longest, self._passes, self._sampled, self._drifting = max(self._longest, self._passes), 0, {}, None
        self._recorder.updated(optimizer, skipped=skipped)

    def called(self, module: Module, inputs: object) -> None:
        if (ended := self._thread.ended) is not None:
            self._called_after(ended, module)
        self._recorder.called(module, inputs)

    @_guarded
    def _called_after(self, ended: _Pass, module: Module) -> None:
        ended.calls += 1
        ended.model_called = ended.model_called or self._models.model_of(module) is not None
        if _is_power_of_two(ended.calls):  # a long evaluation need not hash the weights at every call
            self._close_if_moved()

    @_guarded
    def before_pass(self, losses: object, inputs: Sequence[Tensor] | None) -> None:
        self._passes += 1
        self._thread.running = []
        if self._has_optimizer and inputs is not None and not self._thread.called_backward:
            self._thread.loss_of_grad = losses
        if self._has_optimizer and not _is_power_of_two(self._passes - self._longest):
            return
        with flagged("inside_probe"):
            leaves = self._framework.passes.leaves(losses) if inputs is None else list(inputs)
        if not self._has_optimizer:
            self._close_if_moved()
            self._close_if_replaced(leaves)
            if inputs is not None:
                if targets := self._framework.passes.targets(losses):
                    self._recorder.aimed(targets)
                self._recorder.differentiating(losses)
        self._thread.running = leaves

    @_guarded
    def after_pass(self, gradients: Sequence[Tensor | None] | None) -> None:
        leaves, self._thread.running = self._thread.running, []
        if not leaves:
            return
        with flagged("inside_probe"):
            models = self._models.owning(leaves)
            in_models = set(map(id, self._models.tensors(models, [])[0].values()))
            ended = _Pass(leaves, models, in_models, self._framework.fingerprint.digests(leaves))
            if self._has_optimizer:
                self._sample(ended)
                return
            if gradients is None or len(gradients) != len(leaves):
                gradients = list(map(self._framework.state.gradient, leaves))
            self._name([leaf for leaf in leaves if id(leaf) not in in_models])
        self._thread.ended, self.session.step_may_be_over = ended, True
        # Beside a model's parameters, a bare tensor is taken for an input until it moves.
        self._describe([leaf for leaf in leaves if id(leaf) in in_models] or leaves, ended)
        self._recorder.derived(self._update, dict(zip(map(id, leaves), gradients, strict=True)))

    def _name(self, bare: list[Tensor]) -> None:
        self._names = {key: entry for key, entry in self._names.items() if entry[0]() is not None}
        unknown = {id(tensor) for tensor in bare} - self._names.keys()
        if unknown and self._searches < _MOST_SEARCHES:
            self._searches += 1
            for variable in variables.walk():
                if id(variable.value) in unknown:
                    name = variable.name.rpartition(":")[2]
                    self._names.setdefault(id(variable.value), (weakref.ref(variable.value), name))

    def _describe(self, parameters: list[Tensor], ended: _Pass, former: Sequence[Tensor] = ()) -> None:
        labels = self._models.labels = {key: name for key, (_, name) in self._names.items()}
        # The order of a graph's leaves may follow that of a set, to no effect.
        self._update.parameters = sorted(parameters, key=lambda parameter: labels.get(id(parameter), "~"))
        self._update.before = dict(zip(map(id, ended.leaves), ended.digests, strict=True))
        self._update.former = dict(zip(map(id, parameters), map(id, former), strict=False))

    def _close(self, parameters: list[Tensor], ended: _Pass, former: Sequence[Tensor] = ()) -> None:
        self._thread.ended, self.session.step_may_be_over = None, False
        self._describe(parameters, ended, former)
        self._recorder.moved(self._update)

    def _digests(self, tensors: list[Tensor]) -> list[int]:
        with flagged("inside_probe"):
            return self._framework.fingerprint.digests(tensors)

    @_guarded
    def _close_if_moved(self) -> None:
        if (ended := self._thread.ended) is not None and (now := self._digests(ended.leaves)) != ended.digests:
            states = zip(ended.leaves, ended.digests, now, strict=True)
            self._close([leaf for leaf, old, new in states if old != new or id(leaf) in ended.in_models], ended)

    def _close_if_replaced(self, leaves: list[Tensor]) -> None:
        """As by `w = (w - rate * w.grad).detach().requires_grad_()`."""
        if (ended := self._thread.ended) is None or [t.shape for t in ended.leaves] != [t.shape for t in leaves]:
            return
        if ended.model_called and not ended.in_models.issuperset(map(id, ended.leaves)):
            return  # a model's inputs or activations, as for a saliency map
        in_use = {*map(id, leaves), *map(id, self._models.tensors(ended.models, [])[0].values())}
        if in_use.isdisjoint(map(id, ended.leaves)) and self._digests(leaves) != ended.digests:
            for old, new in zip(ended.leaves, leaves, strict=True):
                if id(old) in self._names:
                    self._names[id(new)] = weakref.ref(new), self._names.pop(id(old))[1]
            self._replaces = True
            self._close(leaves, ended, former=ended.leaves)

    def _sample(self, ended: _Pass) -> None:
        """The optimizers have rested for longer than ever. The training may be going on by hand."""
        for leaf, digest in zip(ended.leaves, ended.digests, strict=True):
            first = self._sampled.get(id(leaf))
            if id(leaf) not in ended.in_models:
                continue
            if first is None or first[0]() is not leaf:
                self._sampled[id(leaf)] = weakref.ref(leaf), digest
            elif first[1] != digest:
                self._drifting = ended

    @_guarded
    def _at_exit(self) -> None:
        self._close_if_moved()
        if (ended := self._thread.ended) is not None and self._replaces:
            self._close(ended.leaves, ended)  # no pass shows their successors
        elif (ended := self._drifting) is not None:
            self._drifting = None
            self._close([leaf for leaf in ended.leaves if id(leaf) in ended.in_models], ended)

    def _exiting(self, original: Function) -> Function:
        def exit_now(status: int) -> None:
            self._at_exit()
            original(status)

        return exit_now
