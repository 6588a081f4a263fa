"""Which tensors of one side's step have an equal on the other side, and where the two graphs part."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from samerun.record.align.sketches import SAME, Sketch, squeezed
from samerun.record.align.steps import AlignStep, Node

_RECURRENT = re.compile(r"(LSTM|GRU|RNN)\(")


def _is_flags(sketch: Sketch) -> bool:
    return bool(sketch.ranks) and sketch.counts[1:] == (0, 0) and set(sketch.ranks[:-1]) <= {0.0, 1.0}


def _same_constant(own: Sketch, other: Sketch, near: float) -> bool:
    """Whether two constants are equivalent. One may be the other repeated along an axis, or its inverted mask."""
    small, large = sorted((own.counts[0], other.counts[0]))
    if large % small or own.counts[1] * other.counts[0] != other.counts[1] * own.counts[0]:
        return False
    if not own.ranks or not other.ranks:
        return own.ranks == other.ranks
    if _is_flags(own) and _is_flags(other) and math.isclose(own.ranks[-1], 1 - other.ranks[-1], abs_tol=1e-9):
        return True
    allowed = near * max(own.scale, other.scale)
    return small != large and all(abs(own.ranks[at] - other.ranks[at]) <= allowed for at in (0, -2, -1))


def _exposed(step: AlignStep) -> list[Node]:
    """The nodes that a script can see: all but the intermediate results of recurrent layers."""
    taken = {edge.node for node in step.nodes.values() for edge in node.inputs if not _RECURRENT.match(node.layer)}
    return [node for node in step.nodes.values() if node.number in taken or not _RECURRENT.match(node.layer)]


class SideGraph:
    """One side's step, with what each of its tensors equals in the other side's step."""

    def __init__(self, step: AlignStep, other: AlignStep, near: float = SAME) -> None:
        self.step, self.nodes = step, step.nodes
        self._near = max(near, 4 * epsilon) if (epsilon := max(step.epsilon, other.epsilon)) > SAME else near
        self._others: dict[tuple[int, int, int], list[Node]] = defaultdict(list)
        self._constants = [node for node in other.nodes.values() if not node.learned]
        self._exposed = {node.number for node in _exposed(other)}
        self._equals: dict[int, list[Node]] = {}
        self._consumers: dict[int, list[Node]] = defaultdict(list)
        for node in other.nodes.values():
            self._others[node.sketch.counts].append(node)
        for node in step.nodes.values():
            for edge in node.inputs:
                self._consumers[edge.node].append(node)

    def inputs(self, node: Node) -> list[Node]:
        return [self.nodes[edge.node] for edge in node.inputs if edge.node in self.nodes]

    def consumers(self, node: Node) -> list[Node]:
        return self._consumers[node.number]

    def equals(self, node: Node) -> list[Node]:
        """The other side's tensors with these values, in any layout."""
        if node.number not in self._equals:
            alike = self._others[node.sketch.counts]
            self._equals[node.number] = [each for each in alike if node.sketch.distance(each.sketch) <= self._near]
        return self._equals[node.number]

    def agrees(self, node: Node) -> bool:
        if node.counterpart is not None:  # a layer, which was compared element by element
            return not node.differs
        own, equals = node.sketch, self.equals(node)
        if not equals:
            return not node.learned and any(_same_constant(own, each.sketch, self._near) for each in self._constants)
        shaped_alike = [each.sketch for each in equals if squeezed(each.sketch.shape) == squeezed(own.shape)]
        return not shaped_alike or not all(map(own.rearranges, shaped_alike))

    def reach(self, starts: Iterable[Node], onwards: Callable[[Node], Iterable[Node]]) -> list[Node]:
        """`starts` and every node that `onwards` leads to from them, in the order in which they were made."""
        found = {node.number: node for node in starts}
        waiting = list(found.values())
        while waiting:
            for node in onwards(waiting.pop()):
                if node.number not in found:
                    found[node.number] = node
                    waiting.append(node)
        return [found[number] for number in sorted(found)]

    def differing(self, node: Node) -> list[Node]:
        if self._is_stray(node):
            return []
        return [
            each for each in self.inputs(node) if not self.agrees(each) or self._is_idle(each) or self._is_stray(each)
        ]

    def _is_stray(self, node: Node) -> bool:
        """Whether the other side computes this tensor only inside a recurrent layer."""
        equals = self.equals(node) if node.learned and not _RECURRENT.match(node.layer) else []
        return bool(equals) and not any(each.number in self._exposed for each in equals)

    def _is_idle(self, node: Node) -> bool:
        """Whether the node agrees only because its op returned one input unchanged, while another input differs."""
        inputs = [each for each in self.inputs(node) if each.learned]
        unchanged = any(each.sketch.ranks == node.sketch.ranks for each in inputs)
        return unchanged and not all(map(self.agrees, inputs)) and any(map(self.agrees, inputs))

    def divergence(self, targets: list[Node], after: Collection[int] = ()) -> Divergence:
        """Walk back from tensors that differ, for as long as they differ. Prefer an op that takes one of `after`."""
        wrong = self.reach(targets, self.differing)
        learned = [node for node in wrong if node.learned] or wrong
        op = next((node for node in learned if any(edge.node in after for edge in node.inputs)), learned[0])
        constants = [node for node in self.reach([op], self.differing) if not node.learned and node is not op]
        constants = [
            node
            for node in constants
            if node.entered or len(set(node.sketch.ranks[:-1])) + bool(node.sketch.counts[1]) > 1
        ]
        return Divergence(op, constants, wrong)


class Divergence(NamedTuple):
    op: Node
    """The first op on learned values whose result the other side does not have."""
    constants: list[Node]
    """What it took from the data or from constants that the other side does not have either, earliest first."""
    wrong: list[Node]
    """All that differs on the way to the targets."""
