"""Find the first op of the port whose result, for one sample, the reference does not have."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property

import numpy

from samerun.callsite import Site
from samerun.diagnose.align.by_sample import samples
from samerun.diagnose.align.by_sample.samples import Pair, Sample, root_mean_square
from samerun.record.align.by_sample import Tape, Trace, TracedOp
from samerun.record.align.sketches import MASKED, Array


class Traced:
    """The traces of one run's ranks."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.ranks = tape, tape.traces()

    def __bool__(self) -> bool:
        return bool(self.ranks)

    @property
    def first(self) -> Trace:
        return next(iter(self.ranks.values()))

    def values(self, trace: Trace, op: TracedOp) -> Array | None:
        """All that hides a position from a softmax is given one value."""
        if op.values is None:
            return None
        values = self.tape.arrays(trace.arrays).get(op.values).astype(float)
        return numpy.where(values < MASKED, -numpy.inf, values)

    @cached_property
    def sites(self) -> set[Site]:
        return {site for trace in self.ranks.values() for op in trace.ops for site in op.stack}

    def alike(self, op: TracedOp, turn: int) -> list[Array]:
        """The results of the same op of the same line, from each micro-batch of each rank."""
        found = []
        for trace in self.ranks.values():
            by_call = defaultdict(list)
            for other in trace.ops:
                if (other.name, other.stack[-1:]) == (op.name, op.stack[-1:]):
                    by_call[other.call].append(other)
            results = (self.values(trace, each[turn]) for each in by_call.values() if turn < len(each))
            found += [values for values in results if values is not None]
        return found


def _near(own: Array, ref: Array, within: float) -> bool:
    scale = root_mean_square(numpy.nan_to_num(ref, posinf=0, neginf=0))
    return own.shape == ref.shape and root_mean_square(samples.difference(own, ref)) <= within * scale


def _begin_alike(own: Array, ref: Array, within: float) -> bool:
    """Whether they differ in length along one axis, and agree as far as the shorter one goes."""
    if own.ndim != ref.ndim or sum(ours != theirs for ours, theirs in zip(own.shape, ref.shape, strict=True)) != 1:
        return False
    common = tuple(slice(size) for size in map(min, own.shape, ref.shape))
    return _near(own[common], ref[common], within)


def _ancestors(trace: Trace, starts: list[int], goes_on: Callable[[int], bool]) -> list[int]:
    """The ops that are reached from `starts` without passing one that `goes_on` refuses, in their order."""
    found: set[int] = set()
    waiting, seen = list(starts), set(starts)
    while waiting:
        if goes_on(number := waiting.pop()):
            found.add(number)
            waiting += [each for each in trace.ops[number].parents if each not in seen]
            seen.update(trace.ops[number].parents)
    return sorted(found)


def flowing(trace: Trace) -> set[int]:
    """The ops that depend on an input of a model."""
    found: set[int] = set()
    for number, op in enumerate(trace.ops):
        if not op.name or not found.isdisjoint(op.parents):
            found.add(number)
    return found


