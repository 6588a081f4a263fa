"""What a page shows, as plain data. The templates know nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar, NamedTuple

from samerun.findings import Diagnosis, Finding
from samerun.report import text
from samerun.report.excerpts import Excerpt
from samerun.report.page.axes import Tick

_TENSORS_SHOWN = 12


class Tone(str, Enum):
    GOOD = "good"
    BAD = "bad"
    DOUBTFUL = "doubtful"
    PLAIN = "plain"


def tone_of(diagnosis: Diagnosis) -> Tone:
    return (Tone.GOOD, Tone.BAD, Tone.DOUBTFUL)[diagnosis.exit_status]


class Curve(NamedTuple):
    label: str
    steps: Sequence[int]
    """Rising."""
    values: Sequence[float]
    colour: int = 0


class ChartMark(NamedTuple):
    step: int
    label: str
    tone: Tone = Tone.BAD


class Events(NamedTuple):
    """The steps at which one kind of thing happened. They get a lane above the curves."""

    name: str
    steps: Sequence[int]
    tone: Tone


@dataclass(frozen=True)
class Chart:
    kind: ClassVar[str] = "chart"
    title: str
    curves: Sequence[Curve]
    marks: Sequence[ChartMark] = ()
    events: Sequence[Events] = ()
    level: tuple[str, float] | None = None
    """A named value to draw across, such as a baseline."""
    caption: str = ""
    half: bool = False
    """It shares its row where there is room."""


class Cell(NamedTuple):
    text: str
    tone: Tone = Tone.PLAIN
    stressed: str = ""
    """The end of the text, to which the eye should go."""
    bar: tuple[float, float | None] | None = None
    """A length and a mark beside it, both from 0 to 1."""


@dataclass(frozen=True)
class PageTable:
    kind: ClassVar[str] = "table"
    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    numbers: range = range(0)
    """The columns that hold them."""
    marked: int | None = None
    """The row that the verdict is about."""
    half: bool = False


class SpreadRow(NamedTuple):
    name: str
    cells: Sequence[str]
    """`same`, `unknown`, or what differs: `value`, `gradients`, `weights` or `both`."""
    since: str


@dataclass(frozen=True)
class Spread:
    kind: ClassVar[str] = "spread"
    title: str
    columns: Sequence[str]
    rows: Sequence[SpreadRow]
    caption: str


class Bar(NamedTuple):
    words: str
    height: float
    """From 0 to 1."""
    tone: Tone


@dataclass(frozen=True)
class Bars:
    kind: ClassVar[str] = "bars"
    title: str
    groups: Mapping[str, Sequence[Bar]]
    ticks: Sequence[Tick]
    level: tuple[str, float]
    """Its name, and its height."""
    caption: str


@dataclass(frozen=True)
class FactList:
    kind: ClassVar[str] = "facts"
    title: str
    pairs: Sequence[tuple[str, str]]


Figure = Chart | PageTable | Spread | Bars | FactList


@dataclass(frozen=True)
class PageSection:
    """One diagnosis, or the runs that were given together."""

    command: str
    name: str
    tone: Tone
    summary: str
    """Its first line is the headline."""
    tensors: str = ""
    facts: Sequence[tuple[str, str]] = ()
    commands: Sequence[tuple[str, str]] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    excerpts: Mapping[tuple[str, int], Excerpt] = field(default_factory=dict)
    """By file and blamed line."""

    @classmethod
    def of(cls, diagnosis: Diagnosis, command: str, name: str) -> PageSection:
        tensors = text.tensors(diagnosis, _TENSORS_SHOWN) if diagnosis.tensors else ""
        tone, summary = tone_of(diagnosis), diagnosis.summary
        return cls(command, name, tone, summary, tensors, findings=diagnosis.findings, notes=diagnosis.notes)
