"""`samerun run --guard`: put a guard in front of each optimizer of an unchanged script."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from samerun.errors import NonFinite
from samerun.frameworks import nesting
from samerun.frameworks.protocols import Module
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
        self._closure_passes, self._has_declined = 0, False

    def _say(self, action: str, message: str) -> None:
        self._session.report(GuardActed(self._session.stream, self._tracker.steps, action, message))
        if not self._state.rank() and action != Action.GIVE_UP.value:
            self._session.tell(f"guard: {message}")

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
        if (update := self._with_closure) is None or not self._tracker.is_updating:
            return
        self._closure_passes += 1
        if self._closure_passes == 1:
            self._judge(update)
        elif self._guards.get(update.optimizer) is not None:
            self._guards[update.optimizer] = None
            kind, step = type(update.optimizer).__name__, self._tracker.steps
            self._say("", f"{kind} is not guarded from step {step}: one update takes several backward passes")

    @override
    def update_begins(self, update: Update) -> None:
        self._with_closure, self._closure_passes = update if update.with_closure else None, 0
        if not update.with_closure:
            self._judge(update)

    def _judge(self, update: Update) -> None:
        self._loss_is_used = True
        try:
            guard = self._guard(update.optimizer)
            if guard is not None and not guard.allows_under(self._scaler, self._loss):
                update.skipped = True  # the guard has removed the gradients
        except NonFinite as error:
            self._say(Action.GIVE_UP.value, str(error))
            raise

    @override
    def update_ended(self, update: Update) -> None:
        self._with_closure = None

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        if not self._has_declined:
            self._has_declined = True
            self._say(
                "", "updates written by hand are not guarded: the guard needs an optimizer whose step it can skip"
            )
