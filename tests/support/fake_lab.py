"""A lab that starts no process. A script is a list of lines, and each run's record is worked out from its plan.

This is the only module of the search tests that knows the arguments of `Lab` and the fields of `Plan`.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from samerun.callsite import Site
from samerun.diagnose.check.experiments import Experiments
from samerun.diagnose.check.search import Search
from samerun.diagnose.compare import compare
from samerun.diagnose.lab.reruns import STANDARD_PINS
from samerun.diagnose.resume import matching
from samerun.diagnose.resume import search as resume_search
from samerun.diagnose.resume.lost_state import LostPiece
from samerun.findings import Stage
from samerun.record.events import Held, OpTraced, Sighting, ValueTraced
from samerun.record.plan import CheckPlan, Plan, Source, Suspect
from samerun.record.resume import ResumePlan
from samerun.record.run import Ending, Run, RunManifest
from samerun.record.steps import Layout, Part, Step, StreamWriter, stream_path

STEPS = 10
_PARTS = [Part.BATCH, Part.LOSS, Part.GRADIENTS, Part.WEIGHTS]
_MOST_RUNS = 100


@dataclass(frozen=True)
class Line:
    """A line of the script that touches a source of variation."""

    number: int
    source: Source | None
    """None for a source that samerun does not know, and so cannot pin."""
    step: int | None = None
    """The first step that its value reaches. None if it reaches no step."""
    part: Part = Part.BATCH
    sighted: bool = True
    """The probe sees the line touch its source."""
    variants: tuple[int, ...] | None = None
    """For a coin, the variants under which it falls otherwise than when pinned."""
    needs: "Line | None" = None
    """Its value has an effect only in a run in which that line's value is not the pinned one."""
    strikes: Callable[[set[Source]], bool] = lambda released: True
    """For a race, whether it strikes in an experiment, given the sources that the experiment releases."""
    op: str | None = None
    """For a kernel, its name."""
    varies_in_replays: bool = True
    pinned_by_name: bool = True
    """False for a kernel that only the pin of all kernels makes repeat."""
    on_gpu: bool = False
    replays_agree_under_switch: bool = False
    heeds_switch: bool = False
    runs_in_preloader: bool = False
    """All forks of one preloader get the same value, unless a pin makes one up."""

    @property
    def site(self):
        return Site("train.py", self.number)

    @property
    def file(self):
        """The one that a line of `Source.LEFTOVER` reads."""
        return f"/project/file-{self.number}.bin"


@dataclass(frozen=True)
class MemoryRun(Run):
    """A record of one process, without files."""

    taken: tuple[Step, ...] = ()
    reported: tuple[object, ...] = ()

    @classmethod
    def of(cls, name, steps, events=(), ending=Ending.FINISHED):
        manifest = RunManifest(["python", "train.py"], "", {}, ending, steps={"main": len(steps)})
        return cls(Path(name), manifest, taken=tuple(steps), reported=tuple(events))

    def steps(self, stream):
        return iter(self.taken)

    def events(self, cls):
        return [event for event in self.reported if isinstance(event, cls)]


def steps_under(influences, count=STEPS):
    """Each influence is (step, part, value). It changes that part of that step, and all that is computed later."""

    def digest(index, part):
        now = index, _PARTS.index(part)
        return repr([each for each in influences if (each[0], _PARTS.index(each[1])) <= now])

    layout = Layout(("weight",), ("xxh3",))
    return [Step(index, {part: digest(index, part) for part in _PARTS}, layout, {}) for index in range(count)]


