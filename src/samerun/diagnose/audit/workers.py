"""Compare the processes that read the training data: they should share neither samples nor random draws."""

from __future__ import annotations

import itertools

from samerun.findings import Kind, Stage
from samerun.record.audit import FirstDraws, Mistake, StreamRows, TrainingLoader
from samerun.record.run import Run

_FEWEST_ROWS = 8


def same_samples(run: Run) -> list[Mistake]:
    sites = {loader.dataset: loader.site for loader in run.events(TrainingLoader)}
    epochs: dict[tuple[str, str], dict[int, list[int]]] = {}
    varied = {batch.dataset for batch in run.events(StreamRows) if batch.varied}
    for batch in run.events(StreamRows):
        if batch.dataset in sites:
            epochs.setdefault((batch.dataset, batch.epoch), {}).setdefault(batch.worker, []).extend(batch.rows)
    for (dataset, _), workers in epochs.items():
        for (one, ours), (other, theirs) in itertools.combinations(sorted(workers.items()), 2):
            count = min(len(set(ours)), len(set(theirs)))
            shared = len(set(ours) & set(theirs))
            in_step = all(left == right for left, right in zip(ours, theirs, strict=False))
            # An endless stream that samples a small set repeats within each worker too.
            is_copy = dataset in varied and len(set(ours)) >= 0.9 * len(ours) and shared >= 0.9 * count
            if count >= _FEWEST_ROWS and (in_step or is_copy):
                message = (
                    f"Workers {one} and {other} of this loader shared {shared} of the {count} samples that each read."
                )
                fix = "let each worker yield only its own share, or seed it differently: see get_worker_info()"
                return [Mistake(Kind.REPEATED_DATA, Stage.DATA, sites[dataset], message, fix, 0)]
    return []


def same_draws(run: Run) -> list[Mistake]:
    sites = {loader.dataset: loader.site for loader in run.events(TrainingLoader)}
    firsts: dict[object, FirstDraws] = {}
    for draws in (each for each in run.events(FirstDraws) if each.dataset in sites):
        # Ranks may each read the whole of a stream alike, and keep their own share.
        rank = draws.rank if draws.is_stream else None
        first = firsts.setdefault((draws.dataset, draws.generator, draws.states, rank), draws)
        if first.samples == draws.samples:  # itself, or a data set that is seeded by the sample
            continue
        if first.rank != draws.rank:
            who, fix = f"Ranks {first.rank} and {draws.rank}", "add the rank to this generator's seed"
        else:
            who = "Two workers" if first.worker != draws.worker else "The workers of two epochs"
            fix = "seed this generator in each worker, from get_worker_info(), or draw from the framework's own"
        message = f"{who} drew the same numbers from {draws.generator} for different samples of this loader."
        return [Mistake(Kind.REPEATED_DATA, Stage.DATA, sites[draws.dataset], message, fix, 0)]
    return []
