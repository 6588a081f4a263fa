"""What `watch` asks of the probe, and what the probe finds out about values that are not finite."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from samerun.callsite import Site
from samerun.findings import Stage

WEIGHTS_FILE = "weights.safetensors"
STACK_FILES = "stack-*.txt"
"""What Python's fault handler writes as a process dies. The star stands for its role."""
FAULT_MARK = "non-finite"
"""Where a rerun is to resume, the first run makes this file as soon as any of its processes has met a fault."""


def batch_file(stream: str) -> str:
    return f"batch-{stream}.safetensors"


@dataclass(frozen=True)
class WatchPlan:
    watcher: int
    """The process that ends a run which has halted."""
    stop: bool = False
    """Halt at the first fault."""
    resumes: bool = False
    """A rerun will start from a checkpoint. So it must find the files as they were at the fault, not at the start."""
    first_run: str | None = None
    """In a rerun, the record whose clock readings it gets."""
    trace_from: int = 0
    expected: int = 0
    """The step at which the first run went wrong."""
    saves_weights: bool = False
    """The first run saw the fault only after the update, too late to save them."""
    in_evaluation: bool = False
    find_lines: bool = False
    """Also follow the script's variables, for values that no traced op makes."""
    trace_from_evaluation: int = 0
    """Before the first step, the tracing waits for so many evaluations."""
    cleared: list[str] = field(default_factory=list)
    """The doubtful tensors that an earlier rerun has shown to be harmless."""
    in_doubt: list[str] = field(default_factory=list)
    """The doubtful tensors that this rerun is to judge. It halts once all are cleared."""


class Symptom(str, Enum):
    """Where harm showed. Within a step, the order is that in which one leads to the next."""

    LOSS = "loss"
    CRASH = "crash"
    GRADIENTS = "gradients"
    STATISTICS = "statistics"
    WEIGHTS = "weights"
    STATE = "optimizer state"
    KEPT = "kept model"
    """A model that no optimizer updates, such as a moving average."""
    SAVED = "saved"
    EVALUATION = "evaluation"

    @property
    def follows_update(self) -> bool:
        """It shows too late to save the weights from before the step's update."""
        return self.lasts and self is not Symptom.STATISTICS

    @property
    def lasts(self) -> bool:
        """The value stays where it is, so it may be seen some steps after it was made."""
        return self not in (Symptom.LOSS, Symptom.CRASH, Symptom.GRADIENTS, Symptom.EVALUATION)


class TensorStats(NamedTuple):
    """What a floating-point tensor holds."""

    dtype: str
    shape: tuple[int, ...]
    low: float | None
    high: float | None
    """The least and the greatest finite value."""
    zeros: int = 0
    nan: int = 0
    plus_inf: int = 0
    minus_inf: int = 0

    @property
    def infinite(self) -> int:
        return self.plus_inf + self.minus_inf

    @property
    def finite(self) -> bool:
        return not (self.nan or self.plus_inf or self.minus_inf)

    @property
    def is_additive_mask(self) -> bool:
        return not (self.nan or self.plus_inf or self.low or self.high)


@dataclass(frozen=True)
class Fault:
    """The first harm that a process saw."""

    stream: str
    symptom: Symptom
    step: int
    since: int
    seen: int
    """The harm was done in a step from `since` to `seen`. Large weights are not screened at every step."""
    names: list[str]
    site: Site | None
    """Where the script was when it showed."""
    has_nan: bool = True
    in_batch: bool = False
    """The batch held values that are not finite, which may be harmless."""
    dropped: bool = False
    """The script made no update from it."""
    skips: int = 0
    """How many updates in a row a gradient scaler had skipped."""
    seconds: float = 0.0
    """Since the process began."""
    doubtful: bool = False
    """The value may be harmless, as a mask or a metric of no samples is. Only a traced rerun can tell."""
    evaluation: int | None = None
    """How many evaluations came before the one that showed it."""
    saved_at: int | None = None
    """How many steps had ended when this process last saved a model."""

    def describe_doubt(self) -> str:
        when = "before any step" if self.before_training else f"at step {self.step}"
        what = (
            "is NaN, which may be a metric of no samples" if self.has_nan else "holds infinities, which may be a mask"
        )
        return f"{when}, {self.names[0]} {what}"

    @property
    def before_training(self) -> bool:
        """It showed outside any step, and before the first."""
        return self.seen == 0 and self.symptom in (Symptom.EVALUATION, Symptom.KEPT, Symptom.SAVED)

    def describe(self) -> str:
        value = "NaN" if self.has_nan else "infinite"
        where = "" if self.stream == "main" else f" in {self.stream}"
        if self.before_training:
            number = "an evaluation" if self.evaluation is None else f"evaluation {self.evaluation}"
            source = {Symptom.SAVED: "a save holds", Symptom.KEPT: "a model holds"}.get(self.symptom, f"{number} gives")
            return f"non-finite before any step{where}: {source} {value} values"
        what = {
            Symptom.LOSS: f"the loss is {value}",
            Symptom.CRASH: "the script failed on a NaN",
            Symptom.GRADIENTS: f"the loss is finite, the gradients are {value}",
            Symptom.STATISTICS: f"a running statistic or average has become {value}",
            Symptom.WEIGHTS: f"the updated weights are {value}",
            Symptom.STATE: f"the optimizer's state has become {value}",
            Symptom.KEPT: f"a model or moving average that no optimizer updates holds {value} values",
            Symptom.SAVED: f"the training is finite, but what is saved after this step holds {value} values",
            Symptom.EVALUATION: f"the training is finite, but the evaluation after this step gives {value} values",
        }[self.symptom]
        return f"non-finite at step {self.step}{where}: {what}"


