"""Work in a locale that knows only ASCII, as Python does unless it is told not to: by taking all bytes for UTF-8."""

import io
import os
import sys

_OWN_WORK = ("train", "predict", "ckpt", "diff", "report")
"""The other commands start the user's script, and must spell each path as that does."""


def leave_ascii() -> None:
    """Else a config could not name a Chinese file, nor an option a Chinese column. It may start this process anew."""
    if sys.getfilesystemencoding() != "ascii":
        return
    if sys.argv[1:] and sys.argv[1] in _OWN_WORK and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for output in (sys.stdout, sys.stderr):
        if isinstance(output, io.TextIOWrapper) and output.encoding == "ascii":
            output.reconfigure(encoding="utf-8", errors=output.errors)
