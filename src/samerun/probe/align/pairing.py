"""Pair each of the port's weights with the reference's that is used in the same way, as the port comes to use it.

By then all that lies before it has the reference's weights, so the two are applied to the same values.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from samerun.record.align import mapping
from samerun.record.align.outcome import Ambiguity, WeightPiece
from samerun.record.align.sketches import Array, squeezed
from samerun.record.align.steps import AlignStep, Rows, Weight, WeightRole, WeightUse

_SAME_INPUT = 1e-3
"""Wide enough that a slight fault earlier on does not undo the pairing."""
_PROJECTIONS = {"q": 0, "query": 0, "wq": 0, "k": 1, "key": 1, "wk": 1, "v": 2, "value": 2, "wv": 2}
_MOST_OPTIONS = 4


class _Option(NamedTuple):
    place: int
    piece: WeightPiece
    sure: bool
    rank: tuple[object, ...]


@dataclass
class Pair:
    transposed: bool
    pieces: list[WeightPiece]
    sure: bool
    """The two were applied to the same values. Otherwise only their shapes and their order speak for it."""


def _size(rows: Rows) -> int:
    return rows[1] - rows[0]


def _shape(weight: Weight, use: WeightUse) -> tuple[int, ...]:
    return weight.shape[::-1] if use.transposed else weight.shape


def _slot(name: str) -> str:
    """Which of a recurrent layer's four weights this is, such as `bias_hh`. Empty for any other weight."""
    found = re.search(r"(weight|bias)_(ih|hh)", name.rpartition(".")[2])
    return found[0] if found else ""


def _projection(name: str) -> int | None:
    words = re.split(r"[._]", ".".join(name.lower().split(".")[-2:]))
    return next((_PROJECTIONS[word] for word in words if word in _PROJECTIONS), None)


def _pattern(name: str) -> str:
    """The name without layer numbers, so that it is equal for the same weight of every layer in a stack."""
    parts = name.split(".")
    return ".".join([*("#" if part.isdecimal() else part for part in parts[:-2]), *parts[-2:]])


def _gaps(rows: Rows, taken: list[Rows]) -> list[Rows]:
    gaps, start = [], rows[0]
    for low, high in [*sorted(taken), (rows[1], rows[1])]:
        if min(low, rows[1]) > start:
            gaps.append((start, min(low, rows[1])))
        start = max(start, high)
    return gaps


