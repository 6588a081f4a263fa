"""`samerun run --guard`: put a guard in front of each optimizer of an unchanged script."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from samerun import frameworks
from samerun.errors import NonFinite
from samerun.frameworks import nesting, position
from samerun.frameworks.position import here
from samerun.frameworks.protocols import Framework, Module
from samerun.guard.own_loop import Guard
from samerun.guard.policy import Action
from samerun.guard.screening import Event
from samerun.probe.optimizers import ByHand, Optimizers
from samerun.probe.recorder import Recorder
from samerun.probe.session import Session
from samerun.record.overflows import GuardActed


class _UnseenGuard(Guard):
    def __init__(self, framework: str, models: list[Module], optimizer: Any, tell: Callable[[Event], None]) -> None:
        self._framework, self._tell = framework, tell
        # Proxies, so that a script that trains one model after another can free them.
        super().__init__([weakref.proxy(model) for model in models], weakref.proxy(optimizer))

    def _framework_name(self) -> str:
        return self._framework

    def _announce(self, event: Event) -> None:
        self._tell(event)

    def _gradient_scale(self) -> float:
        return frameworks.instruments_of(self._framework).screening.pending_scale(self._optimizer)

    def allows_under(self, scaler: Any, loss: float) -> bool:
        self._scaler = scaler
        return self.allows(loss)


class Guarding(Recorder):
    def __init__(self, session: Session, framework: Framework) -> None:
        super().__init__(session, framework)
        self._optimizers = Optimizers(framework)
        self._guards: weakref.WeakKeyDictionary[Any, _UnseenGuard | None] = weakref.WeakKeyDictionary()
        self._loss, self._loss_is_used = 0.0, False
        self._scaler: Any = None
        self._unscaled: object = None
        self._in_closure: Any = None
        self._evaluations, self._refused, self._has_declined = 0, False, False

    def attach(self) -> None:
        frameworks.instruments_of(self._framework.name).screening.follow_steps(self)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Unlike recording, guarding neither stops at a full disk nor hides its own failure."""
        with position.flagged("inside_probe"), self.lock:
            yield

    def _say(self, action: str, message: str) -> None:
        self.session.report(GuardActed(self.session.stream, self._steps, action, message))
        if not self._state.rank() and action != Action.GIVE_UP.value:
            self.session.tell(f"guard: {message}")

    def _guard(self, optimizer: Any) -> _UnseenGuard | None:
        if optimizer not in self._guards:
            kind, number = type(optimizer).__name__, len(self._guards) + 1

            def tell(event: Event) -> None:
                which = f"optimizer {number} ({kind}), " if len(self._guards) > 1 else ""
                self._say(event.action.value, which + event.message)

            models = self.models.owning(self._state.optimized(optimizer))
            self._guards[optimizer] = _UnseenGuard(self._framework.name, models, optimizer, tell)
        return self._guards[optimizer]

    def called(self, module: Module, inputs: object) -> None:
        if not here.inside_probe and not self._steps and not self._evaluations:
            for optimizer in self._optimizers.alive():
                # Before the first forward pass moves the buffers. Lazy modules have to wait for the update.
                with self._working(), contextlib.suppress(Exception):
                    self._guard(optimizer)
        super().called(module, inputs)

    def scaling(self, scaler: Any, losses: object) -> None:
        self._scaler, self._unscaled = scaler, losses

    def differentiating(self, losses: object) -> None:
        super().differentiating(losses)
        if here.inside_probe:
            return
        if self._unscaled is not None:
            losses, self._unscaled = self._unscaled, None
        # Two optimizers may step on one backward pass, so an update does not yet forget the loss.
        self._loss, self._loss_is_used = 0.0 if self._loss_is_used else self._loss, False
        with self._working():
            self._loss += sum(
                self._fingerprint.scalar(t) or 0 for t in nesting.find(losses, self._fingerprint.is_tensor)
            )

    def differentiated(self) -> None:
        if self._in_closure is None or not here.updating:
            return
        self._evaluations += 1
        if self._evaluations == 1:
            self._judge(self._in_closure)
        elif self._guards.get(self._in_closure) is not None:
            self._guards[self._in_closure] = None
            kind = type(self._in_closure).__name__
            self._say("", f"{kind} is not guarded from step {self._steps}: one update takes several backward passes")

    def updating(self, optimizer: Any, *, with_closure: bool) -> None:
        self._in_closure, self._evaluations = optimizer if with_closure else None, 0
        if not with_closure and not here.inside_probe:
            self._judge(optimizer)
        super().updating(optimizer, with_closure=with_closure)

    def _judge(self, optimizer: Any) -> None:
        self._loss_is_used = True
        with self._working():
            try:
                guard = self._guard(optimizer)
                self._refused = guard is not None and not guard.allows_under(self._scaler, self._loss)
            except NonFinite as error:
                self._say(Action.GIVE_UP.value, str(error))
                raise

    def moved(self, update: ByHand) -> None:
        if not self._has_declined:
            self._has_declined = True
            self._say(
                "", "updates written by hand are not guarded: the guard needs an optimizer whose step it can skip"
            )
        super().moved(update)

    def updated(self, optimizer: Any, *, skipped: bool) -> None:
        refused, self._refused, self._in_closure = self._refused, False, None
        super().updated(optimizer, skipped=skipped or refused)
