"""`samerun run --guard`: put a guard in front of each optimizer of an unchanged script."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from samerun.errors import NonFinite
from samerun.frameworks import nesting
from samerun.frameworks.protocols import Module, Tensor
from samerun.guard.own_loop import Guard
from samerun.guard.policy import Action
from samerun.guard.screening import Event
from samerun.patching import override
from samerun.probe.core.events import ByHand, Listener, Update
from samerun.probe.core.listeners import LiveOptimizers
from samerun.probe.core.tracker import Tracker
from samerun.record.watch import GuardActed


class _ScriptGuard(Guard):
    """A guard that the script does not know of: it keeps nothing alive, and reports to the record."""

    def __init__(self, framework: str, models: list[Module], optimizer: Any, tell: Callable[[Event], None]) -> None:
        self._framework, self._tell = framework, tell
        # Proxies, so that a script that trains one model after another can free them.
        super().__init__([weakref.proxy(model) for model in models], weakref.proxy(optimizer))

    @override
    def _framework_name(self) -> str:
        return self._framework

    @override
    def _announce(self, event: Event) -> None:
        self._tell(event)

    @override
    def _gradient_scale(self) -> float:
        return self._backend.optimizers.pending_scale(self._optimizer)

    def allows_under(self, scaler: Any, loss: float) -> bool:
        self._scaler = scaler
        return self.allows(loss)


class OptimizerGuards(Listener):
    ESSENTIAL = True

    def __init__(self, tracker: Tracker, optimizers: LiveOptimizers) -> None:
        self._tracker, self._session, self._framework = tracker, tracker.session, tracker.framework
        self._state, self._fingerprint, self._optimizers = (
            self._framework.state,
            self._framework.fingerprint,
            optimizers,
        )
        self._guards: weakref.WeakKeyDictionary[Any, _ScriptGuard | None] = weakref.WeakKeyDictionary()
        self._loss, self._loss_is_used = 0.0, False
        self._scaler: Any = None
        self._unscaled: object = None
        self._with_closure: Update | None = None
        """The running update, if it has a closure."""
        self._passes = self._closure_passes = 0
        self._declined: set[str] = set()
        self._idle_weights: list[int] | None = None
        """The digests of the running update's parameters, if none of them has a gradient."""
        self._others: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        """The parameters that get gradients but belong to no optimizer, with their digests, by id."""

    def _say(self, action: str, message: str) -> None:
        self._session.report(GuardActed(self._session.stream, self._tracker.steps, action, message))
        if not self._state.rank() and action != Action.GIVE_UP.value:
            self._session.tell(f"guard: {message}")

    def _decline(self, what: str, reason: str) -> None:
        if what not in self._declined:
            self._declined.add(what)
            self._say("", f"{what}: {reason}")

    def _drop(self, optimizer: Any, reason: str) -> None:
        """Leave this optimizer alone from now on."""
        self._guards[optimizer] = None
        self._say("", f"{type(optimizer).__name__} is not guarded from step {self._tracker.steps}: {reason}")

    def _is_dropped(self, optimizer: Any) -> bool:
        return optimizer in self._guards and self._guards[optimizer] is None

    def _guard(self, optimizer: Any) -> _ScriptGuard | None:
        if optimizer not in self._guards:
            kind, number = type(optimizer).__name__, len(self._guards) + 1

            def tell(event: Event) -> None:
                which = f"optimizer {number} ({kind}), " if len(self._guards) > 1 else ""
                self._say(event.action.value, which + event.message)

            models = self._tracker.models.owning(self._state.optimized(optimizer))
            self._guards[optimizer] = _ScriptGuard(self._framework.name, models, optimizer, tell)
        return self._guards[optimizer]

    @override
    def engine_built(self, name: str, optimizer: Any) -> None:
        self._guards[optimizer] = None
        self._decline(f"{name} is not guarded", "its engine keeps the gradients and a copy of the weights to itself")

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if not self._tracker.steps and not self._closure_passes:
            for optimizer in self._optimizers.alive():
                # Before the first forward pass moves the buffers. Lazy modules have to wait for the update.
                with contextlib.suppress(Exception):
                    self._guard(optimizer)

    @override
    def scaling(self, scaler: Any, losses: object) -> None:
        self._scaler, self._unscaled = scaler, losses

    @override
    def backward_begins(self, losses: object) -> None:
        if self._unscaled is not None:
            losses, self._unscaled = self._unscaled, None
        # Two optimizers may step on one backward pass, so the loss is forgotten only here, and not at an update.
        if self._loss_is_used:
            self._loss, self._loss_is_used = 0.0, False
        self._loss += sum(self._fingerprint.scalar(t) or 0 for t in nesting.find(losses, self._fingerprint.is_tensor))

    @override
    def backward_ended(self) -> None:
        self._passes += 1
        if self._passes.bit_count() == 1:
            with self._session.guarded():
                self._look_for_updates_by_hand()
        if (update := self._with_closure) is None or not self._tracker.is_updating:
            return
        self._closure_passes += 1
        if self._closure_passes == 1:
            self._judge(update)
        elif not self._is_dropped(update.optimizer):
            self._drop(update.optimizer, "one update takes several backward passes")

    def _look_for_updates_by_hand(self) -> None:
        """Beside an optimizer they are no steps, so no event tells of them. This runs after pass 1, 2, 4 and so on."""
        models, optimized = self._tracker.models, set(map(id, self._optimizers.parameters()))
        named = models.tensors(models.others([]), [])[0]
        others = [t for t in named.values() if id(t) not in optimized and self._state.gradient(t) is not None]
        for tensor, digest in zip(others, self._fingerprint.digests(others), strict=True):
            reference, before = self._others.get(id(tensor), (lambda: None, digest))
            if reference() is tensor and before != digest:
                self._decline_updates_by_hand()
            self._others[id(tensor)] = weakref.ref(tensor), digest

    @override
    def update_begins(self, update: Update) -> None:
        self._optimizers.add(update.optimizer)
        self._with_closure, self._closure_passes = update if update.with_closure else None, 0
        self._idle_weights = None
        if not update.with_closure:
            self._judge(update)

    def _judge(self, update: Update) -> None:
        self._loss_is_used = True
        try:
            if (guard := self._guard(update.optimizer)) is None:
                return
            if not guard.allows_under(self._scaler, self._loss):
                update.skipped = True  # the guard has removed the gradients
            if not self._has_gradients(update.optimizer):
                self._idle_weights = self._weights(update.optimizer)
        except NonFinite as error:
            self._say(Action.GIVE_UP.value, str(error))
            raise
        except Exception as error:  # the script does not know of the guard, and must not fail because of it
            self._drop(update.optimizer, f"the guard cannot handle its tensors or its state ({type(error).__name__})")

    def _has_gradients(self, optimizer: Any) -> bool:
        return any(self._state.gradient(parameter) is not None for parameter in self._state.optimized(optimizer))

    def _weights(self, optimizer: Any) -> list[int]:
        return self._fingerprint.digests(self._state.optimized(optimizer))

    @override
    def update_ended(self, update: Update) -> None:
        self._with_closure, optimizer = None, update.optimizer
        if self._is_dropped(optimizer):
            return
        partly = f"{type(optimizer).__name__} is not always guarded"
        with self._session.guarded():
            if self._idle_weights is not None and self._idle_weights != self._weights(optimizer):
                self._decline(partly, "it changes the weights without a gradient that the guard could remove")
            elif update.with_closure and not self._closure_passes and self._has_gradients(optimizer):
                self._decline(partly, "its `step` is given a closure that does not call `backward`")

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        self._decline_updates_by_hand()

    def _decline_updates_by_hand(self) -> None:
        self._decline("updates written by hand are not guarded", "the guard needs an optimizer whose step it can skip")
