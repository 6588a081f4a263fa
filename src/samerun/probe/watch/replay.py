"""Compute a taped pass again in the same process, traced op by op, and judge whether that shows the fault's cause."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from samerun import frameworks
from samerun.frameworks import nesting, watch, watch_replay
from samerun.frameworks.protocols import Tensor
from samerun.frameworks.watch_replay import NoReplay, relay_at
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch.isolation import uninterrupted
from samerun.probe.watch.sandbox import Sandbox
from samerun.probe.watch.saved_state import SavedState
from samerun.probe.watch.tape import ModuleState, OutsideTensor, Tape, TapedResult, TapeEntry, rebuilt
from samerun.probe.watch.trace import Trace
from samerun.record.watch import Blame, Fault, Outcome, TensorStats

_LARGEST_COPY = 2**26
"""An outside tensor with more values is not copied. The framework's ops cannot write to it all the same."""
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-3, 2e-2


def _agree(ours: TensorStats, theirs: TensorStats) -> bool:
    """Compiled code is replayed uncompiled, and a GPU does not repeat its last bits."""
    if (ours.shape, ours.finite) != (theirs.shape, theirs.finite):
        return False
    if ours.nan + ours.infinite != theirs.nan + theirs.infinite:
        return False
    ends = [(ours.low or 0, theirs.low or 0), (ours.high or 0, theirs.high or 0)]
    slack = max(abs(end) for end, _ in ends) * (_ROUNDING_IN_16_BITS if "16" in ours.dtype else _ROUNDING)
    return all(abs(one - other) <= slack for one, other in ends)


