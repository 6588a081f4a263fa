"""Why the weights differ although the gradients agree, and why two trainings differ before or after their steps."""

from __future__ import annotations

import math

from samerun.callsite import Site
from samerun.diagnose.align import update as rules
from samerun.diagnose.align.blame import PortCause, listed
from samerun.diagnose.align.by_sample import samples
from samerun.diagnose.align.by_sample.comparison import SideStep, StepComparison, whole
from samerun.diagnose.align.by_sample.evidence import Evidence, Lines, OtherModel, Undecided, innermost, times
from samerun.diagnose.align.by_sample.runs import SampleRuns
from samerun.findings import Stage
from samerun.record.align.by_sample import Line, Start, Summary
from samerun.record.align.sketches import Array, norm
from samerun.record.align.steps import UpdateRule
from samerun.record.plan import RATES
from samerun.wording import counted

_OTHER_SCALE = 2.0
_ENOUGH_FOR_A_SCALE = 64


def _starts(side: SideStep) -> list[Start]:
    return [step.start for step in side.ranks if step.start is not None]


def _weights(side: SideStep) -> dict[str, Summary]:
    return {name: each for start in reversed(_starts(side)) for name, each in start.weights.items()}


def _built(side: SideStep, name: str) -> Site | None:
    starts = _starts(SideStep(side.tape, 0))
    return starts[0].built.get(name[: name.rfind(".") + 1]) if starts else None


def _apart(ranks: list[dict[str, Summary]], name: str, within: float) -> bool:
    values = [each[name].values for each in ranks if name in each and each[name].first is None]
    return any(norm(samples.difference(each, values[0])) > within * norm(values[0]) for each in values[1:])


def at_start(evidence: Lines) -> PortCause | None:
    """The models as the trainings begin."""
    step = evidence.step
    if not (_starts(step.own) and _starts(step.ref)):
        return None
    own, ref, start, ref_start = _weights(step.own), _weights(step.ref), _starts(step.own)[0], _starts(step.ref)[0]
    trained, ref_trained = (
        dict.fromkeys(name for each in _starts(side) for name in each.trained) for side in (step.own, step.ref)
    )
    if step.own.first.framework != step.ref.first.framework:
        raise OtherModel("one side trains in torch, and the other in Paddle")
    if untied := [name for name in own if name in ref_start.aliases and name not in start.aliases]:
        message = f"In the reference, {untied[0]} and {ref_start.aliases[untied[0]]} are one tensor. Here they are two."
        fix = "tie them again after the model has been moved, materialised or wrapped"
        return PortCause(Stage.BACKWARD, message, fix, _built(step.own, untied[0]), _built(step.ref, untied[0]))
    if lonely := [name for name in trained if name not in ref] or [name for name in ref_trained if name not in own]:
        raise OtherModel(f"only one side has {listed(lonely)}")
    for name in (name for name in trained if own[name].shape != ref[name].shape):
        message = f"{name} is {list(own[name].shape)} in the port, and {list(ref[name].shape)} in the reference."
        return PortCause(
            Stage.FORWARD, message, "give both the same sizes", _built(step.own, name), _built(step.ref, name)
        )
    if apart := [name for name in trained if _apart([each.weights for each in _starts(step.own)], name, step.rounding)]:
        return PortCause(
            Stage.UPDATE,
            f"The ranks begin with different values of {listed(apart)}, so they do not train one model.",
            "seed all ranks alike before the model is built, or broadcast the weights of rank 0",
            _built(step.own, apart[0]),
            _built(step.ref, apart[0]),
        )
    if start.late and any(_apart([start.weights, ref_start.weights], name, step.rounding) for name in start.trained):
        raise Undecided(
            "the two start from other weights, which cannot be copied into a compiled training step. Seed both alike."
        )
    return _other_values(evidence, copied_weights(step.own))


def copied_weights(side: SideStep) -> list[str]:
    """Those that began with other values than the reference's, and were given the reference's."""
    return list(dict.fromkeys(name for each in _starts(side) for name in each.copied))


