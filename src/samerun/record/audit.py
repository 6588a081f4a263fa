"""The plan of `audit`, and what its probe reports."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from samerun.callsite import Site
from samerun.findings import Kind, Stage


@dataclass(frozen=True)
class AuditPlan:
    """Every check is always made."""


class Subject(str, Enum):
    """What some checks need, and not every run has."""

    OPTIMIZER = "an optimizer"
    SCHEDULER = "a scheduler"
    EVALUATION = "an evaluation"
    EPOCH = "a second shuffled epoch"
    RANKS = "several ranks"
    WORKERS = "loader workers"
    LOAD = "loaded weights"
    MIXING = "the independence of samples"
    NEXT_TOKEN = "a next-token model"


@dataclass(frozen=True)
class Examined:
    subject: Subject


@dataclass(frozen=True)
class Mistake:
    """What a check has found."""

    kind: Kind
    stage: Stage | None
    site: Site | None
    message: str
    """It states the measurement."""
    fix: str
    step: int | None = None
    module: str | None = None
    maybe_meant: bool = False
    """It becomes a note, and no finding."""
    by_experiment: bool = False


@dataclass(frozen=True)
class ReplicaLayout:
    """The weights that one optimizer of a rank updates."""

    rank: int
    optimizer: int
    """Optimizers are numbered in the order of their first updates."""
    names: list[str]
    sizes: list[int]
    wrapped: list[bool]
    """Whether a data-parallel wrapper holds the weight."""
    built_at: Site | None
    loaded_at: Site | None
    """Where this rank last loaded weights."""


@dataclass(frozen=True)
class ReplicaUpdate:
    """A rank's weights before an update, and what went into the update. Digests are cut to 32 bits."""

    rank: int
    optimizer: int
    step: int
    weights: list[int]
    gradients: list[int]
    rates: list[float]
    backward_at: Site | None
    update_at: Site | None


@dataclass(frozen=True)
class RankBatch:
    """The inputs and targets of one step of a rank."""

    rank: int
    step: int
    digests: list[int]
    varied: list[bool]
    """Whether the tensor holds so many different values that chance would not make two equal."""
    site: Site | None


@dataclass(frozen=True)
class TrainingLoader:
    dataset: str
    """Its class and length, which a worker knows too."""
    site: Site | None


@dataclass(frozen=True)
class StreamRows:
    """A batch that a worker has read from an iterable data set."""

    dataset: str
    epoch: str
    """Equal for the workers that were started together."""
    worker: int
    rows: list[int]
    varied: bool


@dataclass(frozen=True)
class FirstDraws:
    """A random generator that a process drew from while it read its first batch, or the second of a stream."""

    dataset: str
    rank: int | None
    worker: int | None
    samples: int
    """A digest of the batch's indices, or of a stream's rows."""
    generator: str
    states: str
    """Digests of the generator's state before and after."""
    is_stream: bool = False


AuditEvent = Examined | Mistake | ReplicaLayout | ReplicaUpdate | RankBatch | TrainingLoader | StreamRows | FirstDraws
