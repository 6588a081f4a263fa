"""Undo what a journal holds. After a kill at any point, doing it again finishes the work."""

from __future__ import annotations

import contextlib
import errno
import filecmp
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from samerun.errors import is_disk_full
from samerun.record import file_store
from samerun.record.journal import (
    FileState,
    FileType,
    Journal,
    JournalEntry,
    Mark,
    describe,
    extended_attributes,
    status_of,
)

_WRITER = "restore"


def mirrored(folder: Path, path: str) -> Path:
    """The place below `folder` for a version of `path`."""
    here = Path.cwd()
    if Path(path).is_relative_to(here):
        return folder / "here" / Path(path).relative_to(here)
    return folder / "elsewhere" / path.lstrip(os.sep)


def rescue_place(rescue: Path, path: str) -> Path:
    """A free name in the folder for versions that cannot stay at their own path. Only the user may look into it."""
    rescue.mkdir(0o700, exist_ok=True)
    target = mirrored(rescue, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    while os.path.lexists(target):
        target = target.with_name(f"{target.name}~")
    return target


def apply_attributes(state: FileState, path: str | Path) -> None:
    """As far as the user may, and the file system has them."""
    with contextlib.suppress(OSError):
        if (status := os.lstat(path)).st_uid != state.owner or status.st_gid != state.group:
            os.chown(path, state.owner, state.group, follow_symlinks=False)
    now = extended_attributes(str(path))
    for name in now.keys() | state.extended.keys():
        with contextlib.suppress(OSError):
            if name not in state.extended:
                os.removexattr(path, name, follow_symlinks=False)
            elif now.get(name) != state.extended[name]:
                os.setxattr(path, name, bytes.fromhex(state.extended[name]), follow_symlinks=False)
    if state.was is not FileType.LINK:
        with contextlib.suppress(OSError):
            os.chmod(path, state.mode)
    _apply_times(state, path)


def _apply_times(state: FileState, path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path, ns=(state.atime_ns or state.mtime_ns, state.mtime_ns), follow_symlinks=False)


def _write_back(content: Path, path: str | Path) -> None:
    """Into the same inode, so that the file's other names, and programs that hold it open, get it too."""
    with contextlib.suppress(OSError):
        os.chmod(path, os.stat(path).st_mode | stat.S_IRUSR | stat.S_IWUSR)
    filecmp.clear_cache()
    if not filecmp.cmp(content, path, shallow=False):
        file_store.copy(content, path)


class Restore:
    def __init__(self, journal: Journal, rescue: Path) -> None:
        """Originals that cannot go back to their paths go to `rescue`."""
        self.notes: list[str] = []
        self._journal, self._rescue = journal, rescue
        self._failures: dict[str, str] = {}
        self._cleared: set[str] = set()
        self._left_to_others: set[str] = set()
        self.entries: list[JournalEntry] = []
        """Those whose paths nobody else has changed."""
        for entry in journal.entries():
            self._make_folder_writable(entry)
            if journal.is_changed_by_others(entry):
                journal.set_aside(entry)
            else:
                self.entries.append(entry)

    @staticmethod
    def _make_folder_writable(entry: JournalEntry) -> None:
        """The command may have made a folder read-only."""
        with contextlib.suppress(OSError):
            now = describe(entry.path)
            if entry.is_touched and now.was is FileType.FOLDER and ~now.mode & stat.S_IRWXU:
                os.chmod(entry.path, now.mode | stat.S_IRWXU)

    def run(self) -> None:
        touched = [entry for entry in self.entries if entry.is_touched]
        for entry in touched:
            if not entry.writers:  # so that no later restore takes this one's work for somebody else's
                self._journal.mark(entry.path, Mark.BEGUN, _WRITER)
        for entry in reversed(touched):
            if self._is_still_the_commands(entry):
                with self._noting_failure(entry):
                    self._clear(entry)
        # Clearing many files takes a while, in which somebody may have edited another.
        for entry in touched:
            if entry.path not in self._cleared:
                self._is_still_the_commands(entry)
        self.entries = [entry for entry in self.entries if entry.path not in self._left_to_others]
        touched = [entry for entry in self.entries if entry.is_touched]
        self._move_back_folders_of_others(touched)
        for link, state in self._journal.changed_files():
            if (copy := link.with_suffix(".copy")).exists():
                _write_back(copy, link)
            apply_attributes(state, link)
            link.with_suffix(".state").unlink()
            copy.unlink(missing_ok=True)
        for entry in touched:
            with self._noting_failure(entry):
                self._put_back(entry)
        for entry in reversed(self.entries):
            with self._noting_failure(entry):
                self._finish_folder(entry)
        for entry in self.entries:
            if entry.path in self._failures:
                self._give_to_user(entry, f"could not be put back ({self._failures[entry.path]})")
            entry.file.unlink()
        for entry in self._journal.entries("*.aside"):
            self._give_to_user(entry, "was changed both by the command and by something else, and was left so")
            entry.file.unlink()
        self._journal.store.empty()

    def _is_still_the_commands(self, entry: JournalEntry) -> bool:
        if entry.path not in self._left_to_others and self._journal.has_other_version(entry):
            self._journal.set_aside(entry)
            self._left_to_others.add(entry.path)
        return entry.path not in self._left_to_others

    def _move_back_folders_of_others(self, entries: list[JournalEntry]) -> None:
        """The user may rename a folder that belongs to another, as Docker leaves them, but may not empty it."""
        if not self._failures:
            return
        places = {now.inode: now.path for entry in entries if (now := describe(entry.path)).was is FileType.FOLDER}
        for entry in entries:
            place = places.get(entry.original.inode) if entry.original.was is FileType.FOLDER else None
            stuck = [path for path in self._failures if place and f"{path}/".startswith(f"{place}/")]
            if place and stuck and not os.path.lexists(entry.path):
                with contextlib.suppress(OSError):
                    os.rename(place, entry.path)
                    for path in stuck:
                        del self._failures[path]

    @contextlib.contextmanager
    def _noting_failure(self, entry: JournalEntry) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_disk_full(error):
                raise  # the journal stays whole, for when there is room again
            self._failures.setdefault(entry.path, error.strerror or str(error))

    def _is_in_place(self, entry: JournalEntry, status: os.stat_result) -> bool:
        """Whether the path still leads to the original, whose content may have changed."""
        original = entry.original
        if (link := self._journal.link(entry)) is not None:
            return os.path.samestat(link.lstat(), status)
        now = describe(entry.path)
        if (now.was, now.target) != (original.was, original.target):
            return False
        # With neither a link nor a copy, only the file's attributes were to change, and it is the only one there is.
        return original.was is not FileType.FILE or now.inode == original.inode or not entry.data.exists()

    def _clear(self, entry: JournalEntry) -> None:
        """Remove what the command has put at the path."""
        path = entry.path
        if (status := status_of(path)) is not None and self._is_in_place(entry, status):
            return
        self._cleared.add(path)
        if status is None:
            return
        if not stat.S_ISDIR(status.st_mode):
            os.unlink(path)
            return
        if os.listdir(path) == ["__pycache__"]:
            shutil.rmtree(os.path.join(path, "__pycache__"))
        try:
            os.rmdir(path)
        except OSError as error:
            # What it still holds is somebody else's. That matters only if the original needs the name.
            if error.errno != errno.ENOTEMPTY or entry.original.was is not FileType.ABSENT:
                raise

    def _put_back(self, entry: JournalEntry) -> None:
        path, original = entry.path, entry.original
        if original.was is FileType.ABSENT or path in self._failures:
            return
        folder = os.path.dirname(path)
        if os.path.realpath(folder) != folder:
            raise OSError(errno.ENOTDIR, "its folder has become a link")
        is_there = (status := status_of(path)) is not None
        if status is not None and not self._is_in_place(entry, status):
            raise OSError(errno.EEXIST, "something else has taken its place")
        os.makedirs(folder, exist_ok=True)
        if (link := self._journal.link(entry)) is not None:
            if not is_there:
                _link_back(link, original)
        elif original.was is FileType.FOLDER:
            os.makedirs(path, 0o700, exist_ok=True)
        else:
            self._put_back_without_link(entry, is_there=is_there)
            apply_attributes(original, path)

    @staticmethod
    def _put_back_without_link(entry: JournalEntry, *, is_there: bool) -> None:
        if entry.data.exists():
            if not is_there:
                Path(entry.path).touch(0o600)
            _write_back(entry.data, entry.path)
        elif entry.original.was is FileType.LINK and not is_there:
            os.symlink(entry.original.target, entry.path)
        elif not is_there:
            raise OSError(errno.ENOENT, "it could not be saved")

    @staticmethod
    def _finish_folder(entry: JournalEntry) -> None:
        if entry.original.was is not FileType.FOLDER or (now := describe(entry.path)).was is not FileType.FOLDER:
            return
        if entry.is_touched:
            apply_attributes(entry.original, entry.path)
        _apply_times(now if Mark.OTHERS_IN_FOLDER in entry.marks else entry.original, entry.path)

    def _give_to_user(self, entry: JournalEntry, what_happened: str) -> None:
        note = f"{os.path.relpath(entry.path)} {what_happened}."
        content, status = self._journal.content(entry), status_of(entry.path)
        if content is not None and not (status is not None and os.path.samestat(content.lstat(), status)):
            target = rescue_place(self._rescue, entry.path)
            _link_back(content, entry.original, target)
            if content == entry.data:
                apply_attributes(entry.original, target)
            note += f" Its earlier version is {os.path.relpath(target)}."
        elif entry.original.was is FileType.FOLDER and entry.path not in self._failures:
            return
        self.notes.append(note)


def _link_back(link: Path, original: FileState, target: Path | None = None) -> None:
    path = target or Path(original.path)
    try:
        os.link(link, path, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP):
            raise
        shutil.copy2(link, path, follow_symlinks=False)
