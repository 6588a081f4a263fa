"""Parameters that one side has and the other lacks: a slip of the port, or another architecture."""

from __future__ import annotations

import math
from collections import defaultdict

from samerun.callsite import Site
from samerun.diagnose.align import known_differences
from samerun.diagnose.align.blame import PortCause, StepGraphs, listed, origin, users
from samerun.diagnose.align.split import Split
from samerun.findings import Stage
from samerun.record.align.sketches import squeezed
from samerun.record.align.steps import AlignStep, Node, Weight, WeightRole


def _roles(step: AlignStep, weight: Weight) -> set[WeightRole]:
    return {use.role for node in users(step, weight.number) for use in node.uses if use.weight == weight.number}


def _is_matrix(step: AlignStep, weight: Weight) -> bool:
    return bool(_roles(step, weight) & {WeightRole.MATRIX, WeightRole.KERNEL}) and len(squeezed(weight.shape)) > 0


def _described(weights: list[Weight]) -> str:
    return listed([f"{each.name} {list(each.shape)}" for each in weights], 12)


def _spare(step: AlignStep, theirs: Weight) -> Weight | None:
    """A parameter of the size of `theirs` that the script has built and never uses."""
    return next((each for each in step.idle if math.prod(each.shape) == math.prod(theirs.shape)), None)


def _are_built(weights: list[Weight], other: AlignStep) -> bool:
    """The other side has parameters enough for them, and only leaves them unused."""
    spare = (
        each for each in other.idle if len(each.shape) > 1 and any(set(each.shape) & set(w.shape) for w in weights)
    )
    return sum(math.prod(each.shape) for each in spare) >= sum(math.prod(each.shape) for each in weights)


def _tied_in_port(graphs: StepGraphs, theirs: Weight) -> Weight | None:
    for weight in graphs.step.weights.values():
        partner = graphs.partner(weight.number)
        if partner is None or sorted(weight.shape) != sorted(theirs.shape) or weight.statistic:
            continue
        if len(users(graphs.step, weight.number)) > len(users(graphs.ref_step, partner.number)):
            return weight
    return None


def _of_another_shape(graphs: StepGraphs, theirs: Weight) -> Weight | None:
    """The port's parameter that is used as `theirs` is, and was left unpaired only because of its size."""
    alike = [
        each
        for each in graphs.outcome.unpaired.values()
        if len(each.shape) == len(theirs.shape)
        and sorted(each.shape) != sorted(theirs.shape)
        and _roles(graphs.step, each) == _roles(graphs.ref_step, theirs)
    ]
    return next((each for each in alike if each.name == theirs.name), alike[0] if len(alike) == 1 else None)


def other_architecture(graphs: StepGraphs) -> str | None:
    outcome = graphs.outcome
    own = [each for each in outcome.unpaired.values() if _is_matrix(graphs.step, each)]
    ref = [each for each in outcome.ref_unpaired.values() if _is_matrix(graphs.ref_step, each)]
    ref = [each for each in ref if not _tied_in_port(graphs, each)]
    if outcome.pieces and not (own and ref) and _are_built(own, graphs.ref_step) and _are_built(ref, graphs.step):
        return None
    lists = [
        f"\n  only in the {side}: {_described(list(weights.values()))}"
        for side, weights in (("port", outcome.unpaired), ("reference", outcome.ref_unpaired))
        if weights
    ]
    problem = "the two have different architectures" if outcome.pieces else "no parameter of the port could be paired"
    return f"{problem}. Give both the same layers and sizes, or pair these in a --mapping file.{''.join(lists)}"


def untied(graphs: StepGraphs) -> PortCause | None:
    """The port has two weights for one of the reference's."""
    holders = defaultdict(list)
    for number, pieces in graphs.outcome.pieces.items():
        for piece in pieces if number in graphs.step.weights else ():
            holders[piece.ref, piece.ref_rows].append(graphs.step.weights[number])
    for (number, _), weights in holders.items():
        if len(weights) > 1 and any(each.trainable for each in weights):
            theirs = graphs.ref_step.weights[number]
            return PortCause(
                Stage.BACKWARD,
                f"The reference uses {theirs.name} in several places. The port has a parameter for each: "
                f"{listed([each.name for each in weights])}.",
                "share one parameter; a copy of its values is trained on its own",
                origin(graphs.step, weights[-1]),
                users(graphs.ref_step, number)[-1].site,
                module=weights[-1].owner,
            )
    return None


