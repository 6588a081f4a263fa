"""Tell batches that are only shuffled differently from batches that are prepared differently."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

from samerun.callsite import Site
from samerun.findings import Stage
from samerun.record.align import batches
from samerun.record.align.measures import Measure
from samerun.record.align.sketches import Array, sketch
from samerun.record.align.step_files import Arrays, largest
from samerun.record.align.steps import Batch

_CLOSE = 1e-5
"""About a hundred units in the last place of a float32: what a few operations of preprocessing may round."""
_DISTINCT = 0.5
"""A tensor tells samples apart if most of a batch's rows are distinct."""
_LEAST_SAMPLES = 16
_BEYOND_CHANCE = 8.0
"""Student's t that 16 samples of one data set pass about once in a million times. More samples pass it less often."""
_CORRELATED = _BEYOND_CHANCE / math.hypot(_BEYOND_CHANCE, math.sqrt(_LEAST_SAMPLES - 2))
"""The correlation that has this t."""
_TELLING_ROWS = 6
"""So many rows that stand out among 16 fall into the same places once in 8,008 orders."""


Pairs = list[tuple[Batch, Batch]]


class BatchDifference(NamedTuple):
    batch: Batch
    ref_site: Site | None
    own: Array
    ref: Array
    reason: str

    def describe(self) -> tuple[str, str]:
        return sketch(self.own).describe(), sketch(self.ref).describe()

    def measure(self) -> Measure:
        scale, error = largest(self.ref), math.inf
        if self.own.shape == self.ref.shape:
            error = float(numpy.nan_to_num(numpy.abs(self.own.astype(float) - self.ref), nan=math.inf).max())
        tolerance = _CLOSE * scale if self.ref.dtype.kind == "f" else 0.0
        return Measure(Stage.DATA, "batch", "batch", self.batch.step, error, tolerance, scale)


class Shuffle(NamedTuple):
    shared: int
    """How many of the port's samples were found among the reference's, and are equal."""
    samples: int

    def note(self) -> str:
        fed = "The two take their samples in another order, so the port was fed the reference's batches."
        if self.shared:
            return f"{fed} {self.shared} of its own {self.samples} samples were among them, and are equal."
        return f"{fed} They share no sample, so a slight difference in preprocessing would not show. More --steps may."


def _equal(own: Array, ref: Array) -> bool:
    if own.shape != ref.shape:
        return False
    scale = float(numpy.abs(numpy.nan_to_num(ref.astype(float))).max(initial=0))
    return bool(numpy.allclose(own, ref, rtol=0, atol=_CLOSE * scale if ref.dtype.kind == "f" else 0, equal_nan=True))


def _keys(parts: list[Array]) -> Array:
    """A number per row, the same however far a row of token ids is padded."""
    rows = [numpy.nan_to_num(part.reshape(len(part), -1).astype(float), posinf=0, neginf=0) for part in parts]
    padding = 0.0
    if parts[0].dtype.kind != "f" and rows[0].shape[1] > 1:
        padding = Counter(numpy.concatenate([each[:, -1] for each in rows]).tolist()).most_common(1)[0][0]
    weights = numpy.random.Generator(numpy.random.PCG64(0)).uniform(1, 2, max(each.shape[1] for each in rows))
    return numpy.concatenate([(each - padding) @ weights[: each.shape[1]] for each in rows])


