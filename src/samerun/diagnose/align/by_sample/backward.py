"""Why a backward pass gives other gradients for the same loss."""

from __future__ import annotations

import numpy

from samerun.callsite import Site
from samerun.diagnose.align.blame import PortCause, listed
from samerun.diagnose.align.by_sample import loss
from samerun.diagnose.align.by_sample.comparison import vectors, whole
from samerun.diagnose.align.by_sample.evidence import Evidence, branch, times
from samerun.diagnose.align.by_sample.first_op import Traced, first_use
from samerun.diagnose.align.by_sample.outputs import factor
from samerun.findings import Stage
from samerun.record.align.by_sample import TracedOp
from samerun.record.align.sketches import Array, norm


def _raw_gradients(traced: Traced) -> dict[str, Array]:
    """As the last backward pass left them. Whole ones are averaged over the ranks, and shards are joined."""
    ranks = [trace.raw for trace in traced.ranks.values()]
    found = whole(ranks)
    for name in found:
        replicas = [each[name].values for each in ranks if name in each and each[name].first is None]
        if len(replicas) > 1:
            found[name] = numpy.sum(replicas, axis=0) / len(ranks)
    return found


def _without_gradients(evidence: Evidence, ops: list[TracedOp], start: int) -> Site | None:
    """The line that calls the first ops from `start` on which only the port runs outside autograd.

    A reentrant checkpoint does so, and so does a function with a hand-written backward.
    """
    theirs = {op.stack[-1:] for op in evidence.traced("ref").first.ops if not op.learning}
    for number, op in enumerate(ops[start:], start):
        if op.name and not op.learning and op.stack[-1:] not in theirs:
            before = next(each for each in reversed(ops[: number + 1]) if each.learning or each is ops[0])
            return branch(op.stack, before.stack if before.name else (*before.stack, Site("", 0)))
    return None


def _only_in_port(evidence: Evidence, ops: list[TracedOp]) -> Site | None:
    """The first line that these ops run through and the reference's do not."""
    theirs = evidence.traced("ref").sites
    return next((site for op in ops for site in reversed(op.stack) if site not in theirs), None)


def cause(evidence: Evidence, names: list[str]) -> PortCause | None:
    """None if the gradients come out of the backward passes as the reference's do, but for one factor."""
    own, ref = _raw_gradients(evidence.traced("port")), _raw_gradients(evidence.traced("ref"))
    common = factor(*vectors(own, ref), evidence.within) or 1.0
    ref = {name: values * common for name, values in ref.items()}
    missing = [name for name in names if norm(ref.get(name)) and not norm(own.get(name))]
    wrong = missing or [name for name in names if not evidence.are_same(*vectors(own, ref, [name]))]
    least = evidence.step.rounding * norm(vectors(own, ref)[1]) / 100  # of gradients that are only noise
    if not (wrong := [name for name in wrong if norm(own.get(name)) + norm(ref.get(name)) > least]):
        return None
    pairs = [pair for model in evidence.step.training for pair in model.pairing.pairs]
    returns_only_loss = pairs and not (missing or evidence.step.sample_weights)
    if returns_only_loss and (found := loss.differing_op(evidence, pairs[0])):
        return found
    ops = evidence.traced("port").first.ops
    uses = {name: number for name in wrong if (number := first_use(ops, name)) is not None}
    last = max(uses, key=uses.__getitem__, default=wrong[-1])
    start = uses.get(last, 0)
    site = _without_gradients(evidence, ops, min(uses.values(), default=0) if missing else start)
    site = site or _only_in_port(evidence, ops[start:]) or (evidence.of_op(ops[start]) if uses else evidence.backward)
    if missing:
        message = f"The outputs agree, but in the port no gradient reaches {listed(missing)}."
        fix = (
            "let the gradient through. A reentrant checkpoint gives its weights none unless one of its inputs requires "
            "a gradient: pass `use_reentrant=False`"
        )
    else:
        message = f"The outputs agree, but the backward pass gives other gradients for {listed(wrong[::-1])}."
        if (ratio := factor(*vectors(own, ref, [last]), evidence.within)) is not None:
            message += f" That of {last} is {times(ratio)} the reference's."
        fix = (
            "make the backward pass belong to the forward pass: a recomputation must see the same values and random "
            "numbers, and a hand-written backward must be the derivative"
        )
    return PortCause(Stage.BACKWARD, message, fix, site, evidence.ref_backward, module=last.rpartition(".")[0])
