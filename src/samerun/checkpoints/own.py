"""The trainer's checkpoint: a folder of safetensors files, and a JSON file that describes and checksums them."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import safetensors
import safetensors.numpy
import xxhash

from samerun import __version__
from samerun.checkpoints import durable
from samerun.errors import CheckpointError
from samerun.record import typed
from samerun.record.run import checksum

FORMAT = 2
"""Format 1 differs in that its loop holds no loss scale and no scores, which therefore start from their defaults."""
MANIFEST_FILE = "checkpoint.json"
WEIGHTS_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
"""Keyed `<parameter name>/<slot>`, with the framework's own names for the slots."""
AVERAGE_FILE = "average.safetensors"
GOOD_STATE_FILE = "guard.safetensors"
"""The other files as they were at the step that the guard would roll back to, keyed `<file>/<name>`."""
FOLDER = "checkpoints"
"""The folder of the checkpoints, within a run's folder."""
EXTRA = "samerun.1"
"""Metadata for what safetensors loses: the order of the tensors, Paddle's names, and an optimizer's settings."""

Arrays = Mapping[str, numpy.ndarray[Any, Any]]


@dataclass(frozen=True)
class Manifest:
    step: int
    """How many steps are done. With the seed, it is also the state of the data order, generators and schedule."""
    framework: str
    optimizer: str
    """adamw, adam, sgd or rmsprop."""
    settings: dict[str, Any]
    """All that decides the bits, by dotted key. A resume must not change any."""
    environment: dict[str, str]
    loop: dict[str, Any] = field(default_factory=dict)
    """What the training loop itself carries over."""
    samerun: str = __version__
    format: int = FORMAT


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    files: Mapping[str, Arrays]
    """The tensors, by file name."""
    paddle_names: Mapping[str, str] = field(default_factory=dict)


def _seal(fields: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


@contextlib.contextmanager
def writing_safetensors(path: Path) -> Iterator[None]:
    """Wraps the writing of safetensors files: I/O errors become OSError, and the files get the folder's mode."""
    try:
        yield
    except safetensors.SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise
    for file in path.rglob("*.safetensors") if path.is_dir() else [path]:
        file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask


def write_arrays(path: Path, arrays: Arrays, framework: str, paddle_names: Mapping[str, str] | None = None) -> None:
    """With `paddle_names`, the file can be converted to a .pdparams that has these internal names."""
    metadata = {"format": "pt" if framework == "torch" else "pd"}
    if paddle_names:  # under one key: safetensors writes several in a random order, and the bytes would vary
        metadata = {EXTRA: json.dumps({**metadata, "names": {name: paddle_names.get(name) for name in arrays}})}
    with writing_safetensors(path):
        contiguous = {name: numpy.require(array, requirements="C") for name, array in arrays.items()}
        safetensors.numpy.save_file(contiguous, path, metadata)


def folder_for(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:08d}"


def folders(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    found = (path for path in (run / FOLDER).glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def write(folder: Path, checkpoint: Checkpoint) -> None:
    with durable.new_folder(folder) as draft:
        for name, arrays in checkpoint.files.items():
            names = checkpoint.paddle_names if name == WEIGHTS_FILE else None
            write_arrays(draft / name, arrays, checkpoint.manifest.framework, names)
        checksums = {name: checksum(draft / name) for name in checkpoint.files}
        fields = {**dataclasses.asdict(checkpoint.manifest), "checksums": checksums}
        text = json.dumps({**fields, "seal": _seal(fields)}, indent=1)
        (draft / MANIFEST_FILE).write_text(text, "utf-8")


class NewerFormat(CheckpointError):
    """A checkpoint from a newer release. It is not damaged, so no older checkpoint may take its place."""


def read_manifest(folder: Path) -> tuple[Manifest, dict[str, str]]:
    """The manifest, and the checksum that each file should have."""
    path = folder / MANIFEST_FILE
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("seal") != _seal(fields):
            raise ValueError("its checksum is wrong")
        if (version := fields["format"]) not in (1, FORMAT):
            raise NewerFormat(f"{path} has format {version}, and this release reads format {FORMAT}. Upgrade samerun.")
        checksums = {Path(name).name: value for name, value in fields.pop("checksums").items()}
        return typed.built(Manifest, fields), checksums
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing.") from None
    except typed.MALFORMED as error:
        raise CheckpointError(f"{path} is cut short or damaged ({error}).") from error


def verify(folder: Path) -> tuple[Manifest, list[str]]:
    """The manifest and the names of the tensor files, once every byte has been checked."""
    manifest, checksums = read_manifest(folder)
    for name, expected in checksums.items():
        if not (folder / name).is_file():
            raise CheckpointError(f"{folder / name} is missing.")
        if checksum(folder / name) != expected:
            raise CheckpointError(f"{folder / name} was cut short or changed after it was written.")
    return manifest, list(checksums)


def _read_arrays(path: Path) -> Arrays:
    with safetensors.safe_open(path, "numpy") as file:
        if any(file.get_slice(name).get_dtype() == "BF16" for name in file.keys()):  # noqa: SIM118
            import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, which takes a second)
    return safetensors.numpy.load_file(path)


def read(folder: Path) -> Checkpoint:
    manifest, names = verify(folder)
    return Checkpoint(manifest, {name: _read_arrays(folder / name) for name in names})
