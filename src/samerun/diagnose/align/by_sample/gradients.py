"""Why the gradients differ although each sample's outputs agree.

The gradient is followed in the order in which it is made: the weight of each sample in the loss, the sum over the
micro-batches, the mean over the ranks, and what is done to it before the update.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy

from samerun.callsite import Site, Stack
from samerun.diagnose.align.blame import PortCause, listed
from samerun.diagnose.align.by_sample import backward, loss
from samerun.diagnose.align.by_sample.comparison import SideStep
from samerun.diagnose.align.by_sample.evidence import Evidence, innermost, times
from samerun.diagnose.align.by_sample.first_op import Traced, first_use
from samerun.diagnose.align.by_sample.outputs import factor
from samerun.findings import Stage
from samerun.record.align.by_sample import GradientChange, Line, Trace
from samerun.record.align.sketches import Array, norm
from samerun.wording import counted


class _Moment(NamedTuple):
    """The gradient of all ranks together, after a backward pass or a line that changed it."""

    stack: Stack
    values: Array


def _history(traced: Traced) -> list[list[_Moment]]:
    """For each backward pass: the gradient as it left it, and after each line that changed it up to the next."""
    changes = [(each, rank) for rank, trace in traced.ranks.items() for each in trace.changes]
    latest: dict[int, GradientChange] = {}
    passes: dict[int, dict[int, _Moment]] = {}
    for change, rank in sorted(changes, key=lambda each: (each[0].passes, each[0].lines)):
        latest[rank] = change
        whole = sum(numpy.frombuffer(each.whole) for each in latest.values()) / len(traced.ranks)
        values = whole + numpy.sum([numpy.frombuffer(each.sharded) for each in latest.values()], axis=0)
        passes.setdefault(change.passes, {})[change.lines] = _Moment(change.stack, values)
    return [list(moments.values()) for moments in passes.values()]


def _not_cleared(evidence: Evidence) -> PortCause | None:
    own, ref = evidence.traced("port").first.carried, evidence.traced("ref").first.carried
    if own == ref:
        return None
    side, other = ("port", "reference") if own else ("reference", "port")
    return PortCause(
        Stage.BACKWARD,
        f"The {side} begins this step with gradients that are left from before, and the {other} begins it with none.",
        "clear the gradients of all weights once after each update",
        evidence.line(Line.CLEAR, Line.STEP),
        evidence.ref_line(Line.CLEAR),
    )


def _changed_between_passes(evidence: Evidence) -> PortCause | None:
    history = _history(evidence.traced("port"))
    for number, (left, *later) in enumerate(history[:-1], 1):
        # Several lines may together leave it as it was, as a sum over the ranks and a division do.
        if not later or evidence.are_same(later[-1].values, left.values):
            continue
        ratio = factor(later[-1].values, left.values, evidence.within)
        how = "changes them" if ratio is None else f"multiplies them by {ratio:.3g}" if ratio else "clears them"
        return PortCause(
            Stage.BACKWARD,
            f"After micro-batch {number} of {len(history)}, the gradients are still being accumulated, and this line "
            f"{how}. So the earlier micro-batches do not count as the later ones do.",
            "clip, scale or clear the gradients once for each update, not after every micro-batch",
            evidence.in_loop(later[0].stack, left.stack),
            evidence.ref_line(Line.CLIP, Line.CLEAR),
        )
    return None


def _clippings(evidence: Evidence) -> set[Stack]:
    return {each.stack for each in evidence.step.own.first.clippings}


def _not_averaged(evidence: Evidence, names: list[str]) -> PortCause | None:
    ranks, trace = [update.gradients for update in evidence.step.own.updates], evidence.traced("port").first

    def are_apart(name: str) -> bool:
        """Clipping each rank's own gradient afterwards would leave them multiples of each other."""
        replicas = [each[name].values for each in ranks if name in each and each[name].first is None]
        return any(factor(each, replicas[0], evidence.within) is None and each.any() for each in replicas[1:])

    if not (apart := list(filter(are_apart, names))):
        return None
    is_all = len(apart) > 0.7 * len(ranks[0])  # a single number is always a multiple of another
    message = (
        f"The gradients{'' if is_all else ' of ' + listed(apart)} reach the optimizer with other values on each rank. "
        "They were never averaged, so the replicas drift apart."
    )
    fix = "run the last backward pass of each update through the data-parallel wrapper, outside `no_sync`"
    site = evidence.backward
    changes = [each.stack for each in trace.changes if each.lines and each.stack not in _clippings(evidence)]
    if is_all and (bypassing := [each.call for each in evidence.step.own.training_calls if each.call.bypasses_wrapper]):
        message += " The model is called without its data-parallel wrapper."
        fix, site = "call the wrapper, not the model inside it", evidence.own(bypassing[0].stack)
    elif changes and not is_all:
        fix, site = "average the gradient of every weight", evidence.own(changes[0])
    elif not is_all and (number := first_use(trace.ops, apart[0])) is not None:
        fix = "make these weights part of the model, and trainable, before it is wrapped"
        site = evidence.of_op(trace.ops[number])
    return PortCause(Stage.BACKWARD, message, fix, site, evidence.ref_backward)


