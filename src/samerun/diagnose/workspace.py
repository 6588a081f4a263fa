"""The user's files during a diagnosis: every experiment starts from them as they were, and so they are left."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from samerun import signals
from samerun.diagnose import folders
from samerun.diagnose.mentions import shell_words
from samerun.diagnose.restore import Changes, files_below, restore_all
from samerun.diagnose.snapshot import Snapshot
from samerun.errors import SamerunError, explain
from samerun.record.journal import Journal, Original, Was

_HEARTBEAT = "heartbeat"
_WORKING_FOLDER = "working-folder"
_AFTER_CRASH_SECONDS = 10
"""A run outlives its killed launcher until its next step or write. What changed later than this is the user's."""


def _rescue_folder(home: Path) -> Path:
    """For earlier versions of the user's files. It is never pruned."""
    return home / f"recovered-{time.strftime('%Y%m%d-%H%M%S')}" / "before"


@contextlib.contextmanager
def _keeping_on_failure(state: Path) -> Iterator[None]:
    """The earlier versions of the user's files are deleted only once the block has put them all back."""
    try:
        yield
    except OSError as error:
        raise SamerunError(
            f"some of your files are not yet put back: {explain(error)} They are safe in {state}, and the next "
            "samerun check, watch or run in this folder puts them back."
        ) from error
    Snapshot.retire(state / "snapshot")
    shutil.rmtree(state)


class Workspace:
    def __init__(self, state: Path, keep: Path, command: Sequence[str]) -> None:
        self.notes: list[str] = []
        self.journal = Journal(state / "journal")
        self.ignored = (str(state.parent), str(keep.parent))
        self._state, self._keep, self._last_beat = state, keep, 0.0
        self._rescue = _rescue_folder(state.parent)
        self.journal.folder.mkdir(parents=True)
        (state / _WORKING_FOLDER).write_bytes(os.getcwdb())
        self.beat()
        self._snapshot = Snapshot.take(state / "snapshot", command, list(self.ignored))

    def beat(self) -> None:
        """Mark the diagnosis as alive, for the recovery after a crash."""
        if time.monotonic() - self._last_beat > 1:
            self._last_beat = time.monotonic()
            (self._state / _HEARTBEAT).touch()

    def saw_command(self, words: Sequence[str]) -> None:
        self._snapshot.words |= shell_words(words)

    def written(self) -> list[str]:
        """The files that the runs since the last `restore` have left."""
        self.notes += self._snapshot.sweep(self.journal, self._rescue)
        paths = (original.path for original in self.journal.originals() if original.was is not Was.FOLDER)
        return sorted({file for path in paths for file in files_below(path)})

    def restore(self, label: str) -> Changes:
        """Put everything back, and keep the runs' own versions under `label`."""
        changes: Changes = {}
        with signals.uninterrupted():
            try:
                self.notes += self._snapshot.sweep(self.journal, self._rescue)
            except OSError:  # on a full disk, what the journal already holds comes first, and makes room
                changes = self._empty_journal(label)
                self.notes += self._snapshot.sweep(self.journal, self._rescue)
            return changes | self._empty_journal(label)

    def _empty_journal(self, label: str) -> Changes:
        changes, notes = restore_all(self.journal, self._keep / label, self._rescue, lambda _: self.beat())
        self.notes += notes
        return changes

    def close(self) -> None:
        self._snapshot.last_use = True
        with _keeping_on_failure(self._state):
            self.restore("last")

    def lay(self, changes: Changes) -> None:
        """Leave the files as an earlier run did."""
        for path, kept in changes.items():
            for place in (*reversed(Path(path).parents), Path(path)):
                if not place.is_dir():
                    self.journal.save(str(place))
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).unlink(missing_ok=True)
            if kept is not None and (kept.is_file() or kept.is_symlink()):
                shutil.copy2(kept, path, follow_symlinks=False)


@contextlib.contextmanager
def _locked(home: Path) -> Iterator[bool]:
    with (home / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
            return
        except OSError:  # a network file system without locks
            pass
        yield True


@contextlib.contextmanager
def protecting(folder: Path, command: Sequence[str]) -> Iterator[Workspace]:
    try:
        home = folders.home()
    except OSError:  # a read-only working folder
        home = folder
    home = home if os.access(home, os.W_OK) else folder
    with _locked(home) as ours:
        if not ours:
            raise SamerunError(
                "Another samerun diagnosis is running in this folder, and each would undo the other's files. "
                "Wait for it to end."
            )
        notes, state = _recover(home), home / "originals"
        try:
            workspace = Workspace(state, folder / "files", command)
        except BaseException:
            shutil.rmtree(state, ignore_errors=True)
            raise
        workspace.notes += notes
        try:
            yield workspace
        finally:
            with signals.uninterrupted():
                workspace.close()
                if {path.name for path in home.iterdir()} <= {"lock", ".gitignore"}:  # the records went to --out
                    shutil.rmtree(home)


def recover() -> list[str]:
    """Put back the files of a diagnosis that was killed. The result tells the user what was done."""
    home = Path.cwd() / folders.HOME
    if not (home / "originals").exists():
        return []
    with _locked(home) as ours:
        if not ours:
            raise SamerunError("A samerun diagnosis is running in this folder, and would undo this run's files.")
        return _recover(home)


def _follow_move(state: Path, journal: Journal) -> Callable[[str], str]:
    """The project may have been moved or copied since the kill. Its old place is then not ours to write to."""
    note = state / _WORKING_FOLDER
    before = os.fsdecode(note.read_bytes()) if note.exists() else ""

    def moved(path: str) -> str:
        # After a move into a folder of its own, a recovery that was itself killed has already changed some entries.
        followed = Path.cwd().is_relative_to(before) and Path(path).is_relative_to(Path.cwd())
        inside = before and Path(path).is_relative_to(before) and not followed
        return str(Path.cwd() / Path(path).relative_to(before)) if inside else path

    for original in journal.originals():
        if (path := moved(original.path)) != original.path:
            content = journal.content(original)
            journal.add(dataclasses.replace(original, path=path), content if content.exists() else None, link=True)
            journal.forget(original)
    return moved


def _recover(home: Path) -> list[str]:
    state = home / "originals"
    if not state.exists():
        return []
    journal, rescue, heartbeat = Journal(state / "journal"), _rescue_folder(home), state / _HEARTBEAT
    died = (heartbeat.stat().st_mtime if heartbeat.exists() else 0) + _AFTER_CRASH_SECONDS

    def is_newer(original: Original) -> str | None:
        files = files_below(original.path) if original.was is not Was.FOLDER else []
        newer = any(os.lstat(file).st_ctime > died for file in files)
        return "has changed since that check was killed, and stays" if newer else None

    with signals.uninterrupted(), _keeping_on_failure(state):
        if snapshot := Snapshot.load(state / "snapshot", _follow_move(state, journal)):
            snapshot.last_use = True
            snapshot.sweep(journal, rescue)
        changes, notes = restore_all(journal, rescue.with_name("replaced"), rescue, is_newer)
    if not changes and not notes:
        return []
    return ["An earlier check was killed in this folder. The files that it had changed are now put back.", *notes]
