"""What `watch` does about a fault that the screener has found. `first_run` and `rerun` each have their response."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from samerun.frameworks.protocols import Tensor
from samerun.probe.core.events import Update
from samerun.record.watch import Blame, Fault, Replayed


@dataclass(frozen=True)
class Suspicion:
    """A value that is not finite, with its evidence. It may yet turn out to be harmless."""

    fault: Fault
    batch: dict[str, Tensor]
    blame: Blame | Replayed | None
    """`Replayed` says why a replay has found nothing to blame."""
    weights: dict[str, Any] | None = None
    """Copies from before the harm, if the weights have been spoilt since."""


class Response(Protocol):
    """What the first run and a rerun do differently."""

    def screens_before_forward(self) -> bool:
        """Whether to screen all weights before the model call that is beginning."""

    def entered(self, batch: object, *, leading: bool) -> None:
        """Part of the batch enters a module or a loss. A `leading` part tells the batch's size."""

    def before_update(self, update: Update, gradient_norm: float | None) -> None:
        """The gradients have passed the screening."""

    def after_update(self) -> None:
        """The weights are about to be screened."""

    def evaluation_ended(self, count: int) -> None: ...

    def blame(self, fault: Fault, tensors: list[Tensor], *, routine: bool) -> Blame | Replayed | None:
        """A `routine` value is an overflow of the kind that a gradient scaler is there for."""

    def is_harmful(self, suspicion: Suspicion) -> bool:
        """Judge a doubtful value. If it is not known to be harmful, the screening goes on."""

    def conclude(self, suspicion: Suspicion) -> None:
        """The fault is certain, and has been reported."""
