"""The script's optimizers, known from the moment that they are built, and what stands for one where it has none."""

from __future__ import annotations

import weakref
from typing import Any

from samerun.frameworks.protocols import Framework, Tensor
from samerun.record.resuming import Role


class ByHand:
    """An update that the script writes itself, in the shape of an optimizer of either framework."""

    def __init__(self) -> None:
        self.parameters: list[Tensor] = []
        self.before: dict[int, int] = {}
        """The digests of the tensors as the backward pass left them, by id."""
        self.former: dict[int, int] = {}
        """Where the update makes new tensors, the id of the one that each replaces."""

    @property
    def param_groups(self) -> list[dict[str, list[Tensor]]]:
        return [{"params": self.parameters}]

    _param_groups = param_groups

    def origins(self) -> list[int]:
        """For each parameter, the id of the tensor that got the gradient."""
        return [self.former.get(id(parameter), id(parameter)) for parameter in self.parameters]


class Optimizers:
    def __init__(self, framework: Framework) -> None:
        self._state = framework.state
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        framework.resuming.watch_objects(self._built, lambda _: None)

    def _built(self, role: Role, built: Any) -> None:
        if role is Role.OPTIMIZER:
            self.add(built)

    def add(self, optimizer: Any) -> bool:
        """True if it is new, as one that was unpickled is at its first update."""
        new = id(optimizer) not in self._alive
        self._alive[id(optimizer)] = optimizer
        return new

    def alive(self) -> list[Any]:
        return list(self._alive.values())

    def parameters(self) -> list[Tensor]:
        return list({id(each): each for one in self.alive() for each in self._state.optimized(one)}.values())
