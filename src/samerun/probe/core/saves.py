"""Find the models among what a script saves, and follow the savers that are no part of a framework's own hooks."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from samerun.frameworks.protocols import Framework, Tensor
from samerun.patching import announce
from samerun.probe import imports
from samerun.probe.core.events import Save
from samerun.probe.core.models import Models

_DEEPEST = 6
_PLAIN = (str, bytes, int, float, type(None), type)
_WEIGHT_NAME = re.compile(r"(?:^|[._])(?:weight|bias)$|\.[wb]_0$")
_unclaimed = ["safetensors.numpy"]
"""The savers that belong to neither framework. The first tracker takes them."""


def follow_libraries(framework: str, saving: Callable[[object], None]) -> None:
    def patch(module: str, names: tuple[str, ...], keywords: tuple[str, ...]) -> None:
        for name in names:
            announce(sys.modules[module], name, 0, keywords, saving)

    def follow(module: str, names: tuple[str, ...], *keywords: str) -> None:
        imports.after_import(module, functools.partial(patch, module, names, keywords))

    for module in (f"safetensors.{framework}", *_unclaimed):
        follow(module, ("save", "save_file"), "tensors", "tensor_dict")
    _unclaimed.clear()
    follow(f"{framework}.export", ("save",), "ep")
    follow(f"{framework}.distributed.checkpoint.state_dict_saver", ("save", "async_save"), "state_dict")
    follow(f"{framework}.distributed.checkpoint.save_state_dict", ("save_state_dict",), "state_dict")


class SavedTensors:
    """A checkpoint also holds generator states, counters and times. Those are no results, and are left out."""

    def __init__(self, framework: Framework, models: Models) -> None:
        self._state, self._fingerprint, self._models = framework.state, framework.fingerprint, models
        self._model: dict[str, Tensor] = {}
        self._others: dict[str, Tensor] = {}
        self._vocabularies: list[list[str]] = []
        self._seen: set[int] = set()

    def of(self, thing: object) -> Save:
        self._walk("", {"": thing}, _DEEPEST)
        return Save(self._model, self._others, self._vocabularies)

    def _walk(self, path: str, container: Any, depth: int) -> None:
        if not depth or id(container) in self._seen:
            return
        self._seen.add(id(container))
        if self._state.is_module(container):
            self._model |= {path + name: each for name, each in self._models.tensors([container], [])[0].items()}
            packed = (each for member in self._models.members(container) for each in self._state.packed_weights(member))
            self._model |= {f"{path}packed.{index}.weight": each for index, each in enumerate(packed)}
            return
        members = _members(container)
        if names := _vocabulary(members):
            self._vocabularies.append(names)
        inner = {f"{path}{key}": self._as_tensor(value) for key, value in members if not isinstance(value, _PLAIN)}
        tensors = {name: value for name, value in inner.items() if self._fingerprint.is_tensor(value)}
        self._sort(tensors, is_state_dict=len(tensors) == len(members))
        for name, value in inner.items():
            if name not in tensors:
                self._walk(name and f"{name}.", value, depth - 1)

    def _as_tensor(self, value: Any) -> Any:
        is_array = type(value).__module__ == "numpy" and type(value).__name__ == "ndarray"
        if is_array and value.dtype.name in ("float16", "float32", "float64", "int64"):
            return self._fingerprint.from_array(value)
        return value

    @functools.cached_property
    def _weight_shapes(self) -> set[tuple[int, ...]]:
        tables = (self._state.contents(module)[1] for module in self._models.modules())
        weights = (each for table in tables for _, each in table.items() if each is not None)
        return {tuple(each.shape) for each in weights if self._fingerprint.has_shape(each) and len(each.shape) > 1}

    def _is_weight(self, name: str, tensor: Tensor) -> bool:
        """The shape tells a moving average that is kept as a list, or an optimizer's moments."""
        if not self._fingerprint.is_floating(tensor):
            return False
        is_parameter = self._state.is_trainable(tensor) and not self._state.is_computed(tensor)
        return is_parameter or bool(_WEIGHT_NAME.search(name)) or tuple(tensor.shape) in self._weight_shapes

    def _sort(self, tensors: dict[str, Tensor], *, is_state_dict: bool) -> None:
        """The tensors that one container holds."""
        fingerprint = self._fingerprint
        tensors = {
            name: each
            for name, each in tensors.items()
            if fingerprint.has_shape(each) and not fingerprint.is_byte_string(each)
        }
        weights = {name for name, each in tensors.items() if self._is_weight(name, each)}
        for name, tensor in tensors.items():
            if name in weights or (weights and is_state_dict):
                self._model[name or "a tensor"] = tensor
            elif math.prod(tensor.shape) > 1:
                self._others[name or "a tensor"] = tensor


def _vocabulary(members: list[tuple[Any, Any]]) -> list[str]:
    """The names in the order of their numbers, if the container gives each name a number of its own."""
    pairs = [(value, key) if type(key) is str else (key, value) for key, value in members]
    if len(pairs) < 2 or not all(type(number) is int and type(name) is str for number, name in pairs):
        return []
    numbers, names = zip(*sorted(pairs), strict=True)
    is_numbered = list(numbers) == list(range(numbers[0], numbers[0] + len(pairs)))
    are_paths = all(os.sep in name for name in names)
    return list(names) if is_numbered and len(set(names)) == len(names) and not are_paths else []


def _members(container: Any) -> list[tuple[object, Any]]:
    """Without running any code of the container's, as reading a lazy config would."""
    if isinstance(container, dict):
        return list(dict.items(container))
    if isinstance(container, list | tuple):
        return list(enumerate(container))
    try:
        return list(object.__getattribute__(container, "__dict__").items())
    except AttributeError:
        return []
