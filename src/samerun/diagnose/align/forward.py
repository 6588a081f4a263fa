"""Why two forward passes part, and the line to blame for it."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from samerun.callsite import Site
from samerun.diagnose.align import known_differences
from samerun.diagnose.align.blame import PortCause, StepGraphs, origin, users
from samerun.diagnose.align.inputs import in_batch, in_mask
from samerun.diagnose.align.matching import SideGraph
from samerun.diagnose.align.split import NEARBY, Split, maker, masks_of, sides, source, statement_of, within_layer
from samerun.findings import Stage
from samerun.record.align.outcome import Miss
from samerun.record.align.sketches import SAME
from samerun.record.align.steps import Node

_HINTS = {
    r"gelu": "use the same activation; GELU has an exact form and a tanh form, which lie up to 5e-4 apart",
    r"\.\w*(layer|batch|group|instance)_norm": "give the normalisation the reference's epsilon and axes",
    r"entropy|_loss|loss\(": "give the loss the reference's reduction, weights, smoothing and ignored label",
    r"\.(mean|sum|a?max)\b": "reduce over the same axis and positions, leaving out padding if the reference does",
    r"\.\w*(conv|pool)": "give it the reference's kind, kernel, stride, padding and dilation",
}
_KINDS = {
    "cross entropy": r"log_softmax|cross_entropy_with_softmax",
    "softmax": r"softmax",
    "product": r"^(b?mm|mv|matmul|linear)",
    "scaling": r"^(mul|div|truediv|scale)",
    "joining": r"cat$",
    "pooling": r"pool",
    "squares": r"mse_loss|^sub",
}


def _words(nodes: list[Node]) -> str:
    return " ".join(f"{node.op} {node.layer} {node.settings}" for node in nodes)


def _place(node: Node) -> Site | None:
    """The line to blame for an op. For a library's layer, that is the line that built the layer."""
    return node.built or node.site


def _broadcast(graph: SideGraph, op: Node) -> bool:
    shapes = [maker(graph, each).sketch for each in graph.inputs(op)]
    return len(shapes) == 2 and 1 < shapes[0].counts[0] == shapes[1].counts[0] < op.sketch.counts[0]


def _twice(graph: SideGraph, op: Node) -> str | None:
    """`softmax` or `sigmoid`, if `op` applies it and the next op applies it again."""
    for name in ("softmax", "sigmoid"):
        if name in op.op and "cross_entropy" not in op.op:
            for node in graph.reach([op], lambda each: graph.consumers(each) if each.moves or each is op else []):
                again = name in node.op or (name == "sigmoid" and "with_logits" in node.op)
                if node is not op and again and "log_softmax" not in op.op:
                    return name
    return None


def _reason(found: Split, miss: Miss | None) -> tuple[str, str] | None:
    """What the op does wrong, and the fix, where the graphs show it."""
    graphs, own, ref = found.graphs, found.own.op, found.ref.op
    statement = statement_of(found.own)
    for node in statement:
        if _broadcast(graphs.port, node) and not any(_broadcast(graphs.ref, each) for each in found.ref.wrong):
            shapes = " and ".join(str(list(maker(graphs.port, each).sketch.shape)) for each in graphs.port.inputs(node))
            return (
                f"{node.op} broadcasts {shapes} to {list(node.sketch.shape)}, so every row meets every other.",
                "give the two the same shape",
            )
    if (name := _twice(graphs.port, own)) and not _twice(graphs.ref, ref):
        return f"The port applies {name} here, and again in its loss.", f"hand the loss the logits, without {name}"
    words = _words(statement + statement_of(found.ref))
    if found.layer is None and re.search(r"cross_?entropy|nll_loss", words, re.IGNORECASE):
        ratio, every = miss and miss.ratio, [*graphs.step.nodes.values(), *graphs.ref_step.nodes.values()]
        labels = [node.sketch for node in every if node.sketch.whole and node.sketch.ranks and node.sketch.ranks[0] < 0]
        # The share of labels that are kept, or its inverse, is all that the losses differ by.
        kept = [min(ratio, 1 / ratio) * each.counts[0] for each in labels] if ratio and ratio > 0 else []
        if graphs.across and any(abs(each - round(each)) < 1e-5 * each and each > 1.5 for each in kept):
            return f"The port's loss is {ratio:.4g} times the reference's.", known_differences.TABLE[
                "ignore-index"
            ].advice()
        logits = [each.sketch.shape for each in graphs.port.inputs(own) if each.learned]
        if graphs.across and "softmax" in own.op and any(len(each) > 2 and each[1] == each[-1] for each in logits):
            return "The two losses take the classes along different axes.", known_differences.TABLE[
                "class-axis"
            ].advice()
    return None


def _hint(found: Split) -> str:
    own = statement_of(found.own)
    first = _words([found.own.op, found.ref.op])
    general = "compute it as the reference's line does"
    fix = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, first, re.IGNORECASE)), None)
    fix = fix or next((hint for pattern, hint in _HINTS.items() if re.search(pattern, _words(own), re.I)), general)
    alike = found.own.op.uses and found.ref.op.uses
    return known_differences.advice(
        known_differences.explaining(first if alike else _words([found.own.op])), found.graphs.across, fix
    )


def _kind(node: Node) -> str:
    """A name for what an op does, which is the same in torch and Paddle."""
    if node.uses:
        return f"weight {node.uses[0].role}"
    name = node.op.rpartition(".")[2].strip("_")
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), name)


