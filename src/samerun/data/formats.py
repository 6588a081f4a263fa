"""Choose a file's reader: by its content where that is telling, and otherwise by its suffix."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

from samerun.data.columns import Columns
from samerun.data.dialects import open_delimited
from samerun.data.files import first_bytes, suffix_of
from samerun.data.jsonrows import looks_like_json, open_json
from samerun.data.options import Format, ReadOptions
from samerun.data.parquet import open_parquet
from samerun.data.source import SAMPLE_ROWS, Records, TableSource
from samerun.data.text import TextFile, open_text
from samerun.data.workbooks import open_workbook
from samerun.errors import DataError

_SUFFIXES: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}


def open_source(path: Path, columns: Columns, options: ReadOptions) -> TableSource:
    start = first_bytes(path, 512)
    if not start:
        raise DataError(f"{path} is empty.")
    if start.startswith(b"PAR1\x15") or (start.startswith(b"PAR1") and suffix_of(path) == ".parquet"):
        return open_parquet(path)
    if start.startswith(b"PK\x03\x04"):
        return open_workbook(path, columns, options)
    if options.format in ("parquet", "xlsx"):
        return open_parquet(path) if options.format == "parquet" else open_workbook(path, columns, options)
    file = open_text(path, options.encoding)
    skip = options.skip_rows or 0
    kind = options.format or _text_format(file, columns, options)
    if kind == "jsonl":
        return open_json(file, columns, skip)
    if kind == "text":
        return TableSource(
            path, partial(_lines, file, skip), ("plain text", file.encoding.upper()), may_have_header=False
        )
    return open_delimited(file, "\t" if kind == "tsv" else ",", columns, options)


def _text_format(file: TextFile, columns: Columns, options: ReadOptions) -> Format:
    by_suffix = _SUFFIXES.get(suffix_of(file.path))
    if options.delimiter:
        return "csv"
    if looks_like_json(file.start) or (by_suffix == "jsonl" and file.start.lstrip().startswith(("{", "[", '"'))):
        return "jsonl"
    if by_suffix == "jsonl" and "{" in file.start:
        return "jsonl"
    if by_suffix in ("csv", "tsv"):
        return by_suffix
    if _has_tab_columns(file, options.skip_rows or 0):
        return "tsv"
    # Prose has commas too, so only a request for more than the whole line makes them delimiters.
    return "csv" if any(column != 0 for column in columns) or file.start.startswith("sep=") else "text"


def _has_tab_columns(file: TextFile, skip: int) -> bool:
    with closing(file.lines()) as lines:
        filled = (line for _, line in islice(lines, skip, None) if line.strip())
        tabs = Counter(line.count("\t") if "\t" in line.strip() else 0 for line in islice(filled, SAMPLE_ROWS))
    return any(count and 2 * rows > tabs.total() for count, rows in tabs.items())


def _lines(file: TextFile, skip: int) -> Records:
    with closing(file.lines()) as lines:
        for number, line in islice(lines, skip, None):
            yield number, [line]
