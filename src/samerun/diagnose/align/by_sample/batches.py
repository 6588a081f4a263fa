"""Why the two sides do not train, or evaluate, on the same samples."""

from __future__ import annotations

from typing import NoReturn

import numpy

from samerun.callsite import Site
from samerun.diagnose.align.blame import PortCause
from samerun.diagnose.align.by_sample import first_op, samples
from samerun.diagnose.align.by_sample.comparison import SideStep, StepComparison
from samerun.diagnose.align.by_sample.evidence import Evidence, Lines, OtherDraws, innermost
from samerun.diagnose.align.by_sample.first_op import Traced
from samerun.diagnose.align.by_sample.outputs import ModelComparison, factor
from samerun.diagnose.align.by_sample.pairing import Pairing, pair_samples
from samerun.diagnose.align.by_sample.samples import Pair, Sample
from samerun.findings import Stage
from samerun.record.align.by_sample import Line, Trace, TracedOp
from samerun.record.align.sketches import Array, sketch
from samerun.wording import counted

_LOADING = Line.RANK_SAMPLER, Line.TRAINING_LOADER, Line.LOADER


def differing(step: StepComparison) -> Pairing | None:
    """The samples of the first model that the script feeds itself, if they are not the same on both sides."""
    fed = (each.pairing for each in step.training if each.pairing.fields and not each.pairing.own[0].call.call.computed)
    pairing = next(fed, None)
    if pairing is None or not (pairing.own_only or pairing.ref_only or len(pairing.own) != len(pairing.ref)):
        return None
    return pairing


def split_of(side: SideStep, found: list[Sample]) -> str:
    """Such as `2 ranks x 4 micro-batches x 8`."""
    calls = list(dict.fromkeys(each.call for each in found))
    sizes = [sum(each.call is call for each in found) for call in calls if call.rank == side.first.rank]
    ranks = f"{len(side.ranks)} ranks x " if len(side.ranks) > 1 else ""
    if len(set(sizes)) > 1:
        return f"{ranks}({' + '.join(map(str, sizes))})"
    return ranks + (f"{len(sizes)} micro-batches x " if len(sizes) > 1 else "") + str(max(sizes, default=0))


def _source(evidence: Evidence, sample: Sample) -> Site | None:
    """The line that builds the sampler or the loader, or else the one that picks the rows."""
    if (site := evidence.line(*_LOADING)) is not None:
        return site
    trace = evidence.traced("port").ranks.get(sample.call.rank)
    origin = trace and first_op.batch_origin(trace, sample.call.number, sample.call.rows)
    return evidence.own(origin.stack if origin else sample.call.call.stack)


def _accumulates(side: SideStep, steps: int) -> bool:
    return any(len(each.passes) > 1 for index in range(steps) for each in side.tape.read(index))


def _earlier_step(step: StepComparison, pairing: Pairing) -> int | None:
    """The port's earlier step that had the very same samples."""
    calls = list(dict.fromkeys(each.call for each in pairing.own))
    for index in range(step.index):
        before = [
            each for each in SideStep(step.own.tape, index).training_calls if each.call.model == calls[0].call.model
        ]
        if before and not pair_samples(calls, before, step.rounding).own_only:
            return index
    return None


def _repeated_by_workers(evidence: Evidence, pairing: Pairing, earlier: int | None) -> PortCause | None:
    """The cause, if samples come twice in one pass over an iterable data set that several workers read."""
    port = evidence.step.own
    if (site := evidence.line(Line.STREAM_WORKERS)) is None:
        return None
    if earlier is not None and SideStep(port.tape, earlier).first.epochs == port.first.epochs:
        repeat = f"The port trains on the samples of its step {earlier} again, within the same epoch."
    elif pairing.repeats and pairing.ref_only:
        repeat = f"The port has {counted(len(pairing.repeats), 'sample')} twice in this update, in place of others."
    else:
        return None
    return PortCause(
        Stage.DATA,
        f"{repeat} Its loader has several workers, and each goes through its own copy of the iterable data set.",
        "let each worker yield only its own share: see get_worker_info(). Or use at most one worker",
        site,
        evidence.ref_line(Line.LOADER),
    )


def same_noise(evidence: Evidence, port: Traced, draw: TracedOp, stage: Stage) -> PortCause | None:
    """The cause, if several of the port's ranks or micro-batches get the same numbers from a draw."""
    results = [each.tobytes() for each in port.alike(draw, 0)]
    if len(set(results)) == len(results):
        return None
    who = "ranks" if len(port.ranks) > 1 else "micro-batches"
    message = f"The port's {who} draw the same random numbers here, so different samples get the same noise."
    fix = "seed the generator once, and differently on each rank"
    return PortCause(stage, message, fix, evidence.own(draw.stack), None, draw.name, draw.module)


