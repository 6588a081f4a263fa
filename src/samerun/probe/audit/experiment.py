"""Call a model once more with something changed, and leave no trace of it."""

from __future__ import annotations

import contextlib
import copy
import itertools
import random
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy

from samerun.frameworks.audit import LOSSES, Array, Op, OpSink
from samerun.frameworks.protocols import Module, Tensor
from samerun.generators import GeneratorAccess, global_generator
from samerun.probe.audit.calls import Caller
from samerun.probe.audit.context import Audit
from samerun.probe.core import containers, variables
from samerun.probe.core.generators import private_generators

_MOST_VALUES = 1 << 22
"""Of one output. A larger one is thinned out along its last axis."""
_MOST_PREDICTIONS = 8
_NOISE, _NOISE_IN_HALF_PRECISION = 1e-3, 5e-2
"""The share of the largest change below which a change may be due to rounding."""


class NoExperiment(Exception):
    """The model cannot be called again, or does not give the same result twice."""


class CallResults(NamedTuple):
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

    def __init__(self, audit: Audit, caller: Caller, module: Module, inputs: object) -> None:
        if audit.is_sharded(audit.models.root(module)):
            raise NoExperiment  # `Audit` has reported that
        audit.wait_for_readers()  # their draws would be taken back with those of the model
        self._audit, self._inputs = audit, inputs
        inner = audit.adapter.replicated(module)
        self.module = module if inner is None else inner
        self._members = audit.models.members(self.module)
        self._generators = self._find_generators()
        weights = audit.tensors(audit.weights(module))
        self._weights_to_copy = weights if caller.model.changes_own_weights else []
        is_half = any(map(audit.adapter.is_half, weights))
        if caller.holds_backward:
            self._give_up("would have to repeat the backward pass within its call")
        # Gradients cost memory and autocast hides small changes, so they stay on only for a model that fails without.
        for as_called in (False, True):
            self._as_called, self._noise = as_called, _NOISE_IN_HALF_PRECISION if is_half or as_called else _NOISE
            try:
                self.unchanged = self.run()
                return
            except NoExperiment as failure:
                reason = type(failure.__cause__).__name__
        self._give_up(f"could not be called again ({reason})")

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
        """Call it before reporting: a model with a cache of its own changes by itself."""
        again = self.run()
        for before, after in zip(self.unchanged.tables(), again.tables(), strict=False):
            if not numpy.array_equal(before, after, equal_nan=True):
                self._give_up("gave other outputs for the same inputs and seeds")

    def run(
        self, replaced: Mapping[int, Tensor] | None = None, sink: OpSink | None = None, disturbed: Sequence[Tensor] = ()
    ) -> CallResults:
        """`replaced` holds other values for some inputs, by the ids of those. The `disturbed` weights get noise."""
        audit = self._audit
        predictions: list[Array | None] = []

        def see(op: Op) -> None:
            if op.role in LOSSES and len(predictions) < _MOST_PREDICTIONS:
                predictions.append(self.values(op.inputs[0]))
            if sink is not None:
                sink(op)

        with contextlib.ExitStack() as stack:
            stack.callback(audit.adapter.trace, audit.adapter.trace(None))
            self._keep_weights(stack, disturbed)
            for generator in self._generators:
                stack.callback(generator.write, generator.read())
            self._keep_attributes(stack)
            stack.enter_context(audit.adapter.experimenting(self._as_called))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            try:
                arguments: Any = copy.deepcopy(self._inputs, self._input_copies() | dict(replaced or {}))
                audit.adapter.trace(see)
                outputs = self.module(*arguments[0], **arguments[1])
            except Exception as error:  # the script's own code may raise anything
                raise NoExperiment from error
            finally:
                audit.adapter.trace(None)
            return CallResults([self.values(tensor) for tensor in audit.tensors(outputs)], predictions)

    def _input_copies(self) -> dict[int, Any]:
        """What `deepcopy` would refuse, also within the script's objects: a tensor with a graph, a lock or a file."""
        copies = {}
        held = [variable.value for variable in variables.walk_from("inputs", self._inputs)]
        for key, value in {id(each): each for each in [*self._audit.tensors(self._inputs), *held]}.items():
            if self._audit.fingerprint.is_tensor(value):
                copies[key] = self._copy(value)
            elif not _can_be_copied(value):
                copies[key] = value
        return copies

    def _keep_weights(self, stack: contextlib.ExitStack, disturbed: Sequence[Tensor]) -> None:
        adapter, noisy = self._audit.adapter, set(map(id, disturbed))
        for weight in disturbed:
            stack.enter_context(adapter.holding(weight, adapter.with_noise(weight)))
        for weight in (each for each in self._weights_to_copy if id(each) not in noisy):
            stack.enter_context(adapter.holding(weight, adapter.copy(weight)))

    def _find_generators(self) -> list[GeneratorAccess]:
        """All that the call may draw from: the global ones, the modules' own, and those in the script's variables."""
        framework = self._audit.tracker.framework
        attributes = (variables.Variable(*each, None) for member in self._members for each in vars(member).items())
        private = private_generators(itertools.chain(attributes, variables.walk()), [framework])
        shared = framework.generators.global_generator(), global_generator(random), global_generator(numpy.random)
        return [*shared, *(access for _, access in private)]

    def _keep_attributes(self, stack: contextlib.ExitStack) -> None:
        """The modules work on copies of their attributes and buffers."""
        for member in self._members:
            fields = member.__dict__
            buffers: Any = self._audit.state.contents(member)[2]
            stack.callback(containers.refill, fields, dict(fields))
            if isinstance(buffers, dict):
                stack.callback(containers.refill, buffers, dict(buffers))
            for name, buffer in list(buffers.items()):  # a scripted module's table can only be assigned to
                stack.callback(buffers.__setitem__, name, buffer)
                buffers[name] = self._copy(buffer)
            fields.update({name: self._copy(each) for name, each in fields.items()})
            if self._audit.adapter.running_mean(member) is not None:
                stack.callback(setattr, member, "training", member.training)
                member.training = False

    def _copy(self, value: Any) -> Any:
        fingerprint = self._audit.fingerprint
        if fingerprint.is_tensor(value) and fingerprint.has_shape(value) and not self._audit.adapter.is_weight(value):
            with contextlib.suppress(RuntimeError):  # it has no memory yet
                return self._audit.adapter.copy(value)
        return value.copy() if type(value) in (list, dict, set, deque) else value


def _can_be_copied(value: object) -> bool:
    try:
        return hasattr(type(value), "__deepcopy__") or bool(value.__reduce_ex__(4))
    except Exception:  # the script's own classes may raise anything
        return False
