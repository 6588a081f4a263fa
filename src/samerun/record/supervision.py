"""How the probe in a rerun and the supervisor of that rerun learn of each other. They may be on different hosts."""

from __future__ import annotations

import errno
import functools
import os
from pathlib import Path

RUNNING_FILE = "running"
"""In a rerun's folder, for as long as the rerun may go on. It holds the supervisor's `machine()`."""
ERRNO_IF_SUPERVISED = errno.EALREADY
"""The supervisor's answer to `rmdir` on that file. A process that it does not see gets ENOTDIR from the kernel."""
BACKUP_WANTED, BACKUP_READY = "backup-wanted", "backup-ready"
"""Beside the journal. A process that the supervisor does not see makes the first file, and waits for the second."""


@functools.cache
def machine() -> str:
    """Equal for two processes if a process id means the same to both."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return os.uname().nodename


def is_seen_by_supervisor(run_folder: Path) -> bool:
    """Whether the kernel tells the supervisor of this process's changes to files."""
    try:
        os.rmdir(run_folder / RUNNING_FILE)
    except OSError as error:
        return error.errno == ERRNO_IF_SUPERVISED
    return False
