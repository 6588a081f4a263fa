"""Keep a replay from printing, and keep the script's signal handlers and finalizers from running within it."""

from __future__ import annotations

import builtins
import contextlib
import gc
import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from samerun import signals


@contextlib.contextmanager
def _muted(owner: Any, name: str) -> Iterator[None]:
    """The function does nothing in this thread."""
    original, thread = getattr(owner, name), threading.get_ident()

    def elsewhere(*args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == thread else original(*args, **kwargs)

    setattr(owner, name, elsewhere)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """This thread prints, logs and warns of nothing."""
    with _muted(builtins, "print"), _muted(logging.Logger, "isEnabledFor"), _muted(warnings, "showwarning"):
        yield


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """The script's signal handlers and finalizers wait, since what they do would be refused or undone."""
    arrived: list[int] = []
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    collects = gc.isenabled()
    gc.disable()
    try:
        with signals.handling(lambda number, _frame: arrived.append(number), *handled):
            yield
    finally:
        if collects:
            gc.enable()
        for number in arrived:
            signal.raise_signal(number)
