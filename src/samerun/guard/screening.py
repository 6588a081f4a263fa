"""Measure a step's gradients, have the policy judge them, clip them, and put what was done into words."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samerun.errors import NonFinite
from samerun.frameworks import nesting
from samerun.frameworks.backend import Backend, Tensors
from samerun.frameworks.protocols import Module, Tensor
from samerun.guard import policy
from samerun.guard.policy import Action, Decision, State

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Event:
    """Something that the guard did."""

    step: int
    action: Action
    message: str


@dataclass(frozen=True)
class Measured:
    norm: float
    """The norm of all gradients together."""
    fault: str | None
    """Names the value that is not finite, if there is one."""
    forward_at_fault: bool = False


def _not_finite(named: Mapping[str, Tensor], norms: Sequence[float]) -> str:
    names = [name for name, norm in zip(named, norms, strict=True) if not math.isfinite(norm)]
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[-_NAMES_SHOWN:]) + more if names else "a tensor in another process"


def measure(
    tensors: Tensors,
    gradients: Mapping[str, Tensor],
    loss: float,
    statistics: Mapping[str, Tensor],
    across_processes: Callable[[Sequence[float]], Sequence[float]] = lambda values: values,
) -> Measured:
    """`statistics` are buffers that the forward pass has moved, or their changes."""
    norms = tensors.norms([*gradients.values(), *statistics.values()])
    norms, sizes = norms[: len(gradients)], norms[len(gradients) :]
    square, loss, size = across_processes([sum(norm * norm for norm in norms), loss, sum(sizes)])
    norm = math.sqrt(square)
    if not math.isfinite(loss):
        return Measured(norm, f"the loss is {loss}", forward_at_fault=True)
    if not math.isfinite(size):
        return Measured(norm, f"the buffer {_not_finite(statistics, sizes)} has overflowed", forward_at_fault=True)
    if not math.isfinite(norm):
        return Measured(norm, f"the gradient of {_not_finite(gradients, norms)} is not finite")
    return Measured(norm, None)


def _diagnosis(before: State, measured: Measured) -> str:
    if before.statistics.seen == 0:
        cause = "No step has been finite, so the fault is in the data, the model or the loss, and not in the rate."
    elif before.good_step is None:
        cause = "It began within the first steps. Check the data, lower the rate, or warm up for longer."
    else:
        cause = (
            f"It came back after each of {before.rollbacks} rollbacks to step {before.good_step}, on other batches. "
            "Either much of the data is bad, or the model is unstable at this rate."
        )
    return (
        f"The guard gave up at step {before.step}: {measured.fault}. {cause} "
        "To find the op that overflows: samerun watch -- COMMAND"
    )


def judge(state: State, measured: Measured) -> tuple[State, Decision, Event | None]:
    """Raises NonFinite when the policy gives up."""
    after, decision = policy.judge(state, math.nan if measured.fault else measured.norm)
    if decision.action is Action.GIVE_UP:
        raise NonFinite(_diagnosis(state, measured))
    if decision.action is Action.APPLY:
        return after, decision, None
    what = measured.fault or f"the gradient norm is {measured.norm:.3g}, usually {math.exp(state.statistics.mean):.3g}"
    done = {
        Action.CLIP: f"clipped it to {measured.norm * decision.scale:.3g}",
        Action.SKIP: "skipped the update",
        Action.ROLL_BACK: f"after repeated trouble, went back to the weights of step {state.good_step}",
    }
    return after, decision, Event(state.step, decision.action, f"step {state.step}: {what}; {done[decision.action]}")


def clip(
    tensors: Tensors,
    gradients: Sequence[Tensor],
    norm: float,
    scale: float,
    *,
    by_norm: float | None,
    by_value: float | None,
) -> None:
    """Gradients that need no clipping keep their bits."""
    if by_norm and norm * scale > by_norm:
        scale = by_norm / norm
    if scale != 1:
        tensors.scale(gradients, scale)
    if by_value:
        tensors.clamp(gradients, by_value)


def clip_errors(backend: Backend, model: Module, current_limit: Callable[[], float]) -> list[Any]:
    """Clip the gradient that arrives at the output of each module with parameters. Returns the hooks' handles."""
    state, is_tensor = backend.framework.state, backend.framework.fingerprint.is_tensor

    def on_output(_module: Module, _inputs: object, outputs: object) -> None:
        limit = current_limit()
        for output in filter(state.is_computed, nesting.find(outputs, is_tensor)):
            output.register_hook(lambda gradient: None if gradient is None else gradient.clip(-limit, limit))

    layers = (module for module in backend.runtime.modules(model) if state.contents(module)[1])
    return [backend.runtime.after_forward(layer, on_output) for layer in layers]
