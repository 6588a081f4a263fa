"""Let each micro-batch start from the step's own running statistics, and collect what it does to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from samerun.errors import ConfigError
from samerun.frameworks.backend import Array, Backend
from samerun.frameworks.protocols import Tensor
from samerun.training.replica import CACHE_ADVICE, Replica, is_real
from samerun.training.tree import Terms

Undone = dict[int, tuple[Tensor, Tensor]]
"""By slot, a buffer and the values that a forward pass left in it."""


class Buffers:
    """The model's buffers during one step. A floating-point buffer moves by the micro-batches' mean change.

    Counters, and values that start infinite, take the first micro-batch's value.
    """

    def __init__(self, backend: Backend, replica: Replica) -> None:
        self._tensors, self._fingerprint, self._replica = backend.tensors, backend.framework.fingerprint, replica
        self.names = list(replica.statistics())
        self.initial = [self._tensors.copy(tensor) for tensor in self._current()]
        self._initial_digests = self._fingerprint.digests(self.initial)

    def _current(self) -> Sequence[Tensor]:
        return list(self._replica.statistics().values())

    def collect(self, share: float, undone: Undone | None = None) -> tuple[Terms, dict[int, Array]]:
        """Undo what was done since the last call. Returns `share` of each change, and the changed counters."""
        current, changes, counters = self._current(), {}, {}
        for slot, digest in enumerate(self._fingerprint.digests(current)):
            if digest == self._initial_digests[slot]:
                continue
            if list(current[slot].shape) != list(self.initial[slot].shape):
                raise ConfigError(f"A forward pass changed the shape of the buffer {self.names[slot]}. {CACHE_ADVICE}")
            if is_real(current[slot]) and self._fingerprint.all_finite([self.initial[slot]]):
                changes[slot] = (current[slot].detach() - self.initial[slot]) * share
            else:
                counters[slot] = self._tensors.to_numpy(current[slot]).copy()
            if undone is not None:
                undone[slot] = current[slot], self._tensors.copy(current[slot])
            self._tensors.assign(current[slot], self.initial[slot])
        return changes, counters

    @contextlib.contextmanager
    def redone(self, undone: Undone) -> Iterator[None]:
        """Put the buffers back as a forward pass left them, since its delayed backward pass may read them."""
        for tensor, values in undone.values():
            self._tensors.assign(tensor, values)
        yield
        for slot, (tensor, _) in undone.items():
            self._tensors.assign(tensor, self.initial[slot])

    def apply(self, changes: Terms, counters: Mapping[int, Array]) -> None:
        current = self._current()
        for slot, change in changes.items():
            self._tensors.assign(current[slot], self.initial[slot] + change)
        for slot, value in counters.items():
            self._tensors.assign(current[slot], value)
