"""Apply a step's gradients, or do what the guard decides instead."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from samerun.errors import NonFinite
from samerun.guard import screening
from samerun.guard.policy import Action, Decision, State
from samerun.training.replica import Replica
from samerun.training.setup import Setup
from samerun.training.step import Outcome

ADVICE = "To go on past such steps at the same rate, start again with guard: true."


@dataclass(frozen=True)
class Update:
    norm: float
    """Of the gradients, before clipping."""
    guard: State
    event: screening.Event | None
    had_gradients: bool

    @property
    def skipped(self) -> bool:
        return self.event is not None and not self.event.action.updates


def apply(setup: Setup, replica: Replica, outcome: Outcome[Any], step: int, guard: State, updates: int) -> Update:
    """Every process has the same loss and gradients, and so comes to the same decision. `updates` came before."""
    tensors, decision, event = setup.backend.tensors, Decision(Action.APPLY), None
    measured = screening.measure(tensors, outcome.gradients, outcome.loss, outcome.changes)
    if setup.guard is not None:
        guard, decision, event = screening.judge(guard, measured)
    elif measured.fault:
        raise NonFinite(f"At step {step}, {measured.fault}. {ADVICE}")
    if decision.remember:
        replica.remember()
    if decision.action is Action.ROLL_BACK:
        replica.roll_back()
    if decision.action.updates:
        limits = {"by_norm": setup.optimizer.clip, "by_value": setup.guard.clip_value if setup.guard else None}
        screening.clip(tensors, list(outcome.gradients.values()), measured.norm, decision.scale, **limits)
        replica.update(outcome.gradients, setup.schedule.factor(step))
        outcome.move_statistics()
        replica.update_average(updates)
    had_gradients = bool(outcome.gradients)
    outcome.gradients.clear()  # they would stay alive through the next step
    return Update(measured.norm, guard, event, had_gradients)
