"""Which backward passes each update uses: one that an earlier update has used, another network's, or too few.

For a few small weights of each optimizer, this keeps the list of the passes that the gradient now holds.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from samerun.callsite import Site, Stack, place, user_site, user_stack
from samerun.findings import Kind, Stage
from samerun.frameworks.protocols import Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import ENOUGH, is_due
from samerun.probe.core.events import ByHand, Update
from samerun.record.audit import Mistake
from samerun.wording import counted

_WATCHED = 10
"""Weights of each optimizer."""
_MOST_HELD = 64


@dataclass(eq=False)
class _Loss:
    """The backward passes that come from one stack of the user's lines."""

    site: Site | None
    passes: int = 0
    reaches_inputs: bool = False
    """The passes give gradients to inputs too, as for adversarial examples. Those may be all that is wanted."""
    users: set[_Updater] = field(default_factory=set)
    dropped: int = 0
    first_dropped: int | None = None
    cleared_at: Site | None = None


@dataclass(eq=False)
class _Pass:
    loss: _Loss
    step: int
    used_at: dict[_Updater, int] = field(default_factory=dict)
    """The step at which each optimizer first used it."""
    was_read: bool = False


@dataclass
class _Gradient:
    weight: weakref.ref[Tensor]
    digest: int
    held: list[_Pass]


@dataclass(eq=False)
class _Updater:
    """An optimizer, or the script's own update."""

    gradients: dict[int, _Gradient] = field(default_factory=dict)
    passes: int = 0
    updates: int = 0
    site: Site | None = None
    stale: list[int] = field(default_factory=list)
    """The steps whose update held a pass that an earlier update of this optimizer had used."""
    foreign: Counter[tuple[_Loss, _Loss]] = field(default_factory=Counter)
    """How often an update held another optimizer's loss, and then a loss of its own."""
    first_foreign: int | None = None


