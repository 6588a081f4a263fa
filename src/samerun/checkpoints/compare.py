"""Decide what to compare of two paths: a checkpoint in each, or all that two folders hold."""

from __future__ import annotations

import filecmp
from collections.abc import Sequence
from pathlib import Path

from samerun.checkpoints import contents, folders, saved
from samerun.checkpoints.compare_contents import compare_checkpoints
from samerun.checkpoints.contents import Role
from samerun.checkpoints.differences import Comparison, Differences
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import some
from samerun.errors import CheckpointError


def _file_pair(collected: Differences, name: str, first: Path, second: Path) -> None:
    """Compare two files of one name in two folders."""
    found = Differences(collected.tolerance)
    try:
        sides = (SavedCheckpoint(path, (contents.read(path),)) for path in (first, second))
        compare_checkpoints(found, *sides, may_be_part=False)
    except CheckpointError as error:
        collected.skipped.append(str(error))
    collected.include(name, found)


def _rest_of_folders(collected: Differences, roots: Sequence[Path], found: Sequence[SavedCheckpoint]) -> None:
    """Compare all that two folders hold besides the checkpoints `found`, pairing the files by their paths."""
    listings = [folders.listing(root) for root in roots]
    done = {path for side in found for path in (*side.files, *(member.path for member in side.members))}
    earlier = {path for side in found for path in side.earlier}
    ours, theirs = (each.checkpoints | each.unknown for each in listings)
    alone = []
    for name in ours | theirs:
        paths = [side[name] for side in (ours, theirs) if name in side]
        if done.issuperset(paths):
            continue
        if len(paths) == 1:
            if earlier.isdisjoint((paths[0], *paths[0].parents)):
                alone.append(str(paths[0]))
        elif name in listings[0].unknown and filecmp.cmp(paths[0], paths[1], shallow=False):
            collected.compared += 1
        else:
            _file_pair(collected, name, *paths)
    if alone:
        collected.skipped.append(f"what the other folder lacks: {some(alone, 8)}")
    ours, theirs = (each.texts for each in listings)
    if changed := [name for name in ours if name in theirs and not filecmp.cmp(ours[name], theirs[name], False)]:
        collected.notes.append(f"these text files differ, and are no part of the verdict: {some(changed, 8)}")


def _is_exported(checkpoint: SavedCheckpoint) -> bool:
    """A model's own folder is meant to hold only weights. Any other folder that does may have lost the rest."""
    only_weights = {member.role for member in checkpoint.members} - {Role.METADATA} == {Role.WEIGHTS}
    return only_weights and (checkpoint.path / "config.json").is_file() and not saved.further(checkpoint)


def _folders(collected: Differences, first: Path, second: Path) -> Sequence[Path]:
    """Returns the folders that were compared."""
    try:
        found = [saved.find(first), saved.find(second)]
    except saved.SeveralCheckpoints:
        _rest_of_folders(collected, (first, second), ())
        if not collected.compared and not collected.odd_tensors:
            raise
        return first, second
    compare_checkpoints(collected, *found, may_be_part=any(map(_is_exported, found)))
    if collected.part is not None:
        return [side.path for side in found]
    # Against a single checkpoint, a run's folder stands for its latest.
    roots = [first, second]
    is_run = [saved.is_numbered(side.path) and side.path != root for side, root in zip(found, roots, strict=True)]
    if is_run[0] != is_run[1]:
        roots[is_run.index(True)] = found[is_run.index(True)].path
    _rest_of_folders(collected, roots, found)
    return roots


def compare(first: Path, second: Path, tolerance: float = 0.0) -> Comparison:
    """Tensors that differ by no more than `tolerance` in any value count as equal."""
    collected = Differences(tolerance)
    if first.is_dir() and second.is_dir():
        first, second = _folders(collected, first, second)
    else:
        found = [saved.find(first), saved.find(second)]
        compare_checkpoints(
            collected, *found, may_be_part=first.is_file() or second.is_file() or any(map(_is_exported, found))
        )
        if further := [str(path) for side in found for path in saved.further(side)]:
            collected.skipped.append(f"the further weights in {some(further, 8)}. Name two files, or two folders")
        first, second = (side.path for side in found)
    return collected.result(first, second)
