"""Add up the numbers that a script reads from its tensors, prints as scores, or saves beside a model."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samerun.callsite import Site
from samerun.frameworks import hashing
from samerun.probe.check.outlets import NamedScore
from samerun.record.results import Score


class _Key(NamedTuple):
    """What makes two numbers the same score in two runs. It holds no line number, so it outlasts edits."""

    what: str
    text: str
    """The line's source, or the words that are printed before the score."""
    is_array: bool = False
    calls: int = 0
    """For a printed score, the evaluation calls since the last step: a script may print it whenever it likes."""


@dataclass
class _Total:
    site: Site | None
    digest: int = 0
    """A sum, since the order in which equal numbers are read is no result."""
    value: float | None = None


@dataclass
class Scores:
    _totals: dict[_Key, _Total] = field(default_factory=dict)

    def _add(self, key: _Key, site: Site | None, digest: int, value: float | None) -> None:
        total = self._totals.setdefault(key, _Total(site))
        total.digest, total.value = (total.digest + digest) & hashing.MASK, value

    def add(self, what: str, site: Site | None, digest: int, value: float | None = None, *, is_array: bool) -> None:
        self._add(_Key(what, linecache.getline(*site).strip() if site else "", is_array), site, digest, value)

    def add_order(self, what: str, site: Site | None, words: Sequence[str]) -> None:
        """Lists of other words get other keys. So only the same words in another order are a difference."""
        self._add(_Key(what, repr(sorted(words))), site, hashing.plain_digest(list(words)), None)

    def add_named(self, site: Site | None, score: NamedScore, calls: int) -> None:
        key = _Key(f"the {score.name} that is reported", score.words, calls=calls)
        self._add(key, site, hashing.plain_digest(score.number), float(score.number.partition("/")[0]))

    def extend(self, other: Scores, *, as_arrays: bool = False) -> None:
        for key, total in other._totals.items():
            self._add(key._replace(is_array=True) if as_arrays else key, total.site, total.digest, total.value)

    def results(self, steps: int, *, arrays_for_picture: bool) -> list[Score]:
        scores = []
        for key, total in self._totals.items():
            name, for_picture = f"{hashing.plain_digest(tuple(key)):016x}"[:8], key.is_array and arrays_for_picture
            scores.append(Score(steps, total.site, name, key.what, f"{total.digest:016x}", total.value, for_picture))
        return scores
