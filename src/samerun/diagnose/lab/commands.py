"""The user's command: its words, and what to say where it cannot start."""

from __future__ import annotations

import errno
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

from samerun.errors import SamerunError
from samerun.record.secrets import redact_script

_NEEDS_SHELL = re.compile(r"[|&;<>$`*?~\n]|^\s*\w+=")


def parse_command(text: str, option: str = "--resume-with", example: str = "python train.py --resume") -> list[str]:
    """Split a command into words. One that uses `$(...)` or sets variables is given to a shell."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SamerunError(f"{option} cannot be split into words: {str(error).lower()}. Check its quotes.") from None
    if not words:
        raise SamerunError(f'{option} is empty. For example: {option} "{example}"')
    return ["sh", "-c", text] if _NEEDS_SHELL.search(text) else words


def start(command: Sequence[str], environment: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, **options)
    except OSError as error:
        raise cannot_start(command, error) from error


def cannot_start(command: Sequence[str], error: OSError) -> SamerunError:
    program = command[0]
    if program.endswith(".py") and os.path.isfile(program):
        advice = f"Put the interpreter in front: python {program}"
    elif error.errno == errno.ENOENT and (" " in program or "=" in program):
        advice = "Give the command as separate words, and set variables before `samerun`, or use: sh -c '...'"
    else:
        advice = "Check its spelling, and that its environment is active."
    cause = "command not found" if error.errno == errno.ENOENT else error.strerror
    return SamerunError(f"Cannot start {redact_script(program)}: {cause}. {advice}")
