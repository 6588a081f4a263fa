"""In the user's real training: find a fault's origin at once if that is safe, keep the evidence, and go on."""

from __future__ import annotations

import contextlib
import gc
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from samerun.callsite import at_place
from samerun.frameworks import nesting, watch, watch_replay
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.watch_replay import NoReplay
from samerun.patching import override
from samerun.probe.core.events import ByHand, Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch import evidence
from samerun.probe.watch.replay import Replay
from samerun.probe.watch.response import Suspicion
from samerun.probe.watch.rows import BatchAxis
from samerun.probe.watch.tape import Tape, TapedResult
from samerun.probe.watch.tape_recorder import TapeRecorder
from samerun.probe.watch.trace import Trace, is_harmless
from samerun.probe.watch.weights import WeightScreen
from samerun.record.watch import (
    FAULT_MARK,
    WEIGHTS_FILE,
    Blame,
    Fault,
    Outcome,
    Replayed,
    Symptom,
    WatchPlan,
    batch_file,
)

_MOST_REPLAYS = 4
"""For each symptom and line. A script may meet a harmless NaN at every step, as in a metric."""
_MOST_TRACED_UPDATES = 4
"""For each reason to trace one."""
_HUGE_NORM, _HUGE_RATE = 1e15, 1e6
_MOST_COPIED_WEIGHTS = 2**27


