"""A scheduler that is never stepped or drives another optimizer, and a rate that is stuck at 0."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from samerun.callsite import Site, at_place, user_site
from samerun.findings import Kind, Stage
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import ENOUGH
from samerun.probe.core.events import Update
from samerun.record.audit import Mistake, Subject
from samerun.record.resume import StateRole
from samerun.wording import counted

_AS_GOOD_AS_ZERO = 1e-9
"""Of the highest rate."""
_SHARE_AT_ZERO = 0.15
"""A schedule may well end at 0 for its last few updates."""


@dataclass(eq=False)
class _Scheduler:
    name: str
    site: Site | None
    waits_for_scores: bool
    kept: Any
    """The scheduler itself until it is stepped. The script may drop one that it has forgotten."""
    position: object = None
    steps: int = 0
    optimizers: set[_Optimizer] = field(default_factory=set)
    driven_at: int = -1
    """The latest step at which an optimizer that it drives was updated."""


@dataclass(eq=False)
class _Optimizer:
    site: Site | None
    weights: set[int]
    first_step: int
    first_rates: list[float | None]
    updates: int = 0
    is_constant: bool = True
    highest: float = 0.0
    zero_since: int | None = None
    updates_at_zero: int = 0
    idle_groups: dict[int, str] = field(default_factory=dict)
    """The groups that have had gradients and never a rate, by their numbers, each with the name of a weight."""
    strays: set[_Scheduler] = field(default_factory=set)
    """The schedulers that were stepped between its updates, while no optimizer that they drive was updated."""


class Schedules(Check):
    @override
    def begin(self) -> None:
        self._by_scheduler: ByIdentity[_Scheduler] = ByIdentity()
        self._by_optimizer: ByIdentity[_Optimizer] = ByIdentity()
        self._schedulers: list[_Scheduler] = []
        self._optimizers: list[_Optimizer] = []

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        if role is StateRole.SCHEDULER and self._by_scheduler.get(thing) is None:
            name = type(thing).__name__
            self._schedulers.append(
                self._by_scheduler.put(thing, _Scheduler(name, user_site(), "Plateau" in name, thing))
            )

    def _stepped(self) -> list[_Scheduler]:
        """Those that have been stepped since the last look."""
        stepped = []
        for scheduler, own in self._by_scheduler.items():
            position = getattr(scheduler, "last_epoch", None)
            if own.position is not None and position != own.position:
                own.steps, own.kept = own.steps + 1, None
                stepped.append(own)
            own.position = position
        return stepped

    @override
    def update_begins(self, update: Update) -> None:
        audit, optimizer = self.audit, update.optimizer
        groups = audit.adapter.groups(optimizer)
        rates = [group.rate for group in groups]
        if (own := self._by_optimizer.get(optimizer)) is None:
            weights = set(map(id, audit.state.optimized(optimizer)))
            own = self._by_optimizer.put(
                optimizer, _Optimizer(audit.optimizers.get(optimizer), weights, audit.step, rates)
            )
            self._optimizers.append(own)
        own.updates += 1
        own.is_constant &= rates == own.first_rates
        for scheduler, each in self._by_scheduler.items():
            audit.examined(Subject.SCHEDULER)
            if audit.adapter.drives(scheduler, optimizer):
                each.optimizers.add(own)
                each.driven_at = audit.step
        if stepped := self._stepped():
            own.strays |= {each for each in stepped if own.updates > 1 and each.driven_at < own.first_step}
        if None in rates or not rates:
            return
        for number, group in enumerate(groups):
            if group.rate != 0:
                own.idle_groups.pop(number, None)
            elif own.updates == 1 and (asking := next(filter(audit.has_gradient, group.weights), None)) is not None:
                own.idle_groups[number] = audit.names([asking])[0]
        rate = max(abs(each or 0.0) for each in rates)
        own.highest = max(own.highest, rate)
        if rate > own.highest * _AS_GOOD_AS_ZERO:
            own.zero_since, own.updates_at_zero = None, 0
        else:
            own.zero_since = audit.step if own.zero_since is None else own.zero_since
            own.updates_at_zero += 1

    def _report(
        self, site: Site | None, step: int | None, message: str, fix: str, *, maybe_meant: bool = False
    ) -> None:
        self.audit.report(Mistake(Kind.IGNORED_SETTING, Stage.UPDATE, site, message, fix, step, None, maybe_meant))

    def _misdirected(self, own: _Optimizer) -> _Scheduler | None:
        """A scheduler that was evidently meant for this optimizer, which has none."""
        for stray in (each for each in self._schedulers if each in own.strays and each.driven_at < own.first_step):
            is_outdated = any(not other.weights.isdisjoint(own.weights) for other in stray.optimizers)
            if is_outdated or (not stray.optimizers and (self.audit.finished or len(self._optimizers) == 1)):
                return stray
        # One line was copied from another, and still names the first optimizer.
        for index, second in enumerate(self._schedulers):
            for first in self._schedulers[:index]:
                is_twin = (first.name, first.optimizers) == (
                    second.name,
                    second.optimizers,
                ) and first.site != second.site
                if is_twin and first.steps == second.steps > 0 and second.driven_at >= own.first_step:
                    return second
        return None

    @override
    def run_ended(self) -> None:
        self._stepped()
        finished = self.audit.finished
        for own in (each for each in self._optimizers if each.updates > ENOUGH):
            driving = [each for each in self._schedulers if own in each.optimizers]
            stayed = f"The rate stayed at {own.highest:.3g} for {counted(own.updates, 'update')}"
            if own.is_constant and driving and not any(each.steps for each in driving):
                last = driving[-1]
                may_come = not finished and (last.waits_for_scores or self.calls.epochs < 2)
                message = f"{stayed}, in which this {last.name} was never stepped."
                fix = "call its step() after each update, or after each epoch"
                self._report(last.site, own.first_step, message, fix, maybe_meant=may_come)
            elif own.is_constant and not driving and (stray := self._misdirected(own)) is not None:
                built = at_place(own.site)
                message = (
                    f"{stayed} of the optimizer built{built}. This {stray.name} is stepped, but does not drive it."
                )
                self._report(
                    stray.site, own.first_step, message, "connect the scheduler to the optimizer that is stepped"
                )
            elif own.updates_at_zero > max(ENOUGH, own.updates * _SHARE_AT_ZERO):
                message = f"The rate was 0 for the last {own.updates_at_zero} of {counted(own.updates, 'update')}."
                fix = "give the schedule the true number of updates, and a rate above 0 to start from"
                self._report(driving[-1].site if driving else own.site, own.zero_since, message, fix)
            elif own.idle_groups:
                number, name = min(own.idle_groups.items())
                message = f"The rate of group {number}, which holds {name}, was 0 in all {own.updates} updates."
                fix = "give every group a rate, or freeze these weights"
                self._report(own.site, own.first_step, message, fix, maybe_meant=not finished)
