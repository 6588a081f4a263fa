"""Where records go, and when old ones are deleted."""

from __future__ import annotations

import contextlib
import itertools
import re
import shutil
import time
from pathlib import Path

from samerun.errors import SamerunError

HOME = ".samerun"
STORED = "stored"
"""In the folder of a comparison with a stored record, the copy of that record."""
_KEPT = {"check": 10, "watch": 10, "align": 10, "audit": 10}
"""Of each diagnosis's own folders, the newest so many stay. A folder that was renamed or given with --out is not ours,
and a record of `run` is the user's data."""
_SPARED_SECONDS = 24 * 3600


def home() -> Path:
    folder = Path.cwd() / HOME
    folder.mkdir(exist_ok=True)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("*\n")
    return folder


def new_folder(command: str, out: Path | None) -> Path:
    if out is not None:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise SamerunError(f"{out} is not an empty folder, and samerun overwrites nothing. Choose another --out.")
        out.mkdir(parents=True, exist_ok=True)
        return out.resolve()
    if command in _KEPT:
        _prune(command)
    stem = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    for turn in itertools.count(1):
        folder = home() / (stem if turn == 1 else f"{stem}-{turn}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _prune(command: str) -> None:
    ours = sorted(path for path in home().iterdir() if re.fullmatch(rf"{command}-\d{{8}}-\d{{6}}(-\d+)?", path.name))
    for folder in ours[: max(0, len(ours) - _KEPT[command] + 1)]:
        if not _in_use(folder) and not (folder / "run.json").exists():
            shutil.rmtree(folder, ignore_errors=True)


def _in_use(folder: Path) -> bool:
    """Whether a long training is still writing its steps into the folder."""
    with contextlib.suppress(OSError):
        folder = folder / "run-1"
        unfinished = '"unfinished"' in (folder / "run.json").read_text()
        return unfinished and any(time.time() - file.stat().st_mtime < _SPARED_SECONDS for file in folder.iterdir())
    return False
