"""Find the models among what a script saves, and follow the savers that are no part of a framework's own hooks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from samerun.frameworks.protocols import Framework, Tensor
from samerun.patching import announce
from samerun.probe import imports
from samerun.probe.core.events import Save
from samerun.probe.core.models import Models

_DEEPEST = 6
_PLAIN = (str, bytes, int, float, type(None), type)
_WEIGHT_NAMES = ("weight", "bias", ".w_0", ".b_0")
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
    follow(f"{framework}.distributed.checkpoint.state_dict_saver", ("save", "async_save"), "state_dict")
    follow(f"{framework}.distributed.checkpoint.save_state_dict", ("save_state_dict",), "state_dict")


class SavedTensors:
    """A checkpoint also holds generator states, counters and logs. Those are no results, and are left out."""

    def __init__(self, framework: Framework, models: Models) -> None:
        self._state, self._fingerprint, self._models = framework.state, framework.fingerprint, models

    def of(self, thing: object) -> Save:
        found = dict(self._within("", [thing], _DEEPEST, set()))
        tensors = {name.removeprefix("0").removeprefix(".") or "a tensor": tensor for name, tensor in found.items()}
        is_model = any(name.endswith(_WEIGHT_NAMES) or self._is_parameter(each) for name, each in tensors.items())
        return Save(tensors, is_model)

    def _is_parameter(self, tensor: Tensor) -> bool:
        return self._state.is_trainable(tensor) and not self._state.is_computed(tensor)

    def _within(self, path: str, container: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
        if not depth or id(container) in seen:
            return
        seen.add(id(container))
        if self._state.is_module(container):
            yield from ((path + name, each) for name, each in self._models.tensors([container], [])[0].items())
            return
        members = {f"{path}{key}": self._as_tensor(value) for key, value in _members(container)}
        tensors = {name: value for name, value in members.items() if self._fingerprint.is_tensor(value)}
        is_state_dict = isinstance(container, dict) and len(tensors) == len(members)
        yield from self._results_among(tensors, is_state_dict=is_state_dict).items()
        for name, value in members.items():
            if name not in tensors and not isinstance(value, _PLAIN):
                yield from self._within(f"{name}.", value, depth - 1, seen)

    def _as_tensor(self, value: Any) -> Any:
        is_array = type(value).__module__ == "numpy" and type(value).__name__ == "ndarray"
        if is_array and value.dtype.name in ("float16", "float32", "float64"):
            return self._fingerprint.from_array(value)
        return value

    def _results_among(self, tensors: dict[str, Tensor], *, is_state_dict: bool) -> dict[str, Tensor]:
        """Of the tensors that one container holds."""
        tensors = {name: each for name, each in tensors.items() if not self._fingerprint.is_byte_string(each)}
        floating = {name: each for name, each in tensors.items() if self._fingerprint.is_floating(each)}
        if is_state_dict:
            return tensors if floating else {}
        # Beside values of other types, only a matrix or a weight shows that these are more than logged numbers.
        weights = {name for name, each in floating.items() if name.endswith(_WEIGHT_NAMES) or self._is_parameter(each)}
        if not weights and not any(len(each.shape) > 1 for each in floating.values()):
            return {}
        return {name: each for name, each in tensors.items() if name in weights or len(each.shape) > 0}


def _members(container: Any) -> list[tuple[object, Any]]:
    """Without running any code of the container's, as reading a lazy config would."""
    if isinstance(container, dict):
        return list(dict.items(container))
    if isinstance(container, list | tuple):
        return [(index, value) for index, value in enumerate(container) if not isinstance(value, _PLAIN)]
    try:
        return list(object.__getattribute__(container, "__dict__").items())
    except AttributeError:
        return []
