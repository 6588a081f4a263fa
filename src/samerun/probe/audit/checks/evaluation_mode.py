"""An evaluation in which dropout is on, or running statistics are updated."""

from __future__ import annotations

from dataclasses import dataclass

from samerun.callsite import Site, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.audit import Op, OpRole
from samerun.frameworks.position import running
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.audit.calls import Caller, Check
from samerun.probe.audit.context import ENOUGH
from samerun.probe.core.events import Update
from samerun.record.audit import Mistake

_SHARE_TRAINED_ON = 0.9


@dataclass
class _Seen:
    """In a caller's first call."""

    drops: bool = False
    dropped_at: Site | None = None
    updates_statistics: bool = False
    starts_statistics: bool = False
    """They had been reset after some training, to be estimated anew."""


def _samples_repeatedly(caller: Caller) -> bool:
    """Monte Carlo dropout goes over the same samples several times."""
    return any(rows and 2 * len(set(rows)) <= len(rows) for rows in caller.occasions().values())


class EvaluationInTrainingMode(Check):
    @override
    def begin(self) -> None:
        self._seen: dict[Caller, _Seen] = {}
        self._running: _Seen | None = None
        self._means: list[Tensor] = []
        self._digests: list[int] = []
        self._passes = self._optimizer = self._turns = 0
        """How often the optimizers have taken turns, each with a loss of its own, as a GAN's do."""

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        self._running = None
        if (caller := self.calls.current) is not None and caller.calls == 1:
            adapter, members = self.audit.adapter, self.audit.models.members(module)
            self._running = self._seen[caller] = _Seen()
            # These layers drop values within one op, where the trace does not look.
            hidden = (each for each in members if adapter.time_axis(each) is not None)
            self._running.drops = any(each.training and adapter.drops(each) for each in hidden)
            self._means = [mean for each in members if (mean := adapter.running_mean(each)) is not None]
            self._digests = self.audit.fingerprint.digests(self._means)
            if self.audit.step and self._means:
                self._running.starts_statistics = all(map(adapter.is_zero, self._means))

    @override
    def op_ran(self, op: Op) -> None:
        if op.role is OpRole.DROPOUT and (seen := self._running) is not None and running.modules:
            seen.drops, seen.dropped_at = True, seen.dropped_at or user_site()

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        if (seen := self._running) is not None:
            seen.updates_statistics = self.audit.fingerprint.digests(self._means) != self._digests
        self._running, self._means = None, []

    def _may_be_meant(self, caller: Caller) -> bool:
        if _samples_repeatedly(caller) or self._seen[caller].starts_statistics:
            return True
        if not caller.training_mode:
            return False
        # A generator's pictures, and an agent's rollouts that are then trained on, are no validation.
        rows, trained = caller.rows, self.calls.trained_rows(caller.model if caller.model.updates else None)
        return self._turns > ENOUGH or len(rows & trained) >= _SHARE_TRAINED_ON * len(rows)

    @override
    def update_ended(self, update: Update) -> None:
        if self._passes != self.audit.passes:  # the first update after a backward pass
            if self._optimizer != id(update.optimizer):
                self._turns += 1
            self._passes, self._optimizer = self.audit.passes, id(update.optimizer)

    @override
    def run_ended(self) -> None:
        found = [
            each for each in self.calls.evaluations() if self._seen[each].drops or self._seen[each].updates_statistics
        ]
        certain = [caller for caller in found if not self._may_be_meant(caller)]
        for caller in (certain or found)[:1]:
            seen, effects = self._seen[caller], []
            if seen.drops:
                effects.append("dropout was on")
            if seen.updates_statistics:
                effects.append("the running statistics of batch norm were updated")
            mode = "training" if caller.training_mode else "eval"
            message = f"{caller.model.name} was evaluated in {mode} mode, and {' and '.join(effects)}."
            site, fix = caller.site, "call eval() on the model before the evaluation, and train() after it"
            if not caller.training_mode:
                site = seen.dropped_at or site
                fix = (
                    "make the layer follow the model's mode: pass training=self.training, or register it as a submodule"
                )
            step = min(caller.occasions())
            self.audit.report(Mistake(Kind.WRONG_MODE, Stage.EVALUATION, site, message, fix, step, None, not certain))
