"""Have the Linux kernel hold a process before chosen system calls, until another process lets each go on.

This is seccomp's user notification, from Linux 5.5 on. It needs no rights, and children inherit it.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Mapping
from typing import NamedTuple

MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
"""The kernel's code for each kind of processor, and the number of the `seccomp` call there."""
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_IO_URING_SETUP = 425
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1 << 2, 1 << 3, 1 << 5
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")

# A filter is a program of classic BPF, which reads the call's number, processor and arguments at these offsets.
_NUMBER, _PROCESSOR, _ARGUMENTS = 0, 4, 16
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000


class Notification(NamedTuple):
    """One call that is being held."""

    id: int
    thread: int
    number: int | None
    """None in a program for another processor, such as a 32-bit one, whose calls have other numbers."""
    arguments: tuple[int, ...]


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


def _program(calls: Mapping[int, int | None], processor: int) -> bytes:
    notify, allow = _instruction(_RETURN, _NOTIFY), _instruction(_RETURN, _ALLOW)
    lines = [_instruction(_LOAD, _PROCESSOR), _instruction(_JUMP_IF_EQUAL, processor, 1), notify]
    lines.append(_instruction(_LOAD, _NUMBER))
    # Files that are opened through io_uring would not be seen. Libraries do without it, as they must in Docker.
    bodies = {_IO_URING_SETUP: [_instruction(_RETURN, _FAIL | errno.ENOSYS)]}
    for number, flags_at in calls.items():
        if flags_at is None:
            bodies[number] = [notify]
        else:
            load_flags = _instruction(_LOAD, _ARGUMENTS + 8 * flags_at)
            bodies[number] = [load_flags, _instruction(_JUMP_IF_ANY_BIT, WRITE_FLAGS, 0, 1), notify, allow]
    for number, body in bodies.items():
        lines += [_instruction(_JUMP_IF_EQUAL, number, 0, len(body)), *body]
    return b"".join([*lines, allow])


def install(calls: Mapping[int, int | None]) -> int:
    """Have these calls of this process held, and return the descriptor from which to receive them.

    A call that comes with the position of its `open` flags is held only if they ask to write.
    """
    processor, seccomp = MACHINES[os.uname().machine]
    code = _program(calls, processor)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    libc = ctypes.CDLL(None, use_errno=True)
    flags = _NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV
    has_rights = True
    while (listener := libc.syscall(*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, flags)), program)) < 0:
        number = ctypes.get_errno()
        if number == errno.EINVAL and flags & _WAIT_KILLABLE_RECV:  # from Linux 5.19 on
            flags &= ~_WAIT_KILLABLE_RECV
        elif number == errno.EACCES and has_rights:  # all but root must give up the rights of setuid programs
            libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
            has_rights = False
        else:
            raise OSError(number, os.strerror(number))
    return int(listener)


def receive(listener: int) -> Notification | None:
    """None if the caller has died, or a signal has made it give up the call."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except (FileNotFoundError, InterruptedError):
        return None
    identity, thread, _flags, number, processor, _address, *arguments = _NOTIFICATION.unpack(buffer)
    is_native = processor == MACHINES[os.uname().machine][0]
    return Notification(identity, thread, number if is_native else None, tuple(arguments))


def answer(listener: int, call: Notification, error: int | None = None) -> None:
    """Let the call go on. With `error`, it returns that instead of running; 0 stands for success."""
    response = _RESPONSE.pack(call.id, 0, -(error or 0), _CONTINUE if error is None else 0)
    with contextlib.suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, response)
