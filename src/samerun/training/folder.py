"""The folder of a training run: who may write to it, and which checkpoint a resume takes."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from samerun.checkpoints import durable, own
from samerun.errors import CheckpointError, SamerunError
from samerun.record import drafts, typed
from samerun.training import history
from samerun.training.job import Result

FORMAT = 1
MODEL_FOLDER, BEST_FOLDER, BOARD_FOLDER = "model", "best", "tensorboard"
RESULT_FILE, BEST_FILE, LOCK_FILE = "result.json", "best.json", ".samerun-lock"
_OUTPUTS = (RESULT_FILE, own.FOLDER, MODEL_FOLDER, BEST_FOLDER, *history.FILES)


def _as_json(fields: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(part) for name, part in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN

    return json.dumps({"format": FORMAT, **plain(fields)}, indent=1, ensure_ascii=False) + "\n"


def _refuse_unless_free(path: Path, *, resume: bool) -> None:
    taken = [name for name in _OUTPUTS if (path / name).exists()]
    if not taken or (resume and own.FOLDER in taken and own.folders(path)):
        return
    if not (path / LOCK_FILE).exists():
        raise SamerunError(f"{path} already holds {taken[0]}, which training would overwrite. Choose another folder.")
    if not resume:
        raise SamerunError(f"{path} already holds a run. To go on with it, add --resume; else choose another folder.")
    if MODEL_FOLDER in taken:
        raise SamerunError(
            f"{path} holds a finished model, but no checkpoint to resume from. "
            f"To train it further, choose another folder and add --init-from {path / MODEL_FOLDER}."
        )


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The operating system releases the lock even if this process is killed."""
    with (path / LOCK_FILE).open("ab") as lock:
        if not filelock.lock_descriptor(lock.fileno(), blocking=False):
            raise SamerunError(f"Another run is using {path}. Wait for it to end, or choose another folder.")
        yield


def check_free(path: Path, *, resume: bool) -> None:
    """Raise an error if a run cannot use this folder. Nothing is written, so the check can precede loading a model."""
    if path.exists() and not path.is_dir():
        raise SamerunError(f"{path} is a file, but a run needs a folder.")
    with _locked(path) if (path / LOCK_FILE).exists() else contextlib.nullcontext():
        _refuse_unless_free(path, resume=resume)


class RunFolder:
    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self.path, self._say = path, say

    @contextlib.contextmanager
    def claim(self, *, resume: bool) -> Iterator[None]:
        check_free(self.path, resume=resume)
        self.path.mkdir(parents=True, exist_ok=True)
        with _locked(self.path):
            _refuse_unless_free(self.path, resume=resume)  # another run may have written here before the lock was taken
            durable.tidy(self.path)
            durable.tidy(self.path / own.FOLDER)
            yield

    def latest(self) -> tuple[own.Checkpoint | None, list[Path]]:
        """The newest undamaged checkpoint, and the folders of any newer checkpoints that are damaged."""
        damaged: list[Path] = []
        for folder in reversed(own.folders(self.path)):
            try:
                return own.read(folder), damaged
            except own.NewerFormat:
                raise
            except CheckpointError as error:
                self._say(f"warning: checkpoint {folder.name} is damaged: {error}")
                damaged.append(folder)
        if damaged:
            raise CheckpointError(
                f"Every checkpoint in {self.path / own.FOLDER} is damaged. "
                "Restore one from a copy, or start again in another folder."
            )
        return None, []

    def set_aside(self, damaged: list[Path]) -> None:
        """Rename damaged checkpoints, so that they are neither resumed from nor deleted as old."""
        for folder in damaged:
            names = (folder.with_name(f"damaged-{number}-{folder.name}") for number in itertools.count(1))
            folder.rename(next(name for name in names if not name.exists()))

    def reopen(self, step: int, steps: int) -> None:
        """Prepare to train from `step` to `steps`: remove an earlier result or best model that no longer applies."""
        if step < steps:
            (self.path / RESULT_FILE).unlink(missing_ok=True)
        beyond_the_end = (best := self.best()) is not None and best["step"] > steps
        if (step == 0 or beyond_the_end) and (self.path / BEST_FOLDER).exists():
            durable.remove_folder(self.path / BEST_FOLDER)

    def save(self, checkpoint: own.Checkpoint, keep: int) -> None:
        own.write(own.folder_for(self.path, checkpoint.manifest.step), checkpoint)
        for old in own.folders(self.path)[:-keep]:
            durable.remove_folder(old)

    def best(self) -> dict[str, Any] | None:
        try:
            fields = json.loads((self.path / BEST_FOLDER / BEST_FILE).read_bytes())
            metrics = {name: math.nan if value is None else float(value) for name, value in fields["metrics"].items()}
            return {"step": int(fields["step"]), "metrics": metrics, "valid": fields["valid"]}
        except (FileNotFoundError, *typed.MALFORMED):
            return None

    def write_model(self, write: Callable[[Path], object], best: dict[str, Any] | None = None) -> None:
        with durable.new_folder(self.path / (MODEL_FOLDER if best is None else BEST_FOLDER)) as draft:
            with own.writing_safetensors(draft):
                write(draft)
            if best is not None:
                (draft / BEST_FILE).write_text(_as_json(best), "utf-8")

    def write_result(self, result: Result) -> None:
        fields = {name: value for name, value in vars(result).items() if name != "model"}
        drafts.write_text(self.path / RESULT_FILE, _as_json(fields))
