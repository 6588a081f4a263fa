"""The system calls that change files, and how to read from a held one what it is about to do."""

from __future__ import annotations

import ctypes
import dataclasses
import errno
import os
import socket
import stat
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from samerun.diagnose.lab.files.seccomp import WRITE_FLAGS, Notification
from samerun.record import file_changes
from samerun.record.file_changes import Change

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 0x100, 0x400
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_LONGEST_PATH, _MOST_LINKS = 4096, 40


class UnreadableCallError(Exception):
    """The call may change a file, and there is no telling which."""


@dataclass(frozen=True)
class Intent:
    """What a call is about to do."""

    changes: list[Change] = field(default_factory=list)
    program: str = ""
    """The name of the program that it starts."""
    open_file: os.stat_result | None = None
    """The file, if the call reaches it through a descriptor. Its path may lead to another file by now, or to none."""
    writes: bool = False
    """It may change that file's content."""
    paths: list[str] = field(default_factory=list)
    """Those that it names and the links on the way to them, also if it is about to fail."""


class _Caller:
    """The thread that makes a call, seen through /proc."""

    def __init__(self, call: Notification) -> None:
        self.arguments, self._proc = call.arguments, f"/proc/{call.thread}"
        self.reached: os.stat_result | None = None
        """The regular file that a descriptor has led to."""
        self.paths: list[str] = []

    def memory(self, position: int, size: int) -> bytes:
        """What the argument at this position points to."""
        if not 0 < self.arguments[position] < 1 << 63:
            return b""
        descriptor = os.open(f"{self._proc}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, self.arguments[position])
        finally:
            os.close(descriptor)

    def text(self, position: int) -> str:
        return os.fsdecode(self.memory(position, _LONGEST_PATH).partition(b"\0")[0])

    def path(self, position: int, *, follow: bool = False) -> str:
        return self.resolve(_AT_FDCWD, self.text(position), follow=follow)

    def path_at(self, position: int, *, follow: bool = False) -> str:
        """From a folder's descriptor at this position and a name after it. With no name, the descriptor's own file."""
        return self.resolve(self.arguments[position], self.text(position + 1), follow=follow)

    def path_unless_told_not_to_follow(self, flags_at: int) -> str:
        return self.path_at(0, follow=not self.arguments[flags_at] & _AT_SYMLINK_NOFOLLOW)

    def path_of_descriptor(self) -> str:
        return self.resolve(self.arguments[0], "", follow=False)

    def resolve(self, descriptor: int, name: str, *, follow: bool) -> str:
        """The path as this process would spell it. Raises FileNotFoundError for what has no name on a disk."""
        root = os.readlink(f"{self._proc}/root").rstrip("/")
        if not name.startswith("/"):
            descriptor = ctypes.c_int(descriptor).value
            start = self._target(f"{self._proc}/cwd" if descriptor == _AT_FDCWD else f"{self._proc}/fd/{descriptor}")
            name = f"{start.removeprefix(root)}/{name}"
        path, links = self._without_links(name, follow=follow)
        self.paths += [root + each for each in (*links, path)]
        folder = os.path.dirname(path)
        if path.startswith("/proc/"):
            return path
        theirs = os.stat(f"{self._proc}/root{folder}/")
        if not (os.path.isdir(root + folder) and os.path.samestat(theirs, os.stat(root + folder))):
            raise UnreadableCallError("a container of the command has its folders mounted at other paths")
        return root + path

    def _target(self, link: str) -> str:
        """Of a link in /proc to an open file."""
        target, status = os.readlink(link), os.stat(link)
        if stat.S_ISREG(status.st_mode):
            self.reached = status
        if not target.startswith("/") or not status.st_nlink:  # a pipe, say, or a deleted file
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), target)
        return target

    def _without_links(self, path: str, *, follow: bool) -> tuple[str, list[str]]:
        """As `os.path.realpath`, but within the caller's root, and with /proc/self standing for the caller.

        Also returns the links that were followed.
        """
        done, to_do, links = "/", path.rstrip("/").split("/")[::-1], []
        while to_do:
            part = to_do.pop()
            place = os.path.normpath(os.path.join(done, part))
            if place in ("/proc/self", "/proc/thread-self"):
                place = self._proc
            is_in_proc = place.startswith("/proc/")
            seen = place if is_in_proc else f"{self._proc}/root{place}"
            if part in ("", ".", "..") or not (to_do or follow) or not os.path.islink(seen):
                done = place
                continue
            links.append(place)
            if len(links) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            target = self._target(seen) if is_in_proc else os.readlink(seen)
            to_do += target.rstrip("/").split("/")[::-1]
            if target.startswith("/"):
                done = "/"
        return done, links


