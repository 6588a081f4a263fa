"""Processes that update the same weights in shared memory, as in Hogwild. Pinned, they run one after the other."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

from samerun.callsite import libraries_between, user_site
from samerun.causes.base import Definition, Evidence, Explanation, Pinned
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.patching import Function, replace
from samerun.record.plan import Source

_IDLE_SECONDS = 5
"""A process that uses no CPU for so long is waiting for one that has not been started yet."""


def _wait_while_working(process: Any) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        watched, used, last_active = psutil.Process(process.pid), None, time.monotonic()
        while process.is_alive() and time.monotonic() - last_active < _IDLE_SECONDS:
            if (now := watched.cpu_times()) != used:
                used, last_active = now, time.monotonic()
            process.join(0.05)


def _is_started_by_user(process: Any) -> bool:
    """Directly or through `torch.multiprocessing.spawn`, and not as the worker of a loader or a pool."""
    target = str(getattr(getattr(process, "_target", None), "__module__", ""))  # it has no public name
    is_direct = set(libraries_between()) <= {"multiprocessing"} and not target.startswith("multiprocessing.")
    return user_site() is not None and (is_direct or target == "torch.multiprocessing.spawn")


def install(context: Context) -> None:
    def starting(original: Function) -> Function:
        def start(process: Any) -> None:
            runs_alone = _is_started_by_user(process)
            original(process)
            if runs_alone:
                _wait_while_working(process)

        return start

    if Source.SHARED_WEIGHTS in context.pins.sources:
        name = "multiprocessing.process"
        context.after_import(name, lambda: replace(sys.modules[name].BaseProcess, "start", starting))


def _words(_found: Evidence) -> Explanation:
    message = (
        "This line updates weights that lie in shared memory, while other processes read or update them. "
        "What each process sees depends on how fast the others are, so no seed makes this race repeat."
    )
    fix = (
        "train in one process, or let each process end before the next starts. To stay parallel, give each process "
        "weights of its own and average the gradients at every step, as DistributedDataParallel does"
    )
    return Explanation(Kind.DATA_ORDER, message, fix)


DEFINITION = Definition(Pinned.IF_SIGHTED, _words, install)
