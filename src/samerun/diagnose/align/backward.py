"""Why gradients differ where the loss agrees."""

from __future__ import annotations

import math
import re

from samerun.callsite import Site
from samerun.diagnose.align import known_differences
from samerun.diagnose.align.blame import PortCause, StepGraphs, listed, origin, users
from samerun.diagnose.align.matching import SideGraph
from samerun.findings import Stage
from samerun.record.align.outcome import Miss
from samerun.record.align.steps import AlignStep, Node, WeightRole

_NO_GRADIENT_ANYWAY = ("_like", "new_", "expand_as", "type_as", "view_as")


def _carried(graphs: StepGraphs) -> PortCause | None:
    step, ref = graphs.step, graphs.ref_step
    if step.carried == ref.carried:
        return None
    if step.carried:
        call = "optimizer.clear_grad()" if step.framework == "paddle" else "optimizer.zero_grad()"
        message = "The port adds this step's gradients to those of earlier steps, which the reference has cleared."
        site, fix = step.calls.get("clear") or step.calls.get("backward"), f"call `{call}` once for every update"
        return PortCause(Stage.BACKWARD, message, fix, site, ref.calls.get("clear") or ref.calls.get("backward"))
    message = "The reference adds this step's gradients to those of earlier steps, which the port has cleared."
    fix = "clear the gradients when the reference does; if it never does, the fault is the reference's"
    return PortCause(Stage.BACKWARD, message, fix, step.calls.get("clear"), ref.calls.get("backward"))


def frozen(graphs: StepGraphs, numbers: list[int]) -> PortCause | None:
    """Weights that only one side trains."""
    pairs = [(graphs.step.weights[number], graphs.partner(number)) for number in numbers]
    odd = [(ours, theirs) for ours, theirs in pairs if theirs is not None and ours.trainable != theirs.trainable]
    if not odd:
        return None
    (ours, theirs), names = odd[0], listed([ours.name for ours, _ in odd])
    site, ref_site = ours.frozen or origin(graphs.step, ours), theirs.frozen or origin(graphs.ref_step, theirs)
    if ours.trainable:
        how = "`stop_gradient = True`" if graphs.step.framework == "paddle" else "`requires_grad = False`"
        message, fix = f"The port trains {names}, which the reference has frozen.", f"set {how} on each parameter"
    else:
        message, fix = f"The port has frozen {names}, which the reference trains.", "let the same parameters learn"
    return PortCause(Stage.BACKWARD, message, fix, site, ref_site, module=ours.owner)


def _handwritten(graph: SideGraph) -> list[Node]:
    """The results of functions with a backward of their own: no gradient enters their ops, yet one reaches them."""
    wanted = {edge.node for node in graph.nodes.values() for edge in node.inputs if edge.live}
    unrecorded = (node for node in graph.nodes.values() if node.learned and not any(edge.live for edge in node.inputs))
    return [node for node in unrecorded if node.number in wanted and not node.uses and len(node.stack) > 1]


def _cuts(graph: SideGraph) -> list[tuple[Node, Node]]:
    """Where gradients are cut off: pairs of a tensor that needs a gradient and the op that passes none to it."""
    flowing: set[int] = set()
    trained = {number for number, weight in graph.step.weights.items() if weight.trainable}
    cuts, functions = [], {node.stack[:-1] for node in _handwritten(graph)}
    for node in graph.nodes.values():
        fed = [edge for edge in node.inputs if edge.node in flowing]
        if node.sketch.whole or any(word in node.op for word in _NO_GRADIENT_ANYWAY):
            continue
        if node.stack[:-1] in functions:
            flowing.add(node.number)
            continue
        if any(use.learning and use.weight in trained for use in node.uses) or any(edge.live for edge in fed):
            flowing.add(node.number)
        for edge in fed:
            if not edge.live:  # that an op cut its result shows only at the next op
                parent = graph.nodes[edge.node]
                cuts.append((parent, parent if parent.moves else node))
    return cuts


def _where_to_cut(graphs: StepGraphs, cutter: Node, equals: list[Node]) -> Node:
    """The port's op at which to stop the gradient, as `cutter` does in the reference.

    If the reference cuts on the line that uses the tensor, it is the op that uses it. Else it is the op that makes it.
    """
    after = graphs.ref.reach([cutter], lambda node: graphs.ref.consumers(node) if node.moves else [])
    takers = [node for node in after if not node.moves and node.site == cutter.site]
    return next((each for node in takers for each in graphs.ref.equals(node)), equals[0])


def _cut(graphs: StepGraphs) -> PortCause | None:
    own, ref = _cuts(graphs.port), _cuts(graphs.ref)

    def alone(
        graph: SideGraph, cuts: list[tuple[Node, Node]], others: list[tuple[Node, Node]]
    ) -> list[tuple[Node, Node]]:
        cut_there = {tensor.number for tensor, _ in others}
        return [cut for cut in cuts if not any(each.number in cut_there for each in graph.equals(cut[0]))]

    for tensor, cutter in alone(graphs.port, own, ref):
        fix = "keep this tensor in the graph: no detach, no_grad, stop_gradient or trip through numpy"
        return PortCause(
            Stage.BACKWARD,
            "The port cuts the gradient here. The values go on unchanged, but what computed them learns nothing.",
            known_differences.advice("to-tensor", "to_tensor" in cutter.op, fix),
            cutter.site,
            next((each.site for each in reversed(graphs.port.equals(tensor))), None),
            cutter.op or None,
            cutter.module,
        )
    for tensor, cutter in alone(graphs.ref, ref, own):
        if equals := graphs.ref.equals(tensor):
            place = _where_to_cut(graphs, cutter, equals)
            message = "The reference cuts the gradient at this tensor, and the port lets it through."
            fix = "detach it, as the reference does"
            return PortCause(Stage.BACKWARD, message, fix, place.site, cutter.site, place.op or None, place.module)
    return None


