"""Read any text file line by line, whatever its encoding and line ends."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

import chardet

from samerun.data.files import first_bytes, open_bytes
from samerun.errors import DataError

LONGEST_ROW = 1 << 27
"""The longest row, in characters. Without a limit, a large file that has no line breaks would be read into memory."""
_START_BYTES = 1 << 18
_LONE_CR = re.compile(r"\r(?![\r\n])")
_UNICODE_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_DETECTABLE = (
    *(*_UNICODE_WITH_MARK, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"),
    *("gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"),
)
"""Not the one-byte code pages: any bytes fit them, so UTF-8 with one damaged line would be misread from end to end."""
_LEAST_CONFIDENCE = 0.015
"""Below this, chardet has named an East Asian encoding that only fits by chance, as with cp1252 or damaged UTF-8."""
_INSIDE_ASCII_RUN = re.compile(rb"(?<=[\x01-\x7f]{2})(?:[\x01-\x7f]{2})+(?=[\x01-\x7f]{2})")
"""Matches whole pairs of bytes, so that UTF-16 stays aligned when they are removed."""
_CLEARLY_UTF8 = 12
"""Text in another encoding does not form this many non-ASCII UTF-8 characters by accident."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    start: str  # the first lines, to tell the format by; the last may be cut off
    cr_ends_lines: bool

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open the file as text, after any byte-order mark. Line ends are left as they are."""
        with open_bytes(self.path) as file:
            text = io.TextIOWrapper(file, self.encoding, newline="" if self.cr_ends_lines else "\n")
            try:
                if text.read(1) != "\ufeff":
                    text.seek(0)
                yield text
            except UnicodeError:
                raise _undecodable(self.path, self.encoding) from None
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


def _undecodable(path: Path, encoding: str) -> DataError:
    """The error for a file that is not in `encoding` throughout. It names the first line that is not."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file:
        try:
            while block := file.read(_START_BYTES):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        except UnicodeError:
            pass  # a codec that gives no position
    return DataError(
        f"{path}, line {line}: this is not valid {encoding.upper()}. If the whole file is in another encoding, save it "
        "as UTF-8, or set data.encoding: Excel in Western languages writes cp1252. Otherwise the file is not text, is "
        "damaged, or was joined from files in different encodings."
    )


def _sample(path: Path, start: bytes) -> bytes:
    """The first text that is not ASCII. Runs of ASCII are cut short, or they would outweigh a few Chinese words."""
    with open_bytes(path) as file:
        blocks = iter(partial(file.read, _START_BYTES), b"")
        block = next((block + file.read(_START_BYTES) for block in blocks if not block.isascii()), start[:1024])
    return _INSIDE_ASCII_RUN.sub(b"", block)


def _encoding(sample: bytes, chosen: str | None) -> str:
    found = chardet.detect(sample, compat_names=False, include_encodings=_DETECTABLE, no_match_encoding=None)
    detected = found["encoding"] if found["confidence"] >= _LEAST_CONFIDENCE else None
    if chosen is None or (chosen == "utf-16" and detected in ("utf-16-le", "utf-16-be")):
        return detected or "utf-8"
    # One data.encoding serves all of a config's files, and its model's later inputs. Some of those may be Unicode.
    if detected == "utf-8" and sum(not char.isascii() for char in sample.decode("utf-8", "ignore")) >= _CLEARLY_UTF8:
        return "utf-8"
    return detected if detected in _UNICODE_WITH_MARK else chosen


def open_text(path: Path, encoding: str | None = None) -> TextFile:
    """`encoding` is the user's data.encoding. Without one, the encoding is detected."""
    raw = first_bytes(path, _START_BYTES)
    encoding = _encoding(_sample(path, raw), encoding).removesuffix("-sig")
    try:
        start = raw.decode(encoding, "replace").removeprefix("\ufeff")
    except UnicodeError:
        raise _undecodable(path, encoding) from None
    # A lone CR ends a line only where that is the file's habit. Elsewhere it is part of someone's text.
    cr_ends_lines = len(_LONE_CR.findall(start)) > start.count("\n") and not start.endswith("\n")
    return TextFile(path, encoding, start, cr_ends_lines)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1, without its line end. Blank lines are included."""
    return open_text(path, encoding).lines()
