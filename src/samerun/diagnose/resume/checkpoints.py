"""Choose the checkpoints after which to stop a run, and tell which one a resumed run has taken up."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from dataclasses import dataclass

from samerun.callsite import Site, short_path
from samerun.diagnose.resume import matching
from samerun.record.events import EpochBegan, Loaded, Saved
from samerun.record.resume import may_be_checkpoint
from samerun.record.run import Run


@dataclass(frozen=True)
class ResumePoint:
    """What a resumed run has read of a stopped run's files."""

    steps: int
    """How many steps had been taken when the newest of them was written."""
    files: tuple[str, ...] = ()
    """Those written at that step come first."""
    saved_at: Site | None = None
    loaded_at: Site | None = None
    library: str = ""
    """The trainer that wrote it, if the script did not."""
    saved_from: tuple[Site, ...] = ()
    """The stack at `saved_at`."""
    reading_order: tuple[str, ...] = ()
    """`files`, but that the one written at `saved_at` comes last."""
    writers: tuple[Site, ...] = ()
    other_writers: tuple[Site, ...] = ()
    """The lines that write its files, be they read or not, and those that write other files after the same step."""
    within_epoch: bool | None = None
    """None if the script uses no loader that would tell."""
    unfinished_pass: Site | None = None
    """The line that reads a second loader, whose pass goes on into the epoch that begins at the checkpoint."""


def saves(run: Run) -> list[Saved]:
    """The files that the run saved, under their final names. A renamed file keeps the step at which it was written."""
    found: list[Saved] = []
    for event in run.events(Saved):
        moved = [each for each in found if each.path == event.renamed_from]
        found = [each for each in found if each.path != event.renamed_from or each.steps < event.steps]
        found.append(dataclasses.replace(moved[-1], path=event.path, library=event.library) if moved else event)
    return [each for each in found if may_be_checkpoint(each.path)]


def _usable(run: Run) -> list[Saved]:
    return [each for each in saves(run) if each.steps < run.step_count]


def _series(path: str) -> str:
    return re.sub(r"[\d.]+", "", path)


def _within_epoch(run: Run, steps: int) -> bool:
    passes: dict[int, list[int]] = defaultdict(list)
    for began in run.events(EpochBegan):
        passes[began.loader].append(began.steps)
    # Take the loader that training began with as the training loader.
    return any(starts[0] == 0 and steps not in starts for starts in passes.values())


def _unfinished_pass(unbroken: Run, steps: int, resumed: Run) -> Site | None:
    """Noise, negatives or unlabelled samples often come from a loader that starts again whenever it runs out."""
    starts: dict[Site, set[int]] = defaultdict(set)
    for began in unbroken.events(EpochBegan):
        if began.site is not None:
            starts[began.site].add(began.steps)
    at_resume = [each.site for each in resumed.events(EpochBegan) if each.site and not each.steps]
    epochs = {step for site in at_resume if steps in starts[site] for step in starts[site]}
    return next((site for site in at_resume if epochs and starts[site] - epochs), None)


def cuts(unbroken: Run, like: str | None = None) -> list[int]:
    """An early stop, and a later one. What is lost may do no harm at one of them, as at the end of an epoch.

    `like` is a file that the resume is known to read. Saves of other files are then passed over.
    """
    usable = _usable(unbroken)
    usable = [each for each in usable if like and _series(each.path) == _series(like)] or usable
    steps = sorted({each.steps for each in usable})
    if not steps:
        return []
    starts: dict[str, int] = {}
    for each in usable:
        starts[_series(each.path)] = min(each.steps, starts.get(_series(each.path), each.steps))
    # A `best` may be written long before the first `last`, which the resume needs.
    middle = max(steps[0], unbroken.step_count // 2)
    early = max(start for start in starts.values() if start <= middle)
    later = [step for step in steps if step > early]
    if not later:
        return [early]
    target = max(middle + 1, *starts.values())
    late = min(later, key=lambda step: (not _within_epoch(unbroken, step), step < target, abs(step - target)))
    return [late, early] if _within_epoch(unbroken, late) and not _within_epoch(unbroken, early) else [early, late]


def has_all_series(unbroken: Run, cut: int) -> bool:
    usable = _usable(unbroken)
    return {_series(each.path) for each in usable} == {_series(each.path) for each in usable if each.steps <= cut}


def taken_up(unbroken: Run, stopped: Run, cut: int, resumed: Run) -> ResumePoint:
    """The checkpoint from which `resumed` went on, after `stopped` had taken `cut` steps."""
    checkpoint = _newest_read(unbroken, stopped, resumed, cut)
    # A script may well go on from an older checkpoint than the newest that it has looked at.
    same = same_steps_so_far(unbroken, resumed, cut)
    if same and same[-1] and checkpoint.steps not in same:
        checkpoint = dataclasses.replace(checkpoint, steps=same[-1])
    within_epoch = _within_epoch(unbroken, checkpoint.steps) if unbroken.events(EpochBegan) else None
    unfinished = _unfinished_pass(unbroken, checkpoint.steps, resumed)
    return dataclasses.replace(checkpoint, within_epoch=within_epoch, unfinished_pass=unfinished)


def same_steps_so_far(unbroken: Run, resumed: Run, cut: int) -> list[int]:
    """The steps of the unbroken run, up to the stop, that equal the resumed run's first."""
    if not resumed.step_count:
        return []
    return [step for step in matching.same_steps(unbroken, resumed) if step <= cut]


def _always_accompanies(save: Saved, checkpoint: Saved, unbroken: Run) -> bool:
    """A best model may be saved every time in a short run, and is still no part of the checkpoint."""
    ours, theirs = ({each.steps for each in saves(unbroken) if each.stack == one.stack} for one in (save, checkpoint))
    return ours == theirs and "best" not in short_path(save.path).lower()


def _newest_read(unbroken: Run, stopped: Run, resumed: Run, cut: int) -> ResumePoint:
    """The checkpoint that the resumed run went on from.

    If it read both a `best` and a `last`, prefer the one from which it takes as many steps as the unbroken run.
    """
    written = {each.path: each for each in saves(stopped)}
    read = [each for each in resumed.events(Loaded) if each.path in written]
    used = [written[each.path] for each in read] or [each for each in written.values() if each.steps == cut]
    newest = max(
        used[::-1],
        key=lambda each: (each.steps + resumed.step_count == unbroken.step_count, each.steps),
        default=Saved("", cut, None),
    )
    read.sort(key=lambda each: written[each.path].steps != newest.steps)
    files = tuple(dict.fromkeys(each.path for each in read))
    beside = [each for each in written.values() if each.steps == newest.steps]
    own = [each for each in beside if each.path in files or _always_accompanies(each, newest, unbroken)]
    return ResumePoint(
        newest.steps,
        files,
        newest.site,
        read[0].site if read else None,
        newest.library,
        newest.stack,
        tuple(sorted(files, key=lambda path: path == newest.path)),
        tuple(each.site for each in own if each.site),
        tuple(each.site for each in beside if each.site and each not in own),
    )


def foreign(stopped: Run, resumed: Run) -> list[str]:
    """Checkpoints that only the resumed run reads, and that the stopped run did not write."""
    known = {each.path for each in stopped.events(Loaded)} | {each.path for each in stopped.events(Saved)}
    suffixes = {each.path.rpartition(".")[2] for each in saves(stopped)}
    read = (each.path for each in resumed.events(Loaded))
    return [path for path in read if path not in known and path.rpartition(".")[2] in suffixes]
