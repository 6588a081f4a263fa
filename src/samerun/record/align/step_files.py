"""The files through which the reference's steps reach the port.

The two may have different versions of numpy, so arrays are raw bytes. The rest is pickled: it is written and read by
the same version of samerun, within one diagnosis.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
from pathlib import Path
from typing import Any

import numpy

from samerun.record.align.outcome import Outcome
from samerun.record.align.sketches import Array
from samerun.record.align.steps import AlignStep, StoredArray

_ALIGNMENT = 64


def largest(values: Array) -> float:
    """The largest finite magnitude."""
    if not values.size:
        return 0.0
    scale = max(float(values.max()), -float(values.min()))
    return scale if math.isfinite(scale) else float(numpy.abs(values[numpy.isfinite(values)]).max(initial=0))


class Arrays:
    def __init__(self, path: Path) -> None:
        self.path = path

    def put(self, values: Array, over: StoredArray | None = None) -> StoredArray:
        """`over` is an earlier version of it, which is no longer needed."""
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            end = -(-file.seek(0, os.SEEK_END) // _ALIGNMENT) * _ALIGNMENT
            offset = file.seek(end if over is None else over.offset)
            file.write(values.reshape(-1).data.cast("B") if values.flags.c_contiguous else values.tobytes())
        return StoredArray(offset, values.dtype.str, values.shape, largest(values))

    def get(self, stored: StoredArray) -> Array:
        return numpy.fromfile(self.path, stored.dtype, math.prod(stored.shape), offset=stored.offset).reshape(
            stored.shape
        )


def dump(value: object, path: Path) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(value, protocol=4))
    draft.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


class StepFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.paused, self.ended = folder / "paused", folder / "ended"
        self.several_processes = folder / "several-processes"

    def calls(self, side: str) -> Path:
        """The folder for the `Tape` of a side's evaluations."""
        return self.folder / f"calls-of-{side}"

    def arrays(self, step: int) -> Arrays:
        return Arrays(self.folder / f"{step}.arrays")

    def batches(self, side: str) -> Arrays:
        return Arrays(self.folder / f"{side}.batches")

    def write(self, step: AlignStep) -> None:
        dump(step, self.folder / f"{step.index}.step")

    def read(self, index: int) -> AlignStep | None:
        step: AlignStep | None = load(self.folder / f"{index}.step")
        return step

    def steps(self) -> int:
        return len(list(self.folder.glob("*.step")))

    def size(self) -> int:
        total = 0
        for path in self.folder.glob("*.arrays"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def write_outcome(self, side: str, outcome: Outcome) -> None:
        dump(outcome, self.folder / f"{side}.outcome")

    def read_outcome(self, side: str) -> Outcome:
        return load(self.folder / f"{side}.outcome") or Outcome()

    def rewind(self) -> None:
        """Before the reference runs again. What the twin measured stays."""
        for pattern in ("*.step", "*.arrays", "ref.*", self.paused.name, self.ended.name):
            for path in self.folder.glob(pattern):
                path.unlink()

    def forget(self, side: str) -> None:
        for path in self.folder.glob(f"{side}.*"):
            path.unlink()
