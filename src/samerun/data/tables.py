"""Stream chosen columns of a user's table as text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from samerun.data.columns import position_of
from samerun.data.formats import open_source
from samerun.data.layout import TOTAL_WORDS, TableLayout, find_layout, is_total
from samerun.data.options import ReadOptions
from samerun.data.source import Records, TableSource, Unusable, excerpt, is_blank, sample_of
from samerun.errors import DataError
from samerun.wording import counted, plural

__all__ = ["Dropped", "ReadOptions", "Row", "Table", "open_table"]

_LINES_KEPT = 3


class Row(NamedTuple):
    line: int  # where the row starts, from 1; in a sheet or Parquet, the row's number
    cells: tuple[str, ...]  # the columns asked for, in that order
    everything: Sequence[str]  # all columns, in step with Table.names


@dataclass(frozen=True)
class Dropped:
    count: int
    lines: tuple[int, ...]  # the first few


class Table:
    """A file whose format, header and columns are settled. It holds nothing open between passes."""

    def __init__(self, path: Path, columns: Sequence[str | int], options: ReadOptions) -> None:
        self.path = path
        self.dropped: dict[str, Dropped] = {}
        self._kept: int | None = None
        self._source = source = self._open(columns, options)
        with closing(source.records()) as records:
            sample = sample_of(records)
        if not sample:
            raise DataError(f"{path} has no rows" + (" below data.skip_rows." if options.skip_rows else "."))
        self._layout = layout = self._fit(find_layout(source, sample, columns, options))
        self.names = source.names
        self.facts = source.facts  # what was detected, such as the delimiter and the encoding
        if layout.header is not None:
            self.names = tuple(name.strip() for name in _resized(layout.header[1], layout.width))
        self.positions = tuple(position_of(column, self.names, layout.width, path) for column in columns)
        if sample[-1] is layout.header:
            raise DataError(f"{path} has a header but no rows.")

    def _open(self, columns: Sequence[str | int], options: ReadOptions) -> TableSource:
        return open_source(self.path, columns, options)

    def _fit(self, layout: TableLayout) -> TableLayout:
        """A subclass may adjust the layout here, if it needs more than the first rows show."""
        return layout

    @contextmanager
    def _below_header(self) -> Iterator[Records]:
        """The records after the header.

        Line numbers would not do: in a JSON array, rows may share the header's line.
        """
        with closing(self._source.records()) as records:
            if self._layout.header is not None:
                next((record for record in records if record == self._layout.header), None)
            yield records

    def rows(self, *, lists_from: int | None = None) -> Iterator[Row]:
        """One pass over the file. Each pass counts the dropped rows afresh.

        The cells from `lists_from` on may hold lists, which come as JSON.
        """
        self.dropped, self._kept = {}, 0
        layout, pick, typed = self._layout, _picker(self.positions), self._source.typed
        width, first_line = layout.width, layout.first_line
        headers = self._repeated_headers()
        with self._below_header() as records:
            for line, cells in records:
                if line < first_line:
                    continue
                if not (cells and cells[0].strip()) and is_blank(cells):
                    self._count_dropped(line, "blank")
                elif cells in headers:
                    self._count_dropped(line, "repeated header")
                elif cells[0] in TOTAL_WORDS and is_total(cells[:width]):
                    self._count_dropped(line, "totals")
                else:
                    if len(cells) != width:
                        cells = self._fitted(line, cells)
                    row = Row(line, pick(cells), cells)
                    if typed and Unusable in map(type, row.cells):
                        self._refuse_unusable(row, lists_from)
                    self._kept += 1
                    yield row

    def drop(self, row: Row, reason: str) -> None:
        """Count a row that a task will not use. `reason` is a few words, such as "empty text"."""
        self._kept = (self._kept or 1) - 1
        self._count_dropped(row.line, reason)

    def describe(self) -> str:
        """What was detected; and after a pass, how many rows were kept and which were dropped."""
        source, layout = self._source, self._layout
        facts = list(source.facts)
        if layout.header is not None:
            facts.append(f"header on {source.unit} {layout.header[0]}")
        elif source.names is None and source.may_have_header:
            facts.append("no header")
        count = "" if self._kept is None else f" {counted(self._kept, 'row')}"
        lines = [f"{self.path}:{count} ({', '.join(facts)})"]
        if layout.titles:
            above = excerpt(" ".join(layout.titles[0][1]).strip())
            lines.append(f"skipped {counted(len(layout.titles), source.unit)} above the table, from {above}")
        for reason, dropped in self.dropped.items():
            places = ", ".join(map(str, dropped.lines)) + (", ..." if dropped.count > len(dropped.lines) else "")
            unit = plural(dropped.count, source.unit)
            lines.append(f"dropped {counted(dropped.count, 'row')}: {reason} ({unit} {places})")
        return "\n  ".join([*lines, *source.notes])

    def _count_dropped(self, line: int, reason: str) -> None:
        before = self.dropped.get(reason, Dropped(0, ()))
        self.dropped[reason] = Dropped(before.count + 1, (*before.lines, line)[:_LINES_KEPT])

    def _repeated_headers(self) -> tuple[list[str], ...]:
        """The forms in which the header recurs in joined files. In a single column, the same word may well be data."""
        if self._layout.header is None or self._layout.width == 1:
            return ()
        cells = self._layout.header[1]
        return cells, ["\ufeff" + cells[0], *cells[1:]]

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        """Only empty cells at the right may come and go: any other difference may have shifted the columns."""
        layout, advice = self._layout, self._source.ragged_advice
        if advice is not None and (len(cells) < layout.width or not is_blank(cells[layout.written_width :])):
            norm = "the header has" if layout.header else "other rows have"
            raise DataError(
                f"{self.path}, line {line}: this row has {counted(len(cells), 'cell')}, but {norm} {layout.width}: "
                f"{excerpt(' | '.join(cells))}. {advice}"
                + (" To read whole lines, set data.format to text." if self.positions == (0,) else "")
            )
        return _resized(cells, layout.width)

    def _refuse_unusable(self, row: Row, lists_from: int | None = None) -> None:
        for index, (at, cell) in enumerate(zip(self.positions, row.cells, strict=True)):
            may_be_list = lists_from is not None and index >= lists_from
            if isinstance(cell, Unusable) and not (may_be_list and cell.startswith("[")):
                column = excerpt(self.names[at]) if self.names else at
                where = f"{self.path}, {self._source.unit} {row.line}"
                raise DataError(f"{where}: column {column} holds {excerpt(cell)}, which is {cell.why}.")


def open_table(path: Path, columns: Sequence[str | int], options: ReadOptions = ReadOptions()) -> Table:  # noqa: B008
    """`columns` are names, or numbers from 0. Whatever is wrong with the file raises DataError, here or in `rows`."""
    return Table(Path(path), columns, options)


def _picker(positions: tuple[int, ...]) -> Callable[[list[str]], tuple[str, ...]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return (lambda cells: (cells[positions[0]],)) if positions else (lambda cells: ())


def _resized(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))
