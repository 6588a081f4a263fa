"""A loss that broadcasts its prediction against its target, or applies a softmax or a sigmoid a second time."""

from __future__ import annotations

import math

import numpy

from samerun.callsite import user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.audit import Op, OpRole
from samerun.patching import override
from samerun.probe.audit.calls import Check
from samerun.record.audit import Mistake

_APPLIES = {
    OpRole.SOFTMAX: OpRole.SOFTMAX,
    OpRole.LOG_SOFTMAX: OpRole.SOFTMAX,
    OpRole.SOFTMAX_LOSS: OpRole.SOFTMAX,
    OpRole.SIGMOID: OpRole.SIGMOID,
    OpRole.SIGMOID_LOSS: OpRole.SIGMOID,
}
_ELEMENTWISE = (OpRole.ELEMENTWISE_LOSS, OpRole.SIGMOID_LOSS, OpRole.SUBTRACTION)


class WrongLoss(Check):
    @override
    def begin(self) -> None:
        self._suspects: dict[object, Mistake] = {}
        """By autograd node. One counts once a backward pass goes through it, since a metric may do the same."""
        self._fixes_given: set[object] = set()

    @override
    def op_ran(self, op: Op) -> None:
        if op.role is OpRole.OTHER or not op.inputs or not op.results:
            return
        if (words := self._twice(op) or self._broadcast(op)) is None:
            return
        if (node := self.audit.adapter.node(op.results[0])) is not None:
            self._suspects[node] = Mistake(Kind.WRONG_LOSS, Stage.FORWARD, user_site(), *words, self.audit.step)

    def _twice(self, op: Op) -> tuple[str, str] | None:
        if op.role not in _APPLIES and op.role is not OpRole.LIKELIHOOD_LOSS:
            return None
        maker = self.audit.adapter.maker(op.inputs[0])
        if op.role is OpRole.LIKELIHOOD_LOSS and maker is OpRole.SOFTMAX:
            return f"{op.name} takes log probabilities, and is given the output of a softmax.", "use log_softmax"
        if _APPLIES.get(op.role) is not maker:
            return None
        name = maker.name.lower()
        message = f"{op.name} applies a {name} to the output of another {name}, so the prediction can never be sure."
        return message, f"pass the logits, and take out the first {name}"

    def _broadcast(self, op: Op) -> tuple[str, str] | None:
        if op.role not in _ELEMENTWISE or len(op.inputs) < 2:
            return None
        first, second = (list(tensor.shape) for tensor in op.inputs[:2])
        if first == second or not first or not second:
            return None
        joint, sizes = list(numpy.broadcast_shapes(first, second)), (math.prod(first), math.prod(second))
        # As [8, 1] against [8]. A script that wants all pairs gives both sides as many axes.
        all_pairs = sizes[0] == sizes[1] < math.prod(joint) and len(first) != len(second)
        if op.role is OpRole.SUBTRACTION:
            state = self.audit.state
            learning = [tensor for tensor in op.inputs[:2] if state.is_trainable(tensor)]
            if not all_pairs or len(learning) != 1 or not state.is_computed(learning[0]):
                return None
            if self.audit.adapter.was_unsqueezed(learning[0]):
                return None
        elif not all_pairs and not (min(sizes) > 1 and joint == [min(sizes)] * 2):  # a target that was broadcast before
            return None
        message = (
            f"Shapes {first} and {second} are broadcast to {joint}, so each prediction meets every sample's target."
        )
        return message, "give the prediction and the target the same shape, as by squeeze(-1)"

    @override
    def backward_begins(self, losses: object) -> None:
        suspects, self._suspects = self._suspects, {}
        reached = self.audit.adapter.nodes(losses) if suspects else set()
        for node, mistake in suspects.items():
            # A GAN's three losses share one mistake.
            if node in reached and mistake.fix not in self._fixes_given:
                self._fixes_given.add(mistake.fix)
                self.audit.report(mistake)
