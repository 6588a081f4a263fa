"""Split the lines of a file in CoNLL's layout into their columns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from samerun.data import schemes
from samerun.data.text import TextFile

_DOCUMENT_START = "-DOCSTART-"


class Line(NamedTuple):
    number: int
    text: str
    cells: list[str]
    """A line without any ends a sentence."""


def _cells(text: str) -> list[str]:
    """Only tabs and plain spaces separate: in Chinese text, other kinds of space are tokens."""
    text = text.rstrip(" \t")
    if "\t" in text:
        return [cell.strip(" ") or cell for cell in text.split("\t")]
    cells = [cell for cell in text.split(" ") if cell]
    return [" ", *cells] if len(cells) == 1 and text.startswith(" ") and schemes.is_tag(cells[0]) else cells


def split_lines(file: TextFile) -> Iterator[Line]:
    for number, text in file.lines():
        text = text.removeprefix("\ufeff")  # files that were joined keep each part's mark
        cells = _cells(text) if text.strip() else []
        yield Line(number, text, [] if _DOCUMENT_START in cells[:2] else cells)
