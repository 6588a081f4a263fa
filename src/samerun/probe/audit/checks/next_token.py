"""A next-token model that sees the token that it is to predict.

The targets show that a model is one: they are its input, moved by one position or not at all. An experiment then
changes one token, and sees which positions of the output follow.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from samerun.callsite import Site, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.audit import LOSSES, Array, Op, OpRole
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.audit import rows
from samerun.probe.audit.calls import Caller, Check
from samerun.probe.audit.context import Audit
from samerun.probe.audit.experiment import Experiment, NoExperiment
from samerun.record.audit import Mistake, Subject

_FEWEST_TARGETS, _FEWEST_TOKENS = 12, 3
_SHARE_OF_NEXT_TOKENS = 0.8
_MOST_CHUNKS, _MOST_CLASSES = 4096, 64
_TAKING_TARGETS = (OpRole.SOFTMAX_LOSS, OpRole.LIKELIHOOD_LOSS, OpRole.GATHER, OpRole.ONE_HOT)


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
            counts = wanted > 0  # a loss ignores negative targets, and a hand-written one puts 0 in their place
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


def _unpacked(targets: Array, inputs: list[Array | None]) -> Iterator[Array]:
    """Flat targets, and the labels from which a loss may have taken them while it left out the ignored ones."""
    yield targets
    parts = [part for labels in inputs if labels is not None for part in (labels[:, 1:], labels)]
    if not any(numpy.array_equal(part.ravel(), targets) for part in parts):
        yield from (part for part in parts if numpy.array_equal(part[part >= 0], targets[targets >= 0]))


def _joined(chunks: list[Array], inputs: list[Array | None]) -> Iterator[Array]:
    """The ways in which one line's targets may make up those of a batch. It may take a few rows or positions a time."""
    yield chunks[0]
    yield from _unpacked(numpy.concatenate([each.ravel() for each in chunks]), inputs)
    for count in {len(each) for each in inputs if each is not None and len(each)}:
        if all(each.size % count == 0 for each in chunks):
            yield numpy.concatenate([each.reshape(count, -1) for each in chunks], axis=1)


def _readings(output: Array, shape: tuple[int, ...]) -> list[Array]:
    """The output with the axes of the tokens first. Where sizes are equal, it can be read in several ways."""
    if output.ndim == 2 and len(output) == shape[0] * shape[1]:
        return [output.reshape(*shape, -1)]
    ways = [output, output.swapaxes(1, 2), output.swapaxes(0, 1)] if output.ndim == 3 else []
    return [each for each in ways if each.shape[:2] == shape]


