"""What a diagnosis concludes, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Verdict(str, Enum):
    IDENTICAL = "identical"
    DIVERGED = "diverged"
    FINITE = "finite"
    NON_FINITE = "non-finite"
    ALIGNED = "aligned"
    CLEAN = "clean"
    FAULTY = "faulty"
    INCONCLUSIVE = "inconclusive"


class Kind(str, Enum):
    UNSEEDED_RNG = "unseeded-rng"
    HASH_ORDER = "hash-order"
    FILE_ORDER = "file-order"
    CLOCK = "clock"
    UNINITIALIZED_MEMORY = "uninitialized-memory"
    NONDETERMINISTIC_KERNEL = "nondeterministic-kernel"
    DATA_ORDER = "data-order"
    LEFTOVER_STATE = "leftover-state"
    ENVIRONMENT = "environment"
    UNKNOWN = "unknown"
    LOST_WEIGHTS = "lost-weights"
    LOST_BUFFERS = "lost-buffers"
    LOST_OPTIMIZER = "lost-optimizer"
    LOST_SCHEDULER = "lost-scheduler"
    LOST_RNG = "lost-rng"
    LOST_DATA_POSITION = "lost-data-position"
    LOST_SCALER = "lost-scaler"
    NON_FINITE = "non-finite"
    PORT_MISMATCH = "port-mismatch"
    SPLIT_MISMATCH = "split-mismatch"
    UNTRAINED_WEIGHTS = "untrained-weights"
    WRONG_GRADIENT = "wrong-gradient"
    IGNORED_SETTING = "ignored-setting"
    WRONG_MODE = "wrong-mode"
    REPLICA_DRIFT = "replica-drift"
    REPEATED_DATA = "repeated-data"
    DATA_LEAK = "data-leak"
    SAMPLE_MIXING = "sample-mixing"
    WRONG_LOSS = "wrong-loss"
    FAILED_LOAD = "failed-load"


AUDIT_KINDS = (
    Kind.UNTRAINED_WEIGHTS, Kind.WRONG_GRADIENT, Kind.IGNORED_SETTING, Kind.WRONG_MODE, Kind.REPLICA_DRIFT,
    Kind.REPEATED_DATA, Kind.DATA_LEAK, Kind.SAMPLE_MIXING, Kind.WRONG_LOSS, Kind.FAILED_LOAD,
)  # fmt: skip


class Stage(str, Enum):
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"
    EVALUATION = "evaluation"
    SAVE = "save"


@dataclass(frozen=True)
class Finding:
    """One independent cause."""

    kind: Kind
    message: str
    fix: str
    confirmed: bool = False
    """The runs agreed with every cause pinned, and differed with this one released. For lost state: the resumed run
    agreed with all of it put back, and differed with this left out. For an overflow: a traced rerun took the same path
    to the same fault. For a port: the difference was measured, and lies above what rounding explains. For an audit:
    the mistake was measured."""
    evidence: str = ""
    """The experiments behind `confirmed`, or why there are none."""
    step: int | None = None
    """The first step that this cause alone changes."""
    stage: Stage | None = None
    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    code: str | None = None
    """The text of that line."""
    workaround: str | None = None
    """A command that makes the unchanged script repeat, as far as this cause goes; or train through an overflow."""
    details: tuple[str, ...] = ()
    """For an overflow: the op's inputs, the norms of the steps before, what was saved, or the Python stack."""
    rows: tuple[int, ...] = ()
    """For an overflow: the rows of the batch in which it arose."""
    ref_file: str | None = None
    ref_line: int | None = None
    ref_code: str | None = None
    """For a port: the reference's line that stands beside the port's, which is `file` and `line`."""
    fix_verified: bool = False
    """An experiment showed that the fix, as worded, cures the fault."""
    fix_evidence: str = ""
    """How the fix was tried, or that it was not."""
    diff: str | None = None
    """For a fix that was tried as an edit, the changed lines. It is for reading: `Diagnosis.patch` is for applying."""


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    summary: str
    """One sentence: what differed, how far the runs agreed, or why there is no conclusion."""
    steps: int = 0
    complete: bool = False
    """False where a run was stopped before its end."""
    first_step: int | None = None
    tensors: tuple[str, ...] = ()
    """The tensors that differ, or are not finite, at `first_step`."""
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    runs: int = 0
    """How many times the command was started."""
    folder: str | None = None
    evaluations: int = 0
    """How many calls of a model in evaluation or inference were compared or screened."""
    patch: str | None = None
    """The file to which the edits that cure all findings were written."""

    @property
    def exit_status(self) -> int:
        if self.verdict is Verdict.INCONCLUSIVE:
            return 2
        return 0 if self.verdict in (Verdict.IDENTICAL, Verdict.FINITE, Verdict.ALIGNED, Verdict.CLEAN) else 1