def _open(caller: _Caller, descriptor: int, name_at: int, flags: int) -> Intent:
    follow = not flags & os.O_NOFOLLOW and not (flags & os.O_CREAT and flags & os.O_EXCL)
    path = caller.resolve(descriptor, caller.text(name_at), follow=follow)
    return Intent(file_changes.of_open(path, flags), writes=bool(flags & WRITE_FLAGS))


def _truncate(caller: _Caller) -> Intent:
    return Intent(file_changes.of_truncate(caller.path(0, follow=True)), writes=True)


def _openat2(caller: _Caller) -> Intent:
    flags = int.from_bytes(caller.memory(2, 8), "little")
    return _open(caller, caller.arguments[0], 1, flags)


def _rename(source: str, target: str, flags: int = 0) -> Intent:
    if flags & _RENAME_NOREPLACE and os.path.lexists(target):
        return Intent()
    changes = file_changes.of_rename(source, target)
    if flags & _RENAME_EXCHANGE:
        changes += file_changes.of_rename(target, source)
    return Intent(changes)


def _linkat(caller: _Caller) -> Intent:
    try:
        source = caller.path_at(0, follow=bool(caller.arguments[4] & _AT_SYMLINK_FOLLOW))
    except FileNotFoundError:
        source = None
    return Intent(file_changes.of_link(source, caller.path_at(2)))


def _bind(caller: _Caller) -> Intent:
    address = caller.memory(1, min(caller.arguments[2], _LONGEST_PATH))
    name = os.fsdecode(address[2:].partition(b"\0")[0])
    if address[:2] != struct.pack("H", socket.AF_UNIX) or not name:
        return Intent()
    return _create(caller.resolve(_AT_FDCWD, name, follow=False))


def _execute(path: str) -> Intent:
    return Intent(program=os.path.basename(path))


def _create(path: str) -> Intent:
    return Intent(file_changes.of_create(path))


def _remove(path: str) -> Intent:
    return Intent(file_changes.of_remove(path))


def _attributes(path: str) -> Intent:
    return Intent(file_changes.of_attributes(path))


def _attributes_of_path(caller: _Caller) -> Intent:
    return _attributes(caller.path(0, follow=True))


def _attributes_of_link(caller: _Caller) -> Intent:
    return _attributes(caller.path(0))


def _attributes_of_open_file(caller: _Caller) -> Intent:
    return _attributes(caller.path_of_descriptor())


class _Call(NamedTuple):
    x86_64: int
    aarch64: int | None
    read: Callable[[_Caller], Intent]
    flags_at: int | None = None


