"""The only files that a preloader may change: those that `tempfile` makes for a library as it is imported.

They bypass the journal, which belongs to the run that goes on meanwhile.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from samerun.diagnose.lab.files import system_calls
from samerun.diagnose.lab.files.seccomp import Notification

_RANDOM_NAME = re.compile(r"(tmp)?[a-z0-9_]{8}")
"""Without the prefix, it is the file by which `tempfile` tries its folder out, and which it deletes at once."""


class ScratchFiles:
    def __init__(self, records: Path) -> None:
        self._records, self._folder = os.path.join(records, ""), Path(tempfile.gettempdir()).resolve()
        self._made: set[Path] = set()

    def _paths(self, call: Notification) -> list[str] | None:
        with contextlib.suppress(system_calls.UnreadableCallError):
            return [each.path for each in system_calls.intent(call).changes if not each.path.startswith(self._records)]
        return None

    def is_harmless(self, call: Notification) -> bool:
        """Whether the call changes nothing but caches and samerun's records."""
        return self._paths(call) == []

    def admits(self, call: Notification) -> bool:
        paths = self._paths(call)
        return paths is not None and all(self._is_scratch(Path(path)) for path in paths)

    def _is_scratch(self, path: Path) -> bool:
        if path.parent == self._folder and _RANDOM_NAME.fullmatch(path.name) and not os.path.lexists(path):
            self._made.add(path)
        return path in self._made or any(map(path.is_relative_to, self._with_prefix()))

    def _with_prefix(self) -> list[Path]:
        """Any other name may be a library's fixed one, and so a folder that other programs use too."""
        return [path for path in self._made if path.name.startswith("tmp")]

    def remove(self) -> None:
        for path in self._with_prefix():
            shutil.rmtree(path, ignore_errors=True)
        for path in self._made:
            with contextlib.suppress(OSError):
                (os.rmdir if path.is_dir() else os.unlink)(path)
