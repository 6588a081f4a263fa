"""Measure one step of a run against the reference's, and tell rounding from a difference."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy

from samerun.diagnose.align.by_sample import outputs
from samerun.diagnose.align.by_sample.outputs import ModelComparison, SampleWeight, factor
from samerun.diagnose.align.by_sample.samples import LoadedCall, difference
from samerun.findings import Stage
from samerun.record.align.by_sample import Deviation, Line, RankStep, Summary, Tape, WeightUpdate, joined
from samerun.record.align.measures import Measure
from samerun.record.align.sketches import Array, norm

SINGLE = 2.0**-23
_UNITS = 256
"""Within so many units in the last place of a float32, rounding need not be measured. A sum of 65,536 terms, taken in
another order, moves that far."""
TIMES_NOISE = 3
_LEAST_ERROR = 2 * SINGLE
"""A running mean may lie near zero although what it averages, and so its rounding, does not."""
_SAME_RATE = 1e-6
_STAGES = {
    "state": Stage.UPDATE, "saved": Stage.SAVE, "evaluation": Stage.EVALUATION, "sample": Stage.FORWARD,
    "weight": Stage.FORWARD,
    "gradient": Stage.BACKWARD, "clipping": Stage.BACKWARD, "rate": Stage.UPDATE, "update": Stage.UPDATE,
}  # fmt: skip
_NUMBERED_MODEL = re.compile(r"^(model\d+\.|export.*)")


def rounding(epsilon: float) -> float:
    """The relative error that needs no explanation. A 16-bit type rounds a result once, and sums in float32."""
    return max(_UNITS * SINGLE, epsilon)


class Reading(NamedTuple):
    """A difference as it was measured."""

    what: str
    name: str
    error: float
    scale: float
    allowed: float
    """Before any measured rounding is added."""
    unit: float = 0.0
    """What its measured rounding is in proportion to, from step to step. 0 if rounding cannot explain it."""


class Noise:
    """How far the reference moves when its weights are moved by the size of rounding."""

    def __init__(self) -> None:
        self._shares: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        self.is_measured = False
        self.retrials = 0
        self._cleared: set[int] = set()

    def add(self, step: StepComparison) -> None:
        for reading in step.readings:
            if reading.unit and math.isfinite(reading.error):
                shares = self._shares[reading.what, reading.name]
                shares[step.index] = max(shares.get(step.index, 0.0), reading.error / reading.unit)

    def add_retrial(self, steps: Iterable[StepComparison]) -> None:
        """Both sides have run again from slightly other weights. Where their gradients now agree, they differed only
        because a value lay at a corner, as that of a ReLU, and was rounded to either side of it."""
        self.retrials += 1
        self._cleared |= {step.index for step in steps if step.both_update and not self.misses(step)}

    def measures(self, step: StepComparison) -> list[Measure]:
        return [self._measure(reading, step.index) for reading in step.readings]

    def misses(self, step: StepComparison) -> list[Measure]:
        misses = [each for each in self.measures(step) if not each.excess <= 1]
        if step.index in self._cleared:
            misses = [each for each in misses if each.stage is not Stage.BACKWARD]
        # Outputs that the loss depends on cannot differ while the gradient agrees. Look-alike samples were mixed up.
        return [each for each in misses if each.what != "sample" or step.gradient_error > step.rounding]

    def _measure(self, reading: Reading, step: int) -> Measure:
        """A ReLU that tips over at one step widens the tolerance of that step alone."""
        shares = self._shares.get((reading.what, reading.name), {})
        share = max(shares.get(step, 0.0), statistics.median_high(shares.values())) if shares else 0.0
        tolerance = reading.allowed + TIMES_NOISE * share * reading.unit
        return Measure(_STAGES[reading.what], reading.what, reading.name, step, reading.error, tolerance, reading.scale)


def summed(deviations: Sequence[Deviation]) -> Deviation:
    """Of a whole tensor: its shards together, each from the rank where it is furthest off."""
    worst = {each.first: each for each in sorted(deviations, key=lambda each: each.error)}
    return Deviation(None, *map(float, numpy.sum([each[1:] for each in worst.values()], axis=0)))


def whole(ranks: Sequence[Mapping[str, Summary]]) -> dict[str, Array]:
    """The summaries of whole tensors, from those of the ranks."""
    names = dict.fromkeys(name for each in ranks for name in each)
    return {name: joined(each[name] for each in ranks if name in each) for name in names}


def vectors(
    own: Mapping[str, Array], ref: Mapping[str, Array], names: Container[str] | None = None
) -> tuple[Array, Array]:
    """Each side's summaries in a row, with zeros for a tensor that only the other has."""
    shapes = {name: each.shape for name, each in (*own.items(), *ref.items()) if names is None or name in names}
    ours, theirs = (
        numpy.concatenate([numpy.zeros(1), *(side.get(name, numpy.zeros(shape)) for name, shape in shapes.items())])
        for side in (own, ref)
    )
    return ours, theirs


