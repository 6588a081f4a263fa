"""Find the axis along which a batch's samples lie, so that the rows that hold a NaN can be named."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from samerun.frameworks import nesting
from samerun.frameworks.protocols import Module, Tensor
from samerun.frameworks.watch import Value
from samerun.patching import override
from samerun.probe.core.events import Listener
from samerun.probe.core.tracker import Tracker


class BatchAxis(Listener):
    """A sequence may have time as its first axis. So the batch's size comes from a layer, a loader or the labels."""

    def __init__(self, tracker: Tracker) -> None:
        self._models, self._fingerprint = tracker.models, tracker.framework.fingerprint
        self._of_loaders: dict[int, None] = {}
        self._of_layers: dict[int, None] = {}
        self._of_labels: dict[int, None] = {}
        self._time_first = False
        self._lengths: tuple[int, ...] = ()
        """Of the first two axes of the model's input."""
        self._is_table = False
        self._pass_ended = False

    def begin(self, inputs: list[Tensor]) -> None:
        leading = next((tensor for tensor in inputs if len(tensor.shape)), None)
        self._lengths = () if leading is None else tuple(leading.shape[:2])
        rank = 0 if leading is None else len(leading.shape)
        self._is_table = rank == 1 or (rank == 2 and self._fingerprint.is_floating(leading))

    def declared(self, axis: int, length: int) -> None:
        self._of_layers[length] = None
        self._time_first = self._time_first or axis == 1

    @override
    def epoch_begins(self, loader: Any) -> None:
        sizes = (getattr(each, "batch_size", None) for each in (loader, getattr(loader, "batch_sampler", None)))
        self._of_loaders |= {size: None for size in sizes if isinstance(size, int)}

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if self._models.model_of(module) is None:
            self.targets_given(inputs)
        elif self._pass_ended:
            self._of_layers, self._of_labels, self._pass_ended = {}, {}, False

    @override
    def targets_given(self, targets: object) -> None:
        tensors = nesting.find(targets, self._fingerprint.is_tensor)
        self._of_labels |= {
            each.shape[0]: None for each in tensors if tuple(each.shape[1:]) in ((), (1,)) and each.shape
        }

    @override
    def backward_ended(self) -> None:
        self._pass_ended = True

    def rows(self, carriers: Iterable[Value]) -> list[int]:
        """The rows in the first of these tensors that has a batch axis. Empty where that axis is not known."""
        sizes = [*self._of_layers, *self._of_loaders, *self._of_labels, *(self._lengths[:1] if self._is_table else ())]
        size = next((size for size in sizes if size in self._lengths), None)
        time_first = self._time_first or size not in self._lengths[:1]
        if size is None or (time_first and self._lengths == (size, size)):
            return []
        for value in carriers:
            lengths = value.stats.shape[: 2 if time_first else 1]
            if lengths.count(size) == 1 and value.indices:
                return list(value.indices[lengths.index(size)])
        return []
