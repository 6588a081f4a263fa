"""Compare the evaluations within two trainings that have been found to agree op by op."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from samerun.diagnose.align.blame import PortCause
from samerun.diagnose.align.by_sample import batches, forward, samples
from samerun.diagnose.align.by_sample.comparison import TIMES_NOISE, steps_of, without_model
from samerun.diagnose.align.by_sample.evidence import Lines, innermost
from samerun.diagnose.align.by_sample.outputs import OutputError
from samerun.diagnose.align.by_sample.samples import Pair
from samerun.diagnose.align.by_sample.scan import uncompared
from samerun.findings import Stage
from samerun.record.align.by_sample import Tape
from samerun.record.align.measures import Measure
from samerun.record.align.sketches import Array


class Evaluated(NamedTuple):
    calls: int
    cause: PortCause | None
    step: int
    measures: list[Measure]
    doubt: str | None = None
    """What was evaluated and could not be compared."""


def _views(output: OutputError, pair: Pair) -> list[list[Array]]:
    sides = zip(pair, output.names, strict=True)
    return [samples.views(sample.call.outputs[name], sample, pair.length) for sample, name in sides]


def _has_other_shape(output: OutputError) -> bool:
    return math.isinf(output.error) and samples.closest(*_views(output, output.pair)) is None


def _agrees_rearranged(output: OutputError, tolerance: float) -> bool:
    """A port may return the same values flattened, or with their axes in another order, such as the channels last."""
    for pair in output.errors:
        ours, theirs = _views(output, pair)
        turned = [each.transpose(axes) for each in ours for axes in itertools.permutations(range(each.ndim))]
        found = samples.closest([each.reshape(-1) for each in turned], [each.reshape(-1) for each in theirs])
        if found is None or not found.error <= tolerance:
            return False
    return True


def _obstacle(output: OutputError) -> str | None:
    """Two ports may divide the work between a model and its caller differently. Then other outputs may be no fault."""
    if any(sample.call.call.in_parts for sample in output.pair):
        return (
            "in evaluation one side calls the parts of the model, and the last of them does not return what the whole "
            "does on the other side. Call the model itself on both sides"
        )
    if not _has_other_shape(output):
        return None
    own, ref = (list(each.call.outputs[name].shape) for each, name in zip(output.pair, output.names, strict=True))
    return (
        f"in evaluation the {output.label} is {own} in the port and {ref} in the reference, so it cannot be compared. "
        "Let both models return the same thing"
    )


def compare(own: Tape, ref: Tape, noise: float) -> Evaluated:
    """`noise` is the largest share by which rounding has moved the output of a layer in training."""
    calls = 0
    doubts: list[str] = []
    for step in steps_of(own, ref):
        if not step.index:
            continue
        lines = Lines(step, same_script=False)
        # Only whole models count, since two ports may cut one model into other parts.
        doubts += uncompared(step, [name for name in step.only_in_reference if not without_model(name)])
        for model in step.evaluations:
            calls += model.calls
            for output in model.outputs:
                call, ref_call = (sample.call.call for sample in output.pair)
                tolerance = (step.rounding + TIMES_NOISE * noise) * output.scale
                if cause := forward.other_dropout(lines, call, ref_call, Stage.EVALUATION):
                    return Evaluated(calls, cause, step.index - 1, [])
                if output.error <= tolerance or (_has_other_shape(output) and _agrees_rearranged(output, tolerance)):
                    continue
                if obstacle := _obstacle(output):
                    doubts.append(obstacle)
                    continue
                cause = batches.other_inputs(lines, model, output.pair) or PortCause(
                    Stage.EVALUATION,
                    "The trainings agree, but in evaluation the model returns other values for the same sample.",
                    "call `eval()` first, and take the same path through the model as the reference does",
                    lines.own(call.stack),
                    innermost(ref_call.stack),
                )
                where = Stage.EVALUATION, "evaluation", output.label, step.index - 1
                return Evaluated(calls, cause, step.index - 1, [Measure(*where, output.error, tolerance, output.scale)])
    return Evaluated(calls, None, 0, [], next(iter(doubts), None))