def share(evidence: Evidence, trace: Trace, draw: TracedOp) -> NoReturn:
    """Have both sides run again with equal numbers from a draw."""
    # That needs the ops of an eager run, and the compiler may be what is under test.
    compiles = evidence.step.own.compiles or evidence.step.ref.compiles
    # Equal numbers would also give every micro-batch the same divisor, which hides a mean taken for each of them.
    raise OtherDraws(draw, can_be_shared=not (compiles or first_op.may_set_divisor(trace, draw)))


def _all_numbers(traced: Traced, draw: TracedOp) -> Array:
    return numpy.sort(numpy.concatenate([numpy.empty(0), *(each.ravel() for each in traced.alike(draw, 0))]))


def unequal_draws(evidence: Evidence, trace: Trace, draws: list[TracedOp], stage: Stage) -> PortCause | None:
    """Share the first draw that gives the reference other numbers. If the port repeats its own, that is the cause."""
    port = evidence.traced("port")
    for draw in draws:
        ours, theirs = _all_numbers(port, draw), _all_numbers(evidence.traced("ref"), draw)
        if theirs.size and not numpy.array_equal(ours, theirs):
            may_repeat_by_chance = not (ours % 1).any()
            cause = None if may_repeat_by_chance else same_noise(evidence, port, draw, stage)
            return cause or share(evidence, trace, draw)
    return None


def _altered_at_random(evidence: Evidence, sample: Sample) -> PortCause | None:
    """The step may put random numbers into what its loader has read. Each split draws others, which is no fault."""
    if evidence.line(Line.TRAINING_LOADER) is None:  # the draws may be what picks the samples
        return None
    if (trace := evidence.traced("port").ranks.get(sample.call.rank)) is None:
        return None
    return unequal_draws(evidence, trace, first_op.draws_into(trace, sample.call.number), Stage.DATA)


def in_training(evidence: Evidence, pairing: Pairing) -> PortCause:
    step, own, ref = evidence.step, len(pairing.own), len(pairing.ref)
    ref_site = evidence.ref_line(*_LOADING) or innermost(pairing.ref[0].call.call.stack)
    message = ""
    if own != ref:
        message = (
            f"The global batches differ. This update has {counted(own, 'sample')} in the port "
            f"({split_of(step.own, pairing.own)}), and {ref} in the reference ({split_of(step.ref, pairing.ref)}). "
        )
    if shared := [(again, first) for again, first in pairing.repeats if again.call.rank != first.call.rank]:
        again, first = shared[0]
        message += (
            f"Ranks {first.call.rank} and {again.call.rank} read the same rows: of the {own} samples of the port's "
            f"update, only {own - len(pairing.repeats)} are different ones."
        )
        fix = "give each rank its own share of the samples, from one order that all ranks agree on"
        return PortCause(Stage.DATA, message, fix, _source(evidence, again), ref_site)
    if own != ref:
        site, fix = None, "make the batch size, times the micro-batches, times the ranks the same on both sides"
        micro_batch = pairing.own[0].call.rows * len(step.own.ranks)
        if (own > ref or (ref - own) % micro_batch == 0) and _accumulates(step.own, step.index + 2):
            site, ref_site = evidence.line(Line.STEP), evidence.ref_line(Line.STEP)
            fix += "; update after the last micro-batch of each group, and at the end of an epoch"
        return PortCause(Stage.DATA, message.strip(), fix, site or _source(evidence, pairing.own[0]), ref_site)
    earlier = _earlier_step(step, pairing)
    if cause := _repeated_by_workers(evidence, pairing, earlier):
        return cause
    if not pairing.own_only:
        message = f"The port has {counted(len(pairing.repeats), 'sample')} twice in this update, in place of others."
        return PortCause(
            Stage.DATA, message, "give each micro-batch its own rows", _source(evidence, pairing.own[0]), ref_site
        )
    if earlier is None and (cause := _altered_at_random(evidence, pairing.own_only[0])):
        return cause
    message = f"The two train on other samples: the reference's update lacks {len(pairing.own_only)} of these {own}."
    fix = (
        "take the samples in the same order, and prepare them alike. If they are drawn or augmented at random, seed "
        "each draw by the step or the sample, so that it does not depend on how many were made before"
    )
    details = _inputs(pairing, Pair(pairing.own_only[0], (pairing.ref_only or pairing.ref)[0]))
    if earlier is not None:
        message += (
            f" They are the samples of its own step {earlier}, so it goes through its data in the same order again."
        )
        fix = "shuffle anew in every epoch, as the reference does: a DistributedSampler needs `set_epoch(epoch)`"
    return PortCause(Stage.DATA, message, fix, _source(evidence, pairing.own_only[0]), ref_site, details=details)


