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
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samerun.record.file_changes import Change, Effect
from samerun.record.journal import IN_PLACE, Journal, Mark

_MODIFY, _ATTRIB, _CLOSE_WRITE, _CLOSE_NOWRITE, _OPEN = 0x2, 0x4, 0x8, 0x10, 0x20
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE, _IGNORED = 0x40, 0x80, 0x100, 0x200, 0x8000
_NAMES = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_IN_FOLDERS = _MODIFY | _ATTRIB | _CLOSE_WRITE | _NAMES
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
_MOST_WATCHES = 1500
"""Of folders, and of files. A user has a limited number, which editors need too. In further folders a path counts as
the command's until its run ends."""
_WRITER = "kernel"


class _Awaited(NamedTuple):
    thread: int
    events: int
    """One of these will report the call. With none, it is over when the thread's call is."""


class Authorship:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._libc = journal, ctypes.CDLL(None)
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        """Readable when `catch_up` has work. Negative if the user has no inotify instance left."""
        self._folders: dict[int, str] = {}
        self._files: dict[int, str] = {}
        """Both by the number of their watch."""
        self._known: set[str] = set()
        self._written: set[str] = set()
        self._open: Counter[str] = Counter()
        """How often the command has each path open for writing, at most."""
        self._only_opened: Counter[str] = Counter()
        """How often a path was opened since the command was done with it, with no write so far."""
        self._awaited: defaultdict[str, list[_Awaited]] = defaultdict(list)
        self._contended: set[str] = set()
        """Several threads await events for these paths, and an event does not say whose call it reports."""
        self._last_call: dict[int, list[str]] = {}
        """The paths of each thread's latest call."""

    def announce(self, changes: Sequence[Change], thread: int) -> None:
        """The call that makes these changes is about to go on."""
        paths = {change.path for change in changes}
        for path, effect, source in changes:
            self._watch(os.path.dirname(path), self._folders, _IN_FOLDERS)
            if not self._is_busy(path):
                self._journal.mark(path, Mark.BEGUN, _WRITER)
            self._known.add(path)
            if effect in IN_PLACE:
                self._written.add(path)
            if effect in _REPORTED_AS:
                if any(each.thread != thread for each in self._awaited[path]):
                    self._contended.add(path)
                is_in_moving_folder = os.path.dirname(path) in paths  # only the folder's own move is reported
                self._awaited[path].append(_Awaited(thread, 0 if is_in_moving_folder else _REPORTED_AS[effect]))
                self._last_call.setdefault(thread, []).append(path)
            else:
                self._open[path] += 1
                self._only_opened.pop(path, None)
                self._watch_file(path)
            if source is not None:  # an open file is closed under its new name, or its old one if the rename fails
                self._open[path] += self._open[source]

    def _is_busy(self, path: str) -> bool:
        return bool(self._open[path] or self._awaited.get(path))

    def _watch(self, path: str, watches: dict[int, str], events: int) -> None:
        """A watch follows its inode. So one on a folder that was renamed gets its new path here."""
        if (watch := self._libc.inotify_add_watch(self.descriptor, os.fsencode(path), events)) < 0:
            return
        if watch in watches or len(watches) < _MOST_WATCHES:
            watches[watch] = path
        else:
            self._libc.inotify_rm_watch(self.descriptor, watch)

    def _watch_file(self, path: str) -> None:
        """The kernel merges equal events in a row. This watch's events come between the folder's, so all count."""
        if os.path.isfile(path):
            self._watch(path, self._files, _OPEN | _CLOSE_WRITE | _CLOSE_NOWRITE)

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with contextlib.suppress(OSError):
            while data := os.read(self.descriptor, 1 << 16):
                offset = 0
                while offset < len(data):
                    watch, events, _cookie, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    yield watch, events, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))

    def catch_up(self, thread: int | None = None) -> None:
        """`thread` is making a new call. So its last one is over, also if that failed and was never reported."""
        ended: set[str] = set()
        for watch, events, name in self._events():
            if events & _IGNORED:  # the inode is gone
                self._folders.pop(watch, None)
                self._files.pop(watch, None)
            elif watch in self._files:
                self._on_file_event(self._files[watch], events)
            elif name and watch in self._folders:
                ended |= self._on_folder_event(os.path.join(self._folders[watch], name), events)
        if thread is not None:
            ended |= self._end_call(thread, is_reported=False)
            self._last_call.pop(thread, None)
        for path in ended:
            if not self._is_busy(path):
                self._contended.discard(path)
                self._journal.mark(path, Mark.ENDED, _WRITER)

    def _on_file_event(self, path: str, events: int) -> None:
        if events & _OPEN and not self._is_busy(path):
            self._only_opened[path] += 1
        elif events & _CLOSE_NOWRITE and self._only_opened[path]:
            self._only_opened[path] -= 1

    def _on_folder_event(self, path: str, events: int) -> set[str]:
        """Returns the paths on which one of the command's calls has ended."""
        if path not in self._known:
            if events & _NAMES:
                self._journal.mark(os.path.dirname(path), Mark.OTHERS_IN_FOLDER)
            return set()
        if events & _CLOSE_WRITE and self._open[path]:
            self._open[path] -= 1
            return {path}
        if awaited := next((each for each in self._awaited.get(path, ()) if each.events & events), None):
            self._awaited[path].remove(awaited)
            return {path} | (set() if path in self._contended else self._end_call(awaited.thread, is_reported=True))
        if events & _CREATE and self._open[path]:
            self._watch_file(path)
        elif events & _MODIFY:
            self._only_opened.pop(path, None)
        elif events & _CLOSE_WRITE and self._only_opened[path]:  # as a look into a database does
            self._only_opened[path] -= 1
        elif events & _PROOF_OF_A_CHANGE:
            self._journal.mark(path, Mark.OTHERS)
        return set()

    def _end_call(self, thread: int, *, is_reported: bool) -> set[str]:
        """Stop awaiting what will not come. After one event of a call, its other events are still on their way."""
        ended = set()
        for path in self._last_call.get(thread, ()):
            awaits_events = is_reported or path in self._contended
            for each in list(self._awaited.get(path, ())):
                if each.thread == thread and not (each.events and awaits_events):
                    self._awaited[path].remove(each)
                    ended.add(path)
        for folder in set(map(os.path.dirname, ended)):
            self._watch(folder, self._folders, _IN_FOLDERS)
        return ended

    def all_processes_ended(self) -> None:
        """Whoever still has one of the command's files open for writing is somebody else, and may have written."""
        self.catch_up()
        for descriptor in glob.glob("/proc/[0-9]*/fd/*") if self._written else ():
            with contextlib.suppress(OSError):
                if (path := os.readlink(descriptor)) in self._written and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                    entry = self._journal.entry(path)
                    if entry is not None and entry.original.mtime_ns != os.stat(path).st_mtime_ns:
                        self._journal.mark(path, Mark.OTHERS)
        for pending in (self._open, self._awaited, self._contended, self._last_call, self._written):
            pending.clear()

    def forget(self) -> None:
        """Before samerun itself changes the files."""
        self.catch_up()
        for watch in (*self._folders, *self._files):
            self._libc.inotify_rm_watch(self.descriptor, watch)
        for known in (self._folders, self._files, self._known, self._only_opened):
            known.clear()
