"""A run's state, cut into pieces that can be read and replaced one by one."""

from __future__ import annotations

import functools
import gc
import io
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from samerun.callsite import Site, user_site
from samerun.frameworks import resume
from samerun.frameworks.protocols import Framework, Tensor
from samerun.generators import GeneratorAccess
from samerun.probe.core import variables
from samerun.probe.core.models import Models
from samerun.probe.resume.generators import Generators
from samerun.probe.resume.values import Values
from samerun.record.credentials import may_name_a_secret
from samerun.record.events import Held
from samerun.record.resume import BINDING, FITS_HALF, StateRole
from samerun.record.secrets import private_digest

_SHORTEST_PIN = 4
"""A shorter number is no password, whatever its variable is called."""
_LARGEST_VARIABLE = 2**24
"""A variable with more numbers than this is taken for a data set."""


@dataclass(frozen=True)
class Piece:
    key: str
    """The same in every run, wherever in the script the object was built."""
    role: StateRole
    owner: Any
    entries: Mapping[str, Any]
    write: Callable[[Mapping[str, Any]], None]
    saved_with: str | None = None
    """The key of the optimizer whose state dict holds this piece too."""


class Pieces:
    def __init__(self, framework: Framework, models: Models) -> None:
        self._framework, self._adapter, self._models = framework, resume.adapter(framework.name), models
        self._values = Values(framework)
        self._objects: weakref.WeakKeyDictionary[Any, StateRole] = weakref.WeakKeyDictionary()
        self._built_at: dict[int, Site | None] = {}
        self._loaded_at: dict[int, Site | None] = {}

    def built(self, role: StateRole | None, thing: Any) -> None:
        self._built_at[id(thing)] = user_site()
        self._loaded_at.pop(id(thing), None)
        if role is not None:
            self._objects[thing] = role

    def loading(self, thing: Any) -> None:
        self._loaded_at[id(thing)] = user_site()

    def sites(self, piece: Piece) -> tuple[Site | None, Site | None]:
        """Where its object was built, and where state was last loaded into it."""
        loaded = self._loaded_at.get(id(piece.owner))
        if loaded is None and piece.role in (StateRole.WEIGHTS, StateRole.BUFFERS):
            inner = (self._loaded_at.get(id(member)) for member in self._models.members(piece.owner))
            loaded = next(filter(None, inner), None)
        return self._built_at.get(id(piece.owner)), loaded

    def _living(self, role: StateRole) -> list[Any]:
        """Newest first, since a resumed script may build an extra one, to load into and then drop."""
        return [thing for thing, its_role in self._objects.items() if its_role is role][::-1]

    def of_models(self) -> Iterator[Piece]:
        gc.collect()
        turns: Counter[str] = Counter()
        for root in self._models.others([])[::-1]:
            named, buffers = self._models.tensors([root], [])
            shape = xxhash.xxh3_64_hexdigest(repr([(name, tuple(each.shape)) for name, each in named.items()]).encode())
            turns[shape] += 1
            tables: dict[StateRole, dict[str, Tensor]] = {StateRole.WEIGHTS: {}, StateRole.BUFFERS: {}}
            for name, tensor in named.items():
                is_buffer = id(tensor) in buffers or self._adapter.is_statistic(name)
                tables[StateRole.BUFFERS if is_buffer else StateRole.WEIGHTS][name] = tensor
            for role, table in tables.items():
                key = f"{role.value} {shape} {turns[shape]}"
                yield Piece(key, role, root, table, functools.partial(self._overwrite, table))

    def _overwrite(self, tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if name in values:
                self._adapter.overwrite(tensor, values[name])

    def _binding(self, key: str, optimizer: Any, tensors: Mapping[str, Tensor]) -> Piece:
        """A load that replaces a model, or its tensors, leaves the optimizer with the old ones."""
        names = {id(tensor): name for name, tensor in tensors.items()}
        own = self._framework.state.optimized(optimizer)

        def write(entries: Mapping[str, list[str]]) -> None:
            others = [tensors.get(name, parameter) for name, parameter in zip(entries[BINDING], own, strict=True)]
            self._adapter.put_parameters(optimizer, others)

        return Piece(key, StateRole.OPTIMIZER, optimizer, {BINDING: [names.get(id(each), "") for each in own]}, write)

    def _of_optimizers(self, tensors: Mapping[str, Tensor], carried: dict[int, str]) -> Iterator[Piece]:
        adapter, turns = self._adapter, Counter[str]()
        for optimizer in self._living(StateRole.OPTIMIZER):
            parameters = self._framework.state.optimized(optimizer)
            shape = xxhash.xxh3_64_hexdigest(repr([tuple(parameter.shape) for parameter in parameters]).encode())
            turns[shape] += 1
            name = f"{shape} {turns[shape]}"
            key, (holds_settings, scheduler) = f"optimizer {name}", adapter.saved_with(optimizer)
            carried[id(scheduler)] = key
            yield self._binding(f"binding {name}", optimizer, tensors)
            put_slots = functools.partial(adapter.put_slots, optimizer)
            yield Piece(key, StateRole.OPTIMIZER, optimizer, adapter.slots(optimizer), put_slots)
            settings, put = self.settings(optimizer), functools.partial(adapter.put_settings, optimizer)
            yield Piece(
                f"settings {name}", StateRole.SETTINGS, optimizer, settings, put, key if holds_settings else None
            )
            held = set(map(id, tensors.values()))
            loose = {f"parameter {index}": each for index, each in enumerate(parameters) if id(each) not in held}
            yield Piece(f"loose {name}", StateRole.WEIGHTS, optimizer, loose, functools.partial(self._overwrite, loose))

    def _plain(self, table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in table.items() if self._values.size(value) is not None}

    def settings(self, optimizer: Any) -> dict[str, Any]:
        return self._plain(self._adapter.settings(optimizer))

    def _of_schedulers(self, carried: Mapping[int, str]) -> Iterator[Piece]:
        turns: Counter[str] = Counter()
        for scheduler in self._living(StateRole.SCHEDULER):
            name, fields = type(scheduler).__name__, vars(scheduler)
            turns[name] += 1
            # Its attributes, since a state dict may nest other schedulers, and loading one may step them.
            entries = self._plain({key: fields[key] for key in scheduler.state_dict() if key in fields})
            key = f"scheduler {name} {turns[name]}"
            yield Piece(key, StateRole.SCHEDULER, scheduler, entries, fields.update, carried.get(id(scheduler)))

    def of_training(self) -> Iterator[Piece]:
        """Models, optimizers, schedulers and scalers."""
        carried: dict[int, str] = {}
        models = list(self.of_models())
        tensors = {f"{piece.key} {name}": tensor for piece in models for name, tensor in piece.entries.items()}
        yield from models
        yield from self._of_optimizers(tensors, carried)
        yield from self._of_schedulers(carried)
        for turn, scaler in enumerate(self._living(StateRole.SCALER)):
            yield Piece(f"scaler {turn}", StateRole.SCALER, scaler, scaler.state_dict(), scaler.load_state_dict)

    def of_gradients(self) -> Piece:
        state = self._framework.state
        parameters = [each for optimizer in self._living(StateRole.OPTIMIZER) for each in state.optimized(optimizer)]

        def write(gradients: Mapping[str, Tensor]) -> None:
            for index, gradient in gradients.items():
                self._adapter.put_gradient(parameters[int(index)], gradient)

        gradients = {str(index): state.gradient(parameter) for index, parameter in enumerate(parameters)}
        return Piece(
            "gradients", StateRole.GRADIENTS, None, {k: v for k, v in gradients.items() if v is not None}, write
        )

    def of_variables(self, depth: int = 5, largest: int = _LARGEST_VARIABLE) -> Iterator[Piece]:
        """The script's own counters, flags and arrays. What a scheduler saves belongs to the scheduler's piece."""
        schedulers = set(map(id, self._living(StateRole.SCHEDULER)))
        of_schedulers: set[str] = set()
        for name, value, assign in variables.walk(depth):
            if id(value) in schedulers:
                of_schedulers.update(f"{name}.{key}" for key in value.state_dict())
            elif assign is not None and type(value) is not str and name not in of_schedulers:
                size = self._values.size(value)
                if size is not None and size <= largest:
                    write = functools.partial(_assign_entry, assign)
                    yield Piece(f"variable {name}", StateRole.VARIABLE, None, {"": value}, write)


def _assign_entry(assign: Callable[[Any], None], entries: Mapping[str, Any]) -> None:
    assign(entries[""])


class Inventory:
    """Lists all pieces, and describes them for the diagnosis, which sees no tensor."""

    def __init__(self, framework: Framework, pieces: Pieces, generators: Generators) -> None:
        self._adapter, self._values = resume.adapter(framework.name), Values(framework)
        self._pieces, self._generators, self._global = pieces, generators, framework.generators

    def take(self, *, gradients: bool) -> list[Piece]:
        def of_generator(name: str, generator: GeneratorAccess) -> Piece:
            return Piece(
                name,
                StateRole.GENERATOR,
                generator,
                {"": generator.read()},
                lambda entries: generator.write(entries[""]),
            )

        generators = [of_generator(name, generator) for name, generator in self._generators.find().items()]
        pieces = [*self._pieces.of_training(), *generators, *self._pieces.of_variables()]
        pieces = [piece for piece in pieces if piece.entries or piece.role is StateRole.OPTIMIZER]
        return [*pieces, self._pieces.of_gradients()] if gradients else pieces

    def describe(self, pieces: Iterable[Piece]) -> list[Held]:
        names: dict[int, str] = {}
        for name, value, _ in variables.walk():
            names.setdefault(id(value), name)
        return [self._held(piece, names.get(id(piece.owner), "")) for piece in pieces]

    @staticmethod
    def iterators() -> tuple[str, ...]:
        found = (each for each in variables.walk(1) if hasattr(type(each.value), "__next__") and each.assign)
        return tuple(each.name for each in found if not isinstance(each.value, io.IOBase))

    def _held(self, piece: Piece, name: str) -> Held:
        key, role = piece.key, piece.role
        if role is StateRole.GENERATOR:
            # Ask for the global generator again: the code that saves it changes once the script uses a GPU.
            generator: GeneratorAccess = (
                self._global.global_generator() if key == self._global.GLOBAL_NAME else piece.owner
            )
            entries, site = {"": generator.mark(piece.entries[""])}, self._generators.drawn_at.get(key)
            return Held(key, role, key, "", entries, generator.save, generator.load, site, detail=str(generator.seed()))
        entries = {entry: self._values.describe(value) for entry, value in piece.entries.items()}
        if piece.owner is None:
            if may_name_a_secret(key) and len(entries[""]) >= _SHORTEST_PIN:
                entries = {"": "#" + private_digest(entries[""])}
            return Held(key, role, key.removeprefix("variable "), "", entries, "{name}", "{name} = {saved}")
        method = "load_state_dict" if role is StateRole.SCALER else self._adapter.LOAD_METHOD
        code = "{name}.state_dict()", f"{{name}}.{method}({{saved}})"
        if role is StateRole.SETTINGS and piece.saved_with is None:
            code = "{name}.get_lr()", "{name}.set_lr({saved})"
        rounded = role is StateRole.WEIGHTS and all(map(self._adapter.fits_half, piece.entries.values()))
        held = Held(key, role, name, type(piece.owner).__name__, entries, *code, *self._pieces.sites(piece))
        return held._replace(detail=FITS_HALF if rounded else "", saved_with=piece.saved_with)
