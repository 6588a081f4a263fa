"""What the module of a source tells about it."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from samerun.callsite import Site
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.record.events import SEEDED, SEEDED_LATE, OpTraced, Sighting
from samerun.record.plan import Pins, Source

Sightings = Sequence[Sighting]


def sites(seen: Iterable[Sighting]) -> list[Site]:
    return list(dict.fromkeys(each.site for each in seen if each.site and each.what not in (SEEDED, SEEDED_LATE)))


def only_imports(site: Site) -> bool:
    """Some libraries draw as they are imported, Paddle for one. That seldom matters, so it is tried last."""
    return linecache.getline(*site).lstrip().startswith(("import ", "from "))


class Pinned(Enum):
    """When the search pins a source."""

    ALWAYS = auto()
    """In every experiment. The pin only chooses one of the values that a run could have had anyway."""
    IF_SIGHTED = auto()
    """If runs still differ, and the user's code has touched it. The pin may change the bits, or break the script."""
    LAST = auto()
    """If runs still differ, and nothing points anywhere."""
    BY_FILES = auto()
    """By the files that a run starts from, and not in its process."""


class Likelihood(IntEnum):
    """The order in which suspects are released. It saves runs and decides nothing: every suspect is tried."""

    SEEN_TO_VARY = auto()
    LIKELY = auto()
    POSSIBLE = auto()
    UNLIKELY = auto()
    UNSEEN = auto()


class Seen(NamedTuple):
    """The sightings of one source, run by run."""

    baseline: Sightings
    """With everything pinned."""
    natural: Sequence[Sightings]
    """In the runs that the user saw differ."""


Ranked = Iterator[tuple[Site | None, Likelihood]]
"""Suspects: a line each, or None for a source whose lines share one fix."""


class Lines(NamedTuple):
    """Where a source may enter, likeliest first."""

    candidates: Sequence[Site]
    complete: bool = False
    """It cannot enter anywhere else."""


@dataclass(frozen=True)
class Evidence:
    """What the experiments have shown of one source."""

    source: Source | None
    """None where no known source explains the difference."""
    site: Site | None = None
    sightings: tuple[Sighting, ...] = ()
    """Of this source, at any line."""
    op: OpTraced | None = None
    confirmed: bool = False
    by_switch: bool = False
    """Pinning the op alone did not help, and pinning all kernels did."""
    by_remembering: bool = False
    """No pin made the op repeat. The runs agreed once it returned the results of an earlier run."""
    first_value: tuple[Site, str] | None = None
    """For a library's entropy, the first line whose values differed, and its text."""
    files: tuple[str, ...] = ()
    written_at: Site | None = None
    """For leftovers, the files that made the difference, and the line that wrote them."""

    @property
    def sighting(self) -> Sighting | None:
        return next((sighting for sighting in self.sightings if sighting.site == self.site), None)

    def what(self, default: str) -> str:
        """What the blamed line was seen to do."""
        return self.sighting.what if self.sighting else default


class Explanation(NamedTuple):
    kind: Kind
    message: str
    fix: str
    options: str | None = None
    """Those of `samerun run` that pin this cause."""


class InTraining(NamedTuple):
    """How `samerun run --pin` speaks of a source."""

    pinned: str | None
    """None where it is only watched, or named with another."""
    loose: str = "{}"
    """For a sighting that was not pinned, around its `what`."""


def _as_one(seen: Seen) -> Ranked:
    yield None, Likelihood.POSSIBLE if seen.baseline else Likelihood.UNSEEN


def _as_sighted(baseline: Sightings, _released: Sightings) -> Lines:
    return Lines(sites(baseline))


@dataclass(frozen=True)
class Definition:
    pinned: Pinned
    words: Callable[[Evidence], Explanation]
    install: Callable[[Context], None] = lambda _: None
    """Runs in the user's process, before its first line, wherever the source is pinned or has to be sighted."""
    variables: Callable[[Pins], Mapping[str, str]] = lambda _: {}
    """For a pin that must be in the environment when the process starts."""
    suspects: Callable[[Seen], Ranked] = _as_one
    lines: Callable[[Sightings, Sightings], Lines] = _as_sighted
    """From the sightings in the baseline, and in a run that was stopped at the difference that this source made."""
    in_training: InTraining | None = None
    """None for a pin that does not suit real training."""
