"""Add up values in one fixed binary tree, whichever process holds which leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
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


@dataclass(frozen=True)
class Tree:
    """A node is the range of leaves under it, and belongs to the process that owns the first of them."""

    leaves: int
    processes: int

    def owner(self, leaf: int) -> int:
        return leaf * self.processes // self.leaves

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
