"""Stored records for regression tests: compare a run with one, or renew it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from samerun import system
from samerun.api import diagnosing
from samerun.api.child_process import folder_lock
from samerun.diagnose import verdicts
from samerun.diagnose.lab import folders
from samerun.errors import SamerunError, explain
from samerun.findings import Diagnosis, Verdict
from samerun.record.run import Run
from samerun.report import terminal


def against_record(command: Sequence[str], record: Path, *, steps: int | None, timeout: float | None) -> Diagnosis:
    from samerun.diagnose import stored

    try:
        expected = stored.load(record)
        folder = folders.new_folder("check", None)
        with terminal.TerminalProgress() as progress:
            diagnosis = stored.compare(command, expected, folder, progress, steps=steps, timeout=timeout)
    except (SamerunError, OSError) as error:
        return verdicts.inconclusive(explain(error))
    except KeyboardInterrupt:
        return verdicts.inconclusive("interrupted.")
    return diagnosing.leave_page(dataclasses.replace(diagnosis, folder=os.path.relpath(folder)))


def renew(record: Path, check: Callable[[], Diagnosis]) -> Diagnosis:
    """Store the first run of a check, provided that the command repeats."""
    system.require_probe()
    from samerun.diagnose import stored

    stored.require_replaceable(record)
    diagnosis = check()
    if diagnosis.verdict is not Verdict.IDENTICAL or diagnosis.folder is None:
        return diagnosis
    record.parent.mkdir(parents=True, exist_ok=True)
    with folder_lock(record.parent):
        changed = stored.store(Run.load(Path(diagnosis.folder, "run-1")), record)
    note = f"Stored the record in {record}." if changed else f"The record in {record} still holds."
    return dataclasses.replace(diagnosis, notes=(*diagnosis.notes, note))
