"""Weights that get gradients and never move, because no optimizer holds them or theirs is never stepped."""

from __future__ import annotations

from dataclasses import dataclass

from samerun.callsite import Site, place, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import ENOUGH, is_due, listed
from samerun.probe.core.events import Update
from samerun.record.audit import Mistake
from samerun.wording import counted


@dataclass
class _Still:
    """A weight that has had a gradient, and has not been seen to move."""

    weight: Tensor
    name: str
    digest: int
    step: int
    maybe_fixed: bool
    """It belongs to a model that looks like a teacher or a target network, or to a part in eval mode."""
    replaced_at: Site | None
    """Where its layer was built, if that was after the optimizer."""
    optimizer_at: Site | None
    in_optimizer: bool = False
    sightings: int = 0


class UnoptimizedWeights(Check):
    @override
    def begin(self) -> None:
        self._still: dict[int, _Still] = {}
        self._settled: ByIdentity[bool] = ByIdentity()
        self._stepped: ByIdentity[bool] = ByIdentity()
        self._late: ByIdentity[Site | None] = ByIdentity()
        self._copied: ByIdentity[bool] = ByIdentity()
        self._reached: list[Tensor] = []
        self._has_optimizer = False

    @override
    def module_built(self, module: Module) -> None:
        if self.audit.state.contents(module)[1]:  # a new module has no weights yet, so this one is a copy
            self._copied.put(module, True)
        elif self.audit.optimizers.items():
            self._late.put(module, user_site())

    @override
    def loading(self, thing: object) -> None:
        if self.audit.state.is_module(thing):
            for member in self.audit.models.members(thing):
                self._copied.put(member, True)

    @override
    def backward_begins(self, losses: object) -> None:
        audit = self.audit
        if is_due(audit.step) and audit.passes < 64 * (audit.step + 1):
            leaves = audit.tracker.framework.graphs.leaves(losses)
            self._reached = [each for each in leaves if audit.adapter.is_weight(each) and not self._settled.get(each)]

    @override
    def backward_ended(self) -> None:
        reached, self._reached = self._reached, []
        if not reached:
            return
        audit, new = self.audit, []
        for weight in reached:
            if id(weight) in self._still:
                self._still[id(weight)].sightings += 1
            elif not self._stepped.get(weight) and audit.has_gradient(weight):
                new.append(weight)
        if new:
            self._add(new)

    def _add(self, weights: list[Tensor]) -> None:
        audit = self.audit
        optimizers = audit.optimizers.items()
        held = {id(weight): site for optimizer, site in optimizers for weight in audit.state.optimized(optimizer)}
        # FSDP computes with temporary weights, which no optimizer holds.
        if any(map(audit.adapter.is_sharded, audit.models.modules())):
            return
        owners = {id(each): one for one in audit.models.modules() for each in audit.state.contents(one)[1].values()}
        trains_in_training_mode = any(owners[key].training for key in held if key in owners)
        parts: dict[int, list[Site | None]] = {}
        for key, site in held.items():
            if key in owners:
                parts.setdefault(id(audit.models.root(owners[key])), []).append(site)
        for weight, name in zip(weights, audit.names(weights), strict=True):
            owner = owners.get(id(weight))
            siblings = [] if owner is None else parts.get(id(audit.models.root(owner)), [])
            is_copy = bool(parts) and not siblings and bool(self._copied.get(owner))
            is_off = owner is not None and not owner.training and (trains_in_training_mode or not siblings)
            site = held.get(id(weight)) or next(iter([*siblings, *held.values()]), audit.backward_site)
            self._still[id(weight)] = _Still(
                weight, name, audit.digest(weight), audit.step, is_copy or is_off, self._late.get(owner), site
            )

    @override
    def update_ended(self, update: Update) -> None:
        self._has_optimizer = True
        if is_due(self.audit.step) or not self._stepped.get(update.optimizer):
            self._stepped.put(update.optimizer, True)
            for weight in self.audit.state.optimized(update.optimizer):
                self._stepped.put(weight, True)

    @override
    def step_ended(self) -> None:
        if is_due(self.audit.step):
            self._forget_moved()

    def _forget_moved(self) -> None:
        audit = self.audit
        held = {id(each) for optimizer, _ in audit.optimizers.items() for each in audit.state.optimized(optimizer)}
        for key, still in list(self._still.items()):
            still.in_optimizer |= key in held
            is_passing = not still.sightings and audit.step > still.step + 128  # made anew for each step
            if self._stepped.get(still.weight) or is_passing or audit.digest(still.weight) != still.digest:
                self._settled.put(still.weight, True)
                del self._still[key]

    @override
    def run_ended(self) -> None:
        self._forget_moved()
        groups: dict[tuple[bool, bool], list[_Still]] = {}
        for still in self._still.values():
            if still.sightings and self.audit.step - still.step >= ENOUGH:
                groups.setdefault((still.in_optimizer, still.maybe_fixed), []).append(still)
        for group in groups.values():
            self._report(group)

    @override
    def script_ended(self) -> None:
        audit = self.audit
        if not audit.step and audit.finished and audit.passes >= ENOUGH:
            for _, site in audit.optimizers.items()[:1]:
                message = f"This optimizer was never stepped, after {audit.passes} backward passes."
                fix = "call its step() after the backward pass"
                audit.report(Mistake(Kind.UNTRAINED_WEIGHTS, Stage.UPDATE, site, message, fix, maybe_meant=True))

    def _report(self, group: list[_Still]) -> None:
        first, names = group[0], sorted(still.name for still in group)
        steps, maybe_meant = counted(self.audit.step - first.step, "step"), first.maybe_fixed
        if first.in_optimizer:
            reason, fix = "Their optimizer is never stepped.", "call this optimizer's step() after the backward pass"
            maybe_meant |= not self.audit.finished
        elif not self._has_optimizer:
            reason, fix = "The update leaves them out.", "update these weights too, or freeze them"
        elif first.replaced_at is not None:
            reason = f"They were built at {place(first.replaced_at)}, after the optimizer, which does not hold them."
            fix = "build the optimizer once the model has all its layers"
        else:
            reason, fix = "No optimizer holds them.", "give these weights to the optimizer, or freeze them"
        message = f"These weights got gradients, and did not change in {steps}: {listed(names)}. {reason}"
        kind, site = Kind.UNTRAINED_WEIGHTS, first.optimizer_at
        self.audit.report(Mistake(kind, Stage.UPDATE, site, message, fix, first.step, names[0], maybe_meant))
