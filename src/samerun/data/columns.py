"""Find the columns that a user asks for among a table's names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from samerun.data.source import excerpt
from samerun.errors import DataError

Columns = Sequence[str | int]

_NAMES_SHOWN = 30
_GAPS = re.compile(r"[\s_\-\ufeff\u200b]+")


def loosely(name: str) -> str:
    """A column's name without letter case, character width, spaces, underscores and hyphens."""
    return _GAPS.sub("", unicodedata.normalize("NFKC", name)).casefold() or name.strip()


def names_in(columns: Columns) -> set[str]:
    return {loosely(column) for column in columns if isinstance(column, str)}


def count_named(cells: Sequence[str], wanted: set[str]) -> int:
    return len(wanted.intersection(loosely(cell) for cell in cells if len(cell) < 1000))


def position_of(column: str | int, names: Sequence[str] | None, width: int, path: Path) -> int:
    if isinstance(column, int):
        if 0 <= column < width:
            return column
        there = "one column, number 0" if width == 1 else f"{width} columns, numbered 0 to {width - 1}"
        raise DataError(f"{path} has no column {column}. It has {there}" + (f": {_list(names)}." if names else "."))
    if names is None:
        raise DataError(f"{path} is read without a header, so it has no column {column!r}. Use numbers from 0.")
    found = [at for at, name in enumerate(names) if name == column]
    found = found or [at for at, name in enumerate(names) if loosely(name) == loosely(column)]
    if len(found) > 1:
        numbers = " and ".join(map(str, found))
        raise DataError(f"{path}: columns {numbers} are each named {column!r}. Give the number of the one you mean.")
    if not found:
        raise _unknown(column, names, path)
    return found[0]


def _unknown(column: str, names: Sequence[str], path: Path) -> DataError:
    spelled = {loosely(name): name for name in names if len(name) < 1000}
    nearest = get_close_matches(loosely(column), spelled, n=1)
    guess = f" Did you mean {excerpt(spelled[nearest[0]])}?" if nearest else ""
    other_way = "" if nearest else " Columns can also be given by number from 0, as in a file with no header."
    return DataError(f"{path} has no column {column!r}.{guess} Its columns are {_list(names)}.{other_way}")


def _list(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(excerpt, names[:_NAMES_SHOWN])) + more
