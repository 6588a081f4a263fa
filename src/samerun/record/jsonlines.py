"""Append-only files with one JSON object a line, which survive a kill at any moment."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samerun import system
from samerun.errors import RecordError

_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode


def encode(entry: dict[str, Any]) -> bytes:
    return _encode(entry).encode("ascii") + b"\n"


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def lock_for_appending(descriptor: int) -> None:
    """Until the file is closed. On NFS, two hosts that append at once overwrite each other unless they lock."""
    if not system.WINDOWS:
        with contextlib.suppress(OSError):  # not every mount has locks
            os.lockf(descriptor, os.F_LOCK, 0)


def append(path: str | Path, *entries: dict[str, Any]) -> None:
    """Add lines. No descriptor stays open, since forked children and scripts close what they do not know."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | system.BINARY, 0o644)
    try:
        lock_for_appending(descriptor)
        write_all(descriptor, b"".join(map(encode, entries)))
    finally:
        os.close(descriptor)


def read(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a file. A last line without its line break was being written at a kill, and is left out."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                entry, end = _decode(text := line.decode())
            except (ValueError, RecursionError):
                entry = None
            if not isinstance(entry, dict) or not text[end:].isspace():
                raise RecordError(f"{path} is damaged at line {number}. Record the run again.")
            yield entry
