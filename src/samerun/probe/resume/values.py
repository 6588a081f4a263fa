"""Numbers, tensors and containers of them: how they are described, and how they travel to another run."""

from __future__ import annotations

import itertools
import json
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from samerun.frameworks import nesting, resume
from samerun.frameworks.protocols import Framework
from samerun.record import FORMAT
from samerun.record.credentials import without_tokens
from samerun.record.resume_trail import Part
from samerun.record.secrets import private_digest

_SCALARS = (bool, int, float, str, type(None))
_DEEPEST = 4
_MOST_ITEMS = 50_000
"""A value with more Python objects than this is taken for a data set, which would be slow to read at every step."""
_TABLES = (dict, OrderedDict)


@dataclass(frozen=True)
class _Frozen:
    tensor: Any


def _is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray | numpy.generic)


def _is_leaf(value: object) -> bool:
    """A subclass of a container is one too, since a copy of it would lose its type."""
    return type(value) not in (*_TABLES, list, tuple)


def _plain_parts(value: Any) -> Iterable[Any] | None:
    if _is_leaf(value) or len(value) > _MOST_ITEMS:
        return None
    has_plain_keys = type(value) not in _TABLES or all(type(key) in _SCALARS for key in value)
    return nesting.items(value) if has_plain_keys else None


def _leaves(value: object) -> Iterator[Any]:
    return nesting.leaves(value, _plain_parts, _DEEPEST)


def _by_subscripts(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    members: list[tuple[Any, Any]] = []
    if depth and isinstance(value, dict):
        members = [(key, member) for key, member in dict.items(value) if type(key) in (str, int)]
    elif depth and type(value) in (list, tuple) and len(value) < _MOST_ITEMS:
        members = [] if all(type(member) in _SCALARS for member in value) else list(enumerate(value))
    if not members:
        yield path, value
    for key, member in members:
        subscript = without_tokens(json.dumps(key, ensure_ascii=False))
        yield from _by_subscripts(f"{path}[{subscript}]", member, depth - 1)


def is_from_numpy(value: object) -> bool:
    return any(map(_is_array, itertools.islice(_leaves(value), _MOST_ITEMS)))


def keys_of(saved: object) -> list[str]:
    keys = dict.keys(saved) if isinstance(saved, dict) else ()
    return [without_tokens(key) for key in keys if type(key) is str and key.isidentifier()]


class Values:
    def __init__(self, framework: Framework) -> None:
        self._adapter = resume.adapter(framework.name)
        self._framework, self._is_tensor = framework, framework.fingerprint.is_tensor

    def size(self, value: object) -> int | None:
        """How many numbers a value holds. None if it holds anything but plain data."""
        total = 0
        for index, leaf in enumerate(_leaves(value)):
            if index == _MOST_ITEMS:
                return None
            if type(leaf) in _SCALARS:
                total += 1
            elif _is_array(leaf) and not leaf.dtype.hasobject:
                total += leaf.size
            elif self._is_tensor(leaf) and not self._framework.state.is_trainable(leaf):
                total += int(leaf.numel())
            else:
                return None
        return total

    def describe(self, value: Any) -> str:
        """A number as itself, and anything else as `#` and a digest."""
        if _is_array(value) and value.ndim == 0:
            value = value.item()
        if value is None or type(value) in (bool, int, float):
            return repr(value)
        if (
            self._is_tensor(value)
            and not value.shape
            and (number := self._framework.fingerprint.scalar(value)) is not None
        ):
            return repr(number)
        if type(value) is list and len(value) == 1:
            return self.describe(value[0])
        return "#" + private_digest(repr(list(map(self._digest, _leaves(value)))))

    def parts(self, value: Any, *, hide_numbers: bool = False) -> dict[str, Part]:
        """Each tensor, number and flat list in nested containers, by its subscripts."""
        found = {}
        for path, leaf in itertools.islice(_by_subscripts("", value, _DEEPEST + 2), _MOST_ITEMS):
            text = self.describe(leaf)
            has_dtype = _is_array(leaf) or self._is_tensor(leaf)
            dtype = str(leaf.dtype).rpartition(".")[2] if has_dtype else ""
            found[path] = Part("#" + private_digest(text) if hide_numbers else text, dtype)
        return found

    def _digest(self, leaf: Any) -> object:
        if self._is_tensor(leaf):
            return self._framework.fingerprint.digests([leaf])[0]
        if _is_array(leaf):
            return leaf.item() if leaf.ndim == 0 else xxhash.xxh3_64_intdigest(leaf.tobytes())
        if type(leaf).__name__ == "GeneratorState":  # Paddle's, which shows its numbers in no other way
            return xxhash.xxh3_64_intdigest(pickle.dumps(leaf))
        return leaf if type(leaf) in _SCALARS else type(leaf).__name__

    def freeze(self, value: Any) -> Any:
        """A copy that later steps leave alone."""

        def freeze(leaf: Any) -> Any:
            if self._is_tensor(leaf):
                return _Frozen(self._adapter.freeze(leaf))
            return leaf.copy() if _is_array(leaf) else leaf

        return nesting.convert(value, _is_leaf, freeze)

    def thaw(self, value: Any) -> Any:
        def thaw(leaf: Any) -> Any:
            return self._adapter.thaw(leaf.tensor) if type(leaf) is _Frozen else leaf

        return nesting.convert(value, _is_leaf, thaw)


def store(path: Path, value: object) -> int:
    """The result is the size of the file."""
    path.parent.mkdir(exist_ok=True, mode=0o700)
    with path.open("wb") as file:
        pickle.dump((FORMAT, value), file, pickle.HIGHEST_PROTOCOL)
        return file.tell()


def fetch(path: Path) -> Any:
    """Only for what an earlier run of the same diagnosis has stored."""
    with path.open("rb") as file:
        return pickle.load(file)[1]
