"""What every check of `audit` starts from: the run, its optimizers, and the way to report."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy

from samerun.callsite import Site, user_site
from samerun.frameworks import audit, nesting
from samerun.frameworks.audit import Array, AuditEvents, Emit, Fetch
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.core.events import Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.record.audit import Examined, Mistake, Subject
from samerun.record.resume import StateRole
from samerun.wording import enumerated

ENOUGH = 3
"""How often something must happen to count as the script's habit."""
_NAMES_SHOWN = 3
_READER_SECONDS = 2.0
"""The wait has a limit, since a data set that calls a module is held up in the middle of its batch."""
_SIMILAR = 0.6
"""A cosine. Casting, pruning and added noise stay above it, and a new initialisation falls far below."""


def listed(names: Sequence[str]) -> str:
    more = [f"{len(names) - _NAMES_SHOWN} more"] if len(names) > _NAMES_SHOWN else []
    return enumerated([*names[:_NAMES_SHOWN], *more])


def is_due(count: int) -> bool:
    """When to repeat a look that costs time: always at first, and then ever less often.

    The periods are odd, so that two optimizers that take turns both get looked at.
    """
    return count < 5 or count % (3 if count < 64 else 7 if count < 512 else 31) == 0


def is_similar(before: Array, after: Array | None) -> bool:
    """Whether the values that were sampled from a weight may be what has become of those before."""
    if after is None or before.shape != after.shape or not before.any():
        return True
    return bool(before @ after > _SIMILAR * numpy.linalg.norm(before) * numpy.linalg.norm(after))


class Audit(Listener, AuditEvents):
    """It hears of each event before the checks do."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker, self.session, self.models = tracker, tracker.session, tracker.models
        self.state, self.fingerprint = tracker.framework.state, tracker.framework.fingerprint
        self.adapter = audit.adapter(tracker.framework.name)
        self.emit: Emit = tracker.emit
        self.optimizers: ByIdentity[Site | None] = ByIdentity()
        """The living ones, and where each was built."""
        self.backward_site: Site | None = None
        self.passes = 0
        """How many backward passes have ended."""
        self.finished = False
        """The script has run to its end, so what it has not done by now it never does."""
        self._examined: set[Subject] = set()
        self._latest_fetches: dict[int, threading.Event] = {}
        """For each thread that reads batches: whether its latest read has ended."""

    @property
    def step(self) -> int:
        return self.tracker.steps

    def report(self, mistake: Mistake) -> None:
        self.session.report_once(mistake)

    def examined(self, subject: Subject) -> None:
        if subject not in self._examined:
            self._examined.add(subject)
            self.session.report(Examined(subject))

    def tensors(self, value: object) -> list[Tensor]:
        return [each for each in nesting.find(value, self.fingerprint.is_tensor) if self.fingerprint.has_shape(each)]

    def digest(self, tensor: Tensor | None) -> int:
        return self.fingerprint.digests([tensor])[0]

    def has_gradient(self, weight: Tensor) -> bool:
        """Paddle clears a gradient by filling it with zeros."""
        return (gradient := self.state.gradient(weight)) is not None and not self.adapter.is_zero(gradient)

    def weights(self, module: Module) -> list[Tensor]:
        named, buffers = self.models.tensors([module], [])
        return [tensor for tensor in named.values() if id(tensor) not in buffers]

    def names(self, weights: list[Tensor]) -> list[str]:
        named = {id(tensor): name for name, tensor in self.models.tensors(self.models.owning(weights), [])[0].items()}
        return [named.get(id(weight), f"a weight of shape {list(weight.shape)}") for weight in weights]

    def is_sharded(self, model: Module) -> bool:
        return any(map(self.adapter.is_sharded, self.models.members(model)))

    def wait_for_readers(self) -> None:
        """Let other threads finish the batches that they are reading. Paddle's loaders always read in a thread.

        Call it within an event. Their next reads begin with an event too, so they wait until this one is over.
        """
        for thread, ended in self._latest_fetches.items():
            if thread != threading.get_ident():
                ended.wait(_READER_SECONDS)

    @override
    def reading_batch(self, fetch: Fetch) -> None:
        self._latest_fetches[threading.get_ident()] = fetch.ended

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        if role is StateRole.OPTIMIZER:
            self.optimizers.put(thing, user_site())

    @override
    def engine_built(self, name: str, optimizer: Any) -> None:
        self.session.cannot_follow(
            f"the gradients and updates within the engine of {name}. Audit the script without it"
        )

    @override
    def backward_begins(self, losses: object) -> None:
        self.backward_site = user_site()
        if not self.passes and any(map(self.adapter.is_sharded, self.models.modules())):
            self.session.cannot_follow(
                "the weights of a sharded model, which an experiment would have to gather from all ranks. Audit the "
                "script without sharding, at a smaller size if need be"
            )

    @override
    def backward_ended(self) -> None:
        self.passes += 1

    @override
    def update_begins(self, update: Update) -> None:
        self.examined(Subject.OPTIMIZER)
        if self.optimizers.get(update.optimizer) is None:  # it was unpickled, or wraps the one that was built
            self.optimizers.put(update.optimizer, user_site())

    @override
    def script_ended(self) -> None:
        self.finished = not hasattr(sys, "last_value")  # Python sets it for an exception that nothing caught

    @override
    def forked(self) -> None:
        # A fork counts its steps from 0. With its parent's passes, a loader's worker would seem never to update.
        self.passes = 0
        self._latest_fetches = {}
