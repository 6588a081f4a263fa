"""Run the user's command again and again, each time under a plan and from known files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from samerun import causes, signals
from samerun.callsite import place
from samerun.causes.base import Pinned
from samerun.diagnose.compare import Difference, compare
from samerun.diagnose.lab.files.supervised import Supervisor
from samerun.diagnose.lab.files.workspace import Changes, Workspace, protecting
from samerun.diagnose.lab.launch import Launch
from samerun.diagnose.verdicts import flaw
from samerun.errors import SamerunError
from samerun.record import host
from samerun.record.events import SideEffect, WrongOptimizer
from samerun.record.plan import Plan, Source
from samerun.record.run import Ending, Run

WHAT_IS_UNDONE = "Files that it changes are put back. What it sends to a database or other server is not undone."
STANDARD_PINS = causes.pinned(Pinned.ALWAYS)
_PATIENCE = 20, 120
"""An experiment is given up as hung after so many times the first run, plus so many seconds."""


class Progress(Protocol):
    def begin(self, run: int, purpose: str) -> None: ...

    def advance(self, steps: int) -> None: ...

    def say(self, text: str) -> None: ...


class ExperimentError(SamerunError):
    """An experiment crashed or hung, so it shows nothing either way."""


class Lab:
    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        workspace: Workspace,
        supervisor: Supervisor,
        progress: Progress,
        timeout: float | None,
    ) -> None:
        self.runs = 0
        self.limit: int | None = None
        self.race_pins: tuple[Source, ...] = ()
        self.pinned_ops: tuple[str, ...] = ()
        self.changes: dict[Path, Changes] = {}
        """What each experiment left, by its folder, if that was to be kept."""
        self.side_effects: dict[str, SideEffect] = {}
        self.wrong_loads: dict[str, None] = {}
        self.workspace, self.supervisor, self.progress = workspace, supervisor, progress
        self._command, self._folder, self._timeout, self._host = command, folder, timeout, host.facts()
        self._first_seconds = 0.0

    def prepare(self, purpose: str, plan: Plan, command: Sequence[str] | None = None) -> Launch:
        """The next run, with its files journalled."""
        self.runs += 1
        self.progress.begin(self.runs, purpose)
        journal, ignored = str(self.workspace.journal.folder), (str(self._folder),)
        plan = dataclasses.replace(plan, launcher=self.supervisor.pid, journal=journal, ignored=ignored)
        return Launch(command or self._command, self._folder / f"run-{self.runs}", plan, self._host)

    def restore(self, *, keep: bool = False) -> Changes:
        """Put the user's files back. With `keep`, the result holds the runs' own versions."""
        with signals.uninterrupted():
            self.supervisor.stop_watching()
            return self.workspace.restore(keep=keep)

    def _launch(self, purpose: str, plan: Plan, timeout: float | None, command: Sequence[str] | None = None) -> Run:
        launch = self.prepare(purpose, plan, command)
        return self.observed(launch.supervised(self.supervisor, timeout, self.progress.advance))

    @functools.cached_property
    def pinned(self) -> Plan:
        """What all experiments share. Their clocks start at the time of the first."""
        origins = time.time(), time.monotonic()
        return Plan(experiment=True, pins=STANDARD_PINS, seed=1, clock_origin=origins[0], stopwatch_origin=origins[1])

    def observed(self, run: Run) -> Run:
        """Keep what a run did beside training."""
        for effect in run.events(SideEffect):
            self.side_effects.setdefault(effect.what, effect)
        self.wrong_loads |= dict.fromkeys(load.message for load in run.events(WrongOptimizer))
        return run

    def observe(self, purpose: str, **plan: Any) -> Run:
        """Run the command as the user would, and leave its files for the next run."""
        run = self._launch(purpose, Plan(**{"limit": self.limit, **plan}), self._timeout)
        self._first_seconds = self._first_seconds or run.manifest.seconds
        return run

    def _patience(self) -> float:
        return max(self._timeout or 0, self._first_seconds * _PATIENCE[0] + _PATIENCE[1])

    def trial(
        self,
        purpose: str,
        command: Sequence[str] | None = None,
        files: Changes | None = None,
        *,
        keep: bool = False,
        **plan: Any,
    ) -> Run:
        """Run the command, or another, unpinned, from the original files plus `files`. The run may have failed."""
        self.workspace.lay(files or {})
        timeout = self._timeout or (self._patience() if self._first_seconds else None)
        run = self._launch(purpose, Plan(leftovers=tuple(files or ()), **plan), timeout, command)
        self._first_seconds = self._first_seconds or run.manifest.seconds
        self.changes[run.folder] = self.restore(keep=keep)
        return run

    def experiment(self, purpose: str, *, files: Changes | None = None, against: Run | None = None, **plan: Any) -> Run:
        """Run it from the original files, plus `files`, with every source pinned but those that `plan` releases."""
        settings: dict[str, Any] = {
            "limit": self.limit,
            "against": against and str(against.folder),
            "leftovers": tuple(files or ()),
            "files_unread": True,
            "pauses": True,
            "pins": STANDARD_PINS + self.race_pins,
            "pinned_ops": self.pinned_ops,
        }
        self.workspace.lay(files or {})
        whole = dataclasses.replace(self.pinned, **settings | plan)
        run = self._launch(purpose, whole, self._patience())
        self.changes[run.folder] = self.restore(keep=not whole.files_unread)
        # A crash after a difference has already shown that difference.
        failed = run.ending not in (Ending.FINISHED, Ending.STOPPED) or (against is None and not run.step_count)
        if failed and not (against is not None and compare(against, run).difference):
            raise ExperimentError(flaw(run, f"run {self.runs} ({purpose})"))
        return run

    def differs(self, purpose: str, baseline: Run, **plan: Any) -> tuple[Run, Difference | None]:
        run = self.experiment(purpose, against=baseline, **plan)
        return run, compare(baseline, run).difference


def remarks(lab: Lab) -> list[str]:
    """What the runs did that the user should know of, whatever the verdict."""
    notes = list(lab.wrong_loads)
    for effect in list(lab.side_effects.values())[:5]:
        where = f" at {place(effect.site)}" if effect.site else ""
        notes.append(f"The script {effect.what}{where}. Whatever it did there was not undone.")
    return notes


def _interrupt(_number: int, _frame: object) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def open_lab(command: Sequence[str], folder: Path, progress: Progress, timeout: float | None) -> Iterator[Lab]:
    """A lab whose signals end the diagnosis, and whose files are put back whatever happens."""
    # SIGINT too, which a shell's background jobs inherit as ignored. Under nohup, SIGHUP stays ignored.
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    with signals.handling(_interrupt, signal.SIGINT, signal.SIGTERM, *hangup), protecting(folder) as workspace:
        supervisor = Supervisor(workspace, folder)
        try:
            yield Lab(command, folder, workspace, supervisor, progress, timeout)
        finally:
            with signals.uninterrupted():
                try:
                    supervisor.stop_watching()
                    workspace.close()  # while the supervisor can still finish that, should this process be killed
                finally:
                    supervisor.dismiss()
