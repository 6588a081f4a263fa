"""Carry the batches and learning rates of one run's steps over to another run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samerun.frameworks import resume
from samerun.frameworks.protocols import Framework, Tensor
from samerun.probe.resume import values
from samerun.probe.resume.generators import Generators
from samerun.probe.resume.pieces import Piece, Pieces
from samerun.record.resume import StateRole

_MOST_BYTES = 2**30
"""Capturing stops at this size. An experiment that is fed the captured steps ends with the last of them."""
_ALWAYS_CAPTURED = 2**18
"""A variable with at most this many numbers is captured, however small the batch is."""


@dataclass(frozen=True)
class _Call:
    """The inputs, variables and generator states at the start of an outermost module call."""

    callee: object
    """The module's class and mode. They tell a training call from an evaluation's, which may come at other steps."""
    inputs: list[Any]
    variables: dict[str, Any]
    """Only the variables that have changed since the first step."""
    generators: dict[str, Any]


@dataclass
class _Step:
    calls: list[_Call] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


class Capture:
    def __init__(self, framework: Framework, pieces: Pieces, generators: Generators) -> None:
        self._pieces, self._generators, self._values = pieces, generators, values.Values(framework)
        self._first: dict[str, tuple[object, str]] = {}
        self._step, self._bytes = _Step(), 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= _MOST_BYTES

    def note_first(self, pieces: Iterable[Piece]) -> None:
        found = {piece.key: piece.entries[""] for piece in pieces if piece.role is StateRole.VARIABLE}
        self._first = {key: (value, self._values.describe(value)) for key, value in found.items()}

    def _has_changed(self, key: str, value: object) -> bool:
        # A value that has returned to its first one is a new object, and counts as changed. Python shares small
        # integers, so for an integer that cannot be told.
        first, description = self._first.get(key, (self, ""))
        return type(value) is int or first is not value or description != self._values.describe(value)

    def reopen(self) -> None:
        self._step.calls.clear()

    def call(self, callee: object, batch: list[Tensor]) -> None:
        # Targets are about as large as the inputs. What is far larger is a checkpoint or a data set.
        largest = max(_ALWAYS_CAPTURED, 8 * (self._values.size(batch) or 0))
        found = {piece.key: piece.entries[""] for piece in self._pieces.of_variables(1, largest)}
        changed = {key: value for key, value in found.items() if self._has_changed(key, value)}
        states = {name: generator.read() for name, generator in self._generators.find().items()}
        self._step.calls.append(_Call(callee, self._values.freeze(batch), self._values.freeze(changed), states))

    def update(self, optimizer: Any) -> None:
        self._step.settings = self._values.freeze(self._pieces.settings(optimizer))

    def end_step(self, path: Path) -> None:
        self._bytes += values.store(path, self._step)
        self._step = _Step()


class Feed:
    def __init__(self, framework: Framework, pieces: Pieces, generators: Generators, load: Callable[[], Any]) -> None:
        """`load` gives what was captured of the step at hand."""
        self._framework, self._pieces, self._generators = framework, pieces, generators
        self._adapter, self._values, self._load = resume.adapter(framework.name), values.Values(framework), load
        self._step: _Step | None = None

    def _current(self) -> _Step:
        self._step = self._step or self._load()
        return self._step

    def call(self, callee: object, batch: list[Tensor], left_out: Collection[str]) -> None:
        """The targets of a loss pass no hook in time, so the script's variables are replaced as well."""
        calls = self._current().calls
        if (index := next((index for index, call in enumerate(calls) if call.callee == callee), None)) is None:
            return
        call = calls.pop(index)
        for tensor, value in zip(batch, self._values.thaw(call.inputs), strict=False):
            if not self._framework.state.is_trainable(tensor) and tensor.dtype == value.dtype:
                self._adapter.rebind(tensor, value)
        for piece in list(self._pieces.of_variables(depth=1)):
            if piece.key in call.variables:
                self._set(piece, self._values.thaw(call.variables[piece.key]))
        for name, generator in self._generators.find().items():
            if name in call.generators and name not in left_out:
                generator.write(call.generators[name])

    def _set(self, variable: Piece, value: object) -> None:
        """An equal container stays. In `terms.append(loss(x))`, the script already holds the list that it adds to."""
        present = variable.entries[""]
        is_container = isinstance(value, list | dict) and type(value) is type(present)
        if not is_container or self._values.parts(value) != self._values.parts(present):
            variable.write({"": value})

    def update(self, optimizer: Any) -> None:
        self._adapter.put_settings(optimizer, self._values.thaw(self._current().settings))

    def end_step(self) -> None:
        self._step = None
