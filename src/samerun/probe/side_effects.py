"""See what the script does that no journal can undo: the connections it opens and the programs it starts."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from samerun.callsite import libraries_between, user_site
from samerun.probe.session import Session
from samerun.record.events import SideEffect, Spawned
from samerun.record.secrets import redact


def _on_connect(session: Session, _socket: Any, address: Any) -> None:
    if isinstance(address, tuple) and not {"torch", "paddle", "multiprocessing"}.intersection(libraries_between()):
        session.report_once(SideEffect(f"connected to {address[0]} port {address[1]}", user_site()))


def _on_spawn(session: Session, words: Any) -> None:
    if set(libraries_between()) <= {"subprocess", "os"}:
        words = [words] if isinstance(words, str | bytes | os.PathLike) else words
        session.report_once(Spawned([redact(os.fsdecode(word)) for word in words]))


def handlers(session: Session) -> dict[str, Callable[..., None]]:
    """By audit event."""
    return {
        "socket.connect": functools.partial(_on_connect, session),
        "os.system": lambda command: _on_spawn(session, [command]),
        "subprocess.Popen": lambda _program, words, *_: _on_spawn(session, words),
    }
