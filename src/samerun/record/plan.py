"""The plan: what the probe is to do inside the user's process."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple

from samerun import __version__
from samerun.callsite import Site
from samerun.record import typed
from samerun.record.audit import AuditPlan
from samerun.record.resume import ResumePlan
from samerun.record.watch import WatchPlan

FORMAT = 2
PLAN_FILE = "plan.json"
PLAN_VARIABLE = "SAMERUN_PLAN"
"""Holds the path of the plan, which lies in the run's folder. Its presence starts the probe."""
SEED_REPORTER = "__samerun_seed__"
"""In an edited copy of a file, each new seed passes through the built-in function of this name, which reports it."""
REMEMBERED_RESULTS = "op-results"
"""The folder, beside those of the runs, in which `Pins.remembered_ops` keep their results."""


class Source(str, Enum):
    """A way in which one run can differ from the next. Each has a module of its name in `causes`.

    Pins are installed in this order, so a later one wraps an earlier one's functions. Equally likely suspects keep it.
    """

    LEFTOVER = "leftover"
    ENTROPY = "entropy"
    PYTHON_RNG = "python-rng"
    NUMPY_RNG = "numpy-rng"
    TORCH_RNG = "torch-rng"
    PADDLE_RNG = "paddle-rng"
    HASH = "hash"
    LISTING = "listing"
    MEMORY = "memory"
    ARRIVAL = "arrival"
    CLOCK = "clock"
    KERNELS = "kernels"
    LIBRARY_CLOCK = "library-clock"
    HEAP = "heap"
    PROCESS_ID = "process-id"
    SHARED_WEIGHTS = "shared-weights"


GLOBAL_GENERATORS = (Source.PYTHON_RNG, Source.NUMPY_RNG, Source.TORCH_RNG, Source.PADDLE_RNG)


NOWHERE = Site("", 0)
"""Stands for the calls that have none of the user's code on the stack, as in a spawned worker of a library."""


class Suspect(NamedTuple):
    """A source at one line of the user's code, or everywhere if `site` is None."""

    source: Source
    site: Site | None = None


@dataclass(frozen=True)
class Pins:
    """Which sources of variation are held fixed, and at which values."""

    sources: tuple[Source, ...] = ()
    ops: tuple[str, ...] = ()
    """These run on one CPU thread."""
    seed: int = 0
    experiment: bool = False
    """The run's results are thrown away, so a pin may change what the script means."""
    clock_origin: float = 0.0
    stopwatch_origin: float = 0.0
    """Where the pinned `time.time` and `time.monotonic` start."""
    released: tuple[Suspect, ...] = ()
    """Exceptions to `sources`. These get other values, chosen by `variant`."""
    variant: int = 1
    draws: tuple[Suspect, ...] = ()
    """Lines that get a stream of their own from a released global generator, so that one can be changed alone."""
    survey: bool = False
    """Follow the user's code line by line, to see where the unseeded global generators are drawn from."""
    pauses: bool = False
    """Hold up threads and worker processes for moments, so that a race between them shows."""
    remembered_ops: tuple[str, ...] = ()
    """Ops that return what they returned, for the same inputs, in the first run that made the call."""
    switched_ops: tuple[str, ...] = ()
    """These stay on their device, and run under the framework's determinism switch."""

    def releases(self, source: Source, site: Site | None = None) -> bool:
        return Suspect(source) in self.released or Suspect(source, site or NOWHERE) in self.released

    def holds(self, source: Source, site: Site | None = None) -> bool:
        return source in self.sources and not self.releases(source, site)


@dataclass(frozen=True)
class RunPlan:
    """`run` only records."""


@dataclass(frozen=True)
class CheckPlan:
    """What a run of `check` does besides recording."""

    trace_step: int | None = None
    trace_ops: bool = False
    """Digest the inputs and outputs of each op of that step."""
    replay_ops: bool = True
    """Also run each traced op again, to see whether it varies."""
    trace_values: bool = False
    """Digest the variables that each of the user's lines names."""
    evaluation_mode_at: Site | None = None
    """Put the model into evaluation mode for its calls at this line, and for all calls without gradients."""
    files_unread: bool = False
    """Nothing will read the files that the run leaves."""
    edited: dict[str, str] = field(default_factory=dict)
    """For the real path of a source file, an edited copy to run in its place."""