class SideStep:
    """One step of one side, over all its ranks."""

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape, self.processes = tape, tape.read(index)
        self.ranks: list[RankStep] = list({step.rank: step for step in reversed(self.processes)}.values())[::-1]
        self.updates: list[WeightUpdate] = [step.update for step in self.ranks if step.update is not None]

    def __bool__(self) -> bool:
        return bool(self.ranks)

    @property
    def first(self) -> RankStep:
        return self.ranks[0]

    @property
    def cut_short(self) -> bool:
        return any(step.cut_short for step in self.processes)

    @cached_property
    def calls(self) -> list[LoadedCall]:
        return [
            LoadedCall(call, step.rank, number, self.tape.arrays(step.arrays))
            for step in self.processes
            for number, call in enumerate(step.calls)
            if call.outputs
        ]

    @cached_property
    def training_calls(self) -> list[LoadedCall]:
        return [each for each in self.calls if each.call.slopes]

    @cached_property
    def evaluation_calls(self) -> list[LoadedCall]:
        return [each for each in self.calls if not each.call.slopes]

    @property
    def saves(self) -> list[list[dict[str, Summary]]]:
        """For each save, what each rank has given it."""
        count = max(len(step.saves) for step in self.ranks)
        return [[step.saves[turn] for step in self.ranks if turn < len(step.saves)] for turn in range(count)]

    @property
    def loss(self) -> float | None:
        losses = [each.loss for step in self.ranks for each in step.passes]
        return None if not losses or None in losses else sum(filter(None, losses)) / len(self.ranks)

    @property
    def compiles(self) -> bool:
        return any(Line.COMPILE in step.lines for step in self.processes)


def without_model(name: str) -> str:
    """The name of a weight or a layer within its model. Empty for a whole model."""
    return _NUMBERED_MODEL.sub("", name)


def _has_weights(calls: Sequence[LoadedCall]) -> bool:
    """A loss or a softmax that a model holds as a part has none."""
    first = calls[0].call
    return first.is_export or first.state is None or any(name.startswith(first.model) for name in first.state.weights)


