"""The optimizers, schedulers and gradient scalers that a script has built."""

from __future__ import annotations

from typing import Any

from samerun.frameworks.porting import Updates, mark
from samerun.frameworks.protocols import Tensor
from samerun.record.porting.sketches import Array
from samerun.record.porting.steps import Treatment
from samerun.record.resuming import Role


class Equipment:
    def __init__(self, updates: Updates) -> None:
        self._updates = updates
        self._built: dict[Role, list[Any]] = {role: [] for role in Role}
        self.optimizers = self._built[Role.OPTIMIZER]

    def add(self, role: Role, thing: Any) -> None:
        """Each constructor of a class and its bases reports the same object."""
        mark(thing, "built")
        if not any(thing is each for each in self._built[role]):
            self._built[role].append(thing)
        if role is Role.SCALER:
            self._updates.calm(thing)

    def treatments(self, optimizer: Any) -> list[tuple[Tensor, Treatment]]:
        return self._updates.treatments(optimizer, self._built[Role.SCHEDULER])

    def scale(self) -> float:
        """By which a gradient scaler multiplies the loss."""
        return max(map(self._updates.scale_of, self._built[Role.SCALER]), default=1.0)

    def gradient(self, parameter: Tensor) -> Array | None:
        """Without that scale."""
        values, scale = self._updates.gradient(parameter), self.scale()
        return values if values is None or scale == 1 else values / scale

    def put_gradient(self, parameter: Tensor, values: Array) -> None:
        scale = self.scale()
        self._updates.put_gradient(parameter, values if scale == 1 else values * scale)
