"""Read JSON Lines, or a JSON file that holds one array of rows."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any, TextIO

from samerun.data.columns import Columns, count_named, loosely, names_in
from samerun.data.source import SAMPLE_ROWS, Records, Source, Unusable, cell_text, excerpt
from samerun.data.text import LONGEST_ROW, TextFile, too_long
from samerun.errors import DataError

_Values = Generator[tuple[int, Any], None, None]

_BLOCK = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {excerpt(key)} is repeated")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def looks_like_json(start: str) -> bool:
    first = start.lstrip().partition("\n")[0]
    return re.match(r'\s*(\[\s*)?\{\s*"', start) is not None and (_is_json(first) or "\t" not in first)


def open_json(file: TextFile, columns: Columns, skip: int) -> Source:
    by_line = bool(skip) or _has_a_row_per_line(file.start)
    values = partial(_line_values, file, skip) if by_line else partial(_stream_values, file)
    facts = ("JSON Lines" if by_line else "JSON", file.encoding.upper())
    with closing(values()) as rows:
        first = next((value for _, value in rows if value is not None), None)
    if isinstance(first, dict):

        def keyed(rows: float) -> Source:
            names = _keys(values, names_in(columns), rows)
            records, whole = partial(_object_records, file, values, names), None if by_line else partial(keyed, inf)
            return Source(file.path, records, facts, names=names, typed=True, with_late_columns=whole)

        return keyed(SAMPLE_ROWS)
    records = partial(_list_records, file, values)
    advice = "Give every row the same number of values."
    return Source(file.path, records, facts, may_have_header=isinstance(first, list), typed=True, ragged_advice=advice)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _has_a_row_per_line(start: str) -> bool:
    first, *rest = re.split(r"[\r\n]+", start.strip(), maxsplit=1)
    return bool(rest) and _is_json(first) if first.startswith("[") else first.strip() != "{"


def _malformed(file: TextFile, line: int, error: Exception) -> DataError:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at').removesuffix(' starting')} near {excerpt(near)}"
    return DataError(f"{file.path}, line {line}: this is not valid JSON: {cause}. Mend the row or remove it.")


def _line_values(file: TextFile, skip: int) -> _Values:
    with closing(file.lines()) as lines:
        for number, line in islice(lines, skip, None):
            line = line.strip().removeprefix("\ufeff")
            try:
                yield number, _DECODER.decode(line) if line else None
            except (ValueError, RecursionError) as error:
                raise _malformed(file, number, error) from None


class _Stream:
    """JSON values one at a time, with no more than one of them in memory."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self.line, self._path = 1, path
        self._text, self._buffer, self._at = text, "", 0

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._buffer) or not self._read():
                return self._buffer[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # A row that the block cuts off fails at its end, or in its last text.
                cut_off = error.pos > len(self._buffer) - _BLOCK or error.msg.startswith("Unterminated")
                if cut_off and len(self._buffer) - self._at > LONGEST_ROW:
                    raise too_long(self._path, line) from None
                if cut_off and self._read():
                    continue
                self._advance(error.pos)
                raise
            if end + 2 < len(self._buffer) or not self._read():  # a number may go on in the next block
                self._advance(end)
                return line, value

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        if block := self._text.read(max(_BLOCK, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)


def _stream_values(file: TextFile) -> _Values:
    """The items of one array, or objects that each take several lines."""
    with file.open() as text:
        stream = _Stream(file.path, text)
        try:
            if not stream.take("["):
                while stream.peek():
                    yield stream.value()
                return
            while not stream.take("]"):
                yield stream.value()
                if not stream.take(",") and stream.peek() != "]":
                    raise ValueError("a comma or the closing bracket is missing")
            if stream.peek():
                raise ValueError("more follows the closing bracket")
        except UnicodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise _malformed(file, stream.line, error) from None


def _keys(values: Callable[[], _Values], wanted: set[str], first: float) -> tuple[str, ...]:
    """The keys of the `first` rows; and of later ones, until all that are wanted have been seen."""
    keys: dict[str, None] = {}
    complete = not wanted
    with closing(values()) as rows:
        for count, (_, row) in enumerate(rows):
            if isinstance(row, dict) and not row.keys() <= keys.keys():
                respelled = {loosely(key) for key in keys if key not in row}
                keys.update((key, None) for key in row if loosely(key) not in respelled)
                complete = count_named(list(keys), wanted) == len(wanted)
            if (count >= first and complete) or (count >= SAMPLE_ROWS and len(keys) > 1000):
                break
    return tuple(keys)


def _cell(value: Any) -> str:
    text = value if type(value) is str else cell_text(value)
    if not text.isascii() and _SURROGATE.search(text):
        why = "half of a character, such as an emoji cut in two. Remove its \\ud... escape"
        return Unusable.because(_SURROGATE.sub("\ufffd", text), why)
    return text


def _object_records(file: TextFile, values: Callable[[], _Values], names: tuple[str, ...]) -> Records:
    known = set(names)
    by_spelling = {loosely(name): name for name in names}
    with closing(values()) as rows:
        for line, row in rows:
            if row is None:
                row = {}
            elif not isinstance(row, dict):
                raise DataError(f"{file.path}, line {line}: this row is not an object, as the first one is. Mend it.")
            if not known.issuperset(row):
                row = {by_spelling.get(loosely(key)): value for key, value in row.items() if key not in known} | row
            yield line, [_cell(row.get(name)) for name in names]


def _list_records(file: TextFile, values: Callable[[], _Values]) -> Records:
    with closing(values()) as rows:
        for line, row in rows:
            if isinstance(row, dict):
                raise DataError(f"{file.path}, line {line}: this row is an object, and the first one is not. Mend it.")
            yield line, [_cell(value) for value in (row if isinstance(row, list) else [row])]
