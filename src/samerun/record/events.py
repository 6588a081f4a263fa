"""Everything that the probe reports besides steps. All processes of a run append to one file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from samerun.callsite import Site
from samerun.errors import RecordError
from samerun.findings import Stage
from samerun.record import jsonlines, typed
from samerun.record.audit import AuditEvent
from samerun.record.plan import Source
from samerun.record.resume import StateRole
from samerun.record.resume_trail import Trail
from samerun.record.watch import (
    Blame,
    Cleared,
    ClockRead,
    Excused,
    Fault,
    GuardActed,
    MadeInWorker,
    Replayed,
    Screened,
    Unguardable,
)

EVENTS_FILE = "events.jsonl"
INTACT_FILE = "intact"
"""Made by the launcher, and deleted by a probe that fails: deleting works even on a full disk."""
RANK_VARIABLES = (
    "RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "NODE_RANK", "LOCAL_RANK"
)  # fmt: skip
"""By these, launchers number the processes that they start. Where several are set, the first is the most exact."""


@dataclass(frozen=True)
class Entered:
    """The probe started in a Python process."""

    pid: int
    numbers: dict[str, int] = dataclasses.field(default_factory=dict)
    """Those of `RANK_VARIABLES` that the process was started with."""


@dataclass(frozen=True)
class Problem:
    """The probe could not start in a process, or could not go on."""

    message: str


@dataclass(frozen=True)
class Training:
    """A process is taking its first step."""

    pid: int
    stream: str
    environment: dict[str, str]
    worker: bool = False
    """It is a child of multiprocessing, whose parent may end it at any time."""
    elsewhere: bool = False
    """It runs on another host or in a container, so its `pid` names no process to samerun."""
    world_size: int = 1
    """In a rerun, how many ranks the record must hold."""


@dataclass(frozen=True)
class Halted:
    """A process has seen what the plan asked for, and waits to be killed."""

    stream: str
    differed: bool


@dataclass(frozen=True)
class Exited:
    """A training process is ending by itself. A wrapper such as `| tee` would hide how."""

    stream: str
    crashed: bool


@dataclass(frozen=True)
class Bystanders:
    """Models that took part in no step. Stored records may hold this event, and nothing reads it."""

    names: list[str]


@dataclass(frozen=True)
class NotFollowed:
    """A listener met something that it could not follow, so the run cannot pass."""

    what: str
    site: Site | None


class Landmark(str, Enum):
    EPOCH = "epoch"
    EVALUATION = "evaluation"
    NON_FINITE = "non-finite"


@dataclass(frozen=True)
class Passed:
    """The first time that the run came by a landmark, after `steps` steps."""

    landmark: Landmark
    steps: int


SEEDED, SEEDED_LATE = "seeded", "seeded late"
"""Values of `Sighting.what` for the line that first seeds a global generator: before its first draw, or after it."""


@dataclass(frozen=True)
class Sighting:
    """A line of the user's code touched a source."""

    source: Source
    site: Site | None
    what: str
    direct: bool = True
    """The user's code did it itself, rather than a library on its behalf."""
    pinned: bool = True
    value: str = ""
    """For a listing, the order that the file system gave. For a leftover, its path. For a library's entropy, the
    function that was given no seed and its parameter for one, as in `shuffle seed`."""
    callers: tuple[Site, ...] = ()
    """In a survey, the user's lines on the stack, outermost first. A survey also reports a sighting's second time."""


@dataclass(frozen=True)
class Wrote:
    """In a survey, a line of the user's code changed a file."""

    path: str
    site: Site | None


@dataclass(frozen=True)
class SeedUsed:
    """A seed that an edit has added was computed."""

    site: Site | None
    value: str


@dataclass(frozen=True)
class GpuHazard:
    """The step holds ops that the framework documents as nondeterministic on a GPU."""

    ops: list[str]


@dataclass(frozen=True)
class OpPinned:
    op: str


@dataclass(frozen=True)
class NoCpuKernel:
    """An op that `pin` names, or one of its backward pass, has had to stay on its device."""

    pin: str
    op: str
    switched: bool
    """It ran under the determinism switch. Otherwise it has no deterministic form either."""


