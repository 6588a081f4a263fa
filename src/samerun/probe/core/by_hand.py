"""Find the steps of a script that updates its weights by hand.

No call announces such an update. It shows when the tensors that a backward pass gave gradients to have changed, or
have been replaced, by the next module call, the next pass or the script's end. Once an optimizer has been built, only
its updates are steps: what is done by hand around them is clipping, averaging or an inner loop.

An update leaves a NaN as it is. So once the weights hold one, steps are taken to go on at their earlier rhythm.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Module, Tensor
from samerun.probe.core import variables
from samerun.probe.core.events import ByHand, Listener
from samerun.record.watch import Unguardable

if TYPE_CHECKING:
    from samerun.probe.core.tracker import Tracker

P = ParamSpec("P")
_MOST_SEARCHES = 8
"""Searches of the script's variables for the names of tensors. Inputs that take gradients are new at every pass."""


@dataclass
class _Pass:
    leaves: list[Tensor]
    models: list[Module]
    """Kept alive: the last step is closed after the script's `main` has returned."""
    in_models: set[int]
    digests: list[int]
    number: int
    """How many passes there have been, with this one."""
    calls: int = 0
    """How many modules have been called since the pass."""
    model_called: bool = False


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.running: list[Tensor] = []
        self.ended: _Pass | None = None
        self.called_backward = False
        self.loss_of_grad: object = None
        """What `grad` was last called on. It is the step's loss, unless the step calls `backward` too."""


