"""`samerun.Guard`, for a user's own training loop."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from samerun import frameworks
from samerun.errors import CheckpointError, ConfigError, NonFinite
from samerun.frameworks.protocols import Module, Tensor
from samerun.guard import screening
from samerun.guard.policy import Action, State
from samerun.guard.screening import Event

FORMAT = 2
EVENTS_KEPT = 1000
_log = logging.getLogger("samerun.guard")


def check_limits(**limits: float | None) -> None:
    for name, limit in limits.items():
        if limit is not None and not limit > 0:
            raise ConfigError(f"{name} is {limit}, but must be above 0, or None.")


class Guard:
    """Skips updates that are not finite, clips spikes, and after repeated trouble rolls back to a good state.

        guard = samerun.Guard(model, optimizer)
        ...
        loss.backward()
        if guard.allows(loss):
            optimizer.step()

    `model` may be a list of models. `clip_norm` and `clip_value` are fixed limits for the gradients, and `clip_error`
    for the gradient that arrives at each layer's output. With a gradient `scaler`, call its `unscale_` first.
    """

    def __init__(
        self,
        model: Module | Sequence[Module],
        optimizer: Any,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        clip_error: float | None = None,
        scaler: Any = None,
    ) -> None:
        check_limits(clip_norm=clip_norm, clip_value=clip_value, clip_error=clip_error)
        self._models = list(model) if isinstance(model, list | tuple) else [model]
        self._backend = frameworks.backend(self._framework_name())
        self._tensors, self._optimizer, self._scaler = self._backend.tensors, optimizer, scaler
        if not hasattr(optimizer, "step") or not self._backend.framework.state.optimized(optimizer):
            raise ConfigError(f"Guard(model, optimizer) needs an optimizer, but got a {type(optimizer).__name__}.")
        self._clip_norm, self._clip_value = clip_norm, clip_value
        self._hooks: list[Any] = []
        for each in self._models if clip_error else ():
            self._hooks += screening.clip_errors(self._backend, each, lambda: (clip_error or 0.0) * self._scale())
        self._names = {id(tensor): name for name, tensor in self._named(self._tensors.named_state).items()}
        self._state, self._good = State(), dict[str, Any]()
        self._buffers = self._copies(self._named(self._tensors.statistics))
        # Masks and the like are infinite from the start, and no fault.
        real = {name: tensor for name, tensor in self._buffers.items() if "float" in str(tensor.dtype).lower()}
        self._finite = [
            n for n, norm in zip(real, self._tensors.norms([*real.values()]), strict=True) if norm < math.inf
        ]
        self.events: collections.deque[Event] = collections.deque(maxlen=EVENTS_KEPT)
        """The latest things that it did. Each is also a warning of the logger `samerun.guard`."""

    def _framework_name(self) -> str:
        return frameworks.name_of(self._models[0])

    def _announce(self, event: Event) -> None:
        _log.warning("samerun guard: %s", event.message)

    def _gradient_scale(self) -> float:
        """The factor that a scaler has yet to take out of the gradients."""
        return 1.0

    def _named(self, tensors_of: Any) -> dict[str, Tensor]:
        prefixes = [f"{number}." if len(self._models) > 1 else "" for number in range(len(self._models))]
        return {
            prefix + name: tensor
            for prefix, model in zip(prefixes, self._models, strict=True)
            for name, tensor in tensors_of(model).items()
        }

    def _copies(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self._tensors.copy(tensor) for name, tensor in named.items()}

    def _parameters(self) -> dict[str, Tensor]:
        optimized = self._backend.framework.state.optimized(self._optimizer)
        return {self._names.get(id(tensor), f"parameter {at}"): tensor for at, tensor in enumerate(optimized)}

    def _weights(self) -> dict[str, Tensor]:
        return self._parameters() | self._named(self._tensors.statistics)

    def allows(self, loss: Tensor | float | None = None) -> bool:
        """Call once a step, on every process, after `backward()`. It may clip the gradients, or restore the weights.

        If it returns False it has removed the gradients. It raises `NonFinite` rather than skip for ever.
        """
        parameters, gradient_of = self._parameters(), self._backend.framework.state.gradient
        gradients = {name: g for name, tensor in parameters.items() if (g := gradient_of(tensor)) is not None}
        value = 0.0 if loss is None else float(loss.detach().sum() if hasattr(loss, "detach") else loss)
        buffers = self._named(self._tensors.statistics) if self._buffers else {}
        statistics = {name: buffers[name] for name in self._finite}
        mean = functools.partial(self._backend.collectives.mean, like=next(iter(parameters.values())))
        measured = screening.measure(self._tensors, gradients, value, statistics, mean)
        if self._scaler_handles(measured):
            return True
        measured = dataclasses.replace(measured, norm=measured.norm / self._gradient_scale())
        try:
            self._state, decision, event = screening.judge(self._state, measured)
        except NonFinite:  # whoever catches this may save the model, or train it again
            self._undo(parameters, to_good_state=False)
            raise
        if event is not None:
            self.events.append(event)
            self._announce(event)
        if not decision.action.updates:
            self._undo(parameters, to_good_state=decision.action is Action.ROLL_BACK)
            return False
        if decision.remember:
            self._remember()
        limits = {"by_norm": self._clip_norm, "by_value": self._clip_value}
        screening.clip(self._tensors, list(gradients.values()), measured.norm, decision.scale, **limits)
        self._buffers = self._copies(buffers)
        return True

    def _scaler_handles(self, measured: screening.Measured) -> bool:
        """Whether the gradient scaler handles this overflow: it finds its scale by overflowing, and skips such steps.

        At a scale of 1 or less, the scale cannot be the cause.
        """
        return not measured.forward_at_fault and not math.isfinite(measured.norm) and self._scale() > 1

    def _scale(self) -> float:
        return 1.0 if self._scaler is None else self._backend.optimizers.scale_of(self._scaler)

    def _remember(self) -> None:
        self._good = {}  # so that two copies never exist at once
        weights = {name: self._tensors.to_host(tensor) for name, tensor in (self._weights() | self._buffers).items()}
        self._good = {"weights": weights, "optimizer": self._backend.optimizers.snapshot(self._optimizer)}

    def _undo(self, parameters: Mapping[str, Tensor], *, to_good_state: bool) -> None:
        for parameter in parameters.values():
            self._tensors.set_gradient(parameter, None)
        weights = self._weights()
        for name, value in (self._good["weights"] if to_good_state else self._buffers).items():
            self._tensors.assign(weights[name], value)
        if to_good_state:
            self._backend.optimizers.revert(self._optimizer, self._good["optimizer"])
            self._buffers = self._copies(self._named(self._tensors.statistics))

    def use_scaler(self, scaler: Any) -> None:
        """Tell the guard of a gradient scaler that was created after it."""
        self._scaler = scaler

    def close(self) -> None:
        """Take the hooks of `clip_error` off the model."""
        while self._hooks:
            self._hooks.pop().remove()

    def state_dict(self) -> dict[str, Any]:
        """Save it with each checkpoint. It holds the good state, so it is as large as weights and optimizer."""
        return {"format": FORMAT, "policy": self._state.to_plain(), "good": self._good, "buffers": self._buffers}

    def _from_format_1(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Under FSDP1 it held the shards by number, and gathered copies of the weights as if they were buffers."""
        names = {f"parameter {at}": name for at, name in enumerate(self._parameters())}
        good, buffers = dict(state["good"]), dict(state["buffers"])
        if self._backend.tensors.holds_shards(self._models[0]):
            buffers = {name: tensor for name, tensor in buffers.items() if name in self._buffers}
            if good:
                kept = (item for item in good["weights"].items() if item[0] in names or item[0] in buffers)
                good["weights"] = {names.get(name, name): tensor for name, tensor in kept}
        return {**state, "format": FORMAT, "good": good, "buffers": buffers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") == 1:
            state = self._from_format_1(state)
        if state.get("format") != FORMAT:
            raise CheckpointError(f"This is not the state of a Guard in format {FORMAT}, which this release reads.")
        shapes = {name: list(tensor.shape) for name, tensor in self._weights().items()}
        for name, tensor in {**state["good"].get("weights", {}), **state["buffers"]}.items():
            if shapes.get(name) != list(tensor.shape):
                raise CheckpointError(f"This is the state of another model's Guard: {name} does not fit.")
        self._state = State.from_plain(dict(state["policy"]))
        self._good, self._buffers = dict(state["good"]), dict(state["buffers"])

    set_state_dict = load_state_dict
    """Paddle's name for it."""
