"""List all that a folder holds, at any depth, so that no weights in it are overlooked."""

from __future__ import annotations

import fnmatch
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from samerun.checkpoints import formats
from samerun.checkpoints.stored import guarded
from samerun.errors import CheckpointError

_BOOKKEEPING = (
    *(".git", ".cache", ".samerun", "*.samerun-*", "__pycache__", ".ipynb_checkpoints", ".DS_Store", "._*"),
    *("*tfevents*", "vdlrecords.*", "*.wandb"),
)
"""The files of other tools, and the binary logs of experiment trackers. None is a part of a model."""
_TEXT_SUFFIX = re.compile(r"(\.(txt|md|log|out|err|jsonl?|ya?ml|toml|cfg|ini|[ct]sv|html|xml|jinja|py|sh|[0-9]+))?")
_NOT_IN_TEXT = re.compile(rb"[\x00-\x06\x0e-\x1a]")
_TEXT_SAMPLE = 4096


@dataclass
class Listing:
    """The keys are paths within the folder."""

    checkpoints: dict[str, Path] = field(default_factory=dict)
    """Files and sharded folders that are read as checkpoints, or that ought to be by their names."""
    unknown: dict[str, Path] = field(default_factory=dict)
    """Files of other formats, such as ONNX. They may hold weights."""
    texts: dict[str, Path] = field(default_factory=dict)
    """Configs, logs and code."""


def entries(folder: Path) -> list[Path]:
    with guarded(folder):
        paths = sorted(folder.iterdir())
    return [path for path in paths if not any(fnmatch.fnmatchcase(path.name, name) for name in _BOOKKEEPING)]


def subfolders(folder: Path) -> list[Path]:
    """Without links that lead back up."""
    above = [path.resolve() for path in (folder, *folder.parents)]
    inner = (path for path in entries(folder) if path.is_dir())
    return [path for path in inner if not any(one.is_relative_to(path.resolve()) for one in above)]


def holds_checkpoint(folder: Path, depth: int = 2) -> bool:
    """Whether a checkpoint lies in the folder, or up to `depth` levels below it."""
    try:
        if any(formats.may_be_one(path) for path in entries(folder)) or formats.is_whole(folder):
            return True
        return depth > 0 and any(holds_checkpoint(inner, depth - 1) for inner in subfolders(folder))
    except CheckpointError:  # it cannot be listed
        return False


def _is_text(path: Path) -> bool:
    with guarded(path), path.open("rb") as file:
        return bool(_TEXT_SUFFIX.fullmatch(path.suffix)) and not _NOT_IN_TEXT.search(file.read(_TEXT_SAMPLE))


def _parts(path: Path) -> tuple[Path, ...]:
    """The files that an index or a sharded folder consists of. Comparing it reports why one cannot be read."""
    try:
        return formats.read(path).parts
    except CheckpointError:
        return ()


def _walk(folder: Path) -> Iterator[Path]:
    """Every file, but a sharded folder or an index in place of the files that it consists of."""
    files = [path for path in entries(folder) if not path.is_dir()]
    wholes = [folder] if formats.is_whole(folder) else []
    wholes += [path for path in files if path.name.endswith(".index.json")]
    taken = {*wholes, *(part for whole in wholes for part in _parts(whole))}
    yield from wholes
    yield from (path for path in files if path not in taken)
    for inner in subfolders(folder):
        yield from _walk(inner)


def listing(folder: Path) -> Listing:
    """Pictures, sound and video are left out."""
    found = Listing()
    for path in _walk(folder):
        name = path.relative_to(folder).as_posix()
        if path.is_dir() or formats.may_be_one(path):
            found.checkpoints[name] = path
        elif path.is_file() and not (mimetypes.guess_type(path.name)[0] or "").startswith(("image", "audio", "video")):
            if _is_text(path):
                found.texts[name] = path
            else:
                found.unknown[name] = path
    return found
