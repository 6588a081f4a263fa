"""Tell the command's changes to a path from those of other programs.

The kernel announces each of the command's calls before it runs, and inotify reports every program's calls after they
have run. Once all announced calls on a path are reported, the journal notes the version that the command has left, and
any later version is somebody else's. So is a reported change that was never announced.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import stat
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from samerun.record.file_changes import Change, Effect
from samerun.record.journal import IN_PLACE, Journal, Mark

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
_NAMES = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_PROOF_OF_A_CHANGE = _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _DELETE
"""These come once for each call. The other events also come with an open, or with each write."""
_REPORTED_AS = {
    Effect.TRUNCATED: _MODIFY,
    Effect.CREATED: _CREATE,
    Effect.REMOVED: _DELETE | _MOVED_FROM,
    Effect.REPLACED: _MOVED_TO,
    Effect.ATTRIBUTES: _ATTRIB | _MODIFY,
    Effect.LINKED: 0,
}
_EVENT = struct.Struct("iIII")
_MOST_FOLDERS = 2000
"""A user has a limited number of watches, which editors need too. In further folders a path is the command's until
its run ends."""
_WRITER = "kernel"


class _Awaited(NamedTuple):
    thread: int
    events: int


class Authorship:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._libc = journal, ctypes.CDLL(None)
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        """Readable when `catch_up` has work. Negative if the user has no inotify instance left."""
        self._folders: dict[int, str] = {}
        self._known: set[str] = set()
        self._written: set[str] = set()
        self._open: Counter[str] = Counter()
        """How often the command has each path open for writing, at most."""
        self._awaited: defaultdict[str, list[_Awaited]] = defaultdict(list)
        self._last_call: dict[int, list[str]] = {}
        """The paths of each thread's latest call."""

    def announce(self, change: Change, thread: int) -> None:
        """The call is about to go on."""
        path = change.path
        self._watch(os.path.dirname(path))
        if not self._is_busy(path):
            self._journal.mark(path, Mark.BEGUN, _WRITER)
        self._known.add(path)
        if change.effect in IN_PLACE:
            self._written.add(path)
        if change.effect in _REPORTED_AS:
            self._awaited[path].append(_Awaited(thread, _REPORTED_AS[change.effect]))
            self._last_call.setdefault(thread, []).append(path)
        else:
            self._open[path] += 1
        if change.source is not None:  # an open file is closed under its new name, or its old one if the rename fails
            self._open[path] += self._open[change.source]

    def _is_busy(self, path: str) -> bool:
        return bool(self._open[path] or self._awaited.get(path))

    def _watch(self, folder: str) -> None:
        if len(self._folders) < _MOST_FOLDERS:
            # With _MODIFY between them, the kernel does not merge two programs' closings into one event.
            events = _MODIFY | _ATTRIB | _CLOSE_WRITE | _NAMES
            if (watch := self._libc.inotify_add_watch(self.descriptor, os.fsencode(folder), events)) >= 0:
                self._folders[watch] = folder

    def _events(self) -> Iterator[tuple[str, int]]:
        with contextlib.suppress(OSError):
            while data := os.read(self.descriptor, 1 << 16):
                offset = 0
                while offset < len(data):
                    watch, events, _cookie, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    if length and watch in self._folders:
                        name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                        yield os.path.join(self._folders[watch], name), events

    def catch_up(self, thread: int | None = None) -> None:
        """`thread` is making a new call. So its last one is over, also if that failed and was never reported."""
        ended: set[str] = set()
        for path, events in self._events():
            if path not in self._known:
                if events & _NAMES:
                    self._journal.mark(os.path.dirname(path), Mark.NEIGHBOURS)
            elif self._take(path, events):
                ended.add(path)
            elif events & _PROOF_OF_A_CHANGE:
                self._journal.mark(path, Mark.OTHERS)
        for path in self._last_call.pop(thread, ()) if thread is not None else ():
            if over := [each for each in self._awaited.get(path, ()) if each.thread == thread]:
                self._awaited[path] = [each for each in self._awaited[path] if each not in over]
                ended.add(path)
        for path in ended:
            if not self._is_busy(path):
                self._journal.mark(path, Mark.ENDED, _WRITER)

    def _take(self, path: str, events: int) -> bool:
        """Whether one of the command's calls accounts for this event."""
        if events & _CLOSE_WRITE and self._open[path]:
            self._open[path] -= 1
            return True
        awaited = next((each for each in self._awaited.get(path, ()) if each.events & events), None)
        if awaited is not None:
            self._awaited[path].remove(awaited)
        return awaited is not None

    def all_processes_ended(self) -> None:
        """Whoever still has one of the command's files open for writing is somebody else."""
        self.catch_up()
        for descriptor in glob.glob("/proc/[0-9]*/fd/*") if self._written else ():
            with contextlib.suppress(OSError):
                if (path := os.readlink(descriptor)) in self._written and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                    self._journal.mark(path, Mark.OTHERS if self._has_appended(descriptor, path) else Mark.SHARED)
        for pending in (self._open, self._awaited, self._last_call, self._written):
            pending.clear()

    def _has_appended(self, descriptor: str, path: str) -> bool:
        """Its position lies past the original's end. A database that is only kept open does not move it."""
        position = int(Path(descriptor.replace("/fd/", "/fdinfo/")).read_text().split()[1])
        entry = self._journal.entry(path)
        return entry is not None and position > entry.original.size

    def forget(self) -> None:
        """Before samerun itself changes the files."""
        self.catch_up()
        for watch in self._folders:
            self._libc.inotify_rm_watch(self.descriptor, watch)
        self._folders.clear()
        self._known.clear()
