"""One side's step as plain data: the ops that led to its loss, and how its optimizer treated each parameter."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from samerun.callsite import Site
from samerun.record.align.measures import Measure
from samerun.record.align.sketches import Sketch

Rows = tuple[int, int]


class WeightRole(IntEnum):
    """How an op uses a weight, in the order in which a layer applies them."""

    MATRIX = 0
    KERNEL = 1
    TABLE = 2
    SCALE = 3
    SHIFT = 4
    MEAN = 5
    VARIANCE = 6
    OTHER = 7


class StoredArray(NamedTuple):
    """Where an array lies in a file."""

    offset: int
    dtype: str
    shape: tuple[int, ...]
    scale: float


@dataclass(frozen=True)
class Weight:
    """A parameter, or a running statistic."""

    number: int
    name: str
    shape: tuple[int, ...]
    trainable: bool
    statistic: bool
    built: Site | None
    frozen: Site | None = None

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]


@dataclass(frozen=True)
class WeightUse:
    weight: int
    role: WeightRole
    transposed: bool
    """It is stored [in, out]."""
    rows: Rows
    """The elements that are used, counted as if it were stored [out, in]."""
    given: Sketch | None
    """What it is applied to."""
    after: tuple[int, Rows] | None
    """The weight that was applied just before, as a matrix is before its bias."""
    learning: bool
    """Gradients were being recorded."""


class Edge(NamedTuple):
    node: int
    live: bool
    """A gradient flows back along it."""


@dataclass(eq=False)
class Node:
    """A tensor, and the op that made it. One that came from outside has no inputs."""

    number: int
    op: str
    sketch: Sketch
    site: Site | None
    inputs: list[Edge] = field(default_factory=list)
    uses: list[WeightUse] = field(default_factory=list)
    learned: bool = False
    """It depends on a weight."""
    moves: bool = False
    """The op only copies or rearranges."""
    settings: str = ""
    module: str | None = None
    """None outside any module, and empty for a whole model."""
    layer: str = ""
    """A library's module that ran the op, as it describes itself."""
    built: Site | None = None
    """Where that module was built."""
    enclosed: bool = False
    """A library's module called that module, so the op's own line says little about it."""
    stack: tuple[Site, ...] = ()
    """The user's lines that led to it, the outermost first."""
    momentum: float = 0.0
    entered: Site | None = None
    """The line that hands this tensor to the model or the loss as part of the batch."""
    output: StoredArray | None = None
    error: float | None = None
    """For a layer of the port, its largest difference from the reference's, against their size."""
    differs: bool = False
    measure: Measure | None = None
    counterpart: int | None = None


@dataclass(frozen=True)
class RateSchedule:
    name: str
    built: Site | None
    count: int
    stepped: Site | None


@dataclass(frozen=True)
class UpdateRule:
    """What an optimizer is set to do to one parameter."""

    optimizer: str
    rate: float
    decay: float
    decoupled: bool
    settings: dict[str, float]
    built: Site | None = None
    factor: float = 1.0
    """By which the parameter's group multiplies the optimizer's rate."""
    schedule: RateSchedule | None = None
    clipper: str = ""
    clipper_built: Site | None = None
    sparse: bool = False
    """The gradient lists only the rows that were looked up."""


class DropoutCall(NamedTuple):
    setting: str
    """Its rate, and its kind if that is not the plain one."""
    site: Site | None


class Batch(NamedTuple):
    """A tensor that came from the data."""

    step: int
    values: StoredArray
    site: Site | None
    mask: bool


@dataclass
class AlignStep:
    index: int
    framework: str
    nodes: dict[int, Node] = field(default_factory=dict)
    losses: list[int] = field(default_factory=list)
    passes: int = 0
    loss: float | None = None
    epsilon: float = 0.0
    """Of the coarsest floating-point type that it used."""
    weights: dict[int, Weight] = field(default_factory=dict)
    """The weights that have been used so far."""
    idle: list[Weight] = field(default_factory=list)
    """The weights that the script has built and not yet used."""
    carried: bool = False
    """The gradients were not zero when its first backward pass began."""
    update_rules: dict[int, UpdateRule] = field(default_factory=dict)
    applied: dict[int, float] = field(default_factory=dict)
    """The norm of each gradient as the update rule got it."""
    without_gradient: set[int] = field(default_factory=set)
    """The weights whose gradient was None at the update."""
    wrote: bool = False
    """The script changed weights by hand after the update."""
    calls: dict[str, Site] = field(default_factory=dict)
    """The latest line that did a `backward`, `clear`, `clip`, `load`, `rate`, `schedule`, `step` or `write`."""
    dropouts: list[DropoutCall] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    initial: dict[int, StoredArray] = field(default_factory=dict)
    gradients: dict[int, StoredArray] = field(default_factory=dict)
    after: dict[int, StoredArray] = field(default_factory=dict)
    buffers: dict[str, StoredArray] = field(default_factory=dict)
    """Other state of the models that it changed."""
