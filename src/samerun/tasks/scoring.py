"""Metrics of the text tasks, with their baselines, and the doubts that should go with a score."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy
import torch
import xxhash
from numpy.typing import NDArray

from samerun.data.source import excerpt
from samerun.training.job import Metrics

Array = NDArray[Any]
Measure = Callable[[Any, Any], Sequence[torch.Tensor]]

_ANCHORS_AT_ONCE = 256


def key_of(ids: Array) -> int:
    """A hash that is equal for texts that the model sees as equal. It fits a signed 64-bit tensor."""
    return xxhash.xxh3_64_intdigest(ids.tobytes()) >> 1


def overlap(train: Iterable[Hashable], valid: Iterable[Sequence[Hashable]], what: str = "rows") -> list[str]:
    """A warning, if all the keys of some validation row are among the training data's."""
    rows = collections.Counter(map(frozenset, valid))
    seen = {key for row in rows for key in row}.intersection(train)
    if not (shared := sum(count for row, count in rows.items() if row <= seen)):
        return []
    return [
        f"the validation data overlaps the training data in {shared:,} of its {rows.total():,} {what} "
        f"({shared / rows.total():.1%}), so its scores may be too high"
    ]


def joined(results: Sequence[Sequence[Array]]) -> list[Array]:
    return [numpy.concatenate(parts) for parts in zip(*results, strict=True)]


def _class_scores(logits: Array, labels: Array) -> dict[str, float]:
    from sklearn import metrics  # type: ignore[import-untyped]

    answers = logits.argmax(1)
    scores = {"accuracy": (answers == labels).mean(), "macro_f1": metrics.f1_score(labels, answers, average="macro")}
    if logits.shape[1] == 2:
        defined = len(set(labels)) == 2 and numpy.isfinite(logits).all()
        scores["auc"] = metrics.roc_auc_score(labels, logits[:, 1] - logits[:, 0]) if defined else math.nan
    return scores


def of_classes(measure: Measure, names: Sequence[str], labels: Array, warnings: Sequence[str]) -> Metrics:
    """`measure` returns logits and labels. `labels` are the validation data's.

    The baseline always answers the commonest of those, and no other constant answer is more accurate.
    """
    counts = numpy.bincount(labels, minlength=len(names))
    share, present = float(counts.max() / len(labels)), int(numpy.count_nonzero(counts))
    baseline = {"accuracy": share, "macro_f1": 2 * share / (1 + share) / present}
    if len(names) == 2:
        baseline["auc"] = 0.5

    def doubts(results: list[Any]) -> list[str]:
        answers = numpy.unique(joined(results)[0].argmax(1))
        if present == 1:
            return [*warnings, f"every validation row has the label {excerpt(names[labels[0]])}, so scores say little"]
        if len(answers) == 1:
            return [*warnings, f"the model predicts one class, {excerpt(names[answers[0]])}, for every validation row"]
        return list(warnings)

    return Metrics(measure, lambda results: _class_scores(*joined(results)), baseline, doubts)


def _correlations(results: list[Any]) -> dict[str, float]:
    from scipy import stats  # type: ignore[import-untyped]

    cosines, scores = joined(results)
    if not (numpy.ptp(cosines) > 0 and numpy.ptp(scores) > 0):
        return {"spearman": math.nan, "pearson": math.nan}
    return {"spearman": stats.spearmanr(cosines, scores).statistic, "pearson": numpy.corrcoef(cosines, scores)[0, 1]}


def of_similarities(measure: Measure, warnings: Sequence[str]) -> Metrics:
    """`measure` returns cosines and scores. The baseline is the untuned encoder."""

    def doubts(results: list[Any]) -> list[str]:
        cosines, scores = joined(results)
        if numpy.ptp(scores) == 0:
            return [*warnings, "every validation pair has the same score, so there is no correlation to measure"]
        if numpy.ptp(cosines) < 1e-4:
            return [*warnings, "the model gives every validation pair the same similarity. Try a lower optimizer.lr"]
        return list(warnings)

    return Metrics(measure, _correlations, doubts=doubts)


def _retrieval(results: list[Any]) -> dict[str, float]:
    anchors, positives, negatives, anchor_keys, positive_keys, negative_keys = joined(results)
    candidates, keys = numpy.concatenate([positives, negatives]), numpy.concatenate([positive_keys, negative_keys])
    matches, right = set(zip(anchor_keys, positive_keys, strict=True)), 0
    for start in range(0, len(anchors), _ANCHORS_AT_ONCE):
        part = slice(start, start + _ANCHORS_AT_ONCE)
        itself = (anchor_keys[part, None] == keys) & (positive_keys[part, None] != keys)
        nearest = numpy.where(itself, -math.inf, anchors[part] @ candidates.T).argmax(1)
        right += sum(found in matches for found in zip(anchor_keys[part], keys[nearest], strict=True))
    return {"accuracy": right / len(anchors)}


def of_retrieval(measure: Measure, warnings: Sequence[str]) -> Metrics:
    """The share of anchors whose nearest candidate, in all the validation data, is a positive of theirs.

    `measure` returns unit vectors of anchors, positives and negatives, and then the keys of each.
    """
    return Metrics(measure, _retrieval, doubts=lambda _: warnings)