def in_order(faults: Iterable[Fault]) -> list[Fault]:
    """Ranks share their gradients, so the earliest part of the earliest step is where it began."""
    order = list(Symptom)

    def when(fault: Fault) -> tuple[bool, int, int, str]:
        return fault.symptom is Symptom.EVALUATION, fault.step, order.index(fault.symptom), fault.stream

    return sorted(faults, key=when)


def first_fault(faults: Iterable[Fault]) -> Fault | None:
    """The first that is certain."""
    return next((fault for fault in in_order(faults) if not fault.doubtful), None)


@dataclass(frozen=True)
class Cleared:
    """A rerun has traced the doubtful values in these tensors to a harmless origin."""

    names: list[str]
    site: Site | None
    is_constant: bool
    """Otherwise the value is a ratio or a mean over no samples."""


@dataclass(frozen=True)
class Screened:
    """What a process has screened besides its steps."""

    evaluations: int
    saves: int
    kept_models: int


@dataclass(frozen=True)
class Blame:
    """Where the value that did the harm came from."""

    stream: str
    step: int
    stage: Stage
    op: str | None
    """For a backward op, its forward one."""
    site: Site | None
    module: str | None
    operands: list[TensorStats]
    result: TensorStats
    constants: list[float]
    """The op's arguments that are plain numbers and not finite."""
    rows: list[int]
    made: bool
    """False if the op only was the first to read the value."""
    discarded: bool = False
    """A forward op made it, and only the backward pass used it."""
    line_found: bool = False
    """`site` is where a variable first held it."""
    holder: str | None = None
    """The weight or buffer that held it from the start."""
    masked: bool = False
    mask_site: Site | None = None
    """The op turned an infinite constant, which was made there, into harm."""
    settings: str = ""
    """Of the optimizer, for an op within its `step`."""
    hand_written: bool = False
    """The op is part of a `backward` or a hook that the user wrote, so it is no other op's gradient."""
    forward_finite: bool = True
    """For a gradient: the result of its forward op was finite."""
    untraced: bool = False
    """Code that cannot be traced wrote the value during the forward pass."""

    @property
    def is_gradient(self) -> bool:
        return self.stage is Stage.BACKWARD and not (self.hand_written or self.discarded)


class Outcome(str, Enum):
    TRANSIENT = "transient"
    """The replay was finite, though all that the step could read was as it had been."""
    FINITE = "finite"
    """The replay was finite, but something may have been different in it."""
    FAILED = "failed"


@dataclass(frozen=True)
class Replayed:
    """The first run has computed the faulty step again, and has found nothing to blame."""

    stream: str
    outcome: Outcome
    reason: str = ""
    """Why it failed."""


@dataclass(frozen=True)
class MadeInWorker:
    """In a loader's worker process, the user's code gave a library a value that is not finite, and made at `site`."""

    site: Site


class Excuse(str, Enum):
    CLEANED = "cleaned"
    """The script made the gradients finite before the update."""
    ONLY_READ = "only-read"
    """It read a NaN that is no training loss, such as a metric."""
    SAVED_NUMBER = "saved-number"
    """It saved a single NaN that belongs to no model or optimizer."""


@dataclass(frozen=True)
class Excused:
    excuse: Excuse
    step: int
    site: Site | None


@dataclass(frozen=True)
class ClockRead:
    process: str
    site: Site
    clock: str
    value: float


@dataclass(frozen=True)
class Unguardable:
    """The script makes its updates in a way that the guard cannot stop, so `watch` does not suggest the guard."""

    what: str


@dataclass(frozen=True)
class GuardActed:
    stream: str
    step: int
    action: str
    """A value of the guard's `Action`, or empty where an optimizer cannot be guarded."""
    message: str
