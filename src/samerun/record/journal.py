"""The file journal: each path's state before the command first changed it, and the state in which it left it.

Several processes, on several hosts, may add to one journal. Its folder holds:

    HASH.json     an entry: the original state of one path, and then one line for each mark
    HASH.data     the content of a file that has no link
    HASH.N.aside  an entry that is not to be restored, because somebody else has changed its path too
    INODE.link    a hard link to an original file, which saves it from being deleted or replaced
    INODE.state   that file's attributes, once the command is about to change the file itself, under any name
    INODE.copy    that file's content, once the command is about to write to it
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import stat
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

import xxhash

from samerun.errors import RecordError, SamerunError, is_disk_full
from samerun.record import file_store, typed
from samerun.record.file_changes import Change, Effect
from samerun.record.file_store import FileStore
from samerun.record.jsonlines import lock_for_appending

FORMAT = 2
IN_PLACE = (Effect.OPENED, Effect.EMPTIED, Effect.TRUNCATED)
_SYNCED_BYTES = 1 << 16
"""The entry of a deleted file goes to the disk at once from this size on. For each of many tiny files that is slow."""
_random_bytes = os.urandom
"""Taken before the probe pins it."""


def respelled(path: str) -> str:
    """A path from another process, whose locale may differ, as this one would list it."""
    try:
        return os.fsdecode(os.fsencode(path))
    except UnicodeEncodeError:
        return os.fsdecode(path.encode(errors="surrogateescape"))


class FileType(str, Enum):
    ABSENT = "absent"
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"
    SPECIAL = "special"
    """A pipe, a socket or a device."""


_KINDS = {stat.S_IFREG: FileType.FILE, stat.S_IFDIR: FileType.FOLDER, stat.S_IFLNK: FileType.LINK}


@dataclass(frozen=True)
class FileState:
    """What is at a path."""

    path: str
    was: FileType
    mode: int = 0
    mtime_ns: int = 0
    inode: int = 0
    size: int = 0
    owner: int = -1
    group: int = -1
    target: str = ""
    """Of a symbolic link."""
    atime_ns: int = 0
    extended: dict[str, str] = field(default_factory=dict)
    """The extended attributes, such as access lists, in hexadecimal."""
    link: str = ""
    """The journal's hard link to the file, from the journal's folder."""


def status_of(path: str) -> os.stat_result | None:
    """None also where a folder on the way has become a symbolic link: what lies behind that has another path."""
    try:
        status = os.lstat(path)
    except OSError as error:
        if isinstance(error, PermissionError):
            raise
        return None
    return status if os.path.realpath(folder := os.path.dirname(path)) == folder else None


def extended_attributes(path: str) -> dict[str, str]:
    with contextlib.suppress(OSError, AttributeError):  # only Linux has these calls
        names = os.listxattr(path, follow_symlinks=False)
        return {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in names}
    return {}


def describe(path: str) -> FileState:
    if (status := status_of(path)) is None:
        return FileState(path, FileType.ABSENT)
    was = _KINDS.get(stat.S_IFMT(status.st_mode), FileType.SPECIAL)
    return FileState(
        path,
        was,
        mode=stat.S_IMODE(status.st_mode),
        mtime_ns=status.st_mtime_ns,
        inode=status.st_ino,
        size=status.st_size,
        owner=status.st_uid,
        group=status.st_gid,
        target=os.readlink(path) if was is FileType.LINK else "",
        atime_ns=status.st_atime_ns,
        extended=extended_attributes(path),
    )


class Mark(str, Enum):
    """A line that is added to an entry."""

    BEGUN = "begun"
    """One of the command's writers is about to change the path."""
    ENDED = "ended"
    """That writer is done, and the line holds the version that it has left. With no writer named, all are done."""
    OTHERS = "others"
    """Somebody else was seen to change the path too."""
    OTHERS_IN_FOLDER = "neighbours"
    """Somebody else was seen to add a name to this folder, or to remove one."""


@dataclass
class JournalEntry:
    file: Path
    original: FileState
    marks: set[Mark] = field(default_factory=set)
    writers: set[str] = field(default_factory=set)
    """Those that have begun and not ended."""
    last_version: list[Any] | None = None
    """The version that the last of them left. None if that is not known."""
    writers_overlap: bool = False
    """Then a writer may report a version that another has already changed."""
    first_line: bytes = b""
    """It holds a random number, and so tells this entry from a later one for the same path."""
    bytes_read: int = 0

    @property
    def path(self) -> str:
        return self.original.path

    @property
    def is_touched(self) -> bool:
        """False for a folder that is journalled only for its times, since a name in it has changed."""
        return Mark.BEGUN in self.marks or self.original.was is not FileType.FOLDER

    @property
    def data(self) -> Path:
        return self.file.with_suffix(".data")