class Search:
    """Ops are matched by their values, so the two sides may run other code."""

    def __init__(self, own: Traced, ref: Traced, pair: Pair, within: float) -> None:
        self.own, self._ref, self._pair, self._within = own, ref, pair, within
        self.trace, self.ref_trace = own.ranks[pair.own.call.rank], ref.ranks[pair.ref.call.rank]
        self._flowing = flowing(self.trace)
        self.agrees = cache(self._agrees)

    def _views(self, traced: Traced, trace: Trace, op: TracedOp, sample: Sample) -> list[Array]:
        values = traced.values(trace, op)
        return [] if values is None else samples.views(values, sample, self._pair.length)

    @cached_property
    def _ref_views(self) -> dict[tuple[int, ...], list[Array]]:
        found, call = defaultdict(list), self._pair.ref.call
        numbers = self._calls_of_pass(self._ref, call.rank, call.number)
        for op in self.ref_trace.ops:
            for view in self._views(self._ref, self.ref_trace, op, self._pair.ref) if op.call in numbers else ():
                found[view.shape].append(view.astype(numpy.float32))
        return found

    @staticmethod
    def _calls_of_pass(traced: Traced, rank: int, number: int) -> range:
        """The calls that lead to the same backward pass as this one."""
        trace = traced.ranks[rank]
        ends = sorted(trace.ops[loss].call for loss in trace.losses)
        first = max((end + 1 for end in ends if end < number), default=0)
        return range(first, min((end for end in ends if end >= number), default=number) + 1)

    def _adds_up(self, number: int) -> bool:
        """A sum or a mean over the batch agrees if those of all micro-batches together give the reference's."""
        op = self.trace.ops[number]
        earlier = (each for each in self.trace.ops[:number] if each.call == op.call)
        turn = sum((each.name, each.stack[-1:]) == (op.name, op.stack[-1:]) for each in earlier)
        own, ref = self.own.alike(op, turn), self._ref.alike(op, turn)
        if not own or not ref or len({each.shape for each in (*own, *ref)}) > 1:
            return False
        ours, theirs = numpy.sum(own, axis=0), numpy.sum(ref, axis=0)
        return _near(ours, theirs, self._within) or _near(ours / len(own), theirs / len(ref), self._within)

    def _agrees_before_padding(self, op: TracedOp, views: list[Array]) -> bool:
        """A convolution or a pooling changes the number of positions, so no size tells where their padding begins."""
        own, ref = self._pair
        if own.call.width == ref.call.width:
            return False
        same = (op.name, op.module, ref.call.number)
        counterparts = (each for each in self.ref_trace.ops if (each.name, each.module, each.call) == same)
        others = [view for each in counterparts for view in self._views(self._ref, self.ref_trace, each, ref)]
        return any(_begin_alike(view, other, self._within) for view in views for other in others)

    def _agrees(self, number: int, *, in_loss: bool) -> bool:
        op = self.trace.ops[number]
        views = self._views(self.own, self.trace, op, self._pair.own)
        if any(_near(view, other, self._within) for view in views for other in self._ref_views.get(view.shape, ())):
            return True
        return self._agrees_before_padding(op, views) or (in_loss and self._adds_up(number))

    def _differing(self, starts: list[int], *, in_loss: bool) -> list[TracedOp]:
        def differs(number: int) -> bool:
            op = self.trace.ops[number]
            return number in self._flowing and (op.values is None or not self.agrees(number, in_loss=in_loss))

        found = (self.trace.ops[number] for number in _ancestors(self.trace, starts, differs))
        return [op for op in found if op.name and op.values is not None]

    def before_output(self, output: Array) -> list[TracedOp]:
        """The differing ops that lead to this output of the sample's call, in their order."""
        mine = [number for number, op in enumerate(self.trace.ops) if op.call == self._pair.own.call.number]
        made = (self.trace.ops[number] for number in mine)
        ends = [
            n for n, op in zip(mine, made, strict=True) if op.values is not None and op.shape[:-1] == output.shape[:-1]
        ]

        def is_output(number: int) -> bool:
            values = self.own.values(self.trace, self.trace.ops[number])
            return values is not None and _near(values, numpy.where(output < MASKED, -numpy.inf, output), self._within)

        start = next((number for number in reversed(ends) if is_output(number)), None)
        return self._differing(ends[-1:] if start is None else [start], in_loss=False)

    def before_loss(self) -> list[TracedOp]:
        calls = self._calls_of_pass(self.own, self._pair.own.call.rank, self._pair.own.call.number)
        return self._differing([each for each in self.trace.losses if self.trace.ops[each].call in calls], in_loss=True)

    def draws_behind(self, op: TracedOp) -> Iterator[TracedOp]:
        """The random draws that an op uses, or is itself. They may reach it through an input that differs."""
        ops = self.trace.ops
        start = next(number for number, each in enumerate(ops) if each is op)

        def may_bring_draws(number: int) -> bool:
            if number == start or number not in self._flowing:
                return True
            return not ops[number].name and not self.agrees(number, in_loss=False)

        return (ops[number] for number in _ancestors(self.trace, [start], may_bring_draws) if ops[number].draws)


def first_use(ops: list[TracedOp], weight: str) -> int | None:
    """The number of the first op that reads a weight, or runs in its layer."""
    layer = weight.rpartition(".")[0]
    return next((at for at, op in enumerate(ops) if weight in op.weights or (layer and op.module == layer)), None)


def draws_into(trace: Trace, call: int) -> list[TracedOp]:
    """The random draws that the step makes on the way to a call's inputs, such as a diffusion model's noise."""
    inputs = [number for number, op in enumerate(trace.ops) if not op.name and op.call == call]
    return [trace.ops[number] for number in _ancestors(trace, inputs, lambda _: True) if trace.ops[number].draws]


def _ops_of_loss(trace: Trace) -> list[int]:
    """The ops whose results reach the loss without meeting a weight on the way, as labels do."""
    from_inputs, use_weights = flowing(trace), set[int]()
    for number, op in enumerate(trace.ops):
        if op.weights or any(each in use_weights and each not in from_inputs for each in op.parents):
            use_weights.add(number)  # an op may get a weight that was transposed or cast before
    return _ancestors(trace, trace.losses, lambda number: number not in use_weights)


def draws_of_loss(trace: Trace) -> list[TracedOp]:
    """The random draws that the loss itself uses, such as a random weight for each sample."""
    return [trace.ops[number] for number in _ops_of_loss(trace) if trace.ops[number].draws]


def _is_total(op: TracedOp, source: TracedOp) -> bool:
    """Whether an op makes one number of a whole tensor, as a sum or a maximum does."""
    return math.prod(op.shape) == 1 and (math.prod(source.shape) > 1 or len(source.shape) > len(op.shape))


def may_set_divisor(trace: Trace, draw: TracedOp) -> bool:
    """Whether a draw can decide what the loss is divided by: as a mask of what counts, or through a total of it."""
    from_weights: set[int] = set()
    for number, op in enumerate(trace.ops):
        if op.weights or not from_weights.isdisjoint(op.parents):
            from_weights.add(number)
    from_draw: set[int] = set()
    for number in _ops_of_loss(trace):
        op = trace.ops[number]
        sources = [trace.ops[each] for each in op.parents if each in from_draw]
        if op is draw or sources:
            from_draw.add(number)
            if op.is_mask or (number not in from_weights and any(_is_total(op, each) for each in sources)):
                return True
    return False


def batch_origin(trace: Trace, call: int, rows: int) -> TracedOp | None:
    """The earliest op of the step that makes a tensor with a row for each sample, on the way to a call's inputs."""
    inputs = [number for number, op in enumerate(trace.ops) if not op.name and op.call == call]
    found = _ancestors(trace, inputs, lambda number: trace.ops[number].shape[:1] == (rows,))
    return next((trace.ops[number] for number in found if trace.ops[number].name), None)
