"""One sample's output depends on another's by mistake.

An experiment replaces one sample of a batch, and sees which outputs change. Samples also meet on purpose, in graph
layers and in scores of pairs. So a mistake is reported only with its cause: a sequence layer that reads the samples as
time steps, a reshape that scatters a sample over the batch axis, or a softmax along that axis.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import numpy

from samerun.callsite import Site, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.audit import Array, Op, OpRole
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.audit import rows
from samerun.probe.audit.calls import Caller, Check
from samerun.probe.audit.experiment import CallResults, Experiment, NoExperiment
from samerun.record.audit import Mistake, Subject

_CHANGED = 1
"""The sample that is replaced. The first stays in its place under many a wrong reshape."""
_MOST_EXPERIMENTS = 16
_MOST_KEPT_VALUES = 1 << 25


class _Intermediate(NamedTuple):
    """The input of a sequence layer, or the result of a reshape, or the input of a softmax along the first axis."""

    values: Array
    site: Site | None
    layer: Module | None
    shape_before: list[int]
    is_softmax: bool


class _Suspicion(NamedTuple):
    caller: Caller
    mistake: Mistake
    first_axis_holds_samples: bool


def _indices(changed: Array, axis: int) -> list[int]:
    """Those along an axis at which anything has changed."""
    found: list[int] = numpy.flatnonzero(
        numpy.moveaxis(changed, axis, 0).reshape(changed.shape[axis], -1).any(1)
    ).tolist()
    return found


def _is_confined(changed: Array, count: int) -> bool:
    """Whether only the replaced sample's part has changed, along an axis of the samples or one that merges them."""
    for axis, size in enumerate(changed.shape):
        if size and size % count == 0:
            indices = _indices(changed, axis)
            if all(at // (size // count) == _CHANGED for at in indices) or all(
                at % count == _CHANGED for at in indices
            ):
                return True
    return False


