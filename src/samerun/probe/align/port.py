"""The port: at every step it starts from the reference's weights, and is measured against the reference.

The twin is the reference's own script run as a port, with its values slightly disturbed. It shows how far rounding
alone moves the results.
"""

from __future__ import annotations

import math
from typing import NoReturn

import numpy

from samerun.findings import Stage
from samerun.frameworks.align import Op
from samerun.frameworks.protocols import Tensor
from samerun.probe.align.comparison import StepComparison
from samerun.probe.align.graph import Tag
from samerun.probe.align.layers import Layers
from samerun.probe.align.pairing import Pairing, compose
from samerun.probe.align.side import Side
from samerun.probe.align.tolerances import SINGLE, Tolerances, disturbed
from samerun.probe.align.weights import LiveWeight
from samerun.record.align import batches, mapping
from samerun.record.align.measures import Measure
from samerun.record.align.outcome import InitialWeight, Miss, Outcome
from samerun.record.align.sketches import Array, gap
from samerun.record.align.step_files import largest
from samerun.record.align.steps import AlignStep, Batch, WeightRole, WeightUse

_EXACT = (
    "max", "min", "relu", "where", "masked_fill", "clamp", "clip", "round", "floor", "ceil", "sign", "sort", "topk",
)  # fmt: skip
"""The twin leaves the results of these ops alone: they round nothing, and scripts test them for equality."""


