"""Which state a resumed run lacks, and which of it goes missing together."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum

from samerun.findings import Kind
from samerun.record.events import Held, Holding
from samerun.record.plan import GLOBAL_GENERATORS, Source
from samerun.record.resume import ABSENT, StateRole
from samerun.record.run import Run


@dataclass(frozen=True)
class LostPiece:
    """A piece of state that differs between the resumed run's first step and the same step of the unbroken run."""

    fresh: Held | None
    """In the unbroken run, as step 0 opened."""
    wanted: Held
    found: Held

    @property
    def key(self) -> str:
        return self.wanted.key

    @property
    def role(self) -> StateRole:
        return self.wanted.role

    @property
    def global_generator(self) -> Source | None:
        """The global generator that this piece is the state of, if any."""
        return next((source for source in GLOBAL_GENERATORS if source.value == self.key), None)

    @property
    def entries(self) -> list[str]:
        ours, theirs = self.wanted.entries, self.found.entries
        return [name for name in ours | theirs if ours.get(name, ABSENT) != theirs.get(name, ABSENT)]

    @property
    def moves(self) -> bool:
        """Whether training has changed the piece."""
        return self.fresh is None or self.fresh.entries != self.wanted.entries

    @property
    def reseeded(self) -> bool:
        return self.fresh is None or self.fresh.detail != self.wanted.detail

    @property
    def is_fresh(self) -> bool:
        """Whether the differing entries are back at their values from before training."""
        fresh = self.fresh
        return fresh is not None and all(fresh.entries.get(key) == self.found.entries.get(key) for key in self.entries)


def _held(run: Run, steps: int) -> dict[tuple[str, str], Held]:
    latest = {each.stream: each for each in run.events(Holding) if each.steps == steps}
    return {(stream, held.key): held for stream in sorted(latest) for held in latest[stream].pieces}


def opening(run: Run, steps: int) -> Holding | None:
    return next((each for each in reversed(run.events(Holding)) if each.steps == steps), None)


def between(unbroken: Run, start: int, resumed: Run, twin: Run | None = None) -> list[LostPiece]:
    """The state that the resumed run lacks. A piece that several ranks lack is listed once, for the first.

    `twin` is another unbroken run. A variable in which even those two differ, such as a timer, is not lost.
    """
    fresh, found, again = _held(unbroken, 0), _held(resumed, 0), _held(twin, start) if twin else {}
    lost: dict[str, LostPiece] = {}
    for place, wanted in _held(unbroken, start).items():
        varies = wanted.role is StateRole.VARIABLE and again.get(place, wanted).entries != wanted.entries
        if place in found and found[place].entries != wanted.entries and not varies:
            lost.setdefault(wanted.key, LostPiece(fresh.get(place), wanted, found[place]))
    return list(lost.values())


class Remedy(Enum):
    """What is tried when putting back the framework's own state is not enough."""

    BATCHES = "the batches"
    RATES = "the learning rates"
    VARIABLES = "the script's own variables"


@dataclass
class StateLoss:
    """The lost pieces that one change to the script would restore."""

    kind: Kind
    pieces: list[LostPiece]
    batches: bool = False
    rates: bool = False


def _of(lost: Sequence[LostPiece], role: StateRole) -> list[LostPiece]:
    return [piece for piece in lost if piece.role is role]


def _of_models(lost: Sequence[LostPiece]) -> list[StateLoss]:
    models = {
        piece.key.partition(" ")[2]: StateLoss(Kind.LOST_WEIGHTS, [piece]) for piece in _of(lost, StateRole.WEIGHTS)
    }
    for piece in _of(lost, StateRole.BUFFERS):  # the load that misses a model's weights misses its buffers too
        models.setdefault(piece.key.partition(" ")[2], StateLoss(Kind.LOST_BUFFERS, [])).pieces.append(piece)
    return list(models.values())


