"""The runs of a comparison by sample: the two sides, and the experiments that tell why they differ."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from samerun.callsite import Site
from samerun.diagnose import verdicts
from samerun.diagnose.lab.reruns import Lab, experiment_pins
from samerun.record.align.by_sample import Tape
from samerun.record.events import Entered, Problem
from samerun.record.outline import RunRole
from samerun.record.plan import AlignBySamplePlan, Plan
from samerun.record.run import Ending, Run


class Recorded(NamedTuple):
    run: Run
    tape: Tape

    def failure(self, name: str) -> str | None:
        """Why it cannot support a pass. A run that only infers takes no step, and needs none."""
        run = self.run
        ended_well = run.ending in (Ending.FINISHED, Ending.STOPPED) and run.events(Entered) and not run.events(Problem)
        return None if ended_well else verdicts.flaw(run, name)

    def idle(self, name: str) -> str:
        """Why there is no conclusion from a run that was to train, or to call a model, and has not."""
        if failure := self.failure(name):
            return failure
        if not self.tape.read(0):
            return verdicts.flaw(self.run, name) or f"{name} took no step."
        return f"{name} took no step: no optimizer made an update. `align` does not see updates that are made by hand."


class SampleRuns:
    def __init__(
        self, lab: Lab, ref: Sequence[str], port: Sequence[str], folder: Path, steps: int, timeout: float | None
    ) -> None:
        self.steps = steps
        self.shuffle_seed: int | None = None
        self.shared_draws: list[Site] = []
        self._lab, self._commands, self._timeout = lab, {"ref": ref, "port": port}, timeout
        self._folder, self._pins = folder.absolute() / "samples", experiment_pins()
        self._budget = int(os.environ.get("SAMERUN_TAPE_BYTES", shutil.disk_usage(folder).free // 4))
        self._leader: Tape | None = None

    def _run(self, purpose: str, side: str, limit: int, role: RunRole | None = None, **options: Any) -> Recorded:
        lab, tape = self._lab, Tape(self._folder / str(self._lab.runs + 1))
        tape.folder.mkdir(parents=True)
        leader = None if self._leader is None else str(self._leader.folder)
        plan = AlignBySamplePlan(str(tape.folder), leader, self._budget, self.shuffle_seed, self.shared_draws)
        launch = lab.prepare(purpose, Plan(replace(plan, **options), self._pins, limit), self._commands[side], role)
        run = lab.observed(launch.supervised(lab.supervisor, self._timeout, lab.progress.advance))
        lab.restore()
        return Recorded(run, tape)

    def reference(self) -> Recorded:
        self._leader = None
        recorded = self._run("the reference", "ref", self.steps, RunRole.REFERENCE)
        self._leader = recorded.tape
        if recorded.run.ending is Ending.STOPPED:  # earlier, if its tape is full
            self.steps = min(self.steps, recorded.run.step_count) or self.steps
        return recorded

    def port(self) -> Recorded:
        return self._run("the port", "port", self.steps, RunRole.PORT)

    def twin(self, nudge: float) -> Recorded:
        return self._run("the reference again, to measure its rounding", "ref", self.steps, nudge=nudge)

    def displaced(self, nudge: float) -> tuple[Recorded, Recorded]:
        """The port and the reference once more, from initial weights that are moved by up to this share."""
        ref = self._run("the reference, from slightly other weights", "ref", self.steps, leader=None, nudge=nudge)
        return self._run("the port, from those weights", "port", self.steps, leader=str(ref.tape.folder)), ref

    def traced(self, side: str, step: int, *, call: int | None = None, watched: str | None = None) -> Recorded:
        purpose = f"step {step} of the {'reference' if side == 'ref' else side}, op by op"
        return self._run(purpose, side, step + 1, traced_step=step, traced_call=call, watched=watched)

    def with_dropout(self, side: str, steps: int) -> Recorded:
        purpose = f"the {'reference' if side == 'ref' else side} with its dropout masks"
        return self._run(purpose, side, steps, real_dropout=True)

    def with_other_draws(self, side: str) -> Recorded:
        purpose = (
            f"the {'reference' if side == 'ref' else side} with other random numbers, to see which weights it draws"
        )
        return self._run(purpose, side, 1, other_draws=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