class Replay:
    """One replay of one tape. Each public method may raise `NoReplay`, and leaves the script as it has found it."""

    def __init__(self, tracker: Tracker, tape: Tape, trace: Trace) -> None:
        self._framework, self._tape, self._trace = tracker.framework, tape, trace
        self._state, self._is_tensor = self._framework.state, self._framework.fingerprint.is_tensor
        self._watch, self._adapter = watch.adapter(self._framework.name), watch_replay.adapter(self._framework.name)
        self._saved = SavedState(self._framework)
        self._sandbox = Sandbox(self._framework, self._saved)
        self._tensors: dict[TapedResult, Tensor] = {}
        self._copies: dict[tuple[int, bool], Tensor] = {}
        self._has_begun = False
        self._track = frameworks.backend(self._framework.name).tensors.track

    def _copy_of(self, outside: OutsideTensor) -> Tensor:
        tensor = outside.tensor
        if self._adapter.version(tensor) != outside.version:
            raise NoReplay("an input was changed in place")
        if self._state.is_trainable(tensor) or (math.prod(tensor.shape) > _LARGEST_COPY and not outside.computed):
            return tensor
        if (key := (id(tensor), outside.computed)) not in self._copies:
            twin = self._copies[key] = tensor.detach().clone()
            if outside.computed:
                self._track(twin)
        return self._copies[key]

    def _filled(self, arguments: Any) -> Any:
        def fill(placeholder: TapedResult | OutsideTensor) -> Tensor:
            return self._copy_of(placeholder) if isinstance(placeholder, OutsideTensor) else self._tensors[placeholder]

        return rebuilt(arguments, (TapedResult, OutsideTensor), fill)

    def _rewind(self, state: ModuleState) -> None:
        if any(self._adapter.version(each.tensor) != each.version for each in state.others):
            raise NoReplay("the step changed a buffer that is too large to keep a copy of")
        copies = {key: each.clone() for key, each in state.copies.items()}
        for table, entries in state.tables:
            if isinstance(entries, dict):
                entries = {name: copies.get(id(each), each) for name, each in entries.items()}
            self._saved.rewind(table, entries)
        self._saved.rewind_generators(state.generators)
        self._saved.admit(state.members, [table for table, _ in state.tables])

    def _play(self, entry: TapeEntry) -> None:
        arguments = self._filled(entry.arguments)
        if entry.function is None or entry.state is not None:
            self._trace.entered(arguments, leading=not self._has_begun)
            self._has_begun = True
        if entry.function is None:
            return
        if entry.state is not None:
            self._rewind(entry.state)
        if entry.draws is not None:
            entry.draws.access.write(entry.draws.state)
        self._saved.reach([entry.function, *_objects_in(arguments)])
        # The tracing takes each op's line from the stack.
        relay = relay_at(*(entry.site or ("<no line of the script>", 1)), globals())
        with self._adapter.in_modes(entry.modes), self._sandbox.guarding():
            result = relay(entry.function, *arguments)
        outputs = nesting.find(result, self._is_tensor) or nesting.find(arguments[0][:1], self._is_tensor)
        if entry.results:
            self._tensors.update(zip(entry.results, outputs, strict=True))

    @contextlib.contextmanager
    def _forward(self) -> Iterator[None]:
        """Within it, the modules hold what the replayed calls have left in them."""
        states = [entry.state for entry in self._tape.entries if entry.state is not None]
        if any(self._adapter.draws_unseen(member) for state in states for member in state.members):
            raise NoReplay("the random state of a recurrent layer's dropout cannot be put back")
        with uninterrupted():
            generator = self._framework.generators.global_generator()
            state = generator.read()
            try:
                with self._sandbox.opened(), self._adapter.replaying(self._trace.ran, self._trace.batch_axis.declared):
                    for entry in self._tape.entries:
                        self._play(entry)
                    yield
            except Exception as error:  # the script's code may raise anything, and the device may run out of memory
                raise self._sandbox.refusal or NoReplay(f"it raised {type(error).__name__}") from error
            finally:
                generator.write(state)

    def _require_same_values(self) -> None:
        """Compare the replay with those of the original tensors that the script still holds."""
        shown_by_values = False
        for result in self._tape.results.values():
            if (original := result.original()) is None or (theirs := self._watch.stats(original)) is None:
                continue
            if (ours := self._watch.stats(self._tensors[result])) is None or not _agree(ours, theirs):
                raise NoReplay("it gave other values than the training")
            shown_by_values = shown_by_values or (result.learns and theirs.low is not None)
        if self._saved.changed_outside and not shown_by_values:
            raise NoReplay("the step changes state outside its modules")

    def _is_finite(self, tensors: Sequence[Tensor]) -> bool:
        return all(stats.finite for stats in filter(None, map(self._watch.stats, tensors)))

    def _is_exact(self) -> bool:
        """Whether all that the pass could read was as it had been."""
        tape, saved = self._tape, self._saved
        same_kernels = tape.kernels is not None and tape.kernels == self._adapter.kernels()
        return same_kernels and not (tape.has_gaps or saved.changed_outside or saved.read_outside)

    def _judged(self, blame: Blame | None) -> Blame:
        if blame is None:
            raise NoReplay("no op of the step made the value")
        self._require_same_values()
        return blame

    def of_results(self, fault: Fault, harmed: Sequence[Tensor]) -> Blame | Outcome:
        """For a loss, or for the tensors that the script has failed on."""
        results = _known([result for result in map(self._tape.result_of, harmed) if result is not None])
        with self._forward():
            again = [self._tensors[result] for result in results]
            is_finite, blame = self._is_finite(again), self._trace.blame_within(fault, again)
        if is_finite:
            return Outcome.TRANSIENT if self._is_exact() else Outcome.FINITE
        return self._judged(blame)

    def of_gradients(
        self, fault: Fault, losses: Sequence[TapedResult | None], parameters: Sequence[Tensor], harmed: Sequence[int]
    ) -> Blame | Outcome:
        """`harmed` holds the indices of the parameters whose gradients were not finite.

        Hooks and sums of which the tape knows nothing act on gradients too, so a finite replay proves less.
        """
        results = _known(losses)
        if self._tape.has_hooks:
            raise NoReplay("the script has put a hook on a gradient")
        with self._forward():
            again = [self._tensors[result] for result in results]
            self._trace.backward_begins(again)
            with self._sandbox.guarding():
                # Of all parameters, since some of Paddle's kernels cannot leave one out.
                found = self._adapter.gradients(again, parameters)
            gradients = [found[at] for at in harmed if found[at] is not None]
            is_finite, blame = self._is_finite(gradients), self._trace.blame_within(fault, gradients)
        if is_finite and len(gradients) == len(harmed):
            self._require_same_values()
            return Outcome.FINITE
        return self._judged(blame)

    def of_statistics(self, fault: Fault, places: Sequence[tuple[Any, str]]) -> Blame:
        """For buffers that the forward pass has spoilt, each given by its table and name."""
        with self._forward():
            blame = self._trace.blame_within(fault, [table[name] for table, name in places])
        return self._judged(blame)


def _known(results: Sequence[TapedResult | None]) -> list[TapedResult]:
    if not results or None in results:
        raise NoReplay("the loss was computed by code that is not followed")
    return list(filter(None, results))


def _objects_in(arguments: Any) -> list[object]:
    """What the arguments hold, without the lists and dicts that were made for this call."""
    return list(
        nesting.leaves(arguments, lambda value: nesting.items(value) if type(value) in (tuple, list, dict) else None)
    )
