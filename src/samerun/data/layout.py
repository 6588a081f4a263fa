"""Find where a table starts, whether it has a header, and how wide it is."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from samerun.data.columns import Columns, count_named, names_in
from samerun.data.headers import RowKind, is_number, judge
from samerun.data.options import ReadOptions
from samerun.data.source import Record, TableSource, excerpt
from samerun.errors import DataError

MOST_TITLES = 20
TOTAL_WORDS = frozenset(("Total", "TOTAL", "Grand Total", "Subtotal", "合计", "总计", "小计"))


@dataclass(frozen=True)
class TableLayout:
    titles: list[Record]  # what stands above the table
    header: Record | None
    first_line: int  # no row is above this
    width: int  # without the empty columns at the right
    written_width: int  # with them


def usual_width(sample: list[Record]) -> int:
    """The commonest number of cells. In a tie, a lone cell is more likely a title than a row."""
    counts = Counter(len(cells) for _, cells in sample)
    return max(counts, key=lambda width: (counts[width], width > 1), default=0)


def used_width(cells: list[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)


def find_layout(source: TableSource, sample: list[Record], columns: Columns, options: ReadOptions) -> TableLayout:
    if source.names is not None:
        return TableLayout([], None, 0, len(source.names), len(source.names))
    if not source.may_have_header:
        start, headed = 0, bool(names_in(columns)) if options.header is None else options.header
    else:
        start, headed = _find_start(source, sample, names_in(columns), options)
    table = sample[start:]
    if source.ragged_advice is None:
        written = max(len(cells) for _, cells in table)
    else:
        written = len(table[0][1]) if headed else usual_width(table)
    width = max(used_width(cells[:written]) for _, cells in table)
    width = max([width, *(column + 1 for column in columns if isinstance(column, int) and column < written)])
    first_line = table[0][0] if headed or start else 0
    return TableLayout(sample[:start], table[0] if headed else None, first_line, width, written)


def _find_start(source: TableSource, sample: list[Record], wanted: set[str], options: ReadOptions) -> tuple[int, bool]:
    """The index of the table's first record, and whether that is a header."""
    rows = [cells for _, cells in sample]
    reach = 1 if options.skip_rows is not None else min(MOST_TITLES + 1, len(rows))
    filled = sorted(map(_filled, rows))[len(rows) // 2]
    first_full = next((at for at in range(reach) if not _may_be_title(rows[at], filled)), 0)
    if wanted and options.header is not False:
        best = max(range(reach), key=lambda at: (count_named(rows[at], wanted), at >= first_full))
        return best if count_named(rows[best], wanted) else first_full, True
    if options.header is not False:
        for at in range(first_full, reach):
            if (at == first_full or _set_apart(sample, at)) and judge(rows[at], rows[at + 1 :]) is RowKind.HEADER:
                return at, True
    if options.header:
        return first_full, True
    if options.header is None and judge(rows[first_full], rows[first_full + 1 :]) is not RowKind.DATA:
        raise DataError(
            f"{source.path}, {source.unit} {sample[first_full][0]}: {excerpt(' | '.join(rows[first_full]))} could be "
            "a header or the first row. Set data.header to true or false, or give the columns by name."
        )
    # With no header below it, a line padded to full width may be a row with empty cells. It takes more to be a title.
    width = usual_width(sample)
    unlike_any_row = filled > 2 and all(_filled(cells) > 1 for cells in rows[first_full:])
    if first_full and (unlike_any_row or _after_gap(sample, first_full)):
        return first_full, False
    return next((at for at in range(first_full) if len(rows[at]) >= width), first_full), False


def is_total(cells: list[str]) -> bool:
    """A spreadsheet's line of sums: the word, then only numbers and gaps. Without a gap it could be a labelled text."""
    numbers = [cell for cell in cells[1:] if cell.strip()]
    return cells[0] in TOTAL_WORDS and 0 < len(numbers) < len(cells) - 1 and all(map(is_number, numbers))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _may_be_title(cells: list[str], filled: int) -> bool:
    return _filled(cells) == 1 < filled or (cells[0].startswith("# ") and _filled(cells) != filled)


def _set_apart(sample: list[Record], at: int) -> bool:
    """Whether a record follows a blank line, or is wider than all before it, as below "Exported,2024-05-01"."""
    wider = all(_filled(cells) < _filled(sample[at][1]) for _, cells in sample[:at])
    return wider or (_after_gap(sample, at) and all(_filled(cells) <= 2 for _, cells in sample[:at]))


def _after_gap(sample: list[Record], at: int) -> bool:
    line, above = sample[at - 1]
    return sample[at][0] > line + 1 + sum(cell.count("\n") for cell in above)
