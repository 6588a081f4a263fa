"""Validation rows that were trained on.

An evaluation of the training set itself is right, so a leak is a set of which some rows were trained on and others not.
"""

from __future__ import annotations

from collections import Counter

from samerun.callsite import Site
from samerun.findings import Kind, Stage
from samerun.patching import override
from samerun.probe.audit.calls import Batch, Check, Loader, Model
from samerun.probe.audit.context import ENOUGH
from samerun.record.audit import Mistake

_LEAST_SHARE = 0.05
"""Of the validation rows. Real data has a few duplicates."""
_NEARLY_ALL = 0.9


class LeakedRows(Check):
    @override
    def run_ended(self) -> None:
        sets: dict[tuple[Model, object], tuple[Site | None, list[Batch]]] = {}
        for caller in self.calls.evaluations():
            for batch in caller.batches:
                if batch.step and batch.rows:
                    sets.setdefault((caller.model, batch.loader or caller), (caller.site, []))[1].append(batch)
        found = [
            self._judge(model, site, batches, isinstance(key, Loader)) for (model, key), (site, batches) in sets.items()
        ]
        certain = [each for each in found if each is not None and not each.maybe_meant]
        # Evaluating the training set is worth a note only where nothing else is evaluated.
        for mistake in certain[:1] or (found[:1] if all(found) else ()):
            if mistake is not None:
                self.audit.report(mistake)

    def _judge(self, model: Model, site: Site | None, batches: list[Batch], is_one_set: bool) -> Mistake | None:
        """Without a loader, one line may evaluate the training set and then the validation set."""
        trainers = [each for each in self.calls.training() if each.model is model and each.varied]
        trained: Counter[int] = Counter()
        trained_at: dict[int, int] = {}
        for batch in (batch for caller in trainers for batch in caller.batches):
            trained.update(batch.rows)
            for row in batch.rows:
                trained_at[row] = min(batch.step, trained_at.get(row, batch.step))
        evaluated_at = {row: batch.step for batch in reversed(batches) for row in batch.rows}
        occasions = Counter(row for step in {each.step for each in batches} for row in _rows_at(batches, step))
        shared = evaluated_at.keys() & trained.keys()
        # Pseudo-labels and an agent's moves are evaluated first, and trained on afterwards.
        leaked = {row for row in shared if trained_at[row] < evaluated_at[row]}
        is_fixed = len({each.step for each in batches}) == 1 or 2 * sum(n > 1 for n in occasions.values()) > len(
            occasions
        )
        if not is_fixed or len(leaked) < max(ENOUGH, _LEAST_SHARE * len(evaluated_at)):
            return None
        share, step = len(shared) / len(evaluated_at), min(evaluated_at.values())
        message = f"{len(shared):,} of the {len(evaluated_at):,} samples that are evaluated here were trained on."
        if share == 1:
            fix = "if this is meant as a validation, give it the held-out samples"
            return Mistake(Kind.DATA_LEAK, Stage.EVALUATION, site, message, fix, step, maybe_meant=True)
        # The share of the training set that has not come up yet is about that of the draws that came up only once.
        has_seen_all = any(each.trains and each.epochs for each in self.calls.loaders.values())
        unseen = 0 if has_seen_all else sum(count == 1 for count in trained.values()) / trained.total()
        is_mixed = is_one_set or any(0 < len(shared.intersection(each.rows)) < len(set(each.rows)) for each in batches)
        if not is_mixed or len(shared) >= _NEARLY_ALL * len(trained) or share >= _NEARLY_ALL * (1 - unseen):
            return None
        fix = "split the data once, before any oversampling or augmentation, and drop duplicates"
        return Mistake(Kind.DATA_LEAK, Stage.EVALUATION, site, message, fix, step)


def _rows_at(batches: list[Batch], step: int) -> set[int]:
    return {row for batch in batches if batch.step == step for row in batch.rows}
