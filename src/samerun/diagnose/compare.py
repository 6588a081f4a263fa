"""Find the first step at which two records differ, or if their steps agree, the first result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from samerun.diagnose.compare_results import ResultComparison, ResultDifference, compare_results
from samerun.findings import Stage
from samerun.record.events import Landmark, Passed
from samerun.record.run import Ending, Run
from samerun.record.steps import Part, Step

_STAGES = {Part.BATCH: Stage.DATA, Part.LOSS: Stage.FORWARD, Part.GRADIENTS: Stage.BACKWARD, Part.WEIGHTS: Stage.UPDATE}
_OVERFLOWS_EXCUSED = 3
"""A scaler skips occasional overflows. A run that ends in this many non-finite losses has blown up."""
_WORDING = {
    Part.INITIAL: "the weights differ before the first update",
    Part.BATCH: "the batch differs",
    Part.LOSS: "the batch is identical, the loss is not",
    Part.GRADIENTS: "the loss is identical, the gradients are not",
    Part.WEIGHTS: "the gradients are identical, the updated weights are not",
    None: "one run ends here and the other goes on",
}
Judge = Callable[[Step, Step], Part | None]


@dataclass(frozen=True)
class StepDifference:
    step: int
    stream: str
    part: Part | None
    """None where one run has no such step."""
    tensors: tuple[str, ...] = ()
    losses: tuple[float | None, float | None] = (None, None)

    @property
    def stage(self) -> Stage | None:
        return _STAGES.get(self.part) if self.part else None

    @property
    def precedes_kernels(self) -> bool:
        """Whether the difference was there before the step's first op, so that no race in that step explains it."""
        return self.part in (Part.INITIAL, Part.BATCH, None)

    @property
    def first_step(self) -> int | None:
        return self.step

    def describe(self) -> str:
        where = "" if self.stream == "main" else f" in {self.stream}"
        text = f"diverged at step {self.step}{where}: {_WORDING[self.part]}"
        if self.part is Part.LOSS and None not in self.losses and self.losses[0] != self.losses[1]:
            text += " ({:.9g} against {:.9g})".format(*self.losses)
        return text


Difference = StepDifference | ResultDifference


@dataclass(frozen=True)
class RunComparison:
    steps: int
    """How many steps were compared, a differing one included."""
    step_difference: StepDifference | None
    non_finite: int | None = None
    """The first compared step with a NaN or infinite loss, or NaN weights. Equal NaNs prove nothing."""
    incomparable: str | None = None
    all_skipped: bool = False
    only_norms: bool = False
    """The records are those of `watch`, which can show a difference but not that there is none."""
    results: ResultComparison = field(default_factory=ResultComparison)
    """Empty where the steps differ, since the results then follow them."""

    @property
    def difference(self) -> Difference | None:
        return self.step_difference or self.results.difference


def _differ(stream: str, ours: Step, theirs: Step, part: Part) -> StepDifference:
    tensors = ours.differing_tensors(theirs, part) if part in ours.tags else ()
    return StepDifference(ours.index, stream, part, tensors, (ours.loss, theirs.loss))


def _compare_stream(first: Run, second: Run, stream: str, judge: Judge) -> RunComparison:
    count, non_finite, all_skipped = 0, None, True
    overflowing, only_norms = 0, False
    for ours, theirs in zip(first.steps(stream), second.steps(stream), strict=False):
        if ours.layout.hashes != theirs.layout.hashes:
            hashes = " and ".join("+".join(step.layout.hashes) for step in (ours, theirs))
            return RunComparison(
                count, None, incomparable=f"the runs used other kinds of device, whose hashes ({hashes})"
            )
        count += 1
        if (part := judge(ours, theirs)) is not None:
            return RunComparison(count, _differ(stream, ours, theirs, part), non_finite)
        all_skipped &= ours.skipped
        only_norms |= Part.WEIGHTS not in ours.digests
        overflowing = overflowing + 1 if ours.loss is not None and not math.isfinite(ours.loss) else 0
        if non_finite is None and not ours.finite:
            non_finite = ours.index
    if non_finite is None and overflowing >= _OVERFLOWS_EXCUSED:
        non_finite = count - overflowing
    for shorter, longer in ((first, second), (second, first)):
        if shorter.ending is Ending.FINISHED and longer.manifest.steps.get(stream, 0) > count:
            return RunComparison(count, StepDifference(count, stream, None), non_finite)
    return RunComparison(count, None, non_finite, all_skipped=all_skipped, only_norms=only_norms)


def compare(first: Run, second: Run, judge: Judge = Step.first_difference) -> RunComparison:
    steps = compare_steps(first, second, judge)
    if steps.difference or steps.incomparable or steps.only_norms:
        return steps
    return replace(steps, results=compare_results(first, second))


def compare_steps(first: Run, second: Run, judge: Judge = Step.first_difference) -> RunComparison:
    streams = sorted({*first.manifest.steps, *second.manifest.steps})
    results = [_compare_stream(first, second, stream, judge) for stream in streams]
    order = [*Part, None]
    differing = [(result.step_difference, result) for result in results if result.step_difference is not None]
    if differing:
        # Ranks share gradients, so the earliest part of the earliest step is where the difference began.
        return min(differing, key=lambda pair: (pair[0].step, order.index(pair[0].part)))[1]
    steps = max((result.steps for result in results), default=0)
    non_finite = [result.non_finite for result in results if result.non_finite is not None]
    passed = (event for run in (first, second) for event in run.events(Passed))
    non_finite += [
        event.steps - 1 for event in passed if event.landmark is Landmark.NON_FINITE and event.steps <= steps
    ]
    return RunComparison(
        steps,
        None,
        min(non_finite, default=None),
        next(filter(None, (result.incomparable for result in results)), None),
        steps > 0 and all(result.all_skipped for result in results),
        any(result.only_norms for result in results),
    )
