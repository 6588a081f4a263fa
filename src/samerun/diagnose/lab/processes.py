"""End every process of a run, and no other."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection

import psutil

from samerun.record.plan import PLAN_VARIABLE


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return True


def children(parent: int, spared: Collection[int] = ()) -> list[psutil.Process]:
    return [child for child in psutil.Process(parent).children() if child.pid not in spared]


def _members(plan_folder: str, below: int | None, spared: Collection[int]) -> list[psutil.Process]:
    """The processes of a run, found by the plan that all inherit. Sessions and parents would miss some of them."""
    members = {}
    if below is not None:
        with contextlib.suppress(psutil.Error, OSError):
            for child in children(below, spared):
                members[child.pid] = child
                with contextlib.suppress(psutil.Error, OSError):
                    members |= {each.pid: each for each in child.children(recursive=True)}
    everyone = []
    with contextlib.suppress(OSError, IndexError):  # as psutil fails in a sandbox without /proc
        everyone = list(psutil.process_iter())
    for process in everyone:
        with contextlib.suppress(psutil.Error, OSError):
            if os.path.dirname(process.environ().get(PLAN_VARIABLE, "")) == plan_folder:
                members[process.pid] = process
    return [process for process in members.values() if is_running(process.pid)]


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def end_all(
    plan_folder: str, *, group: int | None = None, below: int | None = None, spared: Collection[int] = ()
) -> None:
    """End the processes that have a plan in this folder, those of a process group, and the descendants of `below`.

    `spared` are children of `below` that stay, with their own descendants.

    All are frozen before the first dies, or a launcher would notice and make the others save and exit.
    """
    deadline = time.monotonic() + 10
    while True:
        members = _members(plan_folder, below, spared)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            if group is not None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)
            _signal(members, number)
        if not members or time.monotonic() > deadline:
            return
        time.sleep(0.01)
