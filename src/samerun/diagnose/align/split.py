"""Find the op at which two forward passes part."""

from __future__ import annotations

import math
from dataclasses import dataclass

from samerun.callsite import Site
from samerun.diagnose.align.blame import StepGraphs
from samerun.diagnose.align.matching import Divergence, SideGraph
from samerun.record.align.measures import Measure
from samerun.record.align.outcome import Outcome
from samerun.record.align.sketches import SAME
from samerun.record.align.steps import Node

_SLIGHT = 1e-2
"""If a layer's error is below this, later tensors may look equal, so the search starts from that layer."""
_FINEST = 5e-7
NEARBY = 6
"""How many ops further on to look for the same op on the other side."""


@dataclass
class Split:
    """The first op on each side whose result the other side lacks."""

    graphs: StepGraphs
    own: Divergence
    ref: Divergence
    layer: Node | None
    """The first differing layer after that op."""

    def measures(self) -> list[Measure]:
        first = self.layer and self.layer.measure
        return [first] if first else []


def _losses(graph: SideGraph) -> list[Node]:
    losses = [graph.nodes[number] for number in graph.step.losses]
    return [each for each in losses if not graph.agrees(each)] or losses


def first_layer(outcome: Outcome) -> Node | None:
    """The first layer on the way to the loss whose output differs."""
    graphs = StepGraphs(outcome)
    nodes = graphs.port.reach([graphs.port.nodes[number] for number in graphs.step.losses], graphs.port.inputs)
    return next((node for node in nodes if node.differs and node.counterpart in graphs.ref.nodes), None)


def split(outcome: Outcome) -> Split | None:
    layer = first_layer(outcome)
    loss = next((miss.measure for miss in outcome.misses if miss.measure.what == "loss"), None)
    error = (layer.error or 0.0) if layer else loss.error / (loss.scale or 1.0) if loss else math.inf
    graphs = StepGraphs(outcome, min(max(error / 10, _FINEST), SAME))
    if not graphs.step.losses or not graphs.ref_step.losses:
        return None
    if layer is not None and layer.counterpart is not None and (error < _SLIGHT or loss is None):
        targets, ref_targets = [layer], [graphs.ref.nodes[layer.counterpart]]
    else:
        targets, ref_targets = _losses(graphs.port), _losses(graphs.ref)
    own = graphs.port.divergence(targets)
    shared = {each.number for node in graphs.port.inputs(own.op) if node.learned for each in graphs.port.equals(node)}
    ref = graphs.ref.divergence(ref_targets, shared)
    return Split(graphs, own, ref, next((node for node in own.wrong if node.differs), None))


def _name(node: Node) -> str:
    return f"{node.op}({node.settings})" if node.settings and not node.layer else node.op or "a tensor"


def within_layer(node: Node) -> str:
    return _name(node) + (f" in {node.layer}" if node.layer else "")


def statement_of(divergence: Divergence) -> list[Node]:
    """The differing ops of the same line and layer as the first."""
    op = divergence.op
    return [node for node in divergence.wrong if node.learned and (node.site, node.module) == (op.site, op.module)]


def sides(own: Node, ref: Node) -> tuple[str, ...]:
    return (
        f"port:      {within_layer(own)}: {own.sketch.describe()}",
        f"reference: {within_layer(ref)}: {ref.sketch.describe()}",
    )


def masks_of(graph: SideGraph, op: Node) -> list[Node]:
    """The constants with which an op hides positions from a softmax."""
    return [each for each in graph.inputs(op) if not each.learned and (op.sketch.counts[1] or each.sketch.counts[1])]


def maker(graph: SideGraph, node: Node) -> Node:
    """The op that computed the node's values, skipping ops that only move values, such as a reshape."""
    while node.moves and len(inputs := graph.inputs(node)) == 1:
        node = inputs[0]
    return node


def source(divergence: Divergence) -> Site | None:
    """The line of the first constant that the other side lacks. An `arange` counts last: it only builds others."""
    telling = [node for node in divergence.constants if "arange" not in node.op] or divergence.constants
    return next((node.site for node in sorted(telling, key=lambda node: not node.op or node.moves)), None)
