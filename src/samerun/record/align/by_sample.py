"""What a run leaves for a comparison by sample: for each step and process, the calls of its models and its update."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy

from samerun.callsite import Site, Stack
from samerun.record.align.sketches import Array
from samerun.record.align.step_files import Arrays, dump, load
from samerun.record.align.steps import StoredArray, UpdateRule

BINS = 509
"""A prime, so that the rows of a matrix do not fall into the same bins."""


class Summary(NamedTuple):
    """The part of a tensor that one rank holds, added up into a few bins by the elements' places in the whole tensor.

    So the summaries of a tensor's shards add up to that of the whole, and a tensor times a number has its summary
    times that number.
    """

    shape: tuple[int, ...]
    first: int | None
    """Where the shard begins. None for a whole tensor."""
    bins: bytes
    spread: float

    @property
    def values(self) -> Array:
        return numpy.frombuffer(self.bins)


def joined(summaries: Iterable[Summary]) -> Array:
    """The summary of a whole tensor, from the first rank that holds each part of it."""
    parts: dict[int | None, Array] = {}
    for summary in summaries:
        parts.setdefault(summary.first, summary.values)
    return parts[None] if None in parts else numpy.sum(list(parts.values()), axis=0)


class StoredShard(NamedTuple):
    shape: tuple[int, ...]
    places: slice | StoredArray
    """In the flattened tensor."""
    values: StoredArray


class Deviation(NamedTuple):
    """Of the part that one rank holds from the same part of the reference's. All are sums of squares."""

    first: int | None
    error: float
    ref: float
    change: float = 0.0
    """For a new weight, how far the reference's update has moved it."""
    lost: float = 0.0
    """The part of `change` in elements that did not move here."""


@dataclass
class ModelState:
    """A model as it was called or exported."""

    weights: dict[str, Summary]
    training: dict[str, bool]
    settings: dict[str, str]
    """How each layer describes itself."""
    built: dict[str, Site | None]
    loaded: Stack
    exported: Stack = ()


@dataclass
class Call:
    """An outermost call of a model, or a run of an exported one."""

    model: str
    stack: Stack
    inputs: dict[str, StoredArray]
    passes: int = 0
    """How many backward passes of the step came before it."""
    learning: bool = False
    """The model was in training mode, and gradients were recorded."""
    computed: bool = False
    """Its inputs come from another model."""
    outputs: dict[str, StoredArray] = field(default_factory=dict)
    slopes: dict[str, StoredArray] = field(default_factory=dict)
    """The gradient of the loss with respect to each output."""
    dropouts: dict[str, Stack] = field(default_factory=dict)
    """Those that were in force, by their rate and kind."""
    state: ModelState | None = None
    """Kept for the first call of each model in a step, in each mode."""
    is_export: bool = False
    in_parts: bool = False
    """It stands for the calls of a model's parts, so what the script does between and after those is not seen."""
    bypasses_wrapper: bool = False
    """The model has a data-parallel wrapper, and was called without it."""


class BackwardPass(NamedTuple):
    stack: Stack
    loss: float | None


class Clipping(NamedTuple):
    stack: Stack
    limit: float
    gradients: dict[str, Summary]
    """As the call found them."""


@dataclass
class WeightUpdate:
    rules: dict[str, UpdateRule] = field(default_factory=dict)
    gradients: dict[str, Summary] = field(default_factory=dict)
    """As the optimizer got them. A weight without a gradient has no entry."""
    skipped: bool = False
    stored_gradients: dict[str, StoredShard] = field(default_factory=dict)
    stored_weights: dict[str, StoredShard] = field(default_factory=dict)
    """Only the reference stores these two."""
    gradient_deviations: dict[str, Deviation] = field(default_factory=dict)
    weight_deviations: dict[str, Deviation] = field(default_factory=dict)
    """Only a run that follows the reference measures these two."""
    weight_epsilon: float = 0.0


@dataclass
class Start:
    """The models as training found them."""

    weights: dict[str, Summary]
    trained: list[str]
    aliases: dict[str, str]
    """The further names of tied weights."""
    built: dict[str, Site | None]
    stored: dict[str, StoredShard] = field(default_factory=dict)
    copied: list[str] = field(default_factory=list)
    loaded: set[str] = field(default_factory=set)
    """The weights whose values come from a state dict or from what the script has saved, and are no mere copies."""
    late: bool = False
    """A forward pass had run unseen, within a compiled function."""