def _own_call(step: AlignStep, node: Node) -> Site | None:
    """The outermost line of the node's stack that is not shared by all ops that use a weight."""
    stacks = [each.stack for each in step.nodes.values() if each.uses]
    lines = enumerate(node.stack)
    return next(
        (site for depth, site in lines if any(each[depth : depth + 1] != (site,) for each in stacks)), node.site
    )


def _unrecorded(graphs: StepGraphs, numbers: list[int]) -> PortCause | None:
    """A layer that one side calls under `no_grad`."""
    for number in numbers:
        partner = graphs.partner(number)
        own, ref = users(graphs.step, number), users(graphs.ref_step, partner.number) if partner else []
        idle, ref_idle = ([node for node in nodes if not node.uses[0].learning] for nodes in (own, ref))
        if own and ref and bool(idle) != bool(ref_idle):
            theirs = (ref_idle or ref)[0]
            ours = (idle or [node for node in own if node in graphs.ref.equals(theirs)] or own)[0]
            side, other = ("port", "reference") if idle else ("reference", "port")
            message = f"The {side} runs this without recording gradients, and the {other} records them."
            fix = "put the same part of the step under `no_grad` as the reference does"
            sites = _own_call(graphs.step, ours), _own_call(graphs.ref_step, theirs)
            return PortCause(Stage.BACKWARD, message, fix, *sites, ours.op, ours.module)
    return None


def evident(graphs: StepGraphs, misses: list[Miss]) -> PortCause | None:
    """A cause that the paths of the gradients show, whatever their values."""
    numbers = [miss.weight for miss in misses if miss.weight is not None]
    return _carried(graphs) or frozen(graphs, numbers) or _unrecorded(graphs, numbers) or _cut(graphs)


def cause(graphs: StepGraphs, misses: list[Miss]) -> PortCause:
    step, ref = graphs.step, graphs.ref_step
    numbers = [miss.weight for miss in misses if miss.weight is not None]
    if not any(users(step, number) for number in numbers):
        message, fix = "The gradients differ, and not through the loss.", "set them as the reference does"
        return PortCause(Stage.BACKWARD, message, fix, step.calls.get("step"), ref.calls.get("step"))
    ratio = misses[0].ratio
    if (
        ratio
        and len(misses) > 1
        and all(miss.ratio and math.isclose(miss.ratio, ratio, rel_tol=1e-2) for miss in misses)
    ):
        message = (
            f"The gradients of {listed([miss.measure.name for miss in misses])} are {ratio:.4g} times the reference's."
        )
    else:
        message = f"The loss agrees, but the gradients of {listed([miss.measure.name for miss in misses])} do not."
    last = max((node for number in numbers for node in users(step, number)), key=lambda node: node.number)
    weight = step.weights[next(use.weight for use in last.uses if use.weight in numbers)]
    partner = graphs.partner(weight.number)
    if last.uses[0].role is WeightRole.TABLE and len(misses) <= sum(
        use.role is WeightRole.TABLE for n in step.nodes.values() for use in n.uses
    ):
        fix = "give the table the reference's `padding_idx`, whose row gets no gradient"
        return PortCause(
            Stage.BACKWARD, message, fix, origin(step, weight), origin(ref, partner), last.op, weight.owner
        )
    # Between this layer and the next, whose gradient agrees, some op has a derivative of its own.
    between = graphs.port.reach([last], lambda node: [each for each in graphs.port.consumers(node) if not each.uses])
    if custom := next((node for node in _handwritten(graphs.port) if node in between), None):
        theirs = next(iter(_handwritten(graphs.ref) or graphs.port.equals(custom)), None)
        fix = "make this function's `backward` compute what the reference's does"
        return PortCause(Stage.BACKWARD, message, fix, custom.stack[-2], theirs.site if theirs else None)
    if maximum := next((node for node in between if re.search(r"\.a?(max|min)$", node.op)), None):
        fix = known_differences.advice(
            "ties", graphs.across, "take the maximum as the reference does; equal values may share it"
        )
        theirs = next(iter(graphs.port.equals(maximum)), None)
        return PortCause(Stage.BACKWARD, message, fix, maximum.site, theirs.site if theirs else None, maximum.op)
    suspect = next((node for node in between if not node.op), None) or next(
        (node for node in between[1:] if not node.moves and not graphs.port.agrees(node)), last
    )
    theirs = next(iter(graphs.port.equals(suspect)), None)
    return PortCause(
        Stage.BACKWARD,
        f"{message} The last layer that is touched is {weight.owner or weight.name}.",
        "look at what follows that layer for a custom backward, a hook or a clamp",
        suspect.site,
        theirs.site if theirs else origin(ref, partner),
        suspect.op or None,
        suspect.module,
    )
