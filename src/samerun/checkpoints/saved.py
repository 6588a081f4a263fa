"""Find the files that make up one checkpoint, given a file, a folder or a PaddleOCR prefix."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.checkpoints import contents, folders, formats, own
from samerun.checkpoints.contents import Contents, Role
from samerun.checkpoints.formats import paddle_pickle, trainer
from samerun.checkpoints.layout import Weights
from samerun.checkpoints.moments import OptimizerState
from samerun.checkpoints.stored import Damage, Unreadable, guarded, some
from samerun.errors import CheckpointError

_SHARD = re.compile(r"-[0-9]+-of-[0-9]+\.")
_PART = re.compile(
    r"(?<![a-z])(pytorch_model(_fsdp)?|model_state|model|weights|net|optimizer|optim|opt|scheduler|scaler"
    r"|training_args|trainer_state|rng_state(_[0-9]+)?|random_states_[0-9]+|adapter_model"
    r"|sampler(_[0-9]+)?|dl_state_dict(_[0-9]+)?|custom_checkpoint_[0-9]+)(?![a-z])"
)
_NUMBERED_FOLDER = re.compile(r"(?:step-|checkpoint-|global_step_?)([0-9]+)")
_DEEPSPEED_TAG = "latest"


@dataclass(frozen=True)
class SavedCheckpoint:
    """One checkpoint, in one file or several."""

    path: Path
    members: tuple[Contents, ...]
    """A file that was named comes first."""
    notes: tuple[str, ...] = ()
    earlier: tuple[Path, ...] = ()
    """The other checkpoints of a numbered series, if this was taken as its latest."""

    @property
    def weights_file(self) -> Contents | None:
        return next((member for member in self.members if member.weights), None)

    @property
    def optimizer_file(self) -> Contents | None:
        return next((member for member in self.members if member.optimizers), None)

    @property
    def weights(self) -> Weights | None:
        return self.weights_file.weights if self.weights_file else None

    @property
    def optimizer(self) -> OptimizerState | None:
        return self.optimizer_file.optimizers[0] if self.optimizer_file else None

    @property
    def step(self) -> int | None:
        members = sorted(self.members, key=lambda member: not member.optimizers)
        return next((member.step for member in members if member.step is not None), None)

    @property
    def epoch(self) -> int | None:
        return next((member.epoch for member in self.members if member.epoch is not None), None)

    @property
    def scheduler(self) -> Mapping[str, Any] | None:
        return next((member.scheduler for member in self.members if member.scheduler), None)

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(file for member in self.members for file in member.files)


class SeveralCheckpoints(CheckpointError):
    def __init__(self, folder: Path, choices: list[Path]) -> None:
        names = some((choice.name for choice in choices), 8)
        super().__init__(f"{folder} holds {len(choices)} checkpoints: {names}. Name one of them.")
        self.choices = choices


def _stem(path: Path) -> str:
    """What the files of one checkpoint have in common: `model_3.pt` and `optimizer_3.pt` give `3`."""
    name = path.name.removesuffix(".index.json").removesuffix(".tar").rpartition(".")[0]
    return name if path.suffix in paddle_pickle.SUFFIXES else _PART.sub("", name).strip("._-")


def _candidates(folder: Path) -> dict[str, list[Path]]:
    """The folder's checkpoint files, by stem.

    safetensors come first, as the ecosystem's loaders prefer them to a `.bin` of the same weights.
    """
    with guarded(folder):
        files = [path for path in folder.iterdir() if formats.may_be_one(path) and not path.is_dir()]
    if any(path.name.endswith(".index.json") for path in files):
        files = [path for path in files if not _SHARD.search(path.name)]
    found: dict[str, list[Path]] = {}
    for path in sorted(files, key=lambda path: (".safetensors" not in path.name, path.name)):
        if not path.name.startswith("."):
            found.setdefault(_stem(path), []).append(path)
    return found


def _siblings(path: Path) -> list[Path]:
    paddle = path.suffix in paddle_pickle.SUFFIXES
    if paddle:
        return [file for file in _with_suffixes(path.with_suffix("")) if file != path]
    try:
        files = _candidates(path.parent).get(_stem(path), [])
    except Unreadable:
        return []
    return [file for file in files if file.name != path.name and file.suffix not in paddle_pickle.SUFFIXES]


def _with_suffixes(prefix: Path) -> list[Path]:
    files = (Path(f"{prefix}{suffix}") for suffix in paddle_pickle.SUFFIXES)
    return [file for file in files if file.is_file()]


def _with_siblings(first: Contents) -> SavedCheckpoint:
    """A file together with the files beside it that complete it.

    A sibling is used only if it adds weights, an optimizer or metadata. If several offer the same, or one cannot be
    read, a note says so.
    """
    if first.role is Role.BUNDLE and first.optimizers:
        return SavedCheckpoint(first.path, (first,))
    siblings, notes = [], []
    for path in _siblings(first.path):
        try:
            siblings.append(contents.read(path))
        except CheckpointError as error:
            notes.append(str(error))
    members = [first]
    for wanted, role in ((not first.weights, Role.WEIGHTS), (not first.optimizers, Role.OPTIMIZER)):
        kind = (role, Role.BUNDLE) if role is Role.WEIGHTS else (role,)
        fitting = [one for one in siblings if wanted and one.role in kind and not (one.optimizers and one.weights)]
        rivals = [one for one in fitting if one.path.suffix == first.path.suffix] or fitting[:1]
        if len(rivals) > 1:
            notes.append(
                f"{some(one.path.name for one in rivals)} may each belong to {first.path.name}: none was used."
            )
        else:
            members += rivals
    members += [sibling for sibling in siblings if sibling.role is Role.METADATA]
    return SavedCheckpoint(first.path, tuple(members), tuple(notes))


def _together(path: Path, files: Iterable[Path], key: str | None) -> SavedCheckpoint:
    members = [contents.read(file, key) for file in files]
    holders = [member for member in members if member.weights]
    if [member.path.name.partition(".")[0] for member in holders] == ["model", "pytorch_model"]:
        members.remove(holders.pop())
    if len(holders) > 1 or sum(bool(member.optimizers) for member in members) > 1:
        raise SeveralCheckpoints(path, [member.path for member in members if member.role is not Role.METADATA])
    return SavedCheckpoint(path, tuple(sorted(members, key=lambda member: list(Role).index(member.role))))


def is_numbered(folder: Path) -> bool:
    return _NUMBERED_FOLDER.fullmatch(folder.name) is not None


def _series(folder: Path) -> list[Path]:
    """The numbered checkpoints in a folder, from the earliest."""
    inner = folders.subfolders(folder) if folder.is_dir() else []
    numbers = {path: int(found[1]) for path in inner if (found := _NUMBERED_FOLDER.fullmatch(path.name))}
    return sorted(numbers, key=numbers.__getitem__)


def _sharded(folder: Path) -> list[Path]:
    """The sharded subfolders that belong to the files beside them: Accelerate's, or DeepSpeed's latest."""
    inner, pointer = folders.subfolders(folder), folder / _DEEPSPEED_TAG
    if not pointer.is_file():
        return [path for path in inner if _PART.match(path.name) and formats.is_whole(path)]
    with guarded(pointer), pointer.open(encoding="utf-8", errors="replace") as file:
        tag = file.read(256).strip()
    if _NUMBERED_FOLDER.fullmatch(tag) and folder / tag not in inner:
        raise Unreadable(f"{pointer} names {tag}, which is not there. Fetch it, or name another.", Damage.MISSING)
    return [path for path in inner if path.name == tag and formats.is_whole(path)]


def _in_folder(folder: Path, key: str | None, weights_only: bool) -> SavedCheckpoint:
    def together(files: list[Path]) -> SavedCheckpoint:
        return _together(folder, _weights_among(files) if weights_only else files, key)

    if formats.is_whole(folder):
        return SavedCheckpoint(folder, (contents.read(folder, key),))
    stems = _candidates(folder)
    if len(stems) > 1:
        raise SeveralCheckpoints(folder, [*map(_name_of, stems.values()), *_sharded(folder)])
    files = next(iter(stems.values()), [])
    found = together(files)
    if found.weights:
        return found
    if sharded := _sharded(folder):
        earlier = tuple(path for path in _series(folder) if path not in sharded and is_numbered(sharded[0]))
        return dataclasses.replace(together([*sharded, *files]), earlier=earlier)
    if not found.optimizer and (inner := _in_subfolder(folder, key, weights_only)):
        return inner
    if not files:
        raise Unreadable(f"{folder} holds no checkpoint. Name the file, or the folder that it is in.", Damage.MISSING)
    return found


def _in_subfolder(folder: Path, key: str | None, weights_only: bool) -> SavedCheckpoint | None:
    for parent in (folder / own.FOLDER, folder):
        if series := _series(parent):
            latest = _in_folder(series[-1], key, weights_only)
            notes = [f"{series[-1].name} is the latest of {len(series)} checkpoints in {parent}."] if series[1:] else []
            return SavedCheckpoint(latest.path, latest.members, tuple(notes), (*latest.earlier, *series[:-1]))
    inner = [path for path in folders.subfolders(folder) if folders.holds_checkpoint(path)]
    usual = [folder / name for name in ("model", own.FOLDER) if folder / name in inner]
    if len(inner) > 1 and not usual:
        raise SeveralCheckpoints(folder, inner)
    return _in_folder((usual or inner)[0], key, weights_only) if inner else None


def _name_of(files: list[Path]) -> Path:
    return files[0].with_suffix("") if len(files) > 1 and files[0].suffix in paddle_pickle.SUFFIXES else files[0]


def _weights_among(files: list[Path]) -> list[Path]:
    beside = re.compile(r"\.pdopt$|\.states$|^(optimizer|scheduler|scaler|rng_state|training_args|trainer_state)")
    return [file for file in files if not beside.search(file.name)] or files


def find(path: Path, key: str | None = None, *, weights_only: bool = False) -> SavedCheckpoint:
    """The checkpoint that a file, folder or prefix names.

    With `weights_only`, a damaged optimizer's file does not stand in the way of the weights beside it.
    """
    with guarded(path):
        is_file, is_dir, prefixed = path.is_file(), path.is_dir(), _with_suffixes(path)
    if prefixed and not is_file:
        return _together(path, _weights_among(prefixed) if weights_only else prefixed, key)
    if is_dir:
        return _in_folder(path, key, weights_only)
    first = contents.read(path, key)
    if first.document.format == trainer.FORMAT or (weights_only and first.weights):
        return SavedCheckpoint(path, (first,))
    return _with_siblings(first)


def named(saved: SavedCheckpoint) -> SavedCheckpoint:
    """If the user named one file, the checkpoint without that file's siblings."""
    return dataclasses.replace(saved, members=saved.members[:1]) if saved.path.is_file() else saved


def further(saved: SavedCheckpoint) -> list[Path]:
    """The subfolders of a checkpoint that hold more than it does, such as the modules of sentence-transformers."""
    if not saved.path.is_dir():
        return []
    known = {*saved.earlier, *(member.path for member in saved.members)}
    inner = (path for path in folders.subfolders(saved.path) if path not in known)
    series = ("checkpoint-", "step-", own.FOLDER)
    return [path for path in inner if not path.name.startswith(series) and folders.holds_checkpoint(path)]
