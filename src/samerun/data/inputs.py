"""Read a file for prediction: every row in its place, the empty ones too, with all of its columns."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import count, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from samerun.data.layout import TableLayout, used_width
from samerun.data.options import ReadOptions
from samerun.data.source import TableSource, Unusable, is_blank
from samerun.data.tables import Row, Table
from samerun.data.text import read_lines
from samerun.patching import override


class Words(str):
    """A text that came as a list of its tokens."""

    tokens: tuple[str, ...]

    @classmethod
    def of(cls, tokens: Sequence[str]) -> Words:
        text = cls(" ".join(tokens))
        text.tokens = tuple(tokens)
        return text


class Entry(NamedTuple):
    line: int
    texts: tuple[str, ...]
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Input:
    names: tuple[str, ...]
    """The names of all columns. No two are alike."""
    text_names: tuple[str, ...]
    entries: Callable[[], Iterator[Entry]]
    description: str


def unique(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Make the names distinct. A name that is taken gets a number: `label_2`."""
    names, used = list(names), set(taken)
    reserved = used | set(names)
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(2))
    for at, name in enumerate(names):
        if name in used:
            names[at] = next(other for number in numbers[name] if (other := f"{name}_{number}") not in reserved)
        used.add(names[at])
        reserved.add(names[at])
    return names


def _as_words(cell: str) -> str:
    if isinstance(cell, Unusable) and cell.startswith("["):
        with suppress(ValueError):
            tokens = json.loads(cell)
            if all(isinstance(token, str) for token in tokens):
                return Words.of(tokens)
    return cell


class _WholeTable(Table):
    def __init__(self, path: Path, columns: Sequence[str | int], options: ReadOptions) -> None:
        super().__init__(path, columns, options)
        self._options, width = options, self._layout.width
        given = self.names or ["text" if width == 1 else ""] * width
        self.keys = unique(name or f"column_{at}" for at, name in enumerate(given))
        self._has_objects = self._source.facts[0] == "JSON Lines" and self._source.names is not None

    @override
    def _open(self, columns: Sequence[str | int], options: ReadOptions) -> TableSource:
        source = super()._open(columns, options)
        return source.with_late_columns() if source.with_late_columns else source

    @override
    def _fit(self, layout: TableLayout) -> TableLayout:
        """Widen the layout to the widest row. A last column without a name may be empty in all the first rows."""
        ragged = self._source.ragged_advice is None
        if self._source.names is not None or (not ragged and layout.width == layout.written_width):
            return layout
        with closing(self._source.records()) as records:
            rows = (cells for line, cells in records if line >= layout.first_line)
            used = max(used_width(cells if ragged else cells[: layout.written_width]) for cells in rows)
        return replace(layout, width=max(layout.width, used))

    def _objects(self) -> Iterator[dict[str, Any] | None]:
        """Each record's JSON object.

        Unlike the cells, these keep their types, and the keys that only late rows have.
        """
        for _, line in islice(read_lines(self.path, self._options.encoding), self._options.skip_rows, None):
            try:
                value = json.loads(line.strip().removeprefix("\ufeff"), strict=False, parse_constant=lambda _: None)
            except (ValueError, RecursionError):  # blank; or malformed, and then the table's reader explains it
                value = None
            yield value if isinstance(value, dict) else None

    def all_names(self) -> tuple[str, ...]:
        if self._has_objects:
            return tuple({key: None for value in self._objects() for key in value or ()})
        return tuple(self.keys)

    def _is_no_row(self, cells: list[str], value: object) -> bool:
        """Whether to skip a record.

        An empty line is skipped, except in a file of one column, where it is an empty text.
        """
        if self._has_objects:
            return value is None
        return (len(cells) <= 1 < self._layout.width and is_blank(cells)) or cells in self._repeated_headers()

    def entries(self) -> Iterator[Entry]:
        width, objects = self._layout.width, self._objects() if self._has_objects else repeat(None)
        with self._below_header() as records:
            for (line, cells), value in zip(records, objects, strict=False):
                if line < self._layout.first_line or self._is_no_row(cells, value):
                    continue
                cells = [""] * width if is_blank(cells) and len(cells) != width else self._fitted(line, cells)
                texts = tuple(_as_words(cells[at]) for at in self.positions)
                if Unusable in map(type, texts):
                    self._refuse_unusable(Row(line, texts, cells))
                yield Entry(line, texts, dict(zip(self.keys, cells, strict=True)) if value is None else value)


def open_input(path: Path, columns: Sequence[str | int], options: ReadOptions) -> Input:
    table = _WholeTable(path, columns, options)
    return Input(table.all_names(), tuple(table.keys[at] for at in table.positions), table.entries, table.describe())
