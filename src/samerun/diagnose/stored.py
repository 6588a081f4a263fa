"""Compare a run with a record that is kept beside a test, or put a new one there."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from samerun.checkpoints import durable
from samerun.diagnose import verdicts
from samerun.diagnose.diff import diff
from samerun.diagnose.lab import folders
from samerun.diagnose.lab.reruns import LabProgress, open_lab, remarks
from samerun.errors import RecordError
from samerun.findings import Diagnosis, Verdict
from samerun.record.events import EVENTS_FILE
from samerun.record.plan import CheckPlan, Plan
from samerun.record.results import results_paths
from samerun.record.run import MANIFEST_FILE, Run
from samerun.record.steps import stream_paths
from samerun.wording import counted


def _against(stored: Run, run: Run) -> Diagnosis:
    diagnosis = diff(stored, run)
    if diagnosis.verdict is Verdict.IDENTICAL and stored.step_count != run.step_count:
        steps = counted(stored.step_count, "step")
        return verdicts.inconclusive(f"the record holds {steps}, and this run took {run.step_count}.", diagnosis.steps)
    return diagnosis


def _copy(run: Run, folder: Path) -> None:
    run.manifest.write(folder)  # the file of an older record may hold secrets, which loading has taken out
    for name in (Path(name).name for name in run.manifest.checksums):
        shutil.copyfile(run.folder / name, folder / name)


def load(record: Path) -> Run:
    if not record.exists():
        raise RecordError(f"there is no record in {record} yet.")
    return Run.load(record)


def compare(
    command: Sequence[str],
    stored: Run,
    folder: Path,
    progress: LabProgress,
    *,
    steps: int | None,
    timeout: float | None,
) -> Diagnosis:
    with open_lab(command, folder, progress, timeout) as lab:
        run = lab.observe("record and compare", Plan(CheckPlan(), limit=steps))
    diagnosis = _against(stored, run)
    (folder / folders.STORED).mkdir()
    _copy(stored, folder / folders.STORED)  # for the page
    return dataclasses.replace(diagnosis, notes=(*diagnosis.notes, *remarks(lab), *lab.workspace.notes), runs=1)


def require_replaceable(record: Path) -> None:
    """Refuse a folder that holds more than a record, such as that of a training, with its model."""
    if not record.exists():
        return
    ours = {
        record / MANIFEST_FILE,
        record / EVENTS_FILE,
        *stream_paths(record).values(),
        *results_paths(record).values(),
    }
    if others := sorted(set(record.iterdir()) - ours) if record.is_dir() else [record]:
        raise RecordError(f"{others[0]} is no part of a stored record, and samerun overwrites nothing else. Move it.")


def _still_holds(record: Path, run: Run) -> bool:
    try:
        stored = Run.load(record)
        covers_all = stored.has_results or not run.result_streams
        return covers_all and _against(stored, run).verdict is Verdict.IDENTICAL
    except RecordError:
        return False


def store(run: Run, record: Path) -> bool:
    """A record that still holds is left alone, so that git shows no change. Nobody else may be writing beside it."""
    durable.tidy(record.parent)
    if _still_holds(record, run):
        return False
    require_replaceable(record)
    with durable.new_folder(record) as draft:
        _copy(run, draft)
    return True
