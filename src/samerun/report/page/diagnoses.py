"""The section on the folder of a `check`, an `audit`, a `watch` or an `align`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from samerun.diagnose import migration, verdicts
from samerun.diagnose.compare import Difference, StepDifference, compare
from samerun.diagnose.lab import folders
from samerun.diagnose.resume import matching
from samerun.errors import RecordError, SamerunError, explain
from samerun.findings import Diagnosis, Verdict
from samerun.record import outline
from samerun.record.align import measures as alignments
from samerun.record.outline import ListedRun, RunRole
from samerun.record.run import MANIFEST_FILE, Run
from samerun.record.watch import Fault, Symptom, first_fault
from samerun.report.page import align, series, settings, spread
from samerun.report.page.content import Chart, ChartMark, Curve, Figure, PageSection, Tone
from samerun.report.page.runs import norms, of_which_process, stream_of_difference
from samerun.report.result_file import FILE as RESULT_FILE
from samerun.report.result_file import SavedDiagnosis
from samerun.wording import counted

_NOT_KEPT = "This folder keeps no result: its diagnosis was killed, or is still running."


class _Drawn(NamedTuple):
    command: str
    commands: Sequence[tuple[str, str]] = ()
    figures: Sequence[Figure] = ()
    started: str = ""
    seen: Diagnosis | None = None
    """A fault that the records show by themselves."""


def _outline(folder: Path) -> list[ListedRun]:
    """The runs to show. One that was listed just before a kill may have no record."""
    listed = outline.load(folder) or migration.outline_of(folder)
    return [each for each in listed if (folder / each.name / MANIFEST_FILE).is_file()]


def is_diagnosis(folder: Path) -> bool:
    return (folder / RESULT_FILE).is_file() or (folder / alignments.FILE).is_file() or bool(_outline(folder))


def _diverged(difference: Difference | None, start: int = 0) -> Diagnosis | None:
    if difference is None:
        return None
    found = dataclasses.replace(difference, step=start + difference.step)
    steps = difference.step if difference.first_step is None else difference.step + 1
    return Diagnosis(Verdict.DIVERGED, found.describe(), steps, False, found.first_step, found.tensors)


def _drawn(command: str, runs: Mapping[str, Run], figures: Sequence[Figure], seen: Diagnosis | None) -> _Drawn:
    first = next(iter(runs.values()))
    commands = [("command", settings.command(first))]
    return _Drawn(command, commands, [*figures, *settings.figures(runs)], settings.started(first), seen)


def _of_check(folder: Path, listed: Sequence[ListedRun], kept: Diagnosis | None) -> _Drawn:
    paths = [folder / each.name for each in listed]
    if (folder / folders.STORED).is_dir():
        paths.insert(0, folder / folders.STORED)
    first, *reruns = map(Run.load, paths)
    reruns = [run for run in reruns if not run.is_empty]
    seen = kept or (_diverged(compare(first, reruns[-1]).difference) if reruns else None)
    step = seen.first_step if seen else None
    shown = [first, *(reruns if step is None else reruns[-1:])]
    stream = series.main_stream(first) if step is None else stream_of_difference(first, shown[-1])
    runs = {run.folder.name.replace("-", " "): run for run in shown}
    read = [series.read(run, stream, label, colour) for colour, (label, run) in enumerate(runs.items())]
    note = of_which_process(shown, stream)
    if step is not None and shown[-1].step_count == step + 1 < first.step_count:
        note += " The rerun was stopped at its first difference."
    figures = series.losses([each.loss for each in read], step, events=read[0].events, note=note)
    figures += [] if step is None else spread.picture(first, shown[-1], stream, step)
    return _drawn("check", runs, figures, seen)


def _of_resume(folder: Path, listed: Sequence[ListedRun], kept: Diagnosis | None) -> _Drawn:
    unbroken = Run.load(folder / listed[0].name)
    resumes = [(each.start, Run.load(folder / each.name)) for each in listed[1:]]
    differences = [matching.compare_from(unbroken, *resume).difference for resume in resumes]
    difference = differences[-1] if resumes else None
    # An earlier resume that differs was of a checkpoint too early to count.
    agreeing = [resume for resume, found in zip(resumes, differences, strict=True) if found is None]
    resumes = resumes[-1:] if difference else sorted(agreeing, key=lambda resume: resume[0])
    stream = difference.stream if isinstance(difference, StepDifference) else series.main_stream(unbroken)
    runs, marks, read = {"unbroken": unbroken}, [], [series.read(unbroken, stream, "unbroken")]
    for start, run in resumes:
        runs[label := f"resumed after {counted(start, 'step')}" if len(resumes) > 1 else "resumed"] = run
        read.append(series.read(run, stream, label, len(read), start))
        marks.append(ChartMark(start, f"resumed at step {start:,}", Tone.PLAIN))
    seen = _diverged(difference, resumes[-1][0]) if difference else None
    step = (kept or seen or verdicts.inconclusive("")).first_step if difference else None
    note = of_which_process([unbroken], stream)
    figures = series.losses([each.loss for each in read], step, marks, read[0].events, note)
    figures += [] if step is None else spread.picture(unbroken, resumes[-1][1], stream, step, start=resumes[-1][0])
    drawn = _drawn("check --resume-with", runs, figures, seen)
    resume_commands = [("resumed with", settings.command(run)) for _, run in resumes[:1]]
    return drawn._replace(commands=[*drawn.commands, *resume_commands])


def _with_fault(norms: Curve, fault: Fault | None, symptom: Symptom) -> Curve:
    """The probe measures no norm from the fault on, but the fault tells what that one was."""
    if fault is None or fault.symptom is not symptom or not norms.steps or norms.steps[-1] >= fault.seen:
        return norms
    value = math.nan if fault.has_nan else math.inf
    return norms._replace(steps=[*norms.steps, fault.seen], values=[*norms.values, value])


def _of_watch(folder: Path, listed: Sequence[ListedRun], kept: Diagnosis | None) -> _Drawn:
    run = Run.load(folder / listed[0].name)
    fault, seen = first_fault(run.events(Fault)), None
    if fault is not None:
        seen = Diagnosis(Verdict.NON_FINITE, fault.describe(), run.step_count, False, fault.step, tuple(fault.names))
    result = kept or seen
    step, stream = result.first_step if result else None, fault.stream if fault else series.main_stream(run)
    words = "first fault" if result and result.verdict is Verdict.NON_FINITE else "killed"
    marks = [] if step is None else [ChartMark(step, f"{words}, step {step:,}")]
    read = series.read(run, stream, "loss")
    loss = Chart("Loss", [read.loss], marks, read.events, caption=of_which_process([run], stream))
    gradients = _with_fault(read.gradients._replace(label="gradient norm"), fault, Symptom.GRADIENTS)
    weights = _with_fault(read.weights._replace(label="weight norm"), fault, Symptom.WEIGHTS)
    read, named = dataclasses.replace(read, gradients=gradients, weights=weights), [read.loss, gradients, weights]
    whole = [*series.charts(loss), *(dataclasses.replace(chart, marks=marks) for chart in norms([read]))]
    figures: list[Figure] = [*whole]
    if step is not None:
        figures += [near for chart in whole[:2] for near in series.closer(chart, step)]
        figures += series.listing("The last steps", [each for each in named if each.steps], step, compared=False)
    return _drawn("watch", {"run": run}, figures, seen)


def _of_audit(folder: Path, listed: Sequence[ListedRun], kept: Diagnosis | None) -> _Drawn:
    run = Run.load(folder / listed[0].name)
    stream, step = series.main_stream(run), kept.first_step if kept else None
    marks = [] if step is None else [ChartMark(step, f"first mistake, step {step:,}")]
    read = series.read(run, stream, "loss")
    loss = Chart("Loss", [read.loss], marks, read.events, caption=of_which_process([run], stream))
    return _drawn("audit", {"run": run}, series.charts(loss), None)


def _of_align(folder: Path, listed: Sequence[ListedRun], kept: Diagnosis | None) -> _Drawn:
    """A port that crashed, or never started, has no measures."""
    measured = alignments.load(folder)
    figures = align.figures(measured, kept.first_step if kept else None) if measured else []
    latest = {each.role.value: folder / each.name for each in listed}
    runs = {label: Run.load(path) for label, path in latest.items()}
    if not runs:
        return _Drawn("align", figures=figures)
    commands = [(label, settings.command(run)) for label, run in runs.items()]
    return _drawn("align", runs, figures, None)._replace(commands=commands)


_BY_FIRST_RUN = {
    RunRole.CHECKED: _of_check,
    RunRole.UNBROKEN: _of_resume,
    RunRole.WATCHED: _of_watch,
    RunRole.AUDITED: _of_audit,
    RunRole.REFERENCE: _of_align,
}


def _draw(folder: Path, kept: Diagnosis | None) -> _Drawn:
    listed = _outline(folder)
    if (folder / alignments.FILE).is_file():
        return _of_align(folder, listed, kept)
    if not listed or listed[0].role not in _BY_FIRST_RUN:
        raise RecordError(f"{folder} holds no record of its first run.")
    return _BY_FIRST_RUN[listed[0].role](folder, listed, kept)


def section(folder: Path, result: SavedDiagnosis | None) -> PageSection:
    """Without a result, the records can show a fault, but never that there was none."""
    kept = result.diagnosis if result else None
    notes = [] if kept else [_NOT_KEPT]
    try:
        drawn = _draw(folder, kept)
    except (SamerunError, OSError) as error:
        if kept is None:
            raise
        drawn, notes = _Drawn("diagnosis"), [f"No curves are shown: {explain(error)}"]
    diagnosis = kept or drawn.seen or verdicts.inconclusive("no verdict was kept.")
    reach = "" if diagnosis.complete or diagnosis.first_step is not None else ", not to the end"
    facts = [
        ("first step at fault", "" if diagnosis.first_step is None else f"{diagnosis.first_step:,}"),
        ("steps examined", f"{diagnosis.steps:,}{reach}" if diagnosis.steps else ""),
        ("evaluation calls examined", f"{diagnosis.evaluations:,}" if diagnosis.evaluations else ""),
        ("runs made", f"{diagnosis.runs:,}" if diagnosis.runs else ""),
        ("started", drawn.started),
    ]
    return dataclasses.replace(
        PageSection.of(diagnosis, drawn.command, folder.resolve().name),
        facts=[(name, value) for name, value in facts if value],
        commands=drawn.commands,
        excerpts={(each.file, each.line): each for each in (result.excerpts if result else ())},
        notes=[*diagnosis.notes, *notes],
        figures=drawn.figures,
    )