class _Trace:
    """What one run of an experiment has shown within the call."""

    def __init__(self, audit: Audit, batch_size: int) -> None:
        self._audit, self._batch_size = audit, batch_size
        self._site: Site | None = None
        self.targets: list[Array] = []
        """Of the first line that scores targets."""
        self.scores: list[Array] = []
        """A row for each of those."""
        self.summaries: list[int] = []
        """Digests of the linear layers' inputs that have one vector for each whole sequence."""

    def see(self, op: Op) -> None:
        if op.name.startswith("linear") and math.prod(op.inputs[0].shape[:-1]) == self._batch_size:
            self.summaries.append(self._audit.digest(op.inputs[0]))
        if op.role is OpRole.ONE_HOT or (targets := _targets(self._audit, op)) is None:
            return
        scores = op.inputs[0]
        self._site = self._site or user_site()
        if self._site == user_site() and math.prod(scores.shape[:-1]) == targets.size:
            values = self._audit.adapter.array(scores[..., :: scores.shape[-1] // _MOST_CLASSES + 1])
            if values is not None:
                self.targets.append(targets.ravel())
                self.scores.append(values.reshape(targets.size, -1))


def _targets(audit: Audit, op: Op) -> Array | None:
    """The classes whose scores an op picks, if it is a loss or may be a part of a hand-written one."""
    if op.role not in _TAKING_TARGETS or not op.inputs:
        return None
    indices = [each for each in op.inputs if not audit.fingerprint.is_floating(each)]
    if not indices or (op.role is not OpRole.ONE_HOT and not audit.fingerprint.is_floating(op.inputs[0])):
        return None
    # An embedding that is written as `table[tokens]` returns a row for each index.
    if op.role is OpRole.GATHER and math.prod(op.results[0].shape) != math.prod(indices[-1].shape):
        return None
    targets = audit.adapter.array(indices[-1])
    return targets if targets is not None and targets.dtype.kind == "i" and targets.size else None


class VisibleTarget(Check):
    @override
    def begin(self) -> None:
        self._inputs: dict[Caller, list[Array | None]] = {}
        """The tokens of this step's first calls."""
        self._chunks: dict[tuple[Site | None, bool], list[Array]] = {}
        """The targets that each line has taken since then, and whether that line is known to be a loss."""
        self._matches: dict[Caller, _Tokens] = {}

    def _tokens(self, tensor: Tensor) -> Array | None:
        is_table = len(tensor.shape) == 2 and not self.audit.fingerprint.is_floating(tensor)
        return self.audit.adapter.array(tensor) if is_table else None

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if (caller := self.calls.current) is None or not caller.with_gradients:
            return
        if caller.calls == 1:
            tables = [self._tokens(tensor) for tensor in self.audit.tensors(inputs)]
            if any(each is not None for each in tables):
                self._inputs[caller] = tables
        elif (match := self._matches.pop(caller, None)) is not None:
            with contextlib.suppress(NoExperiment):
                self._experiment(caller, module, inputs, match)

    @override
    def op_ran(self, op: Op) -> None:
        if self._inputs and (targets := _targets(self.audit, op)) is not None:
            is_loss = op.role in LOSSES or self.audit.adapter.maker(op.inputs[0]) is OpRole.LOG_SOFTMAX
            chunks = self._chunks.setdefault((user_site(), is_loss), [])
            if len(chunks) < _MOST_CHUNKS:
                chunks.append(targets)

    def _found(self, inputs: list[Array | None]) -> Iterator[_Tokens]:
        for (_, is_loss), chunks in self._chunks.items():
            for targets, (index, tokens) in itertools.product(_joined(chunks, inputs), enumerate(inputs)):
                match = None if tokens is None else _match(index, tokens, targets)
                # A model may rightly turn its own input into one-hot vectors, or pick its outputs by it.
                if match is not None and (match.shifted or is_loss):
                    yield match

    @override
    def backward_begins(self, losses: object) -> None:
        for caller, inputs in self._inputs.items():
            # The input comes before the labels that equal it, and a decoder's before a source that is to be copied.
            if matches := sorted(self._found(inputs), key=lambda match: not match.shifted):
                self._matches[caller] = matches[0]
        self._inputs, self._chunks = {}, {}

    def _changed_scores(
        self, experiment: Experiment, traces: list[_Trace], inputs: object, match: _Tokens
    ) -> list[Array]:
        """For a model that returns only its loss: whether the scores changed, at each position that has a target."""
        if not traces[0].scores or len(traces[0].scores) != len(traces[1].scores):
            return []
        tables = [self._tokens(tensor) for tensor in self.audit.tensors(inputs)]
        tokens: Array = tables[match.argument]
        targets = numpy.concatenate(traces[0].targets)
        changed = experiment.changed(*(numpy.concatenate(each.scores) for each in traces)).any(axis=1)
        for whole in _unpacked(targets, tables):
            if (again := _match(match.argument, tokens, whole)) is not None and again[:3] == match[:3]:
                table = numpy.zeros(whole.shape, bool)
                table[whole >= 0] = changed[targets >= 0]
                shape = (len(tokens), -1) if match.time_axis else (-1, tokens.shape[1])
                return [numpy.append(table.reshape(shape).any(axis=1 - match.time_axis), False)]
        return []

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
        experiment, traces = Experiment(audit, caller, module, inputs), [_Trace(audit, len(by_row)) for _ in range(2)]
        experiment.run(sink=traces[0].see)
        outcome = experiment.run({id(tensor): audit.adapter.like(tokens, tensor)}, traces[1].see)
        changes = []
        for before, after in zip(experiment.unchanged.tables(), outcome.tables(), strict=False):
            for changed in _readings(experiment.changed(before, after), tokens.shape):
                changes.append(changed.any(axis=(1 - match.time_axis, 2)))
        if not (changes := changes or self._changed_scores(experiment, traces, inputs, match)):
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
        # An autoencoder's decoder is rightly given a summary of the whole sequence, from the first position on.
        is_summed_up = traces[0].summaries != traces[1].summaries and match.shifted
        mistake = Mistake(Kind.DATA_LEAK, Stage.FORWARD, caller.site, message, fix, 0, by_experiment=True)
        audit.report(dataclasses.replace(mistake, maybe_meant=is_summed_up))