@dataclass(frozen=True)
class SideEffect:
    """The script did something that no journal can undo."""

    what: str
    site: Site | None


@dataclass(frozen=True)
class Spawned:
    """The script started another program. Stored records may hold this event, and nothing reads it."""

    words: list[str]


@dataclass(frozen=True)
class OpTraced:
    stream: str
    op: str
    stage: Stage
    site: Site | None
    module: str | None
    inputs: str
    outputs: list[str]
    replays: int = 0
    distinct: int = 1
    """How many different results the replays gave on equal inputs."""
    auxiliary: bool = False
    """Only outputs after the first varied. Those are often scratch space."""
    switchable: bool = False
    """The replays agreed under the framework's determinism switch."""
    on_gpu: bool = False


@dataclass(frozen=True)
class ValueTraced:
    """The digest of the variables that a line names, just after it ran."""

    process: str
    site: Site
    digest: str


@dataclass(frozen=True)
class WrongOptimizer:
    """The script loaded the state of one kind of optimizer into another."""

    message: str
    site: Site | None


@dataclass(frozen=True)
class Saved:
    """After `steps` steps, the script wrote a file that may be part of a checkpoint."""

    path: str
    steps: int
    site: Site | None
    library: str = ""
    renamed_from: str | None = None
    stack: tuple[Site, ...] = ()


@dataclass(frozen=True)
class Loaded:
    """Before its first step, the script read a file that may be part of a checkpoint."""

    path: str
    site: Site | None


@dataclass(frozen=True)
class EpochBegan:
    """A pass over a loader began after `steps` steps."""

    steps: int
    loader: int
    site: Site | None = None
    """The user's line that began it. None where gradients are off, as in an evaluation."""


class Held(NamedTuple):
    """One piece of a run's state."""

    key: str
    role: StateRole
    name: str
    """The user's expression for it, after `function:` for a local one. Empty if no variable leads to it."""
    type_name: str
    entries: dict[str, str]
    """Each number, or `#` and a digest."""
    save: str
    load: str
    """Code, with the fields `name` and `saved`."""
    site: Site | None = None
    """Where it was built. For a generator, where training draws from it."""
    loaded_at: Site | None = None
    detail: str = ""
    """For a generator, a text that changes when it is seeded again."""
    saved_with: str | None = None
    """The key of the optimizer whose state dict holds this piece too."""


@dataclass(frozen=True)
class Holding:
    """The state with which a step opened."""

    stream: str
    steps: int
    pieces: list[Held]
    stack: tuple[Site, ...] = ()
    iterators: tuple[str, ...] = ()
    """The names of the script's iterators, whose state cannot be read."""
    backward_passes: int = 0
    """How many the step before took."""


@dataclass(frozen=True)
class Restored:
    """On its way to the first step, a generator passed through the state that it had at the checkpoint."""

    key: str


Event = (
    Entered | Problem | Training | Halted | Exited | Bystanders | NotFollowed | Passed
    | Sighting | Wrote | SeedUsed | GpuHazard | OpPinned | NoCpuKernel | SideEffect | Spawned | OpTraced | ValueTraced
    | WrongOptimizer | Saved | Loaded | EpochBegan | Holding | Restored | Trail
    | Fault | Blame | Replayed | MadeInWorker | Excused | ClockRead | GuardActed | Cleared | Screened | Unguardable
    | AuditEvent
)  # fmt: skip
_TYPES = {cls.__name__: cls for cls in Event.__args__}


def write_event(folder: Path, event: Event) -> None:
    fields = {field.name: getattr(event, field.name) for field in dataclasses.fields(event)}
    jsonlines.append(folder / EVENTS_FILE, {"event": type(event).__name__, **fields})


def parse_event(entry: dict[str, Any], *, checked: bool = False) -> Event:
    event: Event = typed.built(_TYPES[entry.pop("event")], entry, checked=checked)
    return event


def read_events(folder: Path, *, checked: bool = False) -> Iterator[Event]:
    path = folder / EVENTS_FILE
    try:
        if path.exists():
            yield from (parse_event(entry, checked=checked) for entry in jsonlines.read(path))
    except typed.MALFORMED as error:
        raise RecordError(f"{path} holds an event that cannot be read ({error!r}). Record the run again.") from error
