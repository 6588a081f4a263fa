"""The listeners that describe, capture or put back the state with which a step opens."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samerun.callsite import Site, user_site, user_stack
from samerun.frameworks import nesting
from samerun.frameworks.protocols import Module
from samerun.patching import override
from samerun.probe.core import lineage
from samerun.probe.core.events import ByHand, Listener, Update
from samerun.probe.core.lines import LineWatcher
from samerun.probe.core.tracker import Tracker
from samerun.probe.files import FileGuard
from samerun.probe.resume import values
from samerun.probe.resume.generators import Generators
from samerun.probe.resume.pieces import Inventory, Piece, Pieces
from samerun.probe.resume.saves import Saves
from samerun.probe.resume.trail import TrailFollower
from samerun.probe.resume.transfer import Capture, Feed
from samerun.probe.session import Session
from samerun.record.events import EpochBegan, Holding
from samerun.record.resume import STATE_FOLDER, ResumePlan, StateRole


class ProcessState:
    """What a process has once, whichever frameworks it imports."""

    def __init__(self, session: Session, plan: ResumePlan, lines: LineWatcher, guard: FileGuard) -> None:
        self.plan, self.lines = plan, lines
        self.generators = Generators(session, has_private=plan.has_private_generators)
        self.trail = TrailFollower(session, plan, lines, self.generators)
        self.saves = guard.observer = Saves(session, self._saving, self.trail.reading)
        if plan.capture or plan.donor:
            lines.leaving.append(self.generators.at_line)
            os.register_at_fork(after_in_child=self.generators.pause)

    def _saving(self) -> None:
        self.generators.saving()
        self.trail.writing()


class Fetches(Listener):
    """Tells the generators when a loader reads a batch, which it may do long before the step that uses it."""

    def __init__(self, generators: Generators) -> None:
        self._generators = generators

    @override
    def fetch_begins(self, indices: object) -> None:
        self._generators.moment(f"fetch {indices!r}", scan="fetch")
        self._generators.running_fetches += 1

    @override
    def fetch_ended(self) -> None:
        self._generators.running_fetches -= 1
        self._generators.moment(None, scan="fetch")


class StepOpenings(Listener):
    """A step opens at its first model call with gradients. The state at that moment is what a resume must restore."""

    def __init__(self, tracker: Tracker, process: ProcessState) -> None:
        framework = tracker.framework
        self._tracker, self._session = tracker, tracker.session
        self._state, self._fingerprint = framework.state, framework.fingerprint
        self._process, self._plan, self._generators = process, process.plan, process.generators
        self._pieces, self._values = Pieces(framework, tracker.models), values.Values(framework)
        parts = framework, self._pieces, self._generators
        self._inventory, self._capture, self._feed = Inventory(*parts), Capture(*parts), Feed(*parts, self._donors_step)
        self._opened = self._has_called = self._has_restored_early = False
        self._calls_models = False
        """False in a loader's worker. Its transforms are modules too, but it has no step to take a batch from."""
        self._saves_at_opening = 0
        self._opened_at: Site | None = None
        self._saves_at_backward: int | None = None
        self._backward_passes = self._passes_of_last_step = 0
        self._generators.attach(framework)
        process.trail.values = self._values
        self._watch_generators()

    def _watch_generators(self) -> None:
        if self._plan.capture:
            self._generators.follow()
        elif self._plan.put_back and (history := self._file("history", self._plan.donor)).exists():
            self._generators.lead(values.fetch(history), self._plan.put_back)

    @override
    def object_built(self, role: StateRole, thing: Any) -> None:
        self._pieces.built(role, thing)
        # Only now does a child process turn out to be a rank, and which, rather than a loader's worker.
        if role is StateRole.OPTIMIZER and not (self._tracker.steps or self._has_called):
            self._watch_generators()

    def _file(self, name: str, folder: str | None = None) -> Path:
        return Path(folder or self._session.folder, STATE_FOLDER, f"{lineage.role(self._state.rank())}-{name}.pickle")

    @override
    def module_built(self, module: Module) -> None:
        self._pieces.built(None, module)

    @override
    def loading(self, thing: Any) -> None:
        self._pieces.loading(thing)

    @override
    def serializing(self, thing: object) -> None:
        self._process.trail.serializing(thing)

    @override
    def epoch_begins(self, loader: Any) -> None:
        site = user_site() if self._state.records_gradients() else None
        self._session.report_once(EpochBegan(self._tracker.steps, id(loader), site))
        size = None
        with contextlib.suppress(Exception):  # a stream has no length, and says so in its own way
            size = len(loader.dataset)
        self._generators.moment(f"pass over {size}")

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if self._plan.describe_at is None and not (self._plan.donor or self._plan.follows):
            return
        is_model = self._tracker.models.model_of(module) is not None
        if not self._state.records_gradients():
            # A teacher or a target network runs before the step opens.
            has_begun = self._tracker.steps or self._has_called or self._has_restored_early
            if is_model and self._plan.donor and not has_begun:
                self._has_restored_early = True
                self._put_back(self._pieces.of_models())
            return
        # A call in evaluation mode may be an evaluation without `no_grad`, so a later one opens the step again.
        training, site = bool(getattr(module, "training", True)), user_site()
        is_new = training or not self._has_called or site != self._opened_at
        if is_model and (self._saved_within_step() or self._saved_before_backward() or (is_new and not self._opened)):
            self._open()
            self._saves_at_opening = self._process.saves.count
            self._opened, self._has_called, self._opened_at = training, True, site
        self._calls_models |= is_model
        if self._calls_models:
            self._pass_batch(inputs, (type(module).__name__, training))

    @override
    def forked(self) -> None:
        self._calls_models = False

    def _pass_batch(self, inputs: object, callee: object) -> None:
        tensors = nesting.find(inputs, self._fingerprint.is_tensor)
        batch = [tensor for tensor in tensors if not self._state.is_computed(tensor)]
        if self._plan.capture_batches and self._is_capturing():
            self._capture.call(callee, batch)
        elif self._plan.follow_batches:
            self._feed.call(callee, batch, self._plan.left_out)

    def _saved_before_backward(self) -> bool:
        """Then the calls so far were an evaluation that lacks both `eval()` and `no_grad`. The step opens after it."""
        has_saved = self._saves_at_opening != self._process.saves.count
        return has_saved and self._has_called and self._saves_at_backward is None

    def _saved_within_step(self) -> bool:
        """A checkpoint amid the micro-batches of a step is taken up there, so the step opens again."""
        return not self._plan.donor and self._saves_at_backward not in (None, self._process.saves.count)

    @override
    def backward_begins(self, losses: object) -> None:
        if not (self._opened or self._has_called):  # a script without modules
            self._open()
        self._opened, self._saves_at_backward = True, self._process.saves.count
        self._backward_passes += 1
        self._process.trail.backward_begins()

    def _open(self) -> None:
        plan, accumulating = self._plan, self._saved_within_step()
        self._saves_at_backward = None
        self._process.trail.step_opens()
        if self._tracker.steps == 0 and plan.donor:
            self._generators.opening()
            self._generators.stop()
            self._put_back(self._inventory.take(gradients=True))
        elif plan.describe_at is not None and self._tracker.steps in (0, plan.describe_at):
            pieces = self._inventory.take(gradients=accumulating or plan.describe_at == 0)
            held = self._inventory.describe(pieces)
            stream, iterators = lineage.role(self._state.rank()), self._inventory.iterators()
            passes = self._passes_of_last_step
            self._session.report(Holding(stream, self._tracker.steps, held, user_stack(), iterators, passes))
            if plan.capture and self._tracker.steps == 0:
                self._capture.note_first(pieces)
            elif plan.capture:
                self._capture.reopen()
                values.store(self._file("opening"), {each.key: self._values.freeze(each.entries) for each in pieces})
                values.store(self._file("history"), self._generators.opening())

    def _put_back(self, pieces: Iterable[Piece]) -> None:
        path = self._file("opening", self._plan.donor)
        donated = values.fetch(path) if path.exists() else {}
        # Settings last, since a Paddle scheduler holds the learning rate too.
        for piece in sorted(pieces, key=lambda piece: piece.role is StateRole.SETTINGS):
            if piece.key in self._plan.put_back and piece.key in donated:
                piece.write(self._values.thaw(donated[piece.key]))

    def _donors_step(self) -> Any:
        if not (path := self._file(f"step{self._tracker.steps}", self._plan.donor)).exists():
            self._session.halt(differed=False)
        return values.fetch(path)

    def _is_capturing(self) -> bool:
        return self._plan.capture and self._tracker.steps >= (self._plan.describe_at or 0) and not self._capture.is_full

    def _halt_if_far_enough(self) -> None:
        first, window = self._process.saves.first, self._plan.window
        if self._tracker.steps == self._plan.stop_at or (first and window and self._tracker.steps >= first + window):
            self._tracker.halt()

    @override
    def update_begins(self, update: Update) -> None:
        if not update.with_closure:  # else the step opens inside the update
            self._halt_if_far_enough()
        if self._is_capturing():
            self._capture.update(update.optimizer)
        elif self._plan.follow_rates:
            self._feed.update(update.optimizer)

    @override
    def update_ended(self, update: Update) -> None:
        self._end_step()

    @override
    def hand_update_seen(self, update: ByHand) -> None:
        self._end_step()

    def _end_step(self) -> None:
        self._halt_if_far_enough()
        if self._is_capturing():
            self._generators.stop()
            self._capture.end_step(self._file(f"step{self._tracker.steps - (self._plan.describe_at or 0)}"))
        self._feed.end_step()
        self._opened, self._has_called, self._saves_at_backward = False, False, None
        self._passes_of_last_step, self._backward_passes = self._backward_passes or self._passes_of_last_step, 0
        self._generators.next_step()
        self._process.lines.visits.clear()
