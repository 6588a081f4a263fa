"""Why the loss treats the same outputs differently: it couples the samples, or gives them other weights."""

from __future__ import annotations

import statistics
from collections import defaultdict

import numpy

from samerun.diagnose.align.blame import PortCause, listed
from samerun.diagnose.align.by_sample import batches, forward
from samerun.diagnose.align.by_sample.evidence import Evidence, times
from samerun.diagnose.align.by_sample.first_op import Search, draws_of_loss
from samerun.diagnose.align.by_sample.outputs import factor
from samerun.diagnose.align.by_sample.samples import LoadedCall, Pair
from samerun.findings import Stage
from samerun.record.align.by_sample import Line

_BY_WHOLE_COUNT = (
    "sum the loss over the samples, and divide it by the count for the whole update, over all micro-batches and ranks"
)


def differing_op(evidence: Evidence, pair: Pair) -> PortCause | None:
    """The first op on the way to the loss that neither agrees for one sample, nor adds up over the micro-batches."""
    own, ref = evidence.traced("port"), evidence.traced("ref")
    if pair.own.call.rank not in own.ranks or pair.ref.call.rank not in ref.ranks:
        return None
    search = Search(own, ref, pair, evidence.within)
    if (op := next(iter(search.before_loss()), None)) is None:
        return None
    if cause := forward.drawn(evidence, search, op, Stage.FORWARD):
        return cause
    rows, ref_rows = pair.own.call.rows, pair.ref.call.rows
    message, fix = "From here on the loss differs.", "compute the loss as the reference does"
    if rows != ref_rows:
        message += (
            f" This is taken over {rows} samples in the port and {ref_rows} in the reference, and the parts do not add "
            "up to the whole: what a sample adds depends on the others, on their count, or on other targets."
        )
        fix = "compute this term over the whole batch of the update, gathered with its gradients from all ranks"
    return PortCause(Stage.FORWARD, message, fix, evidence.of_op(op), evidence.ref_backward, op.name, op.module)


def gathered(evidence: Evidence, effect: str) -> PortCause | None:
    if (site := evidence.line(Line.GATHER)) is None:
        return None
    return PortCause(
        Stage.BACKWARD,
        f"The loss is taken over the outputs of all ranks, and they are gathered without their gradients. {effect}",
        "gather with a function that autograd knows, such as `torch.distributed.nn.all_gather`",
        site,
        evidence.ref_backward,
    )


def _terms(call: LoadedCall) -> int:
    """How many samples, or positions of samples, the call adds to the loss."""
    slopes = max(call.slopes.values(), key=lambda each: each.size)
    along = [0, 1 + slopes.shape[1:].index(call.width)] if slopes.ndim > 2 and call.width in slopes.shape[1:] else [0]
    return int(numpy.count_nonzero(slopes.any(tuple(axis for axis in range(slopes.ndim) if axis not in along))))


def _uneven(evidence: Evidence, by_call: dict[LoadedCall, list[float]]) -> str | None:
    def are_equal(numbers: list[float]) -> bool:
        return evidence.is_close(min(numbers), max(numbers))

    factors = [each for found in by_call.values() for each in found]
    if not factors or are_equal(factors):
        return None
    message = f"The samples weigh from {min(factors):.3g} to {times(max(factors))} what they do in the reference."
    if not all(map(are_equal, by_call.values())) and evidence.step.unevenness < evidence.within:
        return message
    weights = [(_terms(call), statistics.median(found)) for call, found in by_call.items()]
    parts = "ranks" if len(weights) == len(evidence.step.own.ranks) else "micro-batches"
    if are_equal([terms * weight for terms, weight in weights]):
        message += f" Each of the {parts} takes its own mean, and the means are averaged, so short ones weigh more."
    described = listed([f"{terms} x {weight:.3g}" for terms, weight in weights])
    return f"{message} The terms of the {parts}, each with their weight: {described}."


def cause(evidence: Evidence) -> PortCause | None:
    """None if each sample has the reference's weight, or all have the same multiple of it."""
    step = evidence.step
    ratios = {each.pair: factor(each.own, each.ref, evidence.within) for each in step.sample_weights}
    padded = (each.pair for each in step.sample_weights if each.in_padding > evidence.within)
    if any(own.call.width != ref.call.width for own, ref in padded):
        message = "Padded positions count in the loss, and the two sides pad the same samples to other lengths."
        fix = "leave the padding out of the loss"
        return PortCause(Stage.FORWARD, message, fix, evidence.reduction_line, evidence.ref_backward)
    if (odd := next((pair for pair, ratio in ratios.items() if ratio is None), None)) is not None:
        effect = "So a sample gets none of the gradient that the other ranks' terms have for it."
        if found := differing_op(evidence, odd) or gathered(evidence, effect):
            return found
    by_call: dict[LoadedCall, list[float]] = defaultdict(list)
    for pair, ratio in ratios.items():
        if ratio is not None:
            by_call[pair.own.call].append(ratio * len(step.ref.ranks) / len(step.own.ranks))
    if uneven := _uneven(evidence, by_call):
        trace = evidence.traced("port").first
        if repeated := batches.unequal_draws(evidence, trace, draws_of_loss(trace), Stage.FORWARD):
            return repeated
        return PortCause(Stage.FORWARD, uneven, _BY_WHOLE_COUNT, evidence.loss_line, evidence.ref_backward)
    return None
