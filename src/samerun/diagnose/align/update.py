"""Why two optimizers move the same weights differently, given the same gradients."""

from __future__ import annotations

import math

from samerun.diagnose.align import backward, known_differences
from samerun.diagnose.align.blame import PortCause, StepGraphs, listed
from samerun.findings import Stage
from samerun.record.align.outcome import Miss
from samerun.record.align.steps import UpdateRule, Weight
from samerun.wording import counted

_FAMILIES = {"adamw": "adam", "momentum": "sgd", "sparseadam": "adam"}


def _family(update_rule: UpdateRule) -> str:
    name = update_rule.optimizer.lower()
    return _FAMILIES.get(name, name)


def _same(own: float, ref: float) -> bool:
    return math.isclose(own, ref, rel_tol=1e-5)


def accumulation(graphs: StepGraphs) -> PortCause | None:
    own, ref = graphs.step, graphs.ref_step
    if own.passes == ref.passes:
        return None
    return PortCause(
        Stage.UPDATE,
        f"The port updates after {counted(own.passes, 'backward call')}, and the reference after {ref.passes}.",
        "accumulate gradients over as many batches as the reference does",
        own.calls.get("step"),
        ref.calls.get("step"),
    )


def _left_out(graphs: StepGraphs, numbers: list[int]) -> PortCause | None:
    own, ref = graphs.step.update_rules, graphs.ref_step.update_rules
    odd = [n for n in numbers if (partner := graphs.partner(n)) and (n in own) != (partner.number in ref)]
    if not odd:
        return None
    side, other = ("reference", "port") if odd[0] in own else ("port", "reference")
    names = listed([graphs.step.weights[number].name for number in odd])
    return PortCause(
        Stage.UPDATE,
        f"The {other}'s optimizer holds {names}, and the {side}'s does not.",
        "give the optimizer the same parameters; layers in a plain list are not among `parameters()`",
        next((each.built for each in own.values()), None),
        next((each.built for each in ref.values()), None),
    )


def _is_by_group(graphs: StepGraphs, ours: UpdateRule, theirs: UpdateRule) -> bool:
    """Whether the rates differ because of a parameter group. A schedule would scale all rates alike."""
    for number, own in graphs.step.update_rules.items():
        ref = graphs.ref_step.update_rules.get(partner.number) if (partner := graphs.partner(number)) else None
        if ref is not None and not _same(own.rate * theirs.rate, ref.rate * ours.rate):
            return True
    return ours.factor != 1 and _same(ours.factor, theirs.rate)


def _rate(graphs: StepGraphs, weight: Weight, ours: UpdateRule, theirs: UpdateRule) -> PortCause | None:
    if _same(ours.rate, theirs.rate):
        return None
    step, own, ref = graphs.step, ours.schedule, theirs.schedule
    message = (
        f"The learning rate of {weight.name} is {ours.rate:.6g} in the port, and {theirs.rate:.6g} in the reference."
    )
    site, op, fix = ours.built, ours.optimizer, "give the optimizer the reference's rate"
    ref_site = (ref and ref.built) or graphs.ref_step.calls.get("rate") or theirs.built
    if _is_by_group(graphs, ours, theirs):
        ref_site, fix = theirs.built, "give each group of parameters the reference's rate"
        if ours.factor != 1:
            message += f" Its group multiplies the optimizer's rate by {ours.factor:.6g}."
            fix = known_differences.advice("group-rate", graphs.across, fix)
    elif own is not None:
        site, op, fix = own.built, own.name, "give the schedule the reference's rate, shape, warm-up and length"
        if ref is not None and own.count != ref.count:
            message += (
                f" The port's schedule has been stepped {counted(own.count, 'time')}, the reference's {ref.count}."
            )
            site, ref_site = own.stepped or own.built, ref.stepped or ref.built
            fix = "call the scheduler's `step()` as often as the reference does, and on the same side of the update"
    elif "rate" in step.calls:
        site, fix = step.calls["rate"], "compute the rate as the reference does"
    elif ref is not None and (ref.count or step.index):
        message += f" The reference follows {ref.name}, and the port's optimizer has no schedule."
        fix = known_differences.advice("scheduler", graphs.across, "add the reference's schedule")
    elif _family(ours) in ("adadelta", "adamax"):
        fix = known_differences.advice(_family(ours), graphs.across, fix)
    return PortCause(Stage.UPDATE, message, fix, site, ref_site, op, weight.owner)


def _clipping(graphs: StepGraphs, ours: UpdateRule, theirs: UpdateRule) -> PortCause | None:
    if graphs.outcome.clipped is None:
        return None
    (index, number, own, ref), calls, ref_calls = graphs.outcome.clipped, graphs.step.calls, graphs.ref_step.calls
    name = graphs.step.weights[number].name
    message = (
        f"At step {index} the gradient of {name} agrees after the backward pass, but reaches the update with norm "
        f"{own:.4g} in the port and {ref:.4g} in the reference."
    )
    ref_site = theirs.clipper_built or ref_calls.get("clip") or ref_calls.get("step")
    if not own and not any(graphs.step.applied.values()):
        fix = "clear the gradients before the backward pass or after the update, not between them"
        return PortCause(Stage.UPDATE, message, fix, calls.get("clear") or calls.get("step"), ref_calls.get("clear"))
    site = (
        ours.clipper_built
        or calls.get("clip")
        or (ours.built if graphs.step.framework == "paddle" else calls.get("step"))
    )
    fix = "clip as the reference does: by the same kind of norm, at the same limit, just before the update"
    fix = known_differences.advice(
        "clipping", graphs.across and "ClipGradByNorm" in (ours.clipper, theirs.clipper), fix
    )
    return PortCause(Stage.UPDATE, message, fix, site, ref_site, ours.clipper or None)


