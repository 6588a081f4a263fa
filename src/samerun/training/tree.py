"""Add up values in one fixed binary tree, whichever process holds which leaf."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from samerun.frameworks.protocols import Tensor

T = TypeVar("T")
Terms = dict[int, Tensor]
"""The terms of several sums, by number. A missing one adds nothing."""


def add_terms(left: Terms, right: Terms) -> Terms:
    """Add two sets of terms, and empty `right`.

    The sums are not made in place, since autograd may give two parameters the same memory.
    """
    while right:
        slot, term = right.popitem()
        left[slot] = left[slot] + term if slot in left else term
    return left


def _halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def fold(node: range, leaf: Callable[[int], T], add: Callable[[T, T], T]) -> T:
    """Add up the leaves under a node. It goes depth first, so that only one value per level is alive."""
    if len(node) == 1:
        return leaf(node[0])
    left, right = _halves(node)
    return add(fold(left, leaf, add), fold(right, leaf, add))


def most_subtrees(leaves: int, processes: int) -> int:
    """Each border between two processes splits at most one node on each level of the tree."""
    return min(leaves, 1 + (processes - 1) * leaves.bit_length())


@dataclass(frozen=True)
class Tree:
    """A node is the range of leaves under it, and belongs to the process that owns the first of them."""

    owners: tuple[int, ...]
    """The process of each leaf, in ascending order from 0. It has no bearing on the sum."""
    processes: int

    @classmethod
    def of(cls, costs: Sequence[int], processes: int) -> Tree:
        """Give the processes equally many leaves, or leaves of about equal cost if the step then ends sooner."""
        by_count = [leaf * processes // len(costs) for leaf in range(len(costs))]
        middles = (2 * end - cost for cost, end in zip(costs, itertools.accumulate(costs), strict=True))
        by_cost = [0, *(middle * processes // (2 * sum(costs)) for middle in itertools.islice(middles, 1, None))]

        def longest_time(owners: list[int]) -> int:
            times = [0] * processes
            for owner, cost in zip(owners, costs, strict=True):
                times[owner] += cost
            return max(times)

        return cls(tuple(min(by_count, by_cost, key=longest_time)), processes)

    @property
    def leaves(self) -> int:
        return len(self.owners)

    def owner(self, leaf: int) -> int:
        return self.owners[leaf]

    def subtrees(self, rank: int, node: range | None = None) -> Iterator[range]:
        """The largest nodes that a process can add up alone."""
        node = range(self.leaves) if node is None else node
        if self.owner(node[0]) != self.owner(node[-1]):
            for half in _halves(node):
                yield from self.subtrees(rank, half)
        elif self.owner(node[0]) == rank:
            yield node

    def pieces(self) -> list[range]:
        """The subtrees of all processes, from left to right."""
        return [node for rank in range(self.processes) for node in self.subtrees(rank)]

    def join(
        self, sums: Mapping[range, T], add: Callable[[T, T], T], carry: Callable[[T | None, int, int], T | None]
    ) -> T | None:
        """Combine the sums of all processes' subtrees. The total ends up on rank 0; the others get None.

        `carry(value, source, target)` returns the source's value on the target. Every process calls it for every
        transfer, in the same order, so none waits for one that is waiting for it.
        """

        def visit(node: range) -> T | None:
            if self.owner(node[0]) == self.owner(node[-1]):
                return sums.get(node)
            halves = _halves(node)
            (left, right), (receiver, sender) = map(visit, halves), (self.owner(half[0]) for half in halves)
            if sender != receiver:
                right = carry(right, sender, receiver)
            return None if left is None or right is None else add(left, right)

        return visit(range(self.leaves))
