"""Make the script's own threads take turns in a fixed order, each running until it waits.

Queues, events, semaphores and barriers all wait in `threading.Condition`, on a lock that it gets from one private
function. Nothing public lets that wait be seen.
"""

from __future__ import annotations

import _thread
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from samerun.patching import Function, replace

_STUCK_SECONDS = 2.0
_LONGEST_SLEEP = 0.002
_sleep, _now, _cpu_time = time.sleep, time.monotonic, time.process_time


class Turns:
    def __init__(self) -> None:
        self._gates: dict[threading.Thread, _thread.LockType] = {}
        """The threads that take turns, in order. Each but the running one waits at its closed gate."""
        self._idle = 0
        self._starting = False
        self._passes = 0

    def install(self) -> None:
        self._admit(threading.main_thread())
        replace(threading, "_allocate_lock", lambda original: lambda: _Waiter(self) if self._mine() else original())
        replace(threading.Thread, "join", self._joining)
        replace(threading.Thread, "is_alive", self._polling)
        replace(queue.Queue, "empty", self._polling)
        replace(time, "sleep", self._sleeping)
        queue.SimpleQueue = queue._PySimpleQueue  # type: ignore[misc,attr-defined]
        threading._register_atexit(self._give_up)  # type: ignore[attr-defined]
        os.register_at_fork(after_in_child=self._gates.clear)

    def _admit(self, thread: threading.Thread) -> _thread.LockType:
        gate = self._gates[thread] = _thread.allocate_lock()
        gate.acquire()
        return gate

    def _mine(self) -> bool:
        return len(self._gates) > 1 and not self._starting and threading.current_thread() in self._gates

    def enlist(self, thread: threading.Thread) -> None:
        start, run = thread.start, thread.run

        def start_in_turn() -> None:
            if threading.current_thread() in self._gates:
                self._admit(thread)
            self._starting = True
            try:
                start()
            finally:
                self._starting = False

        def run_in_turn() -> None:
            if gate := self._gates.get(thread):
                self._wait_at(gate)
            try:
                run()
            finally:
                if thread in self._gates:
                    following = self._following(thread)
                    del self._gates[thread]
                    following.release()

        thread.start, thread.run = start_in_turn, run_in_turn  # type: ignore[method-assign]

    def _following(self, thread: threading.Thread) -> _thread.LockType:
        threads = list(self._gates)
        return self._gates[threads[(threads.index(thread) + 1) % len(threads)]]

    def _wait_at(self, gate: _thread.LockType) -> None:
        while True:
            before = self._passes, _cpu_time()
            if gate.acquire(timeout=_STUCK_SECONDS):
                return
            # The running thread waits for something that is not seen here, perhaps for this very thread.
            if self._passes == before[0] and _cpu_time() - before[1] < 0.01:
                self._give_up()
                return

    def _give_up(self) -> None:
        gates = list(self._gates.values())
        self._gates.clear()
        for gate in gates:
            if gate.locked():
                gate.release()

    def _pass(self) -> None:
        if self._mine():
            thread = threading.current_thread()
            gate = self._gates[thread]
            self._passes += 1
            self._following(thread).release()
            self._wait_at(gate)

    def wait_until(self, ready: Callable[[], bool], timeout: float | None) -> bool:
        deadline = None if timeout is None else _now() + timeout
        while not ready():
            if deadline is not None and _now() > deadline:
                return False
            self._idle += 1
            if self._idle > len(self._gates):  # all are waiting, for something from outside
                _sleep(0.0005)
            self._pass()
        self._idle = 0
        return True

    def _joining(self, original: Function) -> Function:
        def join(thread: threading.Thread, timeout: float | None = None) -> None:
            if not self._mine() or self.wait_until(lambda: thread not in self._gates, timeout):
                original(thread, timeout)

        return join

    def _polling(self, original: Function) -> Function:
        def poll(subject: Any) -> Any:
            self._pass()
            return original(subject)

        return poll

    def _sleeping(self, original: Function) -> Function:
        def sleep(seconds: float) -> None:
            # The others cannot run meanwhile, so a long sleep is cut short.
            original(min(seconds, _LONGEST_SLEEP) if self._mine() else seconds)
            self._pass()

        return sleep


class _Waiter:
    """The lock that `Condition.wait` blocks on. It passes the turn instead."""

    def __init__(self, turns: Turns) -> None:
        self._turns, self._lock = turns, _thread.allocate_lock()
        self.release = self._lock.release

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not blocking:
            return self._lock.acquire(False)
        return self._turns.wait_until(lambda: self._lock.acquire(False), None if timeout < 0 else timeout)