class Port:
    """The `SideRole` of a `Side`."""

    def __init__(self, side: Side) -> None:
        self._side, self._plan, self._step_files = side, side.plan, side.step_files
        self._weights, self._objects, self._adapter = side.weights, side.objects, side.adapter
        self._session, self._framework = side.tracker.session, side.tracker.framework
        self._twin = self._plan.side == "twin"
        self._outcome, self._pairing = Outcome(), Pairing(self._plan.choices, self._plan.mapping)
        self._tolerances = Tolerances({} if self._twin else self._step_files.read_outcome("twin").noise)
        self._comparison, self._counterparts = StepComparison(self._outcome, self._tolerances), batches.Counterparts()
        self._uncovered: dict[int, float] = {}
        self._before: dict[int, Array] = {}
        """The weights as the update found them, and the statistics as the step did."""
        self._measured: list[tuple[Miss, int]] | None = None
        self._judged = self._overwritten = False
        self._ref = AlignStep(0, "")
        self._await(0)

    def _await(self, index: int) -> None:
        while (ref := self._step_files.read(index)) is None and not self._step_files.ended.exists():
            self._session.wait()
        if (ref := ref or self._step_files.read(index)) is None:
            self._side.over = True
            return
        self._ref, self._arrays = ref, self._step_files.arrays(index)
        self._layers = Layers(ref, self._arrays)
        self._tolerances.epsilon = max(SINGLE, ref.epsilon)
        self._pairing.offer(ref)
        self._counterparts.add(ref.batches)

    def _values(self, held: LiveWeight) -> Array:
        values = self._adapter.read(held.tensor)
        assert values is not None  # it was found by its memory
        return values

    def _assign(self, held: LiveWeight, values: Array) -> None:
        if held.statistic:
            self._before[held.number] = values.copy()
        elif self._twin:
            values = disturbed(values, self._adapter.epsilon(held.tensor), held.number)
        self._adapter.write(held.tensor, values)

    def _initial(self, held: LiveWeight) -> Array:
        stored = self._ref.initial
        return compose(
            self._pairing.pairs[held.number],
            lambda n: self._arrays.get(stored[n]) if n in stored else None,
            self._values(held),
        )

    def use(self, held: LiveWeight, use: WeightUse) -> None:
        try:
            paired = self._pairing.pair(self._weights.describe(held), use)
        except mapping.MappingError as error:
            self._side.refuse(str(error))
        if paired:
            own, ref = self._values(held), self._initial(held)
            equal = bool(gap(own, ref).max() <= 1e-5 * largest(ref))
            self._outcome.starts.setdefault(held.name, InitialWeight(float(own.std()), float(ref.std()), equal))
            self._assign(held, ref)

    def weights_written(self) -> None:
        self._overwritten = True

    def entering(self) -> None:
        """A script may try its model out, and only then initialise or load it."""
        if self._overwritten and self._side.step.index == 0 and not self._side.step.losses:
            for held in (self._weights.held[number] for number in self._pairing.pairs):
                if not held.statistic:
                    self._assign(held, self._initial(held))
        self._overwritten = False

    def keep_batch(self, tensor: Tensor, batch: Batch) -> Tensor:
        if self._twin or (theirs := self._counterparts.take(batch)) is None:
            return tensor
        if batches.label(batch) in self._plan.unfed:
            return tensor
        self._outcome.batches.append((batch, theirs))
        if not self._plan.feed or self._framework.state.is_trainable(tensor):
            return tensor
        own, ref = (
            self._step_files.batches(self._plan.side).get(batch.values),
            self._step_files.batches("ref").get(theirs.values),
        )
        return self._adapter.like(batches.laid_out(ref, own), tensor)

    def computed(self, tag: Tag, tensor: Tensor, values: Array, op: Op) -> Array:
        node, given = tag.node, values
        for use in node.uses:
            if use.role is WeightRole.VARIANCE and op.momentum and use.weight in tag.kept:
                after = self._values(self._weights.held[use.weight])
                count, biased = values.size // after.size, self._adapter.BIASED_RUNNING_VARIANCE
                self._comparison.variances.add(
                    use.weight, tag.kept[use.weight], after, op.momentum, count, biased=biased
                )
        if self._side.graph.is_layer(tag):
            values = self._follow_layer(tag, values)
        elif self._twin and not op.moves and not any(word in op.name for word in _EXACT):
            values = disturbed(values, tag.epsilon, node.number)
        if values is not given:
            self._adapter.write(tensor, values)
        return values

    def _follow_layer(self, tag: Tag, values: Array) -> Array:
        """Measure a layer's output, and replace the values that agree by the reference's.

        So errors do not grow from layer to layer, and both sides take the same branch of a ReLU or a maximum.
        """
        node, (low, high) = tag.node, tag.node.uses[-1].rows
        pair = self._pairing.pairs.get(node.uses[-1].weight)
        pieces = [piece for piece in pair.pieces if low <= piece.rows[0] < high] if pair else []
        if (found := self._layers.counterpart(pieces, values)) is None or found.node.output is None:
            return values
        scale, errors = found.node.output.scale, gap(values, found.values).reshape(values.shape)
        self._tolerances.epsilon = max(self._tolerances.epsilon, tag.epsilon)
        terms = values.size // (high - low) if "norm" in node.op and "layer" not in node.op else 0
        tolerance, error = self._tolerances.output(pieces[0].ref, scale, terms), float(errors.max())
        name = self._weights.held[node.uses[0].weight].name
        name = node.module if node.layer and node.module else name
        node.measure = Measure(Stage.FORWARD, "output", name, self._side.step.index, error, tolerance, scale)
        node.counterpart, node.error = found.node.number, error / (scale or 1.0)
        node.differs = error > (max(tolerance, 1e-3 * scale) if self._twin else tolerance)
        return numpy.where(errors <= tolerance, found.values, values) if node.differs else found.values

    def traced(self, tags: list[Tag]) -> None:
        self._comparison.begin(self._side.step, self._ref, self._arrays)
        for tag in tags:
            if tag.node.measure is not None and tag.node.counterpart in self._ref.nodes:
                self._comparison.keep(tag.node.measure, self._ref.nodes[tag.node.counterpart].uses[-1].weight)

    def differentiated(self) -> None:
        """If the gradients agree, the reference's take their place, and clipping and the update are judged on those."""
        self._measured, theirs = [], {}
        for number, pair in self._pairing.pairs.items():
            if number in self._side.step.weights and any(piece.ref in self._ref.update_rules for piece in pair.pieces):
                own = self._objects.gradient(self._weights.held[number].tensor)
                miss, theirs[number] = self._comparison.gradient(self._side.step.weights[number], pair, own)
                self._measured.append((miss, pair.pieces[0].ref))
        # By the time of the update, a scaler has unscaled these, and clipping may have shrunk them.
        gradients = ((n, self._objects.gradient(self._weights.held[n].tensor)) for n in self._not_covered())
        self._uncovered = {number: largest(gradient) for number, gradient in gradients if gradient is not None}
        last = len(self._side.step.losses) >= len(self._ref.losses)
        if last if self._twin else all(miss.measure.excess <= 1 for miss, _ in self._measured):
            for number, values in theirs.items():
                self._objects.put_gradient(self._weights.held[number].tensor, values)

    def before_update(self) -> None:
        if self._judged:  # a further optimizer of the same step
            return
        self._judged = True
        self._pairing.keep_only(set(self._side.step.weights))
        self._comparison.begin(self._side.step, self._ref, self._arrays)
        if self._measured is None:
            self.differentiated()
        self._outcome.losses.append(self._side.step.loss)
        self._outcome.ref_losses.append(self._ref.loss)
        self._list_unpaired()
        misses = self._comparison.loss() + [
            miss for miss, ref in self._measured or () if self._comparison.keep(miss.measure, ref)
        ]
        if misses and not self._twin:
            self._stop(misses)
        for number in self._side.step.weights if not self._twin else ():
            if not (held := self._weights.held[number]).statistic:
                self._before[number] = self._values(held).copy()

    def _not_covered(self) -> list[int]:
        """The weights of which the pairs leave some part out."""
        pairs = self._pairing.pairs
        rows = {number: sum(p.rows[1] - p.rows[0] for p in pair.pieces) for number, pair in pairs.items()}
        return [
            number
            for number, weight in self._side.step.weights.items()
            if rows.get(number, 0) < math.prod(weight.shape)
        ]

    def _list_unpaired(self) -> None:
        pairs, negligible = self._pairing.pairs, self._tolerances.negligible(self._comparison.largest_gradient)
        for number in self._not_covered():
            if self._uncovered.get(number, 0) > negligible / 10:
                self._outcome.unpaired[number] = self._side.step.weights[number]
        covered: dict[int, set[tuple[int, int]]] = {}
        for piece in (piece for pair in pairs.values() for piece in pair.pieces):
            covered.setdefault(piece.ref, set()).add(piece.ref_rows)
        for number, stored in self._ref.gradients.items():
            if sum(high - low for low, high in covered.get(number, ())) < math.prod(stored.shape):
                left = self._arrays.get(stored)
                for low, high in covered.get(number, ()) if left.ndim == 1 else ():
                    left[low:high] = 0
                if largest(left) > negligible / 10:
                    self._outcome.ref_unpaired[number] = self._ref.weights[number]

    def _note_clipping(self) -> None:
        step, ref, applied = self._side.step, self._ref, dict[int, float]()
        for number, pair in self._pairing.pairs.items():
            if len(pair.pieces) == 1 and number in step.applied:
                applied[pair.pieces[0].ref] = math.hypot(applied.get(pair.pieces[0].ref, 0.0), step.applied[number])
        for number, pair in self._pairing.pairs.items():
            theirs = {piece.ref for piece in pair.pieces}
            if self._outcome.clipped is None and number in step.applied and theirs <= set(ref.applied):
                own = applied.get(min(theirs), 0.0) if len(theirs) == 1 else step.applied[number]
                if not math.isclose(own, other := math.hypot(*(ref.applied[each] for each in theirs)), rel_tol=1e-4):
                    self._outcome.clipped = step.index, number, own, other

    def close(self) -> None:
        misses: list[Miss] = []
        self._note_clipping()
        for number, weight in self._side.step.weights.items():
            held, pair = self._weights.held[number], self._pairing.pairs.get(number)
            own = self._values(held)
            before = self._before.get(number, own)
            if pair is None:
                if number not in self._outcome.unpaired and not held.statistic:
                    self._adapter.write(held.tensor, before)  # Adam would blow its gradient's noise up to whole steps
                continue
            ref = compose(pair, self._comparison.fetch(self._ref.after), before)
            if held.statistic:
                misses += self._comparison.statistic(weight, own, ref)
            elif not self._twin:
                misses += self._comparison.update(weight, pair, before, own, ref, self._adapter.epsilon(held.tensor))
                del self._before[number]
            if ref is not own:
                self._assign(held, ref)
        misses += self._comparison.buffers(self._weights.changed_buffers(self._side.step.weights))
        if misses and not self._twin:
            self._stop(sorted(misses, key=lambda miss: miss.measure.stage is Stage.UPDATE))
        self._outcome.steps += 1
        self._write_outcome()
        self._measured, self._judged = None, False
        if self._plan.consume:
            self._arrays.path.unlink(missing_ok=True)
        if self._side.step.index + 1 < self._plan.steps:
            self._await(self._side.step.index + 1)

    def _write_outcome(self) -> None:
        outcome, pairs = self._outcome, self._pairing.pairs
        if outcome.misses or outcome.step is None:
            outcome.step, outcome.ref_step = self._side.step, self._ref
        outcome.first = outcome.first or (self._side.step, self._ref)
        outcome.ambiguities = self._pairing.ambiguities
        outcome.pieces = {number: pair.pieces for number, pair in pairs.items()}
        outcome.pairs = {
            self._weights.held[number].name: mapping.spell(pair.pieces, pair.transposed, self._ref.weights)
            for number, pair in pairs.items()
        }
        self._step_files.write_outcome(self._plan.side, outcome)

    def _stop(self, misses: list[Miss]) -> NoReturn:
        self._outcome.misses = misses
        self._write_outcome()
        self._side.tracker.stream.open()
        self._session.halt(differed=True)

    def went_on(self) -> None:
        if self._side.step.index < self._plan.steps:
            self._outcome.went_on = True
            self._step_files.write_outcome(self._plan.side, self._outcome)
