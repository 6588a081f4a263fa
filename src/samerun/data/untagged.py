"""Read sentences in CoNLL's layout for prediction: with or without tags, and with all of their columns."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from samerun.data import schemes
from samerun.data.conll import split_lines
from samerun.data.files import first_bytes, suffix_of
from samerun.data.inputs import Entry, Input, Words
from samerun.data.options import ReadOptions
from samerun.data.text import TextFile, open_text
from samerun.errors import DataError

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes")
_TABLE_SUFFIXES = (".csv", ".json", ".jsonl", ".ndjson")
_COMMENT = re.compile(r"#[^\t]* \S+ |#\s*\w+\s*=|#{2,}$|# \S{2,}$")
_LINES_SAMPLED = 2000
_LONGEST_HAN_WORD = 4

_Line = tuple[int, list[str]]


def _lines(file: TextFile) -> Iterator[_Line]:
    """The file's lines, without the comments before a sentence.

    With no tag to go by, only their wording tells them from tokens.
    """
    opening = True
    for number, text, cells in split_lines(file):
        if not (opening and cells and _COMMENT.match(text.rstrip(" \t")) and not schemes.is_tag(cells[-1])):
            opening = not cells
            yield number, cells


def _has_a_token_a_line(sample: Sequence[_Line], width: int) -> bool:
    rows = [cells for _, cells in sample if cells]
    if width > 1:
        columns = ([row[at] for row in rows if len(row) == width] for at in range(1, width))
        tagged = (sum(map(schemes.is_tag, column)) > 0.9 * len(rows) for column in columns if set(column) - {"I"})
        return any(tagged)
    # A Chinese sentence has no spaces either.
    words = sum(len(row) == 1 and (row[0].isascii() or len(row[0]) <= _LONGEST_HAN_WORD) for row in rows)
    return words > 0.9 * len(rows) and any(not cells for _, cells in sample[:-1])


def _token_column(rows: Sequence[list[str]], width: int, columns: Sequence[str | int], path: Path) -> int:
    if not columns:
        numbered = width > 2 and sum(row[0].isdecimal() for row in rows) > 0.9 * len(rows)
        return int(numbered)
    if not isinstance(columns[0], int) or columns[0] >= width:
        raise DataError(f"{path} has a token a line, in columns numbered 0 to {width - 1}. Give --text one of these.")
    return columns[0]


def open_untagged(path: Path, columns: Sequence[str | int], options: ReadOptions) -> Input | None:
    """One entry for each sentence, in which each column is a list. None if the file does not have a token a line."""
    if options.format or suffix_of(path) in _TABLE_SUFFIXES or first_bytes(path, 4) in (b"PAR1", b"PK\x03\x04"):
        return None
    file = open_text(path, options.encoding)
    sample = list(itertools.islice(_lines(file), _LINES_SAMPLED))
    if not (rows := [cells for _, cells in sample if cells]):
        return None
    width = collections.Counter(map(len, rows)).most_common(1)[0][0]
    if suffix_of(path) not in _SUFFIXES and not _has_a_token_a_line(sample, width):
        return None
    text = _token_column(rows, width, columns, path)
    names = tuple("text" if at == text else f"column_{at}" for at in range(width))

    def entries() -> Iterator[Entry]:
        for filled, group in itertools.groupby(_lines(file), lambda line: bool(line[1])):
            if filled:
                lines = list(group)
                for number, cells in lines:
                    if not text < len(cells) <= width:
                        raise DataError(f"{path}, line {number}: it has {len(cells)} columns, but most have {width}.")
                cells_by_column = zip(*(cells + [""] * (width - len(cells)) for _, cells in lines), strict=True)
                values = dict(zip(names, map(list, cells_by_column), strict=True))
                yield Entry(lines[0][0], (Words.of(values["text"]),), values)

    return Input(names, ("text",), entries, f"{path}: (a token a line, in column {text}, {file.encoding.upper()})")
