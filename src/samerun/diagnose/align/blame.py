"""The step at which the two sides parted, and how its cause becomes a finding."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from samerun.callsite import Site
from samerun.diagnose.align.matching import SideGraph
from samerun.diagnose.quoting import quote
from samerun.findings import Finding, Kind, Stage
from samerun.record.align.measures import Measure
from samerun.record.align.outcome import Outcome
from samerun.record.align.sketches import SAME
from samerun.record.align.steps import AlignStep, Node, Weight

_SUBJECTS = {
    "batch": "the {}",
    "output": "the output of {}",
    "statistic": "the running statistic {}",
    "loss": "the {}",
    "sample": "a sample's {}",
    "evaluation": "an evaluated sample's {}",
    "weight": "the weight of a {} in the loss",
    "state": "the value of {}",
    "saved": "the saved {}",
    "clipping": "the gradient before clipping",
    "gradient": "the gradient of {}",
    "rate": "the learning rate of {}",
    "update": "the update of {}",
}


@dataclass(frozen=True)
class PortCause:
    stage: Stage
    message: str
    fix: str
    site: Site | None
    ref_site: Site | None
    op: str | None = None
    module: str | None = None
    details: tuple[str, ...] = ()


class StepGraphs:
    """Both sides' graphs of one step."""

    def __init__(self, outcome: Outcome, near: float = SAME) -> None:
        assert outcome.step is not None and outcome.ref_step is not None
        self.outcome, self.step = outcome, outcome.step
        nodes = dict(outcome.ref_step.nodes)
        for node in self.step.nodes.values():  # only the port was compared layer by layer
            if node.counterpart in nodes:
                theirs = nodes[node.counterpart]
                nodes[theirs.number] = replace(theirs, counterpart=node.number, differs=node.differs or theirs.differs)
        self.ref_step = replace(outcome.ref_step, nodes=nodes)
        self.port, self.ref = SideGraph(self.step, self.ref_step, near), SideGraph(self.ref_step, self.step, near)
        self.across = self.step.framework != self.ref_step.framework

    def partner(self, number: int) -> Weight | None:
        """The reference's weight for one of the port's."""
        pieces = self.outcome.pieces.get(number)
        return self.ref_step.weights.get(pieces[0].ref) if pieces else None


def users(step: AlignStep, number: int) -> list[Node]:
    """The ops that use a weight."""
    return [node for node in step.nodes.values() if any(use.weight == number for use in node.uses)]


def origin(step: AlignStep, weight: Weight | None) -> Site | None:
    """The line that builds a weight's layer, or else the first that uses it."""
    if weight is None:
        return None
    return weight.built or next((node.site for node in users(step, weight.number)), None)


def listed(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def subject(measure: Measure) -> str:
    return _SUBJECTS[measure.what].format(measure.name)


def size(measure: Measure) -> str:
    if math.isinf(measure.error):
        return f"{subject(measure)} has another shape, or is NaN or infinite on one side only"
    if not measure.tolerance:
        return f"{subject(measure)} is off by {measure.error:.3g}, and should be equal"
    times = f", {measure.excess:,.0f} times" if 2 <= measure.excess < math.inf else ", against"
    return f"{subject(measure)} is off by {measure.error:.3g}{times} the tolerance of {measure.tolerance:.2g}"


def finding(cause: PortCause, step: int | None, measures: list[Measure], kind: Kind) -> Finding:
    theirs = quote(cause.ref_site)
    return Finding(
        kind,
        cause.message,
        cause.fix,
        confirmed=True,
        evidence="measured: " + ("; ".join(map(size, measures)) or "its gradient lies above rounding"),
        step=step,
        stage=cause.stage,
        op=cause.op,
        module=cause.module or None,
        **quote(cause.site),
        details=cause.details,
        ref_file=theirs["file"],
        ref_line=theirs["line"],
        ref_code=theirs["code"],
    )
