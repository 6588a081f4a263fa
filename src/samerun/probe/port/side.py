"""What both sides of `align` do alike: cut a script's doings into steps, and describe each."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy

from samerun.callsite import user_site
from samerun.frameworks import nesting
from samerun.frameworks.porting import Op, mark, marked, porting_of
from samerun.frameworks.position import flagged, here
from samerun.frameworks.protocols import Framework, Module, Tensor
from samerun.probe.port.equipment import Equipment
from samerun.probe.port.graph import Graph, Tag, ancestry
from samerun.probe.port.tolerances import norm
from samerun.probe.port.weights import Held, Weights, is_librarys
from samerun.probe.recorder import Recorder, shielded
from samerun.probe.session import Session
from samerun.record.events import Problem
from samerun.record.porting.batches import is_mask
from samerun.record.porting.plan import Aligning
from samerun.record.porting.sketches import Array
from samerun.record.porting.steps import Batch, Dropout, Step, Use
from samerun.record.porting.tape import Tape
from samerun.record.resuming import Role as Built

_LARGEST_BATCH = 1 << 26
_BATCH_VALUES_PER_STEP = 1 << 27
"""An evaluation between two steps may go through any amount of data."""


class Side(Recorder):
    """A step closes only when the next one shows itself. So it takes in every optimizer that steps in a row, and all
    that the script does to its weights afterwards."""

    def __init__(self, session: Session, plan: Aligning, framework: Framework) -> None:
        super().__init__(session, framework)
        porting = porting_of(framework.name)
        self.plan, self.tape = plan, Tape(Path(plan.tape))
        self.flow, self.updates, self._chance = porting.flow, porting.updates, porting.chance
        self.weights = Weights(self.models, framework, self.flow)
        self.equipment = Equipment(self.updates)
        self.graph = Graph(framework, self.flow, self.models, self.weights, self)
        self.step = Step(0, framework.name)
        self.over = False
        """All the steps that were asked for are done."""
        self._stale, self._has_updated, self._in_backward = True, False, False
        self._batch_values, self._process, self._frozen = 0, os.getpid(), False
        self._awaited: Any = None
        """The optimizer whose closure is running."""

    # What the two sides do differently.

    def entering(self) -> None:
        """An outermost module is called."""

    def use(self, held: Held, use: Use) -> None: ...

    def computed(self, tag: Tag, tensor: Tensor, values: Array, op: Op) -> Array:
        return values

    def keep_batch(self, tensor: Tensor, batch: Batch) -> Tensor:
        return tensor

    def traced(self, tags: list[Tag]) -> None:
        """These led to a loss, whose backward pass is about to run."""

    def differentiated(self) -> None: ...

    def before_update(self) -> None: ...

    def close(self) -> None: ...

    def go_on(self) -> None:
        """The script begins a further step."""
        self.session.halt(differed=False)

    # Ops.

    def attach(self) -> None:
        self.flow.follow(self)
        self._chance.neutralise(self._dropped, self.graph.draws.permutation)
        self.updates.watch(self._called_by_script, self._clipped)
        self._framework.resuming.watch_objects(self._object_built, self._loading)

    def _ours(self) -> bool:
        return threading.current_thread() is threading.main_thread() and os.getpid() == self._process

    def active(self) -> bool:
        updating = here.updating and self._awaited is None
        return not (here.inside_probe or updating or self._in_backward or self.over) and self._ours()

    def op(self, op: Op) -> Any:
        with flagged("inside_probe"), numpy.errstate(all="ignore"):
            with self.session.guarded():
                if self._stale and self.equipment.optimizers:
                    self._refresh()
                seen = self.graph.weights_of(op)
                matters = self.graph.matters(op, seen)
                if op.overwrites is not None and seen and not matters:
                    self._called_by_script("write")
            if not matters:
                return op.run()
            if op.moves and len(seen) == len(op.operands) == 1:
                parts = nesting.find(result := op.run(), self._fingerprint.is_tensor)
                if all(map(self.weights.seen_in, parts)):
                    return result  # a view is not yet a use
            with self.session.guarded():
                if seen and self.graph.meets_data(op, seen):
                    self._begin()
                plan = self.graph.plan(op, seen)
            result = op.run()
            with self.session.guarded():
                return self.graph.ran(op, plan, result)

    def using(self, held: Held, use: Use) -> None:
        if not self.over:
            self.use(held, use)

    def fetch(self, run: Callable[[], Any]) -> Any:
        if not self.active():
            return run()
        with flagged("inside_probe"):
            fetched = run()
            with self.session.guarded():
                tensors = nesting.find(fetched, self._fingerprint.is_tensor)
                fed = {id(tensor): other for tensor in tensors if (other := self.batch(tensor)) is not tensor}
                return nesting.swap(fetched, fed) if fed else fetched

    def batch(self, tensor: Tensor) -> Tensor:
        values = self.flow.read(tensor)
        if values is None or not values.ndim or values.size > _LARGEST_BATCH:
            return tensor
        self._batch_values += values.size
        if self._batch_values > _BATCH_VALUES_PER_STEP:
            return tensor
        batch = Batch(self.graph.epoch, self.tape.batches(self.plan.side).put(values), user_site(), is_mask(values))
        return self.keep_batch(tensor, batch)

    def backward(self, losses: list[Tensor], run: Callable[[], Any]) -> Any:
        if self.over and self._ours():
            self.go_on()
        if here.updating and self._awaited is None and not self._in_backward:
            self._refuse("Its optimizer makes several passes in one step, as LBFGS does. `align` cannot follow that.")
        if not self.active():
            return run()
        self._before_backward(losses)
        self._in_backward = True
        try:
            result = run()
        finally:
            self._in_backward = False
        self._after_backward()
        return result

    # Steps.

    @shielded
    def _before_backward(self, losses: list[Tensor]) -> None:
        self._begin()
        if self.over:
            self.go_on()
        step, tags = self.step, [tag for loss in losses if (tag := self.graph.tag(loss)) is not None]
        self._called_by_script("backward")
        self._trace(tags)
        if not step.losses:
            gradients = (self.updates.gradient(self.weights.held[number].tensor) for number in step.weights)
            step.carried = any(each is not None and each.any() for each in gradients)
        step.passes += 1
        step.losses += [tag.node.number for tag in tags]
        total = sum(float(values.sum(dtype=float)) for loss in losses if (values := self.flow.read(loss)) is not None)
        step.loss = (step.loss or 0.0) + total / self.equipment.scale()

    def _trace(self, tags: list[Tag]) -> None:
        step = self.step
        fresh = [tag for tag in ancestry(tags) if tag.node.number not in step.nodes]
        for tag in fresh:
            step.nodes[tag.node.number] = tag.node
            step.epsilon = max(step.epsilon, tag.epsilon)
            for use in tag.node.uses:
                step.weights[use.weight] = self.weights.describe(self.weights.held[use.weight])
        with numpy.errstate(all="ignore"):
            self.traced(fresh)

    @shielded
    def _after_backward(self) -> None:
        with numpy.errstate(all="ignore"):
            self.differentiated()
        if (optimizer := self._awaited) is not None:
            self._awaited = None
            self._treat(optimizer)

    def _refuse(self, reason: str) -> NoReturn:
        self.session.report(Problem(reason))
        self._open_stream()
        self.session.halt(differed=False)

    def updating(self, optimizer: Any, *, with_closure: bool) -> None:
        super().updating(optimizer, with_closure=with_closure)
        if self._ours() and not self.over:
            self._updating(optimizer, with_closure)

    @shielded
    def _updating(self, optimizer: Any, with_closure: bool) -> None:
        if int(os.environ.get("WORLD_SIZE") or os.environ.get("PADDLE_TRAINERS_NUM") or 1) > 1:
            self._refuse("It trains on several processes, and `align` follows one. Start it as a single process.")
        self._open_stream()
        self._called_by_script("step")
        if with_closure:  # Lightning passes its forward and backward pass as one
            self._awaited = optimizer
        else:
            self._treat(optimizer)

    def _treat(self, optimizer: Any) -> None:
        step = self.step
        if len(self.equipment.optimizers) > 1:  # what has been computed already may be for the next one's loss
            self._trace(self.graph.awaiting())
        step.idle = [self.weights.describe(held) for held in self.weights.held if held.number not in step.weights]
        numbers = {id(held.tensor): held.number for held in self.weights.held if not held.statistic}
        for parameter, treatment in self.equipment.treatments(optimizer):
            if (number := numbers.get(id(parameter))) in step.weights:
                step.treatments[number] = treatment
                step.applied[number] = norm(gradient := self.updates.gradient(parameter))
                if gradient is None:
                    step.without_gradient.add(number)
            elif norm(self.updates.gradient(parameter)):
                name = "a parameter" if number is None else self.weights.held[number].name
                self._refuse(f"It trains {name} through ops that are not seen, or without calling `backward`.")
        with numpy.errstate(all="ignore"):
            self.before_update()

    def _clipped(self, parameter: Tensor, gradient: Tensor) -> None:
        with flagged("inside_probe"), self.session.guarded():
            if (seen := self.weights.seen_in(parameter)) and (values := self.flow.read(gradient)) is not None:
                self.step.applied[seen.held.number] = norm(values)

    def updated(self, optimizer: Any, *, skipped: bool) -> None:
        super().updated(optimizer, skipped=skipped)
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
            self.close()
        self.step = Step(ended.index + 1, ended.framework, weights=dict(ended.weights), calls=dict(ended.calls))
        self.over |= self.step.index >= self.plan.steps
        self._stale = True

    def _refresh(self) -> None:
        self._stale = False
        self.weights.refresh(
            each for optimizer in self.equipment.optimizers for each in self._state.optimized(optimizer)
        )

    def called(self, module: Module, inputs: object) -> None:
        super().called(module, inputs)
        if self.active():
            self._entering(module, inputs)

    @shielded
    def _entering(self, module: Module, inputs: object) -> None:
        if not self._frozen:  # or the graph's many objects would have all imported modules swept again and again
            self._frozen = True
            gc.collect()
            gc.freeze()
        self._begin()
        if self._stale or self.step.index == 0:
            self._refresh()
        if not self.over:
            self.entering()
            with numpy.errstate(all="ignore"):
                self.graph.enter(inputs, model=self.models.model_of(module) is not None)

    def built(self, module: Module) -> None:
        super().built(module)
        self._stale = True
        if "_samerun_built" not in vars(module):  # a deep copy keeps the line of its original
            mark(module, "built")

    def _object_built(self, role: Built, thing: Any) -> None:
        self._stale = True
        with flagged("inside_probe"), self.session.guarded():
            self.equipment.add(role, thing)

    def _loading(self, thing: Any) -> None:
        if self._state.is_module(thing):
            self._called_by_script("load")

    def _called_by_script(self, what: str) -> None:
        if (site := user_site()) is not None:
            self.step.calls[what] = site
            self.step.wrote |= what == "write" and self._has_updated

    def _dropped(self, rate: float) -> None:
        if rate and self.step.index == 0 and self.active():
            built = marked(here.modules[-1], "built") if here.modules and is_librarys(here.modules[-1]) else None
            self.step.dropouts.append(Dropout(float(rate), built or user_site()))

    def _at_exit(self, *, failing: bool = False) -> None:
        if self._ours():
            self._last_step()
        super()._at_exit(failing=failing)

    @shielded
    def _last_step(self) -> None:
        self._begin()
