"""Lay the trails of the two runs side by side: when each lost piece must be saved, and where it must be put back."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from samerun.callsite import Site
from samerun.diagnose.resume.checkpoints import ResumePoint
from samerun.diagnose.resume.lost_state import LostPiece
from samerun.record.events import Held
from samerun.record.resume import BINDING, StateRole
from samerun.record.resume_trail import Followed, Snapshot, Stored, Trail, start_of


@dataclass(frozen=True)
class Course:
    """What happens to one piece between the checkpoint and the next step."""

    piece: LostPiece
    at_save: Snapshot
    kept: Snapshot
    """What the checkpoint must hold. It comes after `at_save` if the resumed run leaves out a change."""
    kept_index: int
    resumed: Sequence[Snapshot]
    """The resumed run's snapshots, up to the one after which it changes the piece just as the unbroken run does."""
    changes_before_step: bool
    """The unbroken run changes it between the save and the step."""
    stored: Stored | None
    """None if the checkpoint was written in a way that does not show what it holds."""

    @property
    def point(self) -> Snapshot:
        """The piece must be put back after this snapshot."""
        return self.resumed[-1]

    @property
    def can_be_restored(self) -> bool:
        """False if it is right at `point`, or if each step makes it anew, as it does a loop's variable."""
        return bool(self.point.parts) and self.point.parts != self.kept.parts

    @property
    def is_saved_early(self) -> bool:
        return self.kept is not self.at_save

    @property
    def subscripts(self) -> str | None:
        """Where the checkpoint holds the piece."""
        return self.stored.subscripts if self.stored else None

    @property
    def restored(self) -> Snapshot | None:
        """Where the script itself gives the piece the value that it had at the save."""
        return next(
            (each for each in reversed(self.resumed) if each.changed and each.parts == self.at_save.parts), None
        )


def followed_as(held: Held) -> Followed | None:
    """None for what no statement of the user's can save."""
    is_flag = held.role is StateRole.VARIABLE and held.name.endswith(".training")
    if not held.name or is_flag or held.role is StateRole.GRADIENTS or BINDING in held.entries:
        return None
    return Followed(held.name, held.save)


def snapshots_of(followed: Followed | None, trail: Trail) -> list[Snapshot]:
    return [each for each in trail.snapshots if each.followed == followed]


def _stored(followed: Followed, unbroken: Trail, checkpoint: ResumePoint) -> Stored | None:
    """A `best.pt` beside the checkpoint does not count. A JSON file does, though it is not known as a checkpoint."""
    writers = set(map(start_of, checkpoint.writers))
    others = set(map(start_of, checkpoint.other_writers)) - writers
    seen = [each for each in unbroken.stored if each.followed == followed and each.statement not in others]
    found = next((each for each in seen if each.subscripts is not None), None)
    found = found or next((each for each in seen if each.dtype), None)
    return found or (seen[0] if seen and writers <= {each.statement for each in seen} else None)


def _without_reading_ahead(
    ours: list[Snapshot], theirs: list[Snapshot], common: Collection[Site]
) -> tuple[list[Snapshot], list[Snapshot]]:
    """Drop the last changes, as far as both runs make them beside a thread that the same statement has started.

    Paddle's loader draws in such a thread, so its changes show at other statements in each run. `common` holds the
    statements that both runs execute.
    """

    def origin(snapshot: Snapshot) -> Site:
        return snapshot.thread_from or snapshot.statement

    starts = {each.thread_from for each in (*ours, *theirs)} & set(map(origin, ours)) & set(map(origin, theirs))
    ours, theirs = list(ours), list(theirs)
    for side in (ours, theirs):
        while not side[-1].at_checkpoint and origin(side[-1]) in starts and side[-1].statement in common:
            side.pop()
    return ours, theirs


def _without_common_end(ours: list[Snapshot], theirs: list[Snapshot]) -> tuple[list[Snapshot], list[Snapshot]]:
    """Drop the last changes, as far as both runs make them by the same statements."""
    ours, theirs = list(ours), list(theirs)
    while not (ours[-1].at_checkpoint or theirs[-1].at_checkpoint) and ours[-1].statement == theirs[-1].statement:
        ours.pop()
        theirs.pop()
    return ours, theirs


def course_of(piece: LostPiece, unbroken: Trail, resumed: Trail, checkpoint: ResumePoint) -> Course | None:
    followed = followed_as(piece.wanted)
    ours, theirs = snapshots_of(followed, unbroken), snapshots_of(followed, resumed)
    if followed is None or not all(any(each.at_checkpoint for each in side) for side in (ours, theirs)):
        return None
    load = piece.found.loaded_at and start_of(piece.found.loaded_at)
    theirs = theirs[:1] + [each for each in theirs[1:] if each.changed or each.at_checkpoint or each.statement == load]
    common = set(unbroken.statements) & set(resumed.statements)
    unmatched, until_point = _without_common_end(*_without_reading_ahead(ours, theirs, common))
    left_out = [each for each in unmatched[1:] if each.statement not in resumed.statements]
    kept = left_out[-1] if left_out else ours[0]
    if not kept.parts:
        return None
    stored = _stored(followed, unbroken, checkpoint)
    return Course(piece, ours[0], kept, unbroken.snapshots.index(kept), until_point, len(ours) > 1, stored)


def changed_by(followed: Followed | None, trail: Trail) -> Site | None:
    """The statement that last changes a value."""
    return next((each.statement for each in reversed(snapshots_of(followed, trail)) if each.changed), None)
