"""Call a model once more with something changed, and leave no trace of it."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy

from samerun.frameworks.audit import LOSSES, Array, Op, OpSink
from samerun.frameworks.protocols import Module, Tensor
from samerun.probe.audit.context import Audit

_MOST_VALUES = 1 << 22
"""Of one output. A larger one is thinned out along its last axis."""
_NOISE, _NOISE_IN_HALF_PRECISION = 1e-3, 5e-2
"""The share of the largest change below which a change may be due to rounding."""


class NoExperiment(Exception):
    """The model cannot be called again, or does not give the same result twice."""


class Outcome(NamedTuple):
    outputs: list[Array | None]
    """One for each tensor that the call returned."""
    predictions: list[Array | None]
    """What the losses within the call were given."""

    def tables(self) -> list[Array]:
        """The results that may have a part for each sample."""
        returned = [each for each in self.outputs if each is not None and each.ndim and each.size > 1]
        found = returned or [each for each in self.predictions if each is not None]
        return [each for each in found if each.dtype.kind == "f"]


class Experiment:
    """On a call that is about to begin. Each run has the same random draws, and batch norm uses no batch statistics."""

    def __init__(self, audit: Audit, module: Module, inputs: object) -> None:
        if audit.is_sharded(audit.models.root(module)):
            raise NoExperiment  # `Audit` has reported that
        self._audit, self._inputs = audit, inputs
        inner = audit.adapter.replicated(module)
        self.module = module if inner is None else inner
        self._members = audit.models.members(self.module)
        self._noise = _NOISE_IN_HALF_PRECISION if any(map(audit.adapter.is_half, audit.weights(module))) else _NOISE
        try:
            self.unchanged = self.run()
        except NoExperiment as failure:
            self._give_up(f"could not be called again ({type(failure.__cause__ or failure).__name__})")

    def _give_up(self, reason: str) -> NoReturn:
        self._audit.session.cannot_follow(
            f"what the outputs of {type(self.module).__name__} depend on: for an experiment, it {reason}"
        )
        raise NoExperiment

    def values(self, tensor: Tensor) -> Array | None:
        size = int(numpy.prod(tensor.shape))
        if size > _MOST_VALUES and len(tensor.shape) > 1:
            tensor = tensor[..., :: size // _MOST_VALUES + 1]
        return self._audit.adapter.array(tensor)

    def changed(self, before: Array, after: Array) -> Array:
        """For each value, whether it has changed by more than rounding would change it."""
        if before.shape != after.shape:
            raise NoExperiment
        with numpy.errstate(all="ignore"):
            gaps = numpy.nan_to_num(numpy.abs(after.astype(numpy.float32) - before), posinf=0)
        return gaps > self._noise * gaps.max(initial=0)

    def require_repeatable(self) -> None:
        """Call it before reporting: a model with a generator or a cache of its own changes by itself."""
        again = self.run()
        for before, after in zip(self.unchanged.tables(), again.tables(), strict=False):
            if not numpy.array_equal(before, after, equal_nan=True):
                self._give_up("gave other outputs for the same inputs and seeds")

    def run(self, replaced: Mapping[int, Tensor] | None = None, sink: OpSink | None = None) -> Outcome:
        """`replaced` holds other values for some inputs, by the ids of those."""
        audit, predictions = self._audit, []

        def see(op: Op) -> None:
            if op.role in LOSSES:
                predictions.append(self.values(op.inputs[0]))
            if sink is not None:
                sink(op)

        copies = {id(tensor): self._copy(tensor) for tensor in audit.tensors(self._inputs)} | dict(replaced or {})
        with self._state_kept(), self._same_draws(), audit.adapter.experimenting(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            earlier = audit.adapter.trace(None)
            try:
                arguments: Any = copy.deepcopy(self._inputs, copies)
                audit.adapter.trace(see)
                outputs = self.module(*arguments[0], **arguments[1])
            except Exception as error:  # the script's own code may raise anything
                raise NoExperiment from error
            finally:
                audit.adapter.trace(earlier)
        return Outcome([self.values(tensor) for tensor in audit.tensors(outputs)], predictions)

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        generator = self._audit.tracker.framework.generators.global_generator()
        states = generator.read(), random.getstate(), numpy.random.get_state()
        try:
            yield
        finally:
            generator.write(states[0])
            random.setstate(states[1])
            numpy.random.set_state(states[2])

    @contextlib.contextmanager
    def _state_kept(self) -> Iterator[None]:
        """The modules work on copies of their attributes and buffers, and share only their weights."""
        with contextlib.ExitStack() as stack:
            for member in self._members:
                fields = member.__dict__
                buffers: Any = self._audit.state.contents(member)[2]
                stack.callback(_refill, fields, dict(fields))
                if isinstance(buffers, dict):
                    stack.callback(_refill, buffers, dict(buffers))
                for name, buffer in list(buffers.items()):  # a scripted module's table can only be assigned to
                    stack.callback(buffers.__setitem__, name, buffer)
                    buffers[name] = self._copy(buffer)
                fields.update({name: self._copy(each) for name, each in fields.items() if not name.startswith("_")})
                if self._audit.adapter.running_mean(member) is not None:
                    stack.callback(setattr, member, "training", member.training)
                    member.training = False
            yield

    def _copy(self, value: Any) -> Any:
        fingerprint = self._audit.fingerprint
        if fingerprint.is_tensor(value) and fingerprint.has_shape(value) and not self._audit.adapter.is_weight(value):
            with contextlib.suppress(RuntimeError):  # it has no memory yet
                return value.detach().clone()
        return value.copy() if type(value) in (list, dict, set) else value


def _refill(table: dict[str, Any], entries: dict[str, Any]) -> None:
    table.clear()
    table.update(entries)
