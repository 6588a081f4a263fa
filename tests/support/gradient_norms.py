"""The gradient norms of a healthy run, and the guard's decisions on a series of norms."""

import random

from samerun.guard.policy import Action, State, judge


def actions(norms):
    state, decisions = State(), []
    for norm in norms:
        state, decision = judge(state, norm)
        decisions.append(decision)
    return {at: decision for at, decision in enumerate(decisions) if decision.action is not Action.APPLY}


def healthy(count, scale=1.0, spread=0.3):
    rng = random.Random(0)
    return [scale * rng.lognormvariate(-step / 500, spread) for step in range(count)]
