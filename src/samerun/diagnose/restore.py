"""Undo what a journal holds."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from samerun.errors import is_disk_full
from samerun.record.journal import Journal, Original, Was, describe

Changes = dict[str, Path | None]
"""What a run left: for each path, where its version is now kept, or None if the run deleted it."""


def kept_path(keep: Path, path: str) -> Path:
    """Where the version of `path` goes below `keep`."""
    here = Path.cwd()
    return keep / Path(path).relative_to(here) if Path(path).is_relative_to(here) else keep / "elsewhere" / path[1:]


def files_below(path: str) -> list[str]:
    if os.path.islink(path) or not os.path.isdir(path):
        return [path] if os.path.lexists(path) else []
    return [os.path.join(top, name) for top, _, names in os.walk(path) for name in names]


def _move_away(path: str, keep: Path, changes: Changes) -> None:
    target, inside = kept_path(keep, path), files_below(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        while os.path.lexists(target):
            target = target.with_name(f"{target.name}~")
        shutil.move(path, target)
    except OSError as error:
        if not is_disk_full(error):
            raise
        # No room to keep what an experiment wrote. The user's own file matters more.
        shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
    else:
        changes.update((file, target / os.path.relpath(file, path)) for file in inside)


def _restore_file(original: Original, content: Path, now: Original | None, keep: Path, changes: Changes) -> None:
    path = original.path
    is_file = now is not None and now.was is Was.FILE
    if now and is_file and now.mtime_ns == original.mtime_ns and filecmp.cmp(path, content, shallow=False):
        return
    if now and is_file and now.inode == original.inode and os.lstat(path).st_nlink > 1:
        # Written in place, so its other names have changed too, and only writing back mends them all.
        with contextlib.suppress(OSError):
            kept_path(keep, path).parent.mkdir(parents=True, exist_ok=True)
            changes[path] = Path(shutil.copyfile(path, kept_path(keep, path)))
        shutil.copyfile(content, path)
        return
    if os.path.lexists(path):
        _move_away(path, keep, changes)
    else:
        changes[path] = None
    os.makedirs(os.path.dirname(path), exist_ok=True)
    shutil.move(content, path)


def _restore_one(journal: Journal, original: Original, keep: Path, changes: Changes) -> None:
    path, now = original.path, describe(original.path)
    if original.was is Was.FILE:
        if journal.content(original).exists():  # else it was moved back just before a crash
            _restore_file(original, journal.content(original), now, keep, changes)
    elif now is None or (now.was, now.target) != (original.was, original.target):
        if os.path.lexists(path):
            _move_away(path, keep, changes)
        if original.was is Was.FOLDER:
            os.makedirs(path)
        elif original.was is Was.LINK:
            os.symlink(original.target, path)
    if original.was in (Was.FILE, Was.FOLDER):
        with contextlib.suppress(OSError):
            os.chown(path, original.owner, original.group)
        with contextlib.suppress(OSError):
            os.chmod(path, original.mode)
            os.utime(path, ns=(original.mtime_ns, original.mtime_ns))


def restore_all(
    journal: Journal, keep: Path, rescue: Path, objection: Callable[[Original], str | None] = lambda _: None
) -> tuple[Changes, list[str]]:
    """Empty the journal. The runs' versions go to `keep`; originals that cannot go back, to `rescue`, with a note."""
    changes: Changes = {}
    notes: list[str] = []
    no_folder = None
    for original in journal.originals():
        # What lay below such a path has left with it, and the same names may now lead through a link.
        if no_folder is None or not original.path.startswith(no_folder):
            try:
                if (reason := objection(original)) is None:
                    _restore_one(journal, original, keep, changes)
                    no_folder = None if original.was is Was.FOLDER else os.path.join(original.path, "")
            except OSError as error:
                reason = f"could not be put back ({error.strerror or error})"
            if reason is not None:
                notes.append(f"{os.path.relpath(original.path)} {reason}.{_rescue(journal, original, rescue)}")
        journal.forget(original)
    return changes, notes


def _rescue(journal: Journal, original: Original, rescue: Path) -> str:
    if not journal.content(original).exists():
        return ""
    target = kept_path(rescue, original.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(journal.content(original), target)
    return f" Its version from before the check is {os.path.relpath(target)}."
