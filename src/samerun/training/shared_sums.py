"""Add up gradients in memory that forked processes share, which is many times faster than sending them."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Callable, Mapping, Sequence

import numpy

from samerun.frameworks.backend import Array, Tensors
from samerun.frameworks.protocols import Tensor
from samerun.training.tree import Terms, Tree

_CACHE_LINE = 64


def _room(nbytes: int) -> int:
    return -(-nbytes // _CACHE_LINE) * _CACHE_LINE


class SharedSums:
    """Must be created before the fork.

    It has an area for each subtree of a step, with room for every parameter's gradient. An area takes memory only
    once it is used.
    """

    def __init__(self, tensors: Tensors, parameters: Sequence[Tensor], subtrees: int) -> None:
        self._tensors = tensors
        kinds = [(array.dtype, array.shape, array.nbytes) for array in map(tensors.to_numpy, parameters)]
        *starts, end = itertools.accumulate((_room(nbytes) for *_, nbytes in kinds), initial=0)

        def area() -> list[Array]:
            memory = mmap.mmap(-1, end + _CACHE_LINE)  # unlike a named one, it is not limited by the size of /dev/shm
            return [
                numpy.ndarray(shape, dtype, memory, at) for (dtype, shape, _), at in zip(kinds, starts, strict=True)
            ]

        self.slots = range(len(parameters))
        self._areas = [area() for _ in range(subtrees)]

    def total(
        self,
        tree: Tree,
        rank: int,
        sums: Mapping[range, Terms],
        slots: Mapping[int, Tensor],
        meet: Callable[[], object],
    ) -> Terms:
        """Each process adds up its own slice of every tensor. All must pass a barrier again before the next call.

        `slots` gives a tensor of the shape of each sum, which may have fewer rows than its parameter.
        """
        used = {slot: (slice(like.shape[0]) if len(like.shape) else ...) for slot, like in slots.items()}
        parts = ({slot: area[slot][rows] for slot, rows in used.items()} for area in self._areas)
        areas = dict(zip(tree.pieces(), parts, strict=False))
        for (node, terms), slot in itertools.product(sums.items(), slots):
            # Adding -0.0 changes no bit of any number, so it stands for a missing term.
            areas[node][slot][...] = self._tensors.to_numpy(terms.pop(slot)) if slot in terms else -0.0

        def add(left: dict[int, Array], right: dict[int, Array]) -> dict[int, Array]:
            for slot in slots:
                ours = slice(*(left[slot].size * edge // tree.processes for edge in (rank, rank + 1)))
                left[slot].reshape(-1)[ours] += right[slot].reshape(-1)[ours]
            return left

        meet()
        with numpy.errstate(all="ignore"):  # what is not finite is reported later, by name
            tree.join(areas, add, lambda area, _source, _target: area)
        meet()
        return {slot: self._tensors.from_numpy(self._areas[0][slot][rows]) for slot, rows in used.items()}
