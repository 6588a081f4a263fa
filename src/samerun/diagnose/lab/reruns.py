"""Run the user's command again and again, each time under a plan and from known files."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from samerun import causes, signals
from samerun.callsite import at_place
from samerun.causes.base import Pinned
from samerun.diagnose.lab.files.supervised import NotForkedError, Supervisor
from samerun.diagnose.lab.files.workspace import Changes, Workspace, protecting
from samerun.diagnose.lab.launch import Launch
from samerun.diagnose.lab.preloading import Preloaders
from samerun.errors import SamerunError
from samerun.record import host, outline
from samerun.record.events import SideEffect, WrongOptimizer
from samerun.record.outline import RunRole
from samerun.record.plan import Pins, Plan
from samerun.record.run import Ending, Run

WHAT_IS_UNDONE = "File changes are undone; writes to servers are not."
STANDARD_PINS = causes.pinned(Pinned.ALWAYS)
_PATIENCE = 20, 120
"""A factor and seconds: an experiment counts as hung after the first run's time times the factor, plus the seconds."""


class LabProgress(Protocol):
    def begin(self, run: int, purpose: str) -> None: ...

    def advance(self, steps: int) -> None: ...

    def say(self, text: str) -> None: ...


class ExperimentError(SamerunError):
    """An experiment crashed or hung, so it shows nothing either way."""


class ExperimentTimeoutError(ExperimentError):
    """An experiment did not end in its time."""


def experiment_pins() -> Pins:
    """What the experiments of one diagnosis share. Their clocks all start at the time of this call."""
    # From whole seconds, a duration is rounded alike wherever the clock starts.
    now, stopwatch = int(time.time()), int(time.monotonic())
    return Pins(STANDARD_PINS, seed=1, experiment=True, clock_origin=now, stopwatch_origin=stopwatch)


class Lab:
    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        workspace: Workspace,
        supervisor: Supervisor,
        progress: LabProgress,
        timeout: float | None,
    ) -> None:
        self.runs = 0
        self.changes: dict[Path, Changes] = {}
        """What each trial left, by its folder, if that was to be kept."""
        self.side_effects: dict[str, SideEffect] = {}
        self.wrong_loads: dict[str, None] = {}
        self.workspace, self.supervisor, self.progress = workspace, supervisor, progress
        self._command, self._folder, self._timeout, self._host = command, folder, timeout, host.facts()
        self.preloaders = Preloaders(command, folder, supervisor)
        self.forked_from: dict[Path, Path] = {}
        """For the folder of each run that was a fork, that of its preloader."""
        self.seconds_to_first_step: float | None = None
        """Of the first run that took one."""
        self._first_seconds = 0.0

    def _supervised(self, plan: Plan) -> Plan:
        journal = str(self.workspace.journal.folder)
        return dataclasses.replace(plan, supervisor=self.supervisor.pid, journal=journal, ignored=(str(self._folder),))

    def preload(self, plan: Plan) -> None:
        """Have the libraries imported for an experiment like this one, while other runs go on."""
        self.preloaders.start_early(self._supervised(plan))

    def prepare(self, purpose: str, plan: Plan, command: Sequence[str] | None, role: RunRole | None) -> Launch:
        """The next run, with its files journalled. `command` is given where it is not the diagnosis's own."""
        self.runs += 1
        self.progress.begin(self.runs, purpose)
        folder = self._folder / f"run-{self.runs}"
        launch = Launch(command or self._command, folder, self._supervised(plan), self._host)
        if role is not None:
            outline.add(folder, role)
        return launch

    def restore(self, *, keep: bool = False) -> Changes:
        """Put the user's files back. With `keep`, the result holds the runs' own versions."""
        with signals.uninterrupted():
            self.supervisor.stop_watching()
            return self.workspace.restore(keep=keep)

    def _run(self, launch: Launch, timeout: float | None, preloader: Path | None = None) -> Run:
        began = time.monotonic()

        def advance(steps: int) -> None:
            if steps and self.seconds_to_first_step is None:
                self.seconds_to_first_step = time.monotonic() - began
            self.progress.advance(steps)

        try:
            run = self.observed(launch.supervised(self.supervisor, timeout, advance, fork_of=preloader))
        except NotForkedError:
            return self._run(launch, timeout)
        if preloader is not None:
            self.forked_from[run.folder] = preloader
        self._first_seconds = self._first_seconds or run.manifest.seconds
        return run

    def observed(self, run: Run) -> Run:
        """Note the run's side effects and wrong optimizer loads, and return the run."""
        for effect in run.events(SideEffect):
            self.side_effects.setdefault(effect.what, effect)
        self.wrong_loads |= dict.fromkeys(load.message for load in run.events(WrongOptimizer))
        return run

    def observe(self, purpose: str, plan: Plan) -> Run:
        """Run the command as the user would, and leave its files for the next run."""
        return self._run(self.prepare(purpose, plan, None, RunRole.CHECKED), self._timeout)

    def trial(
        self,
        purpose: str,
        plan: Plan,
        *,
        command: Sequence[str] | None = None,
        files: Changes | None = None,
        keep: bool = False,
        role: RunRole | None = None,
        is_slowed: bool = False,
        is_fresh: bool = False,
    ) -> Run:
        """Run from the original files plus `files`, and put the originals back. The run may have failed.

        An experiment of `check` starts as the fork of a preloader if it can, unless `is_fresh`.
        """
        timeout, patience = self._timeout, self._first_seconds * _PATIENCE[0] + _PATIENCE[1]
        # Tracing and pinning may make a run far slower than the user's timeout allows for.
        if plan.pins.experiment or is_slowed:
            timeout = max(timeout or 0, patience)
        elif timeout is None and self._first_seconds:
            timeout = patience
        self.workspace.lay(files or {})
        plan = dataclasses.replace(plan, leftovers=tuple(files or ()))
        preloader = None if command or is_fresh else self.preloaders.for_plan(self._supervised(plan))
        run = self._run(self.prepare(purpose, plan, command, role), timeout, preloader)
        self.changes[run.folder] = self.restore(keep=keep)
        if run.folder in self.forked_from and run.ending in (Ending.FAILED, Ending.BROKEN):
            self.preloaders.close()  # the fork may be to blame
            return self.trial(f"{purpose}, in a fresh process", plan, files=files, keep=keep)
        return run


def remarks(lab: Lab) -> list[str]:
    """What the runs did that the user should know of, whatever the verdict."""
    notes = list(lab.wrong_loads)
    for effect in list(lab.side_effects.values())[:5]:
        where = at_place(effect.site)
        notes.append(f"The script {effect.what}{where}. Whatever it did there was not undone.")
    return notes


def _interrupt(_number: int, _frame: object) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def open_lab(command: Sequence[str], folder: Path, progress: LabProgress, timeout: float | None) -> Iterator[Lab]:
    """A lab whose signals end the diagnosis, and whose files are put back whatever happens."""
    # SIGINT too, which a shell's background jobs inherit as ignored. Under nohup, SIGHUP stays ignored.
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    with signals.handling(_interrupt, signal.SIGINT, signal.SIGTERM, *hangup), protecting(folder) as workspace:
        supervisor = Supervisor(workspace, folder)
        try:
            lab = Lab(command, folder, workspace, supervisor, progress, timeout)
            with contextlib.closing(lab.preloaders):
                yield lab
        finally:
            with signals.uninterrupted():
                try:
                    supervisor.stop_watching()
                    workspace.close()  # while the supervisor can still finish that, should this process be killed
                finally:
                    supervisor.dismiss()
