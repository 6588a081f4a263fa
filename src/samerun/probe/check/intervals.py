"""What a script does between two steps, and which of it is a result.

It waits in memory until the next step, since only what follows a call tells what the call was for.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from samerun.callsite import Site
from samerun.probe.check.scores import Scores
from samerun.record.results import Evaluation, ModelSave, Result

_NARROWEST_PICTURE = 16


@dataclass
class Call:
    evaluation: Evaluation
    shapes: Sequence[Sequence[int]]
    """Those of its outputs."""
    may_train: bool
    """It was made with gradients on, so the next update may learn from it."""


class WrittenFile(NamedTuple):
    site: Site | None
    file: weakref.ref[IO[Any]]

    @property
    def is_open(self) -> bool:
        return (file := self.file()) is not None and not file.closed


@dataclass
class Pass:
    """Some calls in a row, and what the script does with their outputs before it calls a model again."""

    calls: list[Call] = field(default_factory=list)
    scores: Scores = field(default_factory=Scores)
    is_used: bool = False
    """A number or a picture has been made, so the next call begins another pass."""
    values_read: int = 0
    pixels_read: int = 0
    """How many values have left the framework, and how many of those were floats or bytes."""
    draws_picture: bool = False
    writes_text: bool = False
    writes_binary: bool = False
    """A file that is neither a picture nor a checkpoint. It may hold predictions."""

    @property
    def sites(self) -> set[Site | None]:
        return {call.evaluation.site for call in self.calls}

    def draws_its_outputs(self) -> bool:
        """A picture alone does not show that, since it may be a loss curve. Enough values must have left for it."""
        if not (self.draws_picture and self.calls) or self.writes_binary:
            return False
        shapes = [shape for shape in self.calls[-1].shapes if len(shape) > 1]
        return any(self.pixels_read >= math.prod(each[1:]) or self.values_read >= math.prod(each) for each in shapes)

    def has_pictures_as_outputs(self) -> bool:
        return any(
            len(each) > 2 or (len(each) == 2 and each[1] >= _NARROWEST_PICTURE) for each in self.calls[-1].shapes
        )


class Samples:
    """Tells a pass that only draws a sample for a log picture from one that validates or predicts."""

    def __init__(self) -> None:
        self._sites: set[Site | None] = set()

    def among(self, passes: Sequence[Pass], *, is_last: bool) -> list[Pass]:
        drawn = [each for each in passes if each.draws_its_outputs()]
        if not is_last:
            samples = [each for each in drawn if len(each.calls) == 1 or each.has_pictures_as_outputs()]
            self._sites.update(site for each in samples for site in each.sites)
            return samples
        # After the last step a script makes its predictions. Those may be pictures too, one for each input.
        turns = Counter(frozenset(each.sites) for each in drawn)
        return [
            each
            for each in drawn
            if each.sites <= self._sites
            or (each.has_pictures_as_outputs() and not each.writes_text and turns[frozenset(each.sites)] == 1)
        ]


@dataclass
class Interval:
    passes: list[Pass] = field(default_factory=lambda: [Pass()])
    call_count: int = 0
    """Including the calls that have been written already."""
    saves: list[ModelSave] = field(default_factory=list)
    kept: Scores = field(default_factory=Scores)
    """Printed scores and saved tensors. No picture excuses these."""
    certain: Scores = field(default_factory=Scores)
    """Results even where nothing else shows an evaluation, such as a score that is printed as `val_loss`."""
    files: dict[str, WrittenFile] = field(default_factory=dict)
    """Those that may hold predictions, by their paths."""
    evaluates: bool = False
    """Something shows that the script evaluates here. Without that, its numbers only log the training."""

    @property
    def latest(self) -> Pass:
        return self.passes[-1]

    def add(self, call: Call) -> None:
        if not self.call_count:  # a file that is finished by now holds inputs
            self.files = {path: each for path, each in self.files.items() if each.is_open}
        if self.latest.is_used:
            self.passes.append(Pass())
        self.latest.calls.append(call)
        self.call_count += 1
        self.evaluates |= not call.may_train

    def calls(self) -> list[Call]:
        return [call for each in self.passes for call in each.calls]

    def take_calls(self) -> list[Result]:
        """Give up waiting for what these calls are for."""
        taken: list[Result] = [call.evaluation for call in self.calls()]
        for each in self.passes[:-1]:
            self.latest.scores.extend(each.scores)
        self.passes, self.latest.calls = [self.latest], []
        return taken

    def results(self, steps: int, samples: Samples | None, *, is_last: bool) -> list[Result]:
        """`samples` is None in a script that does not train. Its pictures are its results."""
        results: list[Result] = []
        scores, sampling = Scores(), set(map(id, samples.among(self.passes, is_last=is_last) if samples else ()))
        for each in self.passes:
            is_sample = id(each) in sampling
            scores.extend(each.scores, as_arrays=is_sample)
            evaluations = (call.evaluation for call in each.calls if is_last or not call.may_train)
            results += [dataclasses.replace(one, for_picture=True) for one in evaluations] if is_sample else evaluations
        if is_last or self.evaluates:
            # An array may also be read to draw rows of the data.
            writes = any(each.writes_binary or (is_last and each.writes_text) for each in self.passes)
            draws = samples is not None and any(each.draws_picture for each in self.passes) and not writes
            results += scores.results(steps, arrays_for_picture=bool(sampling) or draws)
            results += self.kept.results(steps, arrays_for_picture=False)
        return [*results, *self.certain.results(steps, arrays_for_picture=False), *self.saves]
