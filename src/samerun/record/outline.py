"""The outline of a diagnosis: which runs in its folder are the ones to show, and as what.

It grows by a line as the diagnosis goes, so that the folder of one that was killed can be drawn too.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from samerun.errors import RecordError
from samerun.record import jsonlines, typed

FORMAT = 1
FILE = "outline.jsonl"


class RunRole(str, Enum):
    """Runs without a role are experiments."""

    CHECKED = "checked"
    """A run of `check` as the user would have had it."""
    UNBROKEN = "unbroken"
    RESUMED = "resumed"
    WATCHED = "watched"
    AUDITED = "audited"
    REFERENCE = "reference"
    PORT = "port"


@dataclass(frozen=True)
class ListedRun:
    name: str
    """The name of the run's folder."""
    role: RunRole
    start: int = 0
    """For a resumed run, the step of the unbroken one from which it went on."""


def add(run_folder: Path, role: RunRole, start: int = 0) -> None:
    listed = ListedRun(run_folder.name, role, start)
    jsonlines.append(run_folder.with_name(FILE), {"format": FORMAT, **dataclasses.asdict(listed)})


def load(folder: Path) -> list[ListedRun] | None:
    if not (path := folder / FILE).is_file():
        return None
    try:
        entries = list(jsonlines.read(path))
        if any(entry.pop("format") > FORMAT for entry in entries):
            raise RecordError(f"{path} was written by a newer samerun. Upgrade samerun to read it.")
        return [typed.built(ListedRun, entry) for entry in entries]
    except typed.MALFORMED as error:
        raise RecordError(f"{path} cannot be read ({error!r}). Copy the folder again.") from error
