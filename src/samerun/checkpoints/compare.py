"""Compare two checkpoints by name, whatever their formats."""

from __future__ import annotations

import collections
import dataclasses
import enum
import filecmp
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy

from samerun.checkpoints import contents, convert, folders, layout, matching, moments, optimizers, owners, saved, slots
from samerun.checkpoints.contents import Role
from samerun.checkpoints.layout import Route, Weights
from samerun.checkpoints.moments import Keys, OptimizerState, Slots
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import Array, Stored, UnknownObject, same_bits, shape_text, some
from samerun.errors import CheckpointError
from samerun.findings import Verdict

_BLOCK = 1 << 20
_LEARNED = re.compile(r"^(weight|bias|running_|_mean|_variance|in_proj_|(gamma|beta|[wb]_\d+)$)|_weight$")


class DifferenceKind(enum.Enum):
    NON_FINITE = "non-finite"
    MISSING = "missing"
    RESHAPED = "reshaped"
    CHANGED = "changed"


@dataclass(frozen=True)
class Difference:
    name: str
    kind: DifferenceKind
    detail: str
    max_abs: float | None = None
    relative: float | None = None
    """The norm of the difference over the norm of the first."""


@dataclass(frozen=True)
class Comparison:
    first: Path
    second: Path
    compared: int
    differences: tuple[Difference, ...]
    skipped: tuple[str, ...]
    """What was met and could not be compared, and why."""
    notes: tuple[str, ...]
    part: Role | None
    """The part that was compared, if one side holds only weights or only optimizer state, and the other holds more."""

    @property
    def verdict(self) -> Verdict:
        if self.differences:
            return Verdict.DIVERGED
        return Verdict.INCONCLUSIVE if self.skipped or not self.compared else Verdict.IDENTICAL


def _blocks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    flat = [array.reshape(-1) for array in arrays]
    wide = numpy.complex128 if any(array.dtype.kind == "c" for array in arrays) else numpy.float64
    for start in range(0, flat[0].size, _BLOCK):
        yield tuple(array[start : start + _BLOCK].astype(wide) for array in flat)


def _non_finite(name: str, a: Array, b: Array) -> str | None:
    """Describe the values that are not finite. A mask or a best loss may be infinite, if it is so on both sides."""
    with numpy.errstate(invalid="ignore"):
        counts = [int(array.size - numpy.isfinite(array).sum()) for array in (a, b)]
        if not any(counts):
            return None
        learned = _LEARNED.search(layout.split(name)[1]) or "/" in name
        if not learned and all(
            numpy.array_equal(x[~numpy.isfinite(x)], y[~numpy.isfinite(y)]) for x, y in _blocks(a, b)
        ):
            return None
    return f"NaN or infinite: {counts[0]:,} of {a.size:,} values in the first, {counts[1]:,} in the second"


def _measure(name: str, first: Stored, second: Stored, tolerance: float) -> Difference | None:
    a, b = first.read(), second.read()
    if detail := _non_finite(name, a, b):
        return Difference(name, DifferenceKind.NON_FINITE, detail)
    if same_bits(a, b):
        return None
    largest = squares = size = 0.0
    changed = 0
    with numpy.errstate(all="ignore"):
        for x, y in _blocks(a, b):
            gaps = numpy.where(x == y, 0, numpy.abs(x - y))
            changed += int(numpy.count_nonzero(gaps))
            largest, squares = max(largest, float(gaps.max())), squares + float(numpy.square(gaps).sum())
            size += float(numpy.square(numpy.abs(x[numpy.isfinite(x)])).sum())
    if tolerance and largest <= tolerance:
        return None
    relative = math.sqrt(squares / size) if 0 < size < math.inf and squares < math.inf else None
    detail = f"{changed:,} of {a.size:,} values, by up to {largest:.3g}" if changed else "equal as numbers, not as bits"
    detail += f" (relative {relative:.3g})" if relative else ""
    detail += f"; {first.dtype} against {second.dtype}" if first.dtype != second.dtype else ""
    return Difference(name, DifferenceKind.CHANGED, detail, largest if math.isfinite(largest) else None, relative)


