"""Forward passes that part because an op is given another batch or another mask."""

from __future__ import annotations

import math

from samerun.callsite import Site
from samerun.diagnose.align import known
from samerun.diagnose.align.blame import Cause, Scene
from samerun.diagnose.align.matching import Graph, Parting
from samerun.diagnose.align.split import NEARBY, Split, maker, masks_of, sides, source, statement_of
from samerun.findings import Stage
from samerun.record.align.steps import Node


def _batch_tensor(graph: Graph, parting: Parting) -> Node | None:
    """The first tensor of the batch that differs. One that the script computes, such as a mask, does not count."""
    for node in parting.wrong:
        if node.entered and not node.learned:
            first = graph.reach([node], graph.differing)[0]
            if not graph.inputs(first) or (node.moves and first.moves):
                return node
    return None


def _is_index(*nodes: Node) -> bool:
    return all(node.sketch.whole and node.sketch.scale > 1 for node in nodes)


def _passes_for_batch(scene: Scene, node: Node) -> bool:
    """Whether the port's node holds indices, and the reference's batch has a tensor of as many values."""
    return _is_index(node) and any(
        each.entered and each.sketch.counts == node.sketch.counts for each in scene.ref.nodes.values()
    )


def _entry(graph: Graph, node: Node) -> Site | None:
    first = graph.reach([node], graph.differing)[0]
    return first.site if first.op else node.entered or node.site


def in_batch(found: Split) -> Cause | None:
    scene, op = found.scene, found.own.op
    own, theirs = _batch_tensor(scene.port, found.own), _batch_tensor(scene.ref, found.ref)
    if own not in found.own.constants:
        own = next((node for node in found.own.constants if node.entered), None) if op.uses else None
    if own is None and theirs is not None and not op.uses:  # it may pass one tensor of the batch in place of another
        given = (node for each in statement_of(found.own) for node in scene.port.inputs(each) if not node.learned)
        alike = (node for node in given if node.sketch.counts == theirs.sketch.counts and _is_index(node, theirs))
        own = next((node for node in alike if maker(scene.port, node).entered or node.entered), None)
    if own is None or (theirs is None and not op.uses and not _passes_for_batch(scene, own)):
        return None
    theirs = theirs or next((node for node in found.ref.constants if node.entered), None)
    details = (f"port:      {own.sketch.describe()}", *([f"reference: {theirs.sketch.describe()}"] if theirs else []))
    resized = theirs is not None and own.sketch.shape[:1] != theirs.sketch.shape[:1]
    fix = "use the reference's batch size, and drop or keep an epoch's last batch as it does"
    return Cause(
        Stage.DATA,
        "The port's batch holds other values than the reference's.",
        fix if resized else "prepare the data as the reference does: the same scaling, layout, padding and labels",
        _entry(scene.port, own),
        _entry(scene.ref, theirs) if theirs else None,
        details=details,
    )


def _before_softmax(graph: Graph, op: Node) -> list[Node]:
    """`op` and the few ops after it, up to the next softmax or weight."""
    chain = [op]
    while len(chain) < NEARBY and len(onwards := graph.consumers(chain[-1])) == 1:
        if onwards[0].uses or "softmax" in chain[-1].op:
            break
        chain.append(onwards[0])
    return chain


def in_mask(found: Split) -> Cause | None:
    scene, own, ref = found.scene, found.own.op, found.ref.op
    ours, theirs = masks_of(scene.port, own), masks_of(scene.ref, ref)
    if not ours and not theirs:
        return None
    for graph, op, masks in ((scene.port, own, ours), (scene.ref, ref, theirs)):
        if not masks and any(masks_of(graph, node) for node in _before_softmax(graph, op)):
            return None  # it has a mask too, and the two have parted before it
    shares = [node.sketch.counts[1] / node.sketch.counts[0] for node in (own, ref)]
    message = f"The masks differ: the port hides {shares[0]:.0%} of these values, and the reference {shares[1]:.0%}."
    if shares[0] == shares[1]:
        message = "The port's mask hides other positions than the reference's, or adds other values."
    fix = "hide the positions that the reference hides; a mask of numbers is added, so it needs 0 and a large negative"
    inverted = math.isclose(sum(shares), 1)
    return Cause(
        Stage.FORWARD,
        message,
        known.advice("attention-mask", scene.across and inverted, fix),
        source(found.own) or own.site,
        source(found.ref) or ref.site,
        own.op,
        own.module,
        sides(own, ref),
    )