def _other_values(evidence: Lines, copied: list[str]) -> PortCause | None:
    """Other draws of the initial weights are no fault. Other loaded weights are, and so are draws at another scale."""
    step = evidence.step
    own, ref = _weights(step.own), _weights(step.ref)
    large = [name for name in copied if math.prod(ref[name].shape) >= _ENOUGH_FOR_A_SCALE * len(step.own.ranks)]
    spreads = {name: (own[name].spread, ref[name].spread) for name in large}
    if scaled := [name for name, each in spreads.items() if not max(each) <= _OTHER_SCALE * min(each)]:
        message = "{} starts with a standard deviation of {:.2g} in the port, and {:.2g} in the reference.".format(
            scaled[0], *spreads[scaled[0]]
        )
        site = evidence.line(Line.LOAD) or _built(step.own, scaled[0])
        return PortCause(
            Stage.UPDATE, message, "initialise or load it as the reference does", site, _built(step.ref, scaled[0])
        )
    own_loaded, ref_loaded = (
        [name for name in copied if name in _starts(side)[0].loaded] for side in (step.own, step.ref)
    )
    if len(copied) > len(ref) / 2 and evidence.ref_line(Line.LOAD):  # a weight that was cast is not known as loaded
        ref_loaded = copied
    if not (loaded := ref_loaded or own_loaded):
        return None
    side, other = ("reference", "port") if ref_loaded else ("port", "reference")
    return PortCause(
        Stage.UPDATE,
        f"The {side} loads its weights, and the {other} starts from other values of {listed(loaded)}.",
        "load the same checkpoint on both sides, into the model that is trained, with no key left out",
        evidence.line(Line.LOAD) or _built(step.own, loaded[0]),
        evidence.ref_line(Line.LOAD),
    )


def _initial(side: SideStep) -> dict[str, Array]:
    return whole([start.weights for start in _starts(side)])


def not_drawn(evidence: Lines, runs: SampleRuns) -> PortCause | None:
    """Whether the weights that were made equal were draws. A draw changes with the random numbers, and a load does not.

    There are many ways to load a weight, so each side is run once more to see.
    """
    step = evidence.step
    own, ref = _initial(step.own), _initial(step.ref)
    names = [
        name
        for name in copied_weights(step.own)
        if norm(samples.difference(own[name], ref[name])) > step.rounding * norm(ref[name])
    ]
    sides = ("ref", "reference", "port", ref), ("port", "port", "reference", own)
    for side, title, other, values in sides if names else ():
        recorded = runs.with_other_draws(side)
        again = _initial(SideStep(recorded.tape, 0))
        if not again.keys() >= set(names):
            raise Undecided(
                f"the two start from other values of {listed(names)}, and a run of the {title} with other random "
                "numbers did not show whether it draws or loads them. Let both start from the same weights."
            )
        if fixed := [name for name in names if again[name].tobytes() == values[name].tobytes()]:
            return PortCause(
                Stage.UPDATE,
                f"The {title} loads or sets {listed(fixed)}, and the {other} starts from other values. They are no "
                f"draws: with other random numbers, the {title}'s stay the same.",
                "load the same checkpoint on both sides, with no key left out, or set the same initial values",
                evidence.line(Line.LOAD) or _built(step.own, fixed[0]),
                evidence.ref_line(Line.LOAD) or _built(step.ref, fixed[0]),
            )
    return None


def _rules(side: SideStep) -> dict[str, UpdateRule]:
    return {name: rule for update in side.updates for name, rule in update.rules.items()}


def other_weights(evidence: Lines) -> PortCause | None:
    """The two optimizers do not hold the same weights."""
    step = evidence.step
    own, ref = _rules(step.own), _rules(step.ref)
    moved = [{name for update in side.updates for name in update.gradients} for side in (step.own, step.ref)]
    odd = [name for name in moved[0] if name not in ref] or [name for name in moved[1] if name not in own]
    if not odd:
        return None
    if step.own.first.optimizers != step.ref.first.optimizers:
        raise Undecided(
            "the two sides divide their weights among their optimizers differently, so their updates cannot be paired."
        )
    side, other = ("port", "reference") if odd[0] in own else ("reference", "port")
    return PortCause(
        Stage.UPDATE,
        f"The {side}'s optimizer holds {listed(sorted(odd))}, and the {other}'s does not.",
        "give the optimizer the same weights, and build it after the model has been wrapped or sharded",
        next((rule.built for rule in own.values()), None),
        next((rule.built for rule in ref.values()), None),
    )