class Journal:
    def __init__(self, folder: Path, *, links: bool = True, branches: bool = True) -> None:
        """Without `links`, every original is copied. `branches` is passed on to the `FileStore`."""
        self.folder, self._makes_links = folder, links
        self.store = FileStore(folder, branches=branches)
        self._read: dict[str, JournalEntry] = {}
        """A log that is opened at each step gets marks without end, and each is to be read only once."""

    def _file(self, path: str) -> Path:
        return self.folder / f"{xxhash.xxh3_128_hexdigest(os.fsencode(path))}.json"

    def entry(self, path: str) -> JournalEntry | None:
        try:
            entry = self._read[path] = _read_entry(self._file(path), self._read.get(path))
        except FileNotFoundError:
            return None
        return entry

    def entries(self, pattern: str = "*.json") -> list[JournalEntry]:
        """Each folder comes before what it holds."""
        return sorted(map(_read_entry, self.folder.glob(pattern)), key=lambda entry: entry.path.split(os.sep))

    def link(self, entry: JournalEntry) -> Path | None:
        return self.folder / entry.original.link if entry.original.link else None

    def content(self, entry: JournalEntry) -> Path | None:
        """A file that holds the original content."""
        link = self.link(entry)
        candidates = [entry.data] if link is None else [entry.data, link.with_suffix(".copy"), link]
        return next(filter(os.path.lexists, candidates), None)

    def save(self, change: Change) -> None:
        """Keep all that is needed to undo this change, unless an earlier state is kept."""
        path = change.path
        entry = self.entry(path)
        if entry is not None and self.is_changed_by_others(entry):
            self.set_aside(entry)  # their version is what must come back
            entry = None
        entry = entry or self._add(path, is_copied=change.effect in IN_PLACE)
        status = status_of(path)
        if change.effect not in (*IN_PLACE, Effect.ATTRIBUTES, Effect.LINKED) or status is None:
            self._add_parent(path)
        if status is None:
            return
        if (link := self.store.find(status)) is not None:
            if change.effect in (*IN_PLACE, Effect.ATTRIBUTES):
                self.save_linked_file(link, with_content=change.effect in IN_PLACE)
        elif entry.original.was is FileType.FILE and not entry.original.link and change.effect is not Effect.ATTRIBUTES:
            _copy_once(path, entry.data)
            _sync(entry.file)

    def _add(self, path: str, *, is_copied: bool = False) -> JournalEntry:
        original = describe(path)
        # A file that is copied anyway gets no link that it can do without: gzip refuses a file with several names.
        needs_link = original.was not in (FileType.ABSENT, FileType.FOLDER) and not (
            is_copied and os.lstat(path).st_nlink == 1
        )
        if needs_link and self._makes_links and (link := self.store.link(path)) is not None:
            name = link.name if link.parent == self.folder else str(link)
            original = dataclasses.replace(original, link=name)
        file = self._file(path)
        _write_state(file, original)
        if original.was is FileType.FILE and original.size >= _SYNCED_BYTES:
            _sync(file)
        return _read_entry(file)

    def _add_parent(self, path: str) -> None:
        """Scripts find their newest checkpoint by the time of its folder."""
        folder = os.path.dirname(path)
        if not self._file(folder).exists():
            self._add(folder)

    def save_linked_file(self, link: Path, *, with_content: bool) -> None:
        """Before a change to the file itself, against which a link is no help."""
        if not (state := link.with_suffix(".state")).exists():
            _write_state(state, describe(str(link)))
            _sync(state)
        if with_content:
            _copy_once(link, link.with_suffix(".copy"))

    def changed_files(self) -> list[tuple[Path, FileState]]:
        """The links to the files that were themselves changed, each with its earlier state."""
        states = (state for folder in self.store.folders() for state in folder.glob("*.state"))
        return [(state.with_suffix(".link"), _read_entry(state).original) for state in states]

    def mark(self, path: str, mark: Mark, writer: str = "") -> None:
        """Nothing happens to a path that has no entry."""
        line = json.dumps([mark, writer, self.version(path) if mark is Mark.ENDED else None])
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(self._file(path), os.O_WRONLY | os.O_APPEND)
            try:
                lock_for_appending(descriptor)
                os.write(descriptor, f"\n{line}".encode())
            finally:
                os.close(descriptor)

    def version(self, path: str) -> list[Any]:
        """Facts by which to tell later that a path has changed: its type first, and then as many as can be relied on.

        Two versions agree if the shorter list is the start of the other.
        """
        try:
            status = status_of(path)
        except PermissionError:
            return []
        if status is None:
            return [0]
        kind = stat.S_IFMT(status.st_mode)
        if kind == stat.S_IFLNK:
            return [kind, os.fsencode(os.readlink(path)).hex()]
        # The command may go on to change a file under another of its names.
        names = status.st_nlink - (self.store.find(status) is not None)
        return [kind, status.st_size, status.st_mtime_ns] if kind == stat.S_IFREG and names == 1 else [kind]

    def is_changed_by_others(self, entry: JournalEntry) -> bool:
        if Mark.OTHERS in entry.marks:
            return True
        # Another of the command's processes may have begun a change, and said so, since the entry was read.
        return self.has_other_version(entry) and entry.file.stat().st_size == entry.bytes_read

    def has_other_version(self, entry: JournalEntry) -> bool:
        """Whether the path no longer holds what the command left there, as far as that is known."""
        if entry.writers or entry.last_version is None:
            return False
        return any(then != now for then, now in zip(entry.last_version, self.version(entry.path), strict=False))

    def set_aside(self, entry: JournalEntry) -> None:
        """Leave the path as it is now, and keep the original for the user."""
        names = (entry.file.with_suffix(f".{number}.aside") for number in itertools.count())
        aside = next(name for name in names if not name.exists())
        content, link = entry.data, self.link(entry)
        # Their change may be in the original file itself, under any name.
        if link is not None and os.path.lexists(link) and link.lstat().st_nlink > 1:
            link.with_suffix(".state").unlink(missing_ok=True)
            content = link.with_suffix(".copy")
        with contextlib.suppress(FileNotFoundError):
            content.rename(aside.with_suffix(".data"))
        entry.file.rename(aside)

    def move(self, entry: JournalEntry, path: str) -> None:
        """Make it the entry of another path."""
        file, marks = self._file(path), entry.file.read_bytes().split(b"\n")[1:]
        with contextlib.suppress(FileNotFoundError):
            entry.data.rename(file.with_suffix(".data"))
        with file_store.drafting(file) as draft:
            draft.write_bytes(b"\n".join([_encode(dataclasses.replace(entry.original, path=path)), *marks]))
        entry.file.unlink()


