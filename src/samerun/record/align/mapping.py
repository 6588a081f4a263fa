"""The entries of a mapping file, such as `attention.in_proj_weight[64:128]` or `mix.T`."""

from __future__ import annotations

import difflib
import json
import math
import re
from collections.abc import Iterable

from samerun.errors import SamerunError
from samerun.record.align.outcome import WeightPiece
from samerun.record.align.steps import Weight, WeightUse

_ENTRY = re.compile(r"(?P<name>.+?)(?:\[(?P<low>\d+):(?P<high>\d+)\])?(?P<turned>\.T)?", re.DOTALL)
_BARE_NAME = re.compile(r"(?P<name>.+)(?P<low>)(?P<turned>)", re.DOTALL)
"""A parameter may itself be called T."""


class MappingError(SamerunError):
    pass


def unknown(name: str, side: str, names: Iterable[str]) -> MappingError:
    close = difflib.get_close_matches(name, list(names), 1)
    advice = f" Did you mean {close[0]}?" if close else ""
    return MappingError(f"The mapping file names {name}, but the {side} trains with no such parameter.{advice}")


def _width(shape: tuple[int, ...], transposed: bool) -> int:
    return math.prod(shape[:-1] if transposed else shape[1:])


def pieces(
    entries: list[str], weight: Weight, use: WeightUse, weights: dict[int, Weight], uses: list[WeightUse]
) -> list[WeightPiece]:
    found, start, by_name = [], 0, {each.name: each for each in weights.values()}
    for entry in entries:
        parts = (_BARE_NAME if entry in by_name else _ENTRY).fullmatch(entry)
        if parts is None or (theirs := by_name.get(parts["name"])) is None:
            raise unknown(entry, "reference", by_name)
        stored = next((each.transposed for each in uses if each.weight == theirs.number), False)
        transposed = not use.transposed if parts["turned"] else stored
        width, size = _width(theirs.shape, transposed), math.prod(theirs.shape)
        low, high = (int(parts["low"]) * width, int(parts["high"]) * width) if parts["low"] else (0, size)
        if not low < high <= size:
            raise MappingError(f"The mapping file asks for {entry}, but that parameter has {size // width} rows.")
        if len(weight.shape) == len(theirs.shape) == 2 and width != _width(weight.shape, use.transposed):
            raise MappingError(
                f"The mapping file pairs {weight.name}, {list(weight.shape)}, with {entry}, {list(theirs.shape)}."
            )
        found.append(WeightPiece(theirs.number, (low, high), transposed, (start, start + high - low)))
        start += high - low
    if entries and start != math.prod(weight.shape):
        raise MappingError(
            f"The mapping file gives {weight.name} {start:,} values, but it holds {math.prod(weight.shape):,}."
        )
    return found


def spell(found: list[WeightPiece], transposed: bool, weights: dict[int, Weight]) -> str:
    words = []
    for piece in found:
        theirs = weights[piece.ref]
        low, high = (at // _width(theirs.shape, piece.ref_transposed) for at in piece.ref_rows)
        rows = "" if piece.ref_rows == (0, math.prod(theirs.shape)) else f"[{low}:{high}]"
        suffix = ".T" if transposed != piece.ref_transposed and len(theirs.shape) > 1 else ""
        words.append(theirs.name + rows + suffix)
    return words[0] if len(words) == 1 else json.dumps(words, ensure_ascii=False)