class Pairing:
    def __init__(self, choices: dict[str, int], given: dict[str, list[str]]) -> None:
        self.pairs: dict[int, Pair] = {}
        self.ambiguities: list[Ambiguity] = []
        self._choices, self._given = choices, given
        self._weights: dict[int, Weight] = {}
        self._ref = AlignStep(0, "")
        self._offered: list[WeightUse] = []
        self._spent: set[int] = set()
        self._fresh: set[int] = set()

    def offer(self, step: AlignStep) -> None:
        """The weights that the reference first used in this step can be paired during it."""
        self._ref, self._spent, self._fresh = step, set(), set()
        self._offered = [use for node in step.nodes.values() for use in node.uses if use.weight in step.initial]

    def pair(self, weight: Weight, use: WeightUse) -> bool:
        """True if the weight has got new pieces."""
        known = self.pairs.get(weight.number)
        covered = known is not None and not _gaps(use.rows, [piece.rows for piece in known.pieces])
        if covered and known is not None and (known.sure or weight.number not in self._fresh):
            return False
        if known is not None and not covered and known.transposed != use.transposed:
            return False
        self._weights[weight.number] = weight
        if weight.name in self._given:
            pieces = mapping.pieces(self._given[weight.name], weight, use, self._ref.weights, self._offered)
            sure, covered = True, True
        else:
            pieces, sure = self._following(weight, use) or self._chosen(weight, use)
        if not pieces or (covered and not sure):
            return False
        if sure:
            self._displace(pieces)
        earlier = known.pieces if known is not None and not covered else []
        self.pairs[weight.number] = Pair(use.transposed, earlier + pieces, sure)
        self._fresh.add(weight.number)
        return True

    def _displace(self, pieces: list[WeightPiece]) -> None:
        for number, pair in list(self.pairs.items()):
            taken = (
                (theirs.ref_rows, [ours.ref_rows for ours in pieces if ours.ref == theirs.ref])
                for theirs in pair.pieces
            )
            if not pair.sure and number in self._fresh and any(_gaps(rows, ours) != [rows] for rows, ours in taken):
                del self.pairs[number]

    def _partner(self, weight: Weight, use: WeightUse) -> Pair | None:
        follows = (
            WeightRole.SCALE <= use.role <= WeightRole.VARIANCE
            and len(squeezed(weight.shape)) <= 1
            and not _slot(weight.name)
        )
        return self.pairs.get(use.after[0]) if follows and use.after else None

    def _following(self, weight: Weight, use: WeightUse) -> tuple[list[WeightPiece], bool] | None:
        """Pair a bias with the bias that the reference uses after the counterpart of its matrix."""
        if (partner := self._partner(weight, use)) is None or use.after is None:
            return None
        pieces, start = [], use.rows[0]
        for piece in partner.pieces:
            if _gaps(piece.rows, [use.after[1]]):
                continue
            for other in self._offered:
                after = other.after if other.role is use.role else None
                if after and after[0] == piece.ref and not _gaps(piece.ref_rows, [after[1]]):
                    break
            else:
                return None
            low, high = (
                other.rows[0] + (at - after[1][0]) * _size(other.rows) // _size(after[1]) for at in piece.ref_rows
            )
            pieces.append(WeightPiece(other.weight, (low, high), False, (start, start + high - low)))
            start += high - low
        return (pieces, partner.sure) if start == use.rows[1] else None

    def _chosen(self, weight: Weight, use: WeightUse) -> tuple[list[WeightPiece], bool]:
        taken: list[_Option] = []
        ambiguities, start = [], use.rows[0]
        while start < use.rows[1]:
            options = self._options(weight, use, start, taken, shared=False)
            if not taken and not any(option.sure for option in options):
                options = self._options(weight, use, start, taken, shared=True) or options
            sure = [option for option in options if option.sure]
            if not taken and sure and all(map(self._is_odd_part, sure)):
                options = [option for option in options if not option.sure and self._is_whole(option, use)] or options
            if not options:
                return [], False
            options = self._alike(weight, sorted(options, key=lambda option: option.rank))
            key = f"{_pattern(weight.name)}[{start}]"
            ambiguities.append(Ambiguity(key, len(options), weight.number, self._group(options[0].place)))
            taken.append(options[min(self._choices.get(key, 0), len(options) - 1)])
            start = taken[-1].piece.rows[1]
        self.ambiguities += ambiguities
        self._spent.update(option.place for option in taken)
        return [option.piece for option in taken], all(option.sure for option in taken)

    def _is_odd_part(self, option: _Option) -> bool:
        """More likely a layer that follows one that the port has left out, than a part of a fused one."""
        return _size(self._offered[option.place].rows) not in (_size(option.piece.rows) * times for times in (1, 2, 3))

    def _is_whole(self, option: _Option, use: WeightUse) -> bool:
        return _size(self._offered[option.place].rows) == _size(option.piece.rows) == _size(use.rows)

    def _group(self, index: int) -> int:
        given = self._offered[index].given
        return next(other.weight for other in self._offered if other.given == given)

    def _alike(self, weight: Weight, ranked: list[_Option]) -> list[_Option]:
        """The best option, and the options that nothing seen so far tells apart from it."""
        best, uses = ranked[0], self._offered
        if _slot(weight.name):
            return [best]
        given = uses[best.place].given
        same = (each for each in ranked if each.rank[:2] == best.rank[:2] and uses[each.place].given == given)
        return list({option.piece: option for option in same}.values())[:_MOST_OPTIONS]

    def _options(
        self, weight: Weight, use: WeightUse, start: int, taken: list[_Option], *, shared: bool
    ) -> list[_Option]:
        """With `shared`, among the further uses of weights that are paired already: the port may have two for one."""
        claims: dict[int, list[tuple[Rows, bool]]] = {}
        siblings = set()
        for number, pair in self.pairs.items():
            for piece in pair.pieces if number != weight.number or pair.sure else ():
                claims.setdefault(piece.ref, []).append((piece.ref_rows, pair.sure))
                if self._weights[number].owner == weight.owner:
                    siblings.add(self._ref.weights[piece.ref].owner)
        options, alone = [], self._partner(weight, use) is not None and use.role is WeightRole.SHIFT
        for index, other in enumerate(self._offered):
            theirs = self._ref.weights[other.weight]
            if theirs.statistic != weight.statistic or (weight.statistic and other.role is not use.role):
                continue
            if (alone and other.after and len(theirs.shape) == 1) or (
                taken and other.given != self._offered[taken[0].place].given
            ):
                continue
            sure = bool(use.given and other.given and use.given.distance(other.given) < _SAME_INPUT)
            sure &= (
                use.role is other.role
                or WeightRole.OTHER in (use.role, other.role)
                or max(use.role, other.role) < WeightRole.TABLE
            )
            if (not sure and use.learning != other.learning) or (
                shared and (not sure or index in self._spent or not self._repeats(index))
            ):
                continue
            claimed = [] if shared else [rows for rows, firm in claims.get(other.weight, ()) if firm or not sure]
            claimed += [option.piece.ref_rows for option in taken if option.piece.ref == other.weight]
            for piece in self._fitting(weight, use, start, other, _gaps(other.rows, claimed), sure):
                third = (
                    piece.ref_rows[0] * 3 // math.prod(theirs.shape)
                    if _size(piece.ref_rows) * 3 == math.prod(theirs.shape)
                    else None
                )
                hint = _projection(theirs.name) if third is None else third
                wanted = len(taken) if _size(piece.rows) * 3 == _size(use.rows) else _projection(weight.name)
                rank = (
                    (
                        _slot(weight.name) != _slot(theirs.name),
                        bool(_slot(weight.name)) and theirs.owner not in siblings,
                        not sure,
                    ),
                    (use.role is not other.role, weight.trainable != theirs.trainable),
                    sure and use.given is not None and other.given is not None and use.given.rearranges(other.given),
                    sure and weight.name != theirs.name and (wanted is None or hint != wanted),
                    sure and _size(piece.rows) != _size(use.rows) and _size(piece.rows) * 3 != _size(use.rows),
                    index,
                )
                options.append(_Option(index, piece, sure, rank))
        return options

    def _repeats(self, index: int) -> bool:
        return any(earlier.weight == self._offered[index].weight for earlier in self._offered[:index])

    def _fitting(
        self, weight: Weight, use: WeightUse, start: int, other: WeightUse, free: list[Rows], sure: bool
    ) -> list[WeightPiece]:
        theirs, needed = self._ref.weights[other.weight], use.rows[1] - start
        ours_shape, their_shape = _shape(weight, use), _shape(theirs, other)
        if use.role is other.role is WeightRole.MATRIX:
            if ours_shape[1:] != their_shape[1:]:
                return []
            pieces = []
            for low, high in free:
                size, lengths = min(needed, high - low), sorted((_size(use.rows), _size(other.rows)))
                if sure or lengths[1] in (lengths[0], 2 * lengths[0], 3 * lengths[0]):
                    places = range(low, high, size) if (high - low) % size == 0 else [low]
                    pieces += [
                        WeightPiece(other.weight, (at, at + size), other.transposed, (start, start + size))
                        for at in places[:_MOST_OPTIONS]
                    ]
            return pieces
        if free != [other.rows] or _size(other.rows) != needed or start != use.rows[0]:
            return []
        ours_shape, their_shape = squeezed(ours_shape), squeezed(their_shape)
        turns = [False] if ours_shape == their_shape or len(ours_shape) == 1 else []
        # Only a product tells which way round a matrix lies.
        if (
            len(theirs.shape) == len(ours_shape) == 2
            and ours_shape == their_shape[::-1]
            and WeightRole.OTHER in (use.role, other.role)
        ):
            turns.append(True)
        return [WeightPiece(other.weight, other.rows, other.transposed != turn, use.rows) for turn in turns]

    def keep_only(self, numbers: set[int]) -> None:
        """A weight that leads to no loss, such as an unused pooler's, has no counterpart."""
        for number in self._fresh - numbers:
            self.pairs.pop(number, None)


def compose(pair: Pair, fetch: Callable[[int], Array | None], base: Array) -> Array:
    """The reference's values in the layout of the port's weight. Where it has none, those of `base`."""
    flat: Array | None = None
    for piece in pair.pieces:
        if (values := fetch(piece.ref)) is None:
            continue
        if values.size == base.size == _size(piece.rows):
            turned = values.T if piece.ref_transposed else values
            return turned.reshape(base.shape[::-1]).T if pair.transposed else turned.reshape(base.shape)
        if flat is None:
            flat = numpy.array(base.T if pair.transposed else base, order="C").reshape(-1)
        flat[slice(*piece.rows)] = (values.T if piece.ref_transposed else values).reshape(-1)[slice(*piece.ref_rows)]
    if flat is None:
        return base
    return flat.reshape(base.shape[::-1]).T if pair.transposed else flat.reshape(base.shape)