def other_settings(evidence: Lines) -> PortCause | None:
    """A weight decay, say, may move the weights by less than rounding in each step, and far in a whole training."""
    step = evidence.step
    own, ref = _rules(step.own), _rules(step.ref)
    moved = dict.fromkeys(name for update in step.own.updates for name in update.gradients if name in ref)
    for name in moved:
        ours, theirs = own[name], ref[name]
        is_set_alike = (ours.decay, ours.decoupled, ours.settings) == (theirs.decay, theirs.decoupled, theirs.settings)
        # Another class may hold the same settings under other keys, as an engine's own Adam does.
        if is_set_alike or ours.optimizer != theirs.optimizer or step.rate_undoes_gradient:
            continue
        settings, fix = rules.other_settings(ours, theirs, across=False)
        if settings:
            message = (
                f"The optimizers are set differently. For {name}, the port's against the reference's: "
                f"{'; '.join(settings)}. One update hides that in its rounding, but it adds up."
            )
            return PortCause(Stage.UPDATE, message, fix, ours.built, theirs.built, ours.optimizer)
    return None


def skipped(evidence: Lines) -> PortCause | None:
    own, ref = (any(update.skipped for update in side.updates) for side in (evidence.step.own, evidence.step.ref))
    if own == ref:
        return None
    side = "port" if own else "reference"
    return PortCause(
        Stage.BACKWARD,
        f"The {side}'s gradients overflow, even at a low scale, and its gradient scaler skips this update.",
        "find the op that overflows with samerun watch, and compute it in float32",
        evidence.line(Line.AUTOCAST, Line.STEP),
        evidence.ref_line(Line.STEP),
    )


def rate(evidence: Evidence, name: str) -> PortCause:
    step = evidence.step
    ref = _rules(step.ref)[name]
    own = max(
        (update.rules[name] for update in step.own.updates if name in update.rules),
        key=lambda each: abs(each.rate - ref.rate),
    )
    message = f"The learning rate of {name} is {own.rate:.6g} in the port, and {ref.rate:.6g} in the reference."
    fix, site, ref_site = "give the optimizer the reference's rate", own.built, ref.built
    if len({update.rules[name].rate for update in step.own.updates if name in update.rules}) > 1:
        message += " It differs between the ranks."
    if (
        own.schedule is not None
        and ref.schedule is not None
        and (step.index or own.schedule.count or not own.rate * ref.rate)
    ):
        site, ref_site = own.schedule.built, ref.schedule.built
        fix = "count the schedule's warm-up and length in updates, not in micro-batches or in one rank's batches"
        if own.schedule.count != ref.schedule.count:
            message += (
                f" After {counted(step.index, 'update')}, its schedule has been stepped "
                f"{counted(own.schedule.count, 'time')}, and the reference's {ref.schedule.count}."
            )
            if own.schedule.count and ref.schedule.count:
                message += f" It runs {times(own.schedule.count / ref.schedule.count)} as fast."
            fix = "step the schedule as often as the reference does: once for each update, on every rank"
            site, ref_site = own.schedule.stepped or site, ref.schedule.stepped or ref_site
    elif own.schedule is None and (writes := evidence.writes("port", RATES, step.index)):
        site, fix = evidence.own(writes[-1]), "compute the rate from the number of updates, as the reference does"
    return PortCause(Stage.UPDATE, message, fix, site, ref_site, own.optimizer)


