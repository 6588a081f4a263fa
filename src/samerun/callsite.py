"""Tell the user's own code from libraries, and find the user's line on the stack."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType
from typing import NamedTuple

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class Site(NamedTuple):
    """A line of the user's own code."""

    file: str
    line: int


def short_path(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith(os.pardir) else relative


def place(site: Site) -> str:
    return f"{short_path(site.file)}:{site.line}"


@functools.cache
def _library_roots() -> tuple[str, ...]:
    folders = [os.path.dirname(os.__file__), os.path.dirname(__file__), os.path.join(sys.prefix, "bin")]
    return tuple(os.path.join(resolve(folder), "") for folder in folders for resolve in (str, os.path.realpath))


@functools.cache
def user_file(filename: str) -> str | None:
    """The absolute form of a code object's file name if that file is the user's, else None."""
    if filename.startswith("<"):
        return None
    path = os.path.abspath(filename)
    if path.startswith(_library_roots()) or _PACKAGE_FOLDERS.intersection(path.split(os.sep)):
        return None
    # Compilers write the code that they generate into their caches.
    below = path.removeprefix(os.path.join(os.getcwd(), ""))
    if "torchinductor_" in below or "to_static_tmp" in below or not os.path.isfile(path):
        return None
    return path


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
