"""The plan: what the probe is to do inside the user's process."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from samerun import __version__
from samerun.callsite import Site
from samerun.record.overflows import Watching
from samerun.record.porting.plan import Aligning
from samerun.record.resuming import Resuming

PLAN_FILE = "plan.json"
PLAN_VARIABLE = "SAMERUN_PLAN"
"""Holds the path of the plan, which lies in the run's folder. Its presence starts the probe."""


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


GLOBAL_GENERATORS = (Source.PYTHON_RNG, Source.NUMPY_RNG, Source.TORCH_RNG, Source.PADDLE_RNG)


NOWHERE = Site("", 0)
"""Stands for the calls that have none of the user's code on the stack, as in a spawned worker of a library."""


class Suspect(NamedTuple):
    """A source at one line of the user's code, or everywhere if `site` is None."""

    source: Source
    site: Site | None = None


@dataclass(frozen=True)
class Plan:
    version: str = __version__
    launcher: int | None = None
    """In a diagnosis, the supervisor, whose death ends this run. None for the user's real training."""
    limit: int | None = None
    """Stop after this many steps."""
    against: str | None = None
    """Stop at the first step that differs from the record in this folder."""
    journal: str | None = None
    """Save each file here before its first change."""
    ignored: tuple[str, ...] = ()
    """samerun's own folders, which are not journalled."""
    leftovers: tuple[str, ...] = ()
    """Files that an earlier run wrote. Report the lines that read them."""

    experiment: bool = False
    """The run's results are thrown away, so a pin may change what the script means."""
    files_unread: bool = False
    """Nothing will read the files that it leaves."""
    pauses: bool = False
    """Hold up threads and worker processes for moments, so that a race between them shows."""
    pins: tuple[Source, ...] = ()
    pinned_ops: tuple[str, ...] = ()
    seed: int = 0
    clock_origin: float = 0.0
    stopwatch_origin: float = 0.0
    """Where the pinned `time.time` and `time.monotonic` start."""
    released: tuple[Suspect, ...] = ()
    """Exceptions to `pins`. These get other values, chosen by `variant`."""
    variant: int = 1
    draws: tuple[Suspect, ...] = ()
    """Lines that get a stream of their own from a released global generator, so that one can be changed alone."""

    survey: bool = False
    """Follow the user's code line by line, to see where the unseeded global generators are drawn from."""
    trace_step: int | None = None
    trace_ops: bool = False
    replay_ops: bool = True
    trace_values: bool = False

    resuming: Resuming | None = None
    watching: Watching | None = None
    aligning: Aligning | None = None
    guard: bool = False

    def releases(self, source: Source, site: Site | None = None) -> bool:
        return Suspect(source) in self.released or Suspect(source, site or NOWHERE) in self.released

    def holds(self, source: Source, site: Site | None = None) -> bool:
        return source in self.pins and not self.releases(source, site)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Plan:
        fields: dict[str, Any] = json.loads(text)
        fields["pins"] = map(Source, fields["pins"])
        for name in ("released", "draws"):
            fields[name] = [Suspect(Source(source), site and Site(*site)) for source, site in fields[name]]
        for name in ("pins", "released", "draws", "ignored", "leftovers", "pinned_ops"):
            fields[name] = tuple(fields[name])
        if resuming := fields.get("resuming"):
            lists = {name: tuple(resuming[name]) for name in ("put_back", "left_out")}
            fields["resuming"] = Resuming(**resuming | lists)
        if watching := fields.get("watching"):
            fields["watching"] = Watching(**watching)
        if aligning := fields.get("aligning"):
            fields["aligning"] = Aligning(**aligning)
        return cls(**fields)
