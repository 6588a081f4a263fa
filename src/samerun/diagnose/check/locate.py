"""Find the line at which a confirmed source enters."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from samerun import causes
from samerun.callsite import Site
from samerun.causes.base import Lines, sites
from samerun.diagnose.check.suspects import shortest_prefix, sightings
from samerun.diagnose.compare import Difference
from samerun.diagnose.lab.files.workspace import Changes
from samerun.diagnose.lab.reruns import Lab
from samerun.record.events import ValueTraced
from samerun.record.plan import GLOBAL_GENERATORS, Source, Suspect
from samerun.record.run import Run

_PURPOSE = "find the line"


def _first(lines: Lines, differs: Callable[[Sequence[Site]], bool]) -> Site | None:
    """The first line that matters, if any does."""
    candidates, complete = lines
    count = len(candidates)
    found = shortest_prefix(lambda length: differs(candidates[:length]), 0, count if complete else count + 1)
    return candidates[found - 1] if 0 < found <= count else None


def own_streams(source: Source, baseline: Run) -> tuple[Suspect, ...]:
    """For `Plan.draws`. A run that releases a global generator in this way also serves to find the line."""
    lines = sites(sightings(baseline, source)) if source in GLOBAL_GENERATORS else []
    return tuple(Suspect(source, site) for site in lines) if len(lines) > 1 else ()


def line_of(
    lab: Lab, source: Source, baseline: Run, released: Run, difference: Difference, plan: dict[str, Any]
) -> Site | None:
    """`released` is the run in which `source` made `difference`, under `plan`. It was stopped there."""
    limit, variant, seen = difference.step + 1, plan["variant"], sightings(released, source)
    files: Changes | None = plan["files"] if source is Source.LEFTOVER else None

    def differs(against: Run, **changes: Any) -> bool:
        return lab.differs(_PURPOSE, against, **{"limit": limit, "variant": variant} | changes)[1] is not None

    def matter(chosen: Sequence[Site]) -> bool:
        suspects = tuple(Suspect(source, site) for site in chosen)
        if plan["draws"]:
            return differs(released, **plan | {"released": plan["released"] + suspects})
        if files is None:
            return differs(baseline, released=suspects)
        read = tuple(sighting.value for sighting in seen if sighting.site in chosen)
        theirs = {path: kept for path, kept in files.items() if path.startswith(read)}
        return theirs == files or differs(baseline, files=theirs)

    site = _first(causes.definition(source).lines(sightings(baseline, source), seen), matter)
    return site or by_values(lab, difference, released=(Suspect(source),), variant=variant, files=files)


def by_values(lab: Lab, difference: Difference, pinned: dict[str, Any] | None = None, **second: Any) -> Site | None:
    """The first line after which the variables differ between a pinned run and one with the plan `second`."""
    trace = {"trace_values": True, "trace_step": difference.step, "limit": difference.step + 1, **(pinned or {})}
    runs = [lab.experiment(_PURPOSE, **trace)]
    runs.append(lab.experiment(_PURPOSE, against=runs[0], **trace, **second))
    ours, theirs = map(_by_process, runs)
    # A worker's batch differs before the main process sees it, unless the worker inherited the difference.
    found = [_first_parting(ours[name], theirs[name]) for name in sorted(ours, key=lambda name: name != "main")]
    return next(filter(None, found), None)


def _by_process(run: Run) -> dict[str, list[ValueTraced]]:
    traces = defaultdict(list)
    for event in run.events(ValueTraced):
        traces[event.process].append(event)
    return traces


def _first_parting(ours: list[ValueTraced], theirs: list[ValueTraced]) -> Site | None:
    for before, one, other in zip(itertools.chain([None], ours), ours, theirs, strict=False):
        if one.site != other.site:  # the line before chose another branch
            return before.site if before else None
        if one.digest != other.digest:
            return one.site
    return None
