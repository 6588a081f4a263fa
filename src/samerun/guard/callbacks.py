"""What the guard's callbacks have in common, whichever library runs the loop."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samerun.errors import CheckpointError, ConfigError
from samerun.frameworks.protocols import Module, Tensor
from samerun.guard import own_loop
from samerun.guard.own_loop import Guard
from samerun.guard.screening import Event

FORMAT = 1
_SHARDING = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "fully_sharded_data_parallel": "FSDP"}


def unscale(scaler: Any, optimizer: Any) -> None:
    """Divide torch's gradients by their scaler's factor, unless the trainer has done so already."""
    if scaler is None:
        return
    try:
        scaler.unscale_(optimizer)
    except RuntimeError as error:  # no public method tells beforehand
        if "already been called" not in str(error):
            raise


def refuse_sharding(*parts: object) -> None:
    """DeepSpeed updates before any callback is asked, and one rank's good state would not do for the others' shards."""
    for kind in {kind for part in parts for kind in type(part).__mro__}:
        if found := _SHARDING.keys() & kind.__module__.split("."):
            raise ConfigError(f"GuardCallback cannot protect a run under {_SHARDING[found.pop()]}. Remove it.")


class Callback:
    """A guard for each optimizer of a training run. The limits are those of `samerun.Guard`."""

    def __init__(
        self, *, clip_norm: float | None = None, clip_value: float | None = None, clip_error: float | None = None
    ) -> None:
        super().__init__()
        self._limits = {"clip_norm": clip_norm, "clip_value": clip_value, "clip_error": clip_error}
        own_loop.check_limits(**self._limits)
        self._guards: dict[int, Guard] = {}
        self._last_states: list[dict[str, Any]] = []
        self._losses: list[Tensor | float] = []
        self._losses_are_used = False
        self.events: collections.deque[Event] = collections.deque(maxlen=own_loop.EVENTS_KEPT)
        """The latest things that it did. Each is also a warning of the logger `samerun.guard`."""

    def _begin(self, model: Module, optimizers: Sequence[Any], saved: Mapping[str, Any] | None) -> None:
        self._end()  # a run that has crashed never came to its end
        if any(type(optimizer).__name__ == "LBFGS" for optimizer in optimizers):
            raise ConfigError("GuardCallback cannot protect L-BFGS, whose update takes several backward passes.")
        if saved is not None and (saved.get("format") != FORMAT or len(saved["guards"]) != len(optimizers)):
            raise CheckpointError(
                f"The checkpoint's GuardCallback is not in format {FORMAT}, or had another number of optimizers."
            )
        for number, optimizer in enumerate(optimizers):
            guard = self._guards[id(optimizer)] = Guard(model, optimizer, **self._limits)
            guard.events = self.events
            if saved is not None:
                guard.load_state_dict(saved["guards"][number])

    def _end(self) -> None:
        """Let go of the model, so that it and this callback can be pickled. A later save still gets the state."""
        self._last_states = self._state()["guards"]
        for guard in self._guards.values():
            guard.close()
        self._guards, self._losses = {}, []

    def _state(self) -> dict[str, Any]:
        return {"format": FORMAT, "guards": [each.state_dict() for each in self._guards.values()] or self._last_states}

    def _use_scaler(self, scaler: Any) -> None:
        for guard in self._guards.values():
            guard.use_scaler(scaler)

    def _note(self, loss: Tensor | float) -> None:
        # Two optimizers may step on one backward pass, so an update does not yet forget the loss.
        self._losses, self._losses_are_used = [loss] if self._losses_are_used else [*self._losses, loss], False

    def _allows(self, optimizer: Any) -> bool:
        if id(optimizer) not in self._guards:
            raise ConfigError("GuardCallback does not know this optimizer: it was made after the training had begun.")
        self._losses_are_used = True
        return self._guards[id(optimizer)].allows(sum(map(float, self._losses)))


def read_state(path: str, load: Callable[[str], Any]) -> dict[str, Any]:
    try:
        return dict(load(path))
    except Exception as error:  # the frameworks raise errors of many unrelated types
        raise CheckpointError(f"{path} cannot be read ({error}). Delete it, and the guard starts anew.") from error
