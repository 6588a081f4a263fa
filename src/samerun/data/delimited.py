"""Split CSV and TSV into cells.

The csv module does not serve: it limits a cell's size for the whole process, refuses a lone CR (and NUL, before
Python 3.11), and does not tell where an unclosed quote began.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from samerun.data.headers import is_number
from samerun.data.source import Records, excerpt
from samerun.data.text import TextFile
from samerun.errors import DataError
from samerun.wording import counted

_INSIDE_QUOTES = re.compile(r'[^"]*(?:""[^"]*)*')
_MOST_LINES_IN_A_CELL = 100_000
_MANY_ROWS = 8
_MEND = 'Close the quote, and write "" for one inside it; or set data.quoting to false if quote marks are just text.'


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


def split_quoted(line: str, more: Iterator[tuple[int, str]], dialect: Dialect) -> tuple[list[str], list[int]]:
    """The cells of the record that starts with `line`, and the positions of those that were in quotes."""
    delimiter = dialect.delimiter
    cells: list[str] = []
    quoted: list[int] = []
    taken: list[str] = []
    opening, at = line, 0
    while True:
        if line.startswith('"', at):
            cell, line, at = _quoted_cell(line, at + 1, more, taken)
            quoted.append(len(cells))
            cells.append(cell)
            end = line.find(delimiter, at)
            if end != at and (rest := line[at : None if end < 0 else end].strip()):
                where = f"runs on for {len(taken) + 1} lines, and there " if taken else ""
                raise QuoteError(f"a quoted cell {where}is followed by {excerpt(rest)}, not by a delimiter. {_MEND}")
        else:
            end = line.find(delimiter, at)
            cells.append(line[at:].rstrip("\r\n") if end < 0 else line[at:end])
        if end < 0:
            break
        at = end + len(delimiter)
    if taken and not dialect.trusted and _are_rows([opening, *taken], cells, delimiter):
        raise QuoteError(
            f"a quote opens here and takes in what looks like {counted(len(taken), 'more row')}. "
            f"{_MEND} If it is one cell, set data.quoting to true."
        )
    return cells, quoted


def _quoted_cell(line: str, at: int, more: Iterator[tuple[int, str]], taken: list[str]) -> tuple[str, str, int]:
    """The cell's text, the line where it closes and the position after that. Adds further lines to `taken`."""
    pieces = []
    while True:
        inside = _INSIDE_QUOTES.match(line, at)
        assert inside is not None
        pieces.append(inside[0])
        if inside.end() < len(line):
            return "".join(pieces).replace('""', '"'), line, inside.end() + 1
        following = next(more, None)
        if following is None or len(pieces) > _MOST_LINES_IN_A_CELL:
            until = "never closed" if following is None else f"still open {_MOST_LINES_IN_A_CELL:,} lines later"
            raise QuoteError(f"the quote before {excerpt(pieces[0].rstrip())} is {until}. {_MEND}")
        line, at = following[1], 0
        taken.append(line)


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
