"""A net under the journal, for what shell commands and native code do to the working folder.

Such writes cannot be seen as they happen, and somebody may be working in the folder meanwhile. So a change is undone
only if the command's own text names the file. Of any other changed file the earlier version is kept.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from samerun.diagnose.folders import HOME
from samerun.diagnose.mentions import PythonPaths, shell_words
from samerun.diagnose.restore import kept_path
from samerun.errors import is_disk_full
from samerun.record import FORMAT
from samerun.record.journal import Journal, Original, Was, describe, is_exempt, respelled

_MOST_ENTRIES = 20_000
_COPIED_BYTES, _COPIED_FILES = 256 * 2**20, 2000
"""Beyond these, files are kept as hard links, which survive a deletion but not a write in place."""
_SKIPPED = {HOME, ".git", ".hg", "node_modules", "__pycache__"}
_SOURCE_SUFFIXES = (".py", ".sh", ".ipynb")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".txt", ".md")


def _scan(root: str, ignored: Iterable[str]) -> tuple[list[str], dict[str, Original]]:
    """The folders that were read whole, shallow ones first, and what they hold."""
    queue, queued, read = [root], {root}, []
    entries: dict[str, Original] = {}
    for folder in queue:
        try:
            names = os.listdir(folder)
        except OSError:
            continue
        is_environment = folder != root and not {"pyvenv.cfg", "conda-meta"}.isdisjoint(names)
        if is_environment or len(entries) + len(names) > _MOST_ENTRIES:
            continue
        read.append(folder)
        for path in (os.path.join(folder, name) for name in names if name not in _SKIPPED):
            with contextlib.suppress(OSError):
                if path not in ignored and not is_exempt(path) and (entry := describe(path)) is not None:
                    entries[path] = entry
                    # Outputs often go through a link to a larger disk.
                    linked = entry.was is Was.LINK and folder == root
                    is_folder = os.path.isdir(path) and (entry.was is Was.FOLDER or linked)
                    if is_folder and (real := os.path.realpath(path)) not in queued:
                        queue += [] if Path(root).is_relative_to(real) else [real]
                        queued.add(real)
    return read, entries


def _link_if_possible(path: str, name: Path) -> None:
    try:
        os.link(path, name)
    except OSError as error:
        if is_disk_full(error):
            raise


def _same(before: Original, now: Original | None) -> bool:
    if now is None or (now.was, now.target) != (before.was, before.target):
        return False
    return before.was is not Was.FILE or (before.size, before.mtime_ns) == (now.size, now.mtime_ns)


@dataclasses.dataclass
class Snapshot:
    folder: Path
    folders: list[str]
    entries: dict[str, Original]
    ignored: set[str]
    words: set[str]
    command: Sequence[str] = ()
    last_use: bool = False
    """Then the journal may take the copies themselves, which needs no room."""

    @classmethod
    def take(cls, folder: Path, command: Sequence[str], ignored: list[str]) -> Snapshot:
        folder.mkdir()
        snapshot = cls(folder, *_scan(os.getcwd(), ignored), set(ignored), shell_words(command), command)
        bytes_left, files_left = min(_COPIED_BYTES, shutil.disk_usage(folder).free // 4), _COPIED_FILES
        files = [entry for entry in snapshot.entries.values() if entry.was is Was.FILE]
        for entry in sorted(files, key=lambda entry: (not snapshot._named(entry.path), -entry.mtime_ns)):
            with contextlib.suppress(PermissionError, FileNotFoundError):
                if files_left and entry.size <= bytes_left:
                    shutil.copyfile(entry.path, snapshot._copy(entry))
                    os.utime(snapshot._copy(entry), ns=(entry.mtime_ns, entry.mtime_ns))
                    bytes_left, files_left = bytes_left - entry.size, files_left - 1
                else:
                    _link_if_possible(entry.path, snapshot._copy(entry))
        entries = [dataclasses.astuple(entry) for entry in snapshot.entries.values()]
        index = {"format": FORMAT, "folders": snapshot.folders, "entries": entries, "ignored": ignored}
        (folder / "index.json").write_text(json.dumps({**index, "words": sorted(snapshot.words & snapshot._parts())}))
        return snapshot

    @classmethod
    def load(cls, folder: Path, moved: Callable[[str], str]) -> Snapshot | None:
        """`moved` gives each path's place now."""
        try:
            index = json.loads((folder / "index.json").read_bytes())
        except (OSError, ValueError):  # the crash came before any run
            return None
        names = [field.name for field in dataclasses.fields(Original)]
        entries = (Original.read(dict(zip(names, values, strict=True))) for values in index["entries"])
        folders, ignored, words = (list(map(respelled, index[key])) for key in ("folders", "ignored", "words"))
        by_path = {moved(entry.path): dataclasses.replace(entry, path=moved(entry.path)) for entry in entries}
        return cls(folder, list(map(moved, folders)), by_path, set(map(moved, ignored)), set(words))

    @staticmethod
    def retire(folder: Path) -> None:
        """Before its files are deleted, so that a kill does not leave an index of copies that are gone."""
        (folder / "index.json").unlink(missing_ok=True)

    def _parts(self) -> set[str]:
        """Only the words that name files are stored, since a command may hold secrets."""
        return {os.path.basename(path) for path in self.entries}

    def _copy(self, entry: Original) -> Path:
        return self.folder / f"{entry.inode}"

    def _intact_copy(self, entry: Original) -> Path | None:
        copy = self._copy(entry)
        return copy if _same(entry, describe(str(copy))) else None

    def _named(self, path: str) -> bool:
        return not self.words.isdisjoint(set(Path(os.path.relpath(path)).parts) - {os.pardir})

    def _leads_to_named(self, before: Original) -> bool:
        """A new folder, such as runs after `mkdir -p runs/b`, that holds nothing but what is named."""
        if before.was is not Was.ABSENT or os.path.islink(before.path) or not os.path.isdir(before.path):
            return False
        inside = [Original(os.path.join(before.path, name), Was.ABSENT) for name in os.listdir(before.path)]
        return bool(inside) and all(self._named(each.path) or self._leads_to_named(each) for each in inside)

    def _changes(self) -> Iterator[Original]:
        """The earlier state of each path that is no longer so."""
        yield from (entry for path, entry in self.entries.items() if not _same(entry, describe(path)))
        for folder in self.folders:
            with contextlib.suppress(OSError):
                paths = [os.path.join(folder, name) for name in os.listdir(folder) if name not in _SKIPPED]
                new = (path for path in paths if path not in self.entries and path not in self.ignored)
                yield from (Original(path, Was.ABSENT) for path in new if describe(path) and not is_exempt(path))

    def _hand_to(self, journal: Journal, before: Original) -> bool:
        """Make `before` the state that the journal restores. False if its content is lost."""
        copy = self._intact_copy(before) if before.was is Was.FILE else None
        if before.was is Was.FILE and copy is None:
            return False
        if journal.holds(before.path):
            journal.forget(before)
        journal.add(before, copy, link=self.last_use)
        return True

    def _correct(self, journal: Journal) -> None:
        """After `rm -rf out; python train.py` the probe has journalled what the shell left, not what the user had."""
        folders = set(self.folders)
        for seen in journal.originals():
            before = self.entries.get(seen.path)
            is_new = os.path.dirname(seen.path) in folders and seen.path not in self.ignored
            if before is None and is_new and os.path.basename(seen.path) not in _SKIPPED:
                before = Original(seen.path, Was.ABSENT)
            if before is not None and not _same(before, seen):
                self._hand_to(journal, before)

    def sweep(self, journal: Journal, keep: Path) -> list[str]:
        """Journal the changes that the command made unseen. The result has notes on what the user should know."""
        self._correct(journal)
        notes: list[str] = []
        changes = [each for each in self._changes() if not journal.holds(each.path) and not _is_our_output(each.path)]
        sources = [path for path in self.entries if path.endswith(".py")][:200] if changes else []
        in_python = PythonPaths(sources, self.command, [each.path for each in journal.originals()])
        for before in changes:
            path, name = before.path, os.path.relpath(before.path)
            deleted = not os.path.lexists(path)
            edited = path.endswith(_SOURCE_SUFFIXES) and not deleted
            # A config that the script names was more likely changed in an editor than by a native library.
            by_library = path in in_python and not path.endswith(_CONFIG_SUFFIXES)
            named = self._named(path) or self._leads_to_named(before)
            if (named or by_library or (deleted and self.words)) and not edited and self._hand_to(journal, before):
                is_config = before.was is Was.FILE and path.endswith(_CONFIG_SUFFIXES)
                if not deleted and (is_config or not named):
                    notes.append(
                        f"{name} changed while the command, which names it, ran, and was put back as it was. If the "
                        "change was not the command's, it is under files/ in the records."
                    )
                continue
            if before.was is Was.FILE:
                notes.append(self._leave(name, self._intact_copy(before), kept_path(keep, path), edited=edited))
            self.ignored.add(path)
            self.entries.pop(path, None)
        return notes

    @staticmethod
    def _leave(name: str, copy: Path | None, target: Path, *, edited: bool) -> str:
        what = "was edited during the check, so the runs may not have run the same code" if edited else (
            "changed during the check, by something that samerun could not tie to the command, and was left so"
        )  # fmt: skip
        if copy is None:
            return f"{name} {what}. It was too large to be copied beforehand."
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(copy, target)
        return f"{name} {what}. Its earlier version is {os.path.relpath(target)}."


def _is_our_output(path: str) -> bool:
    with contextlib.suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
