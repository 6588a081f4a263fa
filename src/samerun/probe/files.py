"""Watch what the script does to files: what it saves and loads, and which leftovers of an earlier run it reads."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from samerun.callsite import libraries_between, user_site
from samerun.patching import Function, announce, replace
from samerun.probe import imports, journalling
from samerun.probe.session import Session
from samerun.probe.sources.listing import ListingEvidence
from samerun.record import file_changes
from samerun.record.events import SideEffect, Sighting, Wrote
from samerun.record.file_changes import Change, Effect, is_exempt
from samerun.record.journal import respelled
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
    ("pyarrow", "memory_map", 0, "path"),
)


_folders_by_inode: dict[tuple[int, int], str] = {}


def _folder_of(descriptor: int) -> str:
    """The path of an open folder. Not every system has /proc to ask, so each parent is searched for its child."""
    status = os.fstat(descriptor)
    known = _folders_by_inode.get((status.st_dev, status.st_ino), os.sep)
    if os.path.isdir(known) and os.path.samestat(os.stat(known), status) and os.path.realpath(known) == known:
        return known
    parent = os.open(os.pardir, os.O_RDONLY, dir_fd=descriptor)
    try:
        for name in os.listdir(parent):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(name, dir_fd=parent, follow_symlinks=False), status):
                    path = _folders_by_inode[status.st_dev, status.st_ino] = os.path.join(_folder_of(parent), name)
                    return path
    finally:
        os.close(parent)
    raise FileNotFoundError


def _absolute(path: Any, folder_descriptor: int | None = None, *, follow: bool) -> str:
    """Raises ValueError for a descriptor in place of a path: that file was announced when it was opened."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValueError
    name = os.fsdecode(path)
    if folder_descriptor is not None and folder_descriptor >= 0:
        name = os.path.join(_folder_of(folder_descriptor), name)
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


class _ThreadState(threading.local):
    is_handling = False
    """The probe's own file operations are not to be handled in turn."""
    open_from: int | None = None
    """The `dir_fd` of a running `os.open`, which its audit event leaves out."""


