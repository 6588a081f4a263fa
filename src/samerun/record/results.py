"""The fingerprints of what a process produces beside its steps: evaluations, scores and saved models."""

from __future__ import annotations

import base64
import binascii
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from samerun.callsite import Site
from samerun.errors import RecordError
from samerun.record import jsonlines, typed
from samerun.record.steps import differing_names, tag

UNORDERED = "unordered"
"""The stream that threads and worker processes share. Which of them gets which input is a matter of chance."""


@dataclass(frozen=True)
class TensorTags:
    """A few bytes for each of a model's tensors. They name what differs, and decide nothing."""

    names: tuple[str, ...]
    tags: bytes

    @classmethod
    def of(cls, names: Sequence[str], digests: Sequence[int]) -> TensorTags:
        return cls(tuple(names), tag(digests))

    def differing(self, other: TensorTags) -> tuple[str, ...]:
        return differing_names(self.names, self.tags, other.names, other.tags)


@dataclass(frozen=True)
class Evaluation:
    """One call of a model that no step learns from."""

    steps: int
    """How many steps had ended before it. So it is in the other results too."""
    site: Site | None
    model: str
    """Its class, or in a diagnosis the script's variable for a model that is in training mode."""
    inputs: str
    outputs: str
    in_training_mode: bool = False
    weights: TensorTags | None = None
    """Kept now and then, and in a diagnosis only."""
    for_picture: bool = False
    """It only draws a sample for a log picture, so a difference is no fault."""


@dataclass(frozen=True)
class Score:
    """All that one line has read from tensors between two steps, or a score that the script reports by name."""

    steps: int
    site: Site | None
    key: str
    """Equal in two runs for the same thing, even if its line has moved."""
    what: str
    """Such as "the accuracy that is reported"."""
    digest: str
    value: float | None = None
    """The last one, if it is a single number."""
    for_picture: bool = False


@dataclass(frozen=True)
class ModelSave:
    steps: int
    site: Site | None
    digest: str
    tensors: TensorTags


Result = Evaluation | Score | ModelSave


def results_path(folder: Path, name: str) -> Path:
    return folder / f"results-{name}.jsonl"


def results_paths(folder: Path) -> dict[str, Path]:
    return {path.stem.removeprefix("results-"): path for path in sorted(folder.glob("results-*.jsonl"))}


def claim_stream(folder: Path, role: str) -> str:
    """A name for the results of a process that takes no step. A second one in the same role gets another."""
    for turn in itertools.count(1):
        name = f"{role}-inference" if turn == 1 else f"{role}-inference.{turn}"
        try:
            results_path(folder, name).touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return name


class ResultWriter:
    """Several processes may append to one file. A text that repeats is written once, under a key made from itself."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self._path = name, results_path(folder, name)
        self._keys: dict[tuple[Any, ...], str] = {}

    def write(self, results: Sequence[Result]) -> None:
        entries: list[dict[str, Any]] = []
        for result in results:
            entries.append(self._entry(result, entries))
        jsonlines.append(self._path, *entries)

    def _key(self, value: tuple[Any, ...], entries: list[dict[str, Any]]) -> str:
        if value not in self._keys:
            self._keys[value] = xxhash.xxh3_64_hexdigest(json.dumps(value).encode())[:10]
            entries.append({"define": self._keys[value], "as": value})
        return self._keys[value]

    def _entry(self, result: Result, entries: list[dict[str, Any]]) -> dict[str, Any]:
        entry: dict[str, Any]
        tensors = None
        if isinstance(result, Evaluation):
            at = self._key((result.site, result.model, result.in_training_mode), entries)
            entry, tensors = {"evaluation": at, "inputs": result.inputs, "outputs": result.outputs}, result.weights
        elif isinstance(result, Score):
            at = self._key((result.site, result.what), entries)
            entry = {"score": at, "key": result.key, "digest": result.digest}
            if result.value is not None:
                entry["value"] = repr(result.value)
        else:
            entry, tensors = {"save": self._key((result.site,), entries), "digest": result.digest}, result.tensors
        entry["steps"] = result.steps
        if tensors is not None:
            entry |= {"names": self._key(tensors.names, entries), "tags": base64.b64encode(tensors.tags).decode()}
        if not isinstance(result, ModelSave) and result.for_picture:
            entry["for_picture"] = True
        return entry


def count_evaluations(path: Path) -> int:
    with path.open("rb") as file:
        return sum(line.startswith(b'{"evaluation"') and line.endswith(b"\n") for line in file)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("it lacks a digest or a name")
    return value


def _site(fields: Any) -> Site | None:
    return None if fields is None else Site(_text(fields[0]), int(fields[1]))


def _result(entry: dict[str, Any], defined: dict[str, Any]) -> Result:
    if type(steps := entry["steps"]) is not int or steps < 0:
        raise ValueError("it has no number")
    tensors, for_picture = None, entry.get("for_picture") is True
    if "names" in entry:
        tensors = TensorTags(tuple(map(_text, defined[entry["names"]])), binascii.a2b_base64(entry["tags"]))
    if "evaluation" in entry:
        site, model, in_training_mode = defined[entry["evaluation"]]
        digests = _text(entry["inputs"]), _text(entry["outputs"])
        return Evaluation(steps, _site(site), _text(model), *digests, in_training_mode is True, tensors, for_picture)
    if "score" in entry:
        site, name = defined[entry["score"]]
        value = float(entry["value"]) if "value" in entry else None
        return Score(steps, _site(site), _text(entry["key"]), _text(name), _text(entry["digest"]), value, for_picture)
    if tensors is None:
        raise ValueError("it names no tensors")
    return ModelSave(steps, _site(defined[entry["save"]][0]), _text(entry["digest"]), tensors)


def read_results(path: Path) -> Iterator[Result]:
    defined: dict[str, Any] = {}
    try:
        for entry in jsonlines.read(path):
            if "define" in entry:
                defined[entry["define"]] = entry["as"]
            else:
                yield _result(entry, defined)
    except typed.MALFORMED as error:
        raise RecordError(f"{path} holds a result that cannot be read ({error!r}). Record the run again.") from error
