"""Turn the plan's micro-batches into batches on the device, each under its own seed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy

from samerun.errors import ConfigError
from samerun.frameworks.backend import Backend, DeviceType, HalfType
from samerun.training.job import Batch, Samples
from samerun.training.plan import MicroBatch


def seed_host_generators(seed: int) -> None:
    random.seed(seed)
    # From the bare seed, numpy would draw the very numbers that torch draws.
    numpy.random.seed([seed, 1])


def changed(value: Any, is_tensor: Callable[[object], bool], change: Callable[[Any], Any]) -> Any:
    """A batch with each tensor changed, in containers of the same types."""

    def visit(part: Any) -> Any:
        return changed(part, is_tensor, change)

    if is_tensor(value):
        return change(value)
    if isinstance(value, MutableMapping):
        return {key: visit(part) for key, part in value.items()} if type(value) is dict else _refilled(value, visit)
    if isinstance(value, list | tuple):
        return type(value)(*map(visit, value)) if hasattr(value, "_fields") else type(value)(map(visit, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.init)
        return dataclasses.replace(value, **{name: visit(getattr(value, name)) for name in names})
    return value


def _refilled(mapping: MutableMapping[Any, Any], visit: Callable[[Any], Any]) -> MutableMapping[Any, Any]:
    for key in list(mapping):
        mapping[key] = visit(mapping[key])
    return mapping


def _moves_itself(part: object) -> bool:
    """Whether to move a part with its own `to`.

    A PackedSequence must keep its sizes on the CPU, and a batch of graphs is not a container that can be walked.
    """
    return hasattr(part, "to") and not isinstance(part, MutableMapping) and not dataclasses.is_dataclass(part)


@dataclass(frozen=True)
class Feed:
    backend: Backend
    device: DeviceType
    half: HalfType | None
    """The type that autocast computes in, if it is on."""
    collate: Callable[[list[Any]], Batch]

    def seed(self, seed: int) -> None:
        seed_host_generators(seed)
        self.backend.runtime.seed(seed, self.device)

    def batch(self, data: Samples, micro: MicroBatch) -> Batch:
        """Seed the RNGs and load a micro-batch. The forward pass then continues the same random streams."""
        self.seed(micro.seed)
        batch = self.collate([data[index] for index in micro.samples])
        if self.device == "cpu":
            return batch
        is_tensor = self.backend.framework.fingerprint.is_tensor
        move = functools.partial(self.backend.runtime.move, device=self.device)
        return changed(batch, lambda part: is_tensor(part) or _moves_itself(part), move)

    def precision(self) -> contextlib.AbstractContextManager[object]:
        try:
            return self.backend.runtime.autocast(self.device, self.half) if self.half else contextlib.nullcontext()
        except ValueError as error:
            raise ConfigError(f"train.precision cannot be used, since {error}. Set it to fp32.") from None
