"""Turn JSON back into the dataclasses that it was made from, by their annotations.

pydantic would do, but the probe reads records too, inside the user's process, where it imports nothing heavy.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_Reader = Callable[[Any], Any]

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What parsing JSON and picking it apart raise when a file is damaged."""
_LARGEST = 2**63


def built(kind: type[T], raw: Any, *, checked: bool = True) -> T:
    """Raises one of `MALFORMED`. Unless they are `checked`, numbers and texts are taken as they come."""
    value: T = _reader(kind, checked)(raw)  # type: ignore[arg-type]
    return value


def _expected(raw: Any, *kinds: type) -> Any:
    if not isinstance(raw, kinds):
        raise TypeError(f"{raw!r:.40} is no {kinds[0].__name__}")
    return raw


def whole(raw: Any) -> int:
    if not -_LARGEST < _expected(raw, int) < _LARGEST:
        raise ValueError("a number is too large")
    return int(raw)


def _number(raw: Any) -> float:
    return raw if isinstance(raw, float) else whole(raw)


_SCALARS: dict[Any, _Reader] = {
    int: whole,
    float: _number,
    str: lambda raw: _expected(raw, str),
    bool: lambda raw: _expected(raw, int),
}


def _container(origin: Any, members: list[_Reader]) -> _Reader:
    if origin is dict:
        return lambda raw: {key: members[1](value) for key, value in _expected(raw, dict).items()}
    return lambda raw: origin(map(members[0], _expected(raw, list)))


def _instance(kind: Any, checked: bool) -> _Reader:
    fields = {name: _reader(hint, checked) for name, hint in typing.get_type_hints(kind).items()}
    if dataclasses.is_dataclass(kind):
        make: Any = kind
        return lambda raw: make(**{name: fields[name](value) for name, value in _expected(raw, dict).items()})
    return lambda raw: kind(*(read(value) for read, value in zip(fields.values(), _expected(raw, list), strict=False)))


@functools.cache
def _reader(hint: Any, checked: bool) -> _Reader:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        (present,) = (_reader(part, checked) for part in parts if part is not type(None))
        return lambda raw: None if raw is None else present(raw)
    if origin is Literal:
        return lambda raw: parts[parts.index(raw)]
    if origin is tuple and ... not in parts:
        readers = [_reader(part, checked) for part in parts]
        return lambda raw: tuple(read(value) for read, value in zip(readers, _expected(raw, list), strict=True))
    if origin in (dict, list, tuple):
        return _container(origin, [_reader(part, checked) for part in parts if part is not ...])
    if hint is Any or hint in _SCALARS:
        return _SCALARS[hint] if checked and hint is not Any else lambda raw: raw
    return hint if issubclass(hint, Enum) else _instance(hint, checked)