class FileGuard:
    def __init__(self, session: Session) -> None:
        self.observer: Observer | None = None
        self._session, self._journalling = session, journalling.start(session)
        self._ours = tuple(os.path.join(respelled(str(each)), "") for each in (session.folder, *session.plan.ignored))
        self._note_leftovers()
        session.on_new_plan.append(self._note_leftovers)
        self._read: dict[str, Any] = {}
        self._thread = _ThreadState()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": self._on_rename,
            "os.remove": self._on_remove,
            "os.rmdir": self._on_remove,
            "os.mkdir": lambda path, _mode, folder: self._on_create(path, folder),
            "os.symlink": lambda _target, path, folder: self._on_create(path, folder),
            "os.link": self._on_link,
            "os.truncate": lambda path, _size: self._before(file_changes.of_truncate(_absolute(path, follow=True))),
            "os.chmod": self._on_attributes,
            "os.chown": self._on_attributes,
            "os.utime": self._on_attributes,
            "sqlite3.connect": self._on_database,
        }
        if session.plan.journal is not None:
            listing = ListingEvidence(session)
            self._handlers |= {"os.listdir": listing.observe, "os.scandir": listing.observe}
            self._handlers["socket.connect"] = self._on_connect
        if (active := self._journalling) is not None:
            forks = ("os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen")
            self._handlers |= dict.fromkeys(forks, lambda *_: active.stop_following())
            replace(os, "open", self._noting_folder)
            os.supports_dir_fd.add(os.open)  # shutil asks

    def _note_leftovers(self) -> None:
        self._leftovers = set(map(respelled, self._session.plan.leftovers))
        self._leftover_names = {os.path.basename(path) for path in self._leftovers}

    def _noting_folder(self, original: Function) -> Function:
        def open_(*args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
            self._thread.open_from = dir_fd
            try:
                return original(*args, dir_fd=dir_fd, **kwargs)
            finally:
                self._thread.open_from = None

        return open_

    def audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        """Python calls it for every event, and a plain function faster than a method."""
        handlers = self._handlers

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not (event == "open" and _reads_bytecode(*arguments)):
                self._handle(handlers[event], *arguments)

        return hook

    def _handle(self, handler: Callable[..., None], *arguments: Any) -> None:
        if self._thread.is_handling:
            return
        self._thread.is_handling = True
        try:
            # The script's own call is about to fail in the same way, and is the one to say so.
            with self._session.guarded(), contextlib.suppress(ValueError, FileNotFoundError, NotADirectoryError):
                if self._journalling is not None:
                    self._journalling.catch_up()
                handler(*arguments)
        finally:
            self._thread.is_handling = False

    def before_write(self, path: Any) -> None:
        """For native code, which opens its file without an audit event."""
        self._handle(functools.partial(self._on_open, native=True), path, None, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def before_read(self, path: Any) -> None:
        self._handle(self._on_open, path, None, os.O_RDONLY)

    def _before(self, changes: Sequence[Change], *, native: bool = False) -> None:
        changes = [change for change in changes if not change.path.startswith(self._ours)]
        if changes and self._journalling is not None:
            self._journalling.before(changes, native=native)
        for path in (change.path for change in changes):
            self._session.note_created(path)
            if self._session.plan.pins.survey:
                self._session.report_once(Wrote(path, user_site()))
            if path in self._read:
                what = f"{os.path.relpath(path)}, which this run read and then changed"
                self._session.sight(Source.LEFTOVER, self._read.pop(path), what, pinned=False)

    def _on_open(self, path: Any, _mode: Any, flags: int, *, native: bool = False) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._on_read(os.fsdecode(path))
        if flags & _WRITING:
            real = _absolute(path, self._thread.open_from, follow=True)
            if flags & os.O_TRUNC:
                self._leftovers.discard(real)
            changes = file_changes.of_open(real, flags)
            if native and not changes:  # some libraries first make the folder, or replace a read-only file
                changes = [Change(real, Effect.OPENED)] if self._is_users(real) and not os.path.isdir(real) else []
            self._before(changes, native=native)
            if self.observer and not flags & os.O_APPEND and self._is_users(real):
                self.observer.writing(real)

    def _is_users(self, path: str) -> bool:
        return not path.startswith(self._ours) and not is_exempt(path)

    def _on_read(self, path: str) -> None:
        if self.observer and self._is_users(os.path.abspath(path)):
            self.observer.reading(path)
        if self._session.plan.journal is None:
            if not path.endswith(".py") and len(self._read) < 10_000 and os.path.isfile(path):
                self._read.setdefault(os.path.realpath(path), user_site())
        elif os.path.basename(path) in self._leftover_names and (real := os.path.realpath(path)) in self._leftovers:
            self._session.report_once(Sighting(Source.LEFTOVER, user_site(), "read", value=real))

    def _on_create(self, path: Any, folder: int) -> None:
        self._before(file_changes.of_create(_absolute(path, folder, follow=False)))

    def _on_remove(self, path: Any, folder: int) -> None:
        self._before(file_changes.of_remove(_absolute(path, folder, follow=False)))

    def _on_attributes(self, path: Any, *arguments: Any) -> None:
        """The event does not say whether a symbolic link is followed."""
        for follow in (False, True):
            self._before(file_changes.of_attributes(_absolute(path, arguments[-1], follow=follow)))

    def _on_link(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        old, new = _absolute(source, source_folder, follow=True), _absolute(target, target_folder, follow=False)
        self._before(file_changes.of_link(old if os.path.exists(old) else None, new))

    def _on_rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        old, new = _absolute(source, source_folder, follow=False), _absolute(target, target_folder, follow=False)
        self._before(changes := file_changes.of_rename(old, new))
        for path, _, origin in changes if self.observer and self._is_users(new) else ():
            if self.observer and origin is not None and not os.path.isdir(origin):
                self.observer.writing(path, renamed_from=origin)

    def _on_database(self, database: Any) -> None:
        name = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        if name not in ("", ":memory:"):
            self._on_read(name)
            for suffix in ("", "-journal", "-wal", "-shm"):
                self._before(file_changes.of_open(os.path.realpath(name) + suffix, os.O_RDWR | os.O_CREAT), native=True)
            if self._journalling is not None:
                self._journalling.stop_following()

    def _on_connect(self, _socket: Any, address: Any) -> None:
        if isinstance(address, tuple) and not {"torch", "paddle", "multiprocessing"}.intersection(libraries_between()):
            self._session.report_once(SideEffect(f"connected to {address[0]} port {address[1]}", user_site()))


def _wrap_native(module: str, attribute: str, position: int, keyword: str, notify: Callable[[Any], None]) -> None:
    *owners, name = attribute.split(".")
    with contextlib.suppress(AttributeError, TypeError):  # a release without it, or with a type that is sealed
        announce(functools.reduce(getattr, owners, sys.modules[module]), name, position, (keyword,), notify)


def install(session: Session) -> FileGuard | None:
    if session.plan.journal is None and not session.plan.pins.sources:
        return None
    guard = FileGuard(session)
    sys.addaudithook(guard.audit_hook())
    for table, notify in ((_NATIVE_WRITERS, guard.before_write), (_NATIVE_READERS, guard.before_read)):
        for entry in table:
            imports.after_import(entry[0], functools.partial(_wrap_native, *entry, notify))
    return guard
