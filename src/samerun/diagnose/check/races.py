"""Causes that make runs differ although every seed is pinned: kernels, arrival order, and a few rarer ones.

Pinning one of these may itself change the bits, as one thread does against four. So none is compared with a baseline:
each is confirmed by pairs of runs that differ without its pin, and agree with it.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from samerun import causes
from samerun.callsite import Site
from samerun.causes.base import Pinned
from samerun.diagnose.check import locate
from samerun.diagnose.check.experiments import BASELINE, Experiment, Experiments, Pin, Remembered, Switched
from samerun.diagnose.check.explain import Cause
from samerun.diagnose.check.suspects import sightings
from samerun.diagnose.compare import Difference
from samerun.diagnose.lab.reruns import ExperimentError
from samerun.findings import Stage
from samerun.record.events import OpTraced
from samerun.record.plan import CheckPlan, Source, Suspect
from samerun.record.run import Run

TRIALS = 4
_TRACING = "trace step {} op by op"
_SIGHTED = causes.pinned(Pinned.IF_SIGHTED)
_LAST_RESORTS = causes.pinned(Pinned.LAST)


def _unequal_on_equal_inputs(first: Run, second: Run) -> list[OpTraced]:
    """Ops that were given the same inputs in two traces, and returned something else."""
    traces: list[dict[str, list[OpTraced]]] = [defaultdict(list), defaultdict(list)]
    for trace, run in zip(traces, (first, second), strict=True):
        for event in run.events(OpTraced):
            if not event.replays:
                trace[event.stream].append(event)
    found = []
    for stream, ours in traces[0].items():
        for one, other in zip(ours, traces[1][stream], strict=False):
            if (one.op, one.site) != (other.op, other.site):
                break
            if one.inputs == other.inputs and one.outputs != other.outputs:
                found.append(replace(one, auxiliary=one.outputs[:1] == other.outputs[:1]))
    return found


class Races:
    def __init__(self, experiments: Experiments) -> None:
        self._experiments = experiments
        self.pins: list[Pin] = []
        self._ops: dict[str, OpTraced] = {}
        """Every op that was seen to vary, at the first line where it did."""
        self._still_varying: list[OpTraced] = []
        """The ops that varied in the latest traces, pinned or not."""
        self._shared_update: Site | None = None
        """A line at which a process updates weights that it shares with others."""
        self._seen_without: dict[Pin, tuple[frozenset[Pin], Difference, int]] = {}
        """For a pin, the other pins under which runs differed without it, and in how many trials."""
        self._unusable: set[Pin] = set()
        self._replays = True
        self._traces: dict[tuple[int, tuple[Pin, ...]], Run | None] = {}
        """By the step, and the pins under which it was traced."""
        self._newest: list[Pin] = []
        self.agreements_wanted = 1
        """A rare race stays away from a few runs by chance, which must not be credited to the last pin."""

    def _untried(self, sources: tuple[Source, ...]) -> list[Source]:
        return [source for source in sources if source not in self.pins and source not in self._unusable]

    def may_lurk(self, baseline: Run) -> bool:
        return any(sightings(baseline, source) for source in self._untried(_SIGHTED))

    def pin_shared_weights(self, natural: Run) -> None:
        """From the start, since such a race would strike in most experiments, and pass for what they release."""
        if seen := sightings(natural, Source.SHARED_WEIGHTS):
            self._shared_update = seen[0].site
            self._use([Source.SHARED_WEIGHTS], newest=[Source.SHARED_WEIGHTS])

    def pin_more(self, baseline: Run, difference: Difference, trials: int) -> bool:
        """Runs under the present pins differed. Add the likeliest further pins; False if none are left."""
        if any(isinstance(pin, Remembered) for pin in self.pins):
            return False
        sighted: list[Pin] = [source for source in self._untried(_SIGHTED) if sightings(baseline, source)]
        backed = (sighted[:1] if difference.precedes_kernels else []) or self._op_pins(difference.step)
        more = backed or sighted[:1] or list[Pin](self._untried(_LAST_RESORTS))
        if not more:
            return self._remember_results(difference, trials)
        if len(backed) == 1:
            self._seen_without[more[0]] = (frozenset(self.pins), difference, trials)
        self.agreements_wanted = max(self.agreements_wanted, min(TRIALS, trials - 1) if backed else TRIALS - 1)
        replaced = [Switched(pin) for pin in more if isinstance(pin, str)]
        self._use([*(pin for pin in self.pins if pin not in replaced), *more], newest=more)
        return bool(more)

    def _op_pins(self, step: int) -> list[Pin]:
        """For each op that varies, the cheapest pin that has not been tried."""
        pins: list[Pin] = []
        for name in self._varying_ops(step):
            if Switched(name) in (*self.pins, *self._unusable):  # its replays agreed under the switch by chance
                self._ops[name] = replace(self._ops[name], switchable=False)
            pins.append(Switched(name) if self._ops[name].on_gpu and self._ops[name].switchable else name)
        return pins

    def _remember_results(self, difference: Difference, trials: int) -> bool:
        """The last pin, for ops that vary under all others. It takes the place of those that did not help."""
        # Paddle's backward ops never pass through Python.
        reachable = (op for op in self._still_varying if op.stage is not Stage.BACKWARD or op.op.startswith("aten."))
        wanted = dict.fromkeys(Remembered(op.op) for op in reachable if op.op in self._ops)
        if not (more := [pin for pin in wanted if pin not in self._unusable]):
            return False
        if len(more) == 1:
            self._seen_without[more[0]] = (frozenset(self.pins), difference, trials)
        useless = {*_LAST_RESORTS, *(pin.op for pin in more)}
        self._use([*(pin for pin in self.pins if pin not in useless), *more], newest=list(more))
        return True

    def retract(self) -> bool:
        """Drop the newest pins, as the script fails under them (psutil does on a made-up process id). False if none."""
        newest = self._newest
        self._unusable.update(newest)
        self._use([pin for pin in self.pins if pin not in newest], newest=[])
        return bool(newest)

    def _use(self, pins: list[Pin], newest: list[Pin]) -> None:
        self.pins, self._newest = pins, newest
        self._experiments.race_pins = tuple(pins)

    def _tracing(self, step: int) -> Experiment:
        return Experiment(tracing=CheckPlan(step, trace_ops=True, replay_ops=self._replays), limit=step + 1)

    def _first_trace(self, step: int) -> Run | None:
        key = step, tuple(self.pins)
        while key not in self._traces:
            try:
                self._traces[key] = self._experiments.run(_TRACING.format(step), self._tracing(step))
            except ExperimentError:
                # A kernel crashed on copies of its inputs, or tracing broke the script. Neither is the user's fault.
                if not self._replays:
                    self._traces[key] = None
                self._replays = False
        return self._traces[key]

    def try_kernels_first(self, step: int) -> None:
        """For a difference that looks like a kernel's. Two short traced runs then stand in for two of full length."""
        first = self._first_trace(step)
        if first is not None and any(op.distinct > 1 and not op.auxiliary for op in first.events(OpTraced)):
            with contextlib.suppress(ExperimentError):
                if difference := self._experiments.difference(_TRACING.format(step), first, self._tracing(step)):
                    self.pin_more(first, difference, trials=2)

    def _varying_ops(self, step: int) -> list[str]:
        def new(ops: list[OpTraced], *, auxiliary: bool) -> list[str]:
            chosen = [op for op in ops if op.auxiliary == auxiliary and op.op not in (*self.pins, *self._unusable)]
            for op in chosen:
                self._ops.setdefault(op.op, op)
            return list(dict.fromkeys(op.op for op in chosen))

        if (first := self._first_trace(step)) is None:
            return []
        varying = [event for event in first.events(OpTraced) if event.distinct > 1]
        if ops := new(varying, auxiliary=False):
            return ops
        second = self._experiments.run(_TRACING.format(step), self._tracing(step))
        varying += [event for event in second.events(OpTraced) if event.distinct > 1]
        # Only the first: what differs after it may come from inputs that are not tensors.
        between = _unequal_on_equal_inputs(first, second)
        varying += [op for op in between if not op.auxiliary][:1] + [op for op in between if op.auxiliary]
        self._still_varying = varying
        return new(varying, auxiliary=False) or new(varying, auxiliary=True)

    def _trial(self, purpose: str, experiment: Experiment, trials: int = TRIALS) -> tuple[Difference | None, int]:
        first = self._experiments.run(purpose, experiment)
        for trial in range(2, trials + 1):
            if difference := self._experiments.difference(purpose, first, experiment):
                return difference, trial
        return None, trials

    def confirm(self, baseline: Run) -> Iterator[Cause]:
        """The runs agree under all the pins. Release each in turn, and drop those that they agree without."""
        needed = list(self.pins)
        for pin in self.pins:
            others = [other for other in needed if other != pin]
            known = self._seen_without.get(pin)
            if known is not None and known[0].issuperset(others):
                difference, trials = known[1:]
            else:
                name = pin.value if isinstance(pin, Source) else pin if isinstance(pin, str) else pin.op
                found, trials = self._trial(f"unpin {name}", Experiment(race_pins=tuple(others)))
                if found is None:
                    needed = others
                    continue
                difference = found
            yield self._cause(pin, baseline, difference, trials, others)

    def _cause(self, pin: Pin, baseline: Run, difference: Difference, trials: int, others: list[Pin]) -> Cause:
        confirmed = functools.partial(Cause, difference=difference, confirmed=True, trials=trials, pin=pin)
        if isinstance(pin, Remembered):
            return confirmed(Source.KERNELS, self._ops[pin.op].site, op=self._ops[pin.op], by_remembering=True)
        if not isinstance(pin, Source):
            op = self._ops[pin.op if isinstance(pin, Switched) else pin]
            return confirmed(Source.KERNELS, op.site, op=op)
        seen = sightings(baseline, pin)
        if pin is Source.SHARED_WEIGHTS:
            site = self._shared_update or seen[0].site
        elif pin in _SIGHTED:
            site = self._line_that_suffices(pin, causes.definition(pin).lines(seen, ()).candidates, difference)
        elif pin is Source.KERNELS and (varied := self._likeliest_op()):
            return confirmed(pin, varied.site, op=varied, by_switch=True)
        else:
            without = Experiment(race_pins=tuple(others))
            site = locate.by_values(self._experiments, difference, without, without)
        return confirmed(pin, site, seen)

    def _line_that_suffices(self, source: Source, candidates: Sequence[Site], difference: Difference) -> Site | None:
        for site in candidates if len(candidates) > 1 else ():
            released = tuple(Suspect(source, other) for other in candidates if other != site)
            if self._trial("find the line", Experiment(released, limit=difference.step + 1), 2)[0] is None:
                return site
        return candidates[0] if candidates else None

    def _likeliest_op(self) -> OpTraced | None:
        return next((op for op in self._ops.values() if not op.auxiliary), None)

    def unexplained(self, difference: Difference) -> Cause:
        """No pin makes the runs agree. Name the best suspect."""
        if self._shared_update is not None:
            return Cause(Source.SHARED_WEIGHTS, self._shared_update, difference=difference)
        if op := self._likeliest_op():
            return Cause(Source.KERNELS, op.site, difference=difference, op=op)
        site = locate.by_values(self._experiments, difference, BASELINE, BASELINE)
        # An op whose later outputs vary is often harmless, but not at the very line where the values part.
        op = next((op for op in self._ops.values() if site is not None and op.site == site), None)
        return Cause(Source.KERNELS if op else None, site, difference=difference, op=op)

    def too_rare(self, difference: Difference) -> Cause:
        """The pinned runs never differed, whatever was released. Try what no suspect covers."""
        if self._shared_update is not None:
            return Cause(Source.SHARED_WEIGHTS, self._shared_update, difference=difference)
        # The heap often holds the same leftovers in run after run, so fill it with something else.
        filled = Experiment(race_pins=(*self.pins, Source.HEAP), limit=difference.step + 1)
        other = replace(filled, released=(Suspect(Source.HEAP),))
        zeros = self._experiments.run("zero the heap", filled)
        if found := self._experiments.difference("unpin heap", zeros, other):
            agreed = self._experiments.difference("zero the heap again", zeros, filled) is None
            site = locate.by_values(self._experiments, found, filled, other)
            return Cause(Source.HEAP, site, difference=found, confirmed=agreed)
        ops = [self._ops[op] for op in self._varying_ops(difference.step) if not self._ops[op].auxiliary]
        if ops:
            return Cause(Source.KERNELS, ops[0].site, difference=difference, op=ops[0])
        return Cause(None, difference=difference)
