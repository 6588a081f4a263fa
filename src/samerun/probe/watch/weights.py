"""Screen what a script keeps between steps: the weights and buffers of every model, and the state of every optimizer.

A NaN stays where it is, so only small models are read after every update.
"""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Framework, Module, Tensor
from samerun.frameworks.watch import WatchAdapter
from samerun.probe.core.models import Models
from samerun.record.watch import Symptom, TensorStats

WHOLE_EVERY = 16
"""Reading the weights costs as much again as reading the gradients."""
RARELY = 64
"""For what costs more still, as reading Adam's state does."""
_WHOLE_AT_FIRST = 4
_SMALL_MODEL, _SMALL_BUFFER = 2**19, 2**14

_Reader = Callable[[], dict[str, Tensor]]
"""Gives an object's tensors by name. It holds the tables that they lie in, so it works once the object is gone."""


class Spoilt(NamedTuple):
    """Tensors that have become non-finite."""

    symptom: Symptom
    tensors: dict[str, Tensor]
    since: int
    """The earliest step that may have made them so."""
    doubtful: bool
    """They have only gained -inf, which scripts also write into their weights to forbid something."""


@dataclass
class _Group:
    """The tensors of a model, an optimizer's state, or those of its parameters that no model holds."""

    owner: weakref.ref[Any]
    symptom: Symptom
    """A model counts as `KEPT` until an optimizer updates it."""
    make_reader: Callable[[Any], _Reader]
    unscreened_from: int
    read: _Reader | None = None
    process: int = 0
    """The process that made `read`. A fork leaves its parent's tensors alone."""
    constants: dict[str, TensorStats] = field(default_factory=dict)
    """The counts of the values that are not finite, and no fault."""
    known: set[str] = field(default_factory=set)
    used: bool = False
    """It has been called or updated."""
    turns: int = 0
    """In how many steps it has taken part. A model that is never used takes part in all."""
    due: int = 0
    pause: int = 1
    """The turns between two screenings."""
    norm: float = math.nan
    small: list[str] = field(default_factory=list)
    """Of a large model: the running statistics, whose NaN no loss would show."""


def _signature(stats: TensorStats) -> tuple[object, ...]:
    return stats.shape, stats.nan, stats.plus_inf, stats.minus_inf


def _is_pattern(stats: TensorStats) -> bool:
    """Of 0 and -inf alone, as an attention mask is."""
    return stats.is_additive_mask and stats.zeros > 0


