"""Find the cause of the first measure that lies beyond its tolerance."""

from __future__ import annotations

import math

from samerun.diagnose.align.blame import PortCause
from samerun.diagnose.align.by_sample import batches, forward, gradients, updates
from samerun.diagnose.align.by_sample.comparison import SINGLE, Noise, StepComparison
from samerun.diagnose.align.by_sample.evidence import Evidence, Undecided
from samerun.findings import Stage
from samerun.record.align.by_sample import Line
from samerun.record.align.measures import Measure


def _miscompiled(evidence: Evidence, noise: Noise, miss: Measure, call: int | None) -> PortCause | None:
    """Run eagerly, the port agrees with the reference, or the reference differs from itself."""
    step = evidence.step
    for side, name, compiles in (("port", "port", step.own.compiles), ("ref", "reference", step.ref.compiles)):
        if not compiles:
            continue
        eager = StepComparison(evidence.traced(side, call).tape, step.ref.tape, step.index)
        measures = [each for each in noise.measures(eager) if each.what == miss.what]
        if measures and all(each.excess <= 1 for each in measures) == (side == "port"):
            what = "gradients" if miss.stage is Stage.BACKWARD else "values"
            return PortCause(
                miss.stage,
                f"The {name}'s compiled code computes other {what} than the same code does without the compiler.",
                "leave this part uncompiled, or use another backend. Look for Python state that the compiled code "
                "reads only once, and report a miscompile to the compiler's makers",
                evidence.line(Line.COMPILE, Line.STEP),
                evidence.ref_line(Line.COMPILE),
            )
    return None


def _of_outputs(evidence: Evidence, noise: Noise, miss: Measure) -> PortCause:
    step, is_evaluation = evidence.step, miss.what == "evaluation"
    outputs = (
        (each, output) for each in (step.evaluations if is_evaluation else step.training) for output in each.outputs
    )
    model, output = next(each for each in outputs if (each[1].label, each[1].error) == (miss.name, miss.error))
    if is_evaluation and step.epsilon > SINGLE and output.pair in model.guessed and model.pairing.pairs:
        raise Undecided(
            "the evaluations agree until their inputs part, as two generated texts do under lower precision. Compare "
            "them in float32."
        )
    if any(sample.call.call.in_parts for sample in output.pair):
        if math.isfinite(miss.error) and (found := forward.by_state(evidence, model, output, miss.stage)):
            return found
        raise Undecided(
            "one side calls the parts of the model, and the last of them does not return what the whole does on the "
            "other side. Call the model itself on both sides: `model(x)`, not `model.forward(x)`."
        )
    call = output.pair.own.call.number if is_evaluation else None
    return (
        forward.by_state(evidence, model, output, miss.stage)
        or _miscompiled(evidence, noise, miss, call)
        or forward.located(evidence, model, output, miss.stage)
    )


def _of_gradients(evidence: Evidence, noise: Noise, misses: list[Measure]) -> PortCause:
    step = evidence.step
    if cause := _miscompiled(evidence, noise, misses[0], None):
        return cause
    if not (step.own.training_calls and step.ref.training_calls) and (step.own.compiles or step.ref.compiles):
        # A compiled function has hidden the calls of the model, which its eager run shows.
        own, ref = evidence.traced("port", None), evidence.traced("ref", None)
        evidence.step = step = StepComparison(own.tape, ref.tape, step.index)
        if pairing := batches.differing(step):
            return batches.in_training(evidence, pairing)
        if outputs := [each for each in noise.misses(step) if each.what == "sample"]:
            return _of_outputs(evidence, noise, outputs[0])
    return gradients.cause(evidence, [each.name for each in misses if each.what == "gradient"] or list(step.gradients))


def cause(evidence: Evidence, noise: Noise, misses: list[Measure]) -> PortCause:
    first = misses[0]
    names = [each.name for each in misses if each.what == first.what]
    if first.what == "state":
        return updates.state(evidence, names)
    if first.what == "saved":
        return updates.saved(evidence, names)
    if first.what == "rate":
        return updates.rate(evidence, first.name)
    if first.what == "update":
        return updates.new_weights(evidence, names)
    if first.what != "evaluation" and (pairing := batches.differing(evidence.step)):
        return batches.in_training(evidence, pairing)
    if first.what in ("sample", "evaluation"):
        return _of_outputs(evidence, noise, first)
    return _of_gradients(evidence, noise, misses)
