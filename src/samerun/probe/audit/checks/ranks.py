"""Report each rank's weights and batches. `diagnose/audit/ranks.py` compares them, since no rank sees the others."""

from __future__ import annotations

import math
from typing import Any

from samerun.callsite import Site, user_site
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.audit import rows
from samerun.probe.audit.calls import Check
from samerun.probe.core.events import Update
from samerun.record.audit import RankBatch, ReplicaLayout, ReplicaUpdate

_EVERY_STEP_UP_TO, _THEN_EVERY = 200, 101
"""The second is a prime, so that it does not keep time with a script's periodic averaging."""
_MOST_TENSORS = 32
_FEWEST_VALUES = 6


class RankReports(Check):
    @override
    def begin(self) -> None:
        self._layouts: ByIdentity[tuple[int, list[int]]] = ByIdentity()
        self._count = 0
        self._weights: list[Tensor] = []
        self._before: list[int] = []
        self._gradients: list[int] = []
        self._digests: list[int] = []
        self._varied: list[bool] = []
        self._site: Site | None = None
        self._loaded_at: Site | None = None

    @override
    def weights_loaded(self, module: Module, state: object, missing: object) -> None:
        self._loaded_at = user_site()

    def _rank(self) -> int | None:
        step = self.audit.step
        return self.audit.state.rank() if step < _EVERY_STEP_UP_TO or step % _THEN_EVERY == 0 else None

    def _short_digests(self, tensors: list[Tensor]) -> list[int]:
        return [digest >> 32 for digest in self.audit.fingerprint.digests(tensors)]

    def _add_to_batch(self, given: object) -> None:
        audit = self.audit
        if self._rank() is None or not audit.state.records_gradients():
            return
        for tensor in audit.tensors(given):
            if not audit.state.is_computed(tensor) and len(self._digests) < _MOST_TENSORS:
                values = audit.adapter.array(tensor, 256)
                is_sorted = values is None or bool((values[1:] >= values[:-1]).all())
                self._digests += self._short_digests([tensor])
                self._varied.append(not is_sorted and rows.variety(values) >= _FEWEST_VALUES)

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if (caller := self.calls.current) is not None and caller.training_mode:
            self._add_to_batch(inputs)
            self._site = self._site or (self.calls.loader.site if self.calls.loader else caller.site)

    @override
    def targets_given(self, targets: object) -> None:
        if self._digests:
            self._add_to_batch(targets)

    def _number(self, rank: int, optimizer: Any) -> int:
        """An optimizer whose weights have changed, as by unfreezing, counts as a new one."""
        audit, identities = self.audit, list(map(id, self._weights))
        if (known := self._layouts.get(optimizer)) is not None and known[1] == identities:
            return known[0]
        self._count += 1
        self._layouts.put(optimizer, (self._count, identities))
        wrappers = (each for each in audit.models.modules() if audit.adapter.replicated(each) is not None)
        wrapped = {id(weight) for wrapper in wrappers for weight in audit.weights(wrapper)}
        names, sizes = audit.names(self._weights), [math.prod(weight.shape) for weight in self._weights]
        flags = [identity in wrapped for identity in identities]
        sites = audit.optimizers.get(optimizer), self._loaded_at
        audit.session.report(ReplicaLayout(rank, self._count, names, sizes, flags, *sites))
        return self._count

    def _gradient_digests(self) -> list[int]:
        return self._short_digests([self.audit.state.gradient(weight) for weight in self._weights])

    @override
    def update_begins(self, update: Update) -> None:
        audit, self._weights = self.audit, []
        if self._rank() is None or update.by_engine:
            return
        # Paddle keeps the statistics of batch norm among the frozen weights, and those rightly differ.
        weights = list(filter(audit.state.is_trainable, audit.state.optimized(update.optimizer)))
        if not any(map(audit.is_sharded, audit.models.owning(weights))):
            self._weights = weights
            self._before = self._short_digests(weights)
            self._gradients = [] if update.with_closure else self._gradient_digests()

    @override
    def update_ended(self, update: Update) -> None:
        audit, rank = self.audit, self._rank()
        if rank is not None and self._digests:
            audit.session.report(RankBatch(rank, audit.step, self._digests, self._varied, self._site))
        if rank is not None and self._weights:
            rates = [group.rate or 0.0 for group in audit.adapter.groups(update.optimizer)]
            gradients, number = self._gradients or self._gradient_digests(), self._number(rank, update.optimizer)
            audit.session.report(
                ReplicaUpdate(
                    rank, number, audit.step, self._before, gradients, rates, audit.backward_site, user_site()
                )
            )
        self._weights, self._digests, self._varied = [], [], []
