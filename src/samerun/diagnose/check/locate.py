"""Find the line at which a confirmed source enters."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from samerun import causes
from samerun.callsite import Site
from samerun.causes.base import Lines, Sightings, sites
from samerun.diagnose.check.experiments import BASELINE, Experiment, Experiments
from samerun.diagnose.check.explain import Cause
from samerun.diagnose.check.suspects import is_log, shortest_prefix, sightings
from samerun.diagnose.compare import Difference
from samerun.diagnose.lab.files.workspace import Changes
from samerun.diagnose.lab.reruns import ExperimentError
from samerun.diagnose.quoting import quote
from samerun.record.events import ValueTraced, Wrote
from samerun.record.plan import GLOBAL_GENERATORS, NOWHERE, CheckPlan, Source, Suspect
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
    short = Experiment(variant=made_by.variant, limit=difference.step + 1)

    def differs(against: Run, experiment: Experiment) -> bool:
        return experiments.difference(_PURPOSE, against, experiment) is not None

    def matter(chosen: Sequence[Site]) -> bool:
        suspects = tuple(Suspect(source, site) for site in chosen)
        if made_by.draws:
            return differs(released, replace(made_by, released=made_by.released + suspects, limit=short.limit))
        return differs(baseline, replace(short, released=suspects))

    site = _first(causes.definition(source).lines(sightings(baseline, source), seen), matter)
    return site or by_values(experiments, difference, BASELINE, replace(short, released=(Suspect(source),)))


def _in_groups(files: Changes, baseline: Run, seen: Sightings) -> list[tuple[Site | None, list[str]]]:
    """The files that belong together, in the order of writing, each group with the line that wrote it.

    What one line writes stays together, unless several lines read it. What native code writes comes last.
    """
    writers: dict[str, Site | None] = {}
    for event in baseline.events(Wrote):
        writers.pop(event.path, None)
        writers[event.path] = event.site
    by_folder = {os.path.dirname(path): site for path, site in writers.items()}
    by_writer: dict[Site | None, list[str]] = defaultdict(list)
    for path in dict.fromkeys(path for path in (*writers, *files) if path in files and not is_log(path)):
        by_writer[writers.get(path) or by_folder.get(os.path.dirname(path))].append(path)
    readers = {each.value: each.site for each in reversed(seen)}
    groups: dict[tuple[Site | None, Site | None], list[str]] = defaultdict(list)
    for writer, paths in by_writer.items():
        first_reader = next((readers[path] for path in paths if path in readers), None)
        for path in paths:
            groups[writer, readers.get(path, first_reader)].append(path)
    return [(writer, paths) for (writer, _), paths in groups.items()]


def leftovers(experiments: Experiments, cause: Cause, baseline: Run, made_by: Experiment) -> Cause:
    """Find the files that make the difference, and the line that reads them.

    Each experiment gets the first few groups of files, as a run that was killed might have left them. So it does not
    get a part of what one call has written, such as a cache folder without its data.
    """
    files = made_by.files or {}
    groups = _in_groups(files, baseline, cause.sightings)
    failed: set[int] = set()

    def differs(count: int) -> bool:
        withheld = {path for _, paths in groups[count:] for path in paths}
        chosen = {path: kept for path, kept in files.items() if path not in withheld}
        try:
            experiment = replace(made_by, files=chosen, limit=cause.difference.step + 1)
            return experiments.difference(_PURPOSE, baseline, experiment) is not None
        except ExperimentError:  # these files are of no use without the next
            failed.add(count)
            return False

    last = first = shortest_prefix(differs, 0, len(groups))
    while first - 1 in failed:
        first -= 1
    guilty = [path for _, paths in groups[first - 1 : last] for path in paths] or list(files)
    reads = [each for each in cause.sightings if any(path.startswith(each.value) for path in guilty)]
    candidates = causes.definition(Source.LEFTOVER).lines((), reads).candidates
    read = [path for path in guilty if any(each.value == path for each in reads)]
    cause = replace(cause, files=tuple(read or guilty), written_at=groups[first - 1][0] if groups else None)
    if candidates:
        return replace(cause, site=candidates[0])
    everything = replace(made_by, limit=cause.difference.step + 1)
    return replace(cause, site=by_values(experiments, cause.difference, BASELINE, everything))


def first_value(experiments: Experiments, cause: Cause, variant: int) -> Cause:
    """A library often takes its entropy as an object is built, and uses it in a later call. Find that call."""
    released = Experiment((Suspect(Source.ENTROPY, cause.site or NOWHERE),), variant)
    if (site := by_values(experiments, cause.difference, BASELINE, released)) is None:
        return cause
    return replace(cause, site=cause.site or site, first_value=(site, quote(site)["code"] or ""))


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
