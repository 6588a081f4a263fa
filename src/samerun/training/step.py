"""One step's loss and gradients, with the same bits whichever process computes which micro-batch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy

from samerun.errors import SamerunError
from samerun.frameworks import nesting
from samerun.frameworks.backend import Array
from samerun.frameworks.protocols import Tensor
from samerun.record.steps import combine
from samerun.training.buffers import Buffers, Undone
from samerun.training.feed import Feed
from samerun.training.job import Coupled, Job, Sum
from samerun.training.plan import BatchPlan
from samerun.training.process_group import ProcessGroup
from samerun.training.replica import Replica, is_real
from samerun.training.rows import Rows
from samerun.training.tree import Terms, Tree, add_terms, fold

N = TypeVar("N")


@dataclass
class _MicroBatchReport:
    """The small results of a micro-batch, which every process gets."""

    batch: int = 0
    total: float = 0.0
    count: float = 0.0
    slots: list[int] = field(default_factory=list)
    """Those for which it has a whole tensor."""
    rows: dict[int, Array] = field(default_factory=dict)
    """By slot, the numbers of the rows, where it has a gradient for only some."""
    counters: dict[int, Array] = field(default_factory=dict)
    tallies: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult(Generic[N]):
    samples: int
    batch: int
    """A digest of the step's micro-batches."""
    loss: float
    gradients: dict[str, Tensor]
    """The gradients of the step's mean loss. A parameter that no micro-batch used has none."""
    rows: dict[str, Array]
    """The gradients of these parameters hold only the rows with these numbers. The other rows are zero."""
    changes: dict[str, Tensor]
    """The step's change to each buffer, by name."""
    move_statistics: Callable[[], None]
    statuses: list[N]
    """The status that each process sent with its results, by rank."""
    tallies: list[dict[str, int]]
    """What the job's `tally` counted in each micro-batch."""


def as_sum(loss: Any, samples: int, is_tensor: Callable[[object], bool]) -> Sum:
    """What the user's loss function returned, checked."""
    value = loss.total if isinstance(loss, Sum) else loss
    if not is_tensor(value) or math.prod(value.shape) != 1:
        what = f"a tensor of shape {list(value.shape)}" if is_tensor(value) else f"a {type(value).__name__}"
        raise SamerunError(f"The loss is {what}. Return a tensor with one value, or samerun.Sum(total, count).")
    return Sum(value.sum(), float(loss.count)) if isinstance(loss, Sum) else Sum(value.sum() * samples, samples)


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)