Side = Literal["ref", "twin", "port"]
"""The twin is the reference once more, with its last bits disturbed. It shows what rounding alone does."""


@dataclass(frozen=True)
class AlignPlan:
    """What one run of `align` is to do."""

    side: Side
    tape: str
    """The folder in which the reference leaves its `StepFiles`."""
    steps: int
    budget: int = 0
    """The reference waits while its step files hold more bytes than this."""
    consume: bool = False
    """Delete each step that agreed, so that a waiting reference goes on."""
    feed: bool = False
    """Take the reference's batches."""
    unfed: list[str] = field(default_factory=list)
    """The labels of tensors that the port keeps all the same."""
    choices: dict[str, int] = field(default_factory=dict)
    """Where several parameters are used alike, which of them to take."""
    mapping: dict[str, list[str]] = field(default_factory=dict)


RATES = "the learning rates"


@dataclass(frozen=True)
class AlignBySamplePlan:
    """What one run of `align` is to do where both sides have the same model, or only infer."""

    tape: str
    """The folder in which it leaves its steps."""
    leader: str | None = None
    """The reference's tape, from whose weights each step is to start. None in the reference itself."""
    budget: int = 0
    """The reference stops once its tape holds more bytes than this."""
    shuffle_seed: int | None = None
    """Shuffle data sets as a sampler with this seed does, which deals them out to ranks."""
    shared_draws: list[Site] = field(default_factory=list)
    """At these lines, every sample gets the same random numbers."""
    nudge: float = 0.0
    """Move each weight by up to this share of its value, to see how far rounding carries. A run without a
    leader moves only its initial weights."""
    traced_step: int | None = None
    """Run eagerly, and record this step op by op."""
    traced_call: int | None = None
    """Of that step, only this call of a model. Otherwise those that train."""
    watched: str | None = None
    """Record the lines of that step that change this weight or buffer, or `RATES`."""
    real_dropout: bool = False
    other_draws: bool = False
    """Draw other random numbers, whatever the seeds, to see which initial weights come from draws."""


CommandPlan = RunPlan | CheckPlan | ResumePlan | WatchPlan | AlignPlan | AuditPlan | AlignBySamplePlan
_COMMANDS = {cls.__name__: cls for cls in CommandPlan.__args__}


@dataclass(frozen=True)
class Plan:
    """One command's own plan, and what the plans of all commands share."""

    command: CommandPlan
    pins: Pins = Pins()
    limit: int | None = None
    """Stop after this many steps."""
    against: str | None = None
    """Stop at the first step that differs from the record in this folder."""
    guard: bool = False
    """Skip or clip bad updates, as `run --guard` does."""
    supervisor: int | None = None
    """In a rerun, the process whose death ends it. None in the user's real training."""
    journal: str | None = None
    """Save each file here before its first change, unless the supervisor does."""
    ignored: tuple[str, ...] = ()
    """samerun's own folders, which are not journalled."""
    leftovers: tuple[str, ...] = ()
    """Files that an earlier run wrote. Report the lines that read them."""

    @property
    def is_rerun(self) -> bool:
        return self.supervisor is not None

    def to_json(self) -> str:
        """Only the probe of the same version reads it."""
        kind = type(self.command).__name__
        return json.dumps({"format": FORMAT, "version": __version__, "kind": kind, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> Plan:
        fields: dict[str, Any] = json.loads(text)
        shared = {each.name: fields[each.name] for each in dataclasses.fields(cls)}
        shared["command"] = typed.built(_COMMANDS[fields["kind"]], fields["command"], checked=False)
        shared["pins"] = typed.built(Pins, fields["pins"], checked=False)
        shared["ignored"], shared["leftovers"] = tuple(fields["ignored"]), tuple(fields["leftovers"])
        return cls(**shared)
