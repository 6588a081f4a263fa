"""What is needed to compute a forward pass again: its module calls, and the ops between them.

A tape holds no tensor that the pass has computed, only those that came from outside it. So it costs little memory.
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections import UserDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samerun import generators
from samerun.callsite import Site
from samerun.frameworks.protocols import Framework, Module, Tensor
from samerun.generators import GeneratorAccess
from samerun.patching import Function

PLAIN_TYPES = {bool, int, float, str, slice, type(None)}
"""The classes of the values that hold nothing else."""


@dataclass(eq=False)
class TapedResult:
    """Stands for a tensor that an entry has returned."""

    original: weakref.ref[Tensor]
    learns: bool


@dataclass(eq=False)
class OutsideTensor:
    """Stands for a tensor that no entry has returned: a part of the batch, a constant or a weight."""

    tensor: Tensor
    version: int
    computed: bool
    """It belongs to a graph, from which `tensor` is detached."""


class GeneratorState(NamedTuple):
    """A random generator, with the state that it had."""

    access: GeneratorAccess
    state: Any


@dataclass
class ModuleState:
    """What the members of a module held as its call began."""

    members: list[Module]
    tables: list[tuple[Any, Any]] = field(default_factory=list)
    """Their `__dict__`s, and the dicts, lists and sets that a call may change, each with a shallow copy of it."""
    copies: dict[int, Tensor] = field(default_factory=dict)
    """Of the small buffers and attributes, by the ids of those."""
    others: list[OutsideTensor] = field(default_factory=list)
    """The buffers and attributes that are too large to copy."""
    statistics: list[tuple[Any, str]] = field(default_factory=list)
    """The table and the name of each floating-point buffer that was copied."""
    generators: dict[int, GeneratorState] = field(default_factory=dict)
    """By their ids, without the framework's global one."""


@dataclass
class TapeEntry:
    function: Function | None
    """A module or an op. None where the arguments are the targets of a loss."""
    arguments: Any
    """Those by position and those by keyword, with a `TapedResult` or an `OutsideTensor` for each tensor."""
    site: Site | None
    modes: Hashable
    draws: GeneratorState | None = None
    """The framework's global generator."""
    state: ModuleState | None = None
    results: list[TapedResult] = field(default_factory=list)


@dataclass
class Tape:
    kernels: Hashable
    entries: list[TapeEntry] = field(default_factory=list)
    results: dict[int, TapedResult] = field(default_factory=dict)
    """By the id of the original."""
    batches: int = 0
    has_gaps: bool = False
    """Something that is not on the tape may have changed a result."""
    has_hooks: bool = False
    """The script has put hooks on gradients, which a replay would leave out."""

    def result_of(self, tensor: Tensor) -> TapedResult | None:
        result = self.results.get(id(tensor))
        return result if result is not None and result.original() is tensor else None


def rebuilt(value: Any, leaves: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a call's arguments, in which each instance of the classes `leaves` is changed.

    Containers keep their types, and other objects are shared.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([part if type(part) in PLAIN_TYPES else rebuilt(part, leaves, change) for part in value])
    if kind is dict:
        return {
            key: part if type(part) in PLAIN_TYPES else rebuilt(part, leaves, change) for key, part in value.items()
        }
    if issubclass(kind, leaves):
        return change(value)
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make([rebuilt(part, leaves, change) for part in value])
    if issubclass(kind, dict | UserDict):
        twin = copy.copy(value)
        for key, part in value.items():
            twin[key] = rebuilt(part, leaves, change)
        return twin
    if dataclasses.is_dataclass(kind):
        twin = copy.copy(value)
        for each in dataclasses.fields(kind):
            object.__setattr__(twin, each.name, rebuilt(getattr(value, each.name), leaves, change))
        return twin
    return value


def generator_access(framework: Framework, value: object) -> GeneratorAccess | None:
    """For any random generator but the framework's global one."""
    return generators.any_generator(value) or framework.generators.private_generator(value)
