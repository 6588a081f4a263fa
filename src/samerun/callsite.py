"""Tell the user's own code from libraries, and find the user's line on the stack."""

from __future__ import annotations

import contextlib
import csv
import functools
import os
import sys
import threading
from types import FrameType
from typing import NamedTuple

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_list_folder = os.listdir
"""As it was before any pin."""


class Site(NamedTuple):
    """A line of the user's own code."""

    file: str
    line: int


Stack = tuple[Site, ...]
"""The user's lines that led to something, the outermost first."""


def short_path(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith(os.pardir) else relative


def place(site: Site) -> str:
    return f"{short_path(site.file)}:{site.line}"


def at_place(site: Site | None) -> str:
    """For the middle of a sentence: " at train.py:20", or nothing if the line is not known."""
    return f" at {place(site)}" if site else ""


@functools.cache
def _library_roots() -> tuple[str, ...]:
    folders = [os.path.dirname(os.__file__), os.path.dirname(__file__), os.path.join(sys.prefix, "bin")]
    return tuple(os.path.join(resolve(folder), "") for folder in folders for resolve in (str, os.path.realpath))


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The Python files that an installer has put into a folder, as `pip install --target` does. It lists them there."""
    files: set[str] = set()
    names = []
    with contextlib.suppress(OSError):
        names = _list_folder(folder)
    for record in (os.path.join(folder, name, "RECORD") for name in names if name.endswith(".dist-info")):
        with contextlib.suppress(OSError, csv.Error), open(record, encoding="utf-8", errors="replace") as rows:
            files.update(row[0] for row in csv.reader(rows) if row and row[0].endswith(".py"))
    return frozenset(files)


def _is_installed(path: str) -> bool:
    parts = path.split(os.sep)
    return any("/".join(parts[at:]) in _installed_in(os.sep.join([*parts[:at], ""])) for at in range(1, len(parts)))


class _Lookup(threading.local):
    is_active = False


_lookup = _Lookup()
_user_files: dict[str, str | None] = {}


def user_file(filename: str) -> str | None:
    """The absolute form of a code object's file name if that file is the user's, else None."""
    if _lookup.is_active:  # the probe sees the folders that a lookup reads, and must not take that for the user's doing
        return None
    if filename not in _user_files:
        _lookup.is_active = True
        try:
            _user_files[filename] = _look_up(filename)
        finally:
            _lookup.is_active = False
    return _user_files[filename]


def _look_up(filename: str) -> str | None:
    if filename.startswith("<"):
        return None
    path = os.path.abspath(filename)
    if path.startswith(_library_roots()) or _PACKAGE_FOLDERS.intersection(path.split(os.sep)):
        return None
    # Compilers write the code that they generate into their caches.
    below = path.removeprefix(os.path.join(os.getcwd(), ""))
    if "torchinductor_" in below or "to_static_tmp" in below or not os.path.isfile(path):
        return None
    return None if _is_installed(path) else path


def is_users(frame: FrameType | None) -> bool:
    return frame is not None and user_file(frame.f_code.co_filename) is not None


def direct_caller() -> FrameType | None:
    """The innermost frame that is not samerun's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("samerun."):
        frame = frame.f_back
    return frame


def user_site(frame: FrameType | None = None) -> Site | None:
    """The innermost line of the user's code at or above `frame` (default: the caller)."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        if file := user_file(frame.f_code.co_filename):
            return Site(file, frame.f_lineno or 0)
        frame = frame.f_back
    return None


def user_frames() -> list[FrameType]:
    """Outermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_users(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def user_stack() -> Stack:
    return tuple(filter(None, map(user_site, user_frames())))


def libraries_between() -> list[str]:
    """The packages on the stack between samerun and the user's code, innermost first. Empty for a direct call."""
    names: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        name = str(frame.f_globals.get("__name__")).partition(".")[0]
        name = "importlib" if name.startswith("_frozen_importlib") else name
        if name != "samerun" and name not in names:
            names.append(name)
        frame = frame.f_back
    return names