def _reason_for(evidence: Evidence, ratio: float) -> tuple[str, str]:
    """What the factor is the count of, and the fix."""
    step = evidence.step
    passes, ranks = len(step.own.first.passes), len(step.own.ranks) / len(step.ref.ranks)
    full = len(SideStep(step.own.tape, step.index - 1).first.passes) if step.index else passes
    if ratio < 1 and passes < full:
        group = counted(passes, "micro-batch", "micro-batches")
        return (
            f"This last group has {group} where the one before had {full}, and is divided as a full one.",
            "divide by the number of samples or micro-batches that the group really has",
        )
    more = passes / (len(step.ref.first.passes) or 1)
    for count, what in ((more, "micro-batches"), (ranks, "ranks"), (more * ranks, "micro-batches of all ranks")):
        if count > 1 and evidence.is_close(ratio, count):
            return (
                f"The gradients of the {count:g} {what} are summed, and nothing divides by their number.",
                f"divide the loss, or the summed gradient, by the number of {what}",
            )
        if count > 1 and evidence.is_close(ratio, 1 / count):
            return (
                f"It is divided once too often by the number of {what}, {count:g}.",
                f"divide by the number of {what} only once; a data-parallel wrapper or a trainer may do so already",
            )
    return "", "divide the loss by the count that the reference divides by, taken over the whole update"


def _scaled(evidence: Evidence, ratio: float, site: Site | None, when: str = "Before clipping") -> PortCause:
    size = f"{times(ratio)} too large" if ratio > 1 else f"only {times(ratio)} the reference's"
    message = f"{when}, the gradient is {size}."
    if evidence.is_close(ratio * len(evidence.step.own.ranks), 1) and (found := loss.gathered(evidence, message)):
        return found
    reason, fix = _reason_for(evidence, ratio)
    return PortCause(Stage.BACKWARD, f"{message} {reason}".strip(), fix, site, evidence.ref_backward)


def _shrinking(trace: Trace) -> float:
    """The factor by which one rank's lines change the norm of its gradient after the last backward pass."""
    first = next(each for each in reversed(trace.changes) if not each.lines)
    before, after = (norm(numpy.frombuffer(each.whole + each.sharded)) for each in (first, trace.changes[-1]))
    return after / (before or 1.0)


def _clipped(evidence: Evidence, site: Site | None) -> PortCause:
    own, ref = evidence.traced("port"), evidence.traced("ref").first
    factors = [_shrinking(trace) for trace in own.ranks.values() if trace.changes]
    is_uneven = not evidence.is_close(min(factors), max(factors))
    shown = f"{listed([f'{each:.3g}' for each in factors])} on its ranks" if is_uneven else f"{factors[0]:.3g}"
    message = (
        "The gradient agrees after the backward pass, and not when it reaches the optimizer. In between, the port "
        f"multiplies its norm by {shown}, and the reference by {_shrinking(ref):.3g}."
    )
    fix = "clip as the reference does: once, by the same norm and limit, after a gradient scaler has unscaled"
    if is_uneven:
        is_sharded = any(each.first is not None for each in evidence.step.own.updates[0].gradients.values())
        message += f" So the norm is that of one {'shard' if is_sharded else 'rank'}, not of the whole gradient."
        fix = "clip by the norm of the whole gradient: after it has been averaged, and over the shards of all ranks"
    return PortCause(Stage.UPDATE, message, fix, site, evidence.ref_line(Line.CLIP) or innermost(ref.changes[-1].stack))


def _after_backward(evidence: Evidence) -> PortCause:
    own, ref = _history(evidence.traced("port"))[-1], _history(evidence.traced("ref"))[-1]
    # Clipping may bring two gradients of other sizes to the same one, which is no agreement.
    ref_clippings = {each.stack for each in evidence.step.ref.first.clippings}
    unclipped = [each.values for each in ref if each.stack not in ref_clippings]
    agreeing = [at for at, each in enumerate(own) if any(evidence.are_same(each.values, other) for other in unclipped)]
    later = own[agreeing[-1] + 1 :] if agreeing else own[1:]
    # Clipping also multiplies by one factor. It is told from a sum over the ranks, or a division, by its line.
    shared = {innermost(each.stack) for each in ref[1:]}
    extra = [each for each in later if each.stack not in _clippings(evidence) and innermost(each.stack) not in shared]
    if extra and extra[0] is later[0]:
        ratio = factor(extra[-1].values, ref[0].values, evidence.within)
        if ratio is not None and not evidence.is_close(ratio, 1):
            return _scaled(evidence, ratio, evidence.own(extra[-1].stack))
    elif not agreeing and (ratio := factor(own[0].values, ref[0].values, evidence.within)) is not None:
        return _scaled(evidence, ratio, evidence.loss_line)
    return _clipped(evidence, evidence.own(later[0].stack) if later else evidence.line(Line.CLIP, Line.STEP))


def cause(evidence: Evidence, names: list[str]) -> PortCause:
    """`names` are the weights whose gradients differ."""
    step = evidence.step
    is_traced = all(evidence.traced(side) and evidence.traced(side).first.changes for side in ("port", "ref"))
    if is_traced and (found := loss.cause(evidence)):
        return found
    if is_traced and not (step.own.first.by_engine or step.ref.first.by_engine):
        return (
            _not_cleared(evidence)
            or _changed_between_passes(evidence)
            or _not_averaged(evidence, names)
            or backward.cause(evidence, names)
            or _after_backward(evidence)
        )
    if (ratio := step.gradient_factor) is not None:
        return _scaled(evidence, ratio, evidence.backward, "At the optimizer")
    message = f"The gradients of {listed(names)} differ. Their way to the optimizer could not be traced."
    fix = "compute the gradients as the reference does"
    return PortCause(Stage.BACKWARD, message, fix, evidence.backward, evidence.ref_backward)
