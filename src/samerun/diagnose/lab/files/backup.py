"""A copy of the working folder, for when the kernel cannot tell what a rerun changes.

Nothing is ever put back from it, since nobody knows who changed a file. The user gets the earlier versions instead.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from samerun.diagnose.lab.files.restore import mirrored, rescue_place
from samerun.diagnose.lab.folders import HOME
from samerun.errors import SamerunError, explain
from samerun.record import file_store
from samerun.record.file_changes import is_exempt
from samerun.record.journal import Journal

NO_BACKUP_VARIABLE = "SAMERUN_NO_BACKUP"
_MOST_BYTES, _MOST_FILES = 20 * 10**9, 200_000
"""A larger copy would take many minutes."""
_FILES_NAMED = 5


def _files(skipped: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Outputs often go through a link to a larger disk, so links to folders that the user may write to are followed."""
    here = Path.cwd()
    to_do, seen = [str(here)], {str(here), *skipped}
    for folder in to_do:
        try:
            children = list(os.scandir(folder))
        except OSError:
            continue
        if folder != str(here) and any(child.name in ("pyvenv.cfg", "conda-meta") for child in children):
            continue  # an environment can be installed again
        for child in children:
            with contextlib.suppress(OSError):
                if child.name == HOME or is_exempt(child.path):
                    continue
                if child.is_file(follow_symlinks=False) or child.is_symlink():
                    yield child.path, child.stat(follow_symlinks=False)
                if child.is_dir() and (real := os.path.realpath(child.path)) not in seen:
                    seen.add(real)
                    if not child.is_symlink() or (os.access(real, os.W_OK) and not here.is_relative_to(real)):
                        to_do.append(real)


def _refusal(reason: str, obstacle: str) -> SamerunError:
    return SamerunError(
        f"samerun cannot see every change to your files here, because {reason}. It would first copy the working "
        f"folder, but {obstacle} Start it in a folder that holds less, such as a fresh clone. Or, if only Python "
        f"writes your files, set {NO_BACKUP_VARIABLE}=1 to go on without the copy."
    )


def take(backup: Path, journal: Journal, records: str, reason: str) -> None:
    """`reason` says why the copy is needed."""
    room = min(_MOST_BYTES, shutil.disk_usage(backup.parent).free // 2)
    journalled = {entry.path for entry in journal.entries()}
    paths, size = [], 0
    for path, status in _files([records, *map(str, journal.store.folders())]):
        if path not in journalled and os.access(path, os.R_OK, follow_symlinks=False):
            paths.append(path)
            size += status.st_size
        if size > room or len(paths) > _MOST_FILES:
            most = f"{room / 10**9:.3g} GB" if size > room else f"{_MOST_FILES:,} files"
            raise _refusal(reason, f"that holds more than the {most} that it can afford to copy.")
    draft = backup / "draft"
    try:
        backup.mkdir(exist_ok=True)
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                if os.path.islink(path):
                    draft.symlink_to(os.readlink(path))
                else:
                    file_store.copy(path, draft)
                    shutil.copystat(path, draft)
                (target := mirrored(backup, path)).parent.mkdir(parents=True, exist_ok=True)
                draft.rename(target)
    except OSError as error:
        shutil.rmtree(backup, ignore_errors=True)
        raise _refusal(reason, explain(error)) from error


def _is_unchanged(copy: Path, path: Path) -> bool:
    try:
        before, now = copy.lstat(), path.lstat()
        if stat.S_ISLNK(before.st_mode):
            return os.readlink(copy) == os.readlink(path)
    except OSError:
        return False
    return (before.st_size, before.st_mtime_ns) == (now.st_size, now.st_mtime_ns)


def hand_over(backup: Path, rescue: Path) -> list[str]:
    """Move the copies of the files that have changed to `rescue`, and delete the rest. The result tells the user."""
    changed = []
    for top, origin in ((backup / "here", Path.cwd()), (backup / "elsewhere", Path(os.sep))):
        for folder, inner, files in os.walk(top):
            for copy in (Path(folder, name) for name in files + inner):
                path = origin / copy.relative_to(top)
                if (copy.is_symlink() or copy.is_file()) and not _is_unchanged(copy, path):
                    copy.rename(rescue_place(rescue, str(path)))
                    changed.append(os.path.relpath(path))
    shutil.rmtree(backup, ignore_errors=True)
    if not changed:
        return []
    names = ", ".join(sorted(changed)[:_FILES_NAMED])
    if len(changed) > _FILES_NAMED:
        names += f" and {len(changed) - _FILES_NAMED} more"
    return [
        f"Something that samerun could not see changed or deleted {names}. That was not undone. "
        f"The earlier versions are in {os.path.relpath(rescue)}."
    ]
