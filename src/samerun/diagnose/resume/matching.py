"""Lay a resumed run beside the unbroken one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from samerun.diagnose.compare import RunComparison, compare
from samerun.patching import override
from samerun.record.results import Result, Score
from samerun.record.resume import update_difference
from samerun.record.run import Ending, Run
from samerun.record.steps import Part, Step


@dataclass(frozen=True)
class _Rest(Run):
    start: int = 0

    @override
    def steps(self, stream: str) -> Iterator[Step]:
        rest = itertools.islice(super().steps(stream), self.start, None)
        return (dataclasses.replace(step, index=step.index - self.start) for step in rest)

    @override
    def results(self, stream: str) -> Iterator[Result]:
        """Without the scores, which a script may mix with running totals that only its log shows.

        Without those at the moment of the resume either: one run has made them before its checkpoint, the other after.
        """
        results = (each for each in super().results(stream) if not isinstance(each, Score))
        if stream not in self.manifest.steps:
            return results
        return (dataclasses.replace(each, steps=each.steps - self.start) for each in results if each.steps > self.start)


def _rest(run: Run, start: int) -> Run:
    counts = {stream: max(0, count - start) for stream, count in run.manifest.steps.items()}
    return _Rest(run.folder, dataclasses.replace(run.manifest, steps=counts), start=start)


def compare_from(reference: Run, start: int, resumed: Run) -> RunComparison:
    """The first step of `resumed` stands for step `start`. The result counts steps as `resumed` does."""
    return compare(_rest(reference, start), _rest(resumed, 0), update_difference)


def _first_step(run: Run) -> tuple[str, Step]:
    stream = min(stream for stream, count in run.manifest.steps.items() if count)
    return stream, next(run.steps(stream))


def same_steps(unbroken: Run, resumed: Run) -> list[int]:
    """The steps of the unbroken run that the resumed run's first one equals."""
    stream, first = _first_step(resumed)
    return [step.index for step in unbroken.steps(stream) if step.first_difference(first) is None]


@dataclass(frozen=True)
class Position:
    """Where in the data a resumed run goes on."""

    batches_differ: bool
    first_batch_of: int | None
    """The unbroken step whose batch the resumed run begins with."""
    surplus: int
    """How many more steps than the unbroken run it takes in all, if both were followed to their ends."""


def position(unbroken: Run, start: int, resumed: Run) -> Position:
    stream, first = _first_step(resumed)
    batches = [step.digests[Part.BATCH] for step in unbroken.steps(stream)]
    pairs = zip(batches[start:], resumed.steps(stream), strict=False)
    differ = any(batch != step.digests[Part.BATCH] for batch, step in pairs)
    equal = [index for index, batch in enumerate(batches) if batch == first.digests[Part.BATCH]]
    surplus = start + resumed.step_count - unbroken.step_count
    shorter = unbroken if surplus > 0 else resumed
    surplus = surplus if shorter.ending is Ending.FINISHED else 0
    # Every epoch may have the same batches, and starting one again is commoner than skipping ahead.
    believed = start - surplus
    return Position(
        differ, min(equal, key=lambda index: (index > believed, abs(index - believed)), default=None), surplus
    )
