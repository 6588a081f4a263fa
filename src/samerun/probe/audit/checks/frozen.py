"""Frozen weights that the optimizer goes on moving, by an old gradient or because the freezing had no effect."""

from __future__ import annotations

from samerun.callsite import Site, direct_caller, is_users, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import is_due, listed
from samerun.probe.core.events import Update
from samerun.record.audit import Mistake


class FrozenWeightsMove(Check):
    @override
    def begin(self) -> None:
        self._gradients: ByIdentity[int] = ByIdentity()
        """The digests of the frozen weights' gradients at their latest update."""
        self._watched: list[Tensor] = []
        self._digests: list[int] = []
        self._reported = False

    @override
    def update_begins(self, update: Update) -> None:
        audit, state = self.audit, self.audit.state
        self._watched = []
        if self._reported or update.by_engine:
            return
        for weight in state.optimized(update.optimizer):
            if state.is_trainable(weight) or (gradient := state.gradient(weight)) is None:
                continue
            # A script may freeze a weight after its backward pass, or set its gradient by hand. That gradient is new.
            digest, earlier = audit.digest(gradient), self._gradients.get(weight)
            if self._gradients.put(weight, digest) == earlier:
                self._watched.append(weight)
        self._digests = audit.fingerprint.digests(self._watched)

    @override
    def update_ended(self, update: Update) -> None:
        audit, watched, self._watched = self.audit, self._watched, []
        states = zip(watched, self._digests, audit.fingerprint.digests(watched), strict=False)
        moved = [weight for weight, before, after in states if before != after]
        if moved and audit.models.owning(moved):
            self._reported, names = True, audit.names(moved)
            message = (
                f"The optimizer changed these frozen weights: {listed(names)}. Their gradients were never "
                "removed, so momentum and weight decay go on acting."
            )
            fix = "set their .grad to None when you freeze them, or call zero_grad(set_to_none=True)"
            audit.report(
                Mistake(Kind.UNTRAINED_WEIGHTS, Stage.UPDATE, user_site(), message, fix, audit.step - 1, names[0])
            )


class FreezingWithoutEffect(Check):
    """As by `model.body.requires_grad = False`, which only gives the module an attribute."""

    @override
    def begin(self) -> None:
        self._marked: ByIdentity[tuple[Site | None, str, object]] = ByIdentity()
        self._before: list[tuple[Module, list[Tensor], list[int]]] = []
        self._reported = False

    @override
    def marked_frozen(self, module: Module, attribute: str) -> None:
        # A module that stores such an option of its own gives it its own meaning.
        if (frame := direct_caller()) is not None and is_users(frame) and frame.f_locals.get("self") is not module:
            self._marked.put(module, (user_site(), attribute, attribute == "stop_gradient"))

    @override
    def update_begins(self, update: Update) -> None:
        audit, self._before = self.audit, []
        for module, (_, attribute, value) in () if self._reported or not is_due(audit.step) else self._marked.items():
            if vars(module).get(attribute) is value:
                weights = list(filter(audit.state.is_trainable, audit.weights(module)))
                self._before.append((module, weights, audit.fingerprint.digests(weights)))

    @override
    def update_ended(self, update: Update) -> None:
        audit, before, self._before = self.audit, self._before, []
        for module, weights, digests in before:
            moved = [weight for weight, digest in zip(weights, digests, strict=True) if audit.digest(weight) != digest]
            if moved and not self._reported and (mark := self._marked.get(module)) is not None:
                self._reported, names, (site, attribute, _) = True, audit.names(moved), mark
                message = f"Setting {attribute} on a module freezes nothing: the optimizer changed {listed(names)}."
                fix = "set it on each of the module's parameters"
                audit.report(Mistake(Kind.UNTRAINED_WEIGHTS, Stage.UPDATE, site, message, fix, audit.step, names[0]))
