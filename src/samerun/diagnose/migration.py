"""Read the folder of a diagnosis in format 1, which has no outline. The runs' plans tell what each run was."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samerun.diagnose.resume import checkpoints
from samerun.errors import RecordError
from samerun.record import typed
from samerun.record.outline import ListedRun, RunRole
from samerun.record.plan import PLAN_FILE
from samerun.record.run import MANIFEST_FILE, Run

_SIDES = {"ref": RunRole.REFERENCE, "port": RunRole.PORT}


def _plans(folder: Path) -> dict[Path, Any]:
    runs = (path for path in folder.glob("run-*") if re.fullmatch(r"run-[0-9]+", path.name))
    started = sorted((run for run in runs if (run / MANIFEST_FILE).is_file()), key=lambda run: int(run.name[4:]))
    return {run: json.loads((run / PLAN_FILE).read_bytes()) for run in started}


def _resumes(unbroken: Run, plans: dict[Path, Any]) -> Iterator[ListedRun]:
    """A plain resume follows the run that was stopped for it."""
    stopped = None
    for path, plan in plans.items():
        resuming = plan["resuming"]
        is_plain = resuming["describe_at"] == 0 and not (resuming["capture"] or resuming["donor"])
        if resuming["stop_at"] is not None:
            stopped = Run.load(path), resuming["stop_at"]
        elif stopped and is_plain and (resumed := Run.load(path)).step_count:
            yield ListedRun(path.name, RunRole.RESUMED, checkpoints.taken_up(unbroken, *stopped, resumed).steps)


def _listed(first: Path, plans: dict[Path, Any]) -> list[ListedRun]:
    if plans[first]["watching"]:
        return [ListedRun(first.name, RunRole.WATCHED)]
    if plans[first]["launcher"] is None:  # the user's own runs, under names like a diagnosis's
        return []
    if plans[first]["resuming"]:
        return [ListedRun(first.name, RunRole.UNBROKEN), *_resumes(Run.load(first), plans)]
    if plans[first]["aligning"]:
        sides = ((path.name, plan["aligning"]["side"]) for path, plan in plans.items())
        return [ListedRun(name, _SIDES[side]) for name, side in sides if side in _SIDES]
    return [ListedRun(path.name, RunRole.CHECKED) for path, plan in plans.items() if not plan["experiment"]]


def outline_of(folder: Path) -> list[ListedRun]:
    """Empty if the folder is of no such diagnosis."""
    first = folder / "run-1"
    try:
        if not (first / PLAN_FILE).is_file() or "launcher" not in json.loads((first / PLAN_FILE).read_bytes()):
            return []
        plans = _plans(folder)
        return _listed(first, plans) if first in plans else []
    except (FileNotFoundError, *typed.MALFORMED) as error:
        raise RecordError(f"A {PLAN_FILE} in {folder} is missing or damaged ({error!r}).") from error
