"""Which files a command's own text names: the only tie between it and a write that the probe did not see."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

_LONGEST_SCRIPT = 2**20
_PATH = re.compile(r"([\w.+@/\udc80-\udcff-]+)(['\"]?[$*?{\[`])?")
"""With the stand-ins for bytes that the locale cannot decode; then what would let a shell complete the name."""


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LONGEST_SCRIPT:
            return os.fsdecode(Path(path).read_bytes())
    return ""


def _last_names(text: str) -> set[str]:
    """`runs/b` names b, and not all else in runs. `runs/b_$SEED` may name anything there."""
    names: set[str] = set()
    for path, completed in _PATH.findall(text):
        names.update(Path(path).parts[-2 if completed and not path.endswith("/") else -1 :])
    return names - {os.sep}


def shell_words(command: Sequence[str]) -> set[str]:
    """The names in a command that is not plain Python, and in the scripts that it names."""
    program = os.path.basename(command[0]) if command else ""
    if re.fullmatch(r"python[\d.]*|torchrun|accelerate", program):
        return set()
    names = {piece for word in command for piece in (word, *word.split())} | (
        {"Makefile"} if program == "make" else set()
    )
    return _last_names(" ".join([*command, *(_text_of(name) for name in names if not name.endswith(".py"))]))


class PythonPaths:
    """The files that Python sources may hand to a native library."""

    def __init__(self, sources: Sequence[str], command: Sequence[str], written: Sequence[str]) -> None:
        paths = {path for text in (*map(_text_of, sources), *command) for path, _ in _PATH.findall(text)}
        self._names = set(map(os.path.basename, paths))
        self._places = {os.getcwd(), *map(os.path.abspath, paths), *map(os.path.dirname, written)}

    def __contains__(self, path: str) -> bool:
        """The name alone would also fit the files of another training that runs the same script."""
        return os.path.basename(path) in self._names and not self._places.isdisjoint((path, os.path.dirname(path)))
