"""Frozen weights that the optimizer goes on moving, since it still finds a gradient on them."""

from __future__ import annotations

from samerun.callsite import user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.protocols import Tensor
from samerun.patching import override
from samerun.probe.audit.calls import Check
from samerun.probe.audit.context import ByIdentity, listed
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
            if self._gradients.set(weight, digest) == earlier:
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
