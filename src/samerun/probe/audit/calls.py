"""Follow the calls of models and the loaders that feed them, and tell training from evaluation by what they lead to."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samerun.callsite import Site, user_site
from samerun.frameworks.audit import AuditEvents
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.audit import rows
from samerun.probe.audit.context import ENOUGH, Audit, ByIdentity, user_stack
from samerun.probe.core.events import Listener, Update
from samerun.record.audit import Subject, TrainingLoader

_TRACED_CALLS = 2
"""Of each caller."""
_MOST_CALLS_IN_A_TRACE = 64
_MOST_ROWS = 500_000
"""Kept for each caller."""


def dataset_name(dataset: Any) -> str:
    try:
        return f"{type(dataset).__qualname__} of {len(dataset)}"
    except (TypeError, RuntimeError, NotImplementedError):  # the ways in which a stream says that it has no length
        return type(dataset).__qualname__


@dataclass(eq=False)
class Loader:
    site: Site | None
    sampler: Any = None
    passes: int = -1
    """How many backward passes had ended when it delivered its latest batch."""
    followed_by_pass: int = 0
    """How many of its batches were followed by a backward pass before the next one."""
    epochs: int = 0
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    """The first two sizes of each tensor in its latest batch."""

    @property
    def trains(self) -> bool:
        return self.followed_by_pass >= 2


class Batch(NamedTuple):
    step: int
    rows: list[int]
    loader: Loader | None


@dataclass(eq=False)
class Model:
    reference: weakref.ref[Module]
    name: str
    updates: int = 0
    feeds_another: bool = False
    """Its output is the input of another model."""


@dataclass(eq=False)
class Caller:
    """All calls of one module from one stack of the user's lines, in one mode."""

    model: Model
    site: Site | None
    training_mode: bool
    with_gradients: bool
    calls: int = 0
    trains: bool = False
    """A backward pass has gone through its outputs."""
    searches: int = 0
    """How many backward passes have been searched for its outputs."""
    batches: list[Batch] = field(default_factory=list)
    rows_kept: int = 0
    varied: bool = False

    @property
    def rows(self) -> set[int]:
        return {row for batch in self.batches for row in batch.rows}

    def occasions(self) -> dict[int, list[int]]:
        """Its rows, by how many steps had ended. What comes before any training evaluates nothing."""
        by_step: dict[int, list[int]] = {}
        for batch in self.batches:
            if batch.step:
                by_step.setdefault(batch.step, []).extend(batch.rows)
        return by_step

    def has_fixed_rows(self) -> bool:
        """Whether it goes over the same samples each time, as a validation does and an acting agent does not."""
        occasions = [set(each) for each in self.occasions().values()]
        return all(2 * len(one & other) >= min(len(one), len(other)) for one, other in zip(occasions, occasions[1:]))


