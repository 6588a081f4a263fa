"""What every format's reader hands to a table: numbered records whose cells are text."""

from __future__ import annotations

import datetime
import json
import math
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path

from samerun.errors import DataError

Record = tuple[int, list[str]]
Records = Generator[Record, None, None]

SAMPLE_ROWS = 200


@dataclass(frozen=True)
class TableSource:
    path: Path
    records: Callable[[], Records]  # from the top each time, blank ones included
    facts: tuple[str, ...]  # what was detected, in a word or two each
    notes: tuple[str, ...] = ()  # decisions that the user may want to overrule
    unit: str = "line"
    names: tuple[str, ...] | None = None  # where the format itself names the columns
    may_have_header: bool = True
    typed: bool = False  # cells may be Unusable
    ragged_advice: str | None = None  # None where rows of different lengths are normal
    with_late_columns: Callable[[], TableSource] | None = None  # after a whole pass, where later rows may bring more


class Unusable(str):
    """A cell that can be carried along, but is an error in a column that a task reads."""

    why: str

    @classmethod
    def because(cls, text: str, why: str) -> Unusable:
        cell = cls(text)
        cell.why = why
        return cell


def cell_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        # One missing value turns a column of whole numbers into floats, and label 1 into 1.0.
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return Unusable.because(value.hex(), "binary data, not text. Choose another column")
    if isinstance(value, list | dict):
        kind = "a list" if isinstance(value, list) else "an object"
        text = json.dumps(value, ensure_ascii=False, default=cell_text)
        return Unusable.because(text, f"{kind}, not one value. Give each row one text or number there")
    return str(value)


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def sample_of(records: Iterable[Record]) -> list[Record]:
    """The first records that are not blank, fewer if they are very long."""
    sample: list[Record] = []
    size = 0
    for record in records:
        if not is_blank(record[1]):
            sample.append(record)
            size += sum(map(len, record[1]))
            if len(sample) == SAMPLE_ROWS or (size > 1 << 22 and len(sample) > 20):
                break
    return sample


def excerpt(text: str) -> str:
    """Short, and with control characters spelled out."""
    return repr(text if len(text) <= 50 else text[:47] + "...")


def missing_package(path: Path, package: str) -> DataError:
    return DataError(f"Reading {path} needs {package}. Install it with: pip install 'samerun[train]'")
