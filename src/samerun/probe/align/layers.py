"""Find the reference's output of a layer, in the layout of the port's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from samerun.record.align.outcome import WeightPiece
from samerun.record.align.sketches import Array, squeezed
from samerun.record.align.step_files import Arrays
from samerun.record.align.steps import AlignStep, Node, WeightRole

_SAMPLES = 24
_TRIED_CALLS = 8
_MOST_AXES = 5


class Counterpart(NamedTuple):
    node: Node
    values: Array


def _layouts(values: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """As it is, then with its axes exchanged: one side may have time first, or channels last."""
    yield values.reshape(shape)
    ours, theirs = squeezed(shape), squeezed(values.shape)
    if len(ours) >= len(theirs):
        for order in itertools.islice(
            itertools.permutations(range(len(ours))), 1, None if len(ours) <= _MOST_AXES else 1
        ):
            yield values.reshape([ours[axis] for axis in order]).transpose(numpy.argsort(order))
    elif len(theirs) <= _MOST_AXES:
        for order in itertools.islice(itertools.permutations(range(len(theirs))), 1, None):
            yield values.reshape(theirs).transpose(order)


def _fits(own: Array, other: Array, scale: float) -> bool:
    """True if most sampled values agree. A few may differ, as rows of padding do."""
    places = numpy.arange(1, _SAMPLES + 1) * 2654435761 % own.size
    return bool((numpy.abs(own.flat[places] - other.flat[places]) <= 1e-2 * scale).mean() > 0.6)


class Layers:
    def __init__(self, step: AlignStep, arrays: Arrays) -> None:
        self._arrays = arrays
        self._calls: dict[int, list[Node]] = {}
        self._turns: dict[WeightPiece, int] = {}
        for node in step.nodes.values():
            if node.output is not None:
                self._calls.setdefault(node.uses[-1].weight, []).append(node)

    def _part(self, node: Node, piece: WeightPiece) -> Array | None:
        """What the piece's rows of the weight gave."""
        assert node.output is not None
        (low, high), values = node.uses[-1].rows, self._arrays.get(node.output)
        if piece.ref_rows == (low, high):
            return values
        if node.uses[0].role is WeightRole.KERNEL or not values.ndim:
            return None
        return values[..., slice(*((at - low) * values.shape[-1] // (high - low) for at in piece.ref_rows))]

    def _calls_of(self, piece: WeightPiece) -> list[Node]:
        calls = self._calls.get(piece.ref, [])
        return [node for node in calls if node.uses[-1].rows[0] <= piece.ref_rows[0] < node.uses[-1].rows[1]]

    def counterpart(self, pieces: list[WeightPiece], own: Array) -> Counterpart | None:
        calls = [self._calls_of(piece) for piece in pieces]
        count, turn = min(map(len, calls), default=0), self._turns.get(pieces[0], 0) if pieces else 0
        found = None
        # A shared layer is called several times, maybe in another order.
        for index in [(turn + more) % count for more in range(min(count, _TRIED_CALLS))]:
            parts = [
                part
                for nodes, piece in zip(calls, pieces, strict=True)
                if (part := self._part(nodes[index], piece)) is not None
            ]
            if sum(part.size for part in parts) != own.size or len({part.shape[:-1] for part in parts}) != 1:
                continue
            node, values = calls[0][index], parts[0] if len(parts) == 1 else numpy.concatenate(parts, -1)
            scale = float(numpy.abs(values.flat[:: values.size // 64 + 1]).mean())
            for layout in _layouts(values, own.shape):
                if _fits(own, layout, scale):
                    self._turns[pieces[0]] = index + 1
                    return Counterpart(node, layout.reshape(own.shape))
            found = found or Counterpart(node, values.reshape(own.shape))
        if pieces:
            self._turns[pieces[0]] = turn + 1
        return found
