"""Read Parquet a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from samerun.data.files import open_bytes
from samerun.data.source import Records, TableSource, cell_text, missing_package
from samerun.errors import DataError

_BATCH_ROWS = 1024


def open_parquet(path: Path) -> TableSource:
    with _reader(path) as reader:
        names = tuple(reader.schema_arrow.names)
    return TableSource(path, partial(_records, path), ("Parquet",), unit="row", names=names, typed=True)


@contextmanager
def _reader(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise missing_package(path, "pyarrow") from None
    with open_bytes(path) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise DataError(
                f"{path} cannot be read as Parquet: {str(error).strip()[:200]!r}. Copy or export it again."
            ) from None


def _records(path: Path) -> Records:
    number = 0
    with _reader(path) as reader:
        for batch in reader.iter_batches(_BATCH_ROWS, use_threads=False):
            batch.validate(full=True)  # converting a damaged batch can crash the process
            for cells in zip(*map(_texts, batch.columns), strict=True):
                number += 1
                yield number, list(cells)


def _texts(column: Any) -> list[str]:
    import pyarrow

    if pyarrow.types.is_float32(column.type):  # or 0.1 would read as 0.10000000149011612
        column = column.cast(pyarrow.string()).cast(pyarrow.float64())
    elif pyarrow.types.is_timestamp(column.type):  # Python has no nanoseconds
        column = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    return [value if type(value) is str else cell_text(value) for value in column.to_pylist()]