def cannot_save(path: str, error: OSError) -> SamerunError:
    cause = f"the disk is full or over its limit ({error.strerror})" if is_disk_full(error) else error.strerror
    advice = "Free some space, or move that file away" if is_disk_full(error) else "Check its permissions"
    return SamerunError(
        f"the run was stopped before it changed {os.path.relpath(path)}, because the original could not be saved: "
        f"{cause}. {advice}, and try again."
    )


def _sync(path: Path) -> None:
    """After a power cut, the user's file must not be gone while its copy has not reached the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _copy_once(source: str | Path, target: Path) -> None:
    if not target.exists():
        with file_store.drafting(target) as draft:
            file_store.copy(source, draft)
            _sync(draft)


def _encode(state: FileState) -> bytes:
    return json.dumps({"format": FORMAT, "id": _random_bytes(8).hex(), **vars(state)}).encode()


def _write_state(file: Path, state: FileState) -> None:
    with file_store.drafting(file) as draft:
        draft.write_bytes(_encode(state))


def _read_original(file: Path, line: bytes) -> FileState:
    try:
        fields = json.loads(line)
        fields.pop("id", None)
        if fields.pop("format") > FORMAT:
            raise ValueError("it is from a newer release")
        state = typed.built(FileState, fields, checked=False)
    except typed.MALFORMED as error:
        raise RecordError(
            f"The journal entry {file} cannot be read: {error}. The .link, .copy and .data files beside it hold your "
            "originals. Put back by hand any that you miss, and delete the entry."
        ) from error
    path, target, link = map(respelled, (state.path, state.target, state.link))
    return dataclasses.replace(state, path=path, target=target, link=link)


def _read_entry(file: Path, entry: JournalEntry | None = None) -> JournalEntry:
    """`entry` is what an earlier reading gave. It is brought up to date, unless the file is a new one."""
    with file.open("rb") as opened:
        first = opened.readline().rstrip(b"\n")
        if entry is None or entry.first_line != first:
            entry = JournalEntry(file, _read_original(file, first), first_line=first, bytes_read=len(first))
        opened.seek(entry.bytes_read)
        marks = opened.read()
    entry.bytes_read += len(marks)
    for line in marks.split(b"\n")[1:]:
        with contextlib.suppress(ValueError):  # a kill has cut the line short
            name, writer, version = json.loads(line)
            entry.marks.add(mark := Mark(name))
            if mark is Mark.BEGUN:
                entry.writers_overlap = bool(entry.writers) and (entry.writers_overlap or entry.writers != {writer})
                entry.writers.add(writer)
            elif mark is Mark.ENDED:
                entry.writers = entry.writers - {writer} if writer else set()
                entry.last_version = None if writer and entry.writers_overlap else version
    return entry
