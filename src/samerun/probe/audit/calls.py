"""Follow the calls of models and the loaders that feed them, and tell training from evaluation by what they lead to."""

from __future__ import annotations

import functools
import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samerun.callsite import Site, user_site, user_stack
from samerun.frameworks.audit import AuditEvents, sampler_chain
from samerun.frameworks.position import running
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import ByIdentity, override
from samerun.probe.audit import rows
from samerun.probe.audit.context import ENOUGH, Audit
from samerun.probe.core.events import Listener, Update
from samerun.record.audit import Subject, TrainingLoader

_TRACED_CALLS = 2
"""Of each caller."""
_MOST_CALLS_IN_A_TRACE = 64
_TOKEN_ROWS = 256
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
    dataset: Any
    sampler: Any
    passes: int = -1
    """How many backward passes had ended when it delivered its latest batch."""
    followed_by_pass: int = 0
    """How many of its batches were followed by a backward pass before the next one."""
    epochs: int = 0
    """How many passes over it have ended."""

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
    shapes: list[list[int]]
    """Those of its weights."""
    updates: int = 0
    changes_own_weights: bool = False
    """A call does so, as for a codebook or a momentum encoder."""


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
    holds_backward: bool = False
    """A backward pass has run within the call, as under Lightning's manual optimization on several ranks."""
    searches: int = 0
    """How many backward passes have been searched for its outputs."""
    batches: list[Batch] = field(default_factory=list)
    rows_kept: int = 0
    varied: bool = False
    first_tokens: set[tuple[int, ...]] = field(default_factory=set)
    """Its first rows, if they are of integers."""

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
        return all(len(one & other) >= 0.9 * min(len(one), len(other)) for one, other in itertools.pairwise(occasions))


class Calls(Listener, AuditEvents):
    """It also decides when ops are traced: in each caller's first calls, and from there to the backward pass."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self.callers: dict[object, Caller] = {}
        self.current: Caller | None = None
        """The caller of the running or the latest outermost call. None if that is of a loss or a transform."""
        self.loaders: dict[tuple[int, int], Loader] = {}
        """By the ids of the data set and the sampler."""
        self.loader: Loader | None = None
        """The one that delivered the latest batch, if no backward pass has followed."""
        self.wants_ops = False
        """A check sets this to have all calls traced."""
        self._models: ByIdentity[Model] = ByIdentity()
        self._undecided: dict[Caller, list[object]] = {}
        self._sites: dict[int, tuple[Any, Site | None]] = {}
        """Each data set and sampler, by its id, with the line that first built a loader around it."""
        self._weight_digests: list[int] | None = None
        """As the running call found them, if it is its caller's first."""
        self._traced_calls = 0
        self._trace_ends_with_call = False
        self._sink = functools.partial(audit.emit, AuditEvents.op_ran)

    def training(self) -> list[Caller]:
        return [caller for caller in self.callers.values() if caller.trains]

    @property
    def epochs(self) -> int:
        """How many passes over a training loader have ended."""
        return sum(loader.epochs for loader in self.loaders.values() if loader.trains)

    def evaluations(self) -> list[Caller]:
        """The callers that use a trained model or a copy of one, on fixed samples or only now and then."""
        trained = [caller.model for caller in self.training() if caller.model.updates]
        found = []
        for caller in self.callers.values():
            updates = max((model.updates for model in trained if model.shapes == caller.model.shapes), default=0)
            updates = caller.model.updates or updates
            if updates and not caller.trains and (occasions := len(caller.occasions())):
                is_rare = 4 * occasions <= updates
                # A copy that is called in every step is a teacher or a target network.
                if is_rare or (caller.model.updates and caller.has_fixed_rows()):
                    found.append(caller)
        return found

    def trained_rows(self, model: Model | None = None) -> set[int]:
        return {row for caller in self.training() if model in (None, caller.model) for row in caller.rows}

    def _caller(self, module: Module, root: Module) -> Caller:
        if (model := self._models.get(root)) is None:
            shapes = [list(weight.shape) for weight in self._audit.tensors(self._audit.weights(root))]
            model = self._models.put(root, Model(weakref.ref(root), type(root).__name__, shapes))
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
        if found and found[0].ndim == 2 and found[0].dtype.kind == "i" and caller.rows_kept < _TOKEN_ROWS:
            caller.first_tokens.update(map(tuple, found[0][:_TOKEN_ROWS, :_TOKEN_ROWS].tolist()))
        caller.batches.append(Batch(audit.step, rows.row_digests(found) if found else [], self.loader))
        caller.rows_kept += len(caller.batches[-1].rows) + 1

    def _digest_weights(self, module: Module) -> list[int]:
        audit = self._audit
        # Paddle keeps the statistics of batch norm among the weights, and an experiment leaves those alone.
        members = (each for each in audit.models.members(module) if audit.adapter.running_mean(each) is None)
        weights = [weight for each in members for weight in audit.state.contents(each)[1].values()]
        return audit.fingerprint.digests(audit.tensors(weights))

    def _stop_tracing(self) -> None:
        self._audit.adapter.trace(None)
        self._traced_calls = 0

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        root = None if self._audit.adapter.is_transforming() else self._audit.models.model_of(module)
        self.current = caller = None if root is None else self._caller(module, root)
        if caller is None:
            return
        caller.calls += 1
        is_first = caller.calls == 1 and caller.with_gradients and not self._audit.is_sharded(root)
        self._weight_digests = self._digest_weights(module) if is_first else None
        if caller.rows_kept < _MOST_ROWS:
            self._keep_rows(caller, inputs)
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
        if self._weight_digests is not None and self._weight_digests != self._digest_weights(module):
            caller.model.changes_own_weights = True
        tensors: list[Tensor] = self._audit.tensors(outputs)
        if not tensors:  # such as a distribution
            caller.trains = caller.training_mode
        elif caller.searches < ENOUGH:
            self._undecided[caller] = [self._audit.adapter.node(tensor) for tensor in tensors]

    @override
    def backward_begins(self, losses: object) -> None:
        self.loader = None
        self._stop_tracing()
        if running.modules and self.current is not None:
            self.current.holds_backward = True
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
        for part in (loader.dataset, getattr(loader, "batch_sampler", None)):
            if part is not None:
                self._sites.setdefault(id(part), (part, user_site()))

    @override
    def batch_delivered(self, dataset: Any, sampler: Any) -> None:
        audit = self._audit
        if (loader := self.loaders.get((id(dataset), id(sampler)))) is None:
            parts = [*reversed(list(sampler_chain(sampler))), dataset]
            site = next((self._sites[id(each)][1] for each in parts if id(each) in self._sites), user_site())
            loader = self.loaders[id(dataset), id(sampler)] = Loader(site, dataset, sampler)
        self.loader = loader
        if 0 <= loader.passes < audit.passes:
            loader.followed_by_pass += 1
            if loader.followed_by_pass == 2:
                audit.session.report(TrainingLoader(dataset_name(dataset), loader.site))
        loader.passes = audit.passes

    @override
    def loader_exhausted(self, dataset: Any, sampler: Any) -> None:
        if (loader := self.loaders.get((id(dataset), id(sampler)))) is not None:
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
