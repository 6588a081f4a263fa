"""Weights of an optimizer that affect the loss and get no gradient.

An unused head gets none either. So the weights are disturbed to see which outputs of the model change, and those
outputs are followed through the ops of a step, to see whether they reach the loss.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

from samerun.callsite import Site, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.audit import Array, Op, OpRole
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Caller, Check
from samerun.probe.audit.context import ENOUGH, is_due, listed
from samerun.probe.audit.experiment import Experiment, NoExperiment
from samerun.probe.core.events import Update
from samerun.record.audit import Mistake
from samerun.wording import counted

_MOST_SEARCHES = 4


def _is_round(number: float) -> bool:
    return math.isclose(number, float(f"{number:.3g}"), rel_tol=1e-12)


class _Influence(NamedTuple):
    """What a tensor's values owe to the weights without gradients."""

    weights: int
    """One bit for each weight."""
    cut_at: Site | None = None
    measured: bool = False

    def joined(self, other: _Influence) -> _Influence:
        return _Influence(self.weights | other.weights, self.cut_at or other.cut_at, self.measured or other.measured)


@dataclass
class _Search:
    """It lasts from one update of an optimizer to the next."""

    optimizer: int
    weights: list[Tensor]
    step: int
    influences: ByIdentity[_Influence] = field(default_factory=ByIdentity)
    by_node: dict[object, _Influence] = field(default_factory=dict)
    read: _Influence | None = None
    """That of the latest tensor whose values left the framework."""
    read_digests: dict[int, _Influence] = field(default_factory=dict)
    read_numbers: dict[float, _Influence] = field(default_factory=dict)
    """The single numbers among the values that left the framework."""
    changed_outputs: dict[Caller, list[bool] | None] = field(default_factory=dict)
    found: _Influence | None = None

    def origin(self, numbers: Sequence[float]) -> _Influence | None:
        """That of a number which was read and comes back, times a factor as people write them: `0.5 * loss.item()`."""
        for number, (read, influence) in itertools.product(numbers, self.read_numbers.items()):
            if number and not _is_round(read) and _is_round(number / read):
                return influence
        return None


class _Cut(NamedTuple):
    weights: dict[str, Tensor]
    digests: list[int]
    site: Site | None
    measured: bool


def _differ(before: Array | None, after: Array | None) -> bool:
    return before is not None and after is not None and not numpy.array_equal(before, after, equal_nan=True)