class GradientUse(Check):
    @override
    def begin(self) -> None:
        self._by_optimizer: ByIdentity[_Updater] = ByIdentity()
        self._updaters: list[_Updater] = []
        self._losses: dict[Stack, _Loss] = {}
        self._running: _Pass | None = None
        self._unused: list[_Pass] = []
        self._update: Update | None = None
        self._cleared_at: Site | None = None

    def _updater(self, optimizer: Any) -> _Updater:
        if (updater := self._by_optimizer.get(optimizer)) is None:
            self._updaters.append(updater := self._by_optimizer.put(optimizer, _Updater()))
        return updater

    def _changed(self, updater: _Updater) -> list[_Gradient]:
        """The gradients that have changed since the last look, and are not empty. The empty ones hold no pass."""
        audit, changed = self.audit, []
        for gradient in updater.gradients.values():
            weight = gradient.weight()
            if (digest := audit.digest(None if weight is None else audit.state.gradient(weight))) != gradient.digest:
                gradient.digest = digest
                if weight is not None and audit.has_gradient(weight):
                    changed.append(gradient)
                else:
                    gradient.held = []
        return changed

    def _look(self) -> None:
        """See what the script has done to the gradients."""
        held = set()
        for _, updater in self._by_optimizer.items():
            for gradient in self._changed(updater):  # a used gradient that the script rescales is its own business
                gradient.held = [each for each in gradient.held if updater not in each.used_at]
            held |= {each for gradient in updater.gradients.values() for each in gradient.held}
        for lost in (each for each in self._unused if each not in held and not each.used_at and not each.was_read):
            loss = lost.loss
            loss.dropped += 1
            if loss.first_dropped is None:
                loss.first_dropped, loss.cleared_at = lost.step, self._cleared_at
        self._unused = [each for each in self._unused if each in held and not each.used_at]

    @override
    def gradients_cleared(self) -> None:
        if self._unused:
            self._cleared_at = self._cleared_at or user_site()

    @override
    def gradient_read(self) -> None:
        for each in self._unused:
            each.was_read = True

    @override
    def backward_begins(self, losses: object) -> None:
        audit = self.audit
        self._look()
        loss = self._losses.setdefault(user_stack(), _Loss(audit.backward_site))
        loss.passes += 1
        if loss.passes == 1:
            leaves = audit.tracker.framework.graphs.leaves(losses)
            held = {id(each) for optimizer, _ in audit.optimizers.items() for each in audit.state.optimized(optimizer)}
            loss.reaches_inputs = any(id(each) not in held for each in leaves)
        self._running, self._cleared_at = _Pass(loss, audit.step), None

    def _watch_more(self, optimizer: Any, updater: _Updater, running: _Pass) -> None:
        audit = self.audit
        weights = [each for each in audit.state.optimized(optimizer) if audit.state.gradient(each) is not None]
        weights.sort(key=lambda weight: math.prod(weight.shape))
        # The smallest ones cost least. The last of the list is most often a separate module or a loose tensor.
        for weight in [*weights[: _WATCHED - 1], *audit.state.optimized(optimizer)[-1:]]:
            if (
                id(weight) not in updater.gradients
                and len(updater.gradients) < 3 * _WATCHED
                and audit.has_gradient(weight)
            ):
                digest = audit.digest(audit.state.gradient(weight))
                updater.gradients[id(weight)] = _Gradient(weakref.ref(weight), digest, [running])

    @override
    def backward_ended(self) -> None:
        if (running := self._running) is None:
            return
        for optimizer, _ in self.audit.optimizers.items():
            self._updater(optimizer)
        for optimizer, updater in self._by_optimizer.items():
            for gradient in self._changed(updater):
                gradient.held = [*gradient.held[-_MOST_HELD:], running]
            if is_due(updater.passes) or not updater.gradients:
                self._watch_more(optimizer, updater, running)
            updater.passes += 1
        gradients = (each for _, updater in self._by_optimizer.items() for each in updater.gradients.values())
        if any(running in gradient.held for gradient in gradients):
            self._unused = [*self._unused[-_MOST_HELD:], running]
        if self._update is not None:  # an optimizer that calls a closure reads the gradients of each call
            self._use(self._updater(self._update.optimizer))

    def _use(self, updater: _Updater) -> None:
        step, stale, foreign = self.audit.step, False, set()
        for gradient in updater.gradients.values():
            if not gradient.held or updater in (latest := gradient.held[-1]).used_at:
                continue
            for earlier in gradient.held[:-1]:
                if updater in earlier.used_at:
                    stale |= earlier.used_at[updater] < step
                elif earlier.loss is not latest.loss and any(used < latest.step for used in earlier.used_at.values()):
                    foreign.add((earlier.loss, latest.loss))
        for each in {each for gradient in updater.gradients.values() for each in gradient.held}:
            each.used_at.setdefault(updater, step)
            each.loss.users.add(updater)
        if stale and step not in updater.stale[-1:]:
            updater.stale.append(step)
        if foreign and updater.first_foreign is None:
            updater.first_foreign = step
        updater.foreign.update(foreign)

    @override
    def update_begins(self, update: Update) -> None:
        updater = self._updater(update.optimizer)
        updater.updates, updater.site = updater.updates + 1, updater.site or user_site()
        if update.by_engine:
            self._unused, updater.gradients = [], {}
            return
        if not update.with_closure and not any(map(self._has_gradient, updater.gradients.values())):
            for each in self._unused:  # whatever has read them, they have not reached the update
                each.was_read &= not self._is_empty(update.optimizer)
        self._look()
        if update.with_closure:
            self._update = update
        self._use(updater)

    def _has_gradient(self, gradient: _Gradient) -> bool:
        return (weight := gradient.weight()) is not None and self.audit.has_gradient(weight)

    def _is_empty(self, optimizer: Any) -> bool:
        return not any(map(self.audit.has_gradient, self.audit.state.optimized(optimizer)))

    @override
    def update_ended(self, update: Update) -> None:
        self._update = None
        self._changed(self._updater(update.optimizer))

    @override
    def hand_update_expected(self, update: ByHand, gradients: dict[int, Tensor | None]) -> None:
        self._updater(update)

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        updater = self._updater(update)
        updater.updates, updater.site = updater.updates + 1, self.audit.backward_site
        self._use(updater)

    @override
    def hand_update_cancelled(self) -> None:
        self.begin()

    def _report(self, site: Site | None, step: int | None, message: str, fix: str) -> None:
        self.audit.report(Mistake(Kind.WRONG_GRADIENT, Stage.UPDATE, site, message, fix, step))

    @override
    def run_ended(self) -> None:
        stepped = {weight for each in self._updaters if each.updates for weight in each.gradients}
        if any(each.gradients and stepped.isdisjoint(each.gradients) for each in self._updaters if self.audit.finished):
            return  # an optimizer is never stepped, which is another check's finding and explains the rest
        uncleared = [each for each in self._updaters if len(each.stale) >= max(ENOUGH, each.updates / 3)]
        for updater in uncleared[:1]:
            message = (
                f"In {len(updater.stale)} of {counted(updater.updates, 'update')}, the gradients still held what an "
                "earlier update had used. They are not cleared, so they add up from step to step."
            )
            self._report(updater.site, updater.stale[0], message, "clear every optimizer's gradients after its update")
        for updater in (each for each in self._updaters if each not in uncleared):
            for (other, own), count in updater.foreign.most_common(1):
                # A trunk that several heads share rightly sums the losses, and each of those has another user too.
                if count >= ENOUGH and own.users == {updater} and other.site and own.site:
                    message = (
                        f"In {count} of {counted(updater.updates, 'update')}, the gradients held those of the backward "
                        f"pass at {place(other.site)}, which another optimizer had already used, beside their own from "
                        f"{place(own.site)}."
                    )
                    fix = "clear this optimizer's gradients just before its own backward passes"
                    self._report(updater.site, updater.first_foreign, message, fix)
        for loss in self._losses.values():
            is_spared = loss.reaches_inputs and any(each.users for each in self._losses.values() if each is not loss)
            if loss.dropped >= max(ENOUGH, loss.passes / 3) and not is_spared and loss.site:
                message = (
                    f"The gradients of {loss.dropped} of the {loss.passes} backward passes at {place(loss.site)} were "
                    "cleared before any update had used them."
                )
                fix = "clear the gradients only after the update, or before the first backward pass of a step"
                self._report(loss.cleared_at or loss.site, loss.first_dropped, message, fix)
