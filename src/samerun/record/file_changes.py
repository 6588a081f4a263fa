"""Which paths a file operation is about to change, whether the kernel or Python announced the operation.

Each function takes absolute paths whose folders hold no symbolic link. An operation that is bound to fail changes
nothing. It must not be journalled, or a file that somebody else makes under that name would pass for the command's.
"""

from __future__ import annotations

import functools
import os
import stat
from enum import Enum, auto
from typing import NamedTuple

_CACHES = ("huggingface", "torch", "paddle", "pip", "matplotlib", "fontconfig", "clip", "whisper", "modelscope")
_HOME_CACHES = (".triton", ".nv", ".keras", ".paddlenlp", ".paddleocr", ".paddlex", "nltk_data", "scikit_learn_data")
_CACHE_VARIABLES = (
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "PYTHONPYCACHEPREFIX",
)
_CACHE_HOMES = {"HF_HOME": ("hub", "datasets", "xet", "modules"), "TORCH_HOME": ("hub",)}
"""People point these at a scratch disk that also holds their runs, so only the caches within count."""
_SHARED_MEMORY = tuple(f"/dev/shm/{start}" for start in ("sem.", "psm_", "torch_", "paddle_", "nccl-", "__KMP_"))
"""Libraries make and delete these for each batch."""


@functools.cache
def _exempt_folders() -> tuple[str, ...]:
    home = os.path.expanduser("~")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    folders = [
        *(os.path.join(cache, name) for name in (*_CACHES, "torch_extensions", "uv")),
        *(os.path.join(home, name) for name in _HOME_CACHES),
        *filter(None, map(os.environ.get, _CACHE_VARIABLES)),
        *(os.path.join(top, name) for key, names in _CACHE_HOMES.items() if (top := os.getenv(key)) for name in names),
    ]
    prefixes = [os.path.join(os.path.realpath(folder), "") for folder in folders]
    temporary = {"/tmp", "/var/tmp", *filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))}
    prefixes += [os.path.join(os.path.realpath(folder), "torchinductor_") for folder in temporary]
    # A cache variable that points at the project itself must not switch the journal off.
    here = os.path.join(os.path.realpath("."), "")
    return ("/proc/", "/sys/", *(prefix for prefix in prefixes if not here.startswith(prefix)))


def is_exempt(path: str) -> bool:
    """Download, compiler and bytecode caches are left alone: filling them again for every run would be slow."""
    if f"{path}/".startswith(_exempt_folders()):
        return True
    # The folders above a cache too, or undoing their creation would take the cache with them.
    if not os.path.exists(path) and any(folder.startswith(f"{path}/") for folder in _exempt_folders()):
        return True
    return "/__pycache__/" in f"{path}/" or path.startswith(_SHARED_MEMORY)


class Effect(Enum):
    OPENED = auto()
    """For writing, whether or not the file exists."""
    EMPTIED = auto()
    """Opened for writing, and all its content thrown away."""
    TRUNCATED = auto()
    CREATED = auto()
    REMOVED = auto()
    REPLACED = auto()
    """By a rename, whether or not the path exists."""
    LINKED = auto()
    """The file gets a second name, through which it could be changed."""
    ATTRIBUTES = auto()
    """Its mode, owner, times or extended attributes."""


class Change(NamedTuple):
    path: str
    effect: Effect
    source: str | None = None
    """The path from which a rename brings the file."""


def _can_change_name(path: str) -> bool:
    folder = os.path.dirname(path)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _unless_exempt(path: str, effect: Effect) -> list[Change]:
    return [] if is_exempt(path) else [Change(path, effect)]


def of_open(path: str, flags: int) -> list[Change]:
    writes = flags & (os.O_WRONLY | os.O_RDWR)
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        is_made = flags & os.O_CREAT and _can_change_name(path)
        return _unless_exempt(path, Effect.OPENED if writes else Effect.CREATED) if is_made else []
    must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
    if must_be_new or not stat.S_ISREG(mode) or not os.access(path, os.W_OK):
        return []
    if writes:
        return _unless_exempt(path, Effect.EMPTIED if flags & os.O_TRUNC else Effect.OPENED)
    return of_truncate(path) if flags & os.O_TRUNC else []


def of_truncate(path: str) -> list[Change]:
    return _unless_exempt(path, Effect.TRUNCATED) if os.path.isfile(path) and os.access(path, os.W_OK) else []


def of_create(path: str) -> list[Change]:
    """A folder, a symbolic link, a pipe or a socket."""
    return _unless_exempt(path, Effect.CREATED) if not os.path.lexists(path) and _can_change_name(path) else []


def of_remove(path: str) -> list[Change]:
    return _unless_exempt(path, Effect.REMOVED) if os.path.lexists(path) and _can_change_name(path) else []


def of_attributes(path: str) -> list[Change]:
    is_stored = os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)
    return _unless_exempt(path, Effect.ATTRIBUTES) if is_stored else []


def of_link(source: str | None, target: str) -> list[Change]:
    """`source` is None for a file that has no name yet."""
    if source is None:
        return of_create(target)
    if not _on_one_file_system(source, target) or not (created := of_create(target)):
        return []
    return [*_unless_exempt(source, Effect.LINKED), *created]


def of_rename(source: str, target: str) -> list[Change]:
    """A folder takes all that it holds with it."""
    if not (_can_change_name(source) and _can_change_name(target) and _on_one_file_system(source, target)):
        return []
    if source == target or (is_exempt(source) and is_exempt(target)):
        return []
    inside = [""]
    if not os.path.islink(source):
        for top, folders, files in os.walk(source):
            inside += [os.path.join(top, name)[len(source) :] for name in folders + files]
    changes = [Change(source + rest, Effect.REMOVED) for rest in inside]
    if not is_exempt(target):
        changes += [Change(target + rest, Effect.REPLACED, source + rest) for rest in inside]
    return changes


def _on_one_file_system(source: str, target: str) -> bool:
    """The folders are compared, since in an overlay file system a file's device may not be its folder's."""
    try:
        os.lstat(source)
        return os.stat(os.path.dirname(source)).st_dev == os.stat(os.path.dirname(target)).st_dev
    except OSError:
        return False