@dataclass
class _Field:
    """One of the tensors of a batch, over all steps."""

    ref_site: Site | None
    batches: list[Batch] = field(default_factory=list)
    own: list[Array] = field(default_factory=list)
    ref: list[Array] = field(default_factory=list)

    def first_difference(self, reason: str = "") -> BatchDifference | None:
        triples = zip(self.batches, self.own, self.ref, strict=True)
        return next(
            (BatchDifference(at, self.ref_site, own, ref, reason) for at, own, ref in triples if not _equal(own, ref)),
            None,
        )

    def keys(self) -> tuple[Array, Array, float]:
        """The port's, the reference's, and how far two keys of one sample may lie apart."""
        keys, own = _keys(self.own + self.ref), sum(map(len, self.own))
        size = max(float(numpy.abs(numpy.nan_to_num(each.astype(float))).mean()) for each in self.ref)
        width = max(each[0].size for each in self.ref)
        return keys[:own], keys[own:], 2e-6 * size * width if self.ref[0].dtype.kind == "f" else 1e-7

    def distinct(self) -> float:
        keys = _keys(self.ref[:1])
        return len(numpy.unique(keys)) / len(keys) if len(keys) > 1 else 0.0

    def origins(self) -> Array:
        """For each of the port's rows, one of the reference's that equals it, or -1."""
        own, ref, near = self.keys()
        order = numpy.argsort(ref)
        found = order[numpy.searchsorted(ref[order], own - near).clip(max=len(ref) - 1)]
        return numpy.where(numpy.abs(ref[found] - own) <= near, found, -1)

    def is_constant(self, steps: int) -> bool:
        """It is the same at every step, and no data set in another order: the weights of classes, or positions."""
        fixed = (len(self.own) == 1 and steps > 2) or (
            len(self.own) > 1 and all(_equal(self.own[0], each) for each in self.own)
        )
        return fixed and not (len(self.own[0]) >= _LEAST_SAMPLES and (self.origins() >= 0).mean() > 0.5)

    def resembles(self) -> bool:
        """Row by row the two go together, far beyond what two samples have in common."""
        pairs = [(own, ref) for own, ref in zip(self.own, self.ref, strict=True) if own.shape == ref.shape]
        own, ref = (
            numpy.concatenate([(each - each.mean(0)).reshape(-1) for each in side] or [numpy.zeros(1)])
            for side in ([each for each, _ in pairs], [each for _, each in pairs])
        )
        rows = sum(len(each) for each, _ in pairs)
        return rows >= _LEAST_SAMPLES and float(own @ ref) > _CORRELATED * math.sqrt(
            float(own @ own) * float(ref @ ref)
        )

    def is_shifted(self) -> bool:
        for moment in (1, 2):
            own, ref = (
                numpy.concatenate([(each.reshape(len(each), -1).astype(float) ** moment).mean(1) for each in side])
                for side in (self.own, self.ref)
            )
            spread = math.sqrt(own.var() / len(own) + ref.var() / len(ref))
            rounding = 2 * moment * _CLOSE * abs(ref.mean())
            if (
                len(own) + len(ref) >= _LEAST_SAMPLES
                and abs(own.mean() - ref.mean()) > _BEYOND_CHANCE * spread + rounding
            ):
                return True
        return False


def _fields(pairs: Pairs, own: Arrays, ref: Arrays) -> list[_Field]:
    fields: dict[tuple[object, ...], _Field] = {}
    turns: Counter[tuple[object, ...]] = Counter()
    for ours, theirs in pairs:
        key = (batches.kind(ours)[::2], ours.site)
        turns[key, ours.step] += 1
        entry = fields.setdefault((*key, turns[key, ours.step]), _Field(theirs.site))
        entry.batches.append(ours)
        entry.own.append(own.get(ours.values))
        entry.ref.append(batches.laid_out(ref.get(theirs.values), entry.own[-1]))
    return list(fields.values())


def differ(pairs: Pairs, own: Arrays, ref: Arrays) -> bool:
    arrays = ((own.get(ours.values), ref.get(theirs.values)) for ours, theirs in pairs)
    return any(not _equal(ours, batches.laid_out(theirs, ours)) for ours, theirs in arrays)