class CutGraph(Check):
    @override
    def begin(self) -> None:
        self._searched: ByIdentity[bool] = ByIdentity()
        """The weights that have been searched for."""
        self._had_gradient: ByIdentity[bool] = ByIdentity()
        self._updates: ByIdentity[int] = ByIdentity()
        self._trained_digests: set[int] = set()
        self._first_digests: ByIdentity[int] = ByIdentity()
        self._waiting: list[Tensor] | None = None
        """The weights of the optimizers that have had no gradient yet."""
        self._search: _Search | None = None
        self._searches = 0
        self._cuts: list[_Cut] = []

    @override
    def object_built(self, role: object, thing: object) -> None:
        self._waiting = None

    def _note_gradients(self) -> None:
        audit, state = self.audit, self.audit.state
        if self._waiting is None or is_due(audit.step):
            held = (weight for optimizer, _ in audit.optimizers.items() for weight in state.optimized(optimizer))
            self._waiting = [each for each in held if state.is_trainable(each) and not self._had_gradient.get(each)]
            for weight in self._waiting:
                if self._first_digests.get(weight) is None:
                    self._first_digests.put(weight, audit.digest(weight))
        for weight in self._waiting:
            if state.gradient(weight) is not None:
                self._had_gradient.put(weight, True)
                self._trained_digests.add(self._first_digests.get(weight) or 0)
        self._waiting = [each for each in self._waiting if not self._had_gradient.get(each)]

    @override
    def backward_ended(self) -> None:
        self._note_gradients()

    @override
    def update_ended(self, update: Update) -> None:
        audit, optimizer = self.audit, update.optimizer
        count = self._updates.put(optimizer, (self._updates.get(optimizer) or 0) + 1)
        if self._waiting is None or self._waiting:
            self._note_gradients()  # the script may set gradients itself
        if (search := self._search) is not None and (
            search.optimizer == id(optimizer) or audit.step > search.step + 16
        ):
            self._conclude(search)
        if self._search is None and self._waiting and count >= 2 and self._searches < _MOST_SEARCHES:
            own = set(map(id, audit.state.optimized(optimizer)))
            weights = [each for each in self._waiting if id(each) in own and not self._searched.get(each)]
            weights = [each for each in weights if audit.state.is_trainable(each) and audit.fingerprint.has_shape(each)]
            if weights and not update.by_engine:
                self._start(_Search(id(optimizer), weights, audit.step))

    def _start(self, search: _Search) -> None:
        self._search, self.calls.wants_ops = search, True
        self._searches += 1
        for index, weight in enumerate(search.weights):
            self._searched.put(weight, True)
            search.influences.put(weight, _Influence(1 << index))

    @override
    def op_ran(self, op: Op) -> None:
        if (search := self._search) is None or op.role is OpRole.TEMPLATE:
            return
        influence = None
        for tensor in op.inputs[:1] if op.role is OpRole.CONVERSION else op.inputs:
            if (own := search.influences.get(tensor)) is not None:
                influence = own if influence is None else influence.joined(own)
        if influence is None and op.role is OpRole.ADDITION:
            influence = search.origin(op.numbers)
        if influence is None:
            return
        if influence.cut_at is None and not any(map(self.audit.state.is_trainable, op.results)):
            influence = influence._replace(cut_at=user_site())
        if op.role is OpRole.READ:
            search.read = search.read_digests[self.audit.digest(op.inputs[0])] = influence
            if math.prod(op.inputs[0].shape) == 1 and (values := self.audit.adapter.array(op.inputs[0])) is not None:
                search.read_numbers[values.item()] = influence
        for tensor in op.results:
            search.influences.put(tensor, influence)

    def _experiment(self, search: _Search, caller: Caller, module: Module, inputs: object) -> list[bool] | None:
        """For each output of the call, whether it changes with the weights."""
        own = set(map(id, self.audit.weights(module)))
        if not (weights := [weight for weight in search.weights if id(weight) in own]):
            return None
        try:
            experiment = Experiment(self.audit, caller, module, inputs)
            disturbed = experiment.run(disturbed=weights)
            pairs = zip(experiment.unchanged.outputs, disturbed.outputs, strict=False)
            changed = [_differ(before, after) for before, after in pairs]
            if any(changed):
                experiment.require_repeatable()
        except NoExperiment:
            return None
        return changed

    def _find_copies(self, search: _Search, tensors: list[Tensor]) -> None:
        """Values may come back from numpy or from a Python number, in a new tensor."""
        for tensor in tensors if search.read_digests else ():
            if (influence := search.read_digests.get(self.audit.digest(tensor))) is not None:
                search.influences.put(tensor, influence)

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if (search := self._search) is None:
            return
        self._find_copies(search, self.audit.tensors(inputs))
        if (caller := self.calls.current) is not None and caller not in search.changed_outputs:
            search.changed_outputs[caller] = self._experiment(search, caller, module, inputs)

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        search, caller = self._search, self.calls.current
        if search is None or caller is None or (changed := search.changed_outputs.get(caller)) is None:
            return
        is_fed = any(search.influences.get(tensor) for tensor in self.audit.tensors(inputs))
        for tensor, has_changed in zip(self.audit.tensors(outputs), changed, strict=False):
            if has_changed:
                traced = search.influences.get(tensor) or search.read or _Influence(-1)
                influence = search.influences.put(tensor, traced._replace(measured=True))
                if (node := self.audit.adapter.node(tensor)) is not None:
                    search.by_node[node] = influence
            elif not is_fed:
                search.influences.drop(tensor)

    @override
    def backward_begins(self, losses: object) -> None:
        if (search := self._search) is None:
            return
        tensors = self.audit.tensors(losses)
        self._find_copies(search, tensors)
        reached = self.audit.adapter.nodes(losses) if search.by_node else set()
        found = [search.influences.get(tensor) for tensor in tensors]
        for influence in [*found, *(each for node, each in search.by_node.items() if node in reached)]:
            if influence is not None:
                influence = influence._replace(cut_at=influence.cut_at or self.audit.backward_site)
                search.found = influence if search.found is None else search.found.joined(influence)

    def _conclude(self, search: _Search) -> None:
        self._search, self.calls.wants_ops = None, False
        if (found := search.found) is not None:
            weights = [weight for index, weight in enumerate(search.weights) if found.weights >> index & 1]
            named = dict(zip(self.audit.names(weights), weights, strict=True))
            digests = self.audit.fingerprint.digests(list(named.values()))
            self._cuts.append(_Cut(named, digests, found.cut_at, found.measured))

    @override
    def run_ended(self) -> None:
        audit = self.audit
        if self._search is not None:
            self._conclude(self._search)
        for cut in self._cuts if audit.step >= ENOUGH else ():
            still = {
                name: weight
                for (name, weight), digest in zip(cut.weights.items(), cut.digests, strict=True)
                if not self._had_gradient.get(weight) and audit.digest(weight) == digest
            }
            # A target network starts as a copy of the trained one, and may be brought up to date only much later.
            matrices = [weight for weight in still.values() if len(weight.shape) > 1]
            is_target = bool(matrices) and all(
                self._first_digests.get(each) in self._trained_digests for each in matrices
            )
            if names := list(still):
                message = (
                    "These weights affect the loss and are in the optimizer, but got no gradient in "
                    f"{counted(audit.step, 'step')}: {listed(names)}. The graph between them and the loss is cut."
                )
                fix = (
                    "take out the detach(), no_grad() or conversion after these weights; with activation "
                    "checkpointing, pass use_reentrant=False; if they are meant to stay as they are, freeze them"
                )
                maybe_meant = is_target or not cut.measured
                kind, stage = Kind.UNTRAINED_WEIGHTS, Stage.BACKWARD
                audit.report(Mistake(kind, stage, cut.site, message, fix, 0, names[0], maybe_meant, cut.measured))
