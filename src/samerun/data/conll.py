"""Read tagged sentences in CoNLL's layout: a token a line, in columns, with a blank line after each sentence."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samerun.data import schemes
from samerun.data.schemes import Entity, Scheme
from samerun.data.text import TextFile, open_text
from samerun.errors import DataError
from samerun.wording import counted

_COMMENT = re.compile(r"#+$|#[^\t]* ")
_LINES_SAMPLED = 2000
_LONGEST_LIKELY = 2000
_LAYOUT = "Each line should hold a token and its tag, separated by a tab or spaces, with a blank line after a sentence."
_TAGS = "A tag is O, or one of B I M E S L U with a type, as in B-PER."
_DOCUMENT_START = "-DOCSTART-"


class Line(NamedTuple):
    number: int
    text: str
    cells: list[str]
    """The line's columns. A line without any ends a sentence."""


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


@dataclass(frozen=True)
class Sentence:
    tokens: tuple[str, ...]
    entities: tuple[Entity, ...]

    def in_characters(self) -> Sentence:
        at = list(itertools.accumulate(map(len, self.tokens), initial=0))
        moved = (Entity(at[start], at[stop], kind) for start, stop, kind in self.entities)
        return Sentence(tuple("".join(self.tokens)), tuple(moved))


@dataclass(frozen=True)
class Corpus:
    sentences: tuple[Sentence, ...]
    scheme: Scheme
    description: str
    """What was read, skipped and corrected, for the user."""


class _Token(NamedTuple):
    line: int
    text: str
    tag: str


def _holds_tags(rows: Sequence[list[str]], column: int) -> bool:
    return 2 * sum(schemes.is_tag(row[column]) for row in rows) >= len(rows)


def _holds_numbers(rows: Sequence[list[str]], column: int) -> bool:
    return sum(row[column].isdecimal() for row in rows) > 0.9 * len(rows)


@dataclass(frozen=True)
class _Columns:
    path: Path
    width: int
    text: int
    label: int
    label_chosen: bool

    def fault(self, line: Line) -> str | None:
        # Between tabs, the unused columns at the end may be empty. Between spaces, one more would shift the others.
        cells, may_vary = line.cells, self.label_chosen and "\t" in line.text
        if len(cells) <= max(self.text, self.label) or (len(cells) != self.width and not may_vary):
            return f"it has {counted(len(cells), 'column')}, but most lines have {self.width}. {_LAYOUT}"
        if not cells[self.text]:
            return f"the token, in column {self.text}, is empty. Fill it in, or delete the line."
        if not schemes.is_tag(cells[self.label]):
            return f"{cells[self.label]!r:.60} is not a tag. {_TAGS}"
        return None

    def check(self, rows: Sequence[list[str]], *, text_chosen: bool) -> None:
        """Refuse columns that would train a model on nonsense, and name the likely ones."""
        faults = []
        if not text_chosen and self.width > 2 and _holds_numbers(rows, self.text):
            faults.append(f"column {self.text} holds numbers, not tokens")
        if not _holds_tags(rows, self.label):
            faults.append(f"column {self.label} holds values such as {rows[0][self.label]!r:.40}, not tags")
        elif self.text == self.label:
            faults.append(f"column {self.text} cannot hold both the tokens and the tags")
        if not faults:
            return
        labels = [at for at in range(self.width) if _holds_tags(rows, at)]
        texts = [at for at in range(self.width) if at not in labels and not _holds_numbers(rows, at)]
        advice = f"No column holds tags. {_TAGS}"
        if labels:
            label = self.label if self.label in labels else labels[0]
            advice = f"Set data.text: {texts[0]} and data.label: {label}." if texts else _LAYOUT
        raise DataError(f"{self.path}: counting from 0, {', and '.join(faults)}. {advice}")


def _number(path: Path, key: str, column: str | int, header: Sequence[str], width: int) -> int:
    if isinstance(column, str):
        if column not in header:
            raise DataError(
                f"{path}: {key} is {column!r}, but the first line holds {', '.join(header)!r:.100}. "
                "If the file has no header, give the column's number from 0."
            )
        column = header.index(column)
    if column >= width:
        raise DataError(f"{path}: {key} is column {column}, but the columns are numbered from 0 to {width - 1}.")
    return column


