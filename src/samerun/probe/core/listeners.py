"""The small listeners that several commands share."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from samerun.callsite import place, user_site
from samerun.frameworks.protocols import Framework, Tensor
from samerun.patching import override
from samerun.probe.core.events import Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.probe.session import Session
from samerun.record.events import WrongOptimizer
from samerun.record.resume import StateRole


class StepLimit(Listener):
    """Halts the run only as a further step begins, so that a script of exactly `limit` steps runs to its end."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._session = tracker, tracker.session

    @override
    def backward_begins(self, losses: object) -> None:
        if self._tracker.steps == self._session.plan.limit:
            self._tracker.halt()

    @override
    def update_begins(self, update: Update) -> None:
        if self._tracker.steps == self._session.plan.limit:
            self._tracker.halt()


class LiveOptimizers(Listener):
    """The optimizers that the script still holds."""

    ESSENTIAL = True  # the guard relies on it

    def __init__(self, framework: Framework) -> None:
        self._state = framework.state
        self._references: list[weakref.ref[Any]] = []

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        if role is StateRole.OPTIMIZER:
            self.add(thing)

    def add(self, optimizer: Any) -> bool:
        """True if it is new, as one that was unpickled is at its first update."""
        for reference in self._references:
            if reference() is optimizer:
                return False
        self._references = [*map(weakref.ref, self.alive()), weakref.ref(optimizer)]
        return True

    def alive(self) -> list[Any]:
        return [optimizer for reference in self._references if (optimizer := reference()) is not None]

    def parameters(self) -> list[Tensor]:
        return list({id(each): each for one in self.alive() for each in self._state.optimized(one)}.values())


class WrongOptimizerLoads(Listener):
    """Explains a load of another kind of optimizer's state as it happens. The frameworks fail a step later, or never.

    The load goes ahead whatever is found, so that the script computes and exits as it would have.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    @override
    def optimizer_loading(self, optimizer: Any, state: object) -> None:
        if not isinstance(state, Mapping) or (mismatch := _mismatch(optimizer, state)) is None:
            return
        from samerun.checkpoints.optimizers import wrong_optimizer

        site = user_site()
        source = f"The checkpoint loaded at {place(site)}" if site else "The checkpoint"
        message = wrong_optimizer(source, mismatch[0], type(optimizer).__name__)
        if self._session.report_once(WrongOptimizer(message, site)):
            self._session.tell(message)


def _mismatch(optimizer: Any, state: Mapping[Any, Any]) -> tuple[str, str] | None:
    from samerun.checkpoints import optimizers

    held, wanted = optimizers.family_of(state), optimizers.family_of_class(type(optimizer))
    if held is None or wanted is None or held == wanted:
        return None
    # In torch these two are one class, which takes its momentum from the state.
    return None if optimizers.is_torch_state(state) and {held, wanted} == {"sgd", "momentum"} else (held, wanted)
