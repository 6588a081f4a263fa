"""What each thread is in the middle of: the script's module calls and backward pass, or samerun's own work."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from samerun.callsite import user_site
from samerun.frameworks.protocols import Module, Place


class _Running(threading.local):
    """Only the frameworks' hooks write to it."""

    def __init__(self) -> None:
        self.modules: list[Module] = []
        """The modules whose calls have begun and not yet returned, outermost first."""
        self.backward = False


class _OwnWork(threading.local):
    """Within `with own_work():` nothing is traced or recorded, since the tensors' ops are not the script's."""

    def __init__(self) -> None:
        self.active = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        before, self.active = self.active, True
        try:
            yield
        finally:
            self.active = before


running, own_work = _Running(), _OwnWork()


def current_place() -> Place:
    return Place(user_site(), running.modules[-1] if running.modules else None)
