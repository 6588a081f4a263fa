"""Collect the numbers that a script takes out of its tensors, or prints as scores, between two steps."""

from __future__ import annotations

import dataclasses
import linecache
from dataclasses import dataclass, field

from samerun.callsite import Site
from samerun.frameworks import hashing
from samerun.probe.check.outlets import PrintedScore
from samerun.record.results import Score


@dataclass
class _Total:
    site: Site | None
    printed_name: str = ""
    digest: int = 0
    """A sum, since the order in which equal numbers are read is no result."""
    value: float | None = None


@dataclass
class Scores:
    _numbers: dict[object, _Total] = field(default_factory=dict)
    _arrays: dict[object, _Total] = field(default_factory=dict)
    """Kept apart, since an array may be read only to draw it."""

    def add_number(self, site: Site | None, digest: int, value: float | None) -> None:
        _add(self._numbers.setdefault(site, _Total(site)), digest, value)

    def add_array(self, site: Site | None, digest: int) -> None:
        _add(self._arrays.setdefault(site, _Total(site)), digest, None)

    def add_printed(self, site: Site | None, score: PrintedScore, evaluations: int) -> None:
        """`evaluations` have been made since the last step. A script may print a running score whenever it likes."""
        total = self._numbers.setdefault((score.words, score.name, evaluations), _Total(site, score.name))
        _add(total, hashing.plain_digest(score.number), float(score.number))

    def extend(self, later: Scores) -> None:
        for ours, theirs in ((self._numbers, later._numbers), (self._arrays, later._arrays)):
            for key, total in theirs.items():
                _add(ours.setdefault(key, dataclasses.replace(total, digest=0)), total.digest, total.value)

    def results(self, steps: int, *, arrays_for_picture: bool) -> list[Score]:
        merged: dict[str, tuple[_Total, bool]] = {}
        for is_array, totals in ((False, self._numbers), (True, self._arrays)):
            for key, total in totals.items():
                # Lines with the same text count as one, which keeps its key when the script is edited around it.
                text = linecache.getline(*key).strip() if isinstance(key, Site) else key
                name = f"{hashing.plain_digest((text, is_array)):016x}"[:8]
                into, _ = merged.setdefault(name, (dataclasses.replace(total, digest=0), is_array))
                _add(into, total.digest, total.value)
        scores = []
        for name, (total, is_array) in merged.items():
            digest, for_picture = f"{total.digest:016x}", is_array and arrays_for_picture
            scores.append(Score(steps, total.site, name, total.printed_name, digest, total.value, for_picture))
        return scores


def _add(total: _Total, digest: int, value: float | None) -> None:
    total.digest, total.value = (total.digest + digest) & hashing.MASK, value
