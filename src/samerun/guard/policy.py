"""Decide what to do with an update, from the gradient norms so far. Pure, so every process decides alike."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

_MEMORY = 50
"""Steps over which the statistics average. They describe the logarithm of the norm, so its scale does not matter."""
_SHORT_MEMORY = 5
_SPIKE_DEVIATIONS = 4.0
_SMALLEST_SPIKE = math.log(5)
_SEVERE_SPIKE = math.log(1000)
_RISING, _STEEP = math.log(2), math.log(3)
_IN_A_ROW, _IN_A_WINDOW, _WINDOW = 5, 10, 20
"""After this many bad steps, in a row or within the window, the weights are suspected rather than a batch."""
_REMEMBER_EVERY = 100
_MOST_ROLLBACKS = 3
"""The most rollbacks to one and the same state."""
_DAMPING = math.log(4)
_RECOVERY = math.log(2) / _REMEMBER_EVERY
"""Each rollback from a runaway makes the largest update four times smaller. It doubles again in 100 steps."""


class Action(str, Enum):
    APPLY = "apply"
    CLIP = "clip"
    SKIP = "skip"
    ROLL_BACK = "roll back"
    GIVE_UP = "give up"

    @property
    def updates(self) -> bool:
        return self in (Action.APPLY, Action.CLIP)


class Statistics(NamedTuple):
    """Running statistics of the logarithm of the gradient norm."""

    seen: int = 0
    mean: float = 0.0
    variance: float = 0.0
    recent: float = 0.0
    """The mean over the last few steps."""

    @property
    def deviation(self) -> float:
        """The standard deviation, widened while few steps have been seen."""
        return math.sqrt(self.variance + 1 / self.seen**2) if self.seen else math.inf

    @property
    def spike(self) -> float:
        """How far above the mean a spike begins."""
        return max(_SPIKE_DEVIATIONS * self.deviation, _SMALLEST_SPIKE)

    def with_one_more(self, size: float) -> Statistics:
        seen = self.seen + 1
        weight, gap = 1 / min(seen, _MEMORY), size - self.mean
        recent = self.recent + (size - self.recent) / min(seen, _SHORT_MEMORY)
        return Statistics(seen, self.mean + weight * gap, (1 - weight) * (self.variance + weight * gap**2), recent)


@dataclass(frozen=True)
class State:
    step: int = 0
    """Steps judged, whatever became of them."""
    statistics: Statistics = Statistics()  # noqa: RUF009
    troubles: tuple[int, ...] = ()
    """The latest steps that were not finite, or severe spikes."""
    good_step: int | None = None
    """The step before whose update the weights were last remembered."""
    good_statistics: Statistics = Statistics()  # noqa: RUF009
    rollbacks: int = 0
    """How many rollbacks have gone to `good_step`."""
    careful_until: int = 0
    """After a rollback and until this step, every gradient norm above the usual is clipped."""
    ceiling: float | None = None
    """After a runaway, the logarithm of the largest norm that is applied. It rises until it no longer matters."""

    def to_plain(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    @classmethod
    def from_plain(cls, fields: dict[str, Any]) -> State:
        restored: dict[str, Any] = {name: Statistics(*fields[name]) for name in ("statistics", "good_statistics")}
        restored["troubles"] = tuple(fields["troubles"])
        return cls(**fields | restored)


@dataclass(frozen=True)
class Decision:
    action: Action
    scale: float = 1.0
    """The factor to multiply the gradients by."""
    remember: bool = False
    """The weights have just given a healthy step: keep them, before the update, to roll back to."""


def _is_repeated(troubles: tuple[int, ...], step: int) -> bool:
    in_a_row = len(troubles) >= _IN_A_ROW and troubles[-_IN_A_ROW] == step - _IN_A_ROW + 1
    return in_a_row or len(troubles) >= _IN_A_WINDOW


def _roll_back(state: State) -> tuple[State, Decision]:
    rollbacks = state.rollbacks + 1
    careful_until = state.step + rollbacks * _REMEMBER_EVERY
    # If the norm grew beforehand, or other batches did the same, updates of the usual size would run away again.
    ran_away = rollbacks > 1 or state.statistics.recent - state.statistics.mean > _RISING
    ceiling = state.good_statistics.mean - rollbacks * _DAMPING if ran_away else state.ceiling
    state = replace(state, statistics=state.good_statistics, troubles=(), rollbacks=rollbacks)
    return replace(state, careful_until=careful_until, ceiling=ceiling), Decision(Action.ROLL_BACK)


def _under_ceiling(state: State, decision: Decision, norm: float) -> tuple[State, Decision]:
    if state.ceiling is None or not decision.action.updates:
        return state, decision
    if norm * decision.scale > math.exp(state.ceiling):
        decision = replace(decision, action=Action.CLIP, scale=math.exp(state.ceiling) / norm)
    matters = state.ceiling < state.statistics.mean + state.statistics.spike
    return replace(state, ceiling=state.ceiling + _RECOVERY if matters else None), decision


def _judge_finite(state: State, size: float) -> tuple[State, Decision]:
    known, careful = state.statistics, state.step < state.careful_until
    usual = known.mean + known.deviation
    limit = usual if careful else known.mean + known.spike
    if size > limit:
        # Counted as if at the limit: one spike then barely moves the statistics, but a lasting change does.
        return replace(state, statistics=known.with_one_more(limit)), Decision(Action.CLIP, math.exp(usual - size))
    # Not before the first update, when an optimizer has no state yet; and not while the norm is on its way up.
    due = known.seen > 0 and (state.good_step is None or state.step - state.good_step >= _REMEMBER_EVERY)
    remember = due and not careful and not state.troubles and max(known.recent, size) - known.mean < _RISING
    if remember:
        state = replace(state, good_step=state.step, good_statistics=known, rollbacks=0)
    return replace(state, statistics=known.with_one_more(size)), Decision(Action.APPLY, remember=remember)


def _judge(state: State, norm: float) -> tuple[State, Decision]:
    if norm == 0:  # nothing to learn from, as in a batch without labels
        return state, Decision(Action.APPLY)
    finite, known = math.isfinite(norm), state.statistics
    if finite and math.log(norm) <= known.mean + max(_SEVERE_SPIKE, 2 * _SPIKE_DEVIATIONS * known.deviation):
        return _judge_finite(state, math.log(norm))
    state = replace(state, troubles=(*state.troubles, state.step))
    repeated = _is_repeated(state.troubles, state.step)
    # One bad batch comes out of the blue. After a steep rise, waiting for more trouble would only waste steps.
    foreseen = known.recent - known.mean > _STEEP
    if (repeated or foreseen) and state.good_step is not None and state.rollbacks < _MOST_ROLLBACKS:
        return _roll_back(state)
    if not finite:
        return state, Decision(Action.GIVE_UP if repeated else Action.SKIP)
    if repeated:  # it comes back whatever the weights are, so the gradients' scale has changed for good
        state = replace(state, statistics=Statistics(), troubles=(), careful_until=0, ceiling=None)
    return _judge_finite(state, math.log(norm))


def judge(state: State, norm: float) -> tuple[State, Decision]:
    """`norm` is that of all gradients together, or NaN if the loss is not finite."""
    state = replace(state, troubles=tuple(step for step in state.troubles if step > state.step - _WINDOW))
    state, decision = _under_ceiling(*_judge(state, norm), norm)
    return replace(state, step=state.step + 1), decision
