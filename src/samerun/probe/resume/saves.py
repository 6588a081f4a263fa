"""See when a script writes its checkpoints, and what it reads before its first step."""

from __future__ import annotations

import os
from collections.abc import Callable

from samerun.callsite import libraries_between, user_site, user_stack
from samerun.probe.session import Session
from samerun.record.events import Loaded, Saved
from samerun.record.resume import may_be_checkpoint

_MOST_READS = 2000
"""A data set may be a million files."""


class Saves:
    def __init__(self, session: Session, on_save: Callable[[], None], on_load: Callable[[str], None]) -> None:
        self.count = 0
        self.first: int | None = None
        """How many steps had ended when the first checkpoint was written."""
        self._session, self._on_save, self._on_load = session, on_save, on_load
        self._leftovers = set(session.plan.leftovers)
        self._reads = 0

    def writing(self, path: str, *, renamed_from: str | None = None) -> None:
        for catch_up in self._session.catch_up if may_be_checkpoint(path) else ():
            catch_up()
        steps = self._session.steps
        if steps and (may_be_checkpoint(path) or renamed_from):
            self._session.report_once(Saved(path, steps, user_site(), _library(), renamed_from, user_stack()))
            if may_be_checkpoint(path):
                self.first = self.first or steps
                self.count += 1
                self._on_save()

    def reading(self, path: str) -> None:
        if self._session.steps or path.endswith((".py", ".pyc")):
            return
        real = os.path.realpath(path)
        if may_be_checkpoint(real):
            self._reads += 1
        if real in self._leftovers or (self._reads < _MOST_READS and may_be_checkpoint(real) and os.path.isfile(real)):
            self._session.report_once(Loaded(real, user_site()))
            self._on_load(real)


def _library() -> str:
    """The training library that saves on the script's behalf, if one does."""
    trainers = ("transformers", "lightning", "pytorch_lightning")
    return next((name for name in libraries_between()[::-1] if name in trainers), "")