def _guarded(method: Callable[Concatenate[HandUpdates, P], None]) -> Callable[Concatenate[HandUpdates, P], None]:
    @functools.wraps(method)
    def call(steps: HandUpdates, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if steps.session.broken or own_work.active:
            return
        try:
            method(steps, *args, **kwargs)
        except Exception as error:
            steps.session.fail(error)

    return call


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


class HandUpdates:
    """The part of the tracker that follows backward passes, and ends the steps that no optimizer takes."""

    def __init__(self, tracker: Tracker) -> None:
        self.session, self._tracker, self._models = tracker.session, tracker, tracker.models
        self._framework, self._update = tracker.framework, ByHand()
        self._has_optimizer = self._replaces = False
        self._names: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._searches = self._most_passes = 0
        self.forget_passes()
        self.session.catch_up.append(self._close_if_moved)

    def forget_passes(self) -> None:
        self._thread = _PerThread()
        self.session.step_may_be_over = False
        self._passes = 0
        """How many backward passes have run since an optimizer's last update."""
        self._passes_at_close = 0
        self._step_lengths: Counter[int] = Counter()
        """How many steps have had each number of passes."""
        self._sampled: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._drifting: _Pass | None = None

    def leave_to_optimizers(self) -> None:
        if not self._has_optimizer:
            self._has_optimizer, self._update.parameters, self._models.labels = True, [], {}
            self.forget_passes()
            self._tracker.emit(Listener.hand_update_cancelled)

    def before_optimizer(self) -> None:
        if (losses := self._thread.loss_of_grad) is not None:
            self._tracker.emit(Listener.backward_begins, losses)

    def after_optimizer(self) -> None:
        self._thread.called_backward, self._thread.loss_of_grad = False, None
        self.leave_to_optimizers()
        self._most_passes = max(self._most_passes, self._passes)
        self._passes, self._sampled, self._drifting = 0, {}, None

    def before_call(self, module: Module) -> None:
        if (ended := self._thread.ended) is not None:
            self._called_after(ended, module)

    @_guarded
    def _called_after(self, ended: _Pass, module: Module) -> None:
        ended.calls += 1
        ended.model_called = ended.model_called or self._models.model_of(module) is not None
        if _is_power_of_two(ended.calls):  # a long evaluation need not hash the weights at every call
            self._close_if_moved()

    @_guarded
    def before_pass(self, losses: object, inputs: Sequence[Tensor] | None) -> None:
        """`inputs` are those of `grad`. They are None for `backward`, which gives gradients to the graph's leaves."""
        self._passes += 1
        self._thread.running = []
        if inputs is None:
            self._thread.called_backward, self._thread.loss_of_grad = True, None
        elif self._has_optimizer and not self._thread.called_backward:
            self._thread.loss_of_grad = losses
        if self._has_optimizer and not _is_power_of_two(self._passes - self._most_passes):
            return
        with own_work():
            leaves = self._framework.graphs.leaves(losses) if inputs is None else list(inputs)
        if not self._has_optimizer:
            self._close_if_moved()
            self._close_if_replaced(leaves)
            if inputs is not None:
                if targets := self._tracker.saved_targets(losses):
                    self._tracker.emit(Listener.targets_given, targets)
                self._tracker.emit(Listener.backward_begins, losses)
        self._thread.running = leaves

    @_guarded
    def after_pass(self, gradients: Sequence[Tensor | None] | None) -> None:
        leaves, self._thread.running = self._thread.running, []
        if not leaves:
            return
        with own_work():
            models = self._models.owning(leaves)
            in_models = set(map(id, self._models.tensors(models, [])[0].values()))
            ended = _Pass(leaves, models, in_models, self._framework.fingerprint.digests(leaves), self._passes)
            if self._has_optimizer:
                self._sample(ended)
                return
            if gradients is None or len(gradients) != len(leaves):
                gradients = list(map(self._framework.state.gradient, leaves))
            self._name([leaf for leaf in leaves if id(leaf) not in in_models])
        self._thread.ended, self.session.step_may_be_over = ended, True
        # Beside a model's parameters, a bare tensor is taken for an input until it moves.
        self._describe([leaf for leaf in leaves if id(leaf) in in_models] or leaves, ended)
        by_id = dict(zip(map(id, leaves), gradients, strict=True))
        self._tracker.emit(Listener.hand_update_expected, self._update, by_id)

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
        self._step_lengths[ended.number - self._passes_at_close] += 1
        self._passes_at_close = ended.number
        self._describe(parameters, ended, former)
        self.session.report_once(Unguardable("updates by hand"))
        self._tracker.end_step(Listener.hand_update_seen, self._update)

    def _digests(self, tensors: list[Tensor]) -> list[int]:
        with own_work():
            return self._framework.fingerprint.digests(tensors)

    def _is_hidden_by_nan(self, ended: _Pass) -> bool:
        """Whether an update is due that would not show."""
        # The usual length, since an update that was clipped to nothing has joined two steps into one.
        usual = max(sorted(self._step_lengths), key=self._step_lengths.__getitem__, default=None)
        if usual is None or ended.number - self._passes_at_close < usual:
            return False
        with own_work():
            return self._framework.fingerprint.has_nan(self._update.parameters)

    @_guarded
    def _close_if_moved(self) -> None:
        if (ended := self._thread.ended) is None:
            return
        if (now := self._digests(ended.leaves)) != ended.digests:
            states = zip(ended.leaves, ended.digests, now, strict=True)
            self._close([leaf for leaf, old, new in states if old != new or id(leaf) in ended.in_models], ended)
        elif not self._replaces and self._is_hidden_by_nan(ended):
            self._close(self._update.parameters, ended)

    def _close_if_replaced(self, leaves: list[Tensor]) -> None:
        """As by `w = (w - rate * w.grad).detach().requires_grad_()`."""
        if (ended := self._thread.ended) is None or [t.shape for t in ended.leaves] != [t.shape for t in leaves]:
            return
        if ended.model_called and not ended.in_models.issuperset(map(id, ended.leaves)):
            return  # a model's inputs or activations, as for a saliency map
        in_use = {*map(id, leaves), *map(id, self._models.tensors(ended.models, [])[0].values())}
        if not in_use.isdisjoint(map(id, ended.leaves)):
            return
        if self._digests(leaves) != ended.digests or self._is_hidden_by_nan(ended):
            for old, new in zip(ended.leaves, leaves, strict=True):
                if id(old) in self._names:
                    self._names[id(new)] = weakref.ref(new), self._names.pop(id(old))[1]
            self._replaces = True
            self._close(leaves, ended, former=ended.leaves)

    def _sample(self, ended: _Pass) -> None:
        """More passes than ever have run without an optimizer's update, so see whether the weights move by hand."""
        for leaf, digest in zip(ended.leaves, ended.digests, strict=True):
            first = self._sampled.get(id(leaf))
            if id(leaf) not in ended.in_models:
                continue
            if first is None or first[0]() is not leaf:
                self._sampled[id(leaf)] = weakref.ref(leaf), digest
            elif first[1] != digest:
                self._drifting = ended

    @_guarded
    def at_exit(self) -> None:
        self._close_if_moved()
        if (ended := self._thread.ended) is not None and self._replaces:
            self._close(ended.leaves, ended)  # the last update made new tensors, which no pass has shown
        elif (ended := self._drifting) is not None:
            self._drifting = None
            self._close([leaf for leaf in ended.leaves if id(leaf) in ended.in_models], ended)
