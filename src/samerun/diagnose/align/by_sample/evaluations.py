"""Compare the evaluations within two trainings that have been found to agree op by op."""

from __future__ import annotations

import math
from typing import NamedTuple

from samerun.diagnose.align.blame import PortCause
from samerun.diagnose.align.by_sample import batches, forward
from samerun.diagnose.align.by_sample.comparison import TIMES_NOISE, steps_of
from samerun.diagnose.align.by_sample.evidence import Lines, innermost
from samerun.diagnose.align.by_sample.outputs import OutputError
from samerun.findings import Stage
from samerun.record.align.by_sample import Tape
from samerun.record.align.measures import Measure


class Evaluated(NamedTuple):
    calls: int
    cause: PortCause | None
    step: int
    measures: list[Measure]


def _are_alike(output: OutputError) -> bool:
    """Two ports may divide the work between a model and its caller differently. That shows in the shapes or calls."""
    return math.isfinite(output.error) and not any(sample.call.call.in_parts for sample in output.pair)


def compare(own: Tape, ref: Tape, noise: float) -> Evaluated:
    """`noise` is the largest share by which rounding has moved the output of a layer in training."""
    calls = 0
    for step in steps_of(own, ref):
        lines = Lines(step, same_script=False)
        for model in step.evaluations if step.index else ():
            calls += model.calls if any(map(_are_alike, model.outputs)) else 0
            for output in (each for each in model.outputs if _are_alike(each)):
                call, ref_call = (sample.call.call for sample in output.pair)
                tolerance = (step.rounding + TIMES_NOISE * noise) * output.scale
                if cause := forward.other_dropout(lines, call, ref_call, Stage.EVALUATION):
                    return Evaluated(calls, cause, step.index - 1, [])
                if output.error <= tolerance:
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
    return Evaluated(calls, None, 0, [])