def _left_out(found: Split) -> Node | None:
    """The reference's equivalent of the port's op, if the reference reaches it only after ops that the port lacks."""
    graphs, own, ref = found.graphs, found.own.op, found.ref.op

    def is_alike(node: Node) -> bool:
        if own.uses:
            partner = graphs.partner(own.uses[0].weight)
            return partner is not None and any(use.weight == partner.number for use in node.uses)
        return bool(masks_of(graphs.ref, node)) if masks_of(graphs.port, own) else _kind(node) == _kind(own)

    if is_alike(ref) or not any(each.learned for each in graphs.port.inputs(own)):
        return None
    later = [node for node in graphs.ref.reach([ref], graphs.ref.consumers)[1:] if not node.moves]
    return next(filter(is_alike, later[: NEARBY if own.uses else 2]), None)


def _where_missing(found: Split, later: Node) -> Site | None:
    """The port's line that lacks the reference's extra op.

    The extra op shares a line with the op before it or after it. The port's equivalent of that op gives the line.
    """
    graphs, own, ref = found.graphs, found.own.op, found.ref.op
    makers = [
        (maker(graphs.port, ours), maker(graphs.ref, theirs))
        for ours in graphs.port.inputs(own)
        for theirs in graphs.ref.inputs(ref)
        if ours.learned and any(each.number == theirs.number for each in graphs.port.equals(ours))
    ]
    for ours, theirs in [*sorted(makers, key=lambda pair: -pair[0].number), (own, later)]:
        above = len(theirs.stack) - len(ref.stack)
        if theirs.stack[: len(ref.stack)] == ref.stack and above < len(ours.stack):
            return ours.built if ours.enclosed and ref.enclosed and not above else ours.stack[-1 - above]
    return own.built if own.enclosed else own.site


def _given_otherwise(found: Split) -> bool:
    """The layer is handed another tensor than the reference's, so the call is at fault and not the layer."""
    graphs, own = found.graphs, found.own.op
    if own.counterpart not in graphs.ref.nodes or not own.uses:
        return False
    ours, theirs = own.uses[0].given, graphs.ref.nodes[own.counterpart].uses[0].given
    within = any((each.module, each.layer) == (own.module, own.layer) for each in graphs.port.differing(own))
    return bool(ours and theirs and not within and ours.distance(theirs) > 10 * SAME)


def cause(found: Split, miss: Miss | None) -> PortCause:
    if special := in_mask(found) or in_batch(found):
        return special
    own, ref = found.own.op, found.ref.op
    site, ref_site = (
        (own.site, ref.site) if _given_otherwise(found) and not own.enclosed else (_place(own), _place(ref))
    )
    message, fix = "Up to here the two agree, and from here they compute other values.", _hint(found)
    outside = [each for each in found.own.constants if not own.layer or each.layer != own.layer or not each.op]
    if reason := _reason(found, miss):
        message, fix = reason
    elif outside and (own.uses or found.ref.constants):
        message = f"{own.op} is given a constant that the reference does not have: {outside[-1].sketch.describe()}."
        fix = "build these positions, indices or weights as the reference does"
        site, ref_site = source(found.own), source(found.ref) or ref.site
    elif later := _left_out(found):
        message = (
            f"The reference applies {within_layer(ref)} before {own.module if own.layer and own.module else own.op}"
        )
        message, fix = f"{message}, and the port does not.", "take the same steps as the reference, in the same order"
        site = _where_missing(found, later)
    elif "norm" in own.op and bool(own.momentum) != bool(ref.momentum):
        modes = ("training", "evaluation") if own.momentum else ("evaluation", "training")
        message = "The port runs this layer in {} mode, and the reference in {} mode.".format(*modes)
        fix = "call `train()` and `eval()` where the reference does; an evaluation leaves the model in its mode"
    elif miss is not None and miss.ratio and found.layer is None:
        message += f" The port's loss is {miss.ratio:.4g} times the reference's."
    return PortCause(Stage.FORWARD, message, fix, site, ref_site, own.op or None, own.module, sides(own, ref))


def statistic(graphs: StepGraphs, miss: Miss) -> PortCause:
    if miss.weight is None:
        message = f"The models keep state beside their weights, and {miss.measure.name} has moved differently."
        own_call, ref_call = (
            next((node.site for node in reversed(step.nodes.values()) if node.module is not None), None)
            for step in (graphs.step, graphs.ref_step)
        )
        return PortCause(Stage.FORWARD, message, "update that buffer as the reference does", own_call, ref_call)
    weight, partner = graphs.step.weights[miss.weight], graphs.partner(miss.weight)
    own, ref = users(graphs.step, weight.number), users(graphs.ref_step, partner.number) if partner else []
    cause = PortCause(
        Stage.FORWARD,
        f"The layer's outputs agree in training, but {weight.name} moves differently, so evaluation will differ.",
        "give the layer the reference's momentum, and call it in training mode as often",
        origin(graphs.step, weight),
        origin(graphs.ref_step, partner),
        own[0].op if own else None,
        weight.owner,
    )
    if not own or not ref or math.isclose(own[0].momentum, ref[0].momentum, rel_tol=1e-5):
        return cause
    shares = f" A batch counts for {own[0].momentum:.4g} in the port, and for {ref[0].momentum:.4g} in the reference."
    return replace(
        cause,
        message=cause.message + shares,
        fix=known_differences.advice("batch-norm-momentum", graphs.across, cause.fix),
    )