class SampleMixing(Check):
    @override
    def begin(self) -> None:
        self._experiments = 0
        self._suspicions: list[_Suspicion] = []

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        caller = self.calls.current
        # A lazy module makes its weights in its first call.
        if caller is not None and caller.calls == 2 and caller.with_gradients and self._experiments < _MOST_EXPERIMENTS:
            with contextlib.suppress(NoExperiment):
                self._experiment(caller, module, inputs)

    def _with_other(self, tensor: Tensor, values: Array, axis: int) -> dict[int, Tensor]:
        other = values.copy()
        along = numpy.moveaxis(other, axis, 0)
        donors = (each for each in along if not numpy.array_equal(each, along[_CHANGED]))
        along[_CHANGED] = next(donors, along[_CHANGED])
        return {id(tensor): self.audit.adapter.like(other, tensor)}

    def _changes(self, experiment: Experiment, outcome: CallResults) -> list[Array]:
        pairs = zip(experiment.unchanged.tables(), outcome.tables(), strict=False)
        return [changed for before, after in pairs if (changed := experiment.changed(before, after)).any()]

    def _experiment(self, caller: Caller, module: Module, inputs: object) -> None:
        audit = self.audit
        arrays = [(tensor, audit.adapter.array(tensor)) for tensor in audit.tensors(inputs) if len(tensor.shape) > 1]
        if not (found := rows.tables([values for _, values in arrays])) or len(values := found[0]) < 2:
            return
        tensor, count = next(tensor for tensor, each in arrays if each is values), len(values)
        self._experiments += 1
        experiment, replaced = Experiment(audit, caller, module, inputs), self._with_other(tensor, values, 0)
        if not (changes := self._changes(experiment, experiment.run(replaced))):
            return
        audit.examined(Subject.MIXING)
        # An output may have an axis as long as the batch by chance, so one that begins with such an axis is read by it.
        mixed = [each for each in changes if not _is_confined(each, count) and any(n % count == 0 for n in each.shape)]
        if len(changes[0]) == count and changes[0].ndim > 1 and count in changes[0].shape[1:]:
            mixed += [changes[0]] if len(_indices(changes[0], 0)) > 1 else []
        if not mixed or (cause := self._cause(experiment, replaced, count)) is None:
            return
        experiment.require_repeatable()
        blamed, reason, fix = cause
        message = f"Replacing one sample of a batch of {count} changed the outputs of others. {reason}"
        name = None if blamed.layer is None else audit.models.name(blamed.layer) or None
        mistake = Mistake(Kind.SAMPLE_MIXING, Stage.FORWARD, blamed.site, message, fix, 0, name, by_experiment=True)
        if blamed.layer is not None and 1 in blamed.values.shape[:2] and not hasattr(blamed.layer, "hidden_size"):
            # One sequence of all samples is also how attention over a set or a graph is written.
            mistake = dataclasses.replace(mistake, maybe_meant=True)
        self._suspicions.append(_Suspicion(caller, mistake, self._holds_samples(experiment, tensor, values)))

    def _holds_samples(self, experiment: Experiment, tensor: Tensor, values: Array) -> bool:
        """Whether the input's first axis is known to run over samples. It might run over time steps."""
        sampler = self.calls.loader.sampler if self.calls.loader else None
        if len(values) != values.shape[1] and (size := getattr(sampler, "batch_size", None)) in values.shape[:2]:
            return bool(size == len(values))
        if (values == values[:, :1]).all():
            return False
        # If the second axis ran over samples, each would have an output of its own.
        changes = self._changes(experiment, experiment.run(self._with_other(tensor, values, 1)))
        return not any(_is_confined(each, values.shape[1]) for each in changes)

    def _normalises_first_axis(self, softmax: Op) -> bool:
        if math.prod(softmax.results[0].shape) > _MOST_KEPT_VALUES:
            return False
        if (values := self.audit.adapter.array(softmax.results[0])) is None or values.ndim < 2:
            return False
        shares = numpy.exp(values) if softmax.role is OpRole.LOG_SOFTMAX else values
        errors = [numpy.abs(shares.sum(axis) - 1).max(initial=0) for axis in range(shares.ndim)]
        return bool(errors[0] < min(errors[1:]))

    def _intermediates(self, experiment: Experiment, replaced: dict[int, Tensor]) -> list[_Intermediate]:
        adapter, intermediates, kept = self.audit.adapter, [], 0

        def keep(tensor: Tensor, layer: Module | None, shape_before: list[int], is_softmax: bool = False) -> None:
            nonlocal kept
            kept += math.prod(tensor.shape)
            if kept < _MOST_KEPT_VALUES and (values := adapter.array(tensor)) is not None:
                intermediates.append(_Intermediate(values, user_site(), layer, shape_before, is_softmax))

        def see_layer(layer: Module, args: tuple[Any, ...]) -> None:
            if args and self.audit.fingerprint.is_tensor(args[0]) and len(args[0].shape) == 3:
                sink = adapter.trace(None)
                keep(args[0], layer, [])
                adapter.trace(sink)

        def see_op(op: Op) -> None:
            if op.role is OpRole.RESHAPE and op.results[0].dtype == op.inputs[0].dtype:
                keep(op.results[0], None, list(op.inputs[0].shape))
            elif op.role in (OpRole.SOFTMAX, OpRole.LOG_SOFTMAX) and self._normalises_first_axis(op):
                keep(op.inputs[0], None, [], is_softmax=True)

        with contextlib.ExitStack() as stack:
            for member in self.audit.models.members(experiment.module):
                if adapter.time_axis(member) is not None:
                    stack.callback(member.register_forward_pre_hook(see_layer).remove)
            experiment.run(replaced, see_op)
        return intermediates

    def _cause(
        self, experiment: Experiment, replaced: dict[int, Tensor], count: int
    ) -> tuple[_Intermediate, str, str] | None:
        runs = self._intermediates(experiment, {}), self._intermediates(experiment, replaced)
        for before, after in zip(*runs, strict=False):
            if not (changed := experiment.changed(before.values, after.values)).any():
                continue
            shape = list(changed.shape)
            if changed.sum() * count > changed.size:
                return None  # the samples have already met elsewhere
            if before.layer is not None:
                axis = self.audit.adapter.time_axis(before.layer) or 0
                if shape[axis] == count and _indices(changed, axis) == [_CHANGED]:
                    reason = (
                        f"{type(before.layer).__name__} reads axis {axis} of its input {shape} as time, and the "
                        "samples lie along that axis."
                    )
                    return before, reason, "set batch_first or time_major to suit the input, or transpose the input"
            elif before.is_softmax:
                # Attention that pools a set, as over the patches of one slide, also has an output for the whole set.
                outputs = [each for each in experiment.unchanged.outputs if each is not None and each.ndim]
                if shape[0] == count and _indices(changed, 0) == [_CHANGED] and {*map(len, outputs)} <= {count}:
                    reason = f"This softmax runs along axis 0 of {shape}, and the samples lie along that axis."
                    return before, reason, "give it the axis of the classes or of the positions"
            elif not _is_confined(changed.reshape(before.shape_before), count):
                continue  # what was spread before this reshape is not its doing
            elif count in shape[:-1] and all(
                _indices(changed, axis) != [_CHANGED] for axis, size in enumerate(shape) if size == count
            ):
                reason = f"This reshape from {before.shape_before} to {shape} spreads one sample over several."
                return before, reason, "move axes with transpose or permute, and reshape only after that"
        return None

    def _regroups(self, caller: Caller) -> bool:
        """Whether the input's rows come again beside other rows, as shuffled samples do and time steps do not."""
        first_batches: dict[int, frozenset[int]] = {}
        regrouped = 0
        for batch in caller.batches if caller.varied else ():
            together = frozenset(batch.rows)
            for row in together:
                if 2 * len(first_batches.setdefault(row, together) & together) < len(together):
                    regrouped += 1
        return 4 * regrouped > len(first_batches)

    @override
    def run_ended(self) -> None:
        for caller, mistake, first_axis_holds_samples in self._suspicions:
            if caller.trains and (first_axis_holds_samples or self._regroups(caller)):
                self.audit.report(mistake)
                return
