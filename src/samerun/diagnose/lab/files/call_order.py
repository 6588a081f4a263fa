"""Make the calls of different threads on one path run in the order in which they were judged.

A held call is judged by the files as they are, and runs only when its thread next gets a processor. If a second thread
renamed the file in between, the first would change another file than the one that was saved.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from samerun.diagnose.lab.files.system_calls import Intent

_MOST_SECONDS = 2
_CLOCK_TICKS_TO_RUN_A_CALL = 2
"""The first tick may fall at once. After the second, a thread has had a whole tick's time."""
_THREADS_BEFORE_PRUNING = 256


class CallOrder:
    def __init__(self) -> None:
        self._last_calls: dict[int, Intent] = {}
        """Of each thread, the last call that was let go. It may not have run yet."""

    def wait_for_earlier_calls(self, thread: int, intent: Intent) -> bool:
        """Returns whether there were any on its paths. The files may then no longer be as `intent` found them."""
        self._last_calls.pop(thread, None)
        others = [other for other, earlier in self._last_calls.items() if _order_matters(earlier, intent)]
        for other in others:
            _wait_until_call_has_run(other)
            del self._last_calls[other]
        return bool(others)

    def let_go(self, thread: int, intent: Intent) -> None:
        if len(self._last_calls) >= _THREADS_BEFORE_PRUNING:
            self._last_calls = {each: call for each, call in self._last_calls.items() if _busy_ticks(each) is not None}
        if intent.paths:
            self._last_calls[thread] = intent


def _order_matters(first: Intent, second: Intent) -> bool:
    if first.writes and second.writes:  # whichever opens the file first, it has been saved
        return False
    return _changes_path_of(first, second) or _changes_path_of(second, first)


def _changes_path_of(call: Intent, other: Intent) -> bool:
    """Whether `call` changes a path that `other` names, or a folder above one."""
    shared = [path for path in call.paths if any(f"{each}{os.sep}".startswith(path + os.sep) for each in other.paths)]
    return bool(shared) and any(change.path in shared for change in call.changes)


def _wait_until_call_has_run(thread: int) -> None:
    """The kernel does not report that. A thread that has ended, sleeps or has gone on computing is past its call."""
    if (at_first := _busy_ticks(thread)) is None:
        return
    deadline = time.monotonic() + _MOST_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.0002)
        if (ticks := _busy_ticks(thread)) is None or ticks >= at_first + _CLOCK_TICKS_TO_RUN_A_CALL:
            return


def _busy_ticks(thread: int) -> int | None:
    """The processor time of a thread that can run or waits for a disk. psutil gives no single thread's state."""
    try:
        fields = Path(f"/proc/{thread}/task/{thread}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, in_user_mode, in_kernel = fields[0], int(fields[11]), int(fields[12])
    return in_user_mode + in_kernel if state in (b"R", b"D") else None