class FirstRun(Listener):
    """The screener's `Response`. It listens after the screener, and before the recorder lets go of its tape."""

    def __init__(
        self,
        tracker: Tracker,
        watching: WatchPlan,
        weights: WeightScreen,
        recorder: TapeRecorder,
        batch_axis: BatchAxis,
    ) -> None:
        self._tracker, self._session, self._framework = tracker, tracker.session, tracker.framework
        self._watching, self._weights, self._recorder, self._batch_axis = watching, weights, recorder, batch_axis
        self._adapter = watch.adapter(self._framework.name)
        self._replaying = watch_replay.adapter(self._framework.name)
        self._replays: Counter[object] = Counter()
        self._traced_updates: Counter[str] = Counter()
        self._losses: list[TapedResult | None] = []
        """Those of the latest backward pass, as the tape knows them."""
        self._of_statistics: Blame | Replayed | None = None
        """What a replay has found of the buffers that this step's forward passes have spoilt."""
        self._constant_buffers: set[tuple[int, str]] = set()
        """Those that are not finite even before a pass, by the id of their table and their name."""
        self._update_trace: Trace | None = None
        self._tracing_update = contextlib.ExitStack()
        self._weights_before_update: dict[str, Any] | None = None

    def _new_trace(self) -> Trace:
        return Trace(self._tracker, self._weights, self._batch_axis)

    # A forward or a backward pass is computed again.

    def _replay(self, fault: Fault, find: Callable[[Replay], Blame | Outcome]) -> Blame | Replayed | None:
        tape, key = self._recorder.own_tape, (fault.symptom, fault.site)
        if tape is None or self._replays[key] >= _MOST_REPLAYS:
            return None
        self._replays[key] += 1
        found: Blame | Replayed | Outcome
        try:
            with self._recorder.paused():
                found = find(Replay(self._tracker, tape, self._new_trace()))
        except NoReplay as refusal:
            found = Replayed(fault.stream, Outcome.FAILED, str(refusal))
        gc.collect(0)  # the training may need the memory that a cycle of the replay's objects holds
        return Replayed(fault.stream, found) if isinstance(found, Outcome) else found

    def _of_gradients(self, fault: Fault) -> Blame | Replayed | None:
        state = self._framework.state
        parameters = list(filter(state.is_trainable, self._weights.named().values()))
        gradients = (
            None if (gradient := state.gradient(each)) is None else self._adapter.stats(gradient) for each in parameters
        )
        if not (harmed := [at for at, stats in enumerate(gradients) if stats is not None and not stats.finite]):
            return None
        return self._replay(fault, lambda replay: replay.of_gradients(fault, self._losses, parameters, harmed))

    def _screen_statistics(self, tape: Tape) -> None:
        """The screener reads the buffers after the update, when it is too late for a replay."""
        if self._of_statistics is not None:
            return
        held = (each for entry in tape.entries if entry.state is not None for each in entry.state.statistics)
        places = {(id(table), name): (table, name) for table, name in held if table.get(name) is not None}
        places = {key: each for key, each in places.items() if key not in self._constant_buffers}
        if not places or self._replaying.are_finite([table[name] for table, name in places.values()]):
            return
        if not (spoilt := [(table, name) for table, name in places.values() if self._weights.is_spoilt(table[name])]):
            masks = (key for key, (table, name) in places.items() if not self._replaying.are_finite([table[name]]))
            self._constant_buffers.update(masks)
            return
        step = self._tracker.steps
        fault = Fault(self._session.stream, Symptom.STATISTICS, step, step, step, [], None)
        self._of_statistics = self._replay(fault, lambda replay: replay.of_statistics(fault, spoilt))

    @override
    def backward_begins(self, losses: object) -> None:
        if (tape := self._recorder.own_tape) is not None:
            self._losses = list(map(tape.result_of, nesting.find(losses, self._framework.fingerprint.is_tensor)))
            self._screen_statistics(tape)

    # An update cannot be computed again, since it overwrites its inputs. One that is at risk is traced as it runs.

    def _risk(self, optimizer: Any, gradient_norm: float | None) -> str | None:
        settings = self._adapter.settings(optimizer)
        if not abs(settings.get("lr", 0)) < _HUGE_RATE:
            return "rate"
        if gradient_norm is not None and gradient_norm > _HUGE_NORM:
            return "gradients"
        # A healthy training may meet what follows. Tracing is known to keep the bits of the frameworks' own optimizers.
        is_stock = type(optimizer).__module__.partition(".")[0] == self._framework.name
        if self._tracker.steps >= _MOST_TRACED_UPDATES or not is_stock:
            return None
        types = (str(each.dtype) for each in self._framework.state.optimized(optimizer))
        return "epsilon" if settings.get("eps") == 0 or any(each.endswith(".float16") for each in types) else None

    def before_update(self, update: Update, gradient_norm: float | None) -> None:
        self._end_tracing()
        if isinstance(update.optimizer, ByHand) or update.with_closure or update.by_engine or self._recorder.has_ended:
            return
        if update.scaled and not math.isfinite(gradient_norm or 0):
            return
        if (risk := self._risk(update.optimizer, gradient_norm)) is None:
            return
        self._traced_updates[risk] += 1
        if self._traced_updates[risk] > _MOST_TRACED_UPDATES or not self._replaying.can_follow():
            return
        named = self._weights.named()
        if sum(map(self._adapter.size, named.values())) <= _MOST_COPIED_WEIGHTS:
            self._weights_before_update = evidence.arrays(self._framework, named)
        self._update_trace = trace = self._new_trace()
        trace.before_update(update)
        self._weights.always_whole = True
        self._tracing_update.enter_context(self._adapter.tracing(trace.ran, None))

    def _end_tracing(self) -> None:
        self.after_update()
        self._update_trace, self._weights_before_update, self._weights.always_whole = None, None, False

    def after_update(self) -> None:
        if self._update_trace is not None:
            self._tracing_update.close()

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        self.after_update()  # one that has raised is still being traced

    @override
    def step_ended(self) -> None:
        self._of_statistics = None
        self._end_tracing()

    # The rest of `Response`.

    def screens_before_forward(self) -> bool:
        return False

    def entered(self, batch: object, *, leading: bool) -> None: ...

    def evaluation_ended(self, count: int) -> None: ...

    def blame(self, fault: Fault, tensors: list[Tensor], *, routine: bool) -> Blame | Replayed | None:
        if fault.symptom in (Symptom.LOSS, Symptom.CRASH):
            return self._replay(fault, lambda replay: replay.of_results(fault, tensors)) if tensors else None
        if fault.symptom is Symptom.GRADIENTS:
            return None if routine else self._of_gradients(fault)
        if fault.step != self._tracker.steps:
            return None
        if fault.symptom is Symptom.STATISTICS:
            return self._of_statistics
        if fault.symptom in (Symptom.WEIGHTS, Symptom.STATE) and self._update_trace is not None:
            return self._update_trace.blame_within(fault, tensors)
        return None

    def is_harmful(self, suspicion: Suspicion) -> bool:
        fault, blame = suspicion.fault, suspicion.blame
        if isinstance(blame, Blame) and not is_harmless(fault, blame):
            return True
        self._mark_fault()
        self._session.report(fault)
        self._session.tell(f"{fault.describe_doubt()}. A rerun will tell when the run ends.")
        return False

    def _mark_fault(self) -> None:
        if not self._watching.resumes:
            return
        with contextlib.suppress(OSError):
            (self._session.folder / FAULT_MARK).touch()

    def _what_is_known(self, found: Blame | Replayed | None) -> str:
        if isinstance(found, Blame):
            at = at_place(found.site)
            return f". It comes from {'the gradient of ' if found.is_gradient else ''}{found.op}{at}."
        if found is not None and found.outcome is Outcome.TRANSIENT:
            return ". The same step is finite when it is computed again, so the fault was transient."
        return "" if self._watching.stop else ". The cause is traced when the run ends; Ctrl-C ends it now."

    def conclude(self, suspicion: Suspicion) -> None:
        fault, session, framework = suspicion.fault, self._session, self._framework
        self._mark_fault()
        # An evaluation may only show a fault in the training, which comes first. Inference need not wait.
        if fault.symptom is Symptom.EVALUATION and (session.steps or session.optimizers):
            return
        self._recorder.end()
        if suspicion.blame is not None:
            session.report(suspicion.blame)
        if fault.since == fault.seen or fault.skips or isinstance(suspicion.blame, Blame):
            evidence.save(framework, suspicion.batch, session.folder / batch_file(fault.stream))
        if not fault.symptom.follows_update:
            weights = suspicion.weights or evidence.arrays(framework, self._weights.named())
            evidence.write(weights, session.folder / WEIGHTS_FILE)
        elif isinstance(suspicion.blame, Blame):
            evidence.write(self._weights_before_update or {}, session.folder / WEIGHTS_FILE)
        session.tell(fault.describe() + self._what_is_known(suspicion.blame))
        if self._watching.stop:
            self._tracker.stream.open()
            session.halt(differed=False)
