"""The section on the folders of `run` and `train`. Each is compared with the first."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from samerun.diagnose import diff, verdicts
from samerun.diagnose.compare import compare_steps
from samerun.findings import Diagnosis, Verdict
from samerun.record.plan import PLAN_FILE
from samerun.record.run import MANIFEST_FILE, Ending, Run
from samerun.report.page import series, settings, spread
from samerun.report.page.content import Cell, Chart, Figure, PageSection, PageTable, Tone, tone_of
from samerun.report.page.series import Series
from samerun.wording import counted, duration

if TYPE_CHECKING:
    from samerun.report.page.trained import Trained

_MOST_SPREADS = 3
_BLEW_UP = 1
"""The trainer's exit status. It stops before it records the step that is not finite."""


def labels(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [folder.resolve().parts for folder in folders]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [str(Path(*parts[-depth:])) for parts in paths]
        if len(set(names)) == len(names):
            break
    return names


def stream_of_difference(first: Run, other: Run) -> str:
    several = len({*first.manifest.steps, *other.manifest.steps}) > 1
    difference = compare_steps(first, other).step_difference if several else None
    return difference.stream if difference else series.main_stream(first)


def of_which_process(runs: Sequence[Run], stream: str) -> str:
    most = max(len(run.manifest.steps) for run in runs)
    return f"Of {stream}, one of {most} processes." if most > 1 else ""


def norms(read: Sequence[Series]) -> list[Chart]:
    return series.charts(
        Chart("Gradient norm", [each.gradients for each in read], half=True),
        Chart("Weight norm", [each.weights for each in read], half=True),
    )


def _alone(label: str, run: Run, numbers: Series, trained: Trained | None) -> PageSection:
    steps, loss = counted(run.step_count, "step"), numbers.loss
    skipped = {step for events in numbers.events if events.name != "clip" for step in events.steps}
    pairs = zip(loss.steps, loss.values, strict=True)
    harm = next((step for step, value in pairs if not math.isfinite(value) and step not in skipped), None)
    tone, summary = Tone.PLAIN, f"recorded: {steps}"
    if trained is not None:
        summary = f"trained: {trained.scores} after {steps}" if trained.metrics else f"trained: {steps}"
        tone = Tone.DOUBTFUL if trained.warnings else Tone.PLAIN
    if run.ending is Ending.STOPPED:
        tone, summary = Tone.DOUBTFUL, f"stopped: after {steps}, before its end"
    elif trained is not None and run.manifest.exit_status == _BLEW_UP:
        tone, summary = Tone.BAD, f"non-finite: the training blew up after {steps}"
    elif flaw := verdicts.flaw(run, "the run"):
        tone, summary = Tone.DOUBTFUL, f"incomplete: {flaw}"
    if harm is not None:
        tone, summary = Tone.BAD, f"non-finite at step {harm}: the loss is NaN or infinite\n{summary}"
    facts = [("steps", f"{run.step_count:,}"), *(trained.facts if trained else ())]
    if not trained and run.manifest.seconds > 0:
        facts.append(("took", duration(run.manifest.seconds)))
    facts.append(("started", settings.started(run)))
    return PageSection("", label, tone, summary, facts=facts, commands=[("command", settings.command(run))])


def _together(runs: Mapping[str, Run], results: Mapping[str, Diagnosis]) -> PageSection:
    (first, *_), name = runs, ", ".join(runs)
    if len(results) == 1:
        (result,) = results.values()
        return dataclasses.replace(PageSection.of(result, "", name), notes=())
    diverged = [result for result in results.values() if result.verdict is Verdict.DIVERGED]
    doubtful = sum(result.verdict is Verdict.INCONCLUSIVE for result in results.values())
    others = f"of the {len(results)} other runs"
    if diverged:
        steps = [result.first_step for result in diverged if result.first_step is not None]
        where = f"at step {min(steps)}" if steps else "in the results"
        return PageSection("", name, Tone.BAD, f"diverged {where}: {len(diverged)} {others} differ from {first}")
    if doubtful:
        return PageSection(
            "", name, Tone.DOUBTFUL, f"inconclusive: {doubtful} {others} cannot be judged against {first}"
        )
    so_far = "" if all(result.complete for result in results.values()) else " so far"
    return PageSection("", name, Tone.GOOD, f"identical{so_far}: {len(runs)} runs agree bit for bit")


def _overview(runs: Mapping[str, Run], results: Mapping[str, Diagnosis]) -> PageTable:
    rows = []
    for label, run in runs.items():
        result = results.get(label)
        verdict = Cell(result.summary.partition("\n")[0], tone_of(result)) if result else Cell("")
        rows.append([Cell(label), Cell(f"{run.step_count:,}"), Cell(run.ending.value), Cell(settings.started(run))])
        if len(runs) > 2:
            rows[-1].append(verdict)
    head = ["run", "steps", "ending", "started"]
    if len(runs) > 2:
        head.append(f"against {next(iter(runs))}")
    return PageTable("Runs", head, rows, numbers=range(1, 2))


def _is_trainers(folder: Path) -> bool:
    """Whether `samerun train` wrote the folder: it has no plan, and holds more than a record."""
    return not (folder / PLAN_FILE).exists() and any(
        path.is_dir() or path.suffix == ".json" for path in folder.iterdir() if path.name != MANIFEST_FILE
    )


def _of_trainers(runs: Mapping[str, Run]) -> tuple[list[Trained], list[Figure], list[Figure]]:
    """Their results, the table of their scores, and their curves."""
    chosen = [(run.folder, label, colour) for colour, (label, run) in enumerate(runs.items())]
    if not (chosen := [each for each in chosen if _is_trainers(each[0])]):
        return [], [], []
    from samerun.report.page import trained  # it brings the trainer's libraries

    results = [trained.read(*each) for each in chosen]
    return results, trained.scores(results), trained.curves(results)


def section(folders: Sequence[Path]) -> PageSection:
    runs = {label: series.NotedRun.load(folder) for label, folder in zip(labels(folders), folders, strict=True)}
    (name, first), *others = runs.items()
    results = {label: diff.diff(first, run) for label, run in others}
    parted = sorted((each.first_step, label) for label, each in results.items() if each.first_step is not None)
    streams = {label: stream_of_difference(first, runs[label]) for _, label in parted[:_MOST_SPREADS]}
    stream = next(iter(streams.values()), series.main_stream(first))
    spreads = [
        figure
        for step, label in parted[:_MOST_SPREADS]
        for figure in spread.picture(first, runs[label], streams[label], step, which=label if len(others) > 1 else "")
    ]
    read = [series.read(run, stream, label, colour) for colour, (label, run) in enumerate(runs.items())]
    trainers, scores, curves = _of_trainers(runs)
    figures: list[Figure] = [*([_overview(runs, results)] if others else []), *scores]
    events = [events for each in read for events in each.events]
    note, step = of_which_process(list(runs.values()), stream), parted[0][0] if parted else None
    figures += series.losses([each.loss for each in read], step, events=events, note=note)
    figures += [*spreads, *norms(read), *curves, *settings.figures(runs, commands=bool(others))]
    top = _together(runs, results) if others else _alone(name, first, read[0], trainers[0] if trainers else None)
    notes = [f"{each.label}: {warning}" if others else warning for each in trainers for warning in each.warnings]
    notes += [note for each in trainers for note in each.notes]
    command = "train" if len(trainers) == len(runs) else "run"
    return dataclasses.replace(top, command=command, notes=notes, figures=figures)