class FakeLab:
    def __init__(self, *lines, fails_under=None, interrupted_at=None, hangs_in=None, preloads=False):
        """The script crashes under the pin `fails_under`. Ctrl-C comes in the experiment `interrupted_at`.

        The experiments with the purpose `hangs_in` time out. With `preloads`, they are forks of one preloader for each
        hash seed.
        """
        self._hangs_in, self._preloads = hangs_in, preloads
        self.forked_from, self.preloaders = {}, SimpleNamespace(close=lambda: setattr(self, "_preloads", False))
        self.runs, self.changes, self.experiments = 0, {}, Experiments(self, None)
        self.purposes, self.steps_taken, self._recorded = [], [], {}
        self.ops_on_one_thread = set()
        self._lines, self._fails_under, self._interrupted_at = lines, fails_under, interrupted_at

    def new_search(self):
        """As `check` starts it, after two natural runs that have differed."""
        natural = [self._record(f"natural-{run}", Plan(CheckPlan()), lambda line, run=run: run) for run in (1, 2)]
        left = {line.file: Path("kept", str(line.number)) for line in self._lines if line.source is Source.LEFTOVER}
        return Search(self.experiments, natural, compare(*natural).difference, left)

    def search(self):
        search = self.new_search()
        search.run()
        return search

    def trial(self, purpose, plan, *, files, keep, is_fresh):
        self.runs += 1
        self.purposes.append(purpose)
        self.ops_on_one_thread.update(plan.pins.ops)
        assert self.runs <= _MOST_RUNS, f"the search does not end: {self.purposes[-10:]}"
        plan = dataclasses.replace(plan, leftovers=tuple(files or ()))
        if self.runs == self._interrupted_at:
            raise KeyboardInterrupt
        if purpose == self._hangs_in:
            return MemoryRun.of(f"run-{self.runs}", [], ending=Ending.TIMED_OUT)
        if self._fails_under in plan.pins.sources:
            return MemoryRun.of(f"run-{self.runs}", [], ending=Ending.FAILED)
        if self._preloads and not is_fresh:
            self.forked_from[Path(f"run-{self.runs}")] = Path(f"preloader-{plan.pins.releases(Source.HASH)}")
        run = self._record(f"run-{self.runs}", plan, lambda line: self._value(line, plan))
        self.changes[run.folder] = {}
        self.steps_taken.append(run.step_count)
        return run

    def _value(self, line, plan):
        """What the line computes in this experiment. None is its pinned value."""
        if line.needs is not None and self._value(line.needs, plan) is None:
            return None
        if line.source is Source.LEFTOVER:
            return "read" if line.file in plan.leftovers else None
        if line.source in plan.pins.sources and not plan.pins.releases(line.source, line.site):
            return None
        if (line.op in plan.pins.ops and line.pinned_by_name) or line.op in plan.pins.remembered_ops:
            return None
        if line.op in plan.pins.switched_ops and line.heeds_switch:
            return None
        if line.source is Source.HEAP and line.source in plan.pins.sources:
            return "another fill"
        if line.runs_in_preloader and (preloader := self.forked_from.get(Path(f"run-{self.runs}"))):
            return f"as in {preloader}"
        if line.source is Source.CLOCK or line.source not in STANDARD_PINS:  # these get no made-up values
            released = {suspect.source for suspect in plan.pins.released}
            return f"as in run {self.runs}" if line.strikes(released) else None
        if line.variants is not None:
            return "tails" if plan.pins.variant in line.variants else None
        alone = Suspect(line.source, line.site)
        return plan.pins.variant, alone in plan.pins.draws and alone in plan.pins.released

    def _record(self, name, plan, value_of):
        against = self._recorded.get(plan.against)
        values = {line: value_of(line) for line in self._lines}
        influences = [(line.step, line.part, value) for line, value in values.items() if line.step is not None]
        steps = steps_under(influences, min(STEPS, plan.limit or STEPS))
        if against is not None and (difference := compare(against, MemoryRun.of(name, steps)).difference):
            steps = steps[: difference.step + 1]
        events = [event for line, value in values.items() for event in self._events(line, value, plan)]
        run = MemoryRun.of(name, steps, events, Ending.FINISHED if len(steps) == STEPS else Ending.STOPPED)
        self._recorded[str(run.folder)] = run
        return run

    def _events(self, line, value, plan):
        if line.source is Source.LISTING:
            yield Sighting(line.source, line.site, "os.listdir", value=f"folder order-{hash(value)}")
        elif line.source is not None and line.op is None and line.sighted:
            yield Sighting(line.source, line.site, "a call", value=line.file if line.source is Source.LEFTOVER else "")
        if plan.command.trace_values:
            yield ValueTraced("main", line.site, repr(value))
        if plan.command.trace_ops and line.op is not None and (line.step or 0) <= plan.command.trace_step:
            traced = OpTraced("main", line.op, Stage.BACKWARD, line.site, None, "equal inputs", [repr(value)])
            if plan.command.replay_ops and line.varies_in_replays and value is not None:
                traced = dataclasses.replace(traced, replays=8, distinct=3)
                traced = dataclasses.replace(traced, on_gpu=line.on_gpu, switchable=line.replays_agree_under_switch)
            yield traced


class FakeResume:
    """The resume command of a script that loses one piece of state for each role in `lost`.

    `effects` gives the (step, part) that goes wrong for lack of a role, of "batches", of "rates" or of "unknown".
    Steps count from the resume.
    """

    def __init__(self, folder, lost, effects, *, crashes=False):
        self.runs = 0
        self._lost, self._effects, self._crashes, self._folder = lost, effects, crashes, folder

    def _record(self, name, plan, ending=Ending.FINISHED):
        restored = {*plan.put_back, "batches" if plan.follow_batches else None, "rates" if plan.follow_rates else None}
        return self._stored(name, [(*at, what) for what, at in self._effects.items() if what not in restored], ending)

    def _stored(self, name, influences, ending=Ending.FINISHED):
        """With its steps on disk, where the comparison from a later step reads them."""
        (folder := self._folder / name).mkdir(exist_ok=True)
        stream_path(folder, "main").unlink(missing_ok=True)
        with contextlib.closing(StreamWriter(folder, "main")) as writer:
            for step in (steps := steps_under(influences)):
                writer.write(step)
        return MemoryRun.of(folder, steps, ending=ending)

    def __call__(self, purpose, plan, against):
        self.runs += 1
        assert self.runs <= _MOST_RUNS, f"the search does not end: {purpose}"
        return self._record(f"run-{self.runs}", plan, Ending.FAILED if self._crashes else Ending.FINISHED)

    def new_search(self):
        def held(role, value):
            return Held(role.value, role, role.value, "Type", {"": value}, save="", load="")

        lost = [LostPiece(held(role, "0"), held(role, "5"), held(role, "0")) for role in self._lost]
        donor, resumed = self._stored("unbroken", []), self._record("resumed", ResumePlan())
        difference = matching.compare_from(donor, 0, resumed).difference
        position = matching.Position(batches_differ="batches" in self._effects, first_batch_of=None, surplus=0)
        return resume_search.ResumeSearch(
            self, resume_search.EarlierRuns(donor, 0, resumed, difference, position, lost)
        )

    def search(self):
        search = self.new_search()
        search.run()
        return search


def blamed(search):
    """Each cause as (source, line, confirmed), by line."""
    found = [(cause.source, cause.site and cause.site.line, cause.confirmed) for cause in search.causes]
    return sorted(found, key=lambda each: each[1] or 0)


def confirmed(*lines):
    """What `blamed` gives if exactly these lines were found."""
    return [(line.source, line.number, True) for line in sorted(lines, key=lambda line: line.number)]