class WeightScreen:
    def __init__(self, framework: Framework, adapter: WatchAdapter, models: Models) -> None:
        self.always_whole = False
        self.state_every = RARELY
        self.norm: float | None = None
        """The norm of the weights that the last update changed. None if only a part of them was screened."""
        self.trained_shapes: set[tuple[tuple[int, ...], ...]] = set()
        """For each trained model, the shapes of its trainable weights."""
        self.doubted: set[str] = set()
        """The tensors that have been reported as doubtful. Each is reported once."""
        self._state, self._adapter, self._models = framework.state, adapter, models
        self._learns = framework.state.is_trainable
        self._groups: dict[tuple[int, str], _Group] = {}
        self._built: list[weakref.ref[Module]] = []
        self._signatures: set[tuple[object, ...]] = set()
        """Of all constants, by which their copies are known."""
        self._found_when_freed: list[Spoilt] = []
        self._freed_kept = 0

    # Meeting models and optimizers.

    def _read_model(self, model: Module) -> _Reader:
        tables = self._models.tables(model)

        def read() -> dict[str, Tensor]:
            entries = ((path + name, each) for path, table in tables for name, each in table.items())
            return dict({id(each): (name, each) for name, each in entries if each is not None}.values())

        return read

    def _parameters(self, optimizer: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """An optimizer's parameters by name: those of its models, and those that no model holds."""
        parameters = self._state.optimized(optimizer)
        owners = self._models.owning(parameters)
        held, named = self._models.tensors(owners, [])[0], self._models.tensors(owners, parameters)[0]
        return held, {name: each for name, each in named.items() if name not in held}

    def _read_loose(self, optimizer: Any) -> _Reader:
        return self._parameters(optimizer)[1].copy

    def _read_state(self, optimizer: Any) -> _Reader:
        names = {id(each): name for named in self._parameters(optimizer) for name, each in named.items()}
        slots = self._adapter.slots(optimizer)
        return lambda: {
            f"{slot.name} of {names.get(id(slot.parameter), f'parameter {at}')}": slot.tensor
            for at, slot in enumerate(slots())
        }

    def _group(self, owner: object, symptom: Symptom, make_reader: Callable[[Any], _Reader], step: int) -> _Group:
        key = id(owner), make_reader.__name__
        group = self._groups.get(key)
        if group is None or group.owner() is not owner:
            reference = weakref.ref(owner, lambda _: self._freed(key))
            group = self._groups[key] = _Group(reference, symptom, make_reader, step)
        return group

    def _tensors(self, group: _Group, *, renamed: bool = False) -> dict[str, Tensor]:
        """An optimizer's state keeps its names unless it is to be `renamed`, since their model may be gone."""
        keeps_reader = group.symptom is Symptom.STATE and group.read is not None and not renamed
        if (owner := group.owner()) is not None and not keeps_reader:
            group.read, group.process = group.make_reader(owner), os.getpid()
        return group.read() if group.read else {}

    def _freed(self, key: tuple[int, str]) -> None:
        """The garbage collector may call this anywhere: in any thread, in a fork, or amid a compiler's fake tensors."""
        if (group := self._groups.pop(key, None)) is None or group.process != os.getpid():
            return
        try:
            with own_work():
                self._found_when_freed += self._screen(group, self._tensors(group))[0]
        except Exception:
            self._groups[id(group), "freed"] = group  # `everything` tries again
        if group.symptom is Symptom.KEPT:
            self._freed_kept += 1

    def built(self, module: Module) -> None:
        self._built.append(weakref.ref(module))

    def meet_new_models(self, step: int, *, just_built: bool = False) -> None:
        """`just_built` says that the script is still setting up, so that a NaN in a buffer is a constant too."""
        if not self._built:
            return
        built, self._built = self._built, []
        modules = (module for reference in built if (module := reference()) is not None)
        holders = (module for module in modules if any(map(_holds_tensors, self._state.contents(module)[1:])))
        for root in {id(root): root for root in map(self._models.root, holders)}.values():
            self._note_constants(self._group(root, Symptom.KEPT, self._read_model, step), step, just_built=just_built)

    def meet(self, model: Module, step: int) -> _Group:
        group = self._group(model, Symptom.KEPT, self._read_model, step)
        if not group.process:
            self._note_constants(group, step)
        return group

    def _note_constants(self, group: _Group, step: int, *, just_built: bool = False) -> None:
        """What a model was built with is no fault: masks and forbidden transitions are infinite."""
        if (model := group.owner()) is None:
            return
        new = {name: each for name, each in self._tensors(group).items() if name not in group.known}
        for member in self._models.members(model)[1:]:  # a model that has since been wrapped in this one
            if inner := self._groups.pop((id(member), self._read_model.__name__), None):
                group.unscreened_from = min(group.unscreened_from, inner.unscreened_from)
                names = {id(each): name for name, each in new.items()}
                for name, each in self._tensors(inner).items():
                    if name in inner.known and (outer_name := names.pop(id(each), None)) is not None:
                        del new[outer_name]
                        group.known.add(outer_name)
                        group.constants |= {outer_name: inner.constants[name]} if name in inner.constants else {}
        buffers = self._models.tensors([model], [])[1]
        for name, stats in self._non_finite(new)[0].items():
            is_buffer, is_placeholder = id(new[name]) in buffers, stats.nan == math.prod(stats.shape)
            # A model that is built during the training may be a copy of one that an update has spoilt.
            as_built = is_buffer and (just_built or is_placeholder) if stats.nan else is_buffer or not step
            if as_built or self._is_constant(stats):
                self._accept(group, name, stats)
        group.known.update(new)

    def _accept(self, group: _Group, name: str, stats: TensorStats) -> None:
        group.constants[name] = stats
        self._signatures.add(_signature(stats))

    def _is_constant(self, stats: TensorStats) -> bool:
        return _signature(stats) in self._signatures or _is_pattern(stats)

    def is_spoilt(self, tensor: Tensor) -> bool:
        """Whether it holds values that are not finite, other than those of a model's constant."""
        return (stats := self._adapter.stats(tensor)) is not None and not (stats.finite or self._is_constant(stats))

    def knows(self, optimizer: object) -> bool:
        return (id(optimizer), self._read_loose.__name__) in self._groups

    def meet_optimizer(self, optimizer: object, step: int) -> list[_Group]:
        """The groups that an update by this optimizer changes."""
        loose = self._group(optimizer, Symptom.WEIGHTS, self._read_loose, step)
        if not loose.process:
            self._let_go_of_earlier_trainings()
            loose.used, named = True, self._tensors(loose)
            loose.known.update(named)
            for name, stats in self._non_finite(named)[0].items():
                if not stats.nan:
                    self._accept(loose, name, stats)
        owners = map(self._models.root, self._models.owning(self._state.optimized(optimizer)))
        groups = [self.meet(model, step) for model in owners]
        for group in groups:
            group.symptom = Symptom.WEIGHTS
        state = self._group(optimizer, Symptom.STATE, self._read_state, step)
        return [*groups, loose, state] if loose.known else [*groups, state]

    def meet_state(self, optimizer: object, step: int) -> None:
        """For an optimizer that only another one calls, so that its updates are not seen."""
        self._group(optimizer, Symptom.STATE, self._read_state, step)

    def replacing_state(self, optimizer: object) -> None:
        if group := self._groups.get((id(optimizer), self._read_state.__name__)):
            self._found_when_freed += self._screen(group, self._tensors(group))[0]
            group.read = None

    def _let_go_of_earlier_trainings(self) -> None:
        """A hook on a weight may refer to its model, which a reader would then keep alive, as of an earlier fold."""
        for group in list(self._groups.values()):
            if group.read is not None and group.used and group.turns and group.symptom is not Symptom.KEPT:
                self._found_when_freed += self._screen(group, self._tensors(group))[0]
                group.read = None

    # Screening.

    def _non_finite(self, named: dict[str, Tensor]) -> tuple[dict[str, TensorStats], list[float]]:
        """The counts of the tensors that are not finite, and the norms of all tensors."""
        norms = self._adapter.norms(list(named.values()))
        doubtful = (name for name, norm in zip(named, norms, strict=True) if not math.isfinite(norm))
        counted = ((name, self._adapter.stats(named[name])) for name in doubtful)
        return {name: stats for name, stats in counted if stats is not None and not stats.finite}, norms

    def _screen(self, group: _Group, named: dict[str, Tensor]) -> tuple[list[Spoilt], list[float]]:
        odd, norms = self._non_finite(named)
        found = []
        for name, stats in odd.items():
            learns, is_state = self._learns(named[name]), group.symptom is Symptom.STATE
            if not (learns or is_state or stats.nan) and (name not in group.known or _is_pattern(stats)):
                self._accept(group, name, stats)  # the forward pass has registered it
            elif name not in group.known and _signature(stats) in self._signatures:
                self._accept(group, name, stats)  # an optimizer's parameter that has outlived its model
            first = group.constants.get(name, stats._replace(nan=0, plus_inf=0, minus_inf=0))
            certain = stats.nan > first.nan or stats.plus_inf > first.plus_inf or is_state
            if certain or (stats.minus_inf > first.minus_inf and name not in self.doubted):
                symptom = Symptom.STATISTICS if group.symptom is Symptom.WEIGHTS and not learns else group.symptom
                found.append(Spoilt(symptom, {name: named[name]}, group.unscreened_from, not certain))
            elif stats.minus_inf > first.minus_inf:
                self._accept(group, name, stats)
        group.known.update(named)
        return found, norms

    def outside(self, named: dict[str, Tensor], symptom: Symptom, since: int) -> list[Spoilt]:
        """Screen tensors that belong to no model. Copies of the models' constants are no fault."""
        odd = {name: stats for name, stats in self._non_finite(named)[0].items() if not self._is_constant(stats)}
        found = []
        for name, stats in odd.items():
            doubtful = not stats.nan and not (stats.plus_inf and stats.shape)  # a best loss begins as inf
            if not (doubtful and name in self.doubted):
                found.append(Spoilt(symptom, {name: named[name]}, since, doubtful))
        return found

    def after_update(self, optimizer: object, called: list[Module], step: int) -> list[Spoilt]:
        self.meet_new_models(step)
        for group in (taking_part := [*self.meet_optimizer(optimizer, step), *(self.meet(m, step) for m in called)]):
            group.used = True
        others = [group for group in list(self._groups.values()) if not group.used or self.always_whole]
        found, squares, all_whole = self._take_found_when_freed(), 0.0, True
        for group in {id(group): group for group in (*taking_part, *others)}.values():
            group.turns += 1
            trained = group.symptom is Symptom.WEIGHTS and any(group is each for each in taking_part)
            if not (self._is_due(group) or self._statistics_spoilt(group)):
                all_whole = all_whole and not trained
                continue
            # A small model is read after every update, but searched for new members only as often as a large one.
            is_routine = trained and group.pause == 1 and self._is_between_searches(group)
            named = group.read() if is_routine and group.read else self._tensors(group, renamed=True)
            spoilt, norms = self._screen(group, named)
            if trained:
                learnt = [(each, norm) for each, norm in zip(named.values(), norms, strict=True) if self._learns(each)]
                squares += sum(norm * norm for _, norm in learnt if math.isfinite(norm))
                if group.turns == 1:
                    self.trained_shapes.add(tuple(tuple(each.shape) for each, _ in learnt))
            if not spoilt:
                group.unscreened_from = step + 1
            if not is_routine:
                self._schedule(group, named, norms)
            found += spoilt
        self.norm = math.sqrt(squares) if all_whole and not found else None
        return found

    def _is_between_searches(self, group: _Group) -> bool:
        return not self.always_whole and group.turns > _WHOLE_AT_FIRST and group.turns % WHOLE_EVERY != 0

    def _is_due(self, group: _Group) -> bool:
        return self.always_whole or group.read is None or group.turns <= _WHOLE_AT_FIRST or group.turns >= group.due

    def _statistics_spoilt(self, group: _Group) -> bool:
        if not group.small or group.read is None:
            return False
        named = group.read()
        return bool(self._screen(group, {name: named[name] for name in group.small if name in named})[0])

    def _schedule(self, group: _Group, named: dict[str, Tensor], norms: list[float]) -> None:
        sizes = {name: self._adapter.size(tensor) for name, tensor in named.items()}
        is_small = sum(sizes.values()) <= _SMALL_MODEL
        pause = self.state_every if group.symptom is Symptom.STATE else 1 if is_small else WHOLE_EVERY
        norm = math.hypot(*filter(math.isfinite, norms))
        # A model that nothing changes, such as a teacher or a snapshot, is read ever more rarely.
        is_still = group.symptom is Symptom.KEPT and norm == group.norm and group.turns > _WHOLE_AT_FIRST
        group.pause, group.norm = 2 * group.pause if is_still else pause, norm
        group.due = (group.turns // group.pause + 1) * group.pause
        small = (name for name, size in sizes.items() if 0 < size <= _SMALL_BUFFER and not self._learns(named[name]))
        group.small = list(small) if group.symptom is Symptom.WEIGHTS and not is_small else []

    def _take_found_when_freed(self) -> list[Spoilt]:
        found, self._found_when_freed = self._found_when_freed, []
        return found

    def everything(self, step: int, *, except_buffers_of: Iterable[Module] = ()) -> list[Spoilt]:
        """The forward pass that is under way may have spoilt the buffers of the models that it has called."""
        self.meet_new_models(step)
        found, called = self._take_found_when_freed(), set(map(id, except_buffers_of))
        for group in list(self._groups.values()):
            named = self._tensors(group)
            if id(group.owner()) in called:
                named = {name: each for name, each in named.items() if self._learns(each)}
            found += self._screen(group, named)[0]
        return found

    # What has been seen.

    def has_tensor_called(self, last_part: str) -> bool:
        """Whether a model has a tensor, or an optimizer a slot, whose own name this is."""
        names = (name for group in list(self._groups.values()) for name in group.known)
        return any(name.partition(" of ")[0].rpartition(".")[2] == last_part for name in names)

    def kept_models(self) -> int:
        return self._freed_kept + sum(group.symptom is Symptom.KEPT for group in list(self._groups.values()))

    def held(self) -> Iterable[tuple[str, Tensor]]:
        """All tensors, with the optimizers' state. Those of two models may have the same name."""
        for group in list(self._groups.values()):
            with contextlib.suppress(Exception):  # in the middle of an op that rebuilds the tables
                yield from self._tensors(group).items()

    def named(self) -> dict[str, Tensor]:
        """The weights and buffers in use. Where there are several models, each name begins with its model's class."""
        groups = [group for group in list(self._groups.values()) if group.used or group.symptom is Symptom.WEIGHTS]
        owners = [owner for group in groups if (owner := group.owner()) is not None]
        models = list(filter(self._state.is_module, owners))
        optimizers = [owner for owner in owners if not self._state.is_module(owner)]
        return self._models.tensors(models, [each for one in optimizers for each in self._state.optimized(one)])[0]

    def close(self) -> None:
        """The process is ending, and what it frees from now on has been screened."""
        self._groups = {}


def _holds_tensors(table: Any) -> bool:
    return any(tensor is not None for _, tensor in table.items())


def worst(found: list[Spoilt]) -> Spoilt | None:
    """Join the findings of one screening: certain ones before possible masks, and the model before its copies."""
    order = list(Symptom)
    if (lead := min(found, key=lambda each: (each.doubtful, order.index(each.symptom)), default=None)) is None:
        return None
    alike = (each for each in found if lead.doubtful or (each.symptom, each.doubtful) == (lead.symptom, False))
    tensors = {name: tensor for each in alike for name, tensor in each.tensors.items()}
    return lead._replace(tensors=tensors, since=min(each.since for each in found))
