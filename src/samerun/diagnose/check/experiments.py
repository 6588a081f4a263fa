"""An experiment is a run from the original files with every source pinned, but for what it names."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from samerun.diagnose.check.suspects import sightings
from samerun.diagnose.compare import Difference, compare
from samerun.diagnose.compare_results import ResultDifference
from samerun.diagnose.lab.files.workspace import Changes
from samerun.diagnose.lab.reruns import STANDARD_PINS, ExperimentError, ExperimentTimeoutError, Lab, experiment_pins
from samerun.diagnose.verdicts import flaw
from samerun.record.plan import CheckPlan, Pins, Plan, Source, Suspect
from samerun.record.run import Ending, Run


class Remembered(NamedTuple):
    """The pin of an op that varies even on one thread: it returns the results of an earlier run."""

    op: str


@dataclass(frozen=True)
class Switched:
    """The first pin of an op on a GPU: its deterministic form. On one CPU thread, a real model may not finish."""

    op: str


Pin = Source | str | Remembered | Switched
"""A string is the name of an op, to be run on one thread."""


@dataclass(frozen=True)
class Experiment:
    """How one experiment differs from the baseline. `Pins` explains the fields that it shares."""

    released: tuple[Suspect, ...] = ()
    variant: int = 1
    draws: tuple[Suspect, ...] = ()
    survey: bool = False
    race_pins: tuple[Pin, ...] | None = None
    """In place of the baseline's."""
    limit: int | None = None
    """In place of the baseline's."""
    tracing: CheckPlan = dataclasses.field(default_factory=CheckPlan)
    files: Changes | None = None
    """What an earlier run has left."""
    clock_shift: int = 0
    """The pinned clocks start so many seconds later."""
    keeps_files: bool = False
    """Its own files are wanted for a later experiment."""
    is_fresh: bool = False
    """It may not be the fork of a preloader."""


BASELINE = Experiment()
ALL_RELEASED = Experiment(tuple(Suspect(source) for source in STANDARD_PINS if source is not Source.LISTING))
# Uninitialised memory and the order in which workers finish are often equal in two runs by chance. So a rerun fills
# such memory with other contents, and pauses its workers. A script that depends on neither computes the same bits.
RERUN_PINS = Pins((Source.MEMORY,), released=(Suspect(Source.MEMORY),), pauses=True)


class Experiments:
    def __init__(self, lab: Lab, limit: int | None) -> None:
        self.lab, self.limit = lab, limit
        self.race_pins: tuple[Pin, ...] = ()
        """What the baseline pins besides the standard sources."""
        self.timed: tuple[str, ...] = ()
        """The keys of the results that vary with elapsed time alone, once `knows_timed`."""
        self.knows_timed = False
        self.notes: list[str] = []
        """On experiments that failed without ending the search."""
        self._pins = experiment_pins()

    def _plan(self, experiment: Experiment, against: Run | None) -> Plan:
        race_pins = self.race_pins if experiment.race_pins is None else experiment.race_pins
        pins = dataclasses.replace(
            self._pins,
            sources=STANDARD_PINS + tuple(pin for pin in race_pins if isinstance(pin, Source)),
            ops=tuple(pin for pin in race_pins if not isinstance(pin, Source | Remembered | Switched)),
            switched_ops=tuple(pin.op for pin in race_pins if isinstance(pin, Switched)),
            remembered_ops=tuple(pin.op for pin in race_pins if isinstance(pin, Remembered)),
            released=experiment.released,
            variant=experiment.variant,
            draws=experiment.draws,
            survey=experiment.survey,
            pauses=True,
            clock_origin=self._pins.clock_origin + experiment.clock_shift,
            stopwatch_origin=self._pins.stopwatch_origin + experiment.clock_shift,
        )
        command = dataclasses.replace(experiment.tracing, files_unread=not experiment.keeps_files)
        return Plan(command, pins, experiment.limit or self.limit, str(against.folder) if against else None)

    def preload(self, experiment: Experiment) -> None:
        self.lab.preload(self._plan(experiment, None))

    def run(self, purpose: str, experiment: Experiment, against: Run | None = None) -> Run:
        """With `against`, the run is stopped at its first difference from that one."""
        plan = self._plan(experiment, against)
        run = self.lab.trial(
            purpose, plan, files=experiment.files, keep=experiment.keeps_files, is_fresh=experiment.is_fresh
        )
        failed = run.ending not in (Ending.FINISHED, Ending.STOPPED) or (against is None and run.is_empty)
        # A crash after a difference has already shown that difference.
        if failed and not (against is not None and compare(against, run).difference):
            error = ExperimentTimeoutError if run.ending is Ending.TIMED_OUT else ExperimentError
            raise error(flaw(run, f"run {self.lab.runs} ({purpose})"))
        return run

    def is_fork(self, run: Run) -> bool:
        return run.folder in self.lab.forked_from

    def share_preloader(self, one: Run, other: Run) -> bool:
        return self.is_fork(one) and self.lab.forked_from[one.folder] == self.lab.forked_from.get(other.folder)

    def difference(self, purpose: str, against: Run, experiment: Experiment = BASELINE) -> Difference | None:
        return self.made_by(experiment, against, self.run(purpose, experiment, against))

    def made_by(self, experiment: Experiment, against: Run, run: Run) -> Difference | None:
        comparison = compare(with_timed(against, self.timed), run)
        found, keys = comparison.difference, comparison.results.differing_keys
        if not isinstance(found, ResultDifference):
            return found
        if experiment.files and found.is_one_sided:  # it finds an earlier run's cache, and leaves work out
            return None
        if Suspect(Source.CLOCK) in experiment.released and keys and not self.knows_timed:
            self.find_timed(against, CheckPlan(edited=experiment.tracing.edited))
            return self.made_by(experiment, against, run)
        return found

    def find_timed(self, baseline: Run, plan: CheckPlan = BASELINE.tracing) -> None:
        """Find the results that are durations, or that a script makes every so many seconds. Those are no fault.

        They change with the real clock, and not with a pinned one that starts later. A seed from the time does both.
        """
        self.knows_timed = True

        def differing(purpose: str, experiment: Experiment) -> set[str]:
            run = self.run(purpose, dataclasses.replace(experiment, tracing=plan), baseline)
            return compare(baseline, run).results.differing_keys

        if sightings(baseline, Source.CLOCK) and (
            by_clock := differing("unpin the clock", Experiment((Suspect(Source.CLOCK),)))
        ):
            self.timed = tuple(sorted(by_clock - differing("start the clock later", Experiment(clock_shift=61))))


def with_timed(run: Run, timed: tuple[str, ...]) -> Run:
    return dataclasses.replace(run, manifest=dataclasses.replace(run.manifest, timed=timed))
