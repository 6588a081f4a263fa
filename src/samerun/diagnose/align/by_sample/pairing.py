"""Pair the samples of two sides by their content, whatever their order, rank, batch or padding."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy
import xxhash

from samerun.diagnose.align.by_sample.samples import LoadedCall, Pair, Sample, difference, matching_names
from samerun.record.align.batches import is_mask
from samerun.record.align.sketches import Array, squeezed
from samerun.record.align.step_files import largest
from samerun.record.align.steps import StoredArray

_SIGNATURE_BINS = 31
_MOST_SAMPLES = 4096
"""Of one side. The search takes time and memory in proportion to the square of their number."""
_MOST_LOOK_ALIKES = 64
_TIE_BREAKER = 1e-3
"""The weight of a call's other inputs, against that of the one which tells its samples apart best."""


@dataclass
class Pairing:
    own: list[Sample]
    ref: list[Sample]
    fields: list[tuple[str, str]] = field(default_factory=list)
    """The names of the inputs on both sides, the most telling first."""
    pairs: list[Pair] = field(default_factory=list)
    """Each of the port's samples that the reference has, too. Several may have the same counterpart."""
    own_only: list[Sample] = field(default_factory=list)
    ref_only: list[Sample] = field(default_factory=list)
    packed: bool = False
    """One side joins several samples into a row."""
    look_alikes: dict[Sample, list[Sample]] = field(default_factory=dict)
    """For a sample of the port, all those of the reference with its most telling input, if there are several."""

    @property
    def is_partial(self) -> bool:
        """The port has more samples than were searched for."""
        return len(self.pairs) + len(self.own_only) < len(self.own)

    @property
    def are_all_alike(self) -> bool:
        """The reference has several samples, and no input tells them apart."""
        fewest = min(len(self.ref), _MOST_LOOK_ALIKES)
        return bool(self.pairs) and all(len(self.look_alikes.get(each.own, ())) >= fewest for each in self.pairs)

    @property
    def repeats(self) -> list[tuple[Sample, Sample]]:
        """The port's samples that it has more often than the reference does, each with its first occurrence."""
        first: dict[Sample, Sample] = {}
        return [(each.own, first[each.ref]) for each in self.pairs if first.setdefault(each.ref, each.own) != each.own]


class _Layout(NamedTuple):
    batch: int
    positions: int | None


def _input(call: LoadedCall, name: str) -> Array:
    return call.inputs[name][None] if call.unbatched else call.inputs[name]


def _table(call: LoadedCall, name: str, layout: _Layout) -> Array | None:
    """An input as rows, positions and features. None if it is not one row for each sample."""
    values = _input(call, name)
    if values.ndim <= layout.batch or values.shape[layout.batch] != call.rows:
        return None
    if layout.positions is None or values.shape[layout.positions : layout.positions + 1] != (call.width,):
        return numpy.moveaxis(values, layout.batch, 0).reshape(call.rows, 1, -1)
    return numpy.moveaxis(values, (layout.batch, layout.positions), (0, 1)).reshape(call.rows, call.width, -1)


def _run_lengths(marks: Array) -> Array:
    """How many marked positions each row begins with."""
    lengths: Array = numpy.where(marks.all(1), marks.shape[1] - 1, marks.argmin(1))
    return lengths


def _filler(tables: list[Array]) -> tuple[float, bool] | None:
    """The value that sequences are padded with, and whether on the left. It is the one that runs on at their ends."""
    runs: Counter[tuple[float, bool]] = Counter()
    for table, left in itertools.product(tables, (False, True)):
        ends = table if left else table[:, ::-1]
        lengths = _run_lengths((ends == ends[:, :1, :1]).all(2))
        for value, length in zip(ends[:, 0, 0].tolist(), lengths.tolist(), strict=True):
            if length > 1 or (length and not value):
                runs[value, left] += length
    for (value, left), length in runs.most_common():
        # A wrong guess at the right end only shortens what is compared. At the left end it would shift the sample.
        if not left or length > 0.8 * sum(int((table == value).all(2).sum()) for table in tables):
            return value, left
    return None


