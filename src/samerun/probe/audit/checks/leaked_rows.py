"""Validation rows that were trained on.

To evaluate the training set beside the validation set is right. So a leak is a set of which some rows were trained on
and others not, or a small part of the training set that is all that is ever evaluated.
"""

from __future__ import annotations

import bisect
import weakref
from collections import Counter
from dataclasses import dataclass, field

import numpy

from samerun.callsite import Site
from samerun.findings import Kind, Stage
from samerun.frameworks.audit import Array
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.audit import rows
from samerun.probe.audit.calls import Batch, Caller, Check, Model
from samerun.probe.audit.context import ENOUGH, is_similar
from samerun.record.audit import Mistake

_SAMPLED_VALUES = 128
_LEAST_SHARE = 0.05
"""Of the validation rows. Real data has a few duplicates."""
_NEARLY_ALL = 0.9
_LATE_ARRIVALS = 0.01
"""With more draws than these that are new in the last third of training, the training set is not yet known."""
_FEWEST_ROWS_OF_A_SPLIT, _SHARES_OF_A_SPLIT = 16, (0.08, 0.5)


@dataclass
class _EvaluatedSet:
    """What one loader gives to a model's evaluations, or, without a loader, what one caller is given."""

    model: Model
    site: Site | None
    training: int
    """How often the model had started anew."""
    batches: list[Batch] = field(default_factory=list)

    def is_fixed(self) -> bool:
        occasions = {(batch.step, row) for batch in self.batches for row in batch.rows}
        counts = Counter(row for _, row in occasions)
        return len({step for step, _ in occasions}) == 1 or 2 * sum(n > 1 for n in counts.values()) > len(counts)

    def mixes(self, trained: set[int]) -> bool:
        """Without a loader, one line may evaluate a part of the training set, and then the validation set."""
        if self.batches[0].loader is not None:
            return True
        return any(0 < len(trained.intersection(batch.rows)) < len(set(batch.rows)) for batch in self.batches)


@dataclass
class _History:
    """One model may be trained several times, as for folds. Values sampled from its last matrix show when."""

    first: Array
    after_training: Array | None = None
    """As an evaluation found them, if no training has followed."""
    restarts: list[int] = field(default_factory=list)
    """The steps before which the weights were drawn anew, or set back to the first ones."""


class LeakedRows(Check):
    @override
    def begin(self) -> None:
        self._histories: dict[Model, _History] = {}
        self._matrices: dict[Model, weakref.ref[Tensor]] = {}

    def _sample(self, model: Model) -> Array | None:
        audit = self.audit
        if (matrix := self._matrices[model]() if model in self._matrices else None) is None:
            weights = filter(audit.state.is_trainable, audit.tensors(audit.weights(model.reference())))
            if not (matrices := [each for each in weights if len(each.shape) > 1]):
                return None
            self._matrices[model] = weakref.ref(matrix := matrices[-1])
        return audit.adapter.array(matrix, _SAMPLED_VALUES)

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if (caller := self.calls.current) is None:
            return
        model, history = caller.model, self._histories.get(caller.model)
        if history is None:
            is_new = caller.calls == 1 and not self.audit.is_sharded(model.reference())
            if is_new and (values := self._sample(model)) is not None:
                self._histories[model] = _History(values)
        elif not caller.trains and history.after_training is None and model.updates:
            history.after_training = self._sample(model)
        elif caller.trains and (before := history.after_training) is not None:
            history.after_training = None
            if (now := self._sample(model)) is None or numpy.array_equal(now, before):
                return
            if numpy.array_equal(now, history.first) or not is_similar(before, now):
                history.restarts.append(self.audit.step)

    def _restarts(self, model: Model) -> list[int]:
        return self._histories[model].restarts if model in self._histories else []

    @override
    def run_ended(self) -> None:
        sets: dict[object, _EvaluatedSet] = {}
        for caller in self.calls.evaluations():
            for batch in (each for each in caller.batches if each.step and each.rows):
                training = bisect.bisect_left(self._restarts(caller.model), batch.step)
                key = caller.model, training, batch.loader or caller
                sets.setdefault(key, _EvaluatedSet(caller.model, caller.site, training)).batches.append(batch)
        trained = self.calls.trained_rows()
        holds_out = any(not trained.issuperset(batch.rows) for each in sets.values() for batch in each.batches)
        found = [mistake for each in sets.values() if (mistake := self._judge(each, holds_out)) is not None]
        if found:
            self.audit.report(min(found, key=lambda mistake: mistake.maybe_meant))

    def _least_share_trained(self, batches: list[Batch], counts: Counter[int]) -> float:
        """Of any part of the training set, at least this share has been trained on."""
        draws = [row for batch in batches for row in batch.rows]
        late_arrivals = len(counts) - len(set(draws[: 2 * len(draws) // 3]))
        is_one_whole_epoch = max(counts.values()) == 1 and (self.calls.epochs or self.audit.finished)
        if is_one_whole_epoch or late_arrivals <= _LATE_ARRIVALS * len(draws):
            return _NEARLY_ALL
        # The share that has not come up yet is about that of the draws that came up only once.
        return (1 - sum(count == 1 for count in counts.values()) / len(draws)) / 2

    def _judge(self, evaluated: _EvaluatedSet, holds_out: bool) -> Mistake | None:
        trainers: list[Caller] = [each for each in self.calls.training() if each.model is evaluated.model]
        batches = sorted((batch for each in trainers if each.varied for batch in each.batches), key=lambda b: b.step)
        restarts = self._restarts(evaluated.model)
        batches = [each for each in batches if bisect.bisect_right(restarts, each.step) == evaluated.training]
        counts = Counter(row for batch in batches for row in batch.rows)
        trained_at = {row: batch.step for batch in reversed(batches) for row in batch.rows}
        evaluated_at = {row: batch.step for batch in reversed(evaluated.batches) for row in batch.rows}
        shared = evaluated_at.keys() & counts.keys()
        # Pseudo-labels and an agent's moves are evaluated first, and trained on afterwards.
        leaked = sum(trained_at[row] < evaluated_at[row] for row in shared)
        if leaked < max(ENOUGH, _LEAST_SHARE * len(evaluated_at)) or not evaluated.is_fixed():
            return None
        maybe_meant = any(rows.is_formulaic(each.first_tokens) for each in trainers)
        message = f"{len(shared):,} of the {len(evaluated_at):,} samples that are evaluated here were trained on."
        if len(shared) == len(evaluated_at):
            if holds_out:
                return None
            least, most = (share * len(counts) for share in _SHARES_OF_A_SPLIT)
            is_a_batch = any(shared == set(batch.rows) for batch in batches)
            maybe_meant |= is_a_batch or not max(least, _FEWEST_ROWS_OF_A_SPLIT) <= len(shared) <= most
            message, fix = f"{message} No other samples are evaluated.", "keep the validation samples out of training"
        else:
            could_be_training_set = len(shared) >= len(evaluated_at) * self._least_share_trained(batches, counts)
            if could_be_training_set or len(shared) >= _NEARLY_ALL * len(counts) or not evaluated.mixes(shared):
                return None
            fix = "split the data once, before any oversampling or augmentation, and drop duplicates"
        step = min(evaluated_at.values())
        return Mistake(Kind.DATA_LEAK, Stage.EVALUATION, evaluated.site, message, fix, step, maybe_meant=maybe_meant)
