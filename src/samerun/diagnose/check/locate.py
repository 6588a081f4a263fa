"""Find the line at which a confirmed source enters."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from samerun import causes
from samerun.callsite import Site
from samerun.causes.base import Lines, sites
from samerun.diagnose.check.experiments import BASELINE, Experiment, Experiments
from samerun.diagnose.check.suspects import shortest_prefix, sightings
from samerun.diagnose.compare import Difference
from samerun.record.events import ValueTraced
from samerun.record.plan import GLOBAL_GENERATORS, CheckPlan, Source, Suspect
from samerun.record.run import Run

_PURPOSE = "find the line"


def _first(lines: Lines, differs: Callable[[Sequence[Site]], bool]) -> Site | None:
    """The first line that matters, if any does."""
    candidates, complete = lines
    count = len(candidates)
    found = shortest_prefix(lambda length: differs(candidates[:length]), 0, count if complete else count + 1)
    return candidates[found - 1] if 0 < found <= count else None


def own_streams(source: Source, baseline: Run) -> tuple[Suspect, ...]:
    """For `Pins.draws`. A run that releases a global generator in this way also serves to find the line."""
    lines = sites(sightings(baseline, source)) if source in GLOBAL_GENERATORS else []
    return tuple(Suspect(source, site) for site in lines) if len(lines) > 1 else ()


def line_of(
    experiments: Experiments,
    source: Source,
    baseline: Run,
    released: Run,
    difference: Difference,
    made_by: Experiment,
) -> Site | None:
    """`released` is the run of the experiment in which `source` made `difference`. It was stopped there."""
    seen = sightings(released, source)
    files = made_by.files if source is Source.LEFTOVER else None
    short = Experiment(variant=made_by.variant, limit=difference.step + 1)

    def differs(against: Run, experiment: Experiment) -> bool:
        return experiments.difference(_PURPOSE, against, experiment) is not None

    def matter(chosen: Sequence[Site]) -> bool:
        suspects = tuple(Suspect(source, site) for site in chosen)
        if made_by.draws:
            return differs(released, replace(made_by, released=made_by.released + suspects, limit=short.limit))
        if files is None:
            return differs(baseline, replace(short, released=suspects))
        read = tuple(sighting.value for sighting in seen if sighting.site in chosen)
        theirs = {path: kept for path, kept in files.items() if path.startswith(read)}
        return theirs == files or differs(baseline, replace(short, files=theirs))

    site = _first(causes.definition(source).lines(sightings(baseline, source), seen), matter)
    everywhere = replace(short, released=(Suspect(source),), files=files)
    return site or by_values(experiments, difference, BASELINE, everywhere)


def by_values(experiments: Experiments, difference: Difference, first: Experiment, second: Experiment) -> Site | None:
    """The first line after which the variables differ between two experiments, which may be the same."""

    def traced(experiment: Experiment) -> Experiment:
        tracing = CheckPlan(difference.step, trace_values=True)
        return replace(experiment, tracing=tracing, limit=experiment.limit or difference.step + 1)

    runs = [experiments.run(_PURPOSE, traced(first))]
    runs.append(experiments.run(_PURPOSE, traced(second), against=runs[0]))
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
