"""Measure a step of the port against the reference's: loss, gradients, statistics, rates and updates."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy

from samerun.findings import Stage
from samerun.probe.align import equivalences
from samerun.probe.align.pairing import Pair, compose
from samerun.probe.align.tolerances import SINGLE, Tolerances
from samerun.record.align.measures import Measure
from samerun.record.align.outcome import Miss, Outcome
from samerun.record.align.sketches import Array, gap, norm
from samerun.record.align.step_files import Arrays, largest
from samerun.record.align.steps import AlignStep, StoredArray, UpdateRule, Weight, WeightRole

_STAGES = {"gradient": Stage.BACKWARD, "rate": Stage.UPDATE, "update": Stage.UPDATE}
_SAME_RATE = 1e-5
_SLIGHT = 1e-2
"""A layer whose output is off by more than this without moving the loss differs where it does not matter."""


def _ratio(own: Array, ref: Array) -> float | None:
    own, ref = own.astype(float).reshape(-1), ref.astype(float).reshape(-1)
    ratio = float(own @ ref) / (float(ref @ ref) or 1.0)
    return ratio if math.isfinite(ratio) and largest(own - ratio * ref) <= 1e-3 * largest(own) else None


def _terms(step: AlignStep) -> dict[int, int]:
    """For each weight, over how many places its gradient is summed."""
    terms: dict[int, int] = {}
    for node in step.nodes.values():
        for use in node.uses:
            shape = step.weights[use.weight].shape or (1,)
            outputs = shape[-1 if use.transposed or use.role is WeightRole.TABLE else 0]
            terms[use.weight] = terms.get(use.weight, 0) + node.sketch.counts[0] // outputs
    return terms


class StepComparison:
    def __init__(self, outcome: Outcome, tolerances: Tolerances) -> None:
        self.variances = equivalences.RunningVariances()
        self._outcome, self._tolerances = outcome, tolerances
        self._rmsprop, self._adamax = equivalences.RmspropEpsilons(), equivalences.AdamaxEpsilons()
        self._changes: dict[int, float] = {}

    def begin(self, step: AlignStep, ref: AlignStep, arrays: Arrays) -> None:
        """Called again whenever the port's step has grown."""
        self._step, self._ref, self._arrays = step, ref, arrays
        self._terms = _terms(step)
        self._tolerances.epsilon = max(SINGLE, step.epsilon, ref.epsilon)
        self._explained = any(node.differs and (node.error or 0) < _SLIGHT for node in step.nodes.values())
        self.largest_gradient = max(
            (ref.gradients[n].scale for n in ref.update_rules if n in ref.gradients), default=0.0
        )

    def fetch(self, table: dict[int, StoredArray]) -> Callable[[int], Array | None]:
        return lambda number: self._arrays.get(table[number]) if number in table else None

    def _measure(self, what: str, name: str, error: float, tolerance: float, scale: float) -> Measure:
        return Measure(_STAGES.get(what, Stage.FORWARD), what, name, self._step.index, error, tolerance, scale)

    def keep(self, measure: Measure, ref: int | None = None) -> bool:
        """Note the measure in the outcome. True if it is beyond its tolerance."""
        key, outcome = (measure.what, measure.name), self._outcome
        if key not in outcome.measures or measure.excess > outcome.measures[key].excess:
            outcome.measures[key] = measure
        if ref is not None and measure.scale:
            noise = outcome.noise.get((measure.what, ref), 0.0)
            outcome.noise[measure.what, ref] = max(noise, measure.error / measure.scale)
        return measure.excess > 1

    def loss(self) -> list[Miss]:
        own, ref = self._step.loss, self._ref.loss
        if own is None or ref is None:
            return []
        if not math.isfinite(ref) and self._outcome.non_finite is None:
            self._outcome.non_finite = self._step.index
        nodes = self._ref.nodes.values()
        last_layer = max((node.number for node in nodes if node.uses), default=0)
        tail = [node.sketch for node in nodes if node.learned and node.number >= last_layer]
        # A loss may be the small difference of large sums, or the logarithm of nearly 1.
        sums = [abs(each.ranks[-1]) for each in tail if each.ranks and each.counts[0] > 1]
        scale = max(abs(ref) if math.isfinite(ref) else 0.0, min(max(sums, default=0.0), 1.0) / 4)
        tolerance = self._tolerances.loss(scale, max((each.counts[0] for each in tail), default=0))
        measure = self._measure("loss", "loss", float(gap(numpy.array(own), numpy.array(ref))[0]), tolerance, scale)
        return [Miss(measure, ratio=own / ref if ref else None)] if self.keep(measure, 0) else []

    def gradient(self, weight: Weight, pair: Pair, own: Array | None) -> tuple[Miss, Array]:
        """The measure of a weight's gradient, even if it is within its tolerance, and the reference's gradient."""
        nothing = numpy.zeros(weight.shape, numpy.float32 if own is None else own.dtype)
        ref, own = compose(pair, self.fetch(self._ref.gradients), nothing), nothing if own is None else own
        scales = {p.ref: self._ref.gradients[p.ref].scale if p.ref in self._ref.gradients else 0.0 for p in pair.pieces}
        terms, top = self._terms.get(weight.number, 0), self.largest_gradient
        tolerance = max(
            self._tolerances.gradient(number, scale, top, terms, explained=self._explained)
            for number, scale in scales.items()
        )
        if all(self._tolerances.is_all_noise(number, scale, top) for number, scale in scales.items()):
            self._outcome.without_gradient.add(weight.name)
        if self._outcome.non_finite is None and not math.isfinite(float(ref.sum())):
            self._outcome.non_finite = self._step.index
        measure = self._measure("gradient", weight.name, float(gap(own, ref).max()), tolerance, max(scales.values()))
        return Miss(measure, weight.number, _ratio(own, ref) if measure.excess > 1 else None), ref

    def statistic(self, weight: Weight, own: Array, ref: Array) -> list[Miss]:
        error = float(gap(own, ref).max())
        givens = [use.given for node in self._step.nodes.values() for use in node.uses if use.weight == weight.number]
        scale = max([largest(ref), *(given.scale / 16 for given in givens if given)])
        tolerance = self._tolerances.statistic(scale, self._terms.get(weight.number, 0))
        corrected = self.variances.corrected(weight.number, own)
        across = self._step.framework != self._ref.framework
        if corrected is not None and across and (remaining := float(gap(corrected, ref).max())) < error:
            error = remaining
            self._outcome.corrected.add(equivalences.RUNNING_VARIANCE)
        measure = self._measure("statistic", weight.name, error, tolerance, scale)
        return [Miss(measure, weight.number)] if self.keep(measure) else []

    def buffers(self, own: dict[str, Array]) -> list[Miss]:
        """Buffers are not paired, so each of the reference's is compared with the port's nearest one of equal size."""
        misses = []
        for name, stored in self._ref.buffers.items():
            ref = self._arrays.get(stored).reshape(-1)
            errors = {
                key: float(gap(each.reshape(-1), ref).max()) for key, each in own.items() if each.size == ref.size
            }
            nearest = min(errors, key=errors.__getitem__, default=name)
            tolerance = self._tolerances.statistic(stored.scale, 0) * (self._step.index + 1)
            measure = self._measure("statistic", nearest, errors.get(nearest, math.inf), tolerance, stored.scale)
            if self.keep(measure):
                misses.append(Miss(measure))
        return misses

    def _allowance(
        self, weight: Weight, pair: Pair, before: Array, ours: UpdateRule, theirs: UpdateRule
    ) -> Array | float:
        """For single elements whose update hangs on the last bits of a tiny gradient."""
        across = self._step.framework != self._ref.framework
        rmsprop, adamax = across and self._rmsprop.applies(ours, theirs), across and self._adamax.applies(ours, theirs)
        cancels = bool(ours.decay and not ours.decoupled and "epsilon" in ours.settings)
        if not (rmsprop or adamax or cancels):
            return 0.0
        gradient = compose(pair, self.fetch(self._ref.gradients), numpy.zeros_like(before))
        clipped = self._step.applied.get(weight.number, 0.0) / (norm(gradient) or 1.0)
        decay = before * (ours.decay if cancels else 0.0)
        gradient = gradient * clipped + decay
        allowed: Array = 32 * SINGLE * ours.rate * numpy.abs(decay) / (numpy.abs(gradient) + 1e-30)
        if rmsprop:
            self._outcome.corrected.add(equivalences.RMSPROP_EPSILON)
            return allowed + self._rmsprop.allowance(weight.number, gradient, ours, theirs)
        if adamax:
            self._outcome.corrected.add(equivalences.ADAMAX_EPSILON)
            return allowed + self._adamax.allowance(weight.number, gradient, ours)
        return allowed

    def update(self, weight: Weight, pair: Pair, before: Array, own: Array, ref: Array, epsilon: float) -> list[Miss]:
        change, errors = largest(ref - before), gap(own, ref)
        # Momentum carries the rounding of earlier, larger steps.
        recent = self._changes[weight.number] = max(change, 0.5 * self._changes.get(weight.number, 0.0))
        allowed = self._tolerances.update(ref, recent, epsilon)
        widest = float(allowed.max())
        ours, theirs = self._step.update_rules.get(weight.number), self._ref.update_rules.get(pair.pieces[0].ref)
        if ours and theirs:
            allowed += self._allowance(weight, pair, before, ours, theirs)
        worst = int((errors / allowed).argmax())
        measure = self._measure("update", weight.name, float(errors.flat[worst]), float(allowed.flat[worst]), change)
        misses = [Miss(measure, weight.number, _ratio(own - before, ref - before))] if self.keep(measure) else []
        if ours is None or theirs is None or not change:
            return misses
        # Some differences are too slight to show in one update, and add up. Where the update would have shown one and
        # has not, the two optimizers only count differently.
        rate = self._measure("rate", weight.name, abs(ours.rate - theirs.rate), _SAME_RATE * theirs.rate, theirs.rate)
        could_show = rate.error * change > 4 * widest * theirs.rate
        if (misses or not could_show) and self.keep(rate):
            return [Miss(rate, weight.number, ours.rate / theirs.rate if theirs.rate else None), *misses]
        shrinks = [each.rate * each.decay if each.decoupled else 0.0 for each in (ours, theirs)]
        size = largest(before)
        error, tolerance = abs(shrinks[0] - shrinks[1]) * size, SINGLE / 2 * size
        if not misses and tolerance < error < 2 * widest:
            return [Miss(self._measure("update", weight.name, error, tolerance, change), weight.number)]
        return misses