class _Side:
    def __init__(self, calls: Sequence[LoadedCall], names: list[str], layout: _Layout) -> None:
        for call in calls:
            shape = _input(call, names[0]).shape
            call.rows = shape[layout.batch]
            call.width = 1 if layout.positions is None else shape[layout.positions]
        self.tables = [{call: _table(call, name, layout) for call in calls} for name in names]
        anchors = {call: table for call, table in self.tables[0].items() if table is not None}
        filler = None if layout.positions is None else _filler(list(anchors.values()))
        self._is_flat = layout.positions is None
        self.samples: list[Sample] = []
        """Those that are searched for."""
        for call, table in anchors.items():
            padding = numpy.zeros(call.rows, int)
            if filler is not None:
                padding = _run_lengths((table == filler[0]).all(2)[:, :: 1 if filler[1] else -1])
            self.samples += [
                Sample(call, row, size if filler and filler[1] else 0, call.width - size)
                for row, size in enumerate(padding.tolist())
            ]
        self.all_samples = self.samples

    def content(self, sample: Sample, which: int = 0) -> Array | None:
        """Positions and features of one of its inputs."""
        if (table := self.tables[which][sample.call]) is None:
            return None
        row: Array = table[sample.row]
        return row if len(row) == 1 else row[sample.start : sample.start + sample.length]

    def signatures(self, which: int) -> list[Array]:
        """A number for each position, or a few for a sample without positions."""
        found = []
        for sample in self.samples:
            content = self.content(sample, which)
            values = numpy.zeros((0, 1)) if content is None else numpy.nan_to_num(content.astype(float), False, 0, 0, 0)
            weighted = values * (1.5 + numpy.sin(numpy.arange(values.shape[1])))
            bins = numpy.arange(values.size) % _SIGNATURE_BINS
            found.append(numpy.bincount(bins, weighted[0]) if self._is_flat and len(values) else weighted.sum(1))
        return found


def _digests(side: _Side) -> list[int]:
    contents = (side.content(sample) for sample in side.samples)
    return [0 if each is None else xxhash.xxh3_64_intdigest(each.astype(float).tobytes()) for each in contents]


