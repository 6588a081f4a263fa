"""Hold up workers for moments, as a busy machine would.

On an idle machine, workers with equal tasks often finish in the order in which they began, so two runs of a race agree
by chance. A script whose result does not depend on that order computes the same bits with these pauses.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from samerun.callsite import is_users
from samerun.patching import Function, replace

_LONGEST_MICROSECONDS = 7_993
_PER_WORKER, _PER_PROCESS = 16, 160
_CALLS_WATCHED = 5_000
"""Watching slows every call, so it ends even in a worker that never runs the user's code."""
_sleep, _ticks = time.sleep, time.monotonic_ns


class _Pauses:
    def __init__(self) -> None:
        self._left = _PER_PROCESS

    def _watch_this_worker(self) -> None:
        calls, pauses = _CALLS_WATCHED, _PER_WORKER

        def watch(frame: FrameType, event: str, _argument: object) -> None:
            nonlocal calls, pauses
            calls -= 1
            if min(calls, pauses, self._left) <= 0:
                sys.setprofile(None)
            elif event.endswith("call") and (is_users(frame) or (event == "call" and is_users(frame.f_back))):
                pauses -= 1
                self._left -= 1
                # The last digits of the real clock: every generator may be pinned.
                _sleep(_ticks() % _LONGEST_MICROSECONDS / 1e6)

        sys.setprofile(watch)

    def in_thread(self, _frame: FrameType, _event: str, _argument: object) -> None:
        self._watch_this_worker()

    def in_process(self, original: Function) -> Function:
        def run(process: Any) -> Any:
            self._left = _PER_PROCESS
            self._watch_this_worker()
            return original(process)

        return run


def install(after_import: Callable[[str, Callable[[], None]], None]) -> None:
    pauses, name = _Pauses(), "multiprocessing.process"
    threading.setprofile(pauses.in_thread)
    after_import(name, lambda: replace(sys.modules[name].BaseProcess, "run", pauses.in_process))
