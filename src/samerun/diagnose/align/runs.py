"""Run the reference, which writes its steps to files, and the commands that are compared with those steps."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Sequence
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from samerun.diagnose.lab.launch import Launch
from samerun.diagnose.lab.reruns import Lab, experiment_pins
from samerun.diagnose.verdicts import flaw
from samerun.errors import SamerunError
from samerun.record.align.by_sample import Tape
from samerun.record.align.outcome import Outcome
from samerun.record.align.step_files import StepFiles
from samerun.record.events import Problem
from samerun.record.outline import RunRole
from samerun.record.plan import AlignPlan, Plan
from samerun.record.run import Ending, Run

STEP_FILES_BYTES = 2 << 30
"""Beyond this, or a quarter of the free disk, the reference waits for the port to catch up."""
_TWIN_STEPS = 4
_ROLES = {"ref": RunRole.REFERENCE, "port": RunRole.PORT}


class Attempt(NamedTuple):
    """One run of the port."""

    outcome: Outcome
    failure: str | None
    plan: AlignPlan
    batches: Path
    """The file that holds the port's own batches."""
    calls: Tape
    """Its evaluations."""
    run: Run


class _Dismissed(Exception):
    pass


def _failure(run: Run, name: str, *, concluded: bool = False) -> str | None:
    if run.ending is Ending.STOPPED and (problems := run.events(Problem)):
        return f"{name} cannot be followed. {problems[0].message}"
    return None if concluded and run.ending is Ending.STOPPED else flaw(run, name)


class AlignRuns:
    """Starts the runs of one `align`.

    A small reference ends before the others start. A large one pauses whenever its step files fill their budget.
    """

    def __init__(
        self, lab: Lab, ref: Sequence[str], port: Sequence[str], folder: Path, plan: AlignPlan, timeout: float | None
    ) -> None:
        self.step_files = StepFiles(Path(plan.tape))
        self.twin = Outcome()
        self.twin_failure: str | None = None
        self._lab, self._ref, self._port = lab, ref, port
        self._folder, self._plan, self._timeout = folder, plan, timeout
        self._pins = experiment_pins()
        self._thread = futures.ThreadPoolExecutor(1)
        self._leader: futures.Future[Run] | None = None
        self._dismissed = threading.Event()
        self._used_up = False
        self._port_ending: Ending | None = None

    def _prepare(self, purpose: str, command: Sequence[str], aligning: AlignPlan) -> Launch:
        calls = self.step_files.calls(aligning.side)
        shutil.rmtree(calls, ignore_errors=True)
        calls.mkdir()
        return self._lab.prepare(purpose, Plan(aligning, self._pins), command, _ROLES.get(aligning.side))

    def _ended(self, run: Run) -> Run:
        self._lab.observed(run)
        if self._leader is None or self._leader.done():  # the files of a reference that still runs must stay
            self._lab.restore()
        return run

    def _lead(self, launch: Launch) -> Run:
        def on_progress(steps: int) -> None:
            if self._dismissed.is_set():
                raise _Dismissed
            if not self.step_files.paused.exists():
                self._lab.progress.advance(steps)

        try:
            return launch.supervised(self._lab.supervisor, self._timeout, on_progress, self.step_files.paused.exists)
        finally:
            self.step_files.ended.touch()

    def start(self) -> None:
        self.dismiss()
        self.step_files.folder.mkdir(exist_ok=True)
        self.step_files.rewind()
        budget = min(
            int(os.environ.get("SAMERUN_TAPE_BYTES", STEP_FILES_BYTES)), shutil.disk_usage(self._folder).free // 4
        )
        launch = self._prepare("the reference", self._ref, replace(self._plan, side="ref", budget=budget))
        self._leader, self._used_up = self._thread.submit(self._lead, launch), False
        while not self.step_files.paused.exists() and futures.wait([self._leader], 0.05).not_done:
            pass
        if self._leader.done():
            self._ended(self._leader.result())
            if failure := self.ref_failure():
                raise SamerunError(failure)

    def ref_run(self) -> Run | None:
        """The reference's run, or None while it still waits for the port."""
        leader = self._leader
        if leader is None or (self.step_files.paused.exists() and futures.wait([leader], 0).not_done):
            return None
        return leader.result()

    def finish(self) -> None:
        """Wait for a reference whose last step has been compared."""
        if self._leader is not None:
            self._lab.observed(self._leader.result())

    def both_finished(self) -> bool:
        run = self.ref_run()
        return run is not None and run.ending is self._port_ending is Ending.FINISHED

    def ref_failure(self) -> str | None:
        run = self.ref_run()
        return _failure(run, "the reference") if run else None

    def _follow(self, purpose: str, command: Sequence[str], plan: AlignPlan) -> tuple[Run, Outcome]:
        self.step_files.forget(plan.side)
        launch, lab = self._prepare(purpose, command, plan), self._lab
        run = self._ended(launch.supervised(lab.supervisor, self._timeout, lab.progress.advance))
        return run, self.step_files.read_outcome(plan.side)

    def measure_rounding(self) -> None:
        plan = replace(self._plan, side="twin", steps=min(_TWIN_STEPS, self.step_files.steps()), mapping={})
        run, self.twin = self._follow("the reference again, to measure its rounding", self._ref, plan)
        self.twin_failure = _failure(run, "the second run of the reference")

    def attempt(self, purpose: str, plan: AlignPlan) -> Attempt:
        if self._used_up:
            self.start()
        consume = self.ref_run() is None
        plan = replace(plan, side="port", consume=consume)
        run, outcome = self._follow(purpose, self._port, plan)
        self._used_up = consume and outcome.steps > 0
        self._port_ending = run.ending
        kept = self.step_files.folder / f"{run.folder.name}.kept"
        kept.touch()
        if (own := self.step_files.batches("port").path).exists():
            own.replace(kept)
        calls = Tape(kept.with_suffix(".calls"))
        self.step_files.calls("port").replace(calls.folder)
        return Attempt(outcome, _failure(run, "the port", concluded=bool(outcome.misses)), plan, kept, calls, run)

    def dismiss(self) -> None:
        if self._leader is not None and not self._leader.done():
            self._dismissed.set()
            futures.wait([self._leader])
            self._dismissed.clear()
            self._lab.restore()

    def close(self) -> None:
        try:
            self.dismiss()
        finally:
            self._thread.shutdown()
            shutil.rmtree(self.step_files.folder, ignore_errors=True)
