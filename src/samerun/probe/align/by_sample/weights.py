"""A script's weights by name, whichever wrappers hold them and however they are sharded."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from samerun.callsite import Site
from samerun.frameworks import align, align_by_sample
from samerun.frameworks.align import marked
from samerun.frameworks.align_by_sample import Shard
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity
from samerun.probe.core.tracker import Tracker
from samerun.record.align.by_sample import BINS, Summary
from samerun.record.align.sketches import Array

_SUMMARISED = 1 << 15


class Part(NamedTuple):
    """What this process holds of one weight or buffer."""

    name: str
    tensor: Tensor
    shape: tuple[int, ...]
    shard: Shard | None
    is_buffer: bool = False
    master_gradient: Tensor | None = None
    """Where `tensor` is an engine's copy of the weight, and so has no gradient of its own."""

    @property
    def places(self) -> slice | Array:
        return slice(0, math.prod(self.shape)) if self.shard is None else self.shard.places

    @property
    def first(self) -> int | None:
        """Where the shard begins. None if it is the whole weight."""
        places = self.places
        if not isinstance(places, slice):
            return int(places[0])
        return None if places.stop - places.start == math.prod(self.shape) else int(places.start)


def summary(part: Part, values: Array, most: int = _SUMMARISED) -> Summary:
    """Of a weight with more than `most` elements, evenly spaced ones are taken."""
    stride, places = math.prod(part.shape) // most | 1, part.places
    if isinstance(places, slice):
        skipped = -places.start % stride
        taken, numbers = values[skipped::stride], numpy.arange(places.start + skipped, places.stop, stride) // stride
    else:
        taken, numbers = values[places % stride == 0], places[places % stride == 0] // stride
    bins = numpy.bincount(numbers % BINS, taken.astype(float), min(BINS, math.prod(part.shape))).astype(float)
    with numpy.errstate(all="ignore"):
        return Summary(part.shape, part.first, bins.tobytes(), float(taken.std(dtype=float)) if taken.size else 0.0)


