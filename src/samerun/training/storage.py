"""Read and write a run's folder. Only rank 0 does this, so the hosts need no shared disk."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.checkpoints import own
from samerun.errors import CheckpointError, NonFinite, Stopped
from samerun.record.run import Ending
from samerun.training import identity, resume_from
from samerun.training.evaluation import beats, deciding_metric
from samerun.training.folder import BOARD_FOLDER, RunFolder
from samerun.training.history import History
from samerun.training.live import paddle_names
from samerun.training.loading import warm_start
from samerun.training.replica import Replica
from samerun.training.settings import SKIP_EMPTY
from samerun.training.setup import Setup

_LONGEST_UNSAVED_SECONDS = 900
_left_half_trained: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Start:
    resume: bool = False
    """Resume from the last checkpoint in the run's own folder. If one exists, the two paths below are ignored."""
    init_from: Path | None = None
    resume_from: Path | None = None

    def resumes_in(self, out: Path) -> bool:
        return self.resume or (self.resume_from is not None and resume_from.belongs_to(self.resume_from, out))


class TensorBoardWriter:
    """Writes the events itself: TensorBoard's own writer has a thread, which hangs the run when the disk is full."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self._event = event_pb2.Event
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.samerun").open("wb", buffering=0))
        self._write(self._event(file_version="brain.Event:2"))
        # This makes TensorBoard forget the points that a killed run logged after its last checkpoint.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(self._event(step=step + 1, session_log=restart))

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())

    def add(self, section: str, step: int, values: Mapping[str, float]) -> None:
        event = self._event(step=step)
        for name, value in values.items():
            event.summary.value.add(tag=f"{section}/{name}", simple_value=value)
        self._write(event)

    def close(self) -> None:
        self._writer.close()


class RunStorage:
    def __init__(self, setup: Setup, replica: Replica, out: Path, say: Callable[[str], None]) -> None:
        self._setup, self._replica, self._say = setup, replica, say
        self.folder = RunFolder(out, say)
        self._board: TensorBoardWriter | None = None
        self._saved_step, self._saved_at = 0, time.monotonic()

    def open(self, stack: contextlib.ExitStack, facts: identity.Facts, start: Start) -> tuple[int, dict[str, Any]]:
        """Claim the folder, and bring the replica to where the run starts. Returns that step and the loop's state."""
        self._settings, self._environment = facts.settings, facts.environment
        stack.enter_context(self.folder.claim(resume=start.resumes_in(self.folder.path)))
        checkpoint, damaged = self.folder.latest()
        if checkpoint is not None:
            step, state = self._restore(checkpoint, self.folder.path)
            unread = start.init_from or start.resume_from
            itself = unread is None or resume_from.own_folder(unread) == self.folder.path
            self._say(f"resuming after step {step:,}" + ("" if itself else f", so {unread} is not read"))
            self._saved_step = step
        elif start.resume_from is not None:
            step, state = self._go_on_from(start.resume_from)
        else:
            step, state = 0, {}
            self._begin(start)
        self.folder.set_aside(damaged)
        self.folder.reopen(step, self._setup.steps)
        self._open_logs(stack, facts, step, state.pop("record", 0))
        return step, state

    def _begin(self, start: Start) -> None:
        if start.resume and self._replica.model in _left_half_trained:
            raise CheckpointError(
                "There is no checkpoint yet, and an interrupted fit() has already changed this model. Build it anew."
            )
        if start.resume:
            self._say("there is no checkpoint yet, so the run starts from the beginning")
        if start.init_from is not None:
            self._say(warm_start(start.init_from, self._replica.model).describe())
            self._replica.restart_average()

    def _go_on_from(self, path: Path) -> tuple[int, dict[str, Any]]:
        if (source := resume_from.own_folder(path)) is None:
            step, description = resume_from.take_over(path, self._setup, self._replica)
            self._say(description)
            return step, {"inherited": step}
        step, state = self._restore(resume_from.read_own(source, self._say), source)
        resume_from.copy_results(source, self.folder, step)
        self._say(f"resuming after step {step:,} of {source}")
        return step, state

    def _restore(self, checkpoint: own.Checkpoint, path: Path) -> tuple[int, dict[str, Any]]:
        self._check(checkpoint.manifest, path)
        self._replica.restore(checkpoint.files)
        return checkpoint.manifest.step, dict(checkpoint.manifest.loop)

    def _check(self, manifest: own.Manifest, path: Path) -> None:
        if path != self.folder.path:
            resume_from.require_optimizer(manifest, path, self._setup.optimizer)
        settings, environment = manifest.settings, manifest.environment
        if environment.get("transformers") != self._environment.get("transformers"):
            settings = identity.with_our_defaults(settings, self._settings)
        if manifest.format == 1:  # it does not say, and the digest of the data shows whether it matters
            settings = {**settings, SKIP_EMPTY: self._settings.get(SKIP_EMPTY)}
        if changes := identity.changes(settings, self._settings):
            raise CheckpointError(
                f"{path} cannot be resumed, because the run would not be the same:{changes}\n"
                f"To continue that run, undo this. To start from its weights, use --init-from {path} and a new folder."
            )
        if manifest.step > self._setup.steps:
            raise CheckpointError(f"{path} is at step {manifest.step}, but train.steps ends it at {self._setup.steps}.")
        if changes := identity.changes(environment, self._environment):
            self._say(f"warning: the bits may differ from an unbroken run's, because this has changed:{changes}")

    def _open_logs(self, stack: contextlib.ExitStack, facts: identity.Facts, step: int, keep: int | None) -> None:
        shown = {**self._environment, **self._settings, "processes": facts.processes}
        self.history = History(self.folder.path, {name: str(value) for name, value in shown.items()}, keep)
        stack.push(self._close_history)
        if self.history.lost:
            self._say("warning: the record of the earlier steps is missing, so samerun diff cannot compare this run")
        try:
            self._board = stack.enter_context(
                contextlib.closing(TensorBoardWriter(self.folder.path / BOARD_FOLDER, step))
            )
        except ImportError:
            self._say("no curves are written, since TensorBoard is missing: pip install tensorboard")

    def _close_history(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.history.close(Ending.FINISHED, 0)
            return
        if self.history.written:
            _left_half_trained.add(self._replica.model)
        with contextlib.suppress(OSError):  # the first error is the one to report
            ending = Ending.STOPPED if isinstance(error, Stopped) else Ending.FAILED
            self.history.close(ending, 1 if isinstance(error, NonFinite) else 2)

    def plot(self, section: str, step: int, values: Mapping[str, float]) -> None:
        if self._board is not None:
            self._board.add(section, step, values)

    def is_due(self, step: int) -> bool:
        every, overdue = self._setup.train.save_every, time.monotonic() - self._saved_at > _LONGEST_UNSAVED_SECONDS
        return every > 0 and (step % every == 0 or overdue)

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        if step == self._saved_step:
            return
        framework, loop = self._setup.backend.framework.name, {**state, "record": self.history.sync()}
        manifest = own.Manifest(step, framework, self._setup.optimizer.name, self._settings, self._environment, loop)
        checkpoint = own.Checkpoint(manifest, self._replica.files(), paddle_names(self._replica.model))
        self.folder.save(checkpoint, self._setup.train.keep)
        self._saved_step, self._saved_at = step, time.monotonic()

    def write_model(self, best: dict[str, Any] | None = None) -> None:
        setup, tensors = self._setup, self._setup.backend.tensors

        def write(folder: Path) -> None:
            if setup.job.save is not None:
                setup.job.save(setup.model, folder)
                return
            named = tensors.named_state(setup.model) | tensors.sparse_parts(setup.model)
            arrays = {name: tensors.to_numpy(tensor) for name, tensor in named.items()}
            own.write_arrays(folder / own.WEIGHTS_FILE, arrays, setup.backend.framework.name, paddle_names(setup.model))

        self.folder.write_model(write, best)

    def offer_best(self, step: int, metrics: dict[str, float], valid: str) -> dict[str, Any]:
        """Save the model if it is the best so far.

        A step repeated after a kill has equal scores, and is not saved twice.
        """
        best, name = self.folder.best(), deciding_metric(metrics, self._setup.train.best_by)
        comparable = best is not None and best["valid"] == valid and name in best["metrics"]
        if best is None or not comparable or beats(metrics, best["metrics"], name):
            best = {"step": step, "metrics": metrics, "valid": valid}
            with self._replica.finished():
                self.write_model(best)
        return {"step": best["step"], "metrics": best["metrics"]}
