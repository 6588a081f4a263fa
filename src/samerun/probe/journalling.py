"""Journal what Python code changes, in a process that no supervisor sees.

That is the first run of `watch`, and a rerun on macOS, in a sandbox or on another host.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from samerun.errors import SamerunError
from samerun.patching import Function, replace
from samerun.probe.session import Session
from samerun.record import supervision
from samerun.record.file_changes import Change
from samerun.record.journal import Journal, Mark, cannot_save, respelled
from samerun.record.watch import FAULT_MARK, WatchPlan

_MOST_BYTES_IN_TRAINING = 4 << 30
_DESCRIPTORS_SEARCHED = 1024


class Journalling(Protocol):
    def before(self, changes: Sequence[Change], *, native: bool = False) -> None:
        """`native` tells that a library's own code will make them, at some later moment."""

    def catch_up(self) -> None:
        """Called at each of a thread's file operations, by which time its earlier ones are over."""

    def stop_following(self) -> None:
        """What is being written now may go on until the run ends: a child inherits it, or a database keeps it."""


class _InTraining:
    """For the user's real training, which must never fail, or run out of disk, for the sake of a later rerun."""

    def __init__(self, journal: Journal, begins_with: Path | None) -> None:
        """With `begins_with`, nothing is journalled until that file exists."""
        self._journal, self._begins_with = journal, begins_with
        self._room = min(_MOST_BYTES_IN_TRAINING, shutil.disk_usage(journal.folder).free // 20)
        self._seen: set[str] = set()

    def before(self, changes: Sequence[Change], *, native: bool = False) -> None:
        if self._begins_with is not None and not self._begins_with.exists():
            return
        for change in changes:
            with contextlib.suppress(OSError, SamerunError):
                is_new = change.path not in self._seen and self._journal.entry(change.path) is None
                size = os.lstat(change.path).st_size if is_new and os.path.lexists(change.path) else 0
                if size <= self._room:
                    self._room -= size
                    self._seen.add(change.path)
                    self._journal.save(change)

    def catch_up(self) -> None:
        pass

    def stop_following(self) -> None:
        pass


@dataclass
class _Begun:
    """A change that may still be going on."""

    writer: str
    earlier_version: list[Any] | None
    """For a native writer, which has not started as long as the path holds this."""
    descriptor: int | None = None
    """Under which the file was last found open."""


class _InRerun:
    """Also notes the version that each change leaves, so that a later one is known to be somebody else's."""

    def __init__(self, session: Session, journal: Journal) -> None:
        self._session, self._journal = session, journal
        self._state = os.path.join(journal.folder.parent, "")
        self._begun: dict[int, dict[str, _Begun]] = {}
        """By thread and path."""
        os.register_at_fork(after_in_child=self._begun.clear)
        self._writers = itertools.count()

    def _new_writer(self) -> str:
        return f"{supervision.machine()} {os.getpid()} {next(self._writers)}"

    def before(self, changes: Sequence[Change], *, native: bool = False) -> None:
        self._session.exit_if_orphaned()
        begun = self._begun.setdefault(threading.get_ident(), {})
        for change in changes:
            name = os.path.relpath(change.path)
            if f"{change.path}/".startswith(self._state):
                raise SamerunError(f"The run was stopped before it changed {name}, where your originals are kept.")
            writer = begun[change.path].writer if change.path in begun else self._new_writer()
            try:
                self._journal.save(change)
                self._journal.mark(change.path, Mark.BEGUN, writer)
            except OSError as error:
                raise cannot_save(change.path, error) from error
            begun[change.path] = _Begun(writer, self._journal.version(change.path) if native else None)

    def catch_up(self) -> None:
        begun = self._begun.get(threading.get_ident(), {})
        for path, change in list(begun.items()):
            if not _is_open(path, change) and change.earlier_version != self._journal.version(path):
                self._journal.mark(path, Mark.ENDED, change.writer)
                del begun[path]

    def stop_following(self) -> None:
        for begun in self._begun.values():
            begun.clear()


def _is_open(path: str, change: _Begun) -> bool:
    if not os.path.isfile(path):
        return False
    status = os.stat(path)
    for descriptor in (change.descriptor or 0, *range(_DESCRIPTORS_SEARCHED)):
        try:
            if os.path.samestat(os.fstat(descriptor), status):
                change.descriptor = descriptor
                return True
        except OSError:
            pass
    return False


def _restarting_after_children(original: Function) -> Function:
    """A signal makes a call fail with EINTR while that waits for the supervisor, and Python retries only some calls.

    Both frameworks' loaders handle SIGCHLD, which any child may send at any time. So after it the kernel is to retry.
    """

    def set_handler(signalnum: int, handler: Any) -> Any:
        before = original(signalnum, handler)
        if signalnum == signal.SIGCHLD:
            signal.siginterrupt(signalnum, False)
        return before

    return set_handler


def _wait_for_backup(session: Session, state: Path) -> None:
    """Shell commands and native code of this process will not be seen, so the working folder is copied first."""
    while supervision.BACKUP_READY not in os.listdir(state):  # a network file system remembers a failed lookup
        (state / supervision.BACKUP_WANTED).touch()
        session.wait()


def start(session: Session) -> Journalling | None:
    """None where nothing is to be journalled, or the supervisor does it."""
    plan = session.plan
    if plan.journal is None:
        return None
    folder = Path(respelled(plan.journal))
    if not plan.is_rerun:  # a second hard link could make a program such as gzip refuse the training's file
        resumes = isinstance(plan.command, WatchPlan) and plan.command.resumes
        begins_with = session.folder / FAULT_MARK if resumes else None
        return _InTraining(Journal(folder, links=False), begins_with) if folder.exists() else None
    if supervision.is_seen_by_supervisor(session.folder):
        replace(signal, "signal", _restarting_after_children)
        return None
    _wait_for_backup(session, folder.parent)
    # A branch of the journal on another file system would lie where this process's deletions could reach it.
    return _InRerun(session, Journal(folder, branches=False))
