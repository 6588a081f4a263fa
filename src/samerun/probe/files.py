"""Watch what the script does to files: journal each before its first change, and see which leftovers it reads."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from samerun.callsite import user_site
from samerun.patching import announce
from samerun.probe import imports, side_effects
from samerun.probe.session import Session
from samerun.probe.sources.listing import ListingEvidence
from samerun.record.events import Sighting
from samerun.record.journal import Journal, is_exempt, respelled
from samerun.record.plan import Source

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# Native code that opens files without Python's audit hook: module, attribute, position and name of the path.
_NATIVE_WRITERS = (
    ("safetensors", "serialize_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
)
_NATIVE_READERS = (
    ("safetensors.torch", "load_file", 0, "filename"),
    ("safetensors.numpy", "load_file", 0, "filename"),
    ("safetensors.paddle", "load_file", 0, "filename"),
)


def _absolute(path: Any, folder_descriptor: int | None = None, *, follow: bool) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    name = os.fsdecode(path)
    if folder_descriptor is not None and folder_descriptor >= 0:
        name = os.path.join(f"/proc/self/fd/{folder_descriptor}", name)
    if follow:
        return os.path.realpath(name)
    folder, base = os.path.split(name.rstrip(os.sep) or name)
    return os.path.normpath(os.path.join(os.path.realpath(folder), base))


def _reads_bytecode(path: Any, _mode: Any, flags: int) -> bool:
    """Importing a framework does so thousands of times."""
    return isinstance(path, str) and path.endswith(".pyc") and not flags & _WRITING


class Observer(Protocol):
    def writing(self, path: str, *, renamed_from: str | None = None) -> None: ...

    def reading(self, path: str) -> None: ...


class FileGuard:
    def __init__(self, session: Session) -> None:
        self.observer: Observer | None = None
        self._session = session
        self._journal = Journal(Path(respelled(session.plan.journal))) if session.plan.journal else None
        self._ours = tuple(os.path.join(respelled(str(each)), "") for each in (session.folder, *session.plan.ignored))
        self._leftovers = set(map(respelled, session.plan.leftovers))
        self._leftover_names = {os.path.basename(path) for path in self._leftovers}
        self._read: dict[str, Any] = {}
        self._busy = threading.local()
        listing = ListingEvidence(session)
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": self._on_rename,
            "os.remove": self._on_remove,
            "os.rmdir": self._on_remove,
            "os.mkdir": lambda path, _mode, folder: self._save(_absolute(path, folder, follow=False)),
            "os.link": self._on_link,
            "os.symlink": lambda _target, path, folder: self._save(_absolute(path, folder, follow=False)),
            "os.truncate": lambda path, _size: self._save(_absolute(path, follow=True)),
            "os.chmod": lambda path, _mode, folder: self._save(_absolute(path, folder, follow=True)),
            "os.utime": lambda path, _times, _ns, folder: self._save(_absolute(path, folder, follow=True)),
            "sqlite3.connect": self._on_database,
        }
        if self._journal is not None:
            self._handlers |= {"os.listdir": listing.observe, "os.scandir": listing.observe}
            self._handlers |= side_effects.handlers(session)

    def audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        """Python calls it for every event, and a plain function faster than a method."""
        handlers = self._handlers

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not (event == "open" and _reads_bytecode(*arguments)):
                self._handle(handlers[event], *arguments)

        return hook

    def _handle(self, handler: Callable[..., None], *arguments: Any) -> None:
        if getattr(self._busy, "flag", False):
            return
        self._busy.flag = True
        try:
            # The script's own call is about to fail in the same way, and is the one to say so.
            with self._session.guarded(), contextlib.suppress(ValueError, FileNotFoundError, NotADirectoryError):
                handler(*arguments)
        finally:
            self._busy.flag = False

    def before_write(self, path: Any) -> None:
        self._handle(self._on_open, path, None, os.O_WRONLY | os.O_TRUNC)

    def before_read(self, path: Any) -> None:
        self._handle(self._on_open, path, None, os.O_RDONLY)

    def _save(self, path: str | None, *, unlinking: bool = False) -> None:
        if path is None or not self._is_users(path):
            return
        self._session.note_created(path)
        if self._journal is not None:
            self._session.exit_if_orphaned()
            self._journal.save(path, unlinking=unlinking)
        elif path in self._read:
            what = f"{os.path.relpath(path)}, which this run read and then changed"
            self._session.sight(Source.LEFTOVER, self._read.pop(path), what, pinned=False)

    def _on_open(self, path: Any, _mode: Any, flags: int) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._on_read(os.fsdecode(path))
        if flags & _WRITING:
            real = _absolute(path, follow=True)
            if real is not None and flags & os.O_TRUNC:
                self._leftovers.discard(real)
            self._save(real)
            if self.observer and real is not None and not flags & os.O_APPEND and self._is_users(real):
                self.observer.writing(real)

    def _is_users(self, path: str) -> bool:
        return not path.startswith(self._ours) and not is_exempt(path)

    def _on_read(self, path: str) -> None:
        if self.observer and self._is_users(os.path.abspath(path)):
            self.observer.reading(path)
        if self._journal is None:
            if not path.endswith(".py") and len(self._read) < 10_000 and os.path.isfile(path):
                self._read.setdefault(os.path.realpath(path), user_site())
        elif os.path.basename(path) in self._leftover_names and (real := os.path.realpath(path)) in self._leftovers:
            self._session.report_once(Sighting(Source.LEFTOVER, user_site(), "read", value=real))

    def _on_remove(self, path: Any, folder: int) -> None:
        self._save(_absolute(path, folder, follow=False), unlinking=True)

    def _on_link(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._save(_absolute(source, source_folder, follow=True))  # a write to the new name would reach it
        self._save(_absolute(target, target_folder, follow=False))

    def _on_rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        old, new = _absolute(source, source_folder, follow=False), _absolute(target, target_folder, follow=False)
        if old is None or new is None or not os.path.lexists(old):
            return
        inside = [""]
        if not os.path.islink(old):
            inside += [
                os.path.join(top, name)[len(old) :] for top, dirs, names in os.walk(old) for name in dirs + names
            ]
        for rest in inside:
            self._save(old + rest)
            self._save(new + rest, unlinking=True)
            if self.observer and self._is_users(new) and not os.path.isdir(old + rest):
                self.observer.writing(new + rest, renamed_from=old + rest)

    def _on_database(self, database: Any) -> None:
        name = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        if name not in ("", ":memory:"):
            self._on_read(name)
            for suffix in ("", "-journal", "-wal", "-shm"):
                self._save(os.path.realpath(name) + suffix)


def _wrap_native(module: str, attribute: str, position: int, keyword: str, notify: Callable[[Any], None]) -> None:
    *owners, name = attribute.split(".")
    with contextlib.suppress(AttributeError, TypeError):  # a release without it, or with a type that is sealed
        announce(functools.reduce(getattr, owners, sys.modules[module]), name, position, (keyword,), notify)


def install(session: Session) -> FileGuard | None:
    if session.plan.journal is None and not session.plan.pins:
        return None
    guard = FileGuard(session)
    sys.addaudithook(guard.audit_hook())
    for table, notify in ((_NATIVE_WRITERS, guard.before_write), (_NATIVE_READERS, guard.before_read)):
        for entry in table:
            imports.after_import(entry[0], functools.partial(_wrap_native, *entry, notify))
    return guard
