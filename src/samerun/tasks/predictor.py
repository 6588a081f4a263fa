"""What a task contributes to `samerun predict`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.data.inputs import Input
from samerun.data.options import ReadOptions

Texts = tuple[str, ...]
Answer = Mapping[str, Any] | str
"""JSON values by field; or a few words on why there are none, such as "no text"."""
Fields = Mapping[str, Sequence[str]]
"""Each field's name, and its keys if it is an object that a table should spread over columns."""


@dataclass(frozen=True)
class Predictor:
    fields: Callable[[int], Fields]
    """The fields of an answer, given the number of text columns."""
    predict: Callable[[Sequence[Texts]], Sequence[Answer]]
    """Called on some hundred rows at a time, each of which has some text."""
    most_columns: int = 2
    open_own: Callable[[Path, Sequence[str | int], ReadOptions], Input | None] | None = None
    """Opens a file in a layout of the task's own. It returns None for a table."""


@dataclass(frozen=True)
class FilePredictor:
    """For a task whose input is not rows of text. It reads and writes the files itself."""

    reads: str
    """What the task reads, for messages, such as "images"."""
    predict: Callable[[Path, Path, Mapping[str, Any], Callable[[str], None]], None]
    """Gets the input, the output, the values of `--set`, and a function that tells the user something."""


def number(value: float) -> float:
    """Round to the digits that a float32 has, so that a file holds 0.1 and not 0.10000000149011612."""
    return float(f"{value:.8g}")


def label_fields(labels: Sequence[str]) -> Fields:
    return {"prediction": (), "probability": (), "probabilities": labels}


def label_answer(labels: Sequence[str], probabilities: Sequence[float]) -> dict[str, Any]:
    best = max(range(len(labels)), key=probabilities.__getitem__)
    rounded = dict(zip(labels, map(number, probabilities), strict=True))
    return {"prediction": labels[best], "probability": rounded[labels[best]], "probabilities": rounded}