_CALLS = {
    "open": _Call(2, None, lambda caller: _open(caller, _AT_FDCWD, 0, caller.arguments[1]), flags_at=1),
    "openat": _Call(257, 56, lambda caller: _open(caller, caller.arguments[0], 1, caller.arguments[2]), flags_at=2),
    "openat2": _Call(437, 437, _openat2),
    "creat": _Call(85, None, lambda caller: _open(caller, _AT_FDCWD, 0, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)),
    "truncate": _Call(76, 45, _truncate),
    "rename": _Call(82, None, lambda caller: _rename(caller.path(0), caller.path(1))),
    "renameat": _Call(264, 38, lambda caller: _rename(caller.path_at(0), caller.path_at(2))),
    "renameat2": _Call(316, 276, lambda caller: _rename(caller.path_at(0), caller.path_at(2), caller.arguments[4])),
    "unlink": _Call(87, None, lambda caller: _remove(caller.path(0))),
    "rmdir": _Call(84, None, lambda caller: _remove(caller.path(0))),
    "unlinkat": _Call(263, 35, lambda caller: _remove(caller.path_at(0))),
    "link": _Call(86, None, lambda caller: Intent(file_changes.of_link(caller.path(0), caller.path(1)))),
    "linkat": _Call(265, 37, _linkat),
    "mkdir": _Call(83, None, lambda caller: _create(caller.path(0))),
    "mkdirat": _Call(258, 34, lambda caller: _create(caller.path_at(0))),
    "mknod": _Call(133, None, lambda caller: _create(caller.path(0))),
    "mknodat": _Call(259, 33, lambda caller: _create(caller.path_at(0))),
    "symlink": _Call(88, None, lambda caller: _create(caller.path(1))),
    "symlinkat": _Call(266, 36, lambda caller: _create(caller.path_at(1))),
    "bind": _Call(49, 200, _bind),
    "chmod": _Call(90, None, _attributes_of_path),
    "chown": _Call(92, None, _attributes_of_path),
    "utime": _Call(132, None, _attributes_of_path),
    "utimes": _Call(235, None, _attributes_of_path),
    "setxattr": _Call(188, 5, _attributes_of_path),
    "removexattr": _Call(197, 14, _attributes_of_path),
    "lchown": _Call(94, None, _attributes_of_link),
    "lsetxattr": _Call(189, 6, _attributes_of_link),
    "lremovexattr": _Call(198, 15, _attributes_of_link),
    "fchmod": _Call(91, 52, _attributes_of_open_file),
    "fchown": _Call(93, 55, _attributes_of_open_file),
    "fsetxattr": _Call(190, 7, _attributes_of_open_file),
    "fremovexattr": _Call(199, 16, _attributes_of_open_file),
    "fchmodat": _Call(268, 53, lambda caller: _attributes(caller.path_at(0, follow=True))),
    "futimesat": _Call(261, None, lambda caller: _attributes(caller.path_at(0, follow=True))),
    "fchmodat2": _Call(452, 452, lambda caller: _attributes(caller.path_unless_told_not_to_follow(3))),
    "fchownat": _Call(260, 54, lambda caller: _attributes(caller.path_unless_told_not_to_follow(4))),
    "utimensat": _Call(280, 88, lambda caller: _attributes(caller.path_unless_told_not_to_follow(3))),
    "setxattrat": _Call(463, 463, lambda caller: _attributes(caller.path_unless_told_not_to_follow(2))),
    "removexattrat": _Call(466, 466, lambda caller: _attributes(caller.path_unless_told_not_to_follow(2))),
    "execve": _Call(59, 221, lambda caller: _execute(caller.text(0))),
}
_BY_NUMBER: dict[int, _Call] = {
    number: call for call in _CALLS.values() if (number := getattr(call, os.uname().machine, None)) is not None
}
HELD = {number: call.flags_at for number, call in _BY_NUMBER.items()}
"""For `seccomp.install`."""


def intent(call: Notification) -> Intent:
    if call.number is None:
        raise UnreadableCallError("the command has started a program for another kind of processor")
    caller = _Caller(call)
    try:
        return dataclasses.replace(_BY_NUMBER[call.number].read(caller), open_file=caller.reached, paths=caller.paths)
    except PermissionError as error:
        if str(error.filename).endswith(("/mem", "/root")):
            raise UnreadableCallError("a process of the command may not be inspected") from error
        return Intent()
    except OSError:  # the call is about to fail in the same way, or is about no file on a disk
        return Intent(paths=caller.paths)
