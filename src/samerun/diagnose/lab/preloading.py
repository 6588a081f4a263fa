"""Preloaders: processes that have imported the script's libraries, and of which experiments start as forks.

A preloader imports under pins, so it serves only experiments that would have given those imports the same values.
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import itertools
import os
import shutil
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from samerun import causes
from samerun.causes.base import Pinned
from samerun.diagnose.lab.files.supervised import NotForkedError, SupervisedRun, Supervisor
from samerun.diagnose.lab.launch import Launch
from samerun.record.plan import NOWHERE, CheckPlan, Pins, Plan, Source
from samerun.record.supervision import PRELOADED_FILE

_MOST_PRELOADERS = 3
"""Each holds the memory of one import."""
_USUAL_SHARE_SAVED = 0.7
"""Of the time before the first step, for an estimate that is made before any preloader is ready."""
_PLAIN_OPTIONS = ("-u", "-B", "-O", "-OO")


class _Preloader(NamedTuple):
    folder: Path
    process: SupervisedRun
    began: float
    end: Callable[[], None]


def _is_plain_python(command: Sequence[str]) -> bool:
    """Whether this very Python runs a script or a module. A shell or a launcher might do anything before that."""
    program = shutil.which(command[0])
    if program is None or os.path.dirname(os.path.abspath(program)) != os.path.dirname(sys.executable):
        return False
    target = next(itertools.dropwhile(_PLAIN_OPTIONS.__contains__, command[1:]), "")
    is_script = target.endswith(".py") and not target.startswith("-")
    return os.path.samefile(program, sys.executable) and (is_script or target == "-m")


def _key(pins: Pins) -> Hashable:
    """What experiments must share to have a preloader in common. The preloader itself checks the rest."""
    variables = [sorted(causes.definition(source).variables(pins).items()) for source in pins.sources]
    return pins.sources, repr(variables), pins.releases(Source.ENTROPY, NOWHERE)


class Preloaders:
    def __init__(self, command: Sequence[str], folder: Path, supervisor: Supervisor) -> None:
        self._command, self._folder, self._supervisor = command, folder, supervisor
        self._numbers = itertools.count(1)
        self._running: dict[Hashable, _Preloader] = {}
        """The most recently used comes last."""
        self._is_open = sys.platform == "linux" and _is_plain_python(command)

    def start_early(self, plan: Plan) -> None:
        """Beside another run, if a core may be free. Not beside one on a GPU, which may admit only one process."""
        if self._is_open and len(os.sched_getaffinity(0)) > 1 and not glob.glob("/dev/nvidia[0-9]*"):
            self.for_plan(plan)

    def for_plan(self, plan: Plan) -> Path | None:
        """The folder of the preloader to ask, which may only just have been started. None to start a fresh process."""
        if not (self._is_open and plan.pins.experiment and isinstance(plan.command, CheckPlan)):
            return None
        # The last resorts are for what differs from process to process, and all forks of one would share much of that.
        if self._has_failed() or set(plan.pins.sources) & set(causes.pinned(Pinned.LAST)):
            self.close()
            return None
        key = _key(plan.pins)
        try:
            self._running[key] = self._running.pop(key) if key in self._running else self._start(plan)
        except NotForkedError:
            self.close()
            return None
        if len(self._running) > _MOST_PRELOADERS:
            self._running.pop(next(iter(self._running))).end()
        return self._running[key].folder

    def _has_failed(self) -> bool:
        return any(each.process.poll() is not None for each in self._running.values())

    def _start(self, plan: Plan) -> _Preloader:
        pins = dataclasses.replace(plan.pins, survey=True, draws=(), ops=(), switched_ops=(), remembered_ops=())
        plan = dataclasses.replace(plan, command=CheckPlan(), pins=pins, limit=None, against=None, leftovers=())
        folder = self._folder / f"preloader-{next(self._numbers)}"
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            process = stack.enter_context(Launch(self._command, folder, plan, {}).preloading(self._supervisor))
            return _Preloader(folder, process, time.time(), stack.pop_all().close)

    def seconds_saved(self, setup: float) -> float:
        """What a fork is spared of the `setup` seconds that a fresh run takes before its first step."""
        if not self._is_open or self._has_failed():
            return 0.0
        for preloader in self._running.values():
            with contextlib.suppress(OSError):
                return min(setup, max(0, (preloader.folder / PRELOADED_FILE).stat().st_mtime - preloader.began))
        return setup * _USUAL_SHARE_SAVED

    def close(self) -> None:
        """All further runs are fresh processes."""
        self._is_open = False
        while self._running:
            self._running.popitem()[1].end()
