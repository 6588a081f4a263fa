"""The step tracker. It alone knows what a step is, and turns a framework's hooks into events for the listeners.

A step ends with one update: an optimizer's, an engine's, one that a gradient scaler skips, or one written by hand.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Concatenate, NoReturn, ParamSpec

from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Framework, Module, Reader, Tensor
from samerun.patching import Function, replace
from samerun.probe import imports
from samerun.probe.core import saves
from samerun.probe.core.by_hand import HandUpdates
from samerun.probe.core.events import Listener, Update
from samerun.probe.core.models import Models
from samerun.probe.core.stream import Stream
from samerun.probe.session import Session
from samerun.record.events import Exited
from samerun.record.resume import StateRole
from samerun.record.watch import Unguardable

P = ParamSpec("P")


class _Updates(threading.local):
    def __init__(self) -> None:
        self.running: Update | None = None
        self.within_scaler = self.preparing = False
        self.count = 0
        """How often an optimizer's `step` has been called."""


class Tracker:
    """One for each framework that the script imports. It is that framework's `HookReceiver`."""

    def __init__(self, session: Session, framework: Framework) -> None:
        self.session, self.framework, self.models = session, framework, Models(framework)
        self._handlers: dict[Function, list[tuple[Function, bool]]] = defaultdict(list)
        """For each method of `Listener`: the methods that override it, and whether their listener is essential."""
        self._updates = _Updates()
        self._by_hand: HandUpdates | None = None
        self._is_setting_up = False
        """An optimizer has been built or loaded, and no call of a model or backward pass has come since."""
        self.before_write: Callable[[Any], None] = lambda _path: None
        """Told of each file that a framework writes without Python's audit hook."""
        self._begin_process()

    def _begin_process(self) -> None:
        self.lock = threading.RLock()
        self.steps = 0
        """How many have ended."""
        self.stream = Stream(self.session, self.framework.state)
        self._finalizer: weakref.finalize[..., Any] | None = None
        self._last_weights: list[Tensor] = []

    def install(self) -> None:
        """Patch the framework, and follow the process through its forks to its exit."""

        def exiting(original: Function) -> Function:
            def exit_now(status: int) -> None:
                self.exiting(failing=status != 0)
                original(status)

            return exit_now

        self.framework.hooks.install(self)
        saves.follow_libraries(self.framework.name, self.saving)
        os.register_at_fork(after_in_child=self.forked)
        atexit.register(self.exiting)
        replace(os, "_exit", exiting)

    def listen(self, listeners: Sequence[Listener], *, by_hand: bool = True, more_events: type = Listener) -> None:
        """Call it once, with all listeners in their order. With `by_hand`, updates without an optimizer are steps.

        `more_events` is a class like `Listener`, with the events that one command adds and emits itself.
        """
        for listener in listeners:
            for name, event in {**vars(Listener), **vars(more_events)}.items():
                if callable(event) and getattr(type(listener), name, event) is not event:
                    self._handlers[event].append((getattr(listener, name), listener.ESSENTIAL))
        hooks = self.framework.hooks
        # These hooks cost time or add frames to the script's stack, so they wait until a listener needs them.
        for follow, events in (
            (hooks.follow_objects, (Listener.object_built, Listener.loading, Listener.scaling)),
            (hooks.follow_fetches, (Listener.fetch_begins, Listener.fetch_ended)),
            (hooks.follow_values, (Listener.tensor_read,)),
            (hooks.follow_reads, (Listener.non_finite_read,)),
        ):
            if any(self._handlers[event] for event in events):
                follow(self)
        if by_hand:
            self._by_hand = HandUpdates(self)
            hooks.follow_grad(self)

    @property
    def is_updating(self) -> bool:
        """This thread is inside an optimizer's `step`."""
        return self._updates.running is not None

    def emit(self, event: Callable[Concatenate[Listener, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Tell the listeners of an event, unless samerun's own work has caused it."""
        handlers = self._handlers[event]
        if not handlers or own_work.active:
            return
        own_work.active = True  # without its context manager, which would take longer than most events do
        try:
            with self.lock:
                for handler, essential in handlers:
                    if essential:
                        handler(*args, **kwargs)
                    elif not self.session.broken:
                        try:
                            handler(*args, **kwargs)
                        except Exception as error:
                            self.session.fail(error)
        finally:
            own_work.active = False

    def end_step(self, event: Callable[Concatenate[Listener, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        with self.lock:
            self.emit(event, *args, **kwargs)
            self.session.steps = self.steps = self.steps + 1
            self.emit(Listener.step_ended)

    def halt(self) -> NoReturn:
        """Stop the run between two steps."""
        self._end_run()
        self.session.halt(differed=False)

    # What the hooks call. `HookReceiver` describes each.

    def guarded(self) -> AbstractContextManager[None]:
        return self.session.guarded()

    def cannot_follow(self, what: str) -> None:
        self.session.cannot_follow(what)

    def after_import(self, name: str, patch: Callable[[], None]) -> None:
        imports.after_import(name, self.session.guard(patch))

    def module_built(self, module: Module) -> None:
        if not own_work.active:
            with self.lock:
                self.models.add(module)
            self.emit(Listener.module_built, module)

    def optimizer_created(self, optimizer: Any) -> None:
        self.session.optimizers.add(id(optimizer))
        self._is_setting_up = not self.steps
        if self._by_hand is not None:
            self._by_hand.leave_to_optimizers()

    def object_built(self, role: StateRole, thing: Any) -> None:
        self.emit(Listener.object_built, role, thing)

    def engine_built(self, name: str, optimizer: Any) -> None:
        self.session.report_once(Unguardable(name))
        self.emit(Listener.engine_built, name, optimizer)

    def loading(self, thing: Any) -> None:
        self.emit(Listener.loading, thing)

    def optimizer_loading(self, optimizer: Any, state: object) -> None:
        self._is_setting_up = not self.steps
        self.emit(Listener.loading, optimizer)
        self.emit(Listener.optimizer_loading, optimizer, state)

    def epoch_begins(self, loader: Any) -> None:
        self.emit(Listener.epoch_begins, loader)

    @contextmanager
    def fetching(self, indices: object) -> Iterator[None]:
        self.emit(Listener.fetch_begins, indices)
        try:
            yield
        finally:
            self.emit(Listener.fetch_ended)

    def call_begins(self, module: Module, inputs: object) -> None:
        self._is_setting_up = False
        if self._by_hand is not None:
            self._by_hand.before_call(module)
        self.emit(Listener.call_begins, module, inputs)

    def call_ended(self, module: Module, inputs: object, outputs: object) -> None:
        self.emit(Listener.call_ended, module, inputs, outputs)
        if not (self.framework.state.records_gradients() and getattr(module, "training", True)):
            self.emit(Listener.evaluated, module, inputs, outputs)

    def saving(self, thing: object, paths: Sequence[Any] = ()) -> None:
        for path in paths:
            self.before_write(path)
        self.emit(Listener.serializing, thing)
        if own_work.active or self.session.broken or not self._handlers[Listener.saving]:
            return
        with self.session.guarded():
            with own_work():
                save = saves.SavedTensors(self.framework, self.models).of(thing)
            if save.model or save.others:
                for catch_up in self.session.catch_up:
                    catch_up()
                self.emit(Listener.saving, save)

    def targets_given(self, targets: object) -> None:
        self.emit(Listener.targets_given, targets)

    def tensor_read(self, tensor: Tensor, reader: Reader) -> None:
        self.emit(Listener.tensor_read, tensor, reader)

    def non_finite_read(self, tensor: Tensor) -> None:
        self.emit(Listener.non_finite_read, tensor)

    def scaling(self, scaler: Any, losses: object) -> None:
        self.emit(Listener.scaling, scaler, losses)

    def backward_begins(self, losses: object) -> None:
        if own_work.active:
            return
        self._is_setting_up = False
        if self._by_hand is not None:
            self._by_hand.before_pass(losses, None)
        if (targets := self.saved_targets(losses)) is not None:
            self.emit(Listener.targets_given, targets)
        self.emit(Listener.backward_begins, losses)

    def saved_targets(self, losses: object) -> list[Tensor] | None:
        before, own_work.active = own_work.active, True
        try:
            return self.framework.graphs.saved_targets(losses)
        finally:
            own_work.active = before

    def backward_ended(self) -> None:
        if self._by_hand is not None:
            self._by_hand.after_pass(None)
        self.emit(Listener.backward_ended)

    def grad_begins(self, losses: object, inputs: Sequence[Tensor]) -> None:
        if self._by_hand is not None:
            self._by_hand.before_pass(losses, inputs)

    def grad_ended(self, gradients: Sequence[Tensor | None]) -> None:
        if self._by_hand is not None:
            self._by_hand.after_pass(gradients)

    @contextmanager
    def updating(self, optimizer: Any, *, with_closure: bool) -> Iterator[None]:
        updates = self._updates
        updates.count += 1
        is_nested = updates.running is not None  # subclasses and wrappers call `step` within `step`
        if updates.preparing or is_nested or (not with_closure and self._is_idle(optimizer)):
            yield
            return
        with self._running(Update(optimizer, with_closure, scaled=updates.within_scaler)):
            yield

    def _is_idle(self, optimizer: Any) -> bool:
        """Whether its `step` will do nothing. Scripts call one before training, so that a scheduler does not warn.

        Only the framework's own optimizers are known to change nothing without gradients.
        """
        if not self._is_setting_up or not type(optimizer).__module__.startswith(f"{self.framework.name}."):
            return False
        state = self.framework.state
        return all(state.gradient(parameter) is None for parameter in state.optimized(optimizer))

    @contextmanager
    def engine_updating(self, optimizer: Any, *, scaled: bool, skipped: Callable[[], bool]) -> Iterator[None]:
        update = Update(optimizer, scaled=scaled, by_engine=True)
        with self._running(update):
            yield
            update.skipped |= skipped()

    @contextmanager
    def _running(self, update: Update) -> Iterator[None]:
        self._begin_update(update)
        self._updates.running = update
        try:
            yield
        finally:
            self._updates.running = None
        self._end_update(update)

    @contextmanager
    def scaler_updating(self, optimizer: Any) -> Iterator[None]:
        updates = self._updates
        nested, count, updates.within_scaler = updates.within_scaler, updates.count, True
        try:
            yield
        finally:
            updates.within_scaler = nested
        if nested or updates.count > count:
            return
        # The scaler has not called the optimizer.
        if updates.running is not None:  # an engine has called the scaler
            updates.running.skipped = True
            return
        update = Update(optimizer, scaled=True, skipped=True)
        self._begin_update(update)
        self._end_update(update)

    @contextmanager
    def preparing_optimizers(self) -> Iterator[None]:
        before, self._updates.preparing = self._updates.preparing, True
        try:
            yield
        finally:
            self._updates.preparing = before

    def _begin_update(self, update: Update) -> None:
        if self._by_hand is not None and not update.with_closure:
            self._by_hand.before_optimizer()
        self.emit(Listener.update_begins, update)

    def _end_update(self, update: Update) -> None:
        if own_work.active:
            return
        if self._by_hand is not None:
            self._by_hand.after_optimizer()
        self.end_step(Listener.update_ended, update)
        try:
            self._keep_weights(update.optimizer)
        except Exception as error:
            self.session.fail(error)

    def _keep_weights(self, optimizer: Any) -> None:
        """A script's `main` frees its weights before the process ends. This keeps them as long as their optimizer."""
        parameters = self.framework.state.optimized(optimizer)
        if self._finalizer is not None and (waiting := self._finalizer.peek()):
            owner, _, (_, kept), _ = waiting
            if owner is optimizer:
                kept[:] = parameters
                return
            self._finalizer.detach()
        self._finalizer = weakref.finalize(optimizer, self._optimizer_freed, os.getpid(), list(parameters))
        self._finalizer.atexit = False

    # The end of a process.

    def _optimizer_freed(self, pid: int, parameters: list[Tensor]) -> None:
        # The garbage collector may call this anywhere: in a fork, within an event, or amid a compiler's fake tensors.
        if pid == os.getpid():
            try:
                self._call_now(Listener.last_weights, parameters)
            except Exception:
                self._last_weights += parameters

    def _call_now(self, event: Function, *args: object) -> None:
        """Unlike `emit`, this works within another event, and leaves exceptions to the caller."""
        with own_work():
            for handler, _ in self._handlers[event]:
                handler(*args)

    def _end_run(self) -> None:
        if self._finalizer is not None and (waiting := self._finalizer.detach()):
            self._optimizer_freed(*waiting[2])
        with self.session.guarded():
            if self._last_weights:
                self._call_now(Listener.last_weights, self._last_weights)
            self._call_now(Listener.run_ended)

    def exiting(self, *, failing: bool = False) -> None:
        if own_work.active:
            return
        if self._by_hand is not None:
            self._by_hand.at_exit()
        self.emit(Listener.script_ended)
        if self.stream.writer is not None:
            self._end_run()
            # Python sets `last_value` when it prints an exception that nothing caught.
            self.session.report(Exited(self.stream.writer.name, failing or hasattr(sys, "last_value")))

    def forked(self) -> None:
        self._begin_process()
        if self._by_hand is not None:
            self._by_hand.forget_passes()
        self._call_now(Listener.forked)
