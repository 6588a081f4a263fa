"""List the suspects, likeliest first, and find the first that matters in few experiments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from samerun import causes
from samerun.causes.base import Likelihood, Pinned, Seen
from samerun.record.events import Sighting
from samerun.record.plan import Source, Suspect
from samerun.record.run import Run

_LOG_ENDINGS = (".log", ".out", ".png", ".wandb")


def is_log(path: str) -> bool:
    return path.endswith(_LOG_ENDINGS) or "tfevents" in path


def sightings(run: Run, source: Source) -> tuple[Sighting, ...]:
    return tuple(dict.fromkeys(event for event in run.events(Sighting) if event.source is source))


def rank(baseline: Run, natural: Sequence[Run], *, has_leftovers: bool) -> list[Suspect]:
    ranks: dict[Suspect, Likelihood] = {}
    for source in (*(causes.pinned(Pinned.BY_FILES) if has_leftovers else ()), *causes.pinned(Pinned.ALWAYS)):
        seen = Seen(sightings(baseline, source), [sightings(run, source) for run in natural])
        for site, likelihood in causes.definition(source).suspects(seen):
            suspect = Suspect(source, site)
            ranks[suspect] = min(ranks.get(suspect, likelihood), likelihood)
    return sorted(ranks, key=ranks.__getitem__)


def shortest_prefix(differs: Callable[[int], bool], agreeing: int, differing: int) -> int:
    """The least n for which releasing the first n makes the runs differ, above `agreeing` and up to `differing`.

    The list is in order of likelihood, so the search starts at the front and doubles before it halves.
    """
    while differing - agreeing > 1:
        middle = min(max(1, 2 * agreeing), (agreeing + differing) // 2)
        if differs(middle):
            differing = middle
        else:
            agreeing = middle
    return differing