def _place_for(graphs: StepGraphs, node: Node, found: Split | None) -> Site | None:
    """The port's line that should have used what the reference's op uses."""
    partners = {piece.ref: number for number, pieces in graphs.outcome.pieces.items() for piece in pieces}
    use = next(use for use in node.uses if use.weight in graphs.outcome.ref_unpaired)
    is_bias = use.role is WeightRole.SHIFT and len(graphs.ref_step.weights[use.weight].shape) == 1
    if use.after and is_bias and partners.get(use.after[0]) in graphs.step.weights:
        return origin(graphs.step, graphs.step.weights[partners[use.after[0]]])
    if found is None:
        return graphs.step.calls.get("backward")
    own = found.own.op
    if "norm" in node.op and "norm" in own.op:
        return own.built or own.site
    # Its result joins the others on the line that uses them.
    beside = [each for each in graphs.ref.nodes.values() if each.site == node.site and each.learned and not each.moves]
    equals = [equal for each in beside for equal in graphs.ref.equals(each)[:1]]
    return equals[-1].site if equals else own.built if own.enclosed else own.site


def cause(graphs: StepGraphs, found: Split | None) -> PortCause | None:
    """The cause, if one side has a parameter that the other lacks.

    `found` is where the values first differ. If that is before the parameter's use, the parameter is not blamed.
    """
    outcome, step, ref = graphs.outcome, graphs.step, graphs.ref_step
    own_op, ref_op = (found.own.op, found.ref.op) if found else (None, None)

    def is_first(node: Node, op: Node | None) -> bool:
        return op is None or step.index > 0 or node.number <= op.number or node.site == op.site

    for theirs in outcome.ref_unpaired.values():
        if (nodes := users(ref, theirs.number)) and is_first(nodes[0], ref_op):
            if not _spare(step, theirs) and (resized := _of_another_shape(graphs, theirs)):
                message = f"The port has {_described([resized])} where the reference has {_described([theirs])}."
                fix, site = "build it with the reference's sizes", origin(step, resized)
                return PortCause(Stage.FORWARD, message, fix, site, origin(ref, theirs), module=resized.owner)
            names = _described([each for each in outcome.ref_unpaired.values() if each.owner == theirs.owner])
            message, fix = f"The reference trains {names}, and the port has nothing in its place.", "add it to the port"
            if spare := _spare(step, theirs):
                message += f" The port holds {spare.name}, of that size, but never uses it."
                fix = "use it as the reference does"
            elif tied := _tied_in_port(graphs, theirs):
                message += f" The port uses {tied.name} more often than the reference does."
                fix = "give each use a parameter of its own"
            fix = known_differences.advice("instance-norm", graphs.across and "Instance" in nodes[0].layer, fix)
            site = _place_for(graphs, nodes[0], found)
            return PortCause(Stage.FORWARD, message, fix, site, origin(ref, theirs), module=theirs.owner)
    for ours in outcome.unpaired.values():
        if (nodes := users(step, ours.number)) and is_first(nodes[0], own_op):
            names = _described([each for each in outcome.unpaired.values() if each.owner == ours.owner])
            fix = known_differences.advice(
                "instance-norm", graphs.across and "instance" in nodes[0].op, "take it out of the port"
            )
            theirs_node = ref_op if (other := nodes[0].counterpart) is None else ref.nodes.get(other)
            ref_site = (theirs_node.built or theirs_node.site) if theirs_node else None
            message, site = f"The port trains {names}, and the reference has nothing in its place.", origin(step, ours)
            if spare := _spare(ref, ours):
                message += f" The reference holds {spare.name}, of that size, but never uses it."
                fix, site = "leave it unused, as the reference does", nodes[0].site
            return PortCause(Stage.FORWARD, message, fix, site, ref_site, nodes[0].op, ours.owner)
    return None
