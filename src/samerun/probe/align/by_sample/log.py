"""The step that this process is in the middle of, and its way to the tape."""

from __future__ import annotations

import atexit
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy

from samerun.callsite import user_stack
from samerun.frameworks.predictors import Prediction
from samerun.probe.core import lineage
from samerun.probe.session import Session
from samerun.record.align.by_sample import Call, Line, ModelState, RankStep, Tape
from samerun.record.align.sketches import Array
from samerun.record.align.steps import StoredArray
from samerun.record.supervision import process_name

_MOST_VALUES = 1 << 26
_MOST_CALLS = 2048
"""Of the evaluations within one step, or of a script that only infers."""
_WIDEST, _NARROWED = 4096, 1021


def _narrowed(values: Array, inputs: Mapping[str, StoredArray]) -> Array:
    """A language model's scores for each word of a large vocabulary, added up into fewer columns."""
    width = values.shape[-1] if values.ndim > 2 and values.dtype.kind == "f" else 0
    if width <= _WIDEST or any(width in each.shape for each in inputs.values()):
        return values
    narrow = numpy.zeros((*values.shape[:-1], _NARROWED), values.dtype)
    for start in range(0, width, _NARROWED):
        columns = values[..., start : start + _NARROWED]
        narrow[..., : columns.shape[-1]] += columns
    return narrow


class StepLog:
    """One for each process, whichever frameworks and inference engines it uses."""

    def __init__(self, session: Session, folder: str) -> None:
        self.session, self.tape = session, Tape(Path(folder))
        self.trains = False
        """An optimizer has been built."""
        self.exported: ModelState | None = None
        """The model that was exported last."""
        self.step = RankStep(0)
        self._begin(0)
        os.register_at_fork(after_in_child=lambda: self._begin(0))
        atexit.register(session.guard(self.write))

    def _begin(self, index: int) -> None:
        last, self._values, self._idle_calls = self.step, 0, 0
        self.step = RankStep(
            index,
            last.rank or lineage.rank_from_environment() or 0,
            last.framework,
            f"{index}-{process_name()}.arrays",
            epsilon=last.epsilon,
            lines=dict(last.lines),
            optimizers=last.optimizers,
            shuffle_seed=last.shuffle_seed,
            epochs=last.epochs,
        )
        self.arrays = self.tape.arrays(self.step.arrays)

    def write(self) -> None:
        step = self.step
        if step.index or step.calls or step.passes or step.update:
            self.tape.write(step, process_name())

    def end_step(self) -> None:
        self.write()
        self._begin(self.step.index + 1)

    def did(self, what: str) -> None:
        self.step.lines[what] = user_stack()

    def uses(self, epsilon: float) -> None:
        self.step.epsilon = max(self.step.epsilon, epsilon)

    def computes_in(self, epsilon: float) -> None:
        if epsilon > self.step.epsilon:
            self.uses(epsilon)
            self.did(Line.AUTOCAST)

    def has_room(self) -> bool:
        """For one more call that does not train. A script that only infers is stopped once there is none."""
        self._idle_calls += 1
        if self._values < _MOST_VALUES and self._idle_calls <= _MOST_CALLS:
            return True
        self.step.cut_short = True
        if not self.trains:
            self.write()
            self.session.halt(differed=False)
        return False

    def put_input(self, values: Array) -> StoredArray:
        self._values += values.size
        return self.arrays.put(values)

    def put_output(self, values: Array, call: Call) -> StoredArray:
        return self.put_input(_narrowed(values, call.inputs))

    def predicted(self, prediction: Prediction) -> None:
        def numeric(arrays: Mapping[str, Any]) -> dict[str, Array]:
            plain = {name: each for name, each in arrays.items() if isinstance(each, numpy.ndarray) and each.size}
            return {name: each for name, each in plain.items() if each.dtype.kind in "biuf"}

        if not self.has_room():
            return
        stored = {name: self.put_input(values) for name, values in numeric(prediction.inputs).items()}
        title = f"export({', '.join(prediction.inputs)})"
        call = Call(title, prediction.stack, stored, state=self.exported, is_export=True)
        for name, values in numeric(prediction.outputs).items():
            call.outputs[name] = self.put_output(values, call)
            if values.dtype.kind == "f":
                self.uses(float(numpy.finfo(values.dtype).eps))
        self.step.calls.append(call)
