"""The user's files during a diagnosis: every experiment starts from them as they were, and so they are left."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from samerun import signals
from samerun.diagnose.lab import folders
from samerun.diagnose.lab.files import backup
from samerun.diagnose.lab.files.claim import Claim, TakenError
from samerun.diagnose.lab.files.restore import Restore, rescue_place
from samerun.errors import SamerunError, explain
from samerun.record import file_store, supervision
from samerun.record.file_changes import Change, Effect
from samerun.record.file_store import FileStore
from samerun.record.journal import FileType, Journal, JournalEntry, Mark, describe

Changes = dict[str, Path | None]
"""What a run left: for each path, where its version is now kept, or None if the run deleted it."""

_STATE = "originals"
"""The folder, private to the user, that holds the claim, the journal, the backup and the runs' own versions."""
_WORKING_FOLDER = "working-folder"
_AFTER_CRASH_SECONDS = 10
"""A run may outlive its supervisor until its next step or write. What changed later than this is somebody else's."""
_WRITER = "samerun"


class Workspace:
    def __init__(self, claim: Claim, journal: Path) -> None:
        self.notes: list[str] = []
        self.claim, self.journal, self.state = claim, Journal(journal), journal.parent
        self.backup = self.state / "backup"
        self._kept = FileStore(self.state / "kept")
        self._rescue = self.state.parent / f"recovered-{time.strftime('%Y%m%d-%H%M%S')}"
        """For versions of the user's files that cannot go back to their paths. It is never pruned."""

    def written(self) -> list[str]:
        """The files that the runs since the last `restore` have left."""
        entries = filter(self._is_changed, self.journal.entries())
        return [entry.path for entry in entries if describe(entry.path).was in (FileType.FILE, FileType.LINK)]

    @staticmethod
    def _is_changed(entry: JournalEntry) -> bool:
        before, now = entry.original, describe(entry.path)
        if before.was is FileType.FOLDER and now.was in (FileType.FOLDER, FileType.ABSENT):
            return False
        return (before.was, before.inode, before.size, before.mtime_ns) != (now.was, now.inode, now.size, now.mtime_ns)

    def restore(self, *, keep: bool = False) -> Changes:
        """Put everything back. With `keep`, the result holds the runs' own versions, for `lay`."""
        if not self.claim.is_held():
            raise SamerunError(
                f"{self.state} was moved or deleted, or this diagnosis was suspended until another took it over."
            )
        with signals.uninterrupted():
            restore = Restore(self.journal, self._rescue)
            try:
                return self._keep(restore.entries) if keep else {}
            finally:
                restore.run()
                self.notes += restore.notes

    def _keep(self, entries: list[JournalEntry]) -> Changes:
        self._kept.folder.mkdir(exist_ok=True)
        changes: Changes = {}
        for path in (entry.path for entry in entries if self._is_changed(entry)):
            was = describe(path).was
            if was is FileType.ABSENT:
                changes[path] = None
            elif was in (FileType.FILE, FileType.LINK):
                # An original that was written to is about to get its old content back, so a link would not do.
                entry = self.journal.entry(path)
                is_copied = entry is not None and entry.data.exists()
                may_be_original = is_copied or os.lstat(path).st_nlink > 1
                changes[path] = kept = None if may_be_original else self._kept.link(path)
                if kept is None:
                    changes[path] = kept = self._kept.folder / f"{secrets.token_hex(8)}.copy"
                    shutil.copy2(path, kept, follow_symlinks=False)
        return changes

    @contextlib.contextmanager
    def changing(self, path: str, effect: Effect) -> Iterator[None]:
        """Around a change that samerun itself makes for a rerun, which is then undone like the rerun's own."""
        self.journal.save(Change(path, effect))
        self.journal.mark(path, Mark.BEGUN, _WRITER)
        yield
        self.journal.mark(path, Mark.ENDED, _WRITER)

    def lay(self, changes: Changes) -> None:
        """Leave the files as an earlier run did."""
        for path in changes:
            if describe(path).was not in (FileType.ABSENT, FileType.FOLDER):
                with self.changing(path, Effect.REMOVED):
                    os.unlink(path)
        for path, kept in changes.items():
            if kept is not None:
                self._lay_file(path, kept)

    def _lay_file(self, path: str, kept: Path) -> None:
        for folder in map(str, reversed(Path(path).parents)):
            if (was := describe(folder).was) is not FileType.FOLDER:
                with self.changing(folder, Effect.REPLACED):
                    if was is not FileType.ABSENT:
                        os.unlink(folder)
                    os.mkdir(folder)
        for folder, _, _ in os.walk(path, topdown=False):  # the run has put a file in the place of a folder
            with self.changing(folder, Effect.REMOVED):
                os.rmdir(folder)
        with self.changing(path, Effect.CREATED):
            if kept.is_symlink():
                os.symlink(os.readlink(kept), path)
            else:
                file_store.copy(kept, path)
                shutil.copystat(kept, path)

    def close(self) -> None:
        """The originals are let go only once all are back."""
        if not self.claim.is_held():
            return
        try:
            with contextlib.suppress(FileNotFoundError):
                os.utime(self.state / _WORKING_FOLDER)  # should this fail, a recovery knows when the runs had ended
            if self._kept.folder.exists():  # first, since that makes room
                self._kept.empty()
                self._kept.folder.rmdir()
            if self.journal.folder.exists():
                self.restore()
                self.journal.folder.rmdir()
            if (ready := self.state / supervision.BACKUP_READY).exists():
                self.notes.append(f"samerun could not see every change to your files, because {ready.read_text()}.")
            self.notes += backup.hand_over(self.backup, self._rescue)
            for name in (supervision.BACKUP_WANTED, supervision.BACKUP_READY, _WORKING_FOLDER):
                (self.state / name).unlink(missing_ok=True)
        except OSError as error:
            raise SamerunError(
                f"some of your files are not yet put back: {explain(error)} They are safe in {self.state}, and the "
                "next samerun check, watch or run in this folder puts them back."
            ) from error

    def recover(self) -> None:
        """Close the workspace of a diagnosis that was cut off, with its supervisor."""
        note = self.state / _WORKING_FOLDER
        ended = max(self.claim.lapsed_at, note.stat().st_mtime if note.exists() else 0)
        self._follow_move()
        entries = self.journal.entries()
        for entry in entries:
            if (entry.writers or entry.last_version is None) and self._is_changed(entry):
                self._keep_possible_later_work(entry, ended)
        self.close()
        if entries:
            self.notes.insert(0, "An earlier check was killed in this folder. The files that it changed are put back.")

    def _keep_possible_later_work(self, entry: JournalEntry, ended: float) -> None:
        """The journal does not say how the run left this path, so what is there now may be the user's later work."""
        now = describe(entry.path)
        if now.was is not FileType.FILE:
            return
        if now.mtime_ns / 1e9 > ended + _AFTER_CRASH_SECONDS:
            self.journal.mark(entry.path, Mark.OTHERS)
        else:
            with contextlib.suppress(OSError):  # if there is room for only one, the original matters more
                self._rescue.mkdir(0o700, exist_ok=True)
                shutil.copy2(entry.path, rescue_place(self._rescue / "replaced", entry.path))

    def _follow_move(self) -> None:
        """The project may have been moved or copied since the kill. Its old place is then not ours to write to."""
        note, here = self.state / _WORKING_FOLDER, Path.cwd()
        before = os.fsdecode(note.read_bytes()) if note.exists() else ""
        for entry in self.journal.entries() if before and before != str(here) else ():
            path = Path(entry.path)
            # After a move into a folder of its own, a recovery that was itself killed has already moved some entries.
            is_moved = here.is_relative_to(before) and path.is_relative_to(here)
            if path.is_relative_to(before) and not is_moved:
                self.journal.move(entry, str(here / path.relative_to(before)))


