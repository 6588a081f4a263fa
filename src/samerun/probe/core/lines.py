"""Follow the user's own code line by line. It is slow, so only experiments that need it turn it on."""

from __future__ import annotations

import dis
import functools
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import Any

from samerun.callsite import Site, user_file, user_site
from samerun.patching import Function, replace

VISITS = 24
"""A line is watched only on its first visits, so that a hot loop costs little."""

Entering = Callable[[Site, int], None]
Leaving = Callable[[Site | None, FrameType], None]


class LineWatcher:
    def __init__(self) -> None:
        self.entering: list[Entering] = []
        """Called before a line runs, with the number of earlier visits."""
        self.leaving: list[Leaving] = []
        """Called with the line that has just been running in any thread, or None after lines that were not watched."""
        self.returning: list[Callable[[FrameType, object], None]] = []
        """Called with what a function of the user's returns or yields, from a watched line."""
        self.visits: Counter[Site] = Counter()
        self._running: Site | None = None

    def start(self) -> None:
        if self.entering or self.leaving:
            replace(SourceFileLoader, "exec_module", self._pausing_in_libraries)
            threading.settrace(self._on_call)
            sys.settrace(self._on_call)

    def reset(self) -> None:
        sys.settrace(None)
        threading.settrace(None)
        for kept in (self.entering, self.leaving, self.visits):
            kept.clear()
        self._running = None

    def _pausing_in_libraries(self, original: Function) -> Function:
        """Importing torch makes millions of calls, and a trace function is asked about each."""

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            before = sys.gettrace()
            sys.settrace(self._on_call if (self.entering or self.leaving) and user_file(loader.path) else None)
            try:
                original(loader, module)
            finally:
                sys.settrace(before)

        return exec_module

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        return self._on_line if user_file(frame.f_code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            site = user_site(frame)
        elif event == "return":
            for give in self.returning if self._running else ():
                give(frame, argument)
            # A library's thread has no user code above it. It works for the line that the main thread is at.
            main = None if frame.f_back is None else user_site(frame.f_back)
            site = main or self._main_thread_site(frame)
        else:
            return self._on_line
        watched = site is not None and self.visits[site] < VISITS
        if watched or self._running is not None:
            for leave in self.leaving:
                leave(self._running, frame)
        self._running = site if watched else None
        if site is not None and watched and event == "line":
            for enter in self.entering:
                enter(site, self.visits[site])
            self.visits[site] += 1
        return self._on_line

    @staticmethod
    def _main_thread_site(leaving: FrameType) -> Site | None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        in_main = threading.current_thread() is threading.main_thread()
        return None if in_main or frame is None or frame is leaving else user_site(frame)


@functools.cache
def names_by_line(code: CodeType) -> dict[int, list[str]]:
    """The variables that each line of the code names."""
    names: dict[int, list[str]] = defaultdict(list)
    starts, line = dict(dis.findlinestarts(code)), 0
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if any(scope in instruction.opname for scope in ("_FAST", "_NAME", "_GLOBAL", "_DEREF")):
            value = instruction.argval
            names[line].extend(value if isinstance(value, tuple) else [value])
    return names
