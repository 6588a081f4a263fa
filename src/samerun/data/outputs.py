"""Write rows as JSON Lines or CSV: the whole file or none of it, and never a cell that a spreadsheet would run."""

from __future__ import annotations

import contextlib
import csv
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from samerun.errors import SamerunError
from samerun.record import drafts

Write = Callable[[Mapping[str, Any]], object]

_JSON_LINES, _CSV = (".jsonl", ".ndjson"), ".csv"
_NUMBER = re.compile(r"[-+]?(?:[0-9]*[.,])?[0-9]+(?:[eE][-+]?[0-9]+)?")
_UNSEEN = re.compile(r"[\s\x00-\x1f\u200b-\u200f\ufeff]*")
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
"""JSON allows these in a string, but many readers of lines would break the row there."""


def is_table(path: Path) -> bool:
    """Also refuses a path that cannot be written to."""
    if path.is_dir() or path.suffix.lower() not in (*_JSON_LINES, _CSV):
        raise SamerunError(f"--out is {path}, but should be a file whose name ends in .jsonl or .csv.")
    if path.exists() and not path.is_file():
        raise SamerunError(f"{path} is a pipe or a device. Give --out a file.")
    return path.suffix.lower() == _CSV


def inert(text: str) -> str:
    """A leading apostrophe makes a spreadsheet take the cell for text."""
    first = unicodedata.normalize("NFKC", _UNSEEN.sub("", text, count=1)[:1])
    runs = text.startswith(("\t", "\r")) or first in ("=", "+", "-", "@")
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text


def _cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    return inert(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _csv_writer(file: TextIO, names: Sequence[str]) -> Write:
    # All text is quoted, since a spreadsheet that splits at semicolons would find new cells in it.
    rows = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    rows.writerow(map(inert, names))
    return lambda row: rows.writerow([_cell(row.get(name)) for name in names])


def _json_writer(file: TextIO) -> Write:
    return lambda row: file.write(json.dumps(row, ensure_ascii=False).translate(_LINE_BREAKS) + "\n")


@contextlib.contextmanager
def writing(path: Path, names: Sequence[str]) -> Iterator[Write]:
    """The file takes the place of any earlier one only when the block has ended well."""
    table = is_table(path)
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    # Half of a character, carried along from JSON, comes out as the escape that it was there.
    with (
        drafts.replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield _csv_writer(file, names) if table else _json_writer(file)