def _inputs(pairing: Pairing, pair: Pair, names: tuple[str, str] | None = None) -> tuple[str, ...]:
    if not pairing.fields:
        return ()
    described = []
    for label, sample, name in zip(("port:     ", "reference:"), pair, names or pairing.fields[0], strict=True):
        values = sample.call.inputs[name]
        row = next(iter(samples.views(values, sample, sample.length)[-1:]), values)
        described.append(f"{label} one sample's input: {sketch(row).describe()}")
    return tuple(described)


def _relation(own: Array, ref: Array, error: float, rounding: float) -> str:
    """How a sample's input in the port follows from that in the reference."""
    own, ref = own.astype(float).reshape(-1), ref.astype(float).reshape(-1)
    size = samples.root_mean_square(ref)
    if samples.root_mean_square(numpy.sort(own) - numpy.sort(ref)) <= rounding * size:
        return "holds the same values in another order"
    if len(numpy.unique(ref)) > 2 and (slope := factor(own - own.mean(), ref - ref.mean(), rounding)) is not None:
        return f"is the reference's times {slope:.4g}, plus {round(own.mean() - slope * ref.mean(), 6):.4g}"
    return f"differs by {error:.3g} on average, where its values are about {size:.3g} in size"


def other_inputs(evidence: Lines, model: ModelComparison, pair: Pair) -> PortCause | None:
    """For an evaluated sample whose outputs differ: the cause, if the model was given other values for it."""
    pairing, step = model.pairing, evidence.step
    for names in pairing.fields:
        own, ref = (
            samples.views(sample.call.inputs[name], sample, pair.length)
            for sample, name in zip(pair, names, strict=True)
        )
        found = samples.closest(own, ref)
        scale = max(map(samples.root_mean_square, ref), default=0.0)
        if found is not None and found.error > step.rounding * scale:
            how = _relation(own[found.own_view], ref[found.ref_view], found.error, step.rounding)
        elif names == pairing.fields[0] and pair in model.guessed and found is None:
            how = "has another shape"
        elif names == pairing.fields[0] and abs(pair.own.length - pair.ref.length) > 1 and _is_cut(pair):
            how = f"has {pair.own.length} positions in the port, and {pair.ref.length} in the reference"
        else:
            continue
        which = "input" if len(pairing.fields) == 1 else f"input {names[0]}"
        return PortCause(
            Stage.DATA,
            f"The model is given other values for the same samples: its {which} {how}.",
            "prepare the inputs as the reference does: the same decoding, resizing, scaling, channel order, "
            "tokens and length",
            evidence.own(pair.own.call.call.stack),
            innermost(pair.ref.call.call.stack),
            details=_inputs(pairing, pair, names),
        )
    return None


def _is_cut(pair: Pair) -> bool:
    shorter, longer = sorted(pair, key=lambda sample: sample.length)
    return shorter.call.width < longer.length


def are_left_out(step: StepComparison, model: ModelComparison) -> bool:
    """Whether the port has lost some of the samples that the reference evaluates."""
    pairing = model.pairing
    if step.own.cut_short or step.ref.cut_short or pairing.own_only or not (pairing.pairs and pairing.ref_only):
        return False
    # A service may be sent any part of the evaluation set. It has lost samples only if they are its last, short batch.
    sizes = {each.call.rows for each in pairing.own}
    return step.trains or (len(sizes) == 1 and len(pairing.ref_only) < min(sizes))


def not_evaluated(evidence: Lines, model: ModelComparison) -> PortCause:
    pairing = model.pairing
    own, ref = ({id(sample.call): sample.call.rows for sample in side} for side in (pairing.own, pairing.ref))
    fix = "evaluate every sample: keep the last, short batch, and the share of every rank"
    if len(own) == len(ref) and max(own.values()) < max(ref.values()):
        fix = (
            f"both evaluate {counted(len(own), 'batch', 'batches')}, and the port's are smaller: evaluate more of "
            "them, or keep the reference's batch size there"
        )
    return PortCause(
        Stage.EVALUATION,
        f"The reference evaluates {counted(len(pairing.ref), 'sample')}, and the port never sees "
        f"{max(len(pairing.ref_only), len(pairing.ref) - len(pairing.own))} of them.",
        fix,
        evidence.line(Line.LOADER) or evidence.own(pairing.own[0].call.call.stack),
        innermost(pairing.ref_only[0].call.call.stack),
    )
