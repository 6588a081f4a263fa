"""Which columns of a `simcse` run's files hold what: sentences, matches, hard negatives or scored pairs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

from pydantic import model_validator

from samerun.data.options import ReadOptions
from samerun.data.source import SAMPLE_ROWS, excerpt
from samerun.data.tables import Row, Table, open_table
from samerun.errors import ConfigError, DataError
from samerun.tasks import cache, labels, tokens
from samerun.tasks.columns import TableColumns
from samerun.tasks.config import Column, Columns, SentenceData, TwoColumns
from samerun.tasks.sentences import Embedder

FIELDS = ("first", "second", "negative")


class Data(SentenceData):
    text: Columns
    valid_text: TwoColumns | None = None
    valid_label: Column | None = None
    """With `valid_text`, the columns of validation files whose layout is not that of the training files."""

    @model_validator(mode="after")
    def _up_to_three(self) -> Data:
        if not 1 <= len(self.text) <= len(FIELDS):
            raise ValueError("text should be a column of sentences; or an anchor, a positive and perhaps a negative")
        return self


def is_supervised(data: Data, chosen: bool | None) -> bool:
    """Pairs with a label or score need not match, so unless told otherwise only their sentences are used."""
    if chosen and len(data.text) == 1:
        raise ConfigError("supervised is true, so data.text needs a second column: a sentence that matches the first.")
    if chosen is not None:
        return chosen
    return len(data.text) == 3 or (len(data.text) == 2 and data.label is None)


def _first_rows(path: Path, options: ReadOptions, column: str | int) -> tuple[Table, list[Row]]:
    table = open_table(path, [column], options)
    return table, list(itertools.islice(table.rows(), SAMPLE_ROWS))


def _sentence_columns(data: Data) -> Sequence[str | int]:
    """Beside a training file of bare sentences, two columns and a label describe the validation files."""
    if len(data.text) == 2 and data.label is not None:
        try:
            open_table(data.train[0], [*data.text, data.label], data.options)
        except DataError:
            with contextlib.suppress(DataError):
                if {len(row.everything) for row in _first_rows(data.train[0], data.options, 0)[1]} == {1}:
                    return (0,)
    return data.text


def sentences(data: Data, embedder: Embedder) -> tuple[TableColumns, tokens.Conversion]:
    """How to read the data for unsupervised training, where each cell is a sample."""

    def usable(row: Row) -> list[str]:
        return [cell for cell in row.cells if data.pair_fault([cell]) is None]

    return TableColumns(data.train, _sentence_columns(data), (), data.options, data.fill), tokens.Conversion(
        {"task": "simcse", "max_length": data.max_length, "missing": data.missing},
        {"first": "<i4"},
        lambda _table, row: None if usable(row) else data.pair_fault(row.cells),
        lambda rows: {"first": embedder.ids([cell for row in rows for cell in usable(row)])},
    )


def _mismatch(table: Table, row: Row) -> str | None:
    if (reason := labels.score_fault(table, row)) is not None:
        return reason
    if (label := labels.number_of(row.cells[-1])) not in (0, 1):
        cause = f"the label is {excerpt(row.cells[-1])}, but supervised SimCSE takes 1 for a match and 0 for none."
        raise labels.refusal(table, row, f"{cause} For graded scores, use task: pair with objective: cosent.")
    return None if label else "not a match"


def matches(data: Data, embedder: Embedder) -> tuple[TableColumns, tokens.Conversion]:
    """How to read the data for supervised training, where each row is a sample. Its hard negative may be missing."""
    label = [data.label] if data.label is not None and len(data.text) == 2 else []

    def fault(table: Table, row: Row) -> str | None:
        return data.pair_fault(row.cells[:2]) or (_mismatch(table, row) if label else None)

    def convert(rows: list[Row]) -> cache.Chunk:
        hard = [row.cells[2] if len(data.text) == 3 and not data.pair_fault(row.cells[2:]) else "" for row in rows]
        return {
            "first": embedder.ids([row.cells[0] for row in rows]),
            "second": embedder.ids([row.cells[1] for row in rows]),
            "negative": [ids if text else [] for text, ids in zip(hard, embedder.ids(hard), strict=True)],
        }

    settings = {"task": "simcse", "max_length": data.max_length, "missing": data.missing, "texts": len(data.text)}
    conversion = tokens.Conversion(settings, dict.fromkeys(FIELDS, "<i4"), fault, convert)
    return TableColumns.of(data, label), conversion


def _holds_numbers(rows: Sequence[Row], at: int) -> bool:
    return 2 * sum(labels.number_of(row.everything[at]) is not None for row in rows) > len(rows)


def _found(path: Path, options: ReadOptions, label: str | int | None) -> tuple[str | int, ...] | None:
    """The two columns of text that stand before the score, which by default is the last column."""
    try:
        table, rows = _first_rows(path, options, 2 if label is None else label)
    except DataError:
        if label is None:
            return None
        raise
    if not rows:
        return None
    score = len(rows[0].everything) - 1 if label is None else table.positions[0]
    texts = [at for at in range(len(rows[0].everything)) if at != score and not _holds_numbers(rows, at)]
    texts = texts if len(texts) == 2 else [at for at in texts if score - 2 <= at < score]
    if len(texts) != 2 or not _holds_numbers(rows, score):
        return None
    return tuple((table.names[at] or at) if table.names else at for at in (*texts, score))


def scored_columns(data: Data, path: Path) -> tuple[str | int, ...] | None:
    """Two sentences and a score in a validation file. None if it has no scores."""
    label = data.label if data.valid_label is None else data.valid_label
    if data.valid_text is not None:
        if label is None:
            raise ConfigError("data.valid_text is given, so data.valid_label should name the column of the scores.")
        return (*data.valid_text, label)
    if len(data.text) == 2 and data.label is not None and data.valid_label is None:
        return (*data.text, data.label)
    if (found := _found(path, data.options, label)) is None and label is not None:
        raise DataError(f"{path}: the scored sentences are not evident. Name their two columns as data.valid_text.")
    return found