@dataclass
class _Differences:
    tolerance: float
    compared: int = 0
    differences: list[Difference] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    part: Role | None = None
    odd_tensors: list[str] = field(default_factory=list)
    objects: list[str] = field(default_factory=list)
    """The entries that are objects of unknown classes."""

    def result(self, first: Path, second: Path) -> Comparison:
        differences = sorted(self.differences, key=lambda difference: list(DifferenceKind).index(difference.kind))
        skipped, notes = list(self.skipped), list(self.notes)
        if self.odd_tensors:
            skipped.append(f"sparse, quantized or sharded tensors: {some(self.odd_tensors)}")
        if self.objects:
            notes.append(f"compared by their classes and the values that they hold: {some(self.objects, 2)}")
        return Comparison(first, second, self.compared, tuple(differences), tuple(skipped), tuple(notes), self.part)

    def missing(self, name: str, *, in_first: bool) -> None:
        self.differences.append(
            Difference(name, DifferenceKind.MISSING, f"only in the {'first' if in_first else 'second'}")
        )

    def reshaped(self, name: str, first: Stored, second: Stored) -> None:
        detail = f"{shape_text(first.shape)} against {shape_text(second.shape)}"
        self.differences.append(Difference(name, DifferenceKind.RESHAPED, detail))

    def value(self, name: str, first: Any, second: Any) -> None:
        if contents.is_odd_tensor(first) or contents.is_odd_tensor(second):
            self.odd_tensors.append(name)
            return
        self.compared += 1
        if isinstance(first, Stored) and isinstance(second, Stored):
            if first.shape != second.shape:
                self.reshaped(name, first, second)
            elif difference := _measure(name, first, second, self.tolerance):
                self.differences.append(difference)
        elif (a := _brief(first)) != (b := _brief(second)):
            self.differences.append(Difference(name, DifferenceKind.CHANGED, f"{str(a)[:60]} against {str(b)[:60]}"))
        elif a == "nan" and not isinstance(first, str):
            self.differences.append(Difference(name, DifferenceKind.NON_FINITE, "NaN on both sides"))
        elif isinstance(first, UnknownObject):
            self._objects(name, list(first.inside()), list(second.inside()))
            self.objects.append(f"{name} ({first.name})")

    def tensors_among(self, name: str, first: Iterable[Any], second: Iterable[Any]) -> None:
        tensors = ([value for value in side if isinstance(value, Stored)] for side in (first, second))
        self.values(*({f"{name}[{at}]": tensor for at, tensor in enumerate(side)} for side in tensors))

    def include(self, file: str, other: _Differences) -> None:
        """Add what was found in one file of two folders."""
        self.compared += other.compared
        self.differences += [dataclasses.replace(each, name=f"{file}: {each.name}") for each in other.differences]
        self.skipped += [f"{file}: {reason}" for reason in other.skipped]
        self.odd_tensors += [f"{file}: {name}" for name in other.odd_tensors]

    def _objects(self, name: str, first: list[Any], second: list[Any]) -> None:
        """Compare two objects of unknown classes by the values that their pickles hold, in order."""
        self.tensors_among(name, first, second)
        plain = ([repr(value) for value in side if not isinstance(value, Stored)] for side in (first, second))
        for ours, theirs in itertools.zip_longest(*plain, fillvalue="nothing more"):
            if ours != theirs:
                self.differences.append(
                    Difference(name, DifferenceKind.CHANGED, f"holds {ours[:60]} against {theirs[:60]}")
                )
                break

    def values(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
        for name in {**first, **second}:
            if name in first and name in second:
                self.value(name, first[name], second[name])
            else:
                self.missing(name, in_first=name in first)


def _brief(value: Any) -> Any:
    if isinstance(value, Stored):
        value = moments.number(value) if value.count == 1 else f"a tensor {shape_text(value.shape)}"
    return "nan" if isinstance(value, float) and math.isnan(value) else value


def _pair(collected: _Differences, first: Weights, second: Weights) -> matching.Match:
    """The routes that make the first's tensors from the second's."""
    if {first.layout, second.layout} <= {None, "torch"}:  # without a sign of Paddle, nothing is transposed
        first, second = (dataclasses.replace(side, layout="torch") for side in (first, second))
    try:
        found = matching.match(second, first, swap=False)
    except CheckpointError:  # several prefixes fit: then none is ignored
        shared = {name: tensor for name, tensor in second.tensors.items() if name in first.tensors}
        routes = {name: Route((name,)) for name in shared}
        only = [tuple(name for name in side.tensors if name not in shared) for side in (first, second)]
        return matching.Match(routes, {}, (), only[0], only[1], ())
    routes = dict(found.routes)
    for name in found.undecided:
        ways = [dataclasses.replace(routes[name], transposed=way) for way in (False, True)]
        gaps = [_measure(name, first.tensors[name], way.carry(second.tensors), 0) for way in ways]
        sizes = [gap.max_abs or 0 if gap else -1 for gap in gaps]
        routes[name] = ways[sizes.index(min(sizes))]
    if found.undecided:
        collected.skipped.append(
            f"whether these square matrices lie the right way round, which neither file shows: {some(found.undecided)}."
            " Convert one side first, with --linear or --embedding"
        )
    return dataclasses.replace(found, routes=routes)


def _weights(collected: _Differences, first: Weights, second: Weights, found: matching.Match) -> None:
    collected.notes += found.notes
    if empty := [name for name, tensor in first.tensors.items() if tensor.shape == (0,) and name.endswith("weight")]:
        collected.skipped.append(
            f"{some(empty)}: saved without values, as ZeRO-3 and FSDP leave the weights that other files or ranks hold."
            " Name the folder of the whole checkpoint"
        )
    for name, route in {**found.routes, **found.misfits}.items():
        if name in found.routes:
            collected.value(name, first.tensors[name], route.carry(second.tensors))
        else:
            collected.compared += 1
            collected.reshaped(name, first.tensors[name], route.carry(second.tensors))
    for names, in_first in ((found.missing, True), (found.unused, False)):
        for name in names:
            collected.missing(name, in_first=in_first)


def _flat(state: Mapping[str, Slots]) -> dict[str, Stored]:
    return {f"{name}/{slot}": tensor for name, held in state.items() for slot, tensor in held.items()}


def _named_slots(state: OptimizerState, weights: Weights) -> dict[str, Slots]:
    owned = owners.owners(state, weights)
    return {owned[key]: held for key, held in state.slots.items()}


def _by_weights(
    first: SavedCheckpoint, second: SavedCheckpoint, a: OptimizerState, b: OptimizerState
) -> tuple[dict[str, Slots], ...]:
    """Both optimizer states, keyed by the first checkpoint's weight names.

    States of different frameworks are both converted to Paddle's form, since that direction needs no guess.
    """
    ours, theirs = first.weights, second.weights
    if ours is None or theirs is None:
        if a.keys is not Keys.INTERNAL or b.keys is not Keys.INTERNAL:
            raise CheckpointError("the weights that would name its state are not there")
        ours = convert.implied_weights(a)
        assert ours is not None
        return dict(a.slots), _named_slots(b, ours)
    routes = _pair(_Differences(0), ours, theirs).routes
    held, routed = _named_slots(b, theirs), {name for route in routes.values() for name in route.sources}
    carried = slots.carried(held, theirs, routes)
    unrouted = {name: each for name, each in held.items() if name not in routed}
    sides = _named_slots(a, ours), unrouted | {n: carried[n] for n in owners.parameters(ours) if n in carried}
    if a.framework == b.framework:
        return sides
    return tuple(
        {name: slots.restated(held, state, "paddle", state.settings, side.step) for name, held in named.items()}
        for named, state, side in zip(sides, (a, b), (first, second), strict=True)
    )


def _optimizers(
    collected: _Differences, first: SavedCheckpoint, second: SavedCheckpoint, a: OptimizerState, b: OptimizerState
) -> None:
    if a.family != b.family:
        kinds = (state.family or ("an unknown kind" if state.slots or state.odd else "sgd") for state in (a, b))
        collected.value("optimizer", *map(optimizers.title, kinds))
        return
    collected.values(a.odd, b.odd)
    try:
        ours, theirs = _by_weights(first, second, a, b)
    except CheckpointError as error:
        if a.keys is not b.keys or a.framework != b.framework:
            collected.skipped.append(f"the optimizer: {error}")
            return
        ours, theirs = _by_key(a), _by_key(b)
    if not ours and not theirs:
        collected.compared += 1
    collected.values(_flat(ours), _flat(theirs))
    if not a.groups and not b.groups:
        _settings(collected, "", a.settings, b.settings)
    if a.groups and b.groups:
        collected.value("optimizer: number of groups", len(a.groups), len(b.groups))
        for number, (one, other) in enumerate(zip(a.groups, b.groups, strict=False)):
            collected.value(f"optimizer: size of group {number}", len(one.members), len(other.members))
            _settings(collected, f" of group {number}", one.settings, other.settings)


def _settings(collected: _Differences, where: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
    """Only the settings that both have are compared, since each version of torch adds some."""
    for key in (key for key in first if key in second):
        values = (slots.materialised(settings[key]) for settings in (first, second))
        collected.value(f"optimizer: {key}{where}", *(list(v) if type(v) is tuple else v for v in values))


def _by_key(state: OptimizerState) -> dict[str, Slots]:
    """The state by its own keys. Old torch uses memory addresses as keys, so positions are numbered afresh."""
    if state.keys is not Keys.POSITION:
        return dict(state.slots)
    keys = (key for group in state.groups for key in group.members)
    return {f"parameter {index}": state.slots[key] for index, key in enumerate(keys) if key in state.slots}


def _rest(side: SavedCheckpoint, *, by_file: bool) -> dict[str, dict[str, Any]]:
    """The values outside the weights and optimizers, by key and then by label.

    Where several files have a key, the label includes the file's suffix, or else its name.
    """
    keys = collections.Counter(key for member in side.members for key in member.rest)
    suffixes_tell = len({member.path.suffix for member in side.members}) == len(side.members) and not by_file
    found: dict[str, dict[str, Any]] = {key: {} for key in keys}
    for member in side.members:
        file = member.path.suffix if suffixes_tell else member.path.name
        for key, value in member.rest.items():
            found[key][f"{file}: {key}" if by_file or keys[key] > 1 else key] = value
    return found


def _shared_key(collected: _Differences, key: str, ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """Compare a key of checkpoints that consist of unlike files. Returns the labels that have no counterpart."""
    if shared := [label for label in ours if label in theirs]:
        for label in shared:
            collected.value(label, ours[label], theirs[label])
        return [label for label in ours | theirs if label not in shared]
    if len(ours) > 1 and len(theirs) > 1:
        collected.skipped.append(f"{key} is in several files on each side, whose names do not match")
        return []
    for one, other in itertools.product(ours, theirs):
        collected.value(one if len(ours) > 1 else other, ours[one], theirs[other])
    return []


def _may_be_weights(value: Any) -> bool:
    if isinstance(value, UnknownObject):
        return value.is_tensor or any(map(_may_be_weights, value.inside()))
    return isinstance(value, Stored) and value.count > 1 and ("float" in value.dtype or len(value.shape) > 1)


def _others(collected: _Differences, first: SavedCheckpoint, second: SavedCheckpoint) -> list[str]:
    """Compare everything else: epochs, metrics, schedulers, generators and further tensors.

    Returns the keys of the further weights that only one side holds.
    """
    names = [{member.path.name for member in side.members} for side in (first, second)]
    by_file = len(names[0] & names[1]) > 1 and (names[0] <= names[1] or names[1] <= names[0])
    ours, theirs = (_rest(side, by_file=by_file) for side in (first, second))
    kinds = [{(member.document.framework, member.role) for member in side.members} for side in (first, second)]
    alone: dict[str, None] = {}
    further_weights: dict[str, None] = {}
    for key in ours | theirs:
        held = ours.get(key, {}) | theirs.get(key, {})
        if kinds[0] == kinds[1]:
            collected.values(ours.get(key, {}), theirs.get(key, {}))
            continue
        shared = key in ours and key in theirs
        for label in _shared_key(collected, key, ours[key], theirs[key]) if shared else held:
            (further_weights if _may_be_weights(held[label]) else alone)[label if shared else key.split(".")[0]] = None
    if alone:
        collected.notes.append(f"further values without a counterpart on the other side: {some(alone, 8)}")
        if first.scheduler and second.scheduler:  # which may be among them, under different keys
            positions = (moments.count(each.get("last_epoch")) for each in (first.scheduler, second.scheduler))
            collected.value("the scheduler's step", *positions)
    return list(further_weights)


def _checkpoints(
    collected: _Differences, first: SavedCheckpoint, second: SavedCheckpoint, *, may_be_part: bool
) -> None:
    a, b = saved.named(first), saved.named(second)
    collected.notes += [*a.notes, *b.notes]
    held = [[member.optimizers for member in side.members if member.optimizers] for side in (a, b)]
    only_metadata = all(member.role is Role.METADATA for side in (a, b) for member in side.members)
    if not (a.weights and b.weights) and not all(held) and not only_metadata:
        roles = [" and ".join(dict.fromkeys(member.role.value for member in side.members)) for side in (a, b)]
        raise CheckpointError(f"{a.path} ({roles[0]}) and {b.path} ({roles[1]}) hold nothing of one kind to compare.")
    if a.weights and b.weights:
        _weights(collected, a.weights, b.weights, _pair(collected, a.weights, b.weights))
    if all(held):
        if len(held[0][0]) > 1 or len(held[1][0]) > 1:
            collected.value("number of optimizers", len(held[0][0]), len(held[1][0]))
        for ours, theirs in zip(held[0][0], held[1][0], strict=False):
            _optimizers(collected, first, second, ours, theirs)
    modules = [[m.document.attributes for m in side.members if m.document.attributes] for side in (a, b)]
    for one, other in zip(*modules, strict=False):
        collected.tensors_among("a tensor outside the state dict", one.inside(), other.inside())
    one_sided = [
        f"only {a.path if sides[0] else b.path} holds {what}"
        for what, sides in (("weights", (a.weights, b.weights)), ("optimizer state", held))
        if any(sides) and not all(sides)
    ]
    if further_weights := _others(collected, a, b):
        one_sided.append(f"only one side holds the tensors under {some(further_weights, 8)}")
    # To name weights alone, or optimizer state alone, is to ask about that part.
    parts = [{member.role for member in side.members} - {Role.METADATA} for side in (a, b)]
    asked = next((role for role in (Role.WEIGHTS, Role.OPTIMIZER) if {role} in parts), None)
    if asked and may_be_part and one_sided:
        collected.part = asked
        collected.notes += one_sided
    else:
        collected.skipped += [f"{fact}. To compare one part alone, name its file" for fact in one_sided]


def _file_pair(collected: _Differences, name: str, first: Path, second: Path) -> None:
    """Compare two files of one name in two folders."""
    found = _Differences(collected.tolerance)
    try:
        sides = (SavedCheckpoint(path, (contents.read(path),)) for path in (first, second))
        _checkpoints(found, *sides, may_be_part=False)
    except CheckpointError as error:
        collected.skipped.append(str(error))
    collected.include(name, found)


def _rest_of_folders(collected: _Differences, roots: Sequence[Path], found: Sequence[SavedCheckpoint]) -> None:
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


def _folders(collected: _Differences, first: Path, second: Path) -> Sequence[Path]:
    """Returns the folders that were compared."""
    try:
        found = [saved.find(first), saved.find(second)]
    except saved.SeveralCheckpoints:
        _rest_of_folders(collected, (first, second), ())
        if not collected.compared and not collected.odd_tensors:
            raise
        return first, second
    _checkpoints(collected, *found, may_be_part=any(map(_is_exported, found)))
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
    collected = _Differences(tolerance)
    if first.is_dir() and second.is_dir():
        first, second = _folders(collected, first, second)
    else:
        found = [saved.find(first), saved.find(second)]
        _checkpoints(
            collected, *found, may_be_part=first.is_file() or second.is_file() or any(map(_is_exported, found))
        )
        if further := [str(path) for side in found for path in saved.further(side)]:
            collected.skipped.append(f"the further weights in {some(further, 8)}. Name two files, or two folders")
        first, second = (side.path for side in found)
    return collected.result(first, second)