class Weights:
    """The first model's weights have their usual names. Those of further models begin with `model2.` and so on."""

    def __init__(self, tracker: Tracker) -> None:
        framework = tracker.framework
        self._models, self._state = tracker.models, framework.state
        self._adapter, self._sharding = align.adapter(framework.name), align_by_sample.adapter(framework.name)
        self._prefixes: ByIdentity[str] = ByIdentity()
        self._paths: ByIdentity[str] = ByIdentity()
        self._names: ByIdentity[str] = ByIdentity()
        self._counts: Counter[str] = Counter()
        self._renaming = "", ""
        self._holders: list[Module] = []
        """The modules of all models. They are kept alive, so that the last step's results can be read at the exit."""
        self._shards_of = self._sharding.shards([])
        self.aliases: dict[str, str] = {}

    def _tensors(self, module: Module) -> Iterator[tuple[str, Tensor, bool]]:
        _, parameters, buffers = self._state.contents(module)
        for table in (parameters, buffers):
            yield from ((name, tensor, table is buffers) for name, tensor in table.items() if tensor is not None)

    def _prefix(self, root: Module, members: list[Module]) -> str | None:
        """None for a module without tensors, such as a loss."""
        if (known := next((each for each in map(self._prefixes.get, members) if each is not None), None)) is not None:
            return known
        buffers = {is_buffer for member in members for _, _, is_buffer in self._tensors(member)}
        if not buffers:
            return None
        kind = "model" if False in buffers else type(root).__name__
        self._counts[kind] += 1
        return "" if (kind, self._counts[kind]) == ("model", 1) else f"{kind}{self._counts[kind]}."

    def refresh(self, trained: Sequence[Tensor] = (), called: Module | None = None) -> None:
        """Name what is new: first the models that hold the `trained` tensors, or the `called` one."""
        modules = [each for each in self._models.modules() if not self._sharding.is_export(each)]
        self._shards_of = self._sharding.shards(modules)
        wanted = set(map(id, trained))
        first = [each for each in modules if any(id(tensor) in wanted for _, tensor, _ in self._tensors(each))]
        chosen = [called] if called is not None else [*first, *modules]
        for root in {id(root): root for root in map(self._models.root, chosen)}.values():
            members = self._models.members(root)
            prefix = self._prefix(root, members)
            for member in members if prefix is not None else ():
                if self._paths.get(member) is None:
                    path = self._models.name(member)
                    self._prefixes.put(member, prefix or "")
                    self._paths.put(member, f"{prefix}{path}." if path else prefix or "")
                    self._holders.append(member)
        for module in self._holders:
            for attribute, tensor, _ in self._tensors(module):
                name = f"{self._paths.get(module)}{attribute}"
                if (known := self._names.get(tensor)) is None:
                    self._names.put(tensor, name)
                elif known != name:
                    self.aliases[name] = known

    def rename_like(self, names: Sequence[str]) -> None:
        """Take the names of the reference, which may hold the same model as an attribute of another."""
        own, theirs = [part.name for part in self.parts()], set(names)

        def fits(renaming: tuple[str, str]) -> int:
            return sum(renaming[1] + name.removeprefix(renaming[0]) in theirs for name in own)

        def beginnings(name: str) -> list[str]:
            return ["", *(name[: at + 1] for at, letter in enumerate(name) if letter == ".")][:3]

        if own and names:
            options = [(old, new) for old in beginnings(own[0]) for new in beginnings(names[0]) if not (old and new)]
            self._renaming = max(options, key=fits)

    def _renamed(self, name: str) -> str:
        old, new = self._renaming
        return new + name.removeprefix(old) if name.startswith(old) else name

    def path(self, module: Module) -> str | None:
        """Its name, with a dot at the end. Empty for the first model, and None for a module that is no model's."""
        path = self._paths.get(module)
        return None if path is None else self._renamed(path)

    def name(self, tensor: Tensor) -> str | None:
        name = self._names.get(tensor)
        return None if name is None else self._renamed(name)

    def parts_of(self, tensor: Tensor, name: str, *, is_buffer: bool = False) -> list[Part]:
        if (shards := self._shards_of(tensor)) is None:
            return [Part(name, tensor, tuple(tensor.shape), None, is_buffer)]
        return [
            Part(f"{self.path(each.slot[0])}{each.slot[1]}" if each.slot else name, tensor, each.shape, each, is_buffer)
            for each in shards
        ]

    def masters(self, optimizer: Any) -> list[tuple[Part, Tensor | None]] | None:
        """An engine's copies of the weights, each with the parameter of the optimizer that holds it just now."""
        if (masters := self._sharding.masters(optimizer)) is None:
            return None
        return [
            (
                Part(self.name(tensor) or "", each.values, each.shard.shape, each.shard, False, each.gradient),
                each.stepped,
            )
            for tensor, each in masters
        ]

    def parts(self, modules: Iterable[Module] | None = None) -> list[Part]:
        """Of all weights and buffers, or of those of some modules."""
        found: dict[int, list[Part]] = {}
        for module in self._holders if modules is None else modules:
            for attribute, tensor, is_buffer in self._tensors(module):
                if id(tensor) not in found:
                    found[id(tensor)] = self.parts_of(tensor, f"{self.path(module)}{attribute}", is_buffer=is_buffer)
        return [part for parts in found.values() for part in parts]

    def built(self, modules: Iterable[Module] | None = None) -> dict[str, Site | None]:
        """Where each module was built, by its path."""
        return {
            self.path(each) or "": marked(each, "built") for each in (self._holders if modules is None else modules)
        }

    def _held(self, part: Part, tensor: Tensor) -> Tensor:
        local = self._sharding.local(tensor)
        return local if part.shard is None or part.shard.within is None else local[part.shard.within]

    def _read(self, part: Part, tensor: Tensor) -> Array | None:
        values, places = self._adapter.read(self._held(part, tensor)), part.places
        size = places.stop - places.start if isinstance(places, slice) else len(places)
        return values.reshape(-1) if values is not None and values.size == size else None

    def values(self, part: Part) -> Array | None:
        return self._read(part, part.tensor)

    def all_tensors(self) -> Iterator[Tensor]:
        """Those of all modules, without giving any a name."""
        modules = (each for each in self._models.modules() if not self._sharding.is_export(each))
        return (tensor for module in modules for _, tensor, _ in self._tensors(module))

    def values_of(self, tensors: Iterable[Tensor]) -> Iterator[Array]:
        """What this process holds of each, as far as it can be read."""
        found = (self._adapter.read(self._sharding.local(tensor)) for tensor in tensors)
        return (values for values in found if values is not None)

    def write(self, part: Part, values: Array) -> None:
        held = self._held(part, part.tensor)
        self._adapter.write(held, values.reshape(tuple(held.shape)))

    def gradient(self, part: Part) -> Array | None:
        if part.shard is None:
            values = self._adapter.gradient(part.tensor)
            return None if values is None else values.reshape(-1)
        gradient = self._gradient_of(part)
        return None if gradient is None else self._read(part, gradient)

    def _gradient_of(self, part: Part) -> Tensor | None:
        return self._state.gradient(part.tensor) if part.master_gradient is None else part.master_gradient

    def write_gradient(self, part: Part, values: Array) -> None:
        if part.shard is None:
            self._adapter.put_gradient(part.tensor, values.reshape(part.shape))
        else:
            held = self._held(part, self._gradient_of(part))
            self._adapter.write(held, values.reshape(tuple(held.shape)))

    def epsilon(self, part: Part) -> float:
        return self._adapter.epsilon(part.tensor)

    def summaries(self, parts: Iterable[Part]) -> dict[str, Summary]:
        return {part.name: summary(part, values) for part in parts if (values := self.values(part)) is not None}

    def gradient_summaries(self, parts: Iterable[Part], scale: float, most: int = _SUMMARISED) -> dict[str, Summary]:
        """`scale` is the factor that a gradient scaler has put on the gradients."""
        found = ((part, self.gradient(part)) for part in parts)
        summaries = {part.name: summary(part, values, most) for part, values in found if values is not None}
        return {name: each._replace(bins=(each.values / scale).tobytes()) for name, each in summaries.items()}
