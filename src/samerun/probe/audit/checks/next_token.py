"""A next-token model that sees the token that it is to predict.

The targets show that a model is one: they are its input, moved by one position or not at all. An experiment then
changes one token, and sees which positions of the output follow.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy

from samerun.findings import Kind, Stage
from samerun.frameworks.audit import Array, Op, OpRole
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.audit import rows
from samerun.probe.audit.calls import Caller, Check
from samerun.probe.audit.experiment import Experiment, NoExperiment
from samerun.record.audit import Mistake, Subject

_FEWEST_TARGETS, _FEWEST_TOKENS = 12, 3
_SHARE_OF_NEXT_TOKENS = 0.8


class _Tokens(NamedTuple):
    """How the targets lie to one input of a call."""

    argument: int
    time_axis: int
    shifted: bool
    position: int
    """One that has targets, and is followed by others."""


def _match(index: int, tokens: Array, targets: Array) -> _Tokens | None:
    for shifted, time_axis in ((True, 1), (True, 0), (False, 1)):
        for length in (tokens.shape[time_axis], tokens.shape[time_axis] - 1):
            shape = (len(tokens), length) if time_axis else (length, tokens.shape[1])
            if targets.size != shape[0] * shape[1] or tokens.shape[time_axis] < 4:
                continue
            given = numpy.moveaxis(tokens, time_axis, 1)
            wanted = numpy.moveaxis(targets.reshape(shape), time_axis, 1)[:, : given.shape[1] - 1]
            counts = wanted >= 0  # others are ignored by the loss
            if counts.sum() < _FEWEST_TARGETS or rows.variety(wanted[counts]) < _FEWEST_TOKENS:
                continue
            as_given = (wanted == given[:, :-1])[counts].mean()
            # A decoder's input may lack the token that ends its target.
            is_next = (wanted == given[:, 1:])[counts].mean() > max(_SHARE_OF_NEXT_TOKENS, as_given)
            if is_next if shifted else as_given == 1:
                per_position = counts[:, :-1].sum(axis=0)
                best = numpy.flatnonzero(per_position == per_position.max())
                return _Tokens(index, time_axis, shifted, int(best[len(best) // 2]))
    return None


def _readings(output: Array, shape: tuple[int, ...]) -> list[Array]:
    """The output with the axes of the tokens first. Where sizes are equal, it can be read in several ways."""
    if output.ndim == 2 and len(output) == shape[0] * shape[1]:
        return [output.reshape(*shape, -1)]
    ways = [output, output.swapaxes(1, 2), output.swapaxes(0, 1)] if output.ndim == 3 else []
    return [each for each in ways if each.shape[:2] == shape]


class VisibleTarget(Check):
    @override
    def begin(self) -> None:
        self._inputs: dict[Caller, list[Array | None]] = {}
        """The tokens of this step's first calls."""
        self._matches: dict[Caller, _Tokens] = {}

    def _tokens(self, tensor: Tensor) -> Array | None:
        is_table = len(tensor.shape) == 2 and not self.audit.fingerprint.is_floating(tensor)
        return self.audit.adapter.array(tensor) if is_table else None

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if (caller := self.calls.current) is None or not caller.with_gradients:
            return
        if caller.calls == 1:
            self._inputs[caller] = [self._tokens(tensor) for tensor in self.audit.tensors(inputs)]
        elif (match := self._matches.pop(caller, None)) is not None:
            with contextlib.suppress(NoExperiment):
                self._experiment(caller, module, inputs, match)

    @override
    def op_ran(self, op: Op) -> None:
        if op.role not in (OpRole.SOFTMAX_LOSS, OpRole.LIKELIHOOD_LOSS) or not self._inputs or len(op.inputs) < 2:
            return
        if (targets := self.audit.adapter.array(op.inputs[1])) is None or targets.dtype.kind == "f":
            return
        for caller, inputs in self._inputs.items():
            found = [_match(index, each, targets) for index, each in enumerate(inputs) if each is not None]
            # The input comes before the labels that equal it, and a decoder's before a source that is to be copied.
            if matches := sorted(filter(None, found), key=lambda match: not match.shifted):
                self._matches.setdefault(caller, matches[0])

    @override
    def backward_begins(self, losses: object) -> None:
        self._inputs = {}

    def _experiment(self, caller: Caller, module: Module, inputs: object, match: _Tokens) -> None:
        audit, given = self.audit, self.audit.tensors(inputs)
        if match.argument >= len(given) or (tokens := self._tokens(tensor := given[match.argument])) is None:
            return
        by_row = numpy.moveaxis(tokens, match.time_axis, 1)
        position = min(match.position, by_row.shape[1] - 3)
        others = numpy.unique(by_row[by_row >= 0])
        if position < 0 or len(others) < 2:
            return
        by_row[:, position + 1] = others[(numpy.searchsorted(others, by_row[:, position + 1]) + 1) % len(others)]
        experiment = Experiment(audit, module, inputs)
        outcome = experiment.run({id(tensor): audit.adapter.like(tokens, tensor)})
        changes = []
        for before, after in zip(experiment.unchanged.tables(), outcome.tables(), strict=False):
            for changed in _readings(experiment.changed(before, after), tokens.shape):
                changes.append(changed.any(axis=(1 - match.time_axis, 2)))
        if not changes:
            return
        audit.examined(Subject.NEXT_TOKEN)
        if match.shifted and all(each[position] for each in changes):
            message = (
                f"The target at each position is the next token, and the model sees it: changing the token at position "
                f"{position + 1} changed the output at position {position}."
            )
            fix = "mask later positions: pass is_causal=True or a boolean mask, and pad convolutions on the left only"
        elif not match.shifted and any(each[position + 2] and not each[: position + 1].any() for each in changes):
            message = (
                "The model reads from left to right, and its target at each position is the very token that it is "
                "given there."
            )
            fix = "shift the targets by one: predict tokens[:, 1:] from tokens[:, :-1]"
        else:
            return
        experiment.require_repeatable()
        audit.report(Mistake(Kind.DATA_LEAK, Stage.FORWARD, caller.site, message, fix, 0, by_experiment=True))
