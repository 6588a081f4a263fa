"""What the guard does after it has rolled back."""

import math

import pytest
from gradient_norms import actions, healthy

from samerun.guard.policy import Action


def after_rollback(trouble):
    norms = healthy(60) + trouble + [math.nan] * 5 + healthy(800)
    taken = actions(norms)
    (back,) = (at for at, decision in taken.items() if decision.action is Action.ROLL_BACK)
    return [norm * (taken[at].scale if at in taken else 1) for at, norm in enumerate(norms) if at > back], max(taken)


def test_after_a_runaway_the_updates_start_small_and_recover():
    applied, last_action = after_rollback([3, 10, 40, 200, 900])
    assert applied[0] == pytest.approx(1 / 4, rel=0.5)
    assert applied[50] == pytest.approx(applied[0] * math.sqrt(2))
    assert last_action < 400


def test_bad_batches_alone_do_not_shrink_the_updates():
    assert sum(after_rollback([])[0][:50]) > 0.8 * sum(healthy(50))


def test_trouble_after_a_steep_rise_is_rolled_back_at_once():
    assert actions([*healthy(60), 3, 5, 10, 20, 40, 200, math.nan])[66].action is Action.ROLL_BACK
    assert actions([*healthy(60), 900, math.nan])[61].action is Action.SKIP
