"""A stream: the fingerprints of the steps that one process took."""

from __future__ import annotations

import base64
import binascii
import itertools
import math
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import xxhash

from samerun import system
from samerun.errors import RecordError
from samerun.record import FORMAT, jsonlines, typed

TAG_BYTES = 276
"""Spent per step on naming the gradients that differ, and as much on the weights. It keeps a step under 1 KB."""
_MOST_STEPS = 10**12


class Part(str, Enum):
    """What can differ at a step, in the order in which it is computed."""

    INITIAL = "initial"
    BATCH = "batch"
    LOSS = "loss"
    GRADIENTS = "gradients"
    WEIGHTS = "weights"


_PARTS = {part.value: part for part in Part}
"""An enum's own look-up and iteration would take most of the time that reading a step does."""


@dataclass(frozen=True)
class Layout:
    """The tensors that a step covers."""

    names: tuple[str, ...]
    hashes: tuple[str, ...]
    """The hash functions used, one per device type. Digests from different ones cannot be compared."""


@dataclass(frozen=True)
class Step:
    index: int
    digests: dict[Part, str]
    layout: Layout
    tags: dict[Part, bytes]
    """A few bytes per tensor. They name what differs; the 64-bit digests alone decide whether anything does."""
    loss: float | None = None
    skipped: bool = False
    """A gradient scaler left the update out."""
    finite: bool = True
    norms: tuple[float | None, float | None] | None = None
    """Under `watch`, those of the gradients and of the weights, where they were measured."""

    def first_difference(self, other: Step) -> Part | None:
        if self.digests == other.digests:
            return None
        return next((part for part in Part if self.digests.get(part) != other.digests.get(part)), None)

    def differing_tensors(self, other: Step, part: Part) -> tuple[str, ...]:
        ours, theirs = self.tags.get(part, b""), other.tags.get(part, b"")
        return differing_names(self.layout.names, ours, other.layout.names, theirs)


def differing_names(names: Sequence[str], ours: bytes, others: Sequence[str], theirs: bytes) -> tuple[str, ...]:
    """The tensors whose tags differ. In a large model, every tensor of each group whose tag does."""
    if len(names) != len(others):
        return tuple(sorted(set(names) ^ set(others)))
    size, width = _tag_shape(len(names))
    starts = (index // size * width for index in range(len(names)))
    return tuple(
        name for name, at in zip(names, starts, strict=True) if ours[at : at + width] != theirs[at : at + width]
    )


def combine(digests: Sequence[int]) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(digests)}Q", *digests))


def summarize(digests: Sequence[int]) -> str:
    return f"{combine(digests):016x}"


def _tag_shape(count: int) -> tuple[int, int]:
    """Tensors per tag, and bytes per tag."""
    return max(1, math.ceil(count / TAG_BYTES)), min(4, max(1, TAG_BYTES // max(1, count)))


def tag(digests: Sequence[int]) -> bytes:
    size, width = _tag_shape(len(digests))
    groups = digests if size == 1 else [combine(digests[at : at + size]) for at in range(0, len(digests), size)]
    whole, tags = struct.pack(f"<{len(groups)}Q", *groups), bytearray(len(groups) * width)
    for byte in range(width):
        tags[byte::width] = whole[byte::8]
    return bytes(tags)


def stream_path(folder: Path, name: str) -> Path:
    return folder / f"steps-{name}.jsonl"


def stream_paths(folder: Path) -> dict[str, Path]:
    return {path.stem.removeprefix("steps-"): path for path in sorted(folder.glob("steps-*.jsonl"))}


class StreamWriter:
    def __init__(self, folder: Path, role: str, *, keep: int | None = None) -> None:
        """Claim the stream of `role`. A second process in the same role, as in a shell script, gets `role.2`.

        With `keep`, go on with the existing stream instead, after its first so many bytes.
        """
        self._layouts: dict[Layout, int] = {}
        appending = os.O_WRONLY | os.O_APPEND | system.BINARY
        if keep is not None:
            self.name, self._descriptor = role, os.open(stream_path(folder, role), appending)
            os.ftruncate(self._descriptor, keep)
            return
        for turn in itertools.count(1):
            self.name = role if turn == 1 else f"{role}.{turn}"
            try:
                self._descriptor = os.open(stream_path(folder, self.name), appending | os.O_CREAT | os.O_EXCL, 0o644)
                break
            except FileExistsError:
                continue
        self._write({"format": FORMAT})

    def sync(self) -> int:
        """Put what was written on the disk. Returns its size."""
        os.fsync(self._descriptor)
        return os.fstat(self._descriptor).st_size

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, entry: dict[str, Any]) -> None:
        jsonlines.write_all(self._descriptor, jsonlines.encode(entry))

    def write(self, step: Step) -> None:
        layout = self._layouts.get(step.layout)
        if layout is None:
            layout = self._layouts[step.layout] = len(self._layouts)
            self._write({"layout": layout, "names": step.layout.names, "hashes": step.layout.hashes})
        entry: dict[str, Any] = {"step": step.index, "layout": layout}
        entry.update((part.value, digest) for part, digest in step.digests.items())
        entry["tags"] = {part.value: base64.b64encode(tags).decode() for part, tags in step.tags.items()}
        if step.loss is not None:
            entry["value"] = step.loss if math.isfinite(step.loss) else str(step.loss)
        if step.skipped:
            entry["skipped"] = True
        if not step.finite:
            entry["finite"] = False
        if step.norms is not None:
            entry["norms"] = [norm if norm is None or math.isfinite(norm) else str(norm) for norm in step.norms]
        self._write(entry)


def _norms(gradients: Any, weights: Any) -> tuple[float | None, float | None]:
    return None if gradients is None else float(gradients), None if weights is None else float(weights)


def _step(entry: dict[str, Any], layout: Layout) -> Step:
    digests = {part: entry[name] for name, part in _PARTS.items() if name in entry}
    if "loss" not in entry or set(map(type, digests.values())) != {str}:  # two missing digests would compare as equal
        raise ValueError("it lacks a digest")
    if type(index := entry["step"]) is not int or not 0 <= index < _MOST_STEPS:
        raise ValueError("it has no number")
    return Step(
        index,
        digests,
        layout,
        {_PARTS[name]: binascii.a2b_base64(tags) for name, tags in entry["tags"].items()},
        float(entry["value"]) if "value" in entry else None,
        entry.get("skipped") is True,
        entry.get("finite", True) is True,
        _norms(*entry["norms"]) if "norms" in entry else None,
    )


def read_steps(path: Path) -> Iterator[Step]:
    layouts: dict[int, Layout] = {}
    try:
        for entry in jsonlines.read(path):
            if "names" in entry:
                number = entry.pop("layout")
                layouts[number] = typed.built(Layout, entry)
            elif "step" in entry:
                yield _step(entry, layouts[entry["layout"]])
    except typed.MALFORMED as error:
        raise RecordError(f"{path} holds a step that cannot be read ({error!r}). Record the run again.") from error
