"""How the probe in a run and the supervisor of that run learn of each other. They may be on different hosts."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

RUNNING_FILE = "running"
"""In the folder of a run that samerun may stop. It holds the supervisor's `machine()`, and is emptied at the end."""
_PATIENCE_SECONDS = 10
ERRNO_IF_SUPERVISED = errno.EALREADY
"""The supervisor's answer to `rmdir` on that file. A process that it does not see gets ENOTDIR from the kernel."""
BACKUP_WANTED, BACKUP_READY = "backup-wanted", "backup-ready"
"""Beside the journal. A process that the supervisor does not see makes the first file, and waits for the second."""
PRELOADER_VARIABLE = "SAMERUN_PRELOADER"
"""Makes the process a preloader. It holds the descriptor from which that gets the folder of each experiment."""
PRELOADED_FILE = "preloaded"
"""In a preloader's folder, once it is ready."""


@functools.cache
def machine() -> str:
    """Equal for two processes if a process id means the same to both."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return os.uname().nodename


def process_name() -> str:
    """For the name of a file. Hosts that share a folder give out the same process ids."""
    return f"{os.getpid()}-{xxhash.xxh32_hexdigest(machine().encode())}"


def is_elsewhere(run_folder: Path) -> bool:
    """Whether this process is on another host than its supervisor or in a container, and so may be out of its reach."""
    try:
        return (run_folder / RUNNING_FILE).read_text() not in ("", machine())
    except OSError:
        return False


def is_over(run_folder: Path) -> bool:
    """A network file system looks afresh when a file is opened, and answers `stat` from its cache."""
    try:
        return not (run_folder / RUNNING_FILE).read_text()
    except OSError as error:  # the script may also have used up its descriptors for a moment
        return error.errno in (errno.ENOENT, errno.ESTALE)


def have_end_wait(run_folder: Path) -> None:
    """Have `end_run` wait for this process and its forks. The lock is released as the last of them dies."""
    with contextlib.suppress(OSError):  # not every network file system has locks
        fcntl.flock(os.open(run_folder / RUNNING_FILE, os.O_RDONLY), fcntl.LOCK_SH)


def end_run(run_folder: Path) -> None:
    """Tell the run's processes elsewhere to exit, and wait for them: they hold ports and GPUs, and may be writing."""
    path, deadline = run_folder / RUNNING_FILE, time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(OSError), path.open("r+b") as file:
        file.truncate()
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def running(run_folder: Path) -> Iterator[None]:
    """Around a run that this process supervises itself."""
    (run_folder / RUNNING_FILE).write_text(machine())
    try:
        yield
    finally:
        end_run(run_folder)


def is_seen_by_supervisor(run_folder: Path) -> bool:
    """Whether the kernel tells the supervisor of this process's changes to files."""
    try:
        os.rmdir(run_folder / RUNNING_FILE)
    except OSError as error:
        return error.errno == ERRNO_IF_SUPERVISED
    return False
