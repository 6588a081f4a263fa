"""Files that an earlier run has left. The probe sees them being read where it journals files."""

from __future__ import annotations

from samerun.callsite import place, short_path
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
from samerun.wording import counted, enumerated, plural

_FILES_NAMED = 3


def _suspects(seen: Seen) -> Ranked:
    read = any(sighting.direct for sightings in seen.natural for sighting in sightings)
    yield None, Likelihood.SEEN_TO_VARY if read else Likelihood.UNLIKELY


def _lines(_baseline: Sightings, released: Sightings) -> Lines:
    return Lines(sites(sorted(released, key=lambda sighting: not sighting.direct)))


def _words(found: Evidence) -> Explanation:
    names = [short_path(path) for path in found.files[:_FILES_NAMED]] or ["a file"]
    if len(found.files) > _FILES_NAMED:
        names.append(counted(len(found.files) - _FILES_NAMED, "more file"))
    them = plural(len(names), "it", "them")
    message = f"The second run finds {enumerated(names)} as the first run left {them}, and so computes something else."
    if found.written_at is not None:
        message += f" The line that writes {them} is {place(found.written_at)}."
    fix = f"start each run without {them}: write {them} to a folder of the run's own, or read {them} only on request"
    return Explanation(Kind.LEFTOVER_STATE, message, fix)


DEFINITION = Definition(Pinned.BY_FILES, _words, suspects=_suspects, lines=_lines)
