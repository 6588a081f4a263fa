"""Forward passes that part because an op is given another batch or another mask."""

from __future__ import annotations

import math

from samerun.callsite import Site
from samerun.diagnose.align import known_differences
from samerun.diagnose.align.blame import PortCause, StepGraphs
from samerun.diagnose.align.matching import Divergence, SideGraph
from samerun.diagnose.align.split import NEARBY, Split, maker, masks_of, sides, source, statement_of
from samerun.findings import Stage
from samerun.record.align.steps import Node


def _batch_tensor(graph: SideGraph, divergence: Divergence) -> Node | None:
    """The first tensor of the batch that differs. One that the script computes, such as a mask, does not count."""
    for node in divergence.wrong:
        if node.entered and not node.learned:
            first = graph.reach([node], graph.differing)[0]
            if not graph.inputs(first) or (node.moves and first.moves):
                return node
    return None


def _is_index(*nodes: Node) -> bool:
    return all(node.sketch.whole and node.sketch.scale > 1 for node in nodes)


def _passes_for_batch(graphs: StepGraphs, node: Node) -> bool:
    """Whether the port's node holds indices, and the reference's batch has a tensor of as many values."""
    return _is_index(node) and any(
        each.entered and each.sketch.counts == node.sketch.counts for each in graphs.ref.nodes.values()
    )


def _entry(graph: SideGraph, node: Node) -> Site | None:
    first = graph.reach([node], graph.differing)[0]
    return first.site if first.op else node.entered or node.site


def in_batch(found: Split) -> PortCause | None:
    graphs, op = found.graphs, found.own.op
    own, theirs = _batch_tensor(graphs.port, found.own), _batch_tensor(graphs.ref, found.ref)
    if own not in found.own.constants:
        own = next((node for node in found.own.constants if node.entered), None) if op.uses else None
    if own is None and theirs is not None and not op.uses:  # the port may pass the wrong tensor of the batch
        given = (node for each in statement_of(found.own) for node in graphs.port.inputs(each) if not node.learned)
        alike = (node for node in given if node.sketch.counts == theirs.sketch.counts and _is_index(node, theirs))
        own = next((node for node in alike if maker(graphs.port, node).entered or node.entered), None)
    if own is None or (theirs is None and not op.uses and not _passes_for_batch(graphs, own)):
        return None
    theirs = theirs or next((node for node in found.ref.constants if node.entered), None)
    details = (f"port:      {own.sketch.describe()}", *([f"reference: {theirs.sketch.describe()}"] if theirs else []))
    resized = theirs is not None and own.sketch.shape[:1] != theirs.sketch.shape[:1]
    fix = "use the reference's batch size, and drop or keep an epoch's last batch as it does"
    return PortCause(
        Stage.DATA,
        "The port's batch holds other values than the reference's.",
        fix if resized else "prepare the data as the reference does: the same scaling, layout, padding and labels",
        _entry(graphs.port, own),
        _entry(graphs.ref, theirs) if theirs else None,
        details=details,
    )


def _before_softmax(graph: SideGraph, op: Node) -> list[Node]:
    """`op` and the few ops after it, up to the next softmax or weight."""
    chain = [op]
    while len(chain) < NEARBY and len(onwards := graph.consumers(chain[-1])) == 1:
        if onwards[0].uses or "softmax" in chain[-1].op:
            break
        chain.append(onwards[0])
    return chain


def in_mask(found: Split) -> PortCause | None:
    graphs, own, ref = found.graphs, found.own.op, found.ref.op
    ours, theirs = masks_of(graphs.port, own), masks_of(graphs.ref, ref)
    if not ours and not theirs:
        return None
    for graph, op, masks in ((graphs.port, own, ours), (graphs.ref, ref, theirs)):
        if not masks and any(masks_of(graph, node) for node in _before_softmax(graph, op)):
            return None  # this side applies its mask later, so the difference is not in the masks
    shares = [node.sketch.counts[1] / node.sketch.counts[0] for node in (own, ref)]
    message = f"The masks differ: the port hides {shares[0]:.0%} of these values, and the reference {shares[1]:.0%}."
    if shares[0] == shares[1]:
        message = "The port's mask hides other positions than the reference's, or adds other values."
    fix = "hide the positions that the reference hides; a mask of numbers is added, so it needs 0 and a large negative"
    inverted = math.isclose(sum(shares), 1)
    return PortCause(
        Stage.FORWARD,
        message,
        known_differences.advice("attention-mask", graphs.across and inverted, fix),
        source(found.own) or own.site,
        source(found.ref) or ref.site,
        own.op,
        own.module,
        sides(own, ref),
    )
