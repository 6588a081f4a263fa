"""The step at which the two sides parted, the traces of it, and the lines that may be blamed."""

from __future__ import annotations

import math
from functools import cached_property

from samerun.callsite import Site, Stack, place
from samerun.diagnose.align.by_sample.comparison import StepComparison
from samerun.diagnose.align.by_sample.first_op import Traced
from samerun.diagnose.align.by_sample.runs import SampleRuns
from samerun.diagnose.align.by_sample.samples import difference
from samerun.errors import SamerunError
from samerun.record.align.by_sample import Line, TracedOp
from samerun.record.align.sketches import Array, norm


class Undecided(SamerunError):
    """The sides differ in a way that may be no fault."""


class OtherModel(Undecided):
    """The weights of the two sides cannot be paired by their names."""


class OtherDraws(Undecided):
    def __init__(self, draw: TracedOp, *, can_be_shared: bool) -> None:
        self.site = innermost(draw.stack) if can_be_shared else None
        where = f" at {place(draw.stack[-1])}" if draw.stack else ""
        super().__init__(
            f"the two draw other random numbers for the same sample, by {draw.name}{where}. That may be no fault. To "
            "compare the rest, seed that draw by the sample, or turn it off on both sides."
        )


def innermost(stack: Stack | None) -> Site | None:
    return stack[-1] if stack else None


def branch(stack: Stack, other: Stack) -> Site | None:
    """The line at which a stack leaves another: the call, in the function that both run through."""
    return next((site for site, theirs in zip(stack, other, strict=False) if site != theirs), innermost(stack))


def times(factor: float) -> str:
    return f"{factor:.4g} times"


class Lines:
    """Chooses the line to blame from the stacks of a step."""

    def __init__(self, step: StepComparison, *, same_script: bool) -> None:
        self.step, self._same_script = step, same_script
        self._ref_files: set[str] = set()

    @cached_property
    def _files_of_models(self) -> set[str]:
        calls = [each.call for each in self.step.ref.calls]
        built = [site for call in calls if call.state for site in call.state.built.values() if site]
        stacks = [*(call.stack for call in calls), *(self.step.ref.first.lines.values() if self.step.ref else ())]
        return {site.file for site in (*built, *(site for stack in stacks for site in stack))}

    def own(self, stack: Stack | None) -> Site | None:
        """The port's own innermost line. What two scripts share, such as a model's code, is not where they differ."""
        shared = set() if self._same_script else self._files_of_models | self._ref_files
        return next((site for site in reversed(stack or ()) if site.file not in shared), innermost(stack))

    def of_op(self, op: TracedOp) -> Site | None:
        return self.own((*op.stack, op.built) if op.built else op.stack)

    def in_loop(self, stack: Stack, backward: Stack) -> Site | None:
        """Of the lines that lead to a misplaced call, the one that stands beside the backward pass."""
        site = branch(stack, backward)
        return self.own(stack[: stack.index(site) + 1]) if site is not None else None

    @property
    def backward(self) -> Site | None:
        passes = self.step.own.first.passes
        return self.own(passes[-1].stack) if passes else self.line(Line.STEP)

    @property
    def ref_backward(self) -> Site | None:
        passes = self.step.ref.first.passes
        return innermost(passes[-1].stack) if passes else None

    def line(self, *what: str) -> Site | None:
        """The port's latest line that did the first of these things that it has done."""
        lines = self.step.own.first.lines
        return next((self.own(lines[each]) for each in what if lines.get(each)), None)

    def ref_line(self, *what: str) -> Site | None:
        lines = self.step.ref.first.lines
        return next((innermost(lines[each]) for each in what if lines.get(each)), None)


class Evidence(Lines):
    """Each trace costs a run, so it is made only when it is asked for."""

    def __init__(self, step: StepComparison, runs: SampleRuns, *, same_script: bool) -> None:
        super().__init__(step, same_script=same_script)
        self._runs = runs
        self._traced: dict[tuple[str, int | None], Traced] = {}
        self.within = 4 * step.rounding
        """Values whose difference is below this share are taken for equal in the search for a cause."""

    def traced(self, side: str, call: int | None = None) -> Traced:
        """An eager run of the step, or of one of its calls."""
        if (side, call) not in self._traced:
            self._traced[side, call] = traced = Traced(self._runs.traced(side, self.step.index, call=call).tape)
            if side == "ref":
                self._ref_files |= {site.file for site in traced.sites}
        return self._traced[side, call]

    def writes(self, side: str, name: str, step: int) -> list[Stack]:
        """The lines that changed a weight or buffer during a step."""
        traced = Traced(self._runs.traced(side, step, watched=name).tape)
        return traced.first.writes if traced else []

    def is_close(self, number: float, other: float) -> bool:
        return math.isclose(number, other, rel_tol=self.within)

    def are_same(self, own: Array, ref: Array) -> bool:
        return norm(difference(own, ref)) <= self.within * norm(ref)

    def _way_to_loss(self) -> list[TracedOp]:
        """The ops that compute the last loss from one number to the next, beginning with the reduction."""
        trace = self.traced("port").first
        ops = [trace.ops[number] for number in trace.losses[-1:]]
        while ops and ops[0].parents and not (earlier := trace.ops[ops[0].parents[0]]).shape:
            ops.insert(0, earlier)
        return ops

    @property
    def loss_line(self) -> Site | None:
        """The port's own last line that computes the loss, such as its division by the number of micro-batches."""
        ops = [op for op in self._way_to_loss() if not op.by_library]
        return self.own(ops[-1].stack) if ops else self.backward

    @property
    def reduction_line(self) -> Site | None:
        ops = self._way_to_loss()
        return self.own(ops[0].stack) if ops else self.backward
