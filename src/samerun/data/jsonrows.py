"""Read JSON Lines, or a JSON file that holds one array of rows."""

from __future__ import annotations

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any, TextIO

import json_stream
from json_stream.base import StreamingJSONList, StreamingJSONObject
from json_stream.select_tokenizer import default_tokenizer
from json_stream.tokenizer import TokenType

from samerun.data.columns import Columns, count_named, loosely, names_in
from samerun.data.source import SAMPLE_ROWS, Records, TableSource, Unusable, cell_text, excerpt
from samerun.data.text import LONGEST_ROW, TextFile, too_long
from samerun.errors import DataError
from samerun.patching import override

_Values = Generator[tuple[int, Any], None, None]

_BLOCK = 1 << 16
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


def open_json(file: TextFile, columns: Columns, skip: int) -> TableSource:
    by_line = bool(skip) or _has_a_row_per_line(file.start)
    values = partial(_line_values, file, skip) if by_line else partial(_stream_values, file)
    facts = ("JSON Lines" if by_line else "JSON", file.encoding.upper())
    with closing(values()) as rows:
        first = next((value for _, value in rows if value is not None), None)
    if isinstance(first, dict):

        def keyed(rows: float) -> TableSource:
            names = _keys(values, names_in(columns), rows)
            records, whole = partial(_object_records, file, values, names), None if by_line else partial(keyed, inf)
            return TableSource(file.path, records, facts, names=names, typed=True, with_late_columns=whole)

        return keyed(SAMPLE_ROWS)
    records = partial(_list_records, file, values)
    advice = "Give every row the same number of values."
    return TableSource(
        file.path, records, facts, may_have_header=isinstance(first, list), typed=True, ragged_advice=advice
    )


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
    return DataError(f"{file.path}, line {line}: this is not valid JSON: {cause}. Fix the row or remove it.")


def _line_values(file: TextFile, skip: int) -> _Values:
    with closing(file.lines()) as lines:
        for number, line in islice(lines, skip, None):
            line = line.strip().removeprefix("\ufeff")
            try:
                yield number, _DECODER.decode(line) if line else None
            except (ValueError, RecursionError) as error:
                raise _malformed(file, number, error) from None


class _CountedLines(io.TextIOBase):
    """Gives the parser no more than a line at a time, so that `line` is the line that the parser has reached."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self._path, self._text = path, text
        self.line = self._next_line = 1
        self.row_size = 0
        self.failure: Exception | None = None
        """The parser replaces any exception of its input with an OSError, so the original is kept here."""

    @override
    def read(self, size: int | None = -1, /) -> str:
        try:
            piece = self._text.readline(-1 if size is None else size)
            if (len(piece) - len(piece.rstrip("\\"))) % 2:  # a backslash must stay with the character that it escapes
                piece += self._text.read(1)
            self.row_size += len(piece)
            if self.row_size > LONGEST_ROW:
                raise too_long(self._path, self._next_line)
        except Exception as error:
            self.failure = error
            raise
        if piece:
            self.line = self._next_line
            self._next_line += piece.endswith(("\n", "\r"))
        # The parser refuses the escape of half a character, even in a column that nobody uses. With each backslash
        # doubled, it passes escapes through, and `_unescaped` decodes them.
        return piece.replace("\\\\", r"\u005c").replace('\\"', r"\u0022").replace("\\", "\\\\")


def _unescaped(text: str) -> str:
    return str(_DECODER.decode(f'"{text}"')) if "\\" in text else text


def _tokens(lines: _CountedLines) -> Iterator[tuple[Any, Any]]:
    """The JSON tokens, without any comma before a closing bracket, as deleting an array's last row leaves."""
    tokens = default_tokenizer(lines, buffering=_BLOCK)
    for token in tokens:
        if token == (TokenType.OPERATOR, ",") and (following := next(tokens, None)):
            if following != (TokenType.OPERATOR, "]"):
                yield token
            token = following
        yield token


def _whole(value: Any) -> Any:
    """Reads a streamed value to its end. Unlike json_stream.to_standard_types, this refuses a repeated key."""
    if isinstance(value, StreamingJSONObject):
        return _object([(_unescaped(key), _whole(part)) for key, part in value.items()])
    if isinstance(value, str):
        return _unescaped(value)
    return [_whole(part) for part in value] if isinstance(value, StreamingJSONList) else value


def _stream_values(file: TextFile) -> _Values:
    """The items of an array, or objects that each take several lines."""
    with file.open() as text:
        lines = _CountedLines(file.path, text)
        try:
            for document in json_stream.load_many(lines, tokenizer=_tokens):
                for row in document if isinstance(document, StreamingJSONList) else [document]:
                    lines.row_size = 0
                    yield lines.line, _whole(row)
        except (ValueError, RecursionError, OSError) as error:
            raise lines.failure or _malformed(file, lines.line, error) from None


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
                raise DataError(f"{file.path}, line {line}: this row is not an object, as the first one is. Fix it.")
            if not known.issuperset(row):
                row = {by_spelling.get(loosely(key)): value for key, value in row.items() if key not in known} | row
            yield line, [_cell(row.get(name)) for name in names]


def _list_records(file: TextFile, values: Callable[[], _Values]) -> Records:
    with closing(values()) as rows:
        for line, row in rows:
            if isinstance(row, dict):
                raise DataError(f"{file.path}, line {line}: this row is an object, and the first one is not. Fix it.")
            yield line, [_cell(value) for value in (row if isinstance(row, list) else [row])]
