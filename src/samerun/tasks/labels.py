"""Read a table's cells as labels and as scores, in the ways that people and spreadsheets write them."""

from __future__ import annotations

import collections
import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from samerun.data.source import excerpt
from samerun.data.tables import Row, Table
from samerun.errors import DataError
from samerun.tasks.columns import TableColumns

_WHOLE = re.compile(r"(-?[0-9]+)(?:\.0+|,00?)")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_TRUTHS = {"true": 1.0, "false": 0.0}
_NOT_AVAILABLE = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"))
_LABELS_SHOWN = 15


def label_of(cell: str) -> str:
    """` 1.0 ` and `1` are one label, and so are `TRUE` and `true`. Codes such as `01` or `1.10` stay as they are."""
    text = unicodedata.normalize("NFC", cell).strip()
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    return text.lower() if text.lower() in _TRUTHS else text


def number_of(cell: str) -> float | None:
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    if not _NUMBER.fullmatch(text):
        return _TRUTHS.get(text.lower())
    return number if math.isfinite(number := float(text.replace(",", "."))) else None


def is_not_available(cell: str) -> bool:
    return cell.strip().lower() in _NOT_AVAILABLE


def refusal(table: Table, row: Row, cause: str) -> DataError:
    return DataError(f"{table.path}, line {row.line}: {cause}")


def score_fault(table: Table, row: Row, advice: str = "") -> str | None:
    """Why a row's score cannot be used, or None. The score is the row's last cell."""
    if is_not_available(cell := row.cells[-1].strip()):
        return "no score"
    if number_of(cell) is None:
        raise refusal(table, row, f"the score {excerpt(cell)} is not a number. Correct it, or empty the cell.{advice}")
    return None


def labelled_rows(
    source: TableColumns, text_fault: Callable[[Sequence[str]], str | None]
) -> Iterator[tuple[Table, Row]]:
    """Those with usable text."""
    count = len(source.texts)
    for path in source.files:
        table = source.open(path)
        if set(table.positions[count:]) & set(table.positions[:count]):
            raise DataError(f"{path}: data.label is also a column of data.text, so the model would read the answer.")
        yield from ((table, row) for row in source.rows(table) if text_fault(row.cells[:count]) is None)


def class_of(row: Row) -> tuple[str]:
    return (label_of(row.cells[-1]),)


def count_labels(source: TableColumns, text_fault: Callable[[Sequence[str]], str | None]) -> collections.Counter[str]:
    """How often each label occurs beside usable text. The label is the last of the source's columns."""
    cells = collections.Counter(row.cells[-1] for _, row in labelled_rows(source, text_fault))
    counts: collections.Counter[str] = collections.Counter()
    for cell, count in cells.items():
        counts[label_of(cell)] += count
    gaps = _gaps(counts)
    if not (counts := collections.Counter({label: count for label, count in counts.items() if label not in gaps})):
        raise DataError(f"{named(source)}: no row has both text and a label. Check data.text and data.label.")
    return counts


def _gaps(labels: Iterable[str]) -> set[str]:
    """The labels that mean a missing value.

    Among numbers, `NA` is one. Among words it may be a class, such as North America.
    """
    labels = set(labels)
    marks = {label for label in labels if is_not_available(label)}
    return marks if all(number_of(label) is not None for label in labels - marks) else {""}


def named(source: TableColumns) -> str:
    return ", ".join(map(str, source.files))


def listed(labels: Sequence[str], form: Callable[[str], str] = excerpt) -> str:
    more = f" and {len(labels) - _LABELS_SHOWN:,} more" if len(labels) > _LABELS_SHOWN else ""
    return ", ".join(map(form, labels[:_LABELS_SHOWN])) + more


@dataclass(frozen=True)
class Classes:
    numbers: Mapping[str, int]
    counts: tuple[int, ...]
    """How often each class occurs in the training data."""

    @classmethod
    def of(cls, counts: Mapping[str, int], source: TableColumns, say: Callable[[str], None]) -> Classes:
        """The classes are sorted, so that the order of the rows does not decide which number a label gets."""
        numeric = all(number_of(label) is not None for label in counts)
        names = sorted(counts, key=lambda label: (number_of(label) if numeric else 0, label))
        if len(names) == 1:
            raise DataError(
                f"{named(source)}: every row has the label {excerpt(names[0])}, so there is nothing to tell apart. "
                "Check data.label. If this is the top of a file that is sorted by label, take rows at random instead."
            )
        by_count = sorted(names, key=lambda label: -counts[label])
        say(f"{len(names):,} labels: {listed(by_count, lambda label: f'{excerpt(label)} ({counts[label]:,})')}")
        if 2 * len(names) > sum(counts.values()) > 20:
            say("warning: most labels occur only once. Is data.label the right column?")
        folded = collections.Counter(label.casefold() for label in names)
        if alike := [label for label in names if folded[label.casefold()] > 1]:
            say(f"warning: these labels differ only in letter case, and count as different classes: {listed(alike)}")
        return cls({label: number for number, label in enumerate(names)}, tuple(counts[label] for label in names))

    @property
    def names(self) -> list[str]:
        return list(self.numbers)

    def number(self, cell: str) -> int:
        return self.numbers[label_of(cell)]

    def hint(self, label: str) -> str:
        folded = {name.casefold(): name for name in self.numbers}
        if close := difflib.get_close_matches(label.casefold(), folded, 1):
            return f"Did you mean {excerpt(folded[close[0]])}?"
        return f"The labels there are {listed(self.names)}."

    def fault(self, table: Table, row: Row) -> str | None:
        """Why a row's label cannot be used, or None. The label is the row's last cell."""
        if (label := label_of(row.cells[-1])) in self.numbers:
            return None
        if label in _gaps([label, *self.numbers]):
            return "no label"
        raise self.refusal(table, row, label)

    def refusal(self, table: Table, row: Row, label: str) -> DataError:
        cause = f"the label {excerpt(label)} does not occur in the training data. {self.hint(label)}"
        return refusal(table, row, f"{cause} Correct or remove the row, or train on some rows with this label.")
