"""Pair the tensors of two sets of weights by name, through wrappers, prefixes and the two frameworks' layouts."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from samerun.checkpoints import layout
from samerun.checkpoints.layout import Route, Weights
from samerun.checkpoints.stored import Shape, some
from samerun.errors import CheckpointError

_DEEPEST_PREFIX = 3
_MOST_NAMESAKES = 64

Prefixes = tuple[str, str]
"""A prefix of the source's names, and the prefix that the target has in its place."""


@dataclass(frozen=True)
class Match:
    routes: Mapping[str, Route]
    """How each matched tensor is made from the source, by the target's name."""
    misfits: Mapping[str, Route]
    """Tensors whose names match but whose shapes differ."""
    undecided: tuple[str, ...]
    """Among the routes: square matrices that may or may not need transposing."""
    missing: tuple[str, ...]
    """The target's tensors that no name in the source matches."""
    unused: tuple[str, ...]
    """The source's tensors that nothing in the target matches."""
    notes: tuple[str, ...]


def _cuts(name: str) -> list[tuple[str, str]]:
    """Each prefix of a name, from the empty one, with the rest."""
    ends = [0, *(index + 1 for index, letter in enumerate(name) if letter == ".")]
    return [(name[:end], name[end:]) for end in ends[: _DEEPEST_PREFIX + 1]]