class Calls(Listener, AuditEvents):
    """It also decides when ops are traced: in each caller's first calls, and from there to the backward pass."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self.callers: dict[object, Caller] = {}
        self.current: Caller | None = None
        """The caller of the running or the latest outermost call. None if that is of a loss or a transform."""
        self.loaders: dict[int, Loader] = {}
        """By the id of the data set."""
        self.loader: Loader | None = None
        """The one that delivered the latest batch, if no backward pass has followed."""
        self.wants_ops = False
        """A check sets this to have all calls traced."""
        self._models: ByIdentity[Model] = ByIdentity()
        self._undecided: dict[Caller, list[object]] = {}
        self._outputs: ByIdentity[Model] = ByIdentity()
        self._traced_calls = 0
        self._trace_ends_with_call = False
        self._sink = functools.partial(audit.tracker.emit, AuditEvents.op_ran)

    def training(self) -> list[Caller]:
        return [caller for caller in self.callers.values() if caller.trains]

    def evaluations(self) -> list[Caller]:
        """The callers that use a trained model on fixed samples, or only now and then, without training it."""
        return [
            caller
            for caller in self.callers.values()
            if not caller.trains
            and caller.model.updates
            and (occasions := len(caller.occasions()))
            and (caller.has_fixed_rows() or 4 * occasions <= caller.model.updates)
        ]

    def trained_rows(self) -> Counter[int]:
        return Counter(row for caller in self.training() for batch in caller.batches for row in batch.rows)

    def _caller(self, module: Module, root: Module) -> Caller:
        model = self._models.get(root) or self._models.set(root, Model(weakref.ref(root), type(root).__name__))
        modes = bool(getattr(module, "training", True)), self._audit.state.records_gradients()
        key = model, id(module), user_stack(), modes
        if key not in self.callers:
            self.callers[key] = Caller(model, user_site(), *modes)
        return self.callers[key]

    def _keep_rows(self, caller: Caller, inputs: Any) -> None:
        audit, (args, kwargs) = self._audit, inputs
        given = audit.tensors((args, {name: value for name, value in kwargs.items() if name != "labels"}))
        found = rows.tables([audit.adapter.array(each) for each in given if not audit.state.is_computed(each)])
        if found and caller.calls <= ENOUGH:
            caller.varied |= rows.is_varied(found[0])
        caller.batches.append(Batch(audit.step, rows.row_digests(found) if found else [], self.loader))
        caller.rows_kept += len(caller.batches[-1].rows) + 1

    def _stop_tracing(self) -> None:
        self._audit.adapter.trace(None)
        self._traced_calls = 0

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        root = self._audit.models.model_of(module)
        self.current = caller = None if root is None else self._caller(module, root)
        if caller is None:
            return
        caller.calls += 1
        if caller.rows_kept < _MOST_ROWS:
            self._keep_rows(caller, inputs)
        for tensor in self._audit.tensors(inputs):
            if (source := self._outputs.get(tensor)) not in (None, caller.model):
                source.feeds_another = True
        if caller.calls <= _TRACED_CALLS or self.wants_ops:
            was_tracing = self._audit.adapter.trace(self._sink) is not None
            self._trace_ends_with_call = not (was_tracing or caller.with_gradients or self.wants_ops)
        elif self._traced_calls > _MOST_CALLS_IN_A_TRACE:
            self._stop_tracing()
        self._traced_calls += 1

    @override
    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        if self._trace_ends_with_call:
            self._trace_ends_with_call = False
            self._stop_tracing()
        if (caller := self.current) is None or not caller.with_gradients or caller.trains:
            return
        tensors: list[Tensor] = self._audit.tensors(outputs)
        if not tensors:  # such as a distribution
            caller.trains = caller.training_mode
        elif caller.searches < ENOUGH:
            self._undecided[caller] = [self._audit.adapter.node(tensor) for tensor in tensors]
            for tensor in tensors:
                self._outputs.set(tensor, caller.model)

    @override
    def backward_begins(self, losses: object) -> None:
        self.loader = None
        self._stop_tracing()
        if self._undecided:
            reached = self._audit.adapter.nodes(losses)
            for caller, nodes in list(self._undecided.items()):
                caller.trains = not reached.isdisjoint(nodes)
                caller.searches += 1
                # An output may wait for a later pass, as a generator's does for the one after the discriminator's.
                if caller.trains or caller.searches >= 2 * ENOUGH:
                    del self._undecided[caller]

    @override
    def backward_ended(self) -> None:
        if self.wants_ops:
            self._audit.adapter.trace(self._sink)

    @override
    def update_begins(self, update: Update) -> None:
        self._stop_tracing()

    def _count_update(self, optimizer: Any) -> None:
        for root in self._audit.models.owning(self._audit.state.optimized(optimizer)):
            if (model := self._models.get(root)) is not None:
                model.updates += 1

    @override
    def update_ended(self, update: Update) -> None:
        self._count_update(update.optimizer)

    @override
    def hand_update_seen(self, update: Any) -> None:
        self._count_update(update)

    @override
    def loader_built(self, loader: Any) -> None:
        """A library may rebuild the user's loader around the same data set. The first line is the one to blame."""
        self.loaders.setdefault(id(loader.dataset), Loader(user_site()))

    @override
    def batch_delivered(self, dataset: Any, sampler: Any, batch: object) -> None:
        audit = self._audit
        self.loader = loader = self.loaders.setdefault(id(dataset), Loader(user_site()))
        if 0 <= loader.passes < audit.passes:
            loader.followed_by_pass += 1
            if loader.followed_by_pass == 2:
                audit.session.report(TrainingLoader(dataset_name(dataset), loader.site))
        loader.sampler, loader.passes = sampler, audit.passes
        loader.shapes = {tuple(tensor.shape[:2]) for tensor in audit.tensors(batch)}

    @override
    def loader_exhausted(self, dataset: Any) -> None:
        if (loader := self.loaders.get(id(dataset))) is not None:
            loader.epochs, loader.passes = loader.epochs + 1, -1

    @override
    def run_ended(self) -> None:
        if self.evaluations():
            self._audit.examined(Subject.EVALUATION)

    @override
    def forked(self) -> None:
        self._stop_tracing()


class Check(Listener, AuditEvents):
    """The base of the checks. Each overrides the events that it needs, and reports through `audit`."""

    def __init__(self, audit: Audit, calls: Calls) -> None:
        self.audit, self.calls = audit, calls
        self.begin()

    def begin(self) -> None:
        """Set up the check's own state."""
