"""Record each update. The reference stores its gradients and new weights, and the other runs follow those.

A run that follows measures its own gradients against the reference's, and then gives its optimizer the reference's. It
does the same with the new weights. So every step is judged alone, and rounding does not pile up.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import xxhash

from samerun.callsite import user_stack
from samerun.frameworks import align, backend, nesting
from samerun.frameworks.protocols import Module
from samerun.patching import ByIdentity, override
from samerun.probe.align.by_sample.log import StepLog
from samerun.probe.align.by_sample.weights import Part, Weights, summary
from samerun.probe.align.side import TrainingObjects
from samerun.probe.core.events import Listener, Save, Update
from samerun.probe.core.models import WRAPPER_NAMES
from samerun.probe.core.tracker import Tracker
from samerun.record.align.by_sample import (
    BackwardPass,
    Clipping,
    Deviation,
    Line,
    RankStep,
    Start,
    StoredShard,
    Tape,
    WeightUpdate,
)
from samerun.record.align.sketches import Array, gap, norm
from samerun.record.align.steps import UpdateRule
from samerun.record.plan import AlignBySamplePlan
from samerun.record.resume import StateRole

_NEAR = 0.3
"""A gradient further from the reference's than this share of its norm is kept: the optimizer may be set to undo it."""
_BEGINNING = 16
_HALF_TYPES = {2.0**-7: 16, 2.0**-10: 13}
"""For the epsilon of each 16-bit type, how many of the last bits of a float32 it lacks."""


def _rounded_to(values: Array) -> float:
    """The epsilon of a 16-bit type that these values have passed through, as compressed gradients have. Otherwise 0."""
    if values.dtype != numpy.float32 or len(distinct := numpy.unique(values[:4096])) < 32:
        return 0.0
    fitting = (epsilon for epsilon, bits in _HALF_TYPES.items() if not (distinct.view("u4") % (1 << bits)).any())
    return next(fitting, 0.0)


def _beginning(values: Array) -> bytes:
    """Enough to know a weight again, also in its first shard."""
    return bytes(values.flat[:_BEGINNING].astype(float).tobytes())


class _Leader:
    """The reference's step, as all its ranks have stored it."""

    def __init__(self, tape: Tape, index: int) -> None:
        self._tape, self.steps = tape, tape.read(index)

    def _joined(self, part: Part, shards: list[tuple[RankStep, StoredShard | None]]) -> Array | None:
        whole: Array | None = None
        for step, shard in shards:
            if shard is not None and shard.shape == part.shape:
                arrays = self._tape.arrays(step.arrays)
                values = arrays.get(shard.values)
                if values.size == math.prod(part.shape):
                    return values[part.places]
                whole = numpy.zeros(math.prod(part.shape), values.dtype) if whole is None else whole
                whole[shard.places if isinstance(shard.places, slice) else arrays.get(shard.places)] = values
        return None if whole is None else whole[part.places]

    def initial(self, part: Part) -> Array | None:
        return self._joined(part, [(each, each.start.stored.get(part.name)) for each in self.steps if each.start])

    def gradient(self, part: Part) -> Array | None:
        stored = [(each, each.update.stored_gradients.get(part.name)) for each in self.steps if each.update]
        return self._joined(part, stored)

    def weight(self, part: Part) -> Array | None:
        stored = [(each, each.update.stored_weights.get(part.name)) for each in self.steps if each.update]
        return self._joined(part, stored)


