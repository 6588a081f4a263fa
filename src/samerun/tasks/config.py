"""The keys that the configs of all tasks share."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo

from samerun.data.options import ReadOptions
from samerun.training.sections import Section, Whole
from samerun.training.settings import SKIP_EMPTY, GuardSwitch, OptimizerSettings, TrainSettings


def nearby(name: str, info: ValidationInfo) -> Path:
    """A path as the config means it: from the config's folder, or failing that from the working directory."""
    path = Path(os.path.expanduser(name))
    beside: Path = (info.context or {}).get("folder", Path()) / path
    try:
        chosen = path if path.exists() and not beside.exists() else beside
        if not chosen.exists():
            name.encode()  # pydantic cannot carry a message with other bytes
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{name!r:.80} cannot be read: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    return chosen


def _files(value: object, info: ValidationInfo) -> tuple[Path, ...]:
    names: list[Any] = value if isinstance(value, list) else [value]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError("should be a file, or a list of files")
    files: list[Path] = []
    for name in names:
        if (path := nearby(name, info)).exists():
            files.append(path)
        elif matches := sorted(glob.glob(os.path.join(glob.escape(str(nearby(".", info))), os.path.expanduser(name)))):
            files += map(Path, matches)
        else:
            raise ValueError(f"there is no file {path}. Paths are relative to the config")
    return tuple(files)


def _files_or_share(value: object, info: ValidationInfo) -> tuple[Path, ...] | float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return _files(value, info)
    if not 0 < value < 1:
        raise ValueError("should be a file, or a share of the training rows between 0 and 1, such as 0.1")
    return float(value)


def _some_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("should be a text that is not blank")
    return str(value)


def column(value: object) -> str | int:
    if isinstance(value, bool) or not isinstance(value, str | int) or (isinstance(value, int) and value < 0):
        raise ValueError("should be a column's name, or its number from 0")
    return value


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _one_or_two(columns: object) -> object:
    if isinstance(columns := _listed(columns), list) and len(columns) not in (1, 2):
        raise ValueError("should be one column or two")
    return columns


def _two(columns: object) -> object:
    if not isinstance(columns, list) or len(columns) != 2:
        raise ValueError("should be two columns, as in [sentence1, sentence2]")
    return columns


Files = Annotated[tuple[Path, ...], PlainValidator(_files)]
Column = Annotated[str | int, PlainValidator(column)]
TextColumns = Annotated[tuple[Column, ...], BeforeValidator(_one_or_two)]
TwoColumns = Annotated[tuple[Column, ...], BeforeValidator(_two)]
Columns = Annotated[tuple[Column, ...], BeforeValidator(_listed)]


class DataFiles(ReadOptions):
    train: Files
    valid: Annotated[tuple[Path, ...] | float, PlainValidator(_files_or_share)] | None = None

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(**self.model_dump(include=set(ReadOptions.model_fields)))


class TextData(DataFiles):
    text: TextColumns
    label: Column | None = None
    max_length: Annotated[Whole, Field(ge=4)] = 128
    """The longest input, in tokens, the special ones included."""
    fill: Annotated[str, PlainValidator(_some_text)] | None = None
    """The text that stands in for an empty cell."""
    skip_empty: bool = False
    """Where two texts form one input and one is empty, encode the other alone. transformers encodes a pair."""

    @property
    def facts(self) -> dict[str, Any]:
        """What a resume must not change, besides the tokens."""
        return {"data.max_length": self.max_length} | ({SKIP_EMPTY: True} if self.skip_empty else {})


class SentenceData(TextData):
    missing: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ("NS",)
    """What stands in a pair for a missing sentence. The default is PAWS-X's mark for a missing translation."""

    def placeholder_fault(self, texts: Sequence[str]) -> str | None:
        return next((f"{text.strip()} in place of a sentence" for text in texts if text.strip() in self.missing), None)

    def pair_fault(self, texts: Sequence[str]) -> str | None:
        """Why a row is to be dropped that needs all of these texts."""
        return self.placeholder_fault(texts) if all(text.strip() for text in texts) else "an empty sentence"


class TaskConfig(Section):
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {"train": {}, "optimizer": {}}
    """The task's defaults that differ from the trainer's, by section."""

    task: str
    train: TrainSettings
    optimizer: OptimizerSettings
    guard: GuardSwitch = None
