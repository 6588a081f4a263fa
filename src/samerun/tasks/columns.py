"""The columns of a task's tables, and which of their rows it takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.data.options import ReadOptions
from samerun.data.tables import Row, Table, open_table
from samerun.tasks import holdout
from samerun.tasks.config import TextData


def filled(texts: Sequence[str], fill: str | None) -> tuple[str, ...]:
    return tuple(text if fill is None or text.strip() else fill for text in texts)


@dataclass(frozen=True)
class TableColumns:
    files: Sequence[Path]
    texts: Sequence[str | int]
    labels: Sequence[str | int]
    """In a row's cells, these follow the texts."""
    options: ReadOptions
    fill: str | None = None
    takes_lists: bool = False
    """A label's cell may hold a list, as in JSON Lines or Parquet."""
    set_aside: frozenset[int] = frozenset()
    """The keys of the rows that `data.valid` takes from the training files."""
    is_validation: bool = False
    """Only the rows that are set aside are taken, in place of only the others."""

    @classmethod
    def of(cls, data: TextData, labels: Sequence[str | int] = ()) -> TableColumns:
        return cls(data.train, data.text, labels, data.options, data.fill)

    def open(self, path: Path) -> Table:
        return open_table(path, [*self.texts, *self.labels], self.options)

    def rows(self, table: Table) -> Iterator[Row]:
        count = len(self.texts)
        for row in table.rows(lists_from=count if self.takes_lists else None):
            if self.fill is not None:
                row = row._replace(cells=(*filled(row.cells[:count], self.fill), *row.cells[count:]))
            if not self.set_aside or (holdout.key_of(row.cells[:count]) in self.set_aside) == self.is_validation:
                yield row

    def all_rows(self) -> Iterator[Row]:
        return (row for path in self.files for row in self.rows(self.open(path)))

    def settings(self) -> list[Any]:
        """All that decides the rows besides the files, as JSON values."""
        aside = holdout.key_of([str(sorted(self.set_aside))])
        return [list(self.texts), list(self.labels), self.options.model_dump(), self.fill, aside, self.is_validation]

    def with_validation(
        self,
        valid: Sequence[Path] | float | None,
        seed: int,
        say: Callable[[str], None],
        classes_of: Callable[[Row], Sequence[Hashable]] = lambda _row: (),
    ) -> tuple[TableColumns, TableColumns | None]:
        """The rows to train on, and those to validate on. `classes_of` gives a row's labels, if they are classes."""
        if not isinstance(valid, float):
            return self, dataclasses.replace(self, files=valid) if valid else None
        count = len(self.texts)
        rows = ((holdout.key_of(row.cells[:count]), classes_of(row)) for row in self.all_rows())
        train = dataclasses.replace(self, set_aside=holdout.choose(rows, valid, seed, say))
        return train, dataclasses.replace(train, is_validation=True)