class Updates(Listener):
    def __init__(self, tracker: Tracker, plan: AlignBySamplePlan, log: StepLog, weights: Weights) -> None:
        framework = tracker.framework
        self._tracker, self._plan, self.log, self._weights = tracker, plan, log, weights
        self._state, self._fingerprint, self._session = framework.state, framework.fingerprint, tracker.session
        self._pending_scale = backend(framework.name).optimizers.pending_scale
        self.objects = TrainingObjects(align.adapter(framework.name))
        self.before_update: Callable[[], None] = lambda: None
        """Called while the gradients are still the script's own."""
        self._started = self._opened = False
        self._nudged: ByIdentity[bool] = ByIdentity()
        self._awaited: Update | None = None
        """An update that has begun before its gradients are final."""
        self._updating: list[tuple[Part, Array | None]] = []
        """The weights of the running update, with their values from before it."""
        self._leader: _Leader | None = None
        self._loaded: set[bytes] = set()
        """The beginnings of the tensors that modules were given to load."""
        self._saved: set[bytes] = set()
        """The beginnings of the tensors that the script has saved before training."""
        self._held_at_save: ByIdentity[bytes] = ByIdentity()

    def trained(self, optimizer: Any = None) -> list[Part]:
        """The weights of one optimizer, or of all."""
        optimizers = self.objects.optimizers if optimizer is None else [optimizer]
        tensors = {id(tensor): tensor for each in optimizers for tensor in self._state.optimized(each)}.values()
        return [part for place, tensor in enumerate(tensors) for part in self._parts_of(tensor, place)]

    def _parts_of(self, tensor: Any, place: int) -> list[Part]:
        return self._weights.parts_of(tensor, self._weights.name(tensor) or f"optimizer parameter {place}")

    def _store(self, part: Part, values: Array, into: dict[str, StoredShard]) -> None:
        if part.first is not None or not self.log.step.rank:
            arrays, places = self.log.arrays, part.places
            into[part.name] = StoredShard(
                part.shape, places if isinstance(places, slice) else arrays.put(places), arrays.put(values)
            )

    def _assign(self, part: Part, values: Array) -> None:
        if self._plan.nudge and not part.is_buffer and values.dtype.kind == "f":
            generator = numpy.random.default_rng(xxhash.xxh3_64_intdigest(part.name.encode()))
            shares = numpy.resize(generator.uniform(-1, 1, min(8191, math.prod(part.shape))), math.prod(part.shape))
            values = (values * (1 + self._plan.nudge * shares[part.places])).astype(values.dtype)
        self._weights.write(part, values)

    # The beginning of a step.

    def state_given(self, state: object) -> None:
        """What one of the script's modules holds already is a copy, as for a target network, and no checkpoint's."""
        if self._started or not isinstance(state, Mapping):
            return
        given = set(map(_beginning, self._weights.values_of(filter(self._fingerprint.is_tensor, state.values()))))
        given |= {_beginning(each) for each in state.values() if type(each) is numpy.ndarray and each.dtype.kind == "f"}
        self._loaded |= given - set(map(_beginning, self._weights.values_of(self._weights.all_tensors())))

    def _note_early_save(self, save: Save) -> None:
        """A script may draw weights, save them, and load them into another model. There they count as loaded."""
        self._saved |= set(map(_beginning, self._weights.values_of(save.tensors.values())))
        for tensor in self._weights.all_tensors():
            for values in self._weights.values_of([tensor]):
                self._held_at_save.put(tensor, _beginning(values))

    def _start(self, *, late: bool) -> None:
        self._started, step, weights = True, self.log.step, self._weights
        gc.collect()  # or a model that the script has dropped would be given a name
        weights.refresh([tensor for each in self.objects.optimizers for tensor in self._state.optimized(each)])
        leader = None if self._plan.leader is None else _Leader(Tape(Path(self._plan.leader)), 0)
        if leader is not None:
            weights.rename_like([name for each in leader.steps if each.start for name in each.start.weights])
        trained = self.trained()
        parts = list({part.name: part for part in (*weights.parts(), *trained)}.values())
        names = [part.name for part in trained]
        step.start = Start(weights.summaries(parts), names, dict(weights.aliases), weights.built(), late=late)
        self._loaded |= self._saved - {self._held_at_save.get(part.tensor) for part in trained}
        for part in parts:
            if (own := weights.values(part)) is None or own.dtype.kind != "f":
                continue
            if _beginning(own) in self._loaded:
                step.start.loaded.add(part.name)
            if leader is None:
                if self._plan.nudge and not late:
                    self._assign(part, own)
                self._store(part, own if (now := weights.values(part)) is None else now, step.start.stored)
            elif not late and (ref := leader.initial(part)) is not None:
                self._take_initial(part, own, ref, step.start)
        for optimizer in self.objects.optimizers if leader is not None and not late else ():
            for part, _ in weights.masters(optimizer) or ():
                if leader is not None and (ref := leader.initial(part)) is not None:
                    self._assign(part, ref)

    def _take_initial(self, part: Part, own: Array, ref: Array, start: Start) -> None:
        differs = norm(gap(own, ref)) > self._weights.epsilon(part) * norm(ref)
        # A buffer is copied only if it looks like another draw, after weights that were other draws.
        if part.is_buffer and not (start.copied and 0.5 * ref.std() < own.std() < 2 * ref.std()):
            return
        if differs:
            start.copied.append(part.name)
        if differs or self._plan.nudge:
            self._assign(part, ref)

    def _open(self, *, late: bool) -> None:
        """By now the script has done all that it does to its weights after an update, such as averaging them."""
        step = self.log.step
        if self._opened or not step.index:
            return
        self._opened = True
        parts = [part for part in self._weights.parts() if not (late and part.is_buffer)]
        step.state = self._weights.summaries(part for part in parts if self._weights.epsilon(part))
        step.buffers = {part.name for part in parts if part.is_buffer}

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        self.objects.add(role, thing)

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if self._tracker.models.model_of(module) is None:
            return
        if self.objects.optimizers and not self._started:
            self._start(late=False)
        elif self._plan.nudge and not self._started:
            self._nudge(module)
        if self._state.records_gradients():
            self._open(late=False)

    def _nudge(self, module: Module) -> None:
        """The weights of a model that only infers."""
        if self._nudged.get(module):
            return
        self._weights.refresh(called=module)
        members = [each for each in self._tracker.models.members(module) if not self._nudged.get(each)]
        for part in self._weights.parts(members):
            if (values := self._weights.values(part)) is not None:
                self._assign(part, values)
        for member in members:
            self._nudged.put(member, True)

    @override
    def backward_begins(self, losses: object) -> None:
        if self._tracker.is_updating and self._awaited is None:
            self._session.cannot_follow("an optimizer that makes several passes in one step, as LBFGS does")
        if self.objects.optimizers and not self._started:
            self._start(late=True)
        self._open(late=True)
        numbers = [self._fingerprint.scalar(each) for each in nesting.find(losses, self._fingerprint.is_tensor)]
        loss = None if None in numbers else sum(filter(None, numbers)) / self.objects.scale()
        self.log.step.passes.append(BackwardPass(user_stack(), loss))

    # The update.

    def clipping(self, limit: float) -> None:
        if self._started:
            gradients = self._weights.gradient_summaries(parts := self.trained(), 1.0)
            self.log.step.clippings.append(Clipping(user_stack(), limit, gradients))
            self._note_precision(parts)

    def _note_precision(self, parts: list[Part]) -> None:
        largest = max(parts, key=lambda part: math.prod(part.shape), default=None)
        if largest is not None and (values := self._weights.gradient(largest)) is not None:
            self.log.uses(_rounded_to(values))

    @override
    def update_begins(self, update: Update) -> None:
        self.log.did(Line.STEP)
        self.objects.add_unbuilt(update.optimizer)
        step = self.log.step
        step.framework, step.rank = self._tracker.framework.name, self._state.rank() or step.rank
        step.optimizers, step.by_engine = len(self.objects.optimizers), update.by_engine
        if not self._started:
            self._start(late=True)
        if update.with_closure or update.by_engine:
            self._awaited = update
        else:
            self._before_update(update.optimizer)

    def stepping(self) -> None:
        if (update := self._awaited) is not None:
            self._awaited = update if update.by_engine else None  # an engine steps each group of weights apart
            self._before_update(update.optimizer)

    def _stepped(self, optimizer: Any) -> list[tuple[Part, UpdateRule]]:
        rules = self.objects.update_rules(optimizer)
        if (masters := self._weights.masters(optimizer)) is not None:
            by_id = {id(tensor): rule for tensor, rule in rules}
            return [(part, by_id[id(flat)]) for part, flat in masters if part.master_gradient is not None]
        if not all(self._weights.name(tensor) for tensor, _ in rules):
            self._weights.refresh([tensor for tensor, _ in rules])
        return [(part, rule) for place, (tensor, rule) in enumerate(rules) for part in self._parts_of(tensor, place)]

    def _before_update(self, optimizer: Any) -> None:
        self.before_update()
        step, weights, scale = self.log.step, self._weights, self._pending_scale(optimizer)
        step.update = update = step.update or WeightUpdate()
        stepped = self._stepped(optimizer)
        parts = [part for part, _ in stepped]
        update.rules |= {part.name: rule for part, rule in stepped}
        update.weight_epsilon = max([update.weight_epsilon, *map(weights.epsilon, parts)])
        self.log.uses(update.weight_epsilon)
        self._note_precision(parts)
        gradients = [(part, weights.gradient(part)) for part in parts]
        gradients = [(part, each if each is None or scale == 1 else each / scale) for part, each in gradients]
        update.gradients |= {part.name: summary(part, each) for part, each in gradients if each is not None}
        if self._plan.leader is None:
            self._updating += [(part, None) for part in parts]
            for part, values in gradients:
                if values is not None:
                    self._store(part, values, update.stored_gradients)
            return
        self._leader = _Leader(Tape(Path(self._plan.leader)), step.index)
        self._updating += [(part, None if (now := weights.values(part)) is None else now.copy()) for part in parts]
        self._follow_gradients(self._leader, gradients, scale, update)

    def _follow_gradients(
        self, leader: _Leader, gradients: list[tuple[Part, Array | None]], scale: float, update: WeightUpdate
    ) -> None:
        for part, own in gradients:
            ref = leader.gradient(part)
            error = norm(ref if own is None else own if ref is None else gap(own, ref))
            update.gradient_deviations[part.name] = Deviation(part.first, error**2, norm(ref) ** 2)
        deviations = update.gradient_deviations.values()
        if sum(each.error for each in deviations) <= _NEAR**2 * sum(each.ref for each in deviations):
            for part, own in gradients:
                if own is not None and (ref := leader.gradient(part)) is not None:
                    self._weights.write_gradient(part, ref * scale)

    @override
    def update_ended(self, update: Update) -> None:
        step, self._opened, self._awaited = self.log.step, False, None
        step.update = step.update or WeightUpdate()
        step.update.skipped = update.skipped
        for part, before in self._updating:
            if (own := self._weights.values(part)) is None:
                self._session.cannot_follow(f"the values of {part.name}")
            elif self._leader is None:
                self._store(part, own, step.update.stored_weights)
            elif before is not None and (ref := self._leader.weight(part)) is not None:
                change = gap(ref, before)
                sizes = norm(gap(own, ref)), norm(ref), norm(change), norm(change[own == before])
                step.update.weight_deviations[part.name] = Deviation(part.first, *(size**2 for size in sizes))
                self._assign(part, ref)
        for part in self.trained() if update.by_engine else ():  # the model's own weights are copies of those
            if self._leader is not None and (ref := self._leader.weight(part)) is not None:
                self._assign(part, ref)
        self._updating = []
        self.log.end_step()

    @override
    def saving(self, save: Save) -> None:
        """Only what is named like a weight. Other tensors, such as the last batch, may rightly differ."""
        if not self._started:
            self._note_early_save(save)
        if not (self._started and save.is_model):
            return
        endings, weights = tuple(f".{part.name}" for part in self._weights.parts()), self._weights
        names = {key: ".".join(each for each in key.split(".") if each not in WRAPPER_NAMES) for key in save.tensors}
        wanted = {name: save.tensors[key] for key, name in names.items() if f".{name}".endswith(endings)}
        parts = [part for name, tensor in wanted.items() for part in weights.parts_of(tensor, name)]
        self.log.step.saves.append(weights.summaries(filter(weights.epsilon, parts)))
        self.log.did(Line.SAVE)

    @override
    def step_ended(self) -> None:
        if self._plan.leader is None and self.log.tape.size() > self._plan.budget:
            self.log.step.cut_short = True
            self._tracker.halt()

    @override
    def script_ended(self) -> None:
        self._open(late=False)
