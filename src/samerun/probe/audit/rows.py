"""Recognise a sample again, in whichever batch it comes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy

from samerun.frameworks import hashing
from samerun.frameworks.audit import Array

_MOST_COLUMNS = 4096
_VALUES_COUNTED = 4096
_PHRASE, _NEW_PHRASES = 4, 0.6


def row_digests(arrays: Sequence[Array]) -> list[int]:
    """One for each index of the first axis. Zeros at a row's end do not count, since they may be padding."""
    total = numpy.zeros(len(arrays[0]), numpy.int64)
    for array in arrays:
        table = array.reshape(len(array), -1)
        table = table[:, :: table.shape[1] // _MOST_COLUMNS | 1]
        words = table.astype(numpy.float32).view(numpy.int32) if table.dtype.kind == "f" else table
        total += (words.astype(numpy.int64) * hashing.row_weights()[: words.shape[1]]).sum(axis=1)
    digests: list[int] = total.tolist()
    return digests


def variety(array: Array) -> int:
    """About how many different values it holds."""
    return len(numpy.unique(array.reshape(-1)[:: array.size // _VALUES_COUNTED | 1]))


def is_varied(array: Array) -> bool:
    """Whether two samples are equal only if one is a copy of the other. Positions on a grid, say, recur by chance."""
    columns = math.prod(array.shape[1:])
    if array.dtype.kind == "f":
        return columns >= 2 and variety(array) >= 16
    return columns >= 8 and variety(array) >= 8


def is_formulaic(sequences: Collection[tuple[int, ...]]) -> bool:
    """Whether different sequences of tokens share so many phrases that whole ones may recur by chance."""
    phrases = [each[at : at + _PHRASE] for each in sequences for at in range(len(each) - _PHRASE + 1)]
    phrases = [each for each in phrases if each[-1] != each[-2]]  # not the padding
    return len(set(phrases)) < _NEW_PHRASES * len(phrases)


def tables(arrays: Sequence[Array | None]) -> list[Array]:
    """Of a batch's arrays, those that hold a row for each sample. The one that says most comes first."""
    numeric = [each for each in arrays if each is not None and each.ndim and each.size and each.dtype.kind in "fiub"]
    found = [each for each in numeric if each.ndim > 1]
    if numeric and not found:  # such as the ids of users and items
        return [numpy.stack([each for each in numeric if len(each) == len(numeric[0])], axis=1)]
    if len(found) > 1:
        found.sort(key=lambda each: (each.size, variety(each[:2])), reverse=True)
    return [each for each in found if len(each) == len(found[0])]
