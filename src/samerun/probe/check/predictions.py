"""Tell a file of predictions from a log: it has one row for each sample that a model was given.

No framework sees what a script does between the outputs and that file, such as looking up the names of classes.
"""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Sequence

import xxhash

from samerun.callsite import Site
from samerun.probe.check.intervals import Pass

_FEWEST_ROWS = 8
"""A shorter file could have the number of samples by chance."""
_BLOCK_BYTES = 1 << 20


def sample_counts(passes: Sequence[Pass]) -> set[int]:
    """How many samples the script may have predicted in one go: in a pass, or at one line."""
    by_pass: Counter[int] = Counter()
    by_site: Counter[Site | None] = Counter()
    for index, each in enumerate(passes):
        for call in each.calls:
            rows = next((shape[0] for shape in call.shapes if shape), 1)
            by_pass[index] += rows
            by_site[call.evaluation.site] += rows
    return {count for count in (*by_pass.values(), *by_site.values()) if count >= _FEWEST_ROWS}


def digest_if_predictions(path: str, counts: set[int]) -> int | None:
    """For a text, which may have a header, or an array that `numpy.save` wrote."""
    if not os.path.isfile(path):
        return None
    digest, lines, last = xxhash.xxh3_64(), 0, b"\n"
    with open(path, "rb") as file:
        for block in iter(functools.partial(file.read, _BLOCK_BYTES), b""):
            digest.update(block)
            lines, last = lines + block.count(b"\n"), block[-1:]
    if last != b"\n":
        lines += 1
    rows = _rows_of_array(path) if path.endswith(".npy") else {lines, lines - 1}
    return digest.intdigest() if rows & counts else None


def _rows_of_array(path: str) -> set[int]:
    import numpy

    try:
        return set(numpy.load(path, mmap_mode="r").shape[:1])
    except (ValueError, EOFError):  # it holds Python objects, or is not finished
        return set()