def leave(claim: Claim) -> None:
    """Give up the claim, and remove the folders that held nothing else."""
    claim.release()
    home = claim.file.parent.parent
    with contextlib.suppress(OSError):
        claim.file.parent.rmdir()
        if home.name == folders.HOME and os.listdir(home) == [".gitignore"]:  # the records went to --out
            (home / ".gitignore").unlink()
            home.rmdir()


def _recover(claim: Claim) -> list[str]:
    notes = []
    state = claim.file.parent
    with signals.uninterrupted():
        for journal in list(state.glob("journal*")) or [state / "journal"]:
            workspace = Workspace(claim, journal)
            workspace.recover()
            notes += workspace.notes
    return notes


@contextlib.contextmanager
def protecting(records: Path) -> Iterator[Workspace]:
    try:
        home = folders.home()
    except OSError:  # a read-only working folder
        home = records
    state = (home if os.access(home, os.W_OK) else records).resolve() / _STATE
    try:
        claim = Claim.take(state)
    except TakenError:
        raise SamerunError(
            "Another samerun diagnosis is running in this folder, and each would see the other's files. "
            "Wait for it to end."
        ) from None
    try:
        notes = _recover(claim)
        # A name of its own, so that a run that has outlived an earlier diagnosis cannot add to this journal.
        workspace = Workspace(claim, state / f"journal-{secrets.token_hex(4)}")
        workspace.notes += notes
        try:
            (state / _WORKING_FOLDER).write_bytes(os.getcwdb())
            workspace.journal.folder.mkdir()
            yield workspace
        finally:
            with signals.uninterrupted():
                workspace.close()
    finally:
        leave(claim)


def recover() -> list[str]:
    """Before real training, which nothing here may prevent: put back the files of a diagnosis that was cut off.

    The result tells the user what was done.
    """
    state = Path.cwd() / folders.HOME / _STATE
    if not state.exists():
        return []
    try:
        claim = Claim.take(state.resolve())
        try:
            return _recover(claim)
        finally:
            leave(claim)
    except TakenError:
        return ["A samerun diagnosis is running in this folder. Until it ends, files may be those of its reruns."]
    except (SamerunError, OSError) as error:
        return [f"The files of an earlier check could not be put back: {explain(error)}"]