def _of_updates(
    lost: Sequence[LostPiece], position: StateLoss | None, *, rates: bool, has_scheduler: bool
) -> list[StateLoss]:
    """A learning rate is the effect of a scheduler, of a load into the optimizer, or of a count of steps."""
    optimizers = {piece.key: StateLoss(Kind.LOST_OPTIMIZER, [piece]) for piece in _of(lost, StateRole.OPTIMIZER)}
    schedule = StateLoss(Kind.LOST_SCHEDULER, [])
    unloaded = {key: loss for key, loss in optimizers.items() if loss.pieces[0].found.loaded_at is None}
    for piece in _of(lost, StateRole.SCHEDULER):
        unloaded.get(piece.wanted.saved_with or "", schedule).pieces.append(piece)
    scheduled = schedule if schedule.pieces or position is None else position
    for piece in _of(lost, StateRole.SETTINGS):
        carrier = piece.wanted.saved_with or ""
        if carrier and has_scheduler and not schedule.pieces and piece.found.loaded_at is None:
            unloaded[carrier] = optimizers.setdefault(carrier, StateLoss(Kind.LOST_OPTIMIZER, []))
        unloaded.get(carrier, scheduled).pieces.append(piece)
    scheduled.rates = rates
    return [*optimizers.values(), *([schedule] if schedule.pieces or schedule.rates else [])]


def is_number(piece: LostPiece) -> bool:
    return piece.wanted.entries[""][0] != "#" and piece.wanted.entries[""] not in ("True", "False")


def variables(lost: Sequence[LostPiece]) -> list[LostPiece]:
    return [piece for piece in _of(lost, StateRole.VARIABLE) if piece.moves]


def is_mode(piece: LostPiece) -> bool:
    return piece.key.endswith(".training")


def kind_of_variable(piece: LostPiece, *, changes_steps: bool) -> Kind:
    """A number that shapes the training is a schedule kept by hand. Anything else is a buffer kept by hand."""
    return Kind.LOST_SCHEDULER if is_number(piece) and changes_steps else Kind.LOST_BUFFERS


def _of_variables(lost: Sequence[LostPiece]) -> list[StateLoss]:
    """The search goes on to tell which of the variables matter."""
    groups = ([piece for piece in variables(lost) if is_mode(piece) is wanted] for wanted in (True, False))
    losses = [StateLoss(Kind.LOST_BUFFERS, pieces) for pieces in groups if pieces]
    if idle := [piece for piece in _of(lost, StateRole.GENERATOR) if not piece.moves]:
        losses.append(StateLoss(Kind.LOST_RNG, idle))
    return losses


def group(
    lost: Sequence[LostPiece], remedies: Collection[Remedy] = (), restored: Collection[str] = (), *, has_scheduler: bool
) -> list[StateLoss]:
    """`restored` names the generators that the script does restore."""
    position = StateLoss(Kind.LOST_DATA_POSITION, [], batches=True) if Remedy.BATCHES in remedies else None
    losses = _of_models(lost) + _of_updates(lost, position, rates=Remedy.RATES in remedies, has_scheduler=has_scheduler)
    losses += [StateLoss(Kind.LOST_OPTIMIZER, [piece]) for piece in _of(lost, StateRole.GRADIENTS)]
    losses += [StateLoss(Kind.LOST_SCALER, [piece]) for piece in _of(lost, StateRole.SCALER)]
    for piece in _of(lost, StateRole.GENERATOR):
        # A generator that is restored, or seeded from the epoch, differs only because the data position is wrong.
        if position is not None and piece.moves and (piece.key in restored or piece.reseeded):
            position.pieces.append(piece)
        elif piece.moves:
            losses.append(StateLoss(Kind.LOST_RNG, [piece]))
    if Remedy.VARIABLES in remedies:
        losses += _of_variables(lost)
    return losses + ([position] if position else [])


def has_scheduler(run: Run) -> bool:
    return any(held.role is StateRole.SCHEDULER for each in run.events(Holding) for held in each.pieces)