class StepComputation:
    """Computes one step.

    Each sum has a number, its slot: first the parameters' gradients, then the buffers' changes. The loss is multiplied
    by `scale` for the backward pass, and the gradients are divided by it.
    """

    def __init__(
        self, job: Job, plan: BatchPlan, feed: Feed, replica: Replica, group: ProcessGroup, index: int, scale: float
    ) -> None:
        self._scale = scale
        self._job, self._feed, self._replica, self._group = job, feed, replica, group
        self._tensors, self._framework = feed.backend.tensors, feed.backend.framework
        self._micro, self._spare_seed = plan.micro_batches(index), plan.seed_for(index, plan.most_micro_batches)
        self._samples = sum(len(micro.samples) for micro in self._micro)
        self._tree = Tree.of([micro.cost for micro in self._micro], group.size)
        self._reports = {leaf: _MicroBatchReport() for node in self._tree.subtrees(group.rank) for leaf in node}
        self._parameters, self._buffers = list(replica.parameters.values()), Buffers(feed.backend, replica)

    def compute(self, status: Callable[[], N]) -> StepResult[N]:
        loss = self._job.loss
        differentiate = self._coupled(loss) if isinstance(loss, Coupled) else functools.partial(self._separate, loss)

        def leaf(index: int) -> Terms:
            terms, report = differentiate(index), self._reports[index]
            report.rows = {slot: term.numbers for slot, term in terms.items() if isinstance(term, Rows)}
            report.slots = [slot for slot in terms if slot not in report.rows]
            return terms

        sums = {node: fold(node, leaf, add_terms) for node in self._tree.subtrees(self._group.rank)}
        shared = self._group.all_gather((list(self._reports.values()), status()))
        reports = [report for theirs, _ in shared for report in theirs]
        totals, rows = self._totals(sums, reports)
        count, times = math.fsum(report.count for report in reports), self._tensors.times
        slots = [pair for pair in enumerate(self._replica.parameters) if pair[0] in totals]
        gradients = {name: times(totals.pop(slot), 1 / ((count or 1) * self._scale)) for slot, name in slots}
        if count and not gradients:
            raise SamerunError("The loss depends on no trainable parameter. Look for a detach() or a no_grad().")
        changes = {slot - len(self._parameters): times(totals[slot], 1) for slot in sorted(totals)}
        counters = {slot: value for report in reversed(reports) for slot, value in report.counters.items()}
        return StepResult(
            samples=self._samples,
            batch=combine([report.batch for report in reports]),
            loss=functools.reduce(float.__add__, (report.total for report in reports)) / (count or 1),
            gradients=gradients,
            rows={name: rows[slot] for slot, name in slots if slot in rows},
            changes={self._buffers.names[slot]: change for slot, change in changes.items()},
            move_statistics=functools.partial(self._buffers.apply, changes, counters),
            statuses=[theirs for _, theirs in shared],
            tallies=[report.tallies for report in reports],
        )

    def _totals(self, sums: dict[range, Terms], reports: list[_MicroBatchReport]) -> tuple[Terms, dict[int, Array]]:
        """Finish the sums over all processes. Also returns the row numbers of those that hold only some rows."""
        templates = [*self._parameters, *self._buffers.initial]
        shapes = {slot: templates[slot] for report in reports for slot in report.slots}
        rows = {}
        for slot in {slot for report in reports for slot in report.rows} - shapes.keys():
            rows[slot] = numpy.unique(numpy.concatenate([each.rows[slot] for each in reports if slot in each.rows]))
            shapes[slot] = templates[slot].detach()[: len(rows[slot])]
        for terms in sums.values():
            terms |= {slot: term.as_tensor(rows.get(slot)) for slot, term in terms.items() if isinstance(term, Rows)}
        return self._group.all_reduce(self._tree, sums, dict(sorted(shapes.items()))), rows

    def _forward(self, function: Callable[[Any, Any], Any], index: int) -> Any:
        micro, report, fingerprint = self._micro[index], self._reports[index], self._framework.fingerprint
        batch = self._feed.batch(self._job.data, micro)
        report.batch = combine(fingerprint.digests(nesting.find(batch, fingerprint.is_tensor)))
        if self._job.tally is not None:
            report.tallies = {name: int(count) for name, count in self._job.tally(batch).items()}
        with self._feed.precision():
            return function(self._replica.model, batch)

    def _backward(self, loss: Tensor) -> None:
        self._tensors.backward([loss if self._scale == 1 else loss * self._scale])

    def _take_gradient(self, parameter: Tensor) -> Rows | Tensor | None:
        if (rows := self._tensors.take_rows(parameter)) is not None:
            return Rows(*rows, parameter.shape[0], self._tensors)
        return self._tensors.take_gradient(parameter)

    def _take_gradients(self) -> Terms:
        gradients = enumerate(map(self._take_gradient, self._parameters))
        return {slot: gradient for slot, gradient in gradients if gradient is not None}

    def _take_changes(self, index: int, undone: Undone | None = None) -> Terms:
        share = len(self._micro[index].samples) / self._samples
        changes, self._reports[index].counters = self._buffers.collect(share, undone)
        return self._renumbered(changes)

    def _renumbered(self, changes: Terms) -> Terms:
        return {len(self._parameters) + slot: change for slot, change in changes.items()}

    def _separate(self, function: Callable[[Any, Any], Any], index: int) -> Terms:
        samples, report = len(self._micro[index].samples), self._reports[index]
        total, report.count = as_sum(self._forward(function, index), samples, self._framework.fingerprint.is_tensor)
        if self._framework.state.is_computed(total):
            self._backward(total)
        report.total = float(total.item())
        return self._take_gradients() | self._take_changes(index)

    def _coupled(self, coupled: Coupled) -> Callable[[int], Terms]:
        """Compute all outputs, the coupled loss, and its gradient at each output.

        Returns a function that backpropagates those gradients through one micro-batch.
        """
        kept, changes, undone = {}, {}, {index: Undone() for index in self._reports}
        for index in self._reports:
            with self._feed.backend.runtime.without_gradients() if coupled.recompute else contextlib.nullcontext():
                kept[index] = as_tuple(self._forward(coupled.outputs, index))
            changes[index] = self._take_changes(index, None if coupled.recompute else undone[index])
        ours = [[self._tensors.to_numpy(output) for output in outputs] for outputs in kept.values()]
        loss, output_gradients = self._couple(
            coupled, [outputs for theirs in self._group.all_gather(ours) for outputs in theirs]
        )
        # The loss itself may use a parameter, such as a temperature, or move a buffer. That goes with the first leaf.
        own_changes, own_counters = self._buffers.collect(1)
        own_terms = self._take_gradients() | self._renumbered(own_changes)

        def differentiate(index: int) -> Terms:
            outputs = kept.pop(index)
            if coupled.recompute:
                outputs = as_tuple(self._forward(coupled.outputs, index))
            self._feed.seed(self._spare_seed)
            live = [
                (output, gradient.to(output.dtype))
                for output, gradient in zip(outputs, output_gradients[index], strict=True)
                if gradient is not None and self._framework.state.is_trainable(output)
            ]
            if live:
                with self._buffers.redone(undone.pop(index)):
                    self._tensors.backward(*zip(*live, strict=True))
            self._buffers.collect(0)
            terms = self._take_gradients() | changes.pop(index)
            if index > 0:
                return terms
            self._reports[0].total, self._reports[0].count = loss, 1
            self._reports[0].counters |= own_counters
            return add_terms(terms, own_terms)

        return differentiate

    def _couple(self, coupled: Coupled, outputs: list[list[Array]]) -> tuple[float, list[list[Tensor | None]]]:
        """The loss over all outputs, and its gradient at each of them. Every process computes the same."""
        try:
            joined = [numpy.concatenate(parts) for parts in zip(*outputs, strict=True)]
        except ValueError as error:
            raise SamerunError(
                f"The outputs of a Coupled loss cannot be joined along their first axis: {error}. "
                "Give each output a first axis, and pad the others to one size."
            ) from None
        widened = (array.astype(numpy.float32) if array.dtype.name.endswith("float16") else array for array in joined)
        inputs = [self._tensors.from_numpy(array, self._parameters[0]) for array in widened]
        for tensor in filter(is_real, inputs):
            self._tensors.track(tensor)
        self._feed.seed(self._spare_seed)
        loss = as_sum(coupled.loss(*inputs), 1, self._framework.fingerprint.is_tensor)
        mean = loss.total / (loss.count or 1)
        if self._framework.state.is_computed(mean):
            self._backward(mean)
        whole = [self._tensors.take_gradient(tensor) if is_real(tensor) else None for tensor in inputs]
        ends = numpy.cumsum([[0] * len(inputs)] + [[len(array) for array in arrays] for arrays in outputs], 0).tolist()
        output_gradients = [
            [None if gradient is None else gradient[a:b] for gradient, a, b in zip(whole, starts, stops, strict=True)]
            for starts, stops in itertools.pairwise(ends)
        ]
        return float(mean.item()), output_gradients
