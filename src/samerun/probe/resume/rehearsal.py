"""A recorder that also describes, captures or puts back the state with which a step opens."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from samerun.callsite import Site, user_site
from samerun.frameworks import nesting
from samerun.frameworks.position import flagged, here
from samerun.frameworks.protocols import Framework, Module
from samerun.probe import lineage
from samerun.probe.files import FileGuard
from samerun.probe.lines import LineWatcher
from samerun.probe.optimizers import ByHand
from samerun.probe.recorder import Recorder
from samerun.probe.resume import values
from samerun.probe.resume.generators import Generators
from samerun.probe.resume.inventory import Inventory
from samerun.probe.resume.pieces import Piece, Pieces
from samerun.probe.resume.saves import Saves
from samerun.probe.resume.transfer import Capture, Feed
from samerun.probe.session import Session
from samerun.record.events import EpochBegan, Holding
from samerun.record.resuming import STATE_FOLDER, Resuming, Role


class Stage:
    """What a process has once, whichever frameworks it imports."""

    def __init__(self, session: Session, plan: Resuming, lines: LineWatcher, guard: FileGuard) -> None:
        self.session, self.plan, self.lines = session, plan, lines
        self.generators = Generators(session)
        self.saves = guard.observer = Saves(session, self.generators.saving)
        if plan.capture or plan.donor:
            lines.leaving.append(self.generators.at_line)
            os.register_at_fork(after_in_child=self.generators.pause)


class Rehearsal(Recorder):
    def __init__(self, stage: Stage, framework: Framework) -> None:
        super().__init__(stage.session, framework)
        self._stage, self._plan, self._generators = stage, stage.plan, stage.generators
        self._pieces, self._values = Pieces(framework, self.models), values.Values(framework)
        parts = framework, self._pieces, self._generators
        self._inventory, self._capture, self._feed = Inventory(*parts), Capture(*parts), Feed(*parts, self._donors_step)
        self._opened = self._has_called = self._has_taught = False
        self._opened_at: Site | None = None
        self._saves_at_backward: int | None = None
        self._generators.attach(framework)
        framework.resuming.watch_objects(self._built, self._pieces.loading)
        if self._plan.capture or self._plan.donor:
            framework.resuming.watch_fetches(self._generators.fetching)
        self._watch_generators()

    def _watch_generators(self) -> None:
        if self._plan.capture:
            self._generators.follow()
        elif self._plan.donor and (trail := self._file("trail", self._plan.donor)).exists():
            self._generators.lead(values.fetch(trail), self._plan.put_back)

    def _built(self, role: Role, thing: Any) -> None:
        self._pieces.built(role, thing)
        # Only now does a child process turn out to be a rank, and which, rather than a loader's worker.
        if role is Role.OPTIMIZER and not (self._steps or self._has_called):
            with self._inside():
                self._watch_generators()

    def _file(self, name: str, folder: str | None = None) -> Path:
        return Path(folder or self.session.folder, STATE_FOLDER, f"{lineage.role(self._state.rank())}-{name}.pickle")

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        with self.session.guarded(), flagged("inside_probe"):
            yield

    def built(self, module: Module) -> None:
        super().built(module)
        self._pieces.built(None, module)

    def iterating(self, loader: Any) -> None:
        super().iterating(loader)
        self.session.report_once(EpochBegan(self._steps, id(loader)))
        size = None
        with contextlib.suppress(Exception):  # a stream has no length, and says so in its own way
            size = len(loader.dataset)
        self._generators.moment(f"pass over {size}")

    def called(self, module: Module, inputs: object) -> None:
        if not here.inside_probe and (self._plan.describe_at is not None or self._plan.donor):
            with self._inside():
                self._before_call(module, inputs)
        super().called(module, inputs)

    def _before_call(self, module: Module, inputs: object) -> None:
        is_model = self.models.model_of(module) is not None
        if not self._state.records_gradients():
            # A teacher or a target network runs before the step opens.
            if is_model and self._plan.donor and not (self._steps or self._has_called or self._has_taught):
                self._has_taught = True
                self._put_back(self._pieces.of_models())
            return
        # A call in evaluation mode may be an evaluation without `no_grad`, so a later one opens the step again.
        training, site = bool(getattr(module, "training", True)), user_site()
        is_new = training or not self._has_called or site != self._opened_at
        if is_model and (self._saved_within_step() or (is_new and not self._opened)):
            self._open()
            self._opened, self._has_called, self._opened_at = training, True, site
        self._pass_batch(inputs, (type(module).__name__, training))

    def _pass_batch(self, inputs: object, callee: object) -> None:
        tensors = nesting.find(inputs, self._fingerprint.is_tensor)
        batch = [tensor for tensor in tensors if not self._state.is_computed(tensor)]
        if self._plan.capture_batches and self._is_capturing():
            self._capture.call(callee, batch)
        elif self._plan.follow_batches:
            self._feed.call(callee, batch, self._plan.left_out)

    def _saved_within_step(self) -> bool:
        """A checkpoint amid the micro-batches of a step is taken up there, so the step opens again."""
        return not self._plan.donor and self._saves_at_backward not in (None, self._stage.saves.count)

    def differentiating(self, losses: object) -> None:
        if not here.inside_probe:
            with self._inside():
                if not (self._opened or self._has_called):  # a script without modules
                    self._open()
                self._opened, self._saves_at_backward = True, self._stage.saves.count
        super().differentiating(losses)

    def _open(self) -> None:
        plan, accumulating = self._plan, self._saved_within_step()
        self._saves_at_backward = None
        if self._steps == 0 and plan.donor:
            self._generators.opening()
            self._generators.stop()
            self._put_back(self._inventory.take(gradients=True))
        elif plan.describe_at is not None and self._steps in (0, plan.describe_at):
            pieces = self._inventory.take(gradients=accumulating or plan.describe_at == 0)
            held = self._inventory.describe(pieces)
            self.session.report(Holding(lineage.role(self._state.rank()), self._steps, held))
            if plan.capture and self._steps == 0:
                self._capture.note_first(pieces)
            elif plan.capture:
                self._capture.reopen()
                values.store(self._file("opening"), {each.key: self._values.freeze(each.entries) for each in pieces})
                values.store(self._file("trail"), self._generators.opening())

    def _put_back(self, pieces: Iterable[Piece]) -> None:
        path = self._file("opening", self._plan.donor)
        donated = values.fetch(path) if path.exists() else {}
        # Settings last, since a Paddle scheduler holds the learning rate too.
        for piece in sorted(pieces, key=lambda piece: piece.role is Role.SETTINGS):
            if piece.key in self._plan.put_back and piece.key in donated:
                piece.write(self._values.thaw(donated[piece.key]))

    def _donors_step(self) -> Any:
        if not (path := self._file(f"step{self._steps}", self._plan.donor)).exists():
            self.session.halt(differed=False)
        return values.fetch(path)

    def _is_capturing(self) -> bool:
        return self._plan.capture and self._steps >= (self._plan.describe_at or 0) and not self._capture.is_full

    def _halt_if_far_enough(self) -> None:
        first, window = self._stage.saves.first, self._plan.window
        if self._steps == self._plan.stop_at or (first and window and self._steps >= first + window):
            self._look_back()
            self.session.halt(differed=False)

    def updating(self, optimizer: Any, *, with_closure: bool) -> None:
        with self._inside():
            if not with_closure:  # else the step opens inside the update
                self._halt_if_far_enough()
            if self._is_capturing():
                self._capture.update(optimizer)
            elif self._plan.follow_rates:
                self._feed.update(optimizer)
        super().updating(optimizer, with_closure=with_closure)

    def updated(self, optimizer: Any, *, skipped: bool) -> None:
        self._end_step()
        super().updated(optimizer, skipped=skipped)

    def moved(self, update: ByHand) -> None:
        self._end_step()
        super().moved(update)

    def _end_step(self) -> None:
        with self._inside():
            self._halt_if_far_enough()
            if self._is_capturing():
                self._generators.stop()
                self._capture.end_step(self._file(f"step{self._steps - (self._plan.describe_at or 0)}"))
            self._feed.end_step()
            self._opened, self._has_called, self._saves_at_backward = False, False, None
            self._generators.next_step()
            self._stage.lines.visits.clear()
