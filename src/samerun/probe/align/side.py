"""What both sides of `align` do alike: cut a script's doings into steps, and describe each."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Protocol

import numpy

from samerun.callsite import user_site
from samerun.frameworks import align, nesting
from samerun.frameworks.align import AlignAdapter, Op, mark, mark_built
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import Module, Tensor
from samerun.patching import override
from samerun.probe.align.graph import Graph, Tag, ancestry
from samerun.probe.align.weights import LiveWeight, Weights, layer_built_at
from samerun.probe.core.events import Listener, Update
from samerun.probe.core.tracker import Tracker
from samerun.record.align.batches import is_mask
from samerun.record.align.sketches import Array, norm
from samerun.record.align.step_files import StepFiles
from samerun.record.align.steps import AlignStep, Batch, DropoutCall, UpdateRule, WeightUse
from samerun.record.events import Problem
from samerun.record.plan import AlignPlan
from samerun.record.resume import StateRole

_LARGEST_BATCH = 1 << 26
_BATCH_VALUES_PER_STEP = 1 << 27
"""An evaluation between two steps may go through any amount of data."""
_CALLS_BEFORE_TRAINING = 16
"""After so many calls without an optimizer a script probably only infers, and its ops are not worth their cost."""


class TrainingObjects:
    """The optimizers, schedulers and gradient scalers that a script has built."""

    def __init__(self, adapter: AlignAdapter) -> None:
        self._adapter = adapter
        self._built: dict[StateRole, list[Any]] = {role: [] for role in StateRole}
        self.optimizers = self._built[StateRole.OPTIMIZER]

    def add(self, role: StateRole, thing: Any) -> None:
        """Each constructor of a class and its bases reports the same object."""
        mark(thing, "built")
        if not any(thing is each for each in self._built[role]):
            self._built[role].append(thing)
        if role is StateRole.SCALER:
            self._adapter.lower_scale(thing)

    def add_unbuilt(self, optimizer: Any) -> None:
        """One that was unpickled is first seen at its update."""
        if not self.optimizers:
            self.optimizers.append(optimizer)

    def update_rules(self, optimizer: Any) -> list[tuple[Tensor, UpdateRule]]:
        return self._adapter.update_rules(optimizer, self._built[StateRole.SCHEDULER])

    def scale(self) -> float:
        """The factor by which a gradient scaler multiplies the loss."""
        return max(map(self._adapter.scale_of, self._built[StateRole.SCALER]), default=1.0)

    def gradient(self, parameter: Tensor) -> Array | None:
        """Without a gradient scaler's factor."""
        values, scale = self._adapter.gradient(parameter), self.scale()
        return values if values is None or scale == 1 else values / scale

    def put_gradient(self, parameter: Tensor, values: Array) -> None:
        scale = self.scale()
        self._adapter.put_gradient(parameter, values if scale == 1 else values * scale)


class SideRole(Protocol):
    """What the reference and the port do differently."""

    def entering(self) -> None:
        """An outermost module is called."""

    def use(self, held: LiveWeight, use: WeightUse) -> None:
        """An op is about to read a weight."""

    def weights_written(self) -> None:
        """The script initialises, loads or changes weights outside an update."""

    def computed(self, tag: Tag, tensor: Tensor, values: Array, op: Op) -> Array:
        """An op's first result. Returns the values that the tensor has afterwards."""

    def keep_batch(self, tensor: Tensor, batch: Batch) -> Tensor:
        """Returns the tensor that the script is to get."""

    def traced(self, tags: list[Tag]) -> None:
        """The ops of these tags have led to a loss, whose backward pass is about to run."""

    def differentiated(self) -> None: ...

    def before_update(self) -> None: ...

    def close(self) -> None:
        """The step is complete."""

    def went_on(self) -> None:
        """The script begins a step after the last one that is compared."""