@dataclass
class RankStep:
    """What one process did up to an update. The last one of a run has no update."""

    index: int
    rank: int = 0
    framework: str = ""
    arrays: str = ""
    """The name of the file that holds its arrays."""
    start: Start | None = None
    state: dict[str, Summary] = field(default_factory=dict)
    """All weights and buffers as the step before has left them."""
    buffers: set[str] = field(default_factory=set)
    calls: list[Call] = field(default_factory=list)
    saves: list[dict[str, Summary]] = field(default_factory=list)
    """The weights in each thing that it saved."""
    cut_short: bool = False
    """Not all of its calls were recorded."""
    passes: list[BackwardPass] = field(default_factory=list)
    clippings: list[Clipping] = field(default_factory=list)
    update: WeightUpdate | None = None
    recomputed_dropout: bool = False
    redrawn_dropout: Stack | None = None
    """A dropout that drew another mask in the backward pass than it had in the forward pass."""
    epsilon: float = 0.0
    """Of the coarsest floating-point type that the run has used so far."""
    lines: dict[str, Stack] = field(default_factory=dict)
    """The latest line of the run that did each of the things that `Line` lists."""
    optimizers: int = 0
    by_engine: bool = False
    """An engine such as DeepSpeed keeps the gradients out of sight until it updates."""
    shuffle_seed: int | None = None
    """Of the sampler that deals the samples out to the ranks."""
    epochs: int = 0
    """How many passes over a loader the run has begun so far."""


class Line:
    """Keys of `RankStep.lines`."""

    AUTOCAST = "autocast"
    CLEAR = "clear"
    CLIP = "clip"
    COMPILE = "compile"
    EVAL = "eval"
    GATHER = "gather"
    """Between a forward and a backward pass."""
    LOAD = "load"
    LOADER = "loader"
    RANDOM_SAMPLER = "random sampler"
    RANK_SAMPLER = "rank sampler"
    SAVE = "save"
    STEP = "step"
    STREAM_WORKERS = "stream workers"
    """Builds a loader in which several workers read an iterable data set."""
    TRAINING_LOADER = "training loader"
    """Builds the loader whose pass began last before the first backward pass. `LOADER` may be an evaluation's."""


@dataclass
class TracedOp:
    name: str
    """Empty for an input of a model."""
    stack: Stack
    parents: list[int]
    shape: tuple[int, ...]
    call: int
    """The number of the latest call of a model."""
    module: str = ""
    built: Site | None = None
    """Where a library's layer that ran the op was built."""
    values: StoredArray | None = None
    """Kept for what depends on a model's inputs, and for random draws."""
    weights: list[str] = field(default_factory=list)
    learning: bool = True
    by_library: bool = False
    """A library other than the framework ran it, as a trainer divides the loss."""
    draws: bool = False
    is_mask: bool = False
    """Its result is true or false for each element, or is drawn as 0 or 1."""
    batch_statistics: bool = False
    epsilon: float = 0.0


class GradientChange(NamedTuple):
    """A backward pass, or one of the user's lines, has changed the gradients."""

    stack: Stack
    passes: int
    """How many backward passes had ended."""
    lines: int
    """How many of the user's lines had run since the last pass. 0 for the pass itself."""
    whole: bytes
    sharded: bytes
    """The summaries of all gradients added up: of the whole ones, and of the shards."""


@dataclass
class Trace:
    """One step of one process, op by op and line by line."""

    rank: int = 0
    arrays: str = ""
    ops: list[TracedOp] = field(default_factory=list)
    losses: list[int] = field(default_factory=list)
    carried: bool = False
    """The gradients were not zero when its first backward pass began."""
    changes: list[GradientChange] = field(default_factory=list)
    raw: dict[str, Summary] = field(default_factory=dict)
    """The gradients as the last backward pass left them."""
    writes: list[Stack] = field(default_factory=list)
    """The lines that changed the tensor that the plan names."""


class Tape:
    """The folder in which the processes of one run leave their steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def arrays(self, name: str) -> Arrays:
        return Arrays(self.folder / name)

    def write(self, step: RankStep, process: str) -> None:
        dump(step, self.folder / f"{step.index}-{process}.step")

    def read(self, index: int) -> list[RankStep]:
        """By rank. Of the processes of one rank, one that trains comes first."""
        steps: list[RankStep] = [load(path) for path in sorted(self.folder.glob(f"{index}-*.step"))]
        return sorted(steps, key=lambda step: (step.rank, not step.passes and step.update is None))

    def write_trace(self, trace: Trace, process: str) -> None:
        dump(trace, self.folder / f"{process}.trace")

    def traces(self) -> dict[int, Trace]:
        """By rank."""
        traces: list[Trace] = [load(path) for path in self.folder.glob("*.trace")]
        return {trace.rank: trace for trace in sorted(traces, key=lambda each: (each.rank, len(each.ops)))}

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.arrays"))