def _resting(graphs: StepGraphs, weight: Weight, partner: Weight) -> PortCause | None:
    resting, ref_resting = (
        weight.number in graphs.step.without_gradient,
        partner.number in graphs.ref_step.without_gradient,
    )
    if resting == ref_resting:
        return None
    side, other = ("port", "reference") if resting else ("reference", "port")
    return PortCause(
        Stage.UPDATE,
        f"{weight.name} takes no part in this step. The {side} leaves it alone, and the {other} updates it with a "
        "gradient of zero.",
        known_differences.advice(
            "clearing", graphs.across, "clear the gradients as the reference does: to None, or to zero"
        ),
        graphs.step.calls.get("clear"),
        graphs.ref_step.calls.get("clear"),
        module=weight.owner,
    )


def _decay(update_rule: UpdateRule) -> str:
    how = "decoupled" if update_rule.decoupled else "added to the gradient"
    return f"{update_rule.decay:.6g}, {how}" if update_rule.decay else "none"


def _kind_of_gradient(update_rule: UpdateRule) -> str:
    return "sparse" if update_rule.sparse else "dense"


def other_settings(ours: UpdateRule, theirs: UpdateRule, *, across: bool) -> tuple[list[str], str]:
    """The settings that differ, each as the port's against the reference's, and the fix."""
    if _family(ours) != _family(theirs):
        return [f"the port uses {ours.optimizer}, the reference {theirs.optimizer}"], "use the reference's optimizer"
    found, fix = [], "give the optimizer the reference's settings"
    for key in sorted({*ours.settings, *theirs.settings}):
        own, ref = ours.settings.get(key, 0.0), theirs.settings.get(key, 0.0)
        squared = across and (key, _family(ours)) == ("epsilon", "rmsprop")
        if not (_same(min(own, ref), max(own, ref) ** 2) if squared else _same(own, ref)):
            found.append(f"{key} is {own:.6g} against {ref:.6g}")
    fix = known_differences.advice(_family(ours) if found else "", across, fix)
    if _decay(ours) != _decay(theirs):
        found.append(f"weight decay is {_decay(ours)} against {_decay(theirs)}")
        if ours.decay and theirs.decay and ours.decoupled != theirs.decoupled:
            fix = "use the same rule on both sides: Adam adds the decay to the gradient, and AdamW decouples it"
        else:
            fix = "decay the same parameters by the same amount; AdamW decays all by 0.01 unless told otherwise"
    if not found and _family(ours) == "rmsprop" and ours.settings.get("momentum"):
        fix = known_differences.advice("rmsprop-momentum", across, fix)
    if not found and _family(ours) == "adam" and (ours.sparse or theirs.sparse):
        found.append("the gradient is {} against {}".format(*map(_kind_of_gradient, (ours, theirs))))
        fix = known_differences.advice("sparse-adam", across, "use a sparse embedding on both sides, or on neither")
    return found, fix


def cause(graphs: StepGraphs, misses: list[Miss]) -> PortCause:
    step, ref = graphs.step, graphs.ref_step
    numbers = list(dict.fromkeys(miss.weight for miss in misses if miss.weight is not None))
    weight, partner = step.weights[numbers[0]], graphs.partner(numbers[0])
    assert partner is not None
    ours, theirs = step.update_rules.get(weight.number), ref.update_rules.get(partner.number)
    names = listed([step.weights[number].name for number in numbers])
    if found := backward.frozen(graphs, numbers):
        return found
    if found := _left_out(graphs, numbers):
        return found
    written = step.calls.get("write") if step.wrote else None, ref.calls.get("write") if ref.wrote else None
    if ours is not None and theirs is not None:
        if found := _rate(graphs, weight, ours, theirs) or _resting(graphs, weight, partner):
            return found
        settings, fix = other_settings(ours, theirs, across=graphs.across)
        if not settings and (found := _clipping(graphs, ours, theirs)):
            return found
        if settings or not any(written):
            message = f"Given the same gradients, the optimizers move {names} differently."
            if settings:
                message += f" For {weight.name}, the port's against the reference's: {'; '.join(settings)}."
            return PortCause(Stage.UPDATE, message, fix, ours.built, theirs.built, ours.optimizer, weight.owner)
    return PortCause(
        Stage.UPDATE,
        f"{names} end the step with other values. They are changed by hand, outside the optimizer.",
        "average, clamp or copy these weights as the reference does",
        written[0] or step.calls.get("step"),
        written[1] or ref.calls.get("step"),
        module=weight.owner,
    )
