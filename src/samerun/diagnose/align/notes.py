"""What `align` had to hide or allow in order to compare at all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from samerun.callsite import at_place, place
from samerun.diagnose.align.blame import listed
from samerun.record.align.outcome import Outcome
from samerun.record.align.sketches import SAME
from samerun.record.align.steps import AlignStep

_OTHER_SCALE = 2.0
_EQUIVALENCES = {
    "running-variance": (
        "Paddle keeps a biased running variance in BatchNorm, and torch an unbiased one. That factor of (n - 1) / n "
        "was corrected for."
    ),
    "rmsprop-epsilon": (
        "torch's RMSprop adds epsilon after the root, and Paddle's under it. With one the square of the other, only "
        "tiny gradients are treated differently. That was allowed for."
    ),
    "adamax-epsilon": "The two Adamax add epsilon in other places, which tiny gradients feel. That was allowed for.",
}


def dropouts(step: AlignStep) -> str:
    rates = Counter(each.setting for each in step.dropouts)
    sites = {each.setting: at_place(each.site) for each in reversed(step.dropouts)}
    described = [rate + sites[rate] + (f" ({times} times)" if times > 1 else "") for rate, times in rates.items()]
    return listed(described) or "none"


def _hidden(outcome: Outcome, step: AlignStep, ref: AlignStep) -> Iterator[str]:
    own_rates, ref_rates = (sorted(each.setting for each in side.dropouts) for side in (step, ref))
    if own_rates != ref_rates:
        yield (
            f"Dropout was turned off on both sides, and they do not use it alike. The port has {dropouts(step)}; the "
            f"reference has {dropouts(ref)}."
        )
    starts = {name: each for name, each in outcome.starts.items() if not each.equal}
    loads = [
        f"the {name} at {place(side.calls['load'])}"
        for name, side in (("port", step), ("reference", ref))
        if "load" in side.calls
    ]
    if loads and starts:
        yield (
            f"Weights are loaded by {' and by '.join(loads)}, but {len(starts)} of {len(outcome.starts)} start with "
            f"other values in the port: {listed(list(starts))}. Copying hides that. Only a new head should differ."
        )
    elif starts and any(each.equal and each.deviation for each in outcome.starts.values()):
        yield (
            f"Some weights start with the reference's values, and these do not: {listed(list(starts))}. Copying hides "
            "that. If they were converted too, see whether a square one was left as it is, and not transposed."
        )
    scales = [
        f"{name} ({each.deviation:.2g} against {each.ref_deviation:.2g})"
        for name, each in sorted(starts.items(), key=lambda item: -max(item[1][:2]))
        if max(each[:2]) > _OTHER_SCALE * min(each[:2]) and not (name.endswith("bias") and not min(each[:2]))
    ]
    if scales:
        yield (
            "The port was given the reference's initial weights, which hides that its own are drawn at another scale. "
            f"Standard deviations, the port's first: {listed(scales)}."
        )


def about(outcome: Outcome) -> Iterator[str]:
    if outcome.first is None:
        return
    step, ref = outcome.first
    yield from _hidden(outcome, step, ref)
    yield from (_EQUIVALENCES[key] for key in sorted(outcome.corrected))
    if max(step.epsilon, ref.epsilon) > SAME:
        yield "The step computes in 16 bits, so the tolerances are wide. In float32, finer differences would show."
    if outcome.misses:
        return
    if outcome.without_gradient:
        yield f"These have no true gradient, so only rounding moves them: {listed(sorted(outcome.without_gradient))}."
    if layers := [each.name for each in outcome.measures.values() if each.what == "output" and each.excess > 1]:
        yield f"Some outputs of {listed(layers)} differ, as padded rows may, but reach neither loss nor gradient."
    if idle := [
        each.name for each in (*step.weights.values(), *step.idle) if each.name not in outcome.pairs and each.trainable
    ]:
        yield f"These parameters of the port have no counterpart, and no effect on the loss: {listed(idle)}."
