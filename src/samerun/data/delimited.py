"""Split CSV and TSV into cells, and explain quote marks that break the rules of CSV."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice

from samerun.data.headers import is_number
from samerun.data.source import Records, excerpt
from samerun.data.text import TextFile
from samerun.errors import DataError
from samerun.wording import counted

_MOST_LINES_IN_A_CELL = 100_000
_MANY_ROWS = 8
_DELIMITER, _CR, _NUL = "\ud800", "\ud801", "\ud802"
"""The csv module refuses a delimiter of two characters, a lone CR and, in Python 3.10, NUL. It is given these
surrogates in their place, which decoded text does not contain."""
_QUOTED_CELL = re.compile(rf'(?<![^{_DELIMITER}])("[^"]*(?:""[^"]*)*"?)(?:\s+(?={_DELIMITER}|$))?')
"""A quoted cell (group 1), which may be left open at the end of the line, and any spaces that follow it."""
_SPACE_AFTER_QUOTE = re.compile(r'"\s')
_ADVICE = 'Close the quote, and write "" for one inside it; or set data.quoting to false if quote marks are just text.'


class QuoteError(DataError):
    """The file's quote marks do not follow the rules of CSV."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool
    skip_lines: int = 0
    trusted: bool = False  # the user said that cells are quoted, so one may hold what looks like rows


def split_records(file: TextFile, dialect: Dialect) -> Records:
    delimiter, quoting = dialect.delimiter, dialect.quoting
    with closing(file.numbered()) as numbered:
        lines = islice(numbered, dialect.skip_lines, None)
        for number, line in lines:
            if quoting and '"' in line:
                try:
                    yield number, split_quoted(line, lines, dialect)[0]
                except QuoteError as error:
                    raise QuoteError(f"{file.path}, line {number}: {error}") from None
            else:
                yield number, line.rstrip("\r\n").split(delimiter)


def split_quoted(line: str, more: Iterator[tuple[int, str]], dialect: Dialect) -> tuple[list[str], str]:
    """The cells of the record that starts with `line`, and the record as it is written."""
    lines: list[str] = []

    def for_csv() -> Iterator[str]:
        for text in chain([line], (text for _, text in more)):
            if len(lines) > _MOST_LINES_IN_A_CELL:
                raise QuoteError(f"a quote is still open {_MOST_LINES_IN_A_CELL:,} lines later. {_ADVICE}")
            lines.append(text)
            body = text.rstrip("\r\n")
            trimmed = _trim_after_quotes(body.replace(dialect.delimiter, _DELIMITER), in_quotes=len(lines) > 1)
            yield trimmed.replace("\r", _CR).replace("\0", _NUL) + text[len(body) :]
        raise QuoteError(f"a quote in {excerpt(line.rstrip())} is never closed. {_ADVICE}")

    csv.field_size_limit(2**31 - 1)  # the default is 131,072 characters, which a document exceeds
    try:
        cells = next(csv.reader(for_csv(), delimiter=_DELIMITER, strict=True))
    except csv.Error:
        where = f"runs on for {len(lines)} lines, and there " if len(lines) > 1 else ""
        raise QuoteError(
            f"a quoted cell {where}is followed by text, not by a delimiter: {excerpt(lines[-1])}. {_ADVICE}"
        ) from None
    cells = [cell.replace(_DELIMITER, dialect.delimiter).replace(_CR, "\r").replace(_NUL, "\0") for cell in cells]
    if len(lines) > 1 and not dialect.trusted and _are_rows(lines, cells, dialect.delimiter):
        raise QuoteError(
            f"a quote opens here and takes in what looks like {counted(len(lines) - 1, 'more row')}. "
            f"{_ADVICE} If it is one cell, set data.quoting to true."
        )
    return cells, "".join(lines)


def _trim_after_quotes(line: str, *, in_quotes: bool) -> str:
    """Remove spaces between a closing quote and the delimiter. The csv module would refuse them, or keep them."""
    if not _SPACE_AFTER_QUOTE.search(line):
        return line
    if in_quotes:  # the line continues a cell
        return _QUOTED_CELL.sub(r"\1", f'"{line}')[1:]
    return _QUOTED_CELL.sub(r"\1", line)


def quoted_positions(cells: list[str], written: str, delimiter: str) -> list[int]:
    """Which of a record's cells were written in quotes."""
    positions, at = [], 0
    for position, cell in enumerate(cells):
        if written.startswith('"', at):
            positions.append(position)
            at += 2 + cell.count('"')
        at = written.find(delimiter, at + len(cell)) + len(delimiter)
    return positions


def _are_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Two stray quotes make valid CSV of all that lies between them. Such lines still have the shape of rows."""
    first, *rest = [line.rstrip("\r\n").split(delimiter) for line in lines if line.strip()]
    width = len(cells)
    if width == 1 or len(first) < width or any(len(row) != width for row in rest):
        return False
    if delimiter == "\t" or len(rest) >= _MANY_ROWS:
        return True
    # Among a few lines, it takes a column of numbers or labels: those that the quotes hid are like the one left out.
    opened = next(at for at, cell in enumerate(cells) if "\n" in cell or "\r" in cell)
    for at, cell in enumerate(cells):
        hidden = [row[at - width] for row in (rest if at < opened else [first, *rest[:-1]])]
        if at != opened and cell and (cell in hidden or all(map(is_number, [cell, *hidden]))):
            return True
    return False