class Side(Listener):
    """The listener of either script, and the `Observer` of its ops.

    What it describes as one step is closed only when the next one begins. So it takes in all optimizers that update in
    a row, and all that the script does to its weights afterwards. The tracker counts each of those updates as a step,
    but two ports may divide the same weights among other numbers of optimizers, and then only the whole rows agree.
    """

    SEES_INFERENCE_MODE: ClassVar[bool] = False

    def __init__(self, tracker: Tracker, plan: AlignPlan, make_role: Callable[[Side], SideRole]) -> None:
        framework = tracker.framework
        self.plan, self.step_files, self.adapter = plan, StepFiles(Path(plan.tape)), align.adapter(framework.name)
        self.tracker, self._session, self._models = tracker, tracker.session, tracker.models
        self._state, self._fingerprint = framework.state, framework.fingerprint
        self.weights = Weights(self._models, framework, self.adapter)
        self.objects = TrainingObjects(self.adapter)
        self.graph = Graph(framework, self.adapter, self._models, self.weights, self)
        self.step = AlignStep(0, framework.name)
        self.over = False
        """All the steps that were asked for are done."""
        self._stale, self._has_updated, self._calls_without_optimizer = True, False, 0
        self._batch_values, self._process, self._frozen = 0, os.getpid(), False
        self._awaited: Any = None
        """The optimizer whose closure is running."""
        self._role = make_role(self)

    # Ops.

    def _ours(self) -> bool:
        return threading.current_thread() is threading.main_thread() and os.getpid() == self._process

    def _in_forward_pass(self) -> bool:
        updating = self._awaited is None and self.tracker.is_updating
        only_infers = self._calls_without_optimizer > _CALLS_BEFORE_TRAINING and not self.objects.optimizers
        return not (updating or running.backward or self.over or only_infers) and self._ours()

    def active(self) -> bool:
        return not own_work.active and self._in_forward_pass()

    def op(self, op: Op) -> Any:
        with own_work(), numpy.errstate(all="ignore"):
            with self._session.guarded():
                if self._stale and self.objects.optimizers:
                    self._refresh()
                seen = self.graph.weights_of(op)
                matters = self.graph.matters(op, seen)
                if op.overwrites is not None and seen and not matters:
                    self.called_by_script("write")
            if not matters:
                return op.run()
            if op.moves and len(seen) == len(op.operands) == 1:
                parts = nesting.find(result := op.run(), self._fingerprint.is_tensor)
                if all(map(self.weights.seen_in, parts)):
                    return result  # a view is not yet a use
            with self._session.guarded():
                if seen and self.graph.meets_data(op, seen):
                    self._begin()
                plan = self.graph.plan(op, seen)
            result = op.run()
            with self._session.guarded():
                return self.graph.ran(op, plan, result)

    def using(self, held: LiveWeight, use: WeightUse) -> None:
        if not self.over:
            self._role.use(held, use)

    def computed(self, tag: Tag, tensor: Tensor, values: Array, op: Op) -> Array:
        return self._role.computed(tag, tensor, values, op)

    def fetch(self, run: Callable[[], Any]) -> Any:
        if not self.active():
            return run()
        with own_work():
            fetched = run()
            with self._session.guarded():
                tensors = nesting.find(fetched, self._fingerprint.is_tensor)
                fed = {id(tensor): other for tensor in tensors if (other := self.batch(tensor)) is not tensor}
                return nesting.swap(fetched, fed) if fed else fetched

    def batch(self, tensor: Tensor) -> Tensor:
        values = self.adapter.read(tensor)
        if values is None or not values.ndim or values.size > _LARGEST_BATCH:
            return tensor
        self._batch_values += values.size
        if self._batch_values > _BATCH_VALUES_PER_STEP:
            return tensor
        batch = Batch(
            self.graph.epoch, self.step_files.batches(self.plan.side).put(values), user_site(), is_mask(values)
        )
        return self._role.keep_batch(tensor, batch)

    # Steps.

    def _go_on(self) -> NoReturn:
        self._role.went_on()
        self._session.halt(differed=False)

    @override
    def backward_begins(self, losses: object) -> None:
        if self.over and self._ours():
            self._go_on()
        if self.tracker.is_updating and self._awaited is None:
            self.refuse("Its optimizer makes several passes in one step, as LBFGS does. `align` cannot follow that.")
        if self._ours():
            self._add_losses(nesting.find(losses, self._fingerprint.is_tensor))

    def _add_losses(self, losses: list[Tensor]) -> None:
        self._begin()
        if self.over:
            self._go_on()
        step, tags = self.step, [tag for loss in losses if (tag := self.graph.tag(loss)) is not None]
        self.called_by_script("backward")
        self._trace(tags)
        if not step.losses:
            gradients = (self.adapter.gradient(self.weights.held[number].tensor) for number in step.weights)
            step.carried = any(each is not None and each.any() for each in gradients)
        step.passes += 1
        step.losses += [tag.node.number for tag in tags]
        total = sum(
            float(values.sum(dtype=float)) for loss in losses if (values := self.adapter.read(loss)) is not None
        )
        step.loss = (step.loss or 0.0) + total / self.objects.scale()

    def _trace(self, tags: list[Tag]) -> None:
        step = self.step
        fresh = [tag for tag in ancestry(tags) if tag.node.number not in step.nodes]
        for tag in fresh:
            step.nodes[tag.node.number] = tag.node
            step.epsilon = max(step.epsilon, tag.epsilon)
            for use in tag.node.uses:
                step.weights[use.weight] = self.weights.describe(self.weights.held[use.weight])
        with numpy.errstate(all="ignore"):
            self._role.traced(fresh)

    @override
    def backward_ended(self) -> None:
        if not self._ours():
            return
        with numpy.errstate(all="ignore"):
            self._role.differentiated()
        if (optimizer := self._awaited) is not None:
            self._awaited = None
            self._treat(optimizer)

    def refuse(self, reason: str) -> NoReturn:
        self._session.report(Problem(reason))
        self.tracker.stream.open()
        self._session.halt(differed=False)

    def _require_one_process(self) -> None:
        if int(os.environ.get("WORLD_SIZE") or os.environ.get("PADDLE_TRAINERS_NUM") or 1) > 1 or self._state.rank():
            self.step_files.several_processes.touch()
            self.refuse("It runs on several processes.")

    @override
    def update_begins(self, update: Update) -> None:
        if not self._ours() or self.over:
            return
        self._require_one_process()
        self.tracker.stream.open()
        self.called_by_script("step")
        if update.with_closure:  # Lightning passes its forward and backward pass as one
            self._awaited = update.optimizer
        else:
            self._treat(update.optimizer)

    def _treat(self, optimizer: Any) -> None:
        step = self.step
        if len(self.objects.optimizers) > 1:  # what has been computed already may be for the next one's loss
            self._trace(self.graph.awaiting())
        step.idle = [self.weights.describe(held) for held in self.weights.held if held.number not in step.weights]
        numbers = {id(held.tensor): held.number for held in self.weights.held if not held.statistic}
        for parameter, update_rule in self.objects.update_rules(optimizer):
            if (number := numbers.get(id(parameter))) in step.weights:
                step.update_rules[number] = update_rule
                step.applied[number] = norm(gradient := self.adapter.gradient(parameter))
                if gradient is None:
                    step.without_gradient.add(number)
            elif norm(self.adapter.gradient(parameter)):
                name = "a parameter" if number is None else self.weights.held[number].name
                self.refuse(f"It trains {name} through ops that are not seen, or without calling `backward`.")
        with numpy.errstate(all="ignore"):
            self._role.before_update()

    def clipped(self, parameter: Tensor, gradient: Tensor) -> None:
        with own_work(), self._session.guarded():
            if (seen := self.weights.seen_in(parameter)) and (values := self.adapter.read(gradient)) is not None:
                self.step.applied[seen.held.number] = norm(values)

    @override
    def update_ended(self, update: Update) -> None:
        self._awaited = None
        if self._ours() and not self._has_updated:
            self._has_updated = True
            self.graph.next_epoch()

    def _begin(self) -> None:
        """Close the step before, if there is one."""
        if not self._has_updated or self.over:
            return
        self._has_updated, self._batch_values, ended = False, 0, self.step
        with numpy.errstate(all="ignore"):
            self._role.close()
        self.step = AlignStep(ended.index + 1, ended.framework, weights=dict(ended.weights), calls=dict(ended.calls))
        self.over |= self.step.index >= self.plan.steps
        self._stale = True

    def _refresh(self) -> None:
        self._stale = False
        self.weights.refresh(each for optimizer in self.objects.optimizers for each in self._state.optimized(optimizer))

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        self._require_one_process()
        if not self.objects.optimizers:
            self._calls_without_optimizer += 1
        if not self._in_forward_pass():
            return
        if not self._frozen:  # else the graph's many objects make the collector go through all imports often
            self._frozen = True
            gc.collect()
            gc.freeze()
        self._begin()
        if self._stale or self.step.index == 0:
            self._refresh()
        if not self.over:
            self._role.entering()
            with numpy.errstate(all="ignore"):
                self.graph.enter(inputs, model=self._models.model_of(module) is not None)

    @override
    def module_built(self, module: Module) -> None:
        self._stale = True
        mark_built(module)

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        self._stale = True
        self.objects.add(role, thing)

    @override
    def loading(self, thing: Any) -> None:
        if self._state.is_module(thing):
            self.called_by_script("load")

    def called_by_script(self, what: str) -> None:
        if (site := user_site()) is not None:
            self.step.calls[what] = site
            self.step.wrote |= what == "write" and self._has_updated
        if what in ("write", "load"):
            self._role.weights_written()

    def dropped(self, setting: str) -> None:
        if self.step.index == 0 and self.active():
            built = layer_built_at(running.modules[-1]) if running.modules else None
            self.step.dropouts.append(DropoutCall(setting, built or user_site()))

    @override
    def script_ended(self) -> None:
        if self._ours():
            self._begin()
