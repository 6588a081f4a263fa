"""What a run that followed the reference has measured."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from samerun.record.align.measures import Measure
from samerun.record.align.steps import AlignStep, Batch, Rows, Weight


class WeightPiece(NamedTuple):
    """Some rows of a reference's weight, and where they go in the port's."""

    ref: int
    ref_rows: Rows
    ref_transposed: bool
    rows: Rows


class Ambiguity(NamedTuple):
    """A choice among the reference's weights that are used alike. Those that compete share a `group`."""

    key: str
    options: int
    weight: int
    group: int


class InitialWeight(NamedTuple):
    """A weight as the port's own script made it, against the reference's."""

    deviation: float
    ref_deviation: float
    equal: bool


class Miss(NamedTuple):
    """A measure beyond its tolerance."""

    measure: Measure
    weight: int | None = None
    ratio: float | None = None
    """If the port's values are the reference's times one number, that number."""


@dataclass
class Outcome:
    steps: int = 0
    """How many were compared to their end."""
    went_on: bool = False
    """The port had more steps than the reference."""
    step: AlignStep | None = None
    """The step that exceeded a tolerance, or else the first."""
    ref_step: AlignStep | None = None
    first: tuple[AlignStep, AlignStep] | None = None
    """The first step, and the reference's."""
    misses: list[Miss] = field(default_factory=list)
    measures: dict[tuple[str, str], Measure] = field(default_factory=dict)
    losses: list[float | None] = field(default_factory=list)
    ref_losses: list[float | None] = field(default_factory=list)
    pieces: dict[int, list[WeightPiece]] = field(default_factory=dict)
    pairs: dict[str, str] = field(default_factory=dict)
    ambiguities: list[Ambiguity] = field(default_factory=list)
    unpaired: dict[int, Weight] = field(default_factory=dict)
    """The port's weights with a true gradient and no counterpart."""
    ref_unpaired: dict[int, Weight] = field(default_factory=dict)
    starts: dict[str, InitialWeight] = field(default_factory=dict)
    clipped: tuple[int, int, float, float] | None = None
    """The first step and weight at which the update rules got different gradients, with the two norms."""
    corrected: set[str] = field(default_factory=set)
    """The declared equivalences that were needed."""
    without_gradient: set[str] = field(default_factory=set)
    non_finite: int | None = None
    """The first step at which the reference's loss or gradients were not finite."""
    batches: list[tuple[Batch, Batch]] = field(default_factory=list)
    """The port's own, each with the reference's."""
    noise: dict[tuple[str, int], float] = field(default_factory=dict)
    """From the twin: the largest error of each kind and weight, against its size."""
