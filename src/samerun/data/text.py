"""Read any text file line by line, whatever its encoding and line ends."""

from __future__ import annotations

import io
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from samerun.data.charsets import detect_encoding, undecodable
from samerun.data.files import first_bytes, open_bytes
from samerun.errors import DataError

__all__ = ["TextFile", "open_text", "read_lines"]

LONGEST_ROW = 1 << 27
"""In characters. Without a limit, a large file that has no line breaks would be read into memory."""
_START_BYTES = 1 << 18
_LONE_CR = re.compile(r"\r(?![\r\n])")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    start: str  # the first lines, to tell the format by; the last may be cut off
    cr_ends_lines: bool

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Past the byte-order mark, with line ends left as they are."""
        with open_bytes(self.path) as file:
            text = io.TextIOWrapper(file, self.encoding, newline="" if self.cr_ends_lines else "\n")
            try:
                if text.read(1) != "\ufeff":
                    text.seek(0)
                yield text
            except UnicodeError:
                raise undecodable(self.path, self.encoding) from None
            finally:
                text.close()

    def numbered(self) -> Generator[tuple[int, str], None, None]:
        """Each line with its end."""
        with self.open() as text:
            for number, line in enumerate(iter(partial(text.readline, LONGEST_ROW + 1), ""), 1):
                if len(line) > LONGEST_ROW:
                    raise too_long(self.path, number)
                yield number, line

    def lines(self) -> Generator[tuple[int, str], None, None]:
        with closing(self.numbered()) as lines:
            for number, line in lines:
                yield number, line.rstrip("\r\n")


def too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: this row is over the limit of {LONGEST_ROW:,} characters. Give each text its own line."
    )


def open_text(path: Path, encoding: str | None = None) -> TextFile:
    encoding = detect_encoding(path, encoding).removesuffix("-sig")
    try:
        start = first_bytes(path, _START_BYTES).decode(encoding, "replace").removeprefix("\ufeff")
    except UnicodeError:
        raise undecodable(path, encoding) from None
    # A lone CR ends a line only where that is the file's habit. Elsewhere it is part of someone's text.
    cr_ends_lines = len(_LONE_CR.findall(start)) > start.count("\n") and not start.endswith("\n")
    return TextFile(path, encoding, start, cr_ends_lines)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1, without its line end. Blank lines are included."""
    return open_text(path, encoding).lines()
