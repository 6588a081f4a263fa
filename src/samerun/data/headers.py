"""Weigh the evidence that a row names the columns below it."""

from __future__ import annotations

import enum
import re
import unicodedata
from collections.abc import Sequence

Rows = Sequence[list[str]]

_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,:/ -]*(?:[eE][-+]?\d+)?%?")  # dates and times too
_MISSING = {"", "na", "n/a", "nan", "null", "none", "inf", "-", "?", "#n/a", "#div/0!", "#value!", "#ref!"}
_SENTENCE_END = tuple(".!?。！？")
_HAN = re.compile(r"[\u3040-\u9fff\uac00-\ud7a3]")
_WORD = re.compile(r"[A-Z]?[a-z]{2,}|[A-Z]{2,}|[\u4e00-\u9fff]+")
_USUAL_NAMES = re.compile(
    r"(?:id|idx|index|text|sentence|sent|content|body|title|name|label|class|category|tag|target|source|score|rating"
    r"|review|comment|query|question|answer|premise|hypothesis|abstract|summary|description|sentiment|topic|type"
    r"|input|output|prompt|response|document|message|tweet|word|path|image|file)s?"
    r"|.{0,2}(?:编号|序号|文本|句子|内容|正文|标题|名称|标签|类别|分类|分数|得分|评分|评论|问题|答案|摘要|描述)"
)


class RowKind(enum.Enum):
    HEADER = enum.auto()
    DATA = enum.auto()
    UNCLEAR = enum.auto()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(unicodedata.normalize("NFKC", cell).strip()) is not None


def judge(row: list[str], below: Rows) -> RowKind:
    """Whether a row is a header or data. Stronger evidence counts first, and conflicting evidence decides nothing."""
    below = [other for other in below if [cell.lstrip("\ufeff") for cell in other] != row]
    columns = [
        (cell.strip(), [other[at].strip() for other in below if at < len(other) and _has_value(other[at])])
        for at, cell in enumerate(row)
        if _has_value(cell)
    ]
    if _counts_columns(columns):
        return RowKind.HEADER
    sentence = any(_is_sentence(cell) for cell, _ in columns)
    name_over_numbers = any(not is_number(cell) and _are_numbers(values) for cell, values in columns)
    like_below = any(cell in values or (is_number(cell) and _are_numbers(values)) for cell, values in columns)
    usual = sum(_is_usual_name(cell, values) for cell, values in columns)
    if name_over_numbers and not (sentence and like_below):
        return RowKind.UNCLEAR if (like_below or sentence) and usual < 2 else RowKind.HEADER
    if like_below:
        return RowKind.UNCLEAR if usual == len(columns) else RowKind.DATA
    if sentence:
        return RowKind.DATA
    if usual and 2 * usual >= len(columns):
        return RowKind.HEADER
    if all(cell.isascii() and cell.isidentifier() for cell, _ in columns) and any(_are_prose(v) for _, v in columns):
        return RowKind.HEADER
    if not usual and any(_is_phrase_like(cell, values) for cell, values in columns):
        return RowKind.DATA
    return RowKind.UNCLEAR


def _has_value(cell: str) -> bool:
    return cell.strip().lower() not in _MISSING


def _are_numbers(values: list[str]) -> bool:
    return bool(values) and sum(map(is_number, values)) >= 0.9 * len(values)


def _are_prose(values: list[str]) -> bool:
    """Whether there are so many values, all so long, that a single word above them must be a header."""
    return len(values) >= 15 and all(_words(value) >= 5 for value in values)


def _counts_columns(columns: list[tuple[str, list[str]]]) -> bool:
    """pandas heads unnamed columns with 0, 1, 2."""
    counted = all(cell == str(at) for at, (cell, _) in enumerate(columns))
    return counted and len(columns) > 1 and any(values and not any(map(is_number, values)) for _, values in columns)


def _words(cell: str) -> float:
    return len(cell.split()) + len(_HAN.findall(cell)) / 2


def _is_sentence(cell: str) -> bool:
    return _words(cell) >= 5 or len(cell) > 60 or (_words(cell) > 2 and cell.endswith(_SENTENCE_END))


def _is_usual_name(cell: str, values: list[str]) -> bool:
    words = _WORD.findall(cell) if len(cell) <= 40 else []
    if not 1 <= len(words) <= 2 or not _USUAL_NAMES.fullmatch(words[-1].lower()):
        return False
    return 2 * sum(words[-1] in value for value in values) < max(1, len(values))  # not "text 1" over "text 2"


def _is_phrase_like(cell: str, values: list[str]) -> bool:
    """Whether a cell resembles the values below it: it is a phrase of similar length, or differs only in a final
    number.
    """
    if cell.rstrip("0123456789") in {value.rstrip("0123456789") for value in values}:
        return True
    lengths = sorted(map(len, values))
    return _words(cell) >= 3 and bool(lengths) and 2 * len(cell) >= lengths[len(lengths) // 10]
