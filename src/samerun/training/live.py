"""A live model seen as a checkpoint's weights, so that the same rules match it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from samerun import frameworks
from samerun.checkpoints.layout import Weights
from samerun.checkpoints.stored import Array, Shape, Stored
from samerun.frameworks.protocols import Module, Tensor


class Adapter(Protocol):
    """What loading needs from a framework. Each `frameworks/*/loading.py` implements it."""

    def layers(self, model: Module) -> dict[str, str]:
        """`linear` or `embedding`, for the weight of each such layer."""

    def form(self, name: str, tensor: Tensor) -> tuple[str, Shape, str | None]:
        """The dtype, the shape, and Paddle's internal name."""

    def is_optimizer(self, value: object) -> bool: ...

    def groups(self, optimizer: Any) -> list[tuple[list[Tensor], Mapping[str, Any]]]:
        """Each group's parameters, and its settings as torch names them."""

    def needed_slots(self, optimizer: Any, settings: Mapping[str, Any]) -> Collection[str]:
        """The slots that the optimizer needs for a step. Slots that its family implies may be left out."""

    def restore(
        self,
        optimizer: Any,
        slots: Mapping[int, Mapping[str, Array]],
        settings: Sequence[Mapping[str, Any]],
        scheduler: Mapping[str, Any] | None,
    ) -> bool:
        """Set the slots, given by parameter id, or raise and change nothing. Returns whether it set a scheduler."""


def paddle_names(model: Module) -> Mapping[str, str]:
    """A torch port of a Paddle model may state Paddle's internal name for each tensor, as SAST does."""
    names: Mapping[str, str] = getattr(model, "paddle_names", dict)()
    return names


class LiveModel:
    def __init__(self, model: Module) -> None:
        self.framework = frameworks.name_of(model)
        self.adapter: Adapter = importlib.import_module(f"{frameworks.__name__}.{self.framework}.loading")
        self._tensors = importlib.import_module(f"{frameworks.__name__}.{self.framework}.tensors")
        self.state: dict[str, Tensor] = self._tensors.named_state(model)
        self.sparse: dict[str, Tensor] = self._tensors.sparse_parts(model)
        layers, stated = self.adapter.layers(model), paddle_names(model)
        described = {}
        for name, tensor in self.state.items():
            dtype, shape, internal = self.adapter.form(name, tensor)
            read = functools.partial(self._tensors.to_numpy, tensor)
            described[name] = Stored(dtype, shape, read, internal or stated.get(name), id(tensor), layers.get(name))
        self.weights = Weights(described, self.framework)

    def assign(self, arrays: Mapping[str, Array]) -> None:
        tensors = self.state | self.sparse
        for name, array in arrays.items():
            self._tensors.assign(tensors[name], array)