class StepComparison:
    def __init__(self, own: Tape, ref: Tape, index: int) -> None:
        self.index, self.own, self.ref = index, SideStep(own, index), SideStep(ref, index)
        self.epsilon = max((step.epsilon for step in (*self.own.processes, *self.ref.processes)), default=0.0)
        self.rounding = rounding(self.epsilon)
        self.both_update = bool(self.own.updates and self.ref.updates)
        self.trains = bool(index or self.own.updates or self.ref.updates)

    @cached_property
    def training(self) -> list[ModelComparison]:
        if not self.both_update:
            return []
        return outputs.in_training(self.own.training_calls, self.ref.training_calls, self.rounding)

    @cached_property
    def sample_weights(self) -> list[SampleWeight]:
        """In the outputs of the last model that has some for each sample."""
        for model in reversed(self.training):
            if found := list(filter(None, map(outputs.sample_weight, model.pairing.pairs))):
                return found
        return []

    @cached_property
    def unevenness(self) -> float:
        """How far the weights of the port's micro-batches in the loss lie apart, each against the reference's."""
        sums: dict[LoadedCall, Array] = defaultdict(lambda: numpy.zeros(2))
        for each in self.sample_weights:
            sums[each.pair.own.call] += each.own @ each.ref, each.ref @ each.ref
        weights = [float(product / square) for product, square in sums.values() if square]
        return (max(weights) - min(weights)) / (max(map(abs, weights)) or 1.0) if weights else 0.0

    @cached_property
    def _evaluated_models(self) -> tuple[dict[str, list[LoadedCall]], dict[str, list[LoadedCall]]]:
        """The port's calls and the reference's, by model."""
        ours, theirs = (outputs.by_model(side.evaluation_calls) for side in (self.own, self.ref))
        are_parts = [all(map(without_model, side)) for side in (ours, theirs)]
        if ours and theirs and are_parts[0] != are_parts[1]:
            own, ref = (
                outputs.joined(side.evaluation_calls) if in_parts else side.evaluation_calls
                for side, in_parts in zip((self.own, self.ref), are_parts, strict=True)
            )
            ours, theirs = outputs.by_model(own), outputs.by_model(ref)
        return ours, theirs

    @cached_property
    def _evaluated(self) -> dict[str, ModelComparison | None]:
        ours, theirs = self._evaluated_models
        return {name: self._evaluation(name, calls, theirs) for name, calls in ours.items() if theirs}

    @cached_property
    def evaluations(self) -> list[ModelComparison]:
        return [each for each in self._evaluated.values() if each is not None and each.outputs]

    @property
    def incomparable(self) -> list[str]:
        """The models that the port evaluates, and whose outputs could not be compared although they should be.

        A model that only the port calls, beside one that both call, cannot make the latter's results differ.
        """
        evaluated = {each.call.model for each in self.own.evaluation_calls if not each.call.learning}
        return [
            name.rstrip(".") or "the model"
            for name, each in self._evaluated.items()
            if name in evaluated and (not self.evaluations if each is None else not each.outputs)
        ]

    @property
    def only_in_reference(self) -> list[str]:
        """The models that the reference evaluates beside those that were compared, such as the rest of an ensemble.

        One that returns what a model of the port does, as an export of that does, is not among them.
        """
        ours, theirs = self._evaluated_models
        compared = {each.pairing.ref[0].call.call.model for each in self.evaluations}
        return [
            name
            for name, calls in theirs.items()
            if compared and name not in compared and _has_weights(calls)
            if not all(each.call.learning for each in calls)
            if not any(self._agree(own, calls) for own in ours.values())
        ]

    def _agree(self, own: Sequence[LoadedCall], ref: Sequence[LoadedCall]) -> bool:
        # Copies, since a pairing sets the calls' rows and widths.
        found = outputs.evaluated([replace(each) for each in own], [replace(each) for each in ref], self.rounding)
        return bool(found.outputs) and all(each.error <= self.rounding * each.scale for each in found.outputs)

    def _evaluation(
        self, name: str, calls: list[LoadedCall], theirs: dict[str, list[LoadedCall]]
    ) -> ModelComparison | None:
        """Against the reference's model of that name, or else the one that is given most of the same samples."""
        others = [name] if name in theirs else [each for each in theirs if without_model(each) == without_model(name)]
        if not others and any(each[0].call.in_parts for each in (calls, *theirs.values())):
            others = list(theirs)
        others = others or [each for each in theirs if self._agree(calls, theirs[each])]  # a part with another name
        if len(others) > 1:
            shared = {each: len(outputs.evaluated(calls, theirs[each], self.rounding).pairing.pairs) for each in others}
            others = [max(shared, key=shared.__getitem__)]
        return outputs.evaluated(calls, theirs[others[0]], self.rounding) if others else None

    def _of_outputs(self, what: str, models: list[ModelComparison]) -> Iterator[Reading]:
        for each in (output for model in models for output in model.outputs):
            yield Reading(what, each.label, each.error, each.scale, self.rounding * each.scale, each.scale)

    def _of_state(self) -> Iterator[Reading]:
        """The first rank speaks for all: wrappers copy its buffers, and often it alone keeps an average."""
        own, ref = (whole([step.state for step in side.ranks]) for side in (self.own, self.ref))
        shapes = [{name: each.shape for name, each in side.first.state.items()} for side in (self.own, self.ref)]
        for name, values in ref.items():
            if name in own and shapes[0].get(name) == shapes[1].get(name) and own[name].shape == values.shape:
                scale = norm(numpy.nan_to_num(values, posinf=0, neginf=0))
                allowed = self.rounding * scale + _LEAST_ERROR * math.sqrt(values.size)
                yield Reading("state", name, norm(difference(own[name], values)), scale, allowed, scale)

    def _of_saves(self) -> Iterator[Reading]:
        """Each saved weight against the nearest of that name and shape, since a step may save several models."""
        own, ref = ([whole(each) for each in side.saves] for side in (self.own, self.ref))
        for name, values in (entry for save in own for entry in save.items()):
            if others := [save[name] for save in ref if name in save and save[name].shape == values.shape]:
                error, scale = min((norm(difference(values, each)), norm(each)) for each in others)
                yield Reading("saved", name, error, scale, self.rounding * scale + _LEAST_ERROR, scale)

    def _deviations(self, attribute: str) -> dict[str, Deviation]:
        ranks: list[dict[str, Deviation]] = [getattr(update, attribute) for update in self.own.updates]
        names = dict.fromkeys(name for each in ranks for name in each)
        return {name: summed([each[name] for each in ranks if name in each]) for name in names}

    @cached_property
    def gradients(self) -> dict[str, Deviation]:
        return self._deviations("gradient_deviations")

    @cached_property
    def weights(self) -> dict[str, Deviation]:
        return self._deviations("weight_deviations")

    @property
    def gradient_error(self) -> float:
        """Of all gradients together, against their norm."""
        error, size = (
            sum(each.error for each in self.gradients.values()),
            sum(each.ref for each in self.gradients.values()),
        )
        return math.sqrt(error / size) if size else math.inf if error else 0.0

    @cached_property
    def gradient_factor(self) -> float | None:
        own, ref = (whole([update.gradients for update in side.updates]) for side in (self.own, self.ref))
        return factor(*vectors(own, ref), 8 * self.rounding)

    @cached_property
    def rate_undoes_gradient(self) -> bool:
        """The port's gradient is larger by some factor and its rate smaller by the same, and the updates agree."""
        rates = list(self._rates())
        if (times := self.gradient_factor) is None or not rates or math.isclose(times, 1, rel_tol=8 * self.rounding):
            return False
        undone = all(math.isclose(own * times, ref, rel_tol=8 * self.rounding) for _, own, ref in rates)
        return undone and all(each.error <= each.allowed for each in self._of_updates())

    def _of_gradients(self) -> Iterator[Reading]:
        sizes = {name: math.prod(each.shape) for update in self.ref.updates for name, each in update.gradients.items()}
        total = math.sqrt(sum(each.ref for each in self.gradients.values()))
        for name, each in self.gradients.items():
            # A gradient that is zero in theory, as a bias has before a norm, is the rounding of terms of average size.
            average = total * math.sqrt(sizes.get(name, 1) / max(sum(sizes.values()), 1))
            allowed = self.rounding * math.sqrt(each.ref) + 2 * max(self.epsilon, SINGLE) * average
            yield Reading("gradient", name, math.sqrt(each.error), math.sqrt(each.ref), allowed, total)

    def _of_clipping(self) -> Iterator[Reading]:
        """Where every step is clipped, a gradient that is too large reaches the optimizer at the right size."""
        if all(len(step.clippings) == 1 for step in (*self.own.ranks, *self.ref.ranks)):
            own, ref = (
                {name: each / (side.first.clippings[0].limit or 1.0) for name, each in gradients.items()}
                for side in (self.own, self.ref)
                for gradients in [whole([step.clippings[0].gradients for step in side.ranks])]
            )
            ours, theirs = vectors(own, ref)
            scale = norm(theirs)
            yield Reading(
                "clipping", "all weights", norm(difference(ours, theirs)), scale, self.rounding * scale, scale
            )

    def _rates(self) -> Iterator[tuple[str, float, float]]:
        theirs = {name: rule.rate for update in self.ref.updates for name, rule in update.rules.items()}
        for update in self.own.updates:
            yield from ((name, rule.rate, theirs[name]) for name, rule in update.rules.items() if name in theirs)

    def _of_updates(self) -> Iterator[Reading]:
        epsilon = max(SINGLE, *(update.weight_epsilon for update in (*self.own.updates, *self.ref.updates)))
        for name, each in self.weights.items():
            change = math.sqrt(each.change)
            allowed = 4 * rounding(epsilon) * change + 2 * epsilon * math.sqrt(each.ref)
            yield Reading("update", name, math.sqrt(each.error), change, allowed)
        lost, change = (sum(getattr(each, part) for each in self.weights.values()) for part in ("lost", "change"))
        if epsilon > SINGLE and self.own.updates[0].weight_epsilon > self.ref.updates[0].weight_epsilon:
            yield Reading("update", "all weights", math.sqrt(lost), math.sqrt(change), math.sqrt(change / 2))

    @cached_property
    def readings(self) -> list[Reading]:
        """In the order in which the step meets them."""
        if not (self.own and self.ref):
            return []
        found = [*self._of_state(), *self._of_outputs("evaluation", self.evaluations), *self._of_saves()]
        if not self.both_update:
            return found
        found += self._of_outputs("sample", self.training)
        if self.epsilon > SINGLE:  # there rounding may move the gradients as far as uneven weights do
            found.append(Reading("weight", "micro-batch", self.unevenness, 1.0, 4 * self.rounding, 1.0))
        if not self.rate_undoes_gradient:
            found += [*self._of_gradients(), *self._of_clipping()]
            found += [Reading("rate", name, abs(own - ref), ref, _SAME_RATE * ref) for name, own, ref in self._rates()]
        return [*found, *self._of_updates()]


def steps_of(own: Tape, ref: Tape) -> Iterator[StepComparison]:
    """One at a time, as far as both runs go."""
    steps = (StepComparison(own, ref, index) for index in itertools.count())
    return itertools.takewhile(lambda step: step.own and step.ref, steps)