def _in_same_order(fields: list[_Field], differing: _Field, start: int) -> bool:
    """Some tensor that varies from row to row goes on agreeing, as the labels do when only the inputs differ."""
    rows = len(differing.own[0])
    for each in fields:
        triples = zip(each.batches, each.own, each.ref, strict=True)
        later = [(own, ref) for batch, own, ref in triples if batch.step >= start]
        if (
            later
            and not max(rows, len(each.own[0])) % min(rows, len(each.own[0]))
            and all(_equal(*pair) for pair in later)
        ):
            # Positions or indices that are the same in every batch say nothing.
            varies = len(later) == 1 or not _equal(later[0][1], later[1][1])
            keys = _keys([ref for _, ref in later])
            if varies and len(keys) - numpy.unique(keys, return_counts=True)[1].max() >= _TELLING_ROWS:
                return True
    return False


def _exceeds_chance(count: int, trials: int, chance: float) -> bool:
    """Whether something has happened far more often than its chance in each trial explains."""
    return count > trials * chance + _BEYOND_CHANCE * math.sqrt(trials * chance * max(1 - chance, 0))


def _by_samples(fields: list[_Field]) -> BatchDifference | Shuffle | None:
    """Find the port's samples among the reference's by one tensor, and compare the others. None if none is found."""
    anchors = [(each, each.origins()) for each in fields if each.distinct() >= _DISTINCT]
    anchor, origins = max(anchors, key=lambda each: (each[1] >= 0).mean(), default=(None, numpy.zeros(0, int)))
    if anchor is None:
        return None
    found, ref_keys = origins >= 0, anchor.keys()[1]
    _, groups, counts = numpy.unique(ref_keys, return_inverse=True, return_counts=True)
    # The share of samples that the reference has met only once is the chance that a further one is new to it.
    new = max(int((counts == 1).sum()), 1) / len(ref_keys)
    # Rows that repeat within one batch are no sign that the reference has been through its data.
    if len(anchor.ref) > 1 and anchor.distinct() == 1 and _exceeds_chance(int((~found).sum()), len(found), new):
        reason = (
            f"The reference has been through its data, and {1 - found.mean():.0%} of the port's rows are not in it."
        )
        return anchor.first_difference(reason)
    if found.sum() < 3:  # the keys of one or two rows may agree by accident
        return None
    for each in fields:
        own, ref, near = each.keys()
        if each is not anchor and (len(own), len(ref)) == (len(origins), len(ref_keys)):
            # Two samples with one text may have two labels. The reference's own repeats show how often.
            firsts = numpy.unique(groups, return_index=True)[1][groups]
            ambiguous = float((numpy.abs(ref - ref[firsts]) > near).mean())
            wrong = int((numpy.abs(own[found] - ref[origins[found]]) > near).sum())
            if _exceeds_chance(wrong, int(found.sum()), 2 * ambiguous):
                return each.first_difference(f"Of {found.sum()} samples that both sides have, {wrong} differ in it.")
    return Shuffle(int(found.sum()), len(found))


def constants(pairs: Pairs, own: Arrays, ref: Arrays) -> list[Batch]:
    """The port's tensors that differ but are no batches. Feeding them would hide a fault of the model or the loss."""
    steps = max(ours.step for ours, _ in pairs) + 1
    return [each.batches[0] for each in _fields(pairs, own, ref) if each.first_difference() and each.is_constant(steps)]


def judge(pairs: Pairs, own: Arrays, ref: Arrays) -> BatchDifference | Shuffle:
    fields = _fields(pairs, own, ref)
    differences = [(each, found) for each in fields if (found := each.first_difference())]
    if not differences:
        return Shuffle(0, 0)
    differing, first = min(differences, key=lambda each: each[1].batch.step)
    if _in_same_order(fields, differing, first.batch.step):
        return first._replace(reason="The other tensors of the batch agree, so the samples come in the same order.")
    for each, found in differences:
        if found.batch.step == each.batches[0].step and each.resembles():
            return found._replace(reason="Its rows follow the reference's, so the samples come in the same order.")
    if (verdict := _by_samples(fields)) is not None:
        return verdict
    for each, found in differences:
        if each.is_shifted():
            return found._replace(reason="Over all batches its mean or spread is too far off for another order.")
    return Shuffle(0, max(sum(map(len, each.own)) for each in fields))
