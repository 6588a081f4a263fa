"""What a saved model's folder says about its task, so that `samerun predict` needs no config."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from samerun.checkpoints import own
from samerun.data.options import ReadOptions
from samerun.errors import CheckpointError
from samerun.tasks.config import TextData
from samerun.training.folder import BEST_FOLDER, MODEL_FOLDER, RESULT_FILE

FORMAT = 2
CARD_FILE = "samerun.json"
TAGGER_FILE = "tagger.json"
"""A tagger's card. It begins with the same two keys, `format` and `task`."""

Pooling = Literal["mean", "cls", "max"]


class Card(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    task: str
    columns: tuple[tuple[str | int, ...], ...] = ()
    """The text columns of the training files, and those of the validation files if they differ."""
    reading: ReadOptions = ReadOptions()
    max_length: int = 0
    fill: str | None = None
    skip_empty: bool = False
    pooling: Pooling | None = None
    labels: tuple[str, ...] | None = None
    score_range: tuple[float, float] | None = None
    """The scores that the cosines 0 and 1 stand for."""

    @classmethod
    def of(cls, task: str, data: TextData, **more: object) -> Card:
        fields = {"task": task, "columns": [data.text], "reading": data.options, "max_length": data.max_length}
        return cls.model_validate(fields | {"fill": data.fill, "skip_empty": data.skip_empty} | more)

    def write(self, folder: Path) -> None:
        (folder / CARD_FILE).write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n", "utf-8")


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ModuleNotFoundError):
        raise
    except Exception as error:  # torch, safetensors, pydantic and transformers each have their own types
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"{folder} is damaged or incomplete ({type(error).__name__}: {cause}). Copy the whole folder again."
        ) from error


def _not_a_model(path: Path) -> CheckpointError:
    if not path.is_dir():
        return CheckpointError(f"{path} is no folder. Give the folder of a run of samerun train, or its model folder.")
    if (path / own.FOLDER).is_dir() and not (path / MODEL_FOLDER).exists():
        best = f", or give {path / BEST_FOLDER}, its best model so far" if (path / BEST_FOLDER).is_dir() else ""
        return CheckpointError(f"{path} holds a run that has not finished. Finish it with train --resume{best}.")
    return CheckpointError(f"{path} holds no {CARD_FILE}, so it is not a model that samerun train has saved.")


def card_in(path: Path) -> Path | None:
    files = (folder / name for folder in (path, path / MODEL_FOLDER) for name in (CARD_FILE, TAGGER_FILE))
    return next(filter(Path.is_file, files), None)


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    card: Card

    @classmethod
    def open(cls, path: Path) -> SavedModel:
        """Open a run's folder, or its `model` or `best` folder. Reads no weights."""
        if (file := card_in(path)) is None:
            raise _not_a_model(path)
        with reading(file.parent):
            fields = json.loads(file.read_bytes())
            if fields["format"] == 1:  # such a model was trained on the other text alone where one of two was empty
                fields |= {"format": FORMAT, "skip_empty": True}
            if fields["format"] != FORMAT:
                raise CheckpointError(
                    f"{file} has format {fields['format']!r}, but this release reads format {FORMAT}. Upgrade samerun."
                )
            return cls(file.parent, Card.model_validate(fields))

    @property
    def is_outdated(self) -> bool:
        run = self.folder.parent
        return self.folder.name == MODEL_FOLDER and (run / own.FOLDER).is_dir() and not (run / RESULT_FILE).exists()

    def of_task(self, task: str) -> SavedModel:
        if self.card.task != task:
            raise CheckpointError(f"{self.folder} holds a model of the task {self.card.task}, and not of {task}.")
        return self