def _votes(offered: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> dict[Prefixes, set[tuple[str, str]]]:
    """For each change of prefix, the names that it would pair."""
    by_rest = collections.defaultdict(list)
    for name in wanted:
        for prefix, rest in _cuts(name):
            by_rest[rest].append((prefix, name))
    votes = collections.defaultdict(set)
    for name, shape in offered.items():
        for prefix, rest in _cuts(name):
            for theirs, namesake in by_rest[rest][:_MOST_NAMESAKES] if "." in rest or not prefix else ():
                if sorted(shape) == sorted(wanted[namesake]):
                    votes[prefix, theirs].add((name, namesake))
            if "." not in rest and rest in wanted and sorted(shape) == sorted(wanted[rest]):
                votes[prefix, ""].add((name, rest))
    return votes


def _prefixes(offered: Mapping[str, Shape], wanted: Mapping[str, Shape], swap: bool) -> Prefixes:
    direct = len(offered.keys() & wanted.keys())
    if direct == min(len(offered), len(wanted)) and direct > 2:
        return "", ""

    def plausible(prefixes: Prefixes, pairs: set[tuple[str, str]]) -> bool:
        """Swapping one prefix for another must pair most of the model, since two unrelated layers may happen to fit."""
        if not all(prefixes):
            return True
        renumbered = all(prefix[-2:-1].isdigit() for prefix in prefixes)
        return swap and not renumbered and 2 * len(pairs) > min(len(offered), len(wanted)) - direct

    votes = {prefixes: pairs for prefixes, pairs in _votes(offered, wanted).items() if plausible(prefixes, pairs)}
    most = max(map(len, votes.values()), default=0)
    if most <= direct:
        return "", ""
    best = sorted((prefixes for prefixes, pairs in votes.items() if len(pairs) == most), key=lambda p: len(p[0] + p[1]))
    if rivals := [prefixes for prefixes in best if votes[prefixes] != votes[best[0]]]:
        readings = some(f"{ours!r} as {theirs!r}" for ours, theirs in (best[0], *rivals))
        raise CheckpointError(
            f"the names fit equally well with {readings}. Choose with `samerun ckpt convert --rename OLD=NEW`."
        )
    return best[0]


def _offers(source: Weights) -> dict[str, Route]:
    """Every tensor that the source can supply, by its framework-neutral name."""
    offers: dict[str, Route] = {}
    for name, common in layout.common_names(source.tensors).items():
        offers.setdefault(common, Route((name,)))
    attention = layout.attention_routes(source.tensors)
    for name, common in layout.common_names(attention).items():
        offers.setdefault(common, attention[name])
    return offers


def _paired(offers: Mapping[str, Route], wanted: Mapping[str, str], prefixes: Prefixes) -> dict[str, Route]:
    """Pair the names under these prefixes, and then under shorter ones: a head outside the base model has those."""
    shorter = ([prefix for prefix, _ in _cuts(whole)][::-1] for whole in prefixes)
    pairs: dict[str, Route] = {}
    for ours, theirs in itertools.product(*shorter):
        taken = set(pairs.values())
        for name, common in wanted.items():
            if name not in pairs and common.startswith(theirs):
                route = offers.get(ours + common.removeprefix(theirs))
                if route is not None and route not in taken:
                    pairs[name] = route
    return {name: pairs[name] for name in wanted if name in pairs}


def _by_internal_name(source: Weights, pairs: Mapping[str, Route]) -> dict[str, Route]:
    """The source's unpaired tensors, by Paddle's internal name.

    A generated name, such as linear_0.w_0, counts only for a tensor that has no other name.
    """
    taken = {name for route in pairs.values() for name in route.sources}
    return {
        tensor.internal or name: Route((name,))
        for name, tensor in source.tensors.items()
        if name not in taken and (tensor.internal == name or not layout.GENERATED.fullmatch(tensor.internal or ""))
    }


def _transposed(source: Weights, route: Route, target: Weights, name: str) -> bool | None:
    if source.layout == target.layout and source.layout is not None:
        return False
    ours, theirs = source.is_linear(route.sources[0]), target.is_linear(name)
    known = source.layout is not None and target.layout is not None
    if theirs is False or (ours is False and (known or len(source.tensors[route.sources[0]].shape) != 2)):
        return False
    return True if known and (ours or theirs) else None


def _fitted(route: Route, source: Weights, shape: Shape, across: bool) -> Route | None:
    held = route.carry(source.tensors).shape
    if held == shape:
        return route
    # Paddle before 2.5 has no tensors without axes, and its Bilinear's bias is [1, n].
    long_axes = [[size for size in one if size != 1] for one in (held, shape)]
    if long_axes[0] == long_axes[1] and len(held) != len(shape) and (across or not long_axes[0]):
        return dataclasses.replace(route, reshaped=shape)
    return None


def match(source: Weights, target: Weights, *, swap: bool = True) -> Match:
    """Pair the target's tensors with the source's. One side's names may have a prefix that the other's lack.

    With `swap`, one prefix may also stand for another, as `bert.` for `nezha.`.
    """
    offers, wanted = _offers(source), layout.common_names(target.tensors)
    prefixes = _prefixes(
        {common: route.carry(source.tensors).shape for common, route in offers.items()},
        {common: target.tensors[name].shape for name, common in wanted.items()},
        swap,
    )
    pairs = _paired(offers, wanted, prefixes)
    internal = _by_internal_name(source, pairs)
    for name, tensor in target.tensors.items():  # a static graph has only Paddle's internal names
        if name not in pairs and tensor.internal in internal:
            pairs[name] = internal[tensor.internal]

    across = source.layout != target.layout
    routes, misfits, undecided = {}, {}, []
    for name, route in pairs.items():
        transposed = _transposed(source, route, target, name)
        ways = (dataclasses.replace(route, transposed=way) for way in (False, True) if transposed in (None, way))
        fits = [fit for way in ways if (fit := _fitted(way, source, target.tensors[name].shape, across))]
        if not fits:
            misfits[name] = route
            continue
        routes[name] = fits[0]
        if len(fits) > 1 and target.tensors[name].count > 1 and (across or source.layout is not None):
            undecided.append(name)

    common = layout.common_names(source.tensors)
    used = {common[name] for route in pairs.values() for name in route.sources}
    unused = [name for name in source.tensors if common[name] not in used]
    missing = [name for name in target.tensors if name not in pairs]
    if across:
        unused, missing = ([n for n in names if layout.split(n)[1] != layout.COUNTER] for names in (unused, missing))
    return Match(routes, misfits, tuple(undecided), tuple(missing), tuple(unused), _notes(prefixes, routes))


def _notes(prefixes: Prefixes, routes: Mapping[str, Route]) -> tuple[str, ...]:
    notes = []
    if all(prefixes):
        notes.append(f"the prefix {prefixes[0]} was read as {prefixes[1]}")
    elif any(prefixes):
        notes.append(f"the prefix {prefixes[0] or prefixes[1]} is on one side only, and was ignored")
    if turned := [name for name, route in routes.items() if route.transposed]:
        notes.append(f"transposed, as torch and Paddle lay out a Linear differently: {some(turned)}")
    return tuple(notes)
