"""Make the race between workers that update shared weights show, as in Hogwild.

One worker may finish before the next has started, in both runs, which then agree by chance. So in a rerun each worker
waits after its first update until another has changed the weights.
"""

from __future__ import annotations

from samerun.callsite import user_site
from samerun.frameworks.protocols import Tensor
from samerun.patching import override
from samerun.probe.core import lineage
from samerun.probe.core.events import ByHand, Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.record.plan import Source

_MOST_WAITS = 250
"""About five seconds. The script may start the next worker only when this one has ended."""


class SharedWeights(Listener):
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._session, self._state = tracker, tracker.session, tracker.framework.state

    def _is_first_of_worker(self) -> bool:
        return self._tracker.steps == 0 and self._session.plan.is_rerun and bool(lineage.worker_number())

    def _updated(self, parameters: list[Tensor]) -> None:
        if not (shared := list(filter(self._state.is_shared, parameters))):
            return
        self._session.sight(Source.SHARED_WEIGHTS, user_site(), "an update of shared weights")
        pins, digests = self._session.plan.pins, self._tracker.framework.fingerprint.digests
        if pins.pauses and Source.SHARED_WEIGHTS not in pins.sources:
            ours = digests(shared)
            for _ in range(_MOST_WAITS):
                self._session.wait()
                if digests(shared) != ours:
                    return

    @override
    def update_ended(self, update: Update) -> None:
        if self._is_first_of_worker():
            self._updated(self._state.optimized(update.optimizer))

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        if self._is_first_of_worker():
            self._updated(update.parameters)
