"""One process's link to its run: the plan, the way to report, and what to do when the probe fails."""

from __future__ import annotations

import _thread
import contextlib
import dataclasses
import errno
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from samerun.callsite import Site, user_frames, user_site
from samerun.errors import SamerunError
from samerun.record import supervision
from samerun.record.events import INTACT_FILE, Event, Halted, NotFollowed, Problem, Sighting, write_event
from samerun.record.plan import Plan, Source
from samerun.record.watch import WatchPlan

_BROKEN_STATUS = 74
_sleep, _exit = time.sleep, os._exit


def _exit_without(process: int) -> None:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        _exit(_BROKEN_STATUS)


class Session:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder = plan, folder
        self.began = time.monotonic()
        self.steps = 0
        """How many steps this process has completed."""
        self.optimizers: set[int] = set()
        """The ids of those that it has built."""
        self.step_may_be_over = False
        """A backward pass has ended, and an update by hand would only be seen later."""
        self.catch_up: list[Callable[[], None]] = []
        """Each brings `steps` up to date with the updates made by hand."""
        self.stream = ""
        self.broken = False
        self.created: dict[str, int] = {}
        """The paths that the main thread has written, in order."""
        self._reported: set[str] = set()
        self._sighted: Counter[Sighting] = Counter()
        self.on_new_plan: list[Callable[[], None]] = []
        """For what a preloader has derived from its own plan. Each fork calls these, once it has the experiment's."""
        self._running_file = str(folder / supervision.RUNNING_FILE)
        self.is_elsewhere = supervision.is_elsewhere(folder)

    def adopt(self, plan: Plan, folder: Path) -> None:
        """Go on as another run, in the fork of a preloader."""
        vars(self.plan.pins).update(vars(plan.pins))  # every installed pin holds this object
        self.plan, self.folder = dataclasses.replace(plan, pins=self.plan.pins), folder
        self._running_file = str(folder / supervision.RUNNING_FILE)
        for action in self.on_new_plan:
            action()

    def report(self, event: Event) -> None:
        if not self.broken:
            with self.guarded():
                write_event(self.folder, event)

    def report_once(self, event: Event) -> bool:
        """False if it has been reported before."""
        if (key := repr(event)) in self._reported:
            return False
        self._reported.add(key)
        self.report(event)
        return True

    def cannot_follow(self, what: str) -> None:
        """Keep the run from passing. `what` completes "samerun could not follow", and advice may come after it."""
        if what not in self._reported:
            self._reported.add(what)
            self.report(NotFollowed(what, user_site()))

    def sight(
        self, source: Source, site: Site | None, what: str, *, direct: bool = True, pinned: bool = True, value: str = ""
    ) -> None:
        sighting = Sighting(source, site, what, direct, pinned, value)
        if not self.plan.pins.survey:
            self.report_once(sighting)
        elif self._sighted[sighting] < 2:  # the second time shows that a constant seed would not do there
            self._sighted[sighting] += 1
            callers = tuple(filter(None, map(user_site, user_frames())))
            self.report(dataclasses.replace(sighting, callers=callers))

    def tell(self, message: str) -> None:
        """A word to the user, during their real training."""
        if not self.plan.is_rerun:
            with contextlib.suppress(OSError, ValueError):
                printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in message)
                print(f"samerun: {printable}", file=sys.__stderr__, flush=True)

    def note_created(self, path: str) -> None:
        if self.plan.pins.experiment and threading.current_thread() is threading.main_thread():
            self.created.setdefault(path, len(self.created))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A failure of the probe must neither pass for the script's own, nor be caught by the script."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def guard(self, action: Callable[[], None]) -> Callable[[], None]:
        return self.guarded()(action)

    def fail(self, error: Exception) -> None:
        """Mark the record as broken. A diagnostic run ends here; real training goes on unrecorded."""
        if self.broken:
            return
        self.broken = True
        details = ""
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = (
                f"The disk is full or over its limit ({error.strerror}). Free some space, or choose another --out."
            )
        elif isinstance(error, SamerunError):
            message = str(error)
        else:
            import traceback

            # Only the message is stored. The traceback may quote the script's source and its values.
            last = traceback.extract_tb(error.__traceback__)[-1:]
            where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in last)
            message = f"The probe failed with {type(error).__name__}{where}."
            details = "\n" + "".join(traceback.format_exception(error))
        with contextlib.suppress(OSError):
            os.unlink(self.folder / INTACT_FILE)
        with contextlib.suppress(OSError):
            write_event(self.folder, Problem(message))
        with contextlib.suppress(OSError, ValueError):
            print(f"samerun: recording stopped. {message}{details}", file=sys.__stderr__, flush=True)
        if self.plan.is_rerun:
            _exit(_BROKEN_STATUS)

    def exit_if_orphaned(self) -> None:
        """Once its run is over or its supervisor is dead, nobody would stop this process or undo its writes."""
        if self.plan.supervisor is None:
            return
        if not os.path.exists(self._running_file):
            _exit(_BROKEN_STATUS)
        if not self.is_elsewhere:
            _exit_without(self.plan.supervisor)

    def end_with_run(self) -> None:
        """No signal of samerun's reaches another host. So a rerun's process there looks out for the end itself.

        That takes a thread, since a rank may be waiting in a collective for one that has halted.
        """

        def start() -> None:
            _thread.start_new_thread(self._exit_when_over, ())  # unlike with `threading`, the script does not see it

        if self.plan.is_rerun and self.is_elsewhere:
            supervision.have_end_wait(self.folder)
            os.register_at_fork(after_in_child=start)
            start()

    def _exit_when_over(self) -> NoReturn:
        while not supervision.is_over(self.folder):
            _sleep(0.1)
        _exit(_BROKEN_STATUS)

    def wait(self) -> None:
        """For a moment of real time, whatever is pinned."""
        self.exit_if_orphaned()
        _sleep(0.02)

    def halt(self, *, differed: bool) -> NoReturn:
        """Wait to be killed. Unwinding would run `finally: save()`, and an exit would let a shell script go on."""
        watching = self.plan.command if isinstance(self.plan.command, WatchPlan) else None
        if watching is not None:  # what real training has printed so far is the user's
            for output in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    output.flush()
        self.report(Halted(self.stream, differed))
        while True:
            with contextlib.suppress(BaseException):
                if self.is_elsewhere:
                    self._exit_when_over()
                self.exit_if_orphaned()
                if watching is not None and not self.plan.is_rerun:
                    _exit_without(watching.watcher)
                _sleep(0.1)
