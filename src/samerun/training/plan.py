"""Which samples each step takes, and how it is cut and seeded: all pure functions of the seed and the step."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy
import xxhash
from numpy.typing import NDArray

_ROUNDS = 8
_ODD = 0x9E3779B97F4A7C15

Length = Callable[[int], int]


@dataclass(frozen=True)
class MicroBatch:
    samples: tuple[int, ...]
    seed: int
    cost: int = 1
    """How long it should take, compared with the others of its step. At least 1."""


def key(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def _scramble(values: NDArray[numpy.uint64], round_key: int) -> NDArray[numpy.uint64]:
    values = values + numpy.uint64(round_key)
    for _ in range(2):
        values = values * numpy.uint64(_ODD)
        values ^= values >> numpy.uint64(32)
    return values


def shuffled(positions: range, size: int, order_key: int) -> list[int]:
    """Part of a permutation of range(size), at a cost that depends on neither the size nor the positions.

    A Feistel network permutes the smallest square that holds the range; what lands outside goes through it again.
    """
    side = numpy.uint64(math.isqrt(size - 1) + 1)
    values = numpy.array(positions, numpy.uint64)
    pending = numpy.ones(len(values), bool)
    while pending.any():
        left, right = numpy.divmod(values[pending], side)
        for turn in range(_ROUNDS):
            left, right = right, (left + _scramble(right, key(order_key, turn)) % side) % side
        values[pending] = left * side + right
        pending = values >= size
    return [int(value) for value in values]


def cut(samples: Sequence[int], most: int) -> list[tuple[int, ...]]:
    """Split the samples into the fewest parts of at most `most` samples. Their sizes differ by one at most."""
    count = math.ceil(len(samples) / most)
    return [tuple(samples[len(samples) * at // count : len(samples) * (at + 1) // count]) for at in range(count)]


def _balanced(parts: list[tuple[int, ...]], cost: Callable[[tuple[int, ...]], int]) -> list[tuple[int, ...]]:
    """Order the parts so that the two halves take about equally long, and likewise the halves of each half."""
    if len(parts) <= 2:
        return parts
    halves: tuple[list[tuple[int, ...]], ...] = ([], [])
    room, load = [(len(parts) + 1) // 2, len(parts) // 2], [0, 0]
    for part in sorted(parts, key=cost, reverse=True):
        side = min((side for side in (0, 1) if len(halves[side]) < room[side]), key=load.__getitem__)
        halves[side].append(part)
        load[side] += cost(part)
    return _balanced(halves[0], cost) + _balanced(halves[1], cost)


def _dealt(lengths: Mapping[int, int], sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """Split the samples into parts of these sizes, with about equal total lengths.

    The longest sample is placed first, and each goes to the part with the lowest total.
    """
    parts: list[list[int]] = [[] for _ in sizes]
    unfilled = [(0, at) for at in range(len(sizes))]
    for sample in sorted(lengths, key=lengths.__getitem__, reverse=True):
        load, at = heapq.heappop(unfilled)
        parts[at].append(sample)
        if len(parts[at]) < sizes[at]:
            heapq.heappush(unfilled, (load + lengths[sample], at))
    return list(map(tuple, parts))


@dataclass(frozen=True)
class BatchPlan:
    seed: int
    size: int
    batch_size: int
    micro_batch: int
    drop_last: bool = False
    length: Length | None = None
    packed: bool = False
    """Whether a micro-batch takes as long as its lengths add up to, and not as if all were its longest."""

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch_size if self.drop_last else math.ceil(self.size / self.batch_size)

    @property
    def most_micro_batches(self) -> int:
        return math.ceil(min(self.batch_size, self.size) / self.micro_batch)

    def samples(self, step: int) -> list[int]:
        epoch, at = divmod(step, self.steps_per_epoch)
        positions = range(at * self.batch_size, min((at + 1) * self.batch_size, self.size))
        return shuffled(positions, self.size, key("order", self.seed, epoch))

    def seed_for(self, step: int, index: int) -> int:
        """A micro-batch's seed.

        torch keeps only 32 bits, so seeds come from a counter: hashes could collide in a run.
        """
        number = step * (self.most_micro_batches + 1) + index
        return (number * _ODD + key("draws", self.seed)) % 2**32

    def micro_batches(self, step: int) -> list[MicroBatch]:
        samples = self.samples(step)
        lengths = {sample: self.length(sample) for sample in samples} if self.length else {}

        def cost(part: tuple[int, ...]) -> int:
            return len(part) * lengths[part[-1]] if lengths and not self.packed else 1

        if not lengths:
            parts = cut(samples, self.micro_batch)
        elif self.packed:
            parts = _dealt(lengths, [len(part) for part in cut(samples, self.micro_batch)])
        else:
            parts = _balanced(cut(sorted(samples, key=lengths.__getitem__), self.micro_batch), cost)
        return [
            MicroBatch(part, self.seed_for(step, index), max(1, int(cost(part)))) for index, part in enumerate(parts)
        ]
