"""Files that an earlier run has left. The probe sees them being read where it journals files."""

from __future__ import annotations

from samerun.callsite import short_path
from samerun.causes.base import (
    Definition,
    Evidence,
    Explanation,
    Likelihood,
    Lines,
    Pinned,
    Ranked,
    Seen,
    Sightings,
    sites,
)
from samerun.findings import Kind


def _suspects(seen: Seen) -> Ranked:
    read = any(sighting.direct for sightings in seen.natural for sighting in sightings)
    yield None, Likelihood.SEEN_TO_VARY if read else Likelihood.UNLIKELY


def _lines(_baseline: Sightings, released: Sightings) -> Lines:
    return Lines(sites(sorted(released, key=lambda sighting: not sighting.direct)))


def _words(found: Evidence) -> Explanation:
    what = short_path(found.sighting.value) if found.sighting else "a file"
    message = f"The second run finds {what} as the first run left it, and so starts from something else."
    return Explanation(
        Kind.LEFTOVER_STATE, message, "give each run a folder of its own, and load old files only on request"
    )


DEFINITION = Definition(Pinned.BY_FILES, _words, suspects=_suspects, lines=_lines)
