"""Compare the ranks of a run: their weights should agree, and their batches should not."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from samerun.findings import Kind, Stage
from samerun.record.audit import Mistake, RankBatch, ReplicaLayout, ReplicaUpdate
from samerun.record.run import Run
from samerun.wording import counted

_FEWEST_BATCHES = 3
_NEARLY_ALWAYS = 0.9
_Pair = tuple[ReplicaUpdate, ReplicaUpdate]


def has_several(run: Run) -> bool:
    return len({batch.rank for batch in run.events(RankBatch)} | {each.rank for each in run.events(ReplicaLayout)}) > 1


def _replicas(run: Run) -> Iterator[tuple[ReplicaLayout, list[_Pair]]]:
    """Each optimizer of the lowest rank, with its updates beside those of another rank that has the same weights.

    The layout's `loaded_at` is kept only for a load that just one of the two ranks has made.
    """
    layouts = sorted(run.events(ReplicaLayout), key=lambda each: (each.optimizer, each.rank))
    updates: dict[tuple[int, int], dict[int, ReplicaUpdate]] = {}
    for update in run.events(ReplicaUpdate):
        updates.setdefault((update.optimizer, update.rank), {})[update.step] = update
    firsts: dict[int, ReplicaLayout] = {}
    for layout in layouts:
        first = firsts.setdefault(layout.optimizer, layout)
        if first is not layout and (first.names, first.sizes) == (layout.names, layout.sizes):
            ours, theirs = (updates.get((each.optimizer, each.rank), {}) for each in (first, layout))
            if pairs := [(update, theirs[step]) for step, update in ours.items() if step in theirs]:
                only_loaded_at = None if first.loaded_at == layout.loaded_at else first.loaded_at or layout.loaded_at
                yield dataclasses.replace(first, loaded_at=only_loaded_at), pairs


def _differing(pair: _Pair, among: Sequence[int]) -> list[int]:
    return [index for index in among if pair[0].weights[index] != pair[1].weights[index]]


def _shared_weights(layout: ReplicaLayout, first: _Pair) -> list[int]:
    """The weights that are evidently meant to be the same on both ranks. A rank's own shard of a layer is not."""
    ours, theirs = first
    everything = range(len(layout.names))
    alike = [
        layout.wrapped[index]
        or ours.weights[index] == theirs.weights[index]
        or 0 != ours.gradients[index] == theirs.gradients[index]
        for index in everything
    ]
    if not any(layout.wrapped) and not all(alike):
        return []
    return [index for index in everything if alike[index]]


def _drift(layout: ReplicaLayout, pairs: list[_Pair]) -> Mistake | None:
    shared = _shared_weights(layout, pairs[0])
    at = next((at for at, pair in enumerate(pairs) if _differing(pair, shared)), None)
    if at is None:
        return None
    parted = _differing(pairs[at], shared)
    index, (ours, theirs) = parted[0], pairs[max(0, at - 1)]
    stage, site = Stage.UPDATE, ours.update_at
    if at == 0:
        site, reason = layout.loaded_at or layout.built_at, "They differ before the first update."
        fix = "broadcast the weights from one rank before training, and change them on all ranks alike"
    elif ours.gradients[index] != theirs.gradients[index]:
        stage, site = Stage.BACKWARD, ours.backward_at
        if layout.wrapped[index]:
            reason = "Its gradient was not averaged, although the data-parallel wrapper holds it."
            fix = "call the wrapper, not the module in it; end each step outside no_sync(); unfreeze before wrapping"
        else:
            reason = "Its gradient was not averaged, and no data-parallel wrapper holds it."
            fix = "put it into the model before you wrap that, or all-reduce its gradient"
    elif ours.rates != theirs.rates:
        reason = f"The gradients agree, but the rates are {max(ours.rates):.6g} and {max(theirs.rates):.6g}."
        fix = "step the scheduler alike on all ranks, and give it a score that is averaged over them"
    else:
        reason = (
            "The gradients and rates agree, so the optimizer's state differs, or one rank changes the weight itself."
        )
        fix = "load and change weights and optimizer state on all ranks alike"
    others = f" and {counted(len(parted) - 1, 'other weight')}" if len(parted) > 1 else ""
    message = (
        f"{layout.names[index]}{others} came apart on ranks {ours.rank} and {theirs.rank} at step {ours.step}. {reason}"
    )
    # Local SGD lets the replicas part, and averages them now and then.
    rejoin = any(not _differing(pair, parted) for pair in pairs[at:])
    return Mistake(Kind.REPLICA_DRIFT, stage, site, message, fix, ours.step, layout.names[index], rejoin)


def drift(run: Run) -> list[Mistake]:
    found = [mistake for layout, pairs in _replicas(run) if (mistake := _drift(layout, pairs)) is not None]
    return sorted(found, key=lambda mistake: (mistake.maybe_meant, mistake.step))[:1]


def same_batches(run: Run) -> list[Mistake]:
    # The ranks that share out one model rightly get the same batch.
    if not any(_shared_weights(layout, pairs[0]) for layout, pairs in _replicas(run)):
        return []
    by_rank: dict[int, dict[int, RankBatch]] = {}
    for batch in run.events(RankBatch):
        by_rank.setdefault(batch.rank, {})[batch.step] = batch
    ranks = sorted(by_rank)
    for other in ranks[1:]:
        pairs = [(ours, by_rank[other][step]) for step, ours in by_rank[ranks[0]].items() if step in by_rank[other]]
        if pairs and (mistake := _repeated(pairs)) is not None:
            return [mistake]
    return []


def _repeated(pairs: list[tuple[RankBatch, RankBatch]]) -> Mistake | None:
    first, other = pairs[0]
    pairs = [pair for pair in pairs if len(pair[0].digests) == len(pair[1].digests) == len(first.digests)]
    changing = [
        at for at in range(len(first.digests)) if len({ours.digests[at] for ours, _ in pairs}) >= _FEWEST_BATCHES
    ]
    counts = {at: sum(ours.digests[at] == theirs.digests[at] for ours, theirs in pairs) for at in changing}
    equal = [at for at, count in counts.items() if count >= _NEARLY_ALWAYS * len(pairs)]
    if equal and equal == changing:
        what, fix = "the same batch", "give each rank its share of the samples, as a DistributedSampler does"
    elif equal := [at for at in equal if first.varied[at]]:
        what, fix = "the same random values beside different samples", "add the rank to the seed of these draws"
    else:
        return None
    message = f"Ranks {first.rank} and {other.rank} got {what} in {counts[equal[0]]} of {counted(len(pairs), 'step')}."
    return Mistake(Kind.REPEATED_DATA, Stage.DATA, first.site, message, fix, first.step)
