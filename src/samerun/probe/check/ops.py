"""Trace one step op by op, and replay each op to see whether it varies on equal inputs. Hold one that does."""

from __future__ import annotations

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from samerun.findings import Stage
from samerun.frameworks import hashing
from samerun.frameworks.check import Variation
from samerun.frameworks.protocols import Place
from samerun.probe.core import lineage
from samerun.probe.core.tracker import Tracker
from samerun.probe.session import Session
from samerun.record.events import NoCpuKernel, OpPinned, OpTraced
from samerun.record.plan import REMEMBERED_RESULTS, CheckPlan
from samerun.record.steps import summarize

_CALLS_REPLAYED = 4
"""Per op, line and direction. An optimizer calls the same op for every tensor."""
_FEWEST_REPLAYS, _MOST_REPLAYS = 4, 12
_SECONDS_PER_CALL = 0.1
_MOST_STEPS_BEFORE = 4
_MOST_REMEMBERED_BYTES = 2**30
"""For each process. Later calls stay free, so the runs differ and the op is not confirmed."""


class Tracer:
    def __init__(self, tracker: Tracker, plan: CheckPlan) -> None:
        self._plan = plan
        self._tracker, self._session, self._models = tracker, tracker.session, tracker.models
        self._calls: Counter[object] = Counter()

    def active(self) -> bool:
        """True in the step to be traced, and in those steps before it that may compute a part of it.

        Optimizers that take turns share forward and backward passes, and an update by hand is seen late.
        """
        session = self._session
        before = min(len(session.optimizers) - 1, _MOST_STEPS_BEFORE) if session.optimizers else 1
        step = self._plan.trace_step
        return step is not None and step - before <= session.steps <= step and not session.broken

    def _report(
        self, op: str, place: Place, backward: bool, inputs: str, outputs: list[str], **replays: object
    ) -> None:
        session = self._session
        by_hand = session.step_may_be_over and session.steps == self._plan.trace_step and place.module is None
        stage = Stage.BACKWARD if backward else Stage.UPDATE if self._tracker.is_updating or by_hand else Stage.FORWARD
        module = None
        if place.module is not None:
            module = self._models.name(place.module) or f"<{type(place.module).__name__}>"
        stream = lineage.role(self._tracker.framework.state.rank())
        self._session.report(OpTraced(stream, op, stage, place.site, module, inputs, outputs, **replays))  # type: ignore[arg-type]

    def ran(self, op: str, place: Place, *, backward: bool, inputs: list[int], outputs: list[int]) -> None:
        self._report(op, place, backward, summarize(inputs), [f"{digest:016x}" for digest in outputs])

    def replay(self, op: str, place: Place, variation: Variation) -> None:
        key = (self._session.steps, op, place.site, variation.backward, id(place.module))
        self._calls[key] += 1
        if self._calls[key] > _CALLS_REPLAYED or not self._plan.replay_ops:
            return
        # An op that cannot be run on copies is still compared between two traces.
        with contextlib.suppress(Exception):
            results = _repeat(variation.replay)
            if len(set(results)) == 1:
                return
            switchable = False
            if variation.switch is not None:
                with variation.switch():
                    switchable = len(set(_repeat(variation.replay))) == 1
            auxiliary = not variation.backward and len({result[:1] for result in results}) == 1
            facts = {"replays": len(results), "distinct": len(set(results)), "auxiliary": auxiliary}
            self._report(op, place, variation.backward, "", [], switchable=switchable, on_gpu=variation.on_gpu, **facts)


class PinnedOps:
    """The probe's side of `frameworks.check.OpPins`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.on_one_thread: Sequence[str] = session.plan.pins.ops
        self.switched: Sequence[str] = session.plan.pins.switched_ops

    def matched(self, pin: str) -> None:
        self._session.report_once(OpPinned(pin))

    def lacks_cpu_kernel(self, pin: str, op: str, *, switched: bool) -> None:
        self._session.report_once(NoCpuKernel(pin, op, switched))


class RememberedResults:
    """The probe's side of `frameworks.check.OpMemory`. The runs of a diagnosis share its folder."""

    def __init__(self, tracker: Tracker) -> None:
        self._ops, self._state = tracker.session.plan.pins.remembered_ops, tracker.framework.state
        self._folder = tracker.session.folder.with_name(REMEMBERED_RESULTS)
        self._calls: Counter[object] = Counter()
        self._bytes = 0

    def holds(self, op: str) -> bool:
        return op in self._ops

    def recall(self, op: str, inputs: list[int], outputs: list[Any]) -> list[Any]:
        call = lineage.role(self._state.rank()), op, summarize(inputs)
        self._calls[call] += 1
        self._bytes += sum(output.nbytes for output in outputs)
        path = self._folder / f"{hashing.plain_digest((call, self._calls[call])):016x}"
        with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):  # a run may be killed mid-write
            return list(pickle.loads(path.read_bytes()))
        if self._bytes <= _MOST_REMEMBERED_BYTES:
            self._folder.mkdir(0o700, exist_ok=True)
            path.write_bytes(pickle.dumps(outputs))
        return outputs


def _repeat(replay: Callable[[], list[int]]) -> list[tuple[int, ...]]:
    results: list[tuple[int, ...]] = []
    start = time.perf_counter()
    while len(results) < _MOST_REPLAYS:
        results.append(tuple(replay()))
        if len(results) >= _FEWEST_REPLAYS and time.perf_counter() - start > _SECONDS_PER_CALL:
            break
    return results