def _choose(path: Path, sample: list[Line], text: str | int | None, label: str | int | None) -> _Columns:
    """If a column is named, the sample begins with the header."""
    header = sample[0].cells if sample and (isinstance(text, str) or isinstance(label, str)) else []
    if not (sample := sample[1:] if header else sample):
        raise DataError(f"{path} holds no tokens. {_LAYOUT}")
    widths = collections.Counter(len(line.cells) for line in sample)
    width = max(widths, key=lambda width: (widths[width], width > 1))
    if width == 1:
        line = next(line for line in sample if len(line.cells) == 1)
        raise DataError(f"{path}, line {line.number}: {line.text!r:.60} has one column. {_LAYOUT}")
    columns = _Columns(
        path,
        width,
        _number(path, "data.text", text or 0, header, width),
        _number(path, "data.label", width - 1 if label is None else label, header, width),
        label is not None,
    )
    if len(rows := [line.cells for line in sample if len(line.cells) == width]) > 2:  # else a line's fault says more
        columns.check(rows, text_chosen=text is not None)
    return columns


def _sentences(lines: Iterable[Line], columns: _Columns, comments: list[int]) -> Iterator[list[_Token]]:
    tokens: list[_Token] = []
    first = True
    for line in itertools.chain(lines, [Line(0, "", [])]):
        if not line.cells:
            yield from [tokens] if tokens else []
            tokens = []
        elif (fault := columns.fault(line)) is None:
            tokens.append(_Token(line.number, line.cells[columns.text], line.cells[columns.label].rstrip()))
            first = False
        elif not tokens and _COMMENT.match(line.text):  # "#" is a token too, so only what is no data is a comment
            comments.append(line.number)
        else:
            hint = " If this is a header, name its columns as data.text and data.label." if first else ""
            raise DataError(f"{columns.path}, line {line.number}: {fault}{hint}")


def _check_tags(path: Path, tokens: Iterable[_Token], scheme: Scheme) -> None:
    """Refuse a tag that is well-formed, but not of a kind with the others."""
    inside = [token for token in tokens if token.tag != schemes.OUTSIDE]
    typed, prefixes = 2 * sum(len(token.tag) > 1 for token in inside) > len(inside), scheme.prefixes
    for line, _, tag in inside:
        if tag[0] not in prefixes:
            raise DataError(
                f"{path}, line {line}: {tag!r:.60} is no tag of {scheme.name}, which the rest of the file follows. "
                f"Begin it with one of {' '.join(prefixes)}."
            )
        if typed and len(tag) == 1:
            raise DataError(f"{path}, line {line}: {tag!r} has no type, unlike the other tags. {_TAGS}")


def _corpus(file: TextFile, read: list[list[_Token]], comments: Sequence[int]) -> Corpus:
    path = file.path
    scheme = schemes.detect([token.tag for token in tokens] for tokens in read)
    _check_tags(path, itertools.chain.from_iterable(read), scheme)
    sentences, slips = [], []
    for tokens in read:
        found = schemes.entities([token.tag for token in tokens])
        for token, proper in zip(tokens, scheme.write(found, len(tokens)), strict=True):
            if token.tag[0] != proper[0]:
                slips.append(f"line {token.line}: {token.tag!r:.60} as {proper!r:.60}")
        sentences.append(Sentence(tuple(token.text for token in tokens), tuple(found)))
    sizes = [
        counted(len(read), "sentence"),
        counted(sum(map(len, read)), "token"),
        counted(sum(len(sentence.entities) for sentence in sentences), "entity", "entities"),
    ]
    notes = [f"{path}: {', '.join(sizes)} ({scheme.name}, {file.encoding.upper()})"]
    if comments:
        notes.append(f"skipped {counted(len(comments), 'comment')} (the first on line {comments[0]})")
    if slips:
        notes.append(f"corrected {counted(len(slips), 'tag')} that {scheme.name} does not allow there ({slips[0]})")
    if len(longest := max(read, key=len)) > _LONGEST_LIKELY:
        notes.append(f"warning: the sentence on line {longest[0].line} has {len(longest):,} tokens. {_LAYOUT}")
    return Corpus(tuple(sentences), scheme, "\n  ".join(notes))


def read(
    path: Path, text: str | int | None = None, label: str | int | None = None, encoding: str | None = None
) -> Corpus:
    """By default the tokens are in the first column and the tags in the last. A column's name implies a header."""
    file = open_text(path, encoding)
    filled = (line for line in split_lines(file) if line.cells)
    sample = list(itertools.islice(filled, _LINES_SAMPLED))
    sample = [line for line in sample if not _COMMENT.match(line.text)] or sample
    columns = _choose(path, sample, text, label)
    header = sample[0].number if isinstance(text, str) or isinstance(label, str) else None
    comments: list[int] = []
    lines = (line for line in split_lines(file) if line.number != header)
    if not (sentences := list(_sentences(lines, columns, comments))):
        raise DataError(f"{path} holds nothing but comments. {_LAYOUT}")
    return _corpus(file, sentences, comments)