def new_weights(evidence: Lines, names: list[str]) -> PortCause:
    step = evidence.step
    own, ref = _rules(step.own), _rules(step.ref)
    if names[0] not in own:
        lost = sum(each.lost for each in step.weights.values())
        share = lost / sum(each.change for each in step.weights.values())
        return PortCause(
            Stage.UPDATE,
            f"The port keeps its weights in 16 bits, and rounding them loses {share:.0%} of the update.",
            "keep the weights in float32, and compute in 16 bits with autocast",
            next(iter(own.values())).built,
            next(iter(ref.values())).built,
        )
    ours, theirs = own[names[0]], ref[names[0]]
    settings, fix = rules.other_settings(ours, theirs, across=False)
    message = f"Given the same gradients, the optimizers move {listed(names)} differently."
    site = ours.built
    if settings:
        message += f" For {names[0]}, the port's against the reference's: {'; '.join(settings)}."
    elif ours.clipper or theirs.clipper:
        fix, site = "clip as the reference does, by the same norm and limit", ours.clipper_built or site
    elif resting := [
        name for name in names if (name in step.own.updates[0].gradients) != (name in step.ref.updates[0].gradients)
    ]:
        message += f" {resting[0]} has a gradient of zero on one side, and none on the other."
        fix, site = "clear the gradients as the reference does: to None, or to zero", evidence.line(Line.CLEAR) or site
    return PortCause(Stage.UPDATE, message, fix, site, theirs.built, ours.optimizer, names[0].rpartition(".")[0])


def state(evidence: Evidence, names: list[str]) -> PortCause:
    """What the step before has changed without an optimizer: running statistics, or an average of the weights."""
    step, name = evidence.step, names[0]
    # At first an average equals the weights, so that averaging before the first update changes nothing.
    index = (
        step.index if step.index == 1 and step.both_update and name not in step.own.first.buffers else step.index - 1
    )
    own, ref = evidence.writes("port", name, index), evidence.writes("ref", name, index)
    before = StepComparison(step.own.tape, step.ref.tape, step.index - 1)
    is_buffer, module = name in step.own.first.buffers, name.rpartition(".")[0]
    what = f"the running statistic{'s' if len(names) > 1 else ''} " if is_buffer else ""
    message = f"Outputs, gradients and updates agree, but the step leaves {what}{listed(names)} with other values."
    fix = "update them once for each update, from all its samples on all ranks"
    site, ref_site = evidence.own(own[-1]) if own else _built(step.own, name), innermost(ref[-1]) if ref else None
    if len(own) != len(ref):
        message += f" The port changes {name} {counted(len(own), 'time')} in a step, and the reference {len(ref)}."
        passes = before.own.first.passes
        if len(passes) == len(before.ref.first.passes) and len(own) > len(ref):
            fix = "update them only once; a checkpointed layer runs again in the backward pass"
        if own and passes and not is_buffer:
            site = evidence.in_loop(own[-1], passes[-1].stack)
    elif len(step.own.ranks) != len(step.ref.ranks):
        message += " They are taken from the samples of one rank."
    return PortCause(Stage.FORWARD if is_buffer else Stage.UPDATE, message, fix, site, ref_site, module=module)


def saved(evidence: Lines, names: list[str]) -> PortCause:
    return PortCause(
        Stage.SAVE,
        f"The trainings agree, but what they save holds other values of {listed(names)}.",
        "save the weights that the reference saves: the trained or the averaged ones, gathered from all ranks",
        evidence.line(Line.SAVE),
        evidence.ref_line(Line.SAVE),
    )


def other_length(evidence: Lines) -> PortCause:
    """One side has ended, and the other makes a further update."""
    step = evidence.step
    ended, name, other = (step.ref, "reference", "port") if step.own.updates else (step.own, "port", "reference")
    message = f"The {name} ends after {counted(step.index, 'update')}, and the {other} makes more."
    fix = "count the length of the training in updates, and keep the last, short batch on both sides or on neither"
    site = evidence.line(Line.TRAINING_LOADER, Line.LOADER, Line.STEP)
    if ended.first.passes:
        message += (
            f" Its last {counted(len(ended.first.passes), 'micro-batch', 'micro-batches')} never reached an update."
        )
        fix, site = "update after the last micro-batch too, although its group is short", evidence.line(Line.STEP)
    return PortCause(Stage.UPDATE, message, fix, site, evidence.ref_line(Line.STEP))
