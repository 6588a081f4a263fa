"""Tell a file's encoding. Only Unicode and GB18030 are taken unasked: the others pass for one another."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from samerun.data.files import first_bytes, open_bytes
from samerun.errors import DataError

_BLOCK = 1 << 18
_MARKS = (  # UTF-32's mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OFFERED = ("gb18030", "big5", "shift_jis", "euc_kr", "cp1252", "cp1251")
_BEYOND_CHANCE = 12  # so many non-ASCII characters in another encoding are never valid UTF-8 by accident
_HIGH_BYTE = re.compile(rb"[\x80-\xff]")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_UTF8_CHINESE = re.compile(rb"[\xe4-\xe9][\x80-\xbf]{2}(?:[\xe3-\xe9\xef][\x80-\xbf]{2}){2}")
_ALONE = re.compile(r"(?<![^\x00-\x7f])[^\x00-\x7f](?![^\x00-\x7f])")


def detect_encoding(path: Path, chosen: str | None) -> str:
    """One setting serves all of a config's files, so `chosen` gives way where a file proves to be Unicode."""
    start = first_bytes(path, _BLOCK)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if chosen not in (None, "utf-16"):
        proved = _non_ascii(start.decode("utf-8", "ignore")) >= _BEYOND_CHANCE and _decode(start, "utf-8")
        return "utf-8" if proved else str(chosen)
    if wide := _unmarked_utf16(start):
        return wide
    if chosen:
        return "utf-16-le"
    if len(_CONTROL_BYTE.findall(start)) > 8 + len(start) // 20:
        raise DataError(f"{path} is not text, xlsx or Parquet. If it is text, name its encoding in data.encoding.")
    return _narrow_encoding(path)


def undecodable(path: Path, encoding: str) -> DataError:
    """The error for a file that is not in `encoding` throughout, with the line where it stops being so."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file:
        try:
            while block := file.read(_BLOCK):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        except UnicodeError:
            pass  # a codec that gives no position
    return DataError(
        f"{path}, line {line}: this is not valid {encoding.upper()}. The file is damaged, cut short, or joined from "
        "files in different encodings. Mend the line; or, if the whole file is in another encoding, set data.encoding."
    )


def _decode(start: bytes, encoding: str) -> str | None:
    """Allows a character cut off at the end."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(start)
    except UnicodeError:
        return None


def _non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _unmarked_utf16(start: bytes) -> str | None:
    if b"\0" not in start:
        return None
    found = []
    for encoding in ("utf-16-le", "utf-16-be"):
        if text := _decode(start, encoding):
            plain = len(text) - _non_ascii(text) - 2 * text.count("\0")
            found.append((text.count("\n"), plain / len(text), encoding))
    breaks, plain_share, encoding = max(found, default=(0, 0.0, ""))
    # A stray NUL in UTF-8 can lie beside a line feed, but not beside all of them.
    whole_lines = breaks > 1 and breaks == start.count(b"\n") if _decode(start, "utf-8") else breaks > 0
    return encoding if plain_share > 0.5 or (whole_lines and plain_share > 0) else None


def _narrow_encoding(path: Path) -> str:
    """Judges by the first text that is not ASCII, however far into the file that is."""
    line = 1
    with open_bytes(path) as file:
        while (block := file.read(_BLOCK)) and block.isascii():
            line += block.count(b"\n")
        block += file.read(_BLOCK)
    if _decode(block, "utf-8") is not None:
        return "utf-8"
    lenient = block.decode("utf-8", "replace")
    damaged = lenient.count("\ufffd")
    valid_at_first = _non_ascii(lenient.partition("\ufffd")[0])
    if valid_at_first >= _BEYOND_CHANCE:
        raise undecodable(path, "utf-8")
    if _is_gb18030(block):
        _refuse_utf8_lines(path)
        return "gb18030"
    if _non_ascii(lenient) >= 2 * damaged:
        raise undecodable(path, "utf-8")
    raise _which_encoding(path, block, line)


def _is_gb18030(sample: bytes) -> bool:
    """Nearly any bytes decode as GB18030, so this asks whether the result is text that people write."""
    text = codecs.getincrementaldecoder("gb18030")("replace").decode(sample)
    usual = _share(text, _usual_in_gb18030)
    if usual < 0.8 or _share(_decode(sample, "big5") or "", _usual_in_big5) > usual:
        return False
    # In cp1252, an accented letter and the plain letter after it make up one character.
    swallowed_letters = sum(char.encode("gb18030")[-1:].isalpha() for char in _ALONE.findall(text))
    if 2 * swallowed_letters > _non_ascii(text):
        return False
    # Korean lies wholly on common Chinese characters, but only on the first three fifths of them.
    korean = _decode(sample, "euc_kr") or ""
    return _non_ascii(korean) < _BEYOND_CHANCE or _share(korean, lambda char: "\uac00" <= char <= "\ud7a3") < 0.95


def _share(text: str, weight: Callable[[str], float]) -> float:
    counts = {char: count for char, count in Counter(text).items() if not char.isascii()}
    return sum(weight(char) * count for char, count in counts.items()) / max(1, sum(counts.values()))


def _usual_in_gb18030(char: str) -> float:
    code = char.encode("gb18030")
    if len(code) == 4:  # a shape that no other encoding has
        return char != "\ufffd"
    in_gb2312 = code[1] >= 0xA1
    if in_gb2312 and (0xA1 <= code[0] <= 0xA3 or 0xB0 <= code[0] <= 0xD7):  # punctuation, and the common level
        return 1
    if char < "\u0250" or "\u2010" <= char <= "\u20ac" or (char >= "\u4e00" and _usual_in_big5(char)):
        return 1
    return 0.5 if in_gb2312 and 0xD8 <= code[0] <= 0xF7 else 0


def _usual_in_big5(char: str) -> float:
    return b"\xa1\x40" <= char.encode("big5", "ignore") <= b"\xc6\x7e"


def _refuse_utf8_lines(path: Path) -> None:
    """UTF-8 appended to a GB18030 file often decodes without an error, into nonsense."""
    with open_bytes(path) as file:
        number = 1
        while line := file.readline(_BLOCK):
            if _decode(line, "utf-8") and _UTF8_CHINESE.search(line):
                raise DataError(
                    f"{path}, line {number}: this line is UTF-8, but others are GB18030. "
                    "Convert the parts to one encoding before joining them."
                )
            number += line.endswith(b"\n")


def _which_encoding(path: Path, block: bytes, first_line: int) -> DataError:
    at = next(_HIGH_BYTE.finditer(block)).start()
    piece = block[max(0, at - 12) : at + 1].splitlines()[-1][:-1] + block[at : at + 24].splitlines()[0]
    readings = [f"\n  {name}: {_decode(piece, name)!r}" for name in _OFFERED if _decode(block, name)]
    line = first_line + block.count(b"\n", 0, at)
    return DataError(
        f"{path}, line {line}: this is not UTF-8, and its encoding cannot be told for certain. "
        f"Save the file as UTF-8, or set data.encoding{' to the one that reads well:' if readings else '.'}"
        + "".join(readings)
    )
