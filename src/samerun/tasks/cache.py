"""Cache tokenized rows on disk, and map them into memory. The key is a hash of all that the rows were made from."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy
import xxhash
from numpy.typing import NDArray

from samerun.checkpoints import durable
from samerun.record.run import checksum

FORMAT = 1
_MANIFEST_FILE = "rows.json"

Chunk = Mapping[str, Sequence[Sequence[float]]]
"""A batch of rows. Each field's name maps to one sequence of numbers per row."""
Producer = Callable[[dict[str, Any]], Iterable[Chunk]]
"""Makes the rows. JSON values that it puts into the given dictionary are cached too, as `Rows.notes`."""


def _mapped(path: Path, dtype: str) -> NDArray[Any]:
    # A plain array is many times faster to slice than a memmap. An empty file cannot be mapped.
    return numpy.asarray(numpy.memmap(path, dtype, "r")) if path.stat().st_size else numpy.empty(0, dtype)


class Rows:
    def __init__(self, folder: Path) -> None:
        """Raises ValueError or OSError unless every file is as it was written."""
        manifest = json.loads((folder / _MANIFEST_FILE).read_bytes())
        if any(checksum(folder / name) != expected for name, expected in manifest["checksums"].items()):
            raise ValueError("a checksum is wrong")
        self.notes: dict[str, Any] = manifest["notes"]
        self.fingerprint = json.dumps(manifest["checksums"], sort_keys=True)
        self._values = {name: _mapped(folder / f"{name}.values", dtype) for name, dtype in manifest["fields"].items()}
        self._bounds = {name: _mapped(folder / f"{name}.bounds", "<i8") for name in manifest["fields"]}
        self._first = next(iter(self._bounds.values()))

    def __len__(self) -> int:
        return len(self._first) - 1

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        return {name: self._values[name][at[index] : at[index + 1]] for name, at in self._bounds.items()}

    def length(self, index: int) -> int:
        """How many numbers a row has in its first field."""
        return int(self._first[index + 1] - self._first[index])

    def mean_length(self, *names: str) -> float:
        """How many numbers a row has on average, in the named fields together."""
        return sum(len(self._values[name]) for name in names) / len(self)

    def values(self, name: str) -> NDArray[Any]:
        """All rows' numbers in one field, end to end."""
        return self._values[name]

    def each(self, name: str) -> Iterator[NDArray[Any]]:
        """Each row's numbers in one field."""
        return (self._values[name][start:stop] for start, stop in itertools.pairwise(self._bounds[name]))


def _write(folder: Path, fields: Mapping[str, str], produce: Producer) -> None:
    notes: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        names = [f"{name}.{kind}" for name in fields for kind in ("values", "bounds")]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        ends = dict.fromkeys(fields, 0)
        for name in fields:
            files[f"{name}.bounds"].write(bytes(8))
        for chunk in produce(notes):
            for name, dtype in fields.items():
                values = numpy.array([value for row in chunk[name] for value in row], dtype)
                bounds = ends[name] + numpy.cumsum([len(row) for row in chunk[name]], dtype="<i8")
                files[f"{name}.values"].write(values.tobytes())
                files[f"{name}.bounds"].write(bounds.tobytes())
                ends[name] += len(values)
    checksums = {name: checksum(folder / name) for name in names}
    manifest = {"format": FORMAT, "fields": dict(fields), "checksums": checksums, "notes": notes}
    (folder / _MANIFEST_FILE).write_text(json.dumps(manifest), "utf-8")


def _root() -> Path:
    if chosen := os.environ.get("SAMERUN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samerun"


def _in(home: Path, fields: Mapping[str, str], produce: Producer) -> Rows:
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("ab") as lock:
        filelock.lock_descriptor(lock.fileno())  # one process prepares the rows, and the others wait for it
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            return Rows(home / "rows")
        durable.tidy(home)
        with durable.new_folder(home / "rows") as draft:
            _write(draft, fields, produce)
        return Rows(home / "rows")


def cached(sources: object, fields: Mapping[str, str], produce: Producer, say: Callable[[str], None]) -> Rows:
    """The cached rows, which `produce` makes if they are missing or damaged.

    `sources` is all that the rows depend on, as JSON values. `fields` gives each field's numpy type.
    """
    key = xxhash.xxh3_128_hexdigest(json.dumps([FORMAT, sources, fields], sort_keys=True).encode())
    try:
        return _in(_root() / "tokens" / key, fields, produce)
    except OSError as error:
        say(f"the tokens cannot be cached in {_root()} ({error.strerror}). Set SAMERUN_CACHE to another folder.")
    # The rows stay readable after their mapped files are deleted. Windows cannot delete them, and keeps the folder.
    with tempfile.TemporaryDirectory(prefix="samerun-", ignore_cleanup_errors=True) as folder:
        return _in(Path(folder), fields, produce)
