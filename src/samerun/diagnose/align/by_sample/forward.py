"""Why a model returns other values for the same sample."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeVar

from samerun.callsite import Stack
from samerun.diagnose.align.blame import PortCause, listed
from samerun.diagnose.align.by_sample import batches, samples
from samerun.diagnose.align.by_sample.comparison import SINGLE, SideStep, without_model
from samerun.diagnose.align.by_sample.evidence import Evidence, Lines, innermost
from samerun.diagnose.align.by_sample.first_op import Search
from samerun.diagnose.align.by_sample.outputs import ModelComparison, OutputError
from samerun.diagnose.align.by_sample.samples import Pair, Sample
from samerun.findings import Stage
from samerun.record.align.by_sample import Call, Line, ModelState, TracedOp
from samerun.record.align.sketches import norm

T = TypeVar("T")
_MODE_SENSITIVE = ("Dropout", "BatchNorm", "InstanceNorm", "RReLU")


def _state(side: SideStep, sample: Sample) -> ModelState | None:
    """As the latest call up to the sample's has described the model."""
    call = sample.call
    alike = (each for each in side.calls if (each.rank, each.call.model) == (call.rank, call.call.model))
    states = [
        each.call.state for each in alike if each.number <= call.number and each.call.learning == call.call.learning
    ]
    return next(filter(None, reversed(states)), None)


