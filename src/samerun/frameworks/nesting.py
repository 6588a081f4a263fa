"""Walk the tuples, lists, dicts and batch objects that scripts pass around."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

_DEEPEST = 5
_PLAIN = (str, bytes, int, float, type(None), type)


def find(value: object, is_tensor: Callable[[object], bool], depth: int = _DEEPEST) -> list[Any]:
    """The tensors in `value`. Mappings are read in key order, since their own may follow string hashing.

    It runs several times in every step, so it does without the generators of `leaves`.
    """
    if is_tensor(value):
        return [value]
    if depth == 0 or isinstance(value, _PLAIN):
        return []
    parts: Any = ()
    if isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, Mapping):
        parts = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [tensor for part in parts for tensor in find(part, is_tensor, depth - 1)]


def leaves(value: Any, parts_of: Callable[[Any], Iterable[Any] | None], depth: int = _DEEPEST) -> Iterator[Any]:
    """Walk a value lazily, depth first. `parts_of` gives what a container holds, and None for anything else."""
    if not depth or (parts := parts_of(value)) is None:
        yield value
    else:
        for part in parts:
            yield from leaves(part, parts_of, depth - 1)


def items(value: object) -> Iterable[Any] | None:
    """What a list or a tuple holds, or the values of a mapping."""
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else None


def constants(value: object) -> list[object]:
    """The numbers and words among an op's arguments."""
    return [leaf for leaf in leaves(value, items) if isinstance(leaf, int | float | complex | str)]


def convert(value: Any, is_leaf: Callable[[object], bool], change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, such as an op's arguments, with each leaf changed."""
    if is_leaf(value):
        return change(value)
    if isinstance(value, dict):
        table = {key: convert(part, is_leaf, change) for key, part in value.items()}
        return OrderedDict(table) if type(value) is OrderedDict else table
    if isinstance(value, list | tuple):
        parts = [convert(part, is_leaf, change) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value


def swap(value: Any, others: Mapping[int, Any], depth: int = _DEEPEST) -> Any:
    """A batch, of the same type, in which `others` stand in place of the tensors with those ids."""
    if id(value) in others or depth == 0:
        return others.get(id(value), value)
    if isinstance(value, tuple):
        parts = [swap(part, others, depth - 1) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, list | MutableMapping):
        for key in range(len(value)) if isinstance(value, list) else list(value):
            value[key] = swap(value[key], others, depth - 1)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, swap(getattr(value, field.name, None), others, depth - 1))
    return value
