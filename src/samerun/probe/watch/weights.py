"""Screen weights and buffers: of a small model after every update, and of a large one now and then."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from samerun.frameworks.protocols import Framework, Module, Tensor
from samerun.frameworks.watch import WatchAdapter
from samerun.probe.core.models import Models
from samerun.record.watch import TensorStats

_WHOLE_EVERY = 16
"""A NaN in the weights stays there, and the next loss nearly always shows it. Reading them costs as much again as
reading the gradients."""
_WHOLE_AT_FIRST = 4
_SMALL_MODEL, _SMALL_BUFFER = 2**19, 2**14


class NonFiniteWeights(NamedTuple):
    learnt: dict[str, Tensor]
    statistics: dict[str, Tensor]
    since: int
    """The earliest step that may have made them non-finite."""


@dataclass
class _Group:
    """A model's tensors, or those of an optimizer that no model holds."""

    owner: weakref.ref[object]
    tensors: Callable[[], dict[str, Tensor]]
    unscreened_from: int
    updates: int = 0
    at_first: dict[str, TensorStats | None] = field(default_factory=dict)
    """The counts of the tensors that were not finite when they were first seen."""
    known: set[str] = field(default_factory=set)
    names: dict[int, str] = field(default_factory=dict)
    """The tensors' names by their ids. They are needed once the model has been freed."""
    small: dict[str, Tensor] | None = None
    """Of a large model: the running statistics, whose NaN no loss would show. None for a small model."""


class WeightScreen:
    def __init__(self, framework: Framework, adapter: WatchAdapter, models: Models) -> None:
        self.always_whole = False
        self.norm: float | None = None
        """The norm of the weights that the last update changed. None if only a part of them was screened."""
        self._state, self._adapter, self._models = framework.state, adapter, models
        self._groups: dict[int, _Group] = {}

    def _group(self, owner: object, tensors: Callable[[], dict[str, Tensor]], step: int) -> _Group:
        group = self._groups.get(id(owner))
        if group is None or group.owner() is not owner:
            self._groups = {key: each for key, each in self._groups.items() if each.owner() is not None}
            group = self._groups[id(owner)] = _Group(weakref.ref(owner), tensors, step)
            named = tensors()
            group.known, group.at_first = set(named), dict(self._non_finite(named)[0])
            group.names = {id(tensor): name for name, tensor in named.items()}
        return group

    def meet(self, model: Module, step: int) -> _Group:
        """What a model holds when it is first seen is no fault: masks and forbidden transitions are infinite."""
        reference = weakref.ref(model)
        return self._group(model, lambda: self._models.tensors(_alive(reference), [])[0], step)

    def knows(self, optimizer: object) -> bool:
        return id(optimizer) in self._groups and self._groups[id(optimizer)].owner() is optimizer

    def meet_optimizer(self, optimizer: object, step: int) -> list[_Group]:
        reference = weakref.ref(optimizer)

        def loose() -> dict[str, Tensor]:
            parameters = [each for alive in _alive(reference) for each in self._state.optimized(alive)]
            owners = self._models.owning(parameters)
            held = self._models.tensors(owners, [])[0]
            return {
                name: each for name, each in self._models.tensors(owners, parameters)[0].items() if name not in held
            }

        own = self._group(optimizer, loose, step)
        owners = self._models.owning(self._state.optimized(optimizer))
        groups = [self.meet(model, step) for model in owners]
        return [*groups, own] if own.known else groups

    def _non_finite(self, named: dict[str, Tensor]) -> tuple[dict[str, TensorStats], list[float]]:
        """The counts of the tensors that are not finite, and the norms of all tensors."""
        norms = self._adapter.norms(list(named.values()))
        doubtful = (name for name, norm in zip(named, norms, strict=True) if not math.isfinite(norm))
        counted = ((name, self._adapter.stats(named[name])) for name in doubtful)
        return {name: stats for name, stats in counted if stats is not None and not stats.finite}, norms

    def _spoilt(self, group: _Group, named: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[float]]:
        odd, norms = self._non_finite(named)
        spoilt = {}
        for name, stats in odd.items():
            if name not in group.known and not stats.nan:  # a mask that the forward pass has registered
                group.at_first[name] = stats
            first = group.at_first.get(name)
            # Scripts write -inf into their weights after each update, to forbid something.
            if stats.nan > (first.nan if first else 0) or stats.plus_inf > (first.plus_inf if first else 0):
                spoilt[name] = named[name]
        group.known.update(named)
        return spoilt, norms

    def _sorted(self, spoilt: dict[str, Tensor], since: int) -> NonFiniteWeights | None:
        learnt = {name: tensor for name, tensor in spoilt.items() if self._state.is_trainable(tensor)}
        statistics = {name: tensor for name, tensor in spoilt.items() if name not in learnt}
        return NonFiniteWeights(learnt, statistics, since) if spoilt else None

    def after_update(self, optimizer: object, called: list[Module], step: int) -> NonFiniteWeights | None:
        groups = [*self.meet_optimizer(optimizer, step), *(self.meet(model, step) for model in called)]
        spoilt: dict[str, Tensor] = {}
        since, squares, all_whole = step, 0.0, True
        for group in {id(group): group for group in groups}.values():
            group.updates += 1
            due = group.updates <= _WHOLE_AT_FIRST or group.updates % _WHOLE_EVERY == 0 or self.always_whole
            if not due and group.small is not None and not (group.small and self._spoilt(group, group.small)[0]):
                all_whole = False
                continue
            named = group.tensors()
            found, norms = self._spoilt(group, named)
            learnt = zip(norms, map(self._state.is_trainable, named.values()), strict=True)
            squares += sum(norm * norm for norm, learns in learnt if learns and math.isfinite(norm))
            spoilt, since = spoilt | found, min(since, group.unscreened_from) if found else since
            group.unscreened_from, group.small = step + 1, self._small(named)
        self.norm = math.sqrt(squares) if all_whole and not spoilt else None
        return self._sorted(spoilt, since)

    def _small(self, named: dict[str, Tensor]) -> dict[str, Tensor] | None:
        sizes = {name: self._adapter.size(tensor) for name, tensor in named.items()}
        if sum(sizes.values()) <= _SMALL_MODEL:
            return None
        small = (name for name, size in sizes.items() if 0 < size <= _SMALL_BUFFER)
        return {name: named[name] for name in small if not self._state.is_trainable(named[name])}

    def everything(self, step: int) -> NonFiniteWeights | None:
        found = [(self._spoilt(group, group.tensors())[0], group) for group in self._groups.values()]
        since = min((group.unscreened_from for spoilt, group in found if spoilt), default=step)
        return self._sorted({name: tensor for spoilt, _ in found for name, tensor in spoilt.items()}, since)

    def among(self, parameters: list[Tensor]) -> NonFiniteWeights | None:
        for group in list(self._groups.values()):
            named = {group.names[id(each)]: each for each in parameters if id(each) in group.names}
            if spoilt := self._spoilt(group, named)[0]:
                return self._sorted(spoilt, group.unscreened_from)
        return None

    def named(self) -> dict[str, Tensor]:
        """All tensors seen. Where there are several models, each name begins with its model's class."""
        owners = [owner for group in self._groups.values() if (owner := group.owner()) is not None]
        models = list(filter(self._state.is_module, owners))
        optimizers = [owner for owner in owners if not self._state.is_module(owner)]
        return self._models.tensors(models, [each for one in optimizers for each in self._state.optimized(one)])[0]


def _alive(reference: weakref.ref[object]) -> list[object]:
    return [] if (target := reference()) is None else [target]
