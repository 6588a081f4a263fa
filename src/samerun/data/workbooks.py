"""Read one sheet of an xlsx workbook."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from samerun.data.columns import Columns, count_named, names_in
from samerun.data.files import open_bytes
from samerun.data.layout import MOST_TITLES
from samerun.data.options import ReadOptions
from samerun.data.source import Records, TableSource, Unusable, cell_text, is_blank, missing_package
from samerun.errors import DataError

_LAST_ROW = 1 << 20  # Excel's limit; openpyxl would count up to any row number in a damaged file
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
_NO_VALUE = "a formula that was never calculated. Open the workbook in a spreadsheet program and save it"


def open_workbook(path: Path, columns: Columns, options: ReadOptions) -> TableSource:
    with _workbook(path, formulas=True) as book:
        titles = [sheet.title for sheet in book.worksheets]
        if options.sheet is None:
            title = _only_fitting_sheet(path, book, names_in(columns))
        elif (chosen := _chosen_sheet(titles, options.sheet)) is not None:
            title = chosen
        else:
            raise DataError(f"{path} has no sheet {options.sheet!r}. Its sheets, numbered from 0, are {titles}.")
    fact = f"sheet {title!r}" + (f" of {len(titles)} sheets" if len(titles) > 1 else "")
    return TableSource(
        path, partial(_records, path, title, options.skip_rows or 0), ("xlsx", fact), unit="row", typed=True
    )


@contextmanager
def _workbook(path: Path, formulas: bool) -> Iterator[Any]:
    try:
        import openpyxl
    except ImportError:
        raise missing_package(path, "openpyxl") from None
    with open_bytes(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if not any(name.startswith("xl/") for name in archive.namelist()):
                    raise DataError(f"{path} is a zip archive but no xlsx workbook. Unpack it, or save it as xlsx.")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about styles and extensions, which are not read
                book = openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
            with closing(book):
                yield book
        except DataError:
            raise
        except Exception as error:  # openpyxl has no error of its own for a damaged file
            raise DataError(
                f"{path} cannot be read as an xlsx workbook: {str(error)[:200]!r}. Copy it or save it again."
            ) from None


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs declare a size that is too small, and the rest would be lost
    for number, row in enumerate(sheet.iter_rows()):
        if number > 2 * _LAST_ROW and not row:
            raise ValueError("a row's number is beyond the end of a sheet")
        yield row


def _chosen_sheet(titles: list[str], sheet: str | int) -> str | None:
    if isinstance(sheet, int) and 0 <= sheet < len(titles):
        return titles[sheet]
    return next((title for title in titles if title.strip().casefold() == str(sheet).strip().casefold()), None)


def _only_fitting_sheet(path: Path, book: Any, wanted: set[str]) -> str:
    tops: dict[str, list[list[str]]] = {}
    for sheet in book.worksheets:
        rows = ([cell_text(cell.value) for cell in row] for row in _rows(sheet))
        top = list(islice((cells for cells in rows if not is_blank(cells)), MOST_TITLES + 1))
        if top and sheet.sheet_state == "visible":
            tops[sheet.title] = top
    if not tops:
        raise DataError(f"{path} has no visible sheet with anything in it. To read a hidden one, set data.sheet.")
    named = {title: max(count_named(cells, wanted) for cells in top) for title, top in tops.items()}
    fitting = [title for title in tops if named[title] == max(named.values())]
    if len(fitting) > 1:
        raise DataError(f"{path} has several sheets that could be the table: {fitting}. Name one in data.sheet.")
    return fitting[0]


def _records(path: Path, title: str, skip: int) -> Records:
    """openpyxl gives formulas or their results, never both. A second reader starts at the first formula."""
    with ExitStack() as stack:
        book = stack.enter_context(_workbook(path, formulas=True))
        results: Iterator[tuple[int, Any]] | None = None
        for number, row in islice(enumerate(_rows(book[title]), 1), skip, None):
            if any(cell.data_type == "f" for cell in row):
                results = results or enumerate(_rows(stack.enter_context(_workbook(path, formulas=False))[title]), 1)
                calculated = next(cells for at, cells in results if at == number)
                yield number, [_result(cell, result) for cell, result in zip(row, calculated, strict=True)]
            else:
                yield number, [_text(cell) for cell in row]


def _result(cell: Any, result: Any) -> str:
    if cell.data_type == "f" and result.value is None and result.data_type != "str":
        return Unusable.because(cell.value if isinstance(cell.value, str) else "=", _NO_VALUE)
    return _text(result)


def _text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e" and value:
        return Unusable.because(value, "a spreadsheet error. Correct the cell or clear it")
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), value) if "_x" in value else value
    if isinstance(value, float):  # spreadsheets show 15 digits, so 0.1 + 0.2 is 0.3 there
        value = float(f"{value:.15g}")
    return cell_text(value)
