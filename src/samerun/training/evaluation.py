"""Score the model on the validation data, with the same result on any number of processes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samerun.errors import ConfigError
from samerun.training.feed import Feed, changed
from samerun.training.job import Batch, Coupled, Job, Metrics, Model, Samples
from samerun.training.plan import BatchPlan, MicroBatch, cut, key
from samerun.training.process_group import ProcessGroup
from samerun.training.replica import Replica
from samerun.training.step import as_sum, as_tuple

_SMALLEST_BATCH = 16
"""Evaluation has no backward pass, so a smaller micro-batch is doubled, up to this size."""


@dataclass(frozen=True)
class Scores:
    values: dict[str, float]
    doubts: tuple[str, ...]


def beats(ours: Mapping[str, float], theirs: Mapping[str, float], name: str) -> bool:
    if math.isnan(ours[name]) or math.isnan(theirs[name]):
        return not math.isnan(ours[name])
    return ours[name] < theirs[name] if "loss" in name else ours[name] > theirs[name]


def deciding_metric(scores: Mapping[str, float], best_by: str | None) -> str:
    if best_by is not None and best_by not in scores:
        raise ConfigError(f"train.best_by is {best_by!r:.80}, but the metrics are: {', '.join(scores)}.")
    return best_by or next(iter(scores))


def since_best(history: Sequence[Mapping[str, float]], name: str) -> int:
    """How many evaluations have followed the last one that beat all before it."""
    best = 0
    for index, scores in enumerate(history):
        if beats(scores, history[best], name):
            best = index
    return len(history) - 1 - best


class Evaluation:
    def __init__(
        self, job: Job, valid: Samples, plan: BatchPlan, feed: Feed, replica: Replica, group: ProcessGroup
    ) -> None:
        self._job, self._valid, self._feed, self._replica, self._group = job, valid, feed, replica, group
        self._is_tensor = feed.backend.framework.fingerprint.is_tensor
        order, size = list(range(len(valid))), max(plan.micro_batch, min(2 * plan.micro_batch, _SMALLEST_BATCH))
        if isinstance(job.loss, Coupled) and job.metrics is None:
            size = plan.batch_size  # such a loss depends on how many samples it sees, and on which
        elif (length := job.length) is not None:
            order.sort(key=lambda index: length(valid, index))
        # These seeds are the same for every step and run, so that scores differ by the weights alone.
        self._batches = [MicroBatch(part, key("valid", at) % 2**32) for at, part in enumerate(cut(order, size))]

    def _loss(self, model: Model, batch: Batch, samples: int) -> tuple[float, float]:
        loss = self._job.loss
        value = loss.loss(*as_tuple(loss.outputs(model, batch))) if isinstance(loss, Coupled) else loss(model, batch)
        total, count = as_sum(value, samples, self._is_tensor)
        return float(total.item()), count

    def _measure(self, model: Model, micro: MicroBatch) -> Any:
        batch, tensors = self._feed.batch(self._valid, micro), self._feed.backend.tensors
        with self._feed.precision(), self._feed.backend.runtime.without_gradients():
            if self._job.metrics is None:
                return self._loss(model, batch, len(micro.samples))
            measured = self._job.metrics.measure(model, batch)
        return changed(measured, self._is_tensor, lambda tensor: _widened(tensors.to_numpy(tensor)))

    def run(self, interrupted: Callable[[], bool]) -> Scores | None:
        """The model's scores, or None if any process was interrupted."""
        ours, group = {}, self._group
        with self._replica.finished() as model:
            for index in range(group.rank, len(self._batches), group.size):
                if not interrupted():
                    ours[index] = self._measure(model, self._batches[index])
        merged = {index: result for theirs in group.all_gather(ours) for index, result in theirs.items()}
        if len(merged) < len(self._batches):
            return None
        results = [merged[index] for index in range(len(merged))]
        return group.on_rank_zero(lambda: _summarize(self._job.metrics, results))


def _widened(array: Any) -> Any:
    return array.astype("float32") if array.dtype.name.endswith("float16") else array.copy()


def _summarize(metrics: Metrics | None, results: list[Any]) -> Scores:
    if metrics is None:
        total, count = map(sum, zip(*results, strict=True))
        return Scores({"loss": total / count if count else math.nan}, ())
    values = {name: float(value) for name, value in metrics.summarize(results).items()}
    return Scores(values, tuple(metrics.doubts(results)) if metrics.doubts else ())
