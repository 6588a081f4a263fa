"""The processes of a run, and their collective operations."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy

from samerun.checkpoints.own import Arrays
from samerun.errors import SamerunError
from samerun.frameworks.backend import Channel, Tensors
from samerun.frameworks.protocols import Tensor
from samerun.training.pipes import Pipes
from samerun.training.shared_sums import SharedSums
from samerun.training.tree import Terms, Tree

T = TypeVar("T")


class ForkLinks(NamedTuple):
    """Faster links between processes forked from one parent. Processes that a launcher started use only the channel."""

    pipes: Pipes
    sums: SharedSums


class ProcessGroup:
    """All its methods must be called by every process, in the same order."""

    def __init__(self, tensors: Tensors, channel: Channel | None, forks: ForkLinks | None = None) -> None:
        self._tensors, self._channel, self._forks = tensors, channel, forks
        self.rank, self.size = (0, 1) if channel is None else (channel.rank, channel.size)

    def _carry_array(self, channel: Channel, array: Any, source: int, target: int) -> Any:
        tensor = self._tensors.from_numpy(array) if self.rank in (source, target) else None
        channel.carry(tensor, source, target)
        return self._tensors.to_numpy(tensor) if self.rank == target else array

    def _carry_bytes(self, channel: Channel, payload: bytes, source: int, target: int) -> bytes:
        """Send the source's payload to the target, which returns it. Every other process returns its own payload."""
        (size,) = self._carry_array(channel, numpy.array([len(payload)], numpy.int64), source, target)
        array = numpy.empty(size, numpy.uint8) if self.rank == target else numpy.frombuffer(payload, numpy.uint8)
        return bytes(self._carry_array(channel, array, source, target).data)

    def _exchange(self, channel: Channel, ours: bytes) -> list[bytes]:
        if self._forks is not None:
            return self._forks.pipes.exchange(ours)
        channel.meet()
        others = range(1, self.size)
        everyones = pickle.dumps([ours, *(self._carry_bytes(channel, ours, rank, 0) for rank in others)])
        for rank in others:
            everyones = self._carry_bytes(channel, everyones, 0, rank)
        return list(pickle.loads(everyones))

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, by rank. The values are pickled, so they should be small."""
        if self._channel is None:
            return [value]
        return [pickle.loads(payload) for payload in self._exchange(self._channel, pickle.dumps(value))]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. All get its result, or its error."""
        result: Any = None
        try:
            result = work() if self.rank == 0 else None
        except (SamerunError, OSError) as error:
            self.all_gather((None, error))
            raise
        result, failure = self.all_gather((result, None))[0]
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]

    def broadcast(self, arrays: Arrays) -> Arrays:
        """Give every process the arrays of rank 0."""
        if (channel := self._channel) is None:
            return arrays
        layout = self.all_gather({name: (array.shape, array.dtype) for name, array in arrays.items()})[0]
        received = {}
        for name, (shape, dtype) in layout.items():
            array = numpy.require(arrays[name], requirements="C") if self.rank == 0 else numpy.empty(shape, dtype)
            if array.size:
                raw = self._tensors.from_numpy(array.reshape(-1).view(numpy.uint8))
                channel.broadcast(raw)
                array = array if self.rank == 0 else self._tensors.to_numpy(raw).view(dtype).reshape(shape)
            received[name] = array
        return received

    def all_reduce(self, tree: Tree, sums: Mapping[range, Terms], shapes: Mapping[int, Tensor]) -> Terms:
        """Finish the sums that `shapes` lists, and give them to every process. This consumes `sums`.

        Copy the results: how they lie in memory depends on the number of processes, and so may a kernel's rounding.
        """
        if self._channel is None:
            (terms,) = sums.values()
            return terms
        totals: Terms = {}
        if self._forks is not None:
            slots = {slot: like for slot, like in shapes.items() if slot in self._forks.sums.slots}
            totals = self._forks.sums.total(tree, self.rank, sums, slots, lambda: self.all_gather(None))
        by_type: dict[object, dict[int, Tensor]] = {}
        for slot, like in shapes.items():
            if slot not in totals:
                by_type.setdefault(like.dtype, {})[slot] = like
        for alike in by_type.values():
            totals |= self._total_of_one_type(self._channel, tree, sums, alike)
        return totals

    def _total_of_one_type(
        self, channel: Channel, tree: Tree, sums: Mapping[range, Terms], shapes: Mapping[int, Tensor]
    ) -> Terms:
        tensors, like = self._tensors, next(iter(shapes.values()))
        sizes = {slot: int(numpy.prod(tensor.shape)) for slot, tensor in shapes.items()}

        def packed(terms: Terms) -> Tensor:
            # Adding -0.0 changes no bit of any number, so it stands for a missing term. 0.0 would change -0.0.
            parts = [terms.pop(slot) if slot in terms else tensors.full(like, n, -0.0) for slot, n in sizes.items()]
            return tensors.flatten(parts)

        def carry(vector: Tensor | None, source: int, target: int) -> Tensor | None:
            if self.rank == target:
                vector = tensors.full(like, sum(sizes.values()), None)
            channel.carry(vector, source, target)
            return vector if self.rank == target else None

        vectors = {node: packed(terms) for node, terms in sums.items()}
        total = tree.join(vectors, lambda left, right: left.add_(right), carry)
        if total is None:
            total = next(iter(vectors.values())) if vectors else tensors.full(like, sum(sizes.values()), None)
        channel.broadcast(total)
        totals, start = {}, 0
        for slot, size in sizes.items():
            totals[slot] = total[start : start + size].reshape(shapes[slot].shape)
            start += size
        return totals
