"""The tasks of `samerun train` and `samerun predict`.

Each is a module or a package with a `Config`, a `prepare(config, say)` that returns a job, and a `predictor(saved)`.
"""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Callable
from typing import Any, Protocol, cast

from samerun.errors import ConfigError
from samerun.tasks.config import TaskConfig
from samerun.tasks.predictor import FilePredictor, Predictor
from samerun.tasks.saved import SavedModel
from samerun.training.job import Job

NAMES = ("mlm", "pair", "simcse", "classify", "tag", "detect")
EXTRAS = {
    **dict.fromkeys(("torch", "transformers", "tokenizers", "rjieba", "sklearn", "scipy"), "train"),
    **dict.fromkeys(("cv2", "shapely", "PIL"), "train,ocr"),
}
"""What to install for each library that the tasks import."""


class Task(Protocol):
    Config: type[TaskConfig]

    def prepare(self, config: Any, say: Callable[[str], None]) -> Job: ...

    def predictor(self, saved: SavedModel) -> Predictor | FilePredictor: ...


def named(name: object) -> Task:
    if name not in NAMES:
        close = difflib.get_close_matches(str(name).lower(), NAMES, 1)
        fault = "task is missing" if name is None else f"task is {name!r}, which is unknown"
        raise ConfigError(
            f"{fault}. " + (f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(NAMES)}.")
        )
    return cast(Task, importlib.import_module(f"{__name__}.{name}"))
