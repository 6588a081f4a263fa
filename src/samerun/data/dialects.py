"""Tell a delimited file's delimiter, and whether its quote marks are syntax or text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from samerun.data.columns import Columns, count_named, names_in
from samerun.data.delimited import Dialect, QuoteError, quoted_positions, split_quoted, split_records
from samerun.data.layout import MOST_TITLES, usual_width
from samerun.data.options import ReadOptions
from samerun.data.source import Record, TableSource, sample_of
from samerun.data.text import TextFile
from samerun.errors import DataError

_DELIMITERS = {
    "\t": "tabs",
    ",": "commas",
    ";": "semicolons",
    "|": "bars",
    ", ": "commas with a space",
    "; ": "semicolons with a space",
}
_SEP_LINE = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*[\r\n]', re.IGNORECASE)
_COMMA_OUTSIDE_NUMBER = re.compile(r"(?<!\d),|,(?!\d)")
_SMALL_FILE = 1000  # lines


@dataclass(frozen=True)
class _Trial:
    """What one delimiter makes of the first rows."""

    dialect: Dialect
    note: str | None
    has_names: bool
    agreement: float  # the share of rows that have the usual width, if that is more than one cell
    width: int


def open_delimited(file: TextFile, usual: str, columns: Columns, options: ReadOptions) -> TableSource:
    """`usual` is the delimiter that the file's suffix suggests."""
    declared = _SEP_LINE.match(file.start)
    skip = max(options.skip_rows or 0, 1 if declared else 0)
    chosen = options.delimiter or (declared[1] if declared else None) or {"tsv": "\t"}.get(options.format or "")
    if chosen:
        dialect, note = _dialect(file, chosen, skip, options)
    else:
        present = [usual, *(other for other in _DELIMITERS if other != usual and other in file.start)]
        if usual == "\t" and set(columns) <= {0} and 2 * file.start.count(", ") > file.start.count(","):
            present = [usual]  # one column of prose
        best = _best(file, [_try(file, *_dialect(file, each, skip, options), columns) for each in present])
        dialect, note = best.dialect, best.note
    name = _DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))
    facts = [f"separated by {name}", file.encoding.upper()]
    if dialect.quoting == (dialect.delimiter == "\t"):
        facts.append(f"quoting {'on' if dialect.quoting else 'off'}")
    advice = f"A cell that holds {name} or line breaks must be in double quotes"
    advice += "." if dialect.quoting else ", with data.quoting set to true."
    records = partial(split_records, file, dialect)
    return TableSource(file.path, records, tuple(facts), (note,) if note else (), ragged_advice=advice)


def _dialect(file: TextFile, delimiter: str, skip: int, options: ReadOptions) -> tuple[Dialect, str | None]:
    if options.quoting is not None:
        return Dialect(delimiter, options.quoting, skip, trusted=True), None
    dialect = Dialect(delimiter, True, skip)
    if delimiter != "\t":
        return dialect, None
    quoting, note = _tsv_quoting(file, dialect)
    return replace(dialect, quoting=quoting), note


def _try(file: TextFile, dialect: Dialect, note: str | None, columns: Columns) -> _Trial:
    failed = []

    def until_error(records: Iterator[Record]) -> Iterator[Record]:
        with suppress(QuoteError):
            yield from records
            return
        failed.append(True)

    with closing(split_records(file, dialect)) as records:
        sample = sample_of(until_error(records))
    width, wanted = usual_width(sample), names_in(columns)
    full = [cells for _, cells in sample if len(cells) == width]
    has_names = bool(wanted) and any(count_named(cells, wanted) == len(wanted) for cells in full[: MOST_TITLES + 1])
    agreement = len(full) / (len(sample) + len(failed)) if width > 1 else 0.0
    return _Trial(dialect, note, has_names, agreement, width)


def _best(file: TextFile, trials: list[_Trial]) -> _Trial:
    """The first trial is the suffix's delimiter. Another must split most rows alike to be preferred."""
    trials = [trials[0], *(trial for trial in trials[1:] if trial.agreement > 0.5 or trial.has_names)]
    top = max((trial.has_names, trial.agreement) for trial in trials)
    tied = {trial.dialect.delimiter: trial for trial in trials if (trial.has_names, trial.agreement) == top}
    for spaced in (", ", "; "):
        if spaced in tied and spaced[0] in tied and top[1]:
            # A quote right after the bare delimiter opens a cell, in which the spaced one may be text.
            is_spaced = tied[spaced].width == tied[spaced[0]].width and f'{spaced[0]}"' not in file.start
            del tied[spaced[0] if is_spaced else spaced]
    if "\t" in tied and top[1]:
        return tied["\t"]
    if len(tied) > 1 and top[1] and not _COMMA_OUTSIDE_NUMBER.search(file.start):
        tied.pop(",", None)  # decimal commas
    if len(tied) > 1 and top[1]:
        raise DataError(
            f"{file.path}: its rows split as evenly at {' as at '.join(_DELIMITERS[each] for each in tied)}. "
            "Set data.delimiter to the one that separates the columns."
        )
    return next(iter(tied.values()))


def _tsv_quoting(file: TextFile, dialect: Dialect) -> tuple[bool, str | None]:
    """Most TSV has no quoting, so it is on only if the whole file is as a program that quotes would write it."""
    rows = quoted_rows = escaped = first = 0
    spans_cells = bare_comma = needless = False
    with closing(file.numbered()) as numbered:
        lines = islice(numbered, dialect.skip_lines, None)
        for number, line in lines:
            if not line.isspace():
                rows += 1
            if '"' not in line:
                bare_comma = bare_comma or "," in line
                continue
            try:
                cells, written = split_quoted(line, lines, dialect)
            except QuoteError:
                return False, _doubt(first) if escaped > 1 else None
            quoted = quoted_positions(cells, written, dialect.delimiter)
            enclosed = set(quoted)
            if any('"' in cell for at, cell in enumerate(cells) if at not in enclosed):
                return False, _doubt(first) if escaped > 1 else None
            inside = "".join(cells[at] for at in quoted)
            first, quoted_rows, escaped = first or number, quoted_rows + 1, escaped + ('"' in inside)
            spans_cells = spans_cells or any(char in inside for char in "\t\r\n")
            needless = needless or any("," not in cells[at] for at in quoted)
    if not quoted_rows:
        return False, None
    always = quoted_rows >= max(rows - 1, min(rows, 2))  # but for the header
    for_commas = not (needless or bare_comma)  # as Excel does
    # One such cell in a large file is more likely a leftover in its text than its writer's habit.
    habit = escaped > 1 or ((escaped or for_commas) and (quoted_rows > 1 or rows < _SMALL_FILE))
    return (True, None) if spans_cells or always or habit else (False, _doubt(first))


def _doubt(line: int) -> str:
    return f"the quote marks around a cell on line {line:,} are kept as text; set data.quoting to true to remove them"
