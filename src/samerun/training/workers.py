"""Start the processes of a run on this machine, and say which one failed and why."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from samerun.errors import LostPeer, SamerunError, explain
from samerun.frameworks.backend import Backend, Channel
from samerun.training.pipes import Pipes

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
_EXIT_WAIT_SECONDS = 5
_LONGEST_REPORT = 12_000
"""The most characters in a worker's error report. It must fit a pipe's buffer: it is read after the worker exits."""


@dataclass(frozen=True)
class _Worker:
    rank: int
    process: multiprocessing.process.BaseProcess
    report: multiprocessing.connection.Connection

    def failure(self) -> str | None:
        """Why this worker ended. None if it still runs, was interrupted, or stopped because it lost another process."""
        with contextlib.suppress(EOFError):
            if self.report.poll():
                return f"process {self.rank} failed: {text}" if (text := self.report.recv()) else None
        if (status := self.process.exitcode) is None:
            return None
        if status >= 0:
            return f"process {self.rank} exited with status {status}."
        hint = ""
        if -status == signal.SIGKILL:
            hint = ", which is also how the system ends a process when memory runs out"
        return f"process {self.rank} was killed by {signal.Signals(-status).name}{hint}. The run can be resumed."


def cores() -> int:
    """The number of cores that this process may fill with workers."""
    if multiprocessing.current_process().daemon:  # a pool's worker may have no children
        return 1
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, -(-quota // period))
    return count


def _open_for_reading() -> dict[int, int]:
    """The files that this process has open for reading: each descriptor, with its current offset."""
    files = psutil.Process().open_files() if sys.platform == "linux" else []
    return {file.fd: file.position for file in files if file.mode == "r"}


def _reopen(offsets: Mapping[int, int]) -> None:
    """Give a forked worker its own offset in each open file.

    A fork shares the offsets with its parent, so a data set that seeks and then reads could get the wrong bytes.
    """
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):
            separate = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(separate, offset, os.SEEK_SET)
            os.dup2(separate, descriptor)
            os.close(separate)


def _serve(
    parent: int, offsets: Mapping[int, int], report: multiprocessing.connection.Connection, work: Callable[[], object]
) -> None:
    _reopen(offsets)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        if os.getppid() == parent:
            work()
    except (LostPeer, KeyboardInterrupt):
        report.send("")
    except SamerunError as error:
        report.send(explain(error)[:_LONGEST_REPORT])
    except Exception:
        report.send(f"\n{traceback.format_exc()[-_LONGEST_REPORT:]}")


def _fork(rank: int, work: Callable[[], object]) -> _Worker:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(os.getpid(), _open_for_reading(), theirs, work), daemon=True)
    process.start()
    theirs.close()
    return _Worker(rank, process, ours)


def _cause(workers: Sequence[_Worker]) -> str | None:
    """Wait briefly for the workers to exit, and describe the first failure among them."""
    waiting = list(workers)
    while waiting and multiprocessing.connection.wait([w.process.sentinel for w in waiting], _EXIT_WAIT_SECONDS):
        for worker in [worker for worker in waiting if not worker.process.is_alive()]:
            if cause := worker.failure():
                return cause
            waiting.remove(worker)
    return None


def forked(backend: Backend, size: int, patience: float, work: Callable[[Channel, Pipes], T]) -> T:
    """Do the work in `size` processes. The calling process is rank 0, and the workers are killed when it returns."""
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory(prefix="samerun-") as folder, contextlib.ExitStack() as cleanup:

        def connect(rank: int, alive: Callable[[], bool]) -> Channel:
            return backend.collectives.connect(Path(folder), rank, size, patience, alive)

        def work_as(rank: int, theirs: Pipes) -> None:
            pipes.close()
            work(connect(rank, lambda: True), theirs)

        pipes = cleanup.enter_context(contextlib.closing(Pipes(0, [], patience)))
        try:
            for rank in range(1, size):
                with contextlib.closing(pipes.branch()) as theirs:
                    workers.append(_fork(rank, functools.partial(work_as, rank, theirs)))
            channel = connect(0, lambda: all(worker.process.is_alive() for worker in workers))
            cleanup.callback(channel.close)
            return work(channel, pipes)
        except LostPeer as error:
            raise LostPeer(_cause(workers) or str(error)) from None
        finally:
            for worker in workers:
                worker.process.kill()
                worker.process.join()
