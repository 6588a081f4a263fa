"""Updates that are too small for the weights' type, so that rounding undoes each of them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy

from samerun.callsite import Site
from samerun.findings import Kind, Stage
from samerun.frameworks.audit import Array
from samerun.frameworks.protocols import Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import ENOUGH, is_due, listed
from samerun.probe.core.events import Update
from samerun.record.audit import Mistake
from samerun.wording import counted

_SAMPLED_VALUES, _SAMPLED_WEIGHTS = 256, 64
_FEWEST_VALUES = 8
_SHARE_IN_HALF_PRECISION, _SHARE = 0.5, 0.99
"""Of the values that never move. In full precision, a few rightly have gradients too small to count."""


@dataclass
class _Sample:
    weight: Tensor
    name: str
    first: Array
    had_gradient: Array
    moved: Array


@dataclass
class _Optimizer:
    site: Site | None
    samples: list[_Sample] = field(default_factory=list)
    updates: int = 0
    rate: float = 0.0
    warms_up: bool = False
    message: str = ""
    """What the latest look has shown."""


class LostToRounding(Check):
    @override
    def begin(self) -> None:
        self._by_optimizer: ByIdentity[_Optimizer] = ByIdentity()
        self._optimizers: list[_Optimizer] = []

    @override
    def update_begins(self, update: Update) -> None:
        audit, optimizer = self.audit, update.optimizer
        if self._by_optimizer.get(optimizer) is not None:
            return
        self._optimizers.append(own := self._by_optimizer.put(optimizer, _Optimizer(audit.optimizers.get(optimizer))))
        weights = [each for group in audit.adapter.groups(optimizer) for each in group.weights]
        weights = weights[:: len(weights) // _SAMPLED_WEIGHTS | 1]
        for weight, name in zip(weights, audit.names(weights), strict=True):
            if (values := audit.adapter.array(weight, _SAMPLED_VALUES)) is not None:
                own.samples.append(_Sample(weight, name, values, *numpy.zeros((2, len(values)), bool)))

    @override
    def update_ended(self, update: Update) -> None:
        adapter, own = self.audit.adapter, self._by_optimizer.get(update.optimizer)
        if own is None or not own.samples or update.skipped:
            return
        if update.by_engine or not adapter.updates_in_place(update.optimizer):
            own.samples = []
            return
        groups = [group for group in adapter.groups(update.optimizer) if group.rate]
        if not groups:
            return
        rate = max(group.rate or 0 for group in groups)
        own.updates, own.warms_up, own.rate = own.updates + 1, rate > own.rate, rate
        if is_due(own.updates):
            self._look(own, {id(weight) for group in groups for weight in group.weights})

    def _look(self, own: _Optimizer, stepped: set[int]) -> None:
        adapter = self.audit.adapter
        for sample in own.samples:
            gradient = self.audit.state.gradient(sample.weight) if id(sample.weight) in stepped else None
            values = None if gradient is None else adapter.array(gradient, _SAMPLED_VALUES)
            if values is not None and values.shape == sample.first.shape:
                sample.had_gradient |= values != 0
                sample.moved |= adapter.array(sample.weight, _SAMPLED_VALUES) != sample.first
        asked = sum(int(each.had_gradient.sum()) for each in own.samples)
        stuck = sum(int((each.had_gradient & ~each.moved).sum()) for each in own.samples)
        halves = [each for each in own.samples if adapter.is_half(each.weight)]
        still = [each.name for each in halves if each.had_gradient.sum() >= _FEWEST_VALUES and not each.moved.any()]
        own.message = ""
        if still or stuck >= max(_FEWEST_VALUES, asked * (_SHARE_IN_HALF_PRECISION if halves else _SHARE)):
            kind = str((halves or own.samples)[0].weight.dtype).rpartition(".")[2]
            own.message = (
                f"{stuck / asked:.0%} of the sampled values that had gradients did not change in "
                f"{counted(own.updates, 'update')}{f', among them all of {listed(still)}' if still else ''}. "
                f"At a rate of {own.rate:.3g}, an update is smaller than the gap between two {kind} numbers."
            )
        elif asked:
            own.samples = []

    @override
    def run_ended(self) -> None:
        for own in self._optimizers:
            if own.message and own.updates > ENOUGH:
                fix = "keep the weights in float32 and compute under autocast, or raise the rate"
                early = own.warms_up and not self.audit.finished
                self.audit.report(
                    Mistake(Kind.UNTRAINED_WEIGHTS, Stage.UPDATE, own.site, own.message, fix, 0, None, early)
                )