def _limit(own: _Side, ref: _Side) -> None:
    """Of too many samples, keep those that the other side lacks, and on both sides the same choice of the rest."""
    if max(len(own.samples), len(ref.samples)) <= _MOST_SAMPLES:
        return
    digests = _digests(own), _digests(ref)
    shared = Counter(digests[0]) & Counter(digests[1])
    lonely = [[at for at, each in enumerate(side) if each not in shared][:_MOST_SAMPLES] for side in digests]
    room, chosen = max(_MOST_SAMPLES - max(map(len, lonely)), _MOST_SAMPLES // 4), set()
    for digest in sorted(shared):
        if room > 0:
            room -= shared[digest]
            chosen.add(digest)
    for side, own_digests, places in zip((own, ref), digests, lonely, strict=True):
        places += [at for at, each in enumerate(own_digests) if each in chosen][: 2 * _MOST_SAMPLES]
        side.samples = [side.samples[at] for at in sorted(places)]


def _distances(own: list[Array], ref: list[Array]) -> Array:
    """Mean squared differences over the positions that both samples have, against the variance."""
    everything = numpy.concatenate([*own, *ref])
    mean, spread = (everything.mean(), everything.std() or 1.0) if everything.size else (0.0, 1.0)
    longest = max(map(len, (*own, *ref)))

    def padded(signatures: list[Array]) -> tuple[Array, Array]:
        values, present = numpy.zeros((2, len(signatures), longest))
        for row, signature in enumerate(signatures):
            values[row, : len(signature)], present[row, : len(signature)] = (signature - mean) / spread, 1
        return values, present

    (ours, we_have), (theirs, they_have) = padded(own), padded(ref)
    squares = ours**2 @ they_have.T + we_have @ (theirs**2).T - 2 * ours @ theirs.T
    distances: Array = squares / numpy.maximum(we_have @ they_have.T, 1)
    return distances


def _same_values(own: Array | None, ref: Array | None, rounding: float) -> bool:
    if own is None or ref is None or own.shape[1:] != ref.shape[1:]:
        return False
    length = min(len(own), len(ref))
    allowed = rounding * largest(ref.astype(float)) if "f" in (own.dtype.kind, ref.dtype.kind) else 0
    return bool(difference(own[:length], ref[:length]).max() <= allowed)


def _match(own: _Side, ref: _Side, fields: list[tuple[str, str]], rounding: float) -> Pairing:
    pairing = Pairing(own.all_samples, ref.all_samples, fields)
    distances = _distances(own.signatures(0), ref.signatures(0))
    are_alike = distances < 1e-9
    for which in range(1, len(fields)):
        distances += _TIE_BREAKER * numpy.minimum(_distances(own.signatures(which), ref.signatures(which)), 1)
    own_lengths, ref_lengths = (numpy.array([each.length for each in side.samples]) for side in (own, ref))
    distances += 1e-9 * numpy.abs(own_lengths[:, None] - ref_lengths)
    taken = numpy.zeros(len(ref.samples))

    def are_same(here: int, there: int) -> bool:
        ours, theirs = own.samples[here], ref.samples[there]
        # A shorter sample is the beginning of a longer one only if its row had no room for more.
        shorter = min(ours, theirs, key=lambda each: each.length)
        if abs(ours.length - theirs.length) > 2 and shorter.length < shorter.call.width:
            return False
        return _same_values(own.content(ours), ref.content(theirs), rounding)

    for here, sample in enumerate(own.samples):
        near = numpy.flatnonzero(distances[here] <= distances[here].min() + 1e-10)
        there = int(near[taken[near].argmin()])
        if are_same(here, there):
            taken[there] += 1
            pairing.pairs.append(Pair(sample, ref.samples[there]))
            others = [at for at in numpy.flatnonzero(are_alike[here])[:_MOST_LOOK_ALIKES].tolist() if at != there]
            if others := [at for at in others if ref_lengths[at] == ref_lengths[there]]:
                pairing.look_alikes[sample] = [ref.samples[at] for at in (there, *others)]
        else:
            pairing.own_only.append(sample)
    left = numpy.flatnonzero(taken == 0).tolist()
    pairing.ref_only = [ref.samples[at] for at in left if not are_same(int(distances[:, at].argmin()), at)]
    return pairing


def _within(short: _Side, long: _Side) -> list[tuple[Sample, Sample]]:
    """The short side's samples, each with its place in a row of the long side."""
    rows = [(each, long.content(each)) for each in long.samples]
    texts = [(each, row.astype("i8").tobytes()) for each, row in rows if row is not None]
    found = []
    for sample in short.samples:
        content = short.content(sample)
        tokens = b"" if content is None else content.astype("i8").tobytes()
        for part, (row, text) in itertools.product((tokens, tokens[:-8]), texts):
            if len(part) > 8 and (at := text.find(part)) >= 0 and at % 8 == 0:
                found.append((sample, Sample(row.call, row.row, row.start + at // 8, len(part) // 8)))
                break
    return found


def _unpacked(own: _Side, ref: _Side, pairing: Pairing) -> Pairing:
    own_is_long = len(own.samples) < len(ref.samples)
    short, long = (ref, own) if own_is_long else (own, ref)
    found = _within(short, long)
    if len(found) <= max(len(pairing.pairs), len(long.samples)):
        return pairing
    pairs = [Pair(inside, alone) if own_is_long else Pair(alone, inside) for alone, inside in found]
    placed = {alone for alone, _ in found}
    left, inside = [each for each in short.samples if each not in placed], [each for _, each in found]
    if own_is_long:
        return Pairing(inside, ref.samples, pairing.fields, pairs, [], left, packed=True)
    return Pairing(own.samples, inside, pairing.fields, pairs, left, [], packed=True)


def _common_inputs(calls: Sequence[LoadedCall]) -> dict[str, StoredArray]:
    def is_everywhere(name: str, rank: int) -> bool:
        return all(name in each.call.inputs and len(each.call.inputs[name].shape) == rank for each in calls)

    first = calls[0].call.inputs
    return {name: stored for name, stored in first.items() if stored.shape and is_everywhere(name, len(stored.shape))}


def _distinctness(calls: Sequence[LoadedCall], name: str) -> tuple[float, bool]:
    arrays = [call.inputs[name] for call in calls]
    rows = [row.tobytes() for values in arrays for row in values]
    return round(len(set(rows)) / len(rows), 1), not is_mask(arrays[0])


def _mark_unbatched(calls: Sequence[LoadedCall], shape: tuple[int, ...], other: tuple[int, ...]) -> None:
    for call in calls:
        call.unbatched = len(shape) == len(other) - 1 and len(squeezed(shape[1:])) != len(squeezed(other[1:]))


def _layouts(arrays: list[Array]) -> Iterator[_Layout]:
    """Batch first, and else time first. Positions lie along an axis whose size varies, or along a row of tokens."""
    rank = min(each.ndim for each in arrays)
    for batch in range(min(rank, 2)):
        axes = [axis for axis in range(rank) if axis != batch and all(each.ndim == rank for each in arrays)]
        varying = [axis for axis in axes if len({each.shape[axis] for each in arrays}) > 1]
        is_tokens = rank == 2 and all(each.dtype.kind != "f" for each in arrays)
        yield _Layout(batch, next(iter(axes if is_tokens else varying), None))


def _in_order(own: Sequence[LoadedCall], ref: Sequence[LoadedCall]) -> Pairing:
    """For calls that are given no tensor, as a list of texts is none."""
    for call in (*own, *ref):
        call.rows = next((stored.shape[0] for stored in call.call.outputs.values() if stored.shape), 1)
    ours, theirs = ([Sample(call, row) for call in calls for row in range(call.rows)] for calls in (own, ref))
    return Pairing(ours, theirs, own_only=ours, ref_only=theirs)


def pair_samples(own: Sequence[LoadedCall], ref: Sequence[LoadedCall], rounding: float) -> Pairing:
    """`rounding` is how far two equal inputs may lie apart, against their largest value."""
    fields = matching_names(_common_inputs(own), _common_inputs(ref))
    if not fields:
        return _in_order(own, ref)
    fields.sort(key=lambda names: _distinctness(ref, names[1]), reverse=True)
    shapes = own[0].call.inputs[fields[0][0]].shape, ref[0].call.inputs[fields[0][1]].shape
    _mark_unbatched(own, *shapes)
    _mark_unbatched(ref, *reversed(shapes))

    def attempt(layout: _Layout) -> Pairing:
        ours, theirs = (
            _Side(own, [name for name, _ in fields], layout),
            _Side(ref, [name for _, name in fields], layout),
        )
        _limit(ours, theirs)
        pairing = _match(ours, theirs, fields, rounding)
        is_tokens = layout.positions is not None and all(_input(each, fields[0][0]).dtype.kind in "iu" for each in own)
        return _unpacked(ours, theirs, pairing) if is_tokens and (pairing.own_only or pairing.ref_only) else pairing

    def is_complete(pairing: Pairing) -> bool:
        return len(pairing.own) == len(pairing.ref) and not (pairing.own_only or pairing.repeats)

    anchors = [_input(call, name) for calls, name in zip((own, ref), fields[0], strict=True) for call in calls]
    batch_first, *time_first = _layouts(anchors)
    if is_complete(found := attempt(batch_first)) or not time_first:
        return found
    if is_complete(found := attempt(time_first[0])):
        return found
    return attempt(batch_first)  # again, since an attempt sets the calls' rows and widths
