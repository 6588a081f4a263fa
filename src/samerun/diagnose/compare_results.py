"""Find the first evaluation, score or saved model in which two records differ.

Results are compared interval by interval: those made after the same number of steps. Their order within an interval is
no result. An interval in which only one run evaluates or saves is passed over, since a script may do so by the clock or
again after a resume. But the last evaluation, and the last model that each line saves, must be the same.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum

from samerun.callsite import Site, at_place
from samerun.findings import Stage
from samerun.record.results import UNORDERED, Evaluation, ModelSave, Result, Score
from samerun.record.run import Ending, Run
from samerun.wording import counted


class Aspect(Enum):
    INPUTS = "what enters the model differs"
    OUTPUTS = "the model's inputs are identical, its outputs are not"
    EVALUATED_ONCE = "only one of the runs makes it"
    SCORE = "{what} there differs"
    SAVED = "the saved tensors differ"
    SAVED_ONCE = "the runs last save it at different steps"


@dataclass(frozen=True)
class ResultDifference:
    step: int
    """How many steps had ended."""
    stream: str
    aspect: Aspect
    ours: Result
    theirs: Result | None = None
    tensors: tuple[str, ...] = ()
    has_trained: bool = True

    @property
    def stage(self) -> Stage:
        return Stage.SAVE if isinstance(self.ours, ModelSave) else Stage.EVALUATION

    @property
    def first_step(self) -> int | None:
        """No step differs."""
        return None

    @property
    def precedes_kernels(self) -> bool:
        return self.aspect is Aspect.INPUTS

    @property
    def is_one_sided(self) -> bool:
        """One run does something that the other leaves out, as it would with a cache."""
        return self.aspect in (Aspect.EVALUATED_ONCE, Aspect.SAVED_ONCE)

    def describe(self) -> str:
        ours, theirs = self.ours, self.theirs
        subject = "the model that is saved" if self.stage is Stage.SAVE else "an evaluation"
        where = at_place(ours.site)
        when = f" after {counted(self.step, 'step')}" if self.has_trained else ""
        process = f" in {name}" if (name := self.stream.partition("-inference")[0]) not in ("main", UNORDERED) else ""
        text = self.aspect.value
        if isinstance(ours, Score) and isinstance(theirs, Score):
            text = text.format(what=ours.what)
            if ours.value is not None and theirs.value is not None and ours.value != theirs.value:
                text += f" ({ours.value:.9g} against {theirs.value:.9g})"
        elif self.aspect is Aspect.OUTPUTS and self.tensors:
            text = "the model's inputs are identical, its weights and outputs are not"
        return f"diverged in {subject}{where}{when}{process}: {text}"


@dataclass
class ResultComparison:
    evaluations: int = 0
    scores: int = 0
    saves: int = 0
    """How many of each were compared."""
    difference: ResultDifference | None = None
    pictures: dict[Site | None, None] = field(default_factory=dict)
    """The lines whose samples for a picture differ."""
    differing_keys: set[str] = field(default_factory=set)
    """Of all the scores that differ, and the lines that save at different steps. The clock may be behind these."""


@dataclass
class _Interval:
    evaluations: list[Evaluation] = field(default_factory=list)
    samples: list[Evaluation] = field(default_factory=list)
    scores: dict[str, Score] = field(default_factory=dict)
    saves: list[ModelSave] = field(default_factory=list)


def _intervals(results: Iterable[Result]) -> Iterator[tuple[int, _Interval]]:
    for steps, group in itertools.groupby(results, key=lambda result: result.steps):
        interval = _Interval()
        for result in group:
            if isinstance(result, Evaluation):
                (interval.samples if result.for_picture else interval.evaluations).append(result)
            elif isinstance(result, Score):
                interval.scores[result.key] = result
            else:
                interval.saves.append(result)
        yield steps, interval


def _side_by_side(first: Iterable[Result], second: Iterable[Result]) -> Iterator[tuple[int, _Interval, _Interval]]:
    sides = _intervals(first), _intervals(second)
    heads = [next(side, None) for side in sides]
    while any(heads):
        steps = min(head[0] for head in heads if head)
        pair = [_Interval(), _Interval()]
        for index, head in enumerate(heads):
            if head and head[0] == steps:
                pair[index], heads[index] = head[1], next(sides[index], None)
        yield steps, pair[0], pair[1]


def _unmatched(ours: list[Evaluation], theirs: list[Evaluation]) -> list[Evaluation]:
    spare = Counter((each.inputs, each.outputs) for each in theirs)
    left = []
    for each in ours:
        spare[each.inputs, each.outputs] -= 1
        if spare[each.inputs, each.outputs] < 0:
            left.append(each)
    return left


class _Stream:
    """The comparison of one process's results. It adds to the totals of all processes."""

    def __init__(self, name: str, first: Run, second: Run, totals: ResultComparison) -> None:
        self._name, self._runs, self._totals = name, (first, second), totals
        self._has_trained = any(name in run.manifest.steps for run in self._runs)
        # A run that has not finished was ended somewhere within its last interval.
        unfinished = (run.manifest.steps.get(name, 0) for run in self._runs if run.ending is not Ending.FINISHED)
        self._cut = min(unfinished, default=math.inf)
        self._timed = {key for run in self._runs for key in run.manifest.timed}
        self._last_one_sided: Evaluation | None = None
        self._last_saves: tuple[dict[Site | None, ModelSave], ...] = {}, {}

    def _differ(
        self, aspect: Aspect, ours: Result, theirs: Result | None = None, tensors: tuple[str, ...] = ()
    ) -> ResultDifference:
        return ResultDifference(ours.steps, self._name, aspect, ours, theirs, tensors, self._has_trained)

    def first_difference(self) -> ResultDifference | None:
        """Differing scores do not end the comparison, so that all their keys become known."""
        in_scores = None
        for steps, ours, theirs in _side_by_side(*(run.results(self._name) for run in self._runs)):
            if steps > self._cut:
                break
            # Before the first step a script prepares, and a second run may find that done.
            is_whole = steps < self._cut and (steps > 0 or not self._has_trained)
            found = self._in_evaluations(ours, theirs, is_whole=is_whole)
            if found := found or self._in_saves(ours, theirs, is_whole=is_whole):
                return in_scores or found
            in_this = self._in_scores(ours, theirs)
            in_scores = in_scores or in_this
        in_last = self._in_last()
        return in_scores or in_last

    def _in_evaluations(self, ours: _Interval, theirs: _Interval, *, is_whole: bool) -> ResultDifference | None:
        if _unmatched(theirs.samples, ours.samples) and (samples := _unmatched(ours.samples, theirs.samples)):
            self._totals.pictures[samples[0].site] = None
        if not (ours.evaluations and theirs.evaluations):
            if is_whole and (only := ours.evaluations or theirs.evaluations):
                self._last_one_sided = only[0]
            return None
        self._last_one_sided = None
        self._totals.evaluations += min(len(ours.evaluations), len(theirs.evaluations))
        only_ours = _unmatched(ours.evaluations, theirs.evaluations)
        only_theirs = _unmatched(theirs.evaluations, ours.evaluations)
        if not (only_ours and only_theirs):
            extra = only_ours or only_theirs
            return self._differ(Aspect.EVALUATED_ONCE, extra[0]) if extra and is_whole else None
        if self._name == UNORDERED and not is_whole:
            return None
        first = only_ours[0]
        other = next((each for each in only_theirs if each.inputs == first.inputs), None)
        if other is None:
            return self._differ(Aspect.INPUTS, first, only_theirs[0])
        tensors = first.weights.differing(other.weights) if first.weights and other.weights else ()
        return self._differ(Aspect.OUTPUTS, first, other, tensors)

    def _in_scores(self, ours: _Interval, theirs: _Interval) -> ResultDifference | None:
        if len(ours.evaluations) != len(theirs.evaluations):
            return None  # they are made from other calls
        found = None
        for key, score in ours.scores.items():
            if (other := theirs.scores.get(key)) is None or key in self._timed:
                continue
            if not (score.for_picture and other.for_picture):
                self._totals.scores += 1
                if score.digest != other.digest:
                    self._totals.differing_keys.add(key)
                    found = found or self._differ(Aspect.SCORE, score, other)
            elif score.digest != other.digest and not (ours.samples and self._totals.pictures):
                self._totals.pictures[score.site] = None
        return found

    def _in_saves(self, ours: _Interval, theirs: _Interval, *, is_whole: bool) -> ResultDifference | None:
        if is_whole:
            for last, interval in zip(self._last_saves, (ours, theirs), strict=True):
                last.update((save.site, save) for save in interval.saves)
        self._totals.saves += min(len(ours.saves), len(theirs.saves))
        only_ours, only_theirs = _other_saves(ours.saves, theirs.saves), _other_saves(theirs.saves, ours.saves)
        if not (only_ours and only_theirs):
            return None
        first, other = only_ours[0], only_theirs[0]
        return self._differ(Aspect.SAVED, first, other, first.tensors.differing(other.tensors))

    def _in_last(self) -> ResultDifference | None:
        if self._last_one_sided is not None:
            return self._differ(Aspect.EVALUATED_ONCE, self._last_one_sided)
        ours, theirs = (list(last.values()) for last in self._last_saves)
        lone = _other_saves(ours, theirs) + _other_saves(theirs, ours)
        lone = [save for save in lone if _key_of(save) not in self._timed]
        self._totals.differing_keys.update(map(_key_of, lone))
        return self._differ(Aspect.SAVED_ONCE, max(lone, key=lambda save: save.steps)) if lone else None


def _key_of(save: ModelSave) -> str:
    return f"save at line {save.site.line if save.site else 0}"


def _other_saves(ours: list[ModelSave], theirs: list[ModelSave]) -> list[ModelSave]:
    digests = {save.digest for save in theirs}
    return [save for save in ours if save.digest not in digests]


def compare_results(first: Run, second: Run) -> ResultComparison:
    totals = ResultComparison()
    if not (first.has_results and second.has_results):
        return totals
    names = sorted({*first.result_streams, *second.result_streams})
    found = filter(None, [_Stream(name, first, second, totals).first_difference() for name in names])
    # A process that only infers runs after the training, as a rule.
    totals.difference = min(found, key=lambda each: (not each.has_trained, each.step), default=None)
    return totals
