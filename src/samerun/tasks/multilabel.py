"""Several labels for one row: how `classify` reads, learns and scores them."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from samerun.data.source import excerpt
from samerun.data.tables import Row, Table
from samerun.errors import DataError
from samerun.tasks import labels, scoring
from samerun.tasks.columns import TableColumns
from samerun.tasks.labels import Classes
from samerun.tasks.predictor import number
from samerun.tasks.scoring import Array
from samerun.training.job import Metrics, Sum

PROBLEM_TYPE = "multi_label_classification"


def labels_in(cell: str, separator: str) -> list[str]:
    """From a text such as `a|b`, or from a list in JSON."""
    parts: list[Any] = cell.split(separator)
    if cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            parts = [part if isinstance(part, str) else json.dumps(part) for part in json.loads(cell)]
    return list(dict.fromkeys(filter(None, map(labels.label_of, parts))))


@dataclass(frozen=True)
class LabelCells:
    """Where a row has its labels: in one cell with a separator, or as 0 or 1 in a column for each label."""

    first: int
    separator: str | None
    names: Sequence[str]
    """Of the columns."""

    @classmethod
    def of_columns(cls, source: TableColumns, separator: str | None) -> LabelCells:
        table, first = source.open(source.files[0]), len(source.texts)
        names = [labels.label_of((table.names and table.names[at]) or str(at)) for at in table.positions[first:]]
        if len(set(names)) < len(names):
            raise DataError(f"{table.path}: the columns of data.label need different names: {labels.listed(names)}.")
        return cls(first, separator, names)

    def of(self, row: Row) -> list[str]:
        cells = row.cells[self.first :]
        if self.separator is not None:
            return labels_in(cells[0], self.separator)
        return [name for name, cell in zip(self.names, cells, strict=True) if labels.number_of(cell) == 1]

    def fault(self, table: Table, row: Row) -> str | None:
        for name, cell in zip(self.names, row.cells[self.first :], strict=True) if self.separator is None else ():
            if labels.is_not_available(cell):
                return "no label"
            if labels.number_of(cell) not in (0, 1):
                cause = f"{excerpt(name)} is {excerpt(cell)}, but each of several label columns must hold 0 or 1."
                raise labels.refusal(table, row, cause)
        return None


@dataclass(frozen=True)
class SeveralLabels:
    cells: LabelCells
    classes: Classes
    rows: int
    """Of the training data."""
    problem_type = PROBLEM_TYPE

    @classmethod
    def of(
        cls,
        source: TableColumns,
        cells: LabelCells,
        text_fault: Callable[[Sequence[str]], str | None],
        say: Callable[[str], None],
    ) -> SeveralLabels:
        sets = collections.Counter(
            tuple(cells.of(row))
            for table, row in labels.labelled_rows(source, text_fault)
            if cells.fault(table, row) is None
        )
        counts = collections.Counter(dict.fromkeys(cells.names if cells.separator is None else (), 0))
        for names, count in sets.items():
            counts.update(dict.fromkeys(names, count))
        if (never := [name for name, count in counts.items() if not count]) or not counts:
            which = f"the label {labels.listed(never)}" if never else "a label"
            raise DataError(f"{labels.named(source)}: no training row has {which}. Check data.label.")
        classes = Classes.of(counts, source, say)
        several = sum(count for names, count in sets.items() if len(names) > 1)
        say(f"of {sets.total():,} rows, {several:,} have several labels, and {sets[()]:,} have none")
        return cls(cells, classes, sets.total())

    def fault(self, table: Table, row: Row) -> str | None:
        if (reason := self.cells.fault(table, row)) is not None:
            return reason
        for label in self.cells.of(row):
            if label not in self.classes.numbers:
                raise self.classes.refusal(table, row, label)
        return None

    def targets(self, row: Row) -> list[int]:
        own = self.cells.of(row)
        return [int(name in own) for name in self.classes.numbers]

    def balanced(self) -> list[float]:
        """Each label's rows then weigh as much as the rows without it."""
        return [(self.rows - count) / count or 1.0 for count in self.classes.counts]

    def loss(self, logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> Sum:
        targets = targets.view_as(logits).float()
        function = torch.nn.functional.binary_cross_entropy_with_logits
        return Sum(function(logits, targets, pos_weight=weights, reduction="sum"), targets.numel())

    def metrics(self, measure: scoring.Measure, targets: Array, warnings: Sequence[str]) -> Metrics:
        def answers(results: Sequence[Sequence[Array]]) -> tuple[Array, Array]:
            logits, truth = scoring.joined(results)
            return logits > 0, truth.reshape(logits.shape) > 0

        def doubts(results: list[Any]) -> list[str]:
            given = answers(results)[0]
            is_constant = bool((given == given[0]).all())
            return [*warnings, "the model gives every validation row the same labels"] if is_constant else [*warnings]

        baseline = _best_constant_scores(targets.reshape(-1, len(self.classes.numbers)) > 0)
        return Metrics(measure, lambda results: _scores(*answers(results)), baseline, doubts)


def _scores(given: Array, truth: Array) -> dict[str, float]:
    """`macro_f1` leaves out a label that no row has or is given. `accuracy` counts rows with all their labels right."""
    hits, both = (given & truth).sum(0), given.sum(0) + truth.sum(0)
    return {
        "micro_f1": float(2 * hits.sum() / max(both.sum(), 1)),
        "macro_f1": float((2 * hits[both > 0] / both[both > 0]).mean()) if both.any() else 0.0,
        "accuracy": float((given == truth).all(1).mean()),
    }


def _best_constant_scores(truth: Array) -> Mapping[str, float]:
    """For each metric, the best that one answer for all rows can score."""
    rows, counts = len(truth), numpy.sort(truth.sum(0))[::-1]
    commonest_first = 2 * counts.cumsum() / (rows * numpy.arange(1, len(counts) + 1) + counts.sum())
    present = counts[counts > 0]
    return {
        "micro_f1": float(commonest_first.max()),
        "macro_f1": float((2 * present / (rows + present)).mean()) if len(present) else 0.0,
        "accuracy": float(numpy.unique(truth, axis=0, return_counts=True)[1].max() / rows),
    }


def answer(names: Sequence[str], probabilities: Sequence[float]) -> dict[str, Any]:
    chosen = [name for name, probability in zip(names, probabilities, strict=True) if probability > 0.5]
    return {"prediction": chosen, "probabilities": dict(zip(names, map(number, probabilities), strict=True))}