def _by_name(own: Mapping[str, T], ref: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Without what one side's names all begin with, as when it holds the model in an attribute."""
    ours, theirs = ({without_model(name): value for name, value in side.items()} for side in (own, ref))

    def shortened(side: dict[str, T]) -> dict[str, T]:
        return {name.partition(".")[2]: value for name, value in side.items()}

    options = (ours, theirs), (shortened(ours), theirs), (ours, shortened(theirs))
    return max(options, key=lambda sides: len(sides[0].keys() & sides[1].keys()))


def _weights(evidence: Evidence, own: ModelState, ref: ModelState, call: Call) -> PortCause | None:
    ours, theirs = _by_name(own.weights, ref.weights)
    shared = [name for name in theirs if name in ours and ours[name].first == theirs[name].first]
    if not shared:
        return None
    shares = {
        name: norm(samples.difference(ours[name].values, theirs[name].values)) / (norm(theirs[name].values) or 1.0)
        for name in shared
        if ours[name].shape == theirs[name].shape
    }
    differing = [name for name, share in shares.items() if share > evidence.step.rounding]
    fix = "load the weights that the reference loads: from the same file and entry, and with no key left out"
    if reshaped := [name for name in shared if name not in shares]:
        name = reshaped[0]
        message = f"{name} is {list(ours[name].shape)} in the port, and {list(theirs[name].shape)} in the reference."
        fix = "build the model with the reference's sizes, and load all its weights"
    elif differing:
        which = "All weights" if len(differing) == len(shared) else f"{len(differing)} of {len(shared)} weights"
        message = (
            f"{which} have other values in the port, by up to {max(shares.values()):.2%} of their size: "
            f"{listed(differing)}."
        )
        if ref.loaded and not own.loaded:
            message += " The reference loads its weights, and the port loads none."
    elif missing := [name for name in theirs if name not in ours and theirs[name].first is None]:
        message = f"The reference's model has {listed(missing)}, and the port's has nothing in their place."
        fix = "build the model as the reference does, with its adapters and heads, and load those too"
    else:
        return None
    trains = evidence.step.trains
    stack = call.stack if trains else own.loaded or own.exported or call.stack
    if trains:
        fix = "evaluate the weights that the reference evaluates: the averaged ones, or the same checkpoint"
    return PortCause(Stage.EVALUATION, message, fix, evidence.own(stack), innermost(ref.loaded))


def _rates(dropouts: Mapping[str, Stack]) -> str:
    return f"dropout at {listed(sorted(dropouts))}" if dropouts else "no dropout"


def other_dropout(evidence: Lines, own: Call, ref: Call, stage: Stage) -> PortCause | None:
    if own.is_export or ref.is_export or own.dropouts.keys() == ref.dropouts.keys():
        return None
    odd = [stack for rate, stack in own.dropouts.items() if rate not in ref.dropouts]
    return PortCause(
        stage,
        f"In this call the port has {_rates(own.dropouts)}, and the reference {_rates(ref.dropouts)}.",
        "use the reference's rates and kinds of dropout; one that is called as a function must be told "
        "`training=self.training`",
        evidence.own(odd[0] if odd else own.stack),
        innermost(next(iter(ref.dropouts.values()), ref.stack)),
    )


def _modes(evidence: Evidence, own: ModelState, ref: ModelState, pair: Pair, stage: Stage) -> PortCause | None:
    (ours, theirs), kinds = _by_name(own.training, ref.training), _by_name(own.settings, ref.settings)[0]
    call, ref_call = pair.own.call.call, pair.ref.call.call
    differing = [name for name, mode in ours.items() if theirs.get(name, mode) != mode]
    sensitive = [name for name in differing if any(kind in kinds.get(name, "") for kind in _MODE_SENSITIVE)]
    if not (sensitive or (differing and call.dropouts.keys() != ref_call.dropouts.keys())):
        return None
    names = listed([f"{name.rstrip('.')} ({kinds[name].partition('(')[0]})" for name in sensitive]) or "the model"
    if ours[(sensitive or differing)[0]]:
        message = f"The port runs {names} in training mode, and the reference in evaluation mode."
        fix = "call `eval()` on the model before this line; `no_grad` does not turn off dropout or batch statistics"
        site = evidence.own(own.exported or call.stack)
    else:
        message = f"The port runs {names} in evaluation mode, and the reference in training mode."
        fix = "call `train()` on the model again before it trains on"
        site = evidence.line(Line.EVAL) or evidence.own(call.stack)
    return PortCause(stage, message, fix, site, innermost(ref_call.stack))


def by_state(evidence: Evidence, model: ModelComparison, output: OutputError, stage: Stage) -> PortCause | None:
    """What can be told without running anything again."""
    step, pair = evidence.step, output.pair
    call, ref_call = pair.own.call.call, pair.ref.call.call
    if stage is Stage.EVALUATION and not call.computed and (cause := batches.other_inputs(evidence, model, pair)):
        return cause
    own, ref = _state(step.own, pair.own), _state(step.ref, pair.ref)
    if own is not None and ref is not None:
        are_named_alike = step.own.first.framework == step.ref.first.framework or call.is_export or ref_call.is_export
        if stage is Stage.EVALUATION and are_named_alike and (cause := _weights(evidence, own, ref, call)):
            return cause
        if cause := _modes(evidence, own, ref, pair, stage):
            return cause
    if not (step.own.compiles or step.ref.compiles) and (cause := other_dropout(evidence, call, ref_call, stage)):
        return cause
    if call.is_export or ref_call.is_export:
        how = "outputs of another shape" if math.isinf(output.error) else "other values"
        return PortCause(
            stage,
            f"Given the same inputs, the exported model returns {how}.{_shapes(pair)}",
            "export the evaluated weights in evaluation mode, with the same last layer. Tracing keeps only the branch "
            "and the sizes that its example took",
            evidence.own(own.exported if own is not None and own.exported else call.stack),
            innermost(ref_call.stack),
        )
    return None


def _shapes(pair: Pair) -> str:
    own, ref = (listed([str(list(each.shape)) for each in sample.call.call.inputs.values()]) for sample in pair)
    return "" if own == ref else f" The port calls it with {own}, and the reference with {ref}."


def drawn(evidence: Evidence, search: Search, op: TracedOp, stage: Stage) -> PortCause | None:
    """The cause, if the first differing op uses a random draw."""
    if (draw := next(search.draws_behind(op), None)) is None:
        return None
    return batches.same_noise(evidence, search.own, draw, stage) or batches.share(evidence, search.trace, draw)


def _factor(evidence: Evidence, model: ModelComparison, output: OutputError, op: TracedOp) -> tuple[str, str]:
    """What a sample's result depends on, judged by which samples differ and what sets their calls apart."""
    step, (own, ref) = evidence.step, output.pair
    limit = max(step.rounding * output.scale, output.error / 100)
    differing = {pair for pair, error in output.errors.items() if error > limit}
    if op.batch_statistics and own.call.rows != ref.call.rows:
        return (
            f"Batch norm takes its statistics from {own.call.rows} samples in the port, and from {ref.call.rows} in "
            "the reference.",
            "keep the size of the micro-batch, use SyncBatchNorm across ranks, or use a norm that takes each sample "
            "alone, such as GroupNorm",
        )
    if model.pairing.packed:
        return (
            "A sample's result depends on the documents that are packed into the same row, or on its place there.",
            "mask attention between documents, and count positions from the start of each",
        )
    if differing and all((a.call.width, a.start) != (b.call.width, b.start) for a, b in differing):
        return (
            f"Padding reaches the sample: one of {output.pair.length} positions is padded to {own.call.width} in the "
            f"port and to {ref.call.width} in the reference, and its result depends on that.",
            "mask the padded positions here, or pad to the same length on both sides",
        )
    if (epsilon := step.own.first.epsilon) > max(SINGLE, step.ref.first.epsilon) and op.epsilon > SINGLE:
        return (
            f"The port computes this in a type that keeps {1 - math.log2(epsilon):.0f} bits, and loses far more than "
            "rounding explains.",
            "compute this, and what it is given, in float32 with autocast switched off",
        )
    if own.call.rows != ref.call.rows:
        return (
            f"A sample's result depends on the others in its batch, which has {own.call.rows} rows in the port and "
            f"{ref.call.rows} in the reference.",
            "compute this for each sample alone, or over the whole batch of the update on both sides",
        )
    return "From here on the port computes other values.", "compute this as the reference does"


def _settings(evidence: Evidence, pair: Pair) -> tuple[str, ...]:
    """The layers that are set otherwise, and the inputs that only one side passes."""
    own, ref = _state(evidence.step.own, pair.own), _state(evidence.step.ref, pair.ref)
    ours, theirs = _by_name(own.settings, ref.settings) if own and ref else ({}, {})
    layers = [
        name for name, text in ours.items() if name and theirs.get(name, text) != text and not text.endswith("()")
    ]
    details = [
        f"{name.rstrip('.')} is {ours[name]} in the port, and {theirs[name]} in the reference" for name in layers
    ]
    own_inputs, ref_inputs = (list(sample.call.call.inputs) for sample in pair)
    if len(own_inputs) != len(ref_inputs):
        details.append(f"the port passes the inputs {listed(own_inputs)}, and the reference {listed(ref_inputs)}")
    return tuple(details[:3])


def located(evidence: Evidence, model: ModelComparison, output: OutputError, stage: Stage) -> PortCause:
    """Trace both sides, to find the op."""
    step, pair = evidence.step, output.pair
    calls = [sample.call.number if stage is Stage.EVALUATION else None for sample in pair]
    own, ref = evidence.traced("port", calls[0]), evidence.traced("ref", calls[1])
    site, ref_site = evidence.own(pair.own.call.call.stack), innermost(pair.ref.call.call.stack)
    op = TracedOp("", pair.own.call.call.stack, [], (), 0)
    if pair.own.call.rank in own.ranks and pair.ref.call.rank in ref.ranks:
        within = max(4 * step.epsilon, min(output.error / (output.scale or 1.0) / 8, 4 * step.rounding))
        search = Search(own, ref, pair, within)
        if found := search.before_output(pair.own.call.outputs[output.names[0]]):
            op = found[0]
            if cause := drawn(evidence, search, op, stage):
                return cause
            site = evidence.of_op(op)
    message, fix = _factor(evidence, model, output, op)
    if math.isinf(output.error):
        shapes = [list(sample.call.outputs[name].shape) for sample, name in zip(pair, output.names, strict=True)]
        message += " The output is {} in the port, and {} in the reference.".format(*shapes)
    return PortCause(stage, message, fix, site, ref_site, op.name or None, op.module, _settings(evidence, pair))
