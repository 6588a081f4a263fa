"""What samerun must know of the operating system. On Windows, only what needs no probe works."""

from __future__ import annotations

import os
import sys

from samerun.errors import SamerunError

WINDOWS = sys.platform == "win32"
BINARY: int = getattr(os, "O_BINARY", 0)
"""A flag for `os.open`. Without it, Windows adds a carriage return to each line break."""


def require_probe() -> None:
    """Call this before importing the code that launches and watches a script, which needs Linux or macOS."""
    if WINDOWS:
        raise SamerunError(
            "check, watch, align and run do not work on Windows. Use them in WSL, the Linux within Windows: "
            "https://learn.microsoft.com/windows/wsl/install. ckpt, diff, report, train and predict work here."
        )
