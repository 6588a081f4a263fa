"""Pair weights that are used alike, such as attention's three projections. Only later ops show which is which."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from samerun.diagnose.align.matching import SideGraph
from samerun.record.align.outcome import Ambiguity, Outcome

_MOST_TRIES = 7


def progress(outcome: Outcome) -> tuple[int, bool, int]:
    """Larger for a run that agreed with the reference for longer."""
    if not outcome.misses or outcome.step is None or outcome.ref_step is None:
        return outcome.steps, True, 1 << 62
    graph = SideGraph(outcome.step, outcome.ref_step)
    return outcome.steps, outcome.misses[0].measure.what != "loss", sum(map(graph.agrees, graph.nodes.values()))


def _proved_right(graph: SideGraph, ambiguity: Ambiguity) -> bool:
    """Whether the choice proved right: the weight's result met another learned tensor or layer, and still agrees."""
    users = [node for node in graph.nodes.values() if any(use.weight == ambiguity.weight for use in node.uses)]
    for node in graph.reach(users, graph.consumers):
        learned = sum(each.learned for each in graph.inputs(node))
        mixes = learned > 1 or any(use.after is None for use in node.uses)
        if mixes and not node.moves and node not in users and graph.agrees(node):
            return True
    return False


def in_doubt(outcome: Outcome, keys: set[str]) -> bool:
    if outcome.step is None or outcome.ref_step is None or not outcome.misses:
        return False
    graph = SideGraph(outcome.step, outcome.ref_step)
    return not all(_proved_right(graph, ambiguity) for ambiguity in outcome.ambiguities if ambiguity.key in keys)


def alternatives(outcome: Outcome, choices: dict[str, int], tried: set[str]) -> Iterator[dict[str, int]]:
    """Other choices for the first group of weights that is in doubt and has not been `tried`."""
    if outcome.step is None or outcome.ref_step is None or not outcome.misses:
        return
    graph, groups = SideGraph(outcome.step, outcome.ref_step), defaultdict[int, list[Ambiguity]](list)
    if outcome.misses[0].measure.what != "loss" and not any(node.differs for node in graph.nodes.values()):
        return
    for ambiguity in outcome.ambiguities:
        groups[ambiguity.group].append(ambiguity)
    for ambiguities in groups.values():
        options = {ambiguity.key: ambiguity.options for ambiguity in ambiguities if ambiguity.options > 1}
        doubtful = [ambiguity for ambiguity in ambiguities if not _proved_right(graph, ambiguity)]
        # The last choice of a group follows from the others. After a layer that differs, no choice can prove right.
        if not options or tried.issuperset(options) or len(doubtful) < min(2, len(ambiguities)):
            continue
        first = next(
            (node for node in graph.nodes.values() if node.uses and node.uses[0].weight == ambiguities[0].weight), None
        )
        if first is None or not all(map(graph.agrees, graph.inputs(first))):
            continue
        tried.update(options)
        others = (dict(zip(options, picks, strict=True)) for picks in itertools.product(*map(range, options.values())))
        for other in itertools.islice(others, 1, _MOST_TRIES + 1):
            yield choices | other
        return
