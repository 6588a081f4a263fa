"""The file journal: each path's state before a diagnosis first changed it.

Any process may add to it, and only an entry that is whole has its final name.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import stat
import threading
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import xxhash

from samerun.errors import RecordError
from samerun.record import FORMAT, typed

_CACHES = ("huggingface", "torch", "paddle", "pip", "matplotlib", "fontconfig", "clip", "whisper", "modelscope")
_HOME_CACHES = (".triton", ".nv", ".keras", ".paddlenlp", ".paddleocr", ".paddlex", "nltk_data", "scikit_learn_data")
_CACHE_VARIABLES = (
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "PYTHONPYCACHEPREFIX",
)
_CACHE_HOMES = {"HF_HOME": ("hub", "datasets", "xet", "modules"), "TORCH_HOME": ("hub",)}
"""People point these at a scratch disk that also holds their runs, so only the caches within count."""


@functools.cache
def _exempt_folders() -> tuple[str, ...]:
    home = os.path.expanduser("~")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    folders = [
        *(os.path.join(cache, name) for name in (*_CACHES, "torch_extensions")),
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
    return "/__pycache__" in path or path.startswith(("/dev/shm/sem.", "/dev/shm/psm_"))


def respelled(path: str) -> str:
    """A path from another process, whose locale may differ, as this one would list it."""
    try:
        return os.fsdecode(os.fsencode(path))
    except UnicodeEncodeError:
        return os.fsdecode(path.encode(errors="surrogateescape"))


class Was(str, Enum):
    ABSENT = "absent"
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"


@dataclass(frozen=True)
class Original:
    path: str
    was: Was
    mode: int = 0
    mtime_ns: int = 0
    inode: int = 0
    size: int = 0
    owner: int = -1
    group: int = -1
    target: str = ""
    """Of a symbolic link."""

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Original:
        original = typed.built(cls, fields, checked=False)
        return dataclasses.replace(original, path=respelled(original.path), target=respelled(original.target))


def describe(path: str) -> Original | None:
    """What is at `path` now. None for a device, pipe or socket, which hold nothing to restore."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return Original(path, Was.ABSENT)
    was = {stat.S_IFREG: Was.FILE, stat.S_IFDIR: Was.FOLDER, stat.S_IFLNK: Was.LINK}.get(stat.S_IFMT(status.st_mode))
    if was is None:
        return None
    target = os.readlink(path) if was is Was.LINK else ""
    mode, owners = stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid)
    return Original(path, was, mode, status.st_mtime_ns, status.st_ino, status.st_size, *owners, target)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _entry(self, path: str) -> Path:
        return self.folder / f"{xxhash.xxh3_128_hexdigest(os.fsencode(path))}.json"

    def content(self, original: Original) -> Path:
        return self._entry(original.path).with_suffix(".data")

    def holds(self, path: str) -> bool:
        return self._entry(path).exists()

    def save(self, path: str, *, unlinking: bool = False) -> None:
        """Keep the state of `path`, unless an earlier one is kept. A file about to be unlinked needs no copy."""
        if (original := describe(path)) is None:
            return
        if not self.holds(path):
            self.add(original, path, link=unlinking and original.was is Was.FILE and os.lstat(path).st_nlink == 1)
        elif not unlinking and original.was is Was.FILE:
            # The unlinking failed, as a rename across file systems does, and now the file is written in place.
            content = self.content(original)
            if content.exists() and content.samefile(path):
                draft = self._draft(path)
                shutil.copyfile(path, draft)
                draft.replace(content)

    def _draft(self, path: str) -> Path:
        return self._entry(path).with_suffix(f".{os.getpid()}-{threading.get_ident()}")

    def add(self, original: Original, content: str | Path | None, *, link: bool) -> None:
        entry, draft = self._entry(original.path), self._draft(original.path)
        try:
            if original.was is Was.FILE and content is not None:
                (link_or_copy if link else shutil.copyfile)(content, draft)
                _publish(draft, self.content(original))
            draft.write_text(json.dumps({"format": FORMAT, **dataclasses.asdict(original)}))
            _publish(draft, entry)
        finally:
            draft.unlink(missing_ok=True)

    def forget(self, original: Original) -> None:
        self._entry(original.path).unlink()
        self.content(original).unlink(missing_ok=True)

    def originals(self) -> list[Original]:
        """All entries, each folder before what it holds."""
        return sorted(map(_read_entry, self.folder.glob("*.json")), key=lambda original: Path(original.path).parts)


def _publish(draft: Path, final: Path) -> None:
    """Of two processes that save the same path, the first must win: the second may already see it changed."""
    try:
        with contextlib.suppress(FileExistsError):
            os.link(draft, final)
    except OSError:  # a file system without hard links
        if not final.exists():
            draft.replace(final)
    draft.unlink(missing_ok=True)


def _read_entry(path: Path) -> Original:
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format") != FORMAT:
            raise ValueError("it is from a newer release")
        return Original.read(fields)
    except typed.MALFORMED as error:
        raise RecordError(
            f"The journal entry {path} cannot be read: {error}. The .data file beside it holds your original. "
            "Put that back by hand, and delete the entry."
        ) from error
