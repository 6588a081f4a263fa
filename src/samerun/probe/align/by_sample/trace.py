"""Record one step op by op, and the lines that change its gradients, to locate a difference that has been seen."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import numpy
import xxhash

from samerun.callsite import Site, Stack, libraries_between, user_stack
from samerun.frameworks import align, align_by_sample, nesting
from samerun.frameworks.align import Op
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.align.by_sample.updates import Updates
from samerun.probe.align.by_sample.weights import Weights
from samerun.probe.align.weights import layer_built_at
from samerun.probe.core.events import Listener
from samerun.probe.core.lines import LineWatcher
from samerun.probe.core.tracker import Tracker
from samerun.record.align.by_sample import BINS, GradientChange, Trace, TracedOp
from samerun.record.plan import RATES, AlignBySamplePlan
from samerun.record.supervision import process_name

_MOST_VALUES = 1 << 29
_GLIMPSE = 256
"""Of each gradient, about so many elements are read after every line."""


class StepTracer(Listener):
    """Also the `Observer` of the ops."""

    SEES_INFERENCE_MODE: ClassVar[bool] = True

    def __init__(
        self, tracker: Tracker, plan: AlignBySamplePlan, weights: Weights, updates: Updates, lines: LineWatcher
    ) -> None:
        log, self._visits = updates.log, lines.visits
        framework = tracker.framework
        self._tracker, self._plan, self._log, self._weights, self._updates = tracker, plan, log, weights, updates
        self._state, self._is_tensor = framework.state, framework.fingerprint.is_tensor
        self._adapter, self._local = align.adapter(framework.name), align_by_sample.adapter(framework.name).local
        self._trace, self._values = Trace(), 0
        self._makers: ByIdentity[int] = ByIdentity()
        self._from_inputs: set[int] = set()
        self._stack: Stack = ()
        self._lines, self._passes, self._in_call, self._over = 0, 0, False, False
        self._watched: object = None
        updates.before_update = lambda: self._after_line(user_stack())

    @property
    def _in_step(self) -> bool:
        return self._log.step.index == self._plan.traced_step

    # Ops.

    def active(self) -> bool:
        return not (own_work.active or running.backward) and self._in_step and self._is_wanted()

    def _is_wanted(self) -> bool:
        calls = self._log.step.calls
        if self._plan.traced_call is not None:
            return self._in_call and len(calls) - 1 == self._plan.traced_call
        in_learning_call = self._in_call and bool(calls) and calls[-1].learning
        return self._log.trains and (in_learning_call or self._state.records_gradients())

    def fetch(self, run: Callable[[], Any]) -> Any:
        with own_work():
            return run()

    def op(self, op: Op) -> Any:
        with own_work():
            result = op.run()
            with self._tracker.session.guarded():
                tensors = [operand.tensor for operand in op.operands]
                parents = [maker for maker in map(self._makers.get, tensors) if maker is not None]
                results = [op.overwrites] if op.overwrites is not None else nesting.find(result, self._is_tensor)
                for tensor in results[:1] if "norm" in op.name else results:
                    traced = self._add(op.name, parents, tensor, kept=op.draw is not None)
                    traced.weights = [name for name in map(self._weights.name, tensors) if name]
                    traced.draws, traced.batch_statistics = op.draw is not None, bool(op.momentum)
                    traced.is_mask = "bool" in str(tensor.dtype) or (op.draw is not None and op.draw.kind == "coin")
            return result

    def _add(self, name: str, parents: list[int], tensor: Tensor, *, kept: bool) -> TracedOp:
        trace, calls, number = self._trace, self._log.step.calls, len(self._trace.ops)
        shape = () if getattr(tensor, "is_nested", False) else tuple(tensor.shape)
        traced = TracedOp(name, user_stack(), parents, shape, len(calls) - 1)
        traced.learning, traced.epsilon = self._state.records_gradients(), self._adapter.epsilon(tensor)
        traced.by_library = not {self._tracker.framework.name, "contextlib"}.issuperset(libraries_between())
        if running.modules:
            module = running.modules[-1]
            traced.module = (self._weights.path(module) or "").rstrip(".")
            traced.built = layer_built_at(module)
        if not name or not self._from_inputs.isdisjoint(parents):
            self._from_inputs.add(number)
            kept = True
        if kept and self._values < _MOST_VALUES and (values := self._adapter.read(self._local(tensor))) is not None:
            self._values += values.size
            trace.arrays = f"trace-{process_name()}.arrays"
            traced.values = self._log.tape.arrays(trace.arrays).put(values)
        trace.ops.append(traced)
        self._makers.put(tensor, number)
        return traced

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        self._over |= self._log.step.index > (self._plan.traced_step or 0)
        self._in_call = True
        if self._in_step and len(self._log.step.calls) == 1 and self._plan.watched != RATES:
            self._trace.writes.clear()  # those belong to the step before
        if self._in_step and self._is_wanted() and self._tracker.models.model_of(module) is not None:
            for tensor in nesting.find(inputs, self._is_tensor):
                if (maker := self._makers.get(tensor)) not in self._from_inputs:
                    self._add("", [] if maker is None else [maker], tensor, kept=True)

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        self._in_call = False
        if self._in_step and len(self._log.step.calls) - 1 == self._plan.traced_call and not self._log.trains:
            self._log.write()
            self.run_ended()
            self._tracker.session.halt(differed=False)

    # Lines.

    def line_ended(self, site: Site | None, _frame: FrameType) -> None:
        if own_work.active or threading.current_thread() is not threading.main_thread():
            return
        if self._over or not self._log.trains or self._log.step.index < (self._plan.traced_step or 0):
            return
        self._visits.clear()  # or a loop's later turns would not be watched
        with own_work(), self._tracker.session.guarded():
            stack, self._stack = self._stack, user_stack()
            if site is not None:
                self._after_line(stack[: stack.index(site) + 1] if site in stack else (*stack[:-1], site))

    def _watched_values(self) -> object:
        objects = self._updates.objects
        if self._plan.watched != RATES:
            return self._weights.summaries(part for part in self._weights.parts() if part.name == self._plan.watched)
        if self._log.step.update is not None or not self._in_step:  # what follows is for the next update
            return None
        return [rule.rate for optimizer in objects.optimizers for _, rule in objects.update_rules(optimizer)]

    def _after_line(self, stack: Stack) -> None:
        if self._plan.watched is not None:
            before, self._watched = self._watched, self._watched_values()
            if before and self._watched and before != self._watched:
                self._trace.writes.append(stack)
        accumulates = self._passes and self._in_step and self._log.step.update is None
        if accumulates and not (running.modules or running.backward):
            self._lines += 1
            self._note_gradients(stack)

    def _gradients(self, stack: Stack) -> GradientChange:
        sums, scale = numpy.zeros((2, BINS)), self._updates.objects.scale()
        for name, each in self._weights.gradient_summaries(self._updates.trained(), scale, _GLIMPSE).items():
            places = (numpy.arange(len(each.values)) + xxhash.xxh3_64_intdigest(name.encode()) % BINS) % BINS
            sums[0 if each.first is None else 1, places] += each.values
        return GradientChange(stack, self._passes, self._lines, sums[0].tobytes(), sums[1].tobytes())

    def _note_gradients(self, stack: Stack) -> None:
        now, changes = self._gradients(stack), self._trace.changes
        if not self._lines or (now.whole, now.sharded) != (changes[-1].whole, changes[-1].sharded):
            changes.append(now)

    @override
    def backward_begins(self, losses: object) -> None:
        if not self._in_step:
            return
        makers = map(self._makers.get, nesting.find(losses, self._is_tensor))
        self._trace.losses += [maker for maker in makers if maker is not None]
        if self._passes:
            self._after_line(user_stack())
        else:
            now = self._gradients(())
            self._trace.carried = bool(numpy.frombuffer(now.whole + now.sharded).any())

    @override
    def backward_ended(self) -> None:
        if self._in_step:
            self._passes, self._lines = self._passes + 1, 0
            self._note_gradients(user_stack())
            updates = self._updates
            self._trace.raw = self._weights.gradient_summaries(updates.trained(), updates.objects.scale())

    @override
    def step_ended(self) -> None:
        self._visits.clear()
        if self._in_step and self._plan.watched is not None:
            self._watched = self._watched_values()

    @override
    def script_ended(self) -> None:
        self.run_ended()

    @override
    def run_ended(self) -> None:
        if self._trace.ops or self._trace.changes:
            self._trace.rank = self._log.step.rank
            self._log.tape.write_trace(self._trace, process_name())
