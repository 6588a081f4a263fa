"""Go on from a checkpoint outside the run's folder: exactly from the trainer's own, and by epoch from any other."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from samerun.checkpoints import optimizers, own, saved
from samerun.checkpoints.saved import SavedCheckpoint
from samerun.checkpoints.stored import some
from samerun.errors import CheckpointError
from samerun.training import history, loading
from samerun.training.folder import BEST_FOLDER, RunFolder
from samerun.training.replica import Replica
from samerun.training.settings import OptimizerSettings
from samerun.training.setup import Setup

_SETTING = "optimizer.name"


def own_folder(path: Path) -> Path | None:
    """The trainer's checkpoint that `path` names, or the run whose checkpoints it names."""
    if path.name == own.MANIFEST_FILE and path.is_file():
        return path.parent
    if (path / own.MANIFEST_FILE).is_file() or own.folders(path):
        return path
    return path.parent if path.name == own.FOLDER and own.folders(path.parent) else None


def _run_of(source: Path) -> Path:
    return source.resolve().parent.parent if (source / own.MANIFEST_FILE).is_file() else source.resolve()


def belongs_to(path: Path, run: Path) -> bool:
    return (source := own_folder(path)) is not None and _run_of(source) == run.resolve()


def read_own(source: Path, say: Callable[[str], None]) -> own.Checkpoint:
    """The checkpoint at `source`, or the latest one if `source` is a run. `source` comes from `own_folder`."""
    checkpoint = RunFolder(source, say).latest()[0]
    return own.read(source) if checkpoint is None else checkpoint


def require_optimizer(manifest: own.Manifest, path: Path, settings: OptimizerSettings) -> None:
    if manifest.optimizer != settings.name:
        held, wanted = ("momentum" if name == "sgd" else name for name in (manifest.optimizer, settings.name))
        raise CheckpointError(optimizers.wrong_optimizer(str(path), held, wanted, setting=_SETTING))


def copy_results(source: Path, out: RunFolder, step: int) -> None:
    """Copy the record and the best model up to `step`, so that the folder ends as that of an unbroken run would."""
    run = _run_of(source)
    if (steps := run / history.STEPS_FILE).is_file():
        shutil.copyfile(steps, out.path / history.STEPS_FILE)
    if (best := RunFolder(run, print).best()) is not None and best["step"] <= step:
        out.write_model(lambda draft: shutil.copytree(run / BEST_FOLDER, draft, dirs_exist_ok=True), best)


def _require_family(checkpoint: SavedCheckpoint, settings: OptimizerSettings) -> None:
    holder, state = checkpoint.optimizer_file, checkpoint.optimizer
    if holder is None or state is None:
        fact = f"{checkpoint.path} has no optimizer state, so it cannot be resumed."
        raise CheckpointError(" ".join([fact, *checkpoint.notes, "To start from its weights, use --init-from."]))
    wanted = {"adamw": "adam", "sgd": "momentum" if settings.momentum else "sgd"}.get(settings.name, settings.name)
    if (held := state.family or "sgd") == wanted:
        return
    if held not in ("adam", "rmsprop", "momentum"):
        raise CheckpointError(
            f"{holder.path} holds {optimizers.title(held)} state, which the trainer cannot go on from. "
            "To start from its weights, use --init-from."
        )
    asked = wanted if settings.name == "sgd" else settings.name
    raise CheckpointError(optimizers.wrong_optimizer(str(holder.path), held, asked, setting=_SETTING))


def _position(checkpoint: SavedCheckpoint, setup: Setup) -> tuple[int, str]:
    """The step to go on from, and its description.

    The saved epoch is preferred: unlike a step, it means the same with other data or another batch size.
    """
    if checkpoint.epoch is not None:
        step, where = checkpoint.epoch * setup.plan.steps_per_epoch, f"after epoch {checkpoint.epoch:,}"
    elif checkpoint.step is not None:
        step, where = checkpoint.step, f"after step {checkpoint.step:,}"
    else:
        step, where = 0, "at no known epoch or step"
    if step >= setup.steps:
        key, least = ("steps", step) if setup.train.steps else ("epochs", step // setup.plan.steps_per_epoch)
        raise CheckpointError(
            f"{checkpoint.path} was saved {where}, so nothing is left to train. To go on, set train.{key} above "
            f"{least}. To start a new run from its weights, use --init-from."
        )
    return step, where


def take_over(path: Path, setup: Setup, replica: Replica) -> tuple[int, str]:
    """Load all of another program's checkpoint. Returns the steps that count as done, and a description."""
    checkpoint, settings = saved.find(path), setup.optimizer
    _require_family(checkpoint, settings)
    step, where = _position(checkpoint, setup)
    terms = {"lr": settings.lr * setup.schedule.factor(step), "betas": settings.betas, "momentum": settings.momentum}
    loaded, slots = loading.with_slots(checkpoint, replica.model, terms)
    held = {f"{name}/{slot}": array for name in replica.parameters for slot, array in slots.get(name, {}).items()}
    replica.optimizer.restore({**replica.files()[own.OPTIMIZER_FILE], **held})
    replica.restart_average()
    assert checkpoint.optimizer is not None
    family, total = optimizers.title(checkpoint.optimizer.family or "sgd"), len(replica.parameters)
    bare = [name for name in replica.parameters if name not in slots]
    notes = list(loaded.notes)
    if bare and slots:
        notes.append(f"the optimizer starts afresh for {some(bare, 3)}")
    lines = [
        f"resuming {path}, which was saved {where}: {step:,} of {setup.steps:,} steps count as done",
        f"{len(loaded.loaded)} tensors, and {family} state for {total - len(bare)} of {total} parameters",
        "it holds neither the data order nor the generators, so the bits repeat only from here on",
    ]
    return step, "\n  ".join([*lines, *(f"note: {note}" for note in notes)])
