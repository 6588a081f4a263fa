"""What `watch` does about a fault that the screener has found. A rerun has its own response, in `rerun`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from samerun.frameworks.protocols import Tensor
from samerun.probe.core.events import Update
from samerun.probe.core.tracker import Tracker
from samerun.probe.watch import evidence
from samerun.probe.watch.weights import WeightScreen
from samerun.record.watch import WEIGHTS_FILE, Blame, Fault, Symptom, WatchPlan, batch_file


@dataclass(frozen=True)
class Suspicion:
    """A value that is not finite, with its evidence. It may yet turn out to be harmless."""

    fault: Fault
    batch: dict[str, Tensor]
    blame: Blame | None
    weights: dict[str, Any] | None = None
    """Copies from before the harm, if the weights have been spoilt since."""


class Response(Protocol):
    """What the first run and a rerun do differently."""

    def screens_before_forward(self) -> bool:
        """Whether to screen all weights before the model call that is beginning."""

    def entered(self, batch: object, *, leading: bool) -> None:
        """Part of the batch enters a module or a loss. A `leading` part tells the batch's size."""

    def before_update(self, update: Update) -> None:
        """The gradients have passed the screening."""

    def evaluation_ended(self, count: int) -> None: ...

    def blame(self, fault: Fault, tensors: list[Tensor]) -> Blame | None: ...

    def is_harmful(self, suspicion: Suspicion) -> bool:
        """Judge a doubtful value. If it is not known to be harmful, the screening goes on."""

    def conclude(self, suspicion: Suspicion) -> None:
        """The fault is certain, and has been reported."""


class FirstRun:
    """The response in the user's real training: keep the evidence, tell the user, and stop if asked to."""

    def __init__(self, tracker: Tracker, watching: WatchPlan, weights: WeightScreen) -> None:
        self._tracker, self._stop, self._weights = tracker, watching.stop, weights

    def screens_before_forward(self) -> bool:
        return False

    def entered(self, batch: object, *, leading: bool) -> None: ...

    def before_update(self, update: Update) -> None: ...

    def evaluation_ended(self, count: int) -> None: ...

    def blame(self, fault: Fault, tensors: list[Tensor]) -> Blame | None:
        return None

    def is_harmful(self, suspicion: Suspicion) -> bool:
        fault, session = suspicion.fault, self._tracker.session
        session.report(fault)
        session.tell(f"{fault.describe_doubt()}. A rerun will tell when the run ends.")
        return False

    def conclude(self, suspicion: Suspicion) -> None:
        fault, session, framework = suspicion.fault, self._tracker.session, self._tracker.framework
        # An evaluation may only show a fault in the training, which comes first. Inference need not wait.
        if fault.symptom is Symptom.EVALUATION and (session.steps or session.optimizers):
            return
        if fault.since == fault.seen or fault.skips:
            evidence.save(framework, suspicion.batch, session.folder / batch_file(fault.stream))
        if not fault.symptom.follows_update:
            weights = suspicion.weights or evidence.arrays(framework, self._weights.named())
            evidence.write(weights, session.folder / WEIGHTS_FILE)
        later = "" if self._stop else ". The cause is traced when the run ends; Ctrl-C ends it now."
        session.tell(fault.describe() + later)
        if self._stop:
            self._tracker.stream.open()
            session.halt(differed=False)
