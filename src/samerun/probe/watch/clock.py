"""Clock readings under `watch`: the first run notes them and a rerun gets them back, since they may be seeds."""

from __future__ import annotations

import datetime
import functools
import os
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from samerun.callsite import Site, is_users, user_site
from samerun.patching import Function, Wrap, replace_for_user, set_on_builtin
from samerun.probe.core.lineage import Lineage
from samerun.probe.session import Session
from samerun.record.events import read_events
from samerun.record.watch import ClockRead

_KEPT = 32
"""Readings per line and process. After them a rerun's clock goes on from the last one."""
_CLOCKS = ("time", "perf_counter", "monotonic")


class _Readings:
    def __init__(self, session: Session, lineage: Lineage, first_run: str | None) -> None:
        self._session, self._lineage, self._first_run = session, lineage, first_run
        self._turns: Counter[tuple[Site, str]] = Counter()
        self._lag: dict[str, float] = {}
        os.register_at_fork(after_in_child=self._turns.clear)

    @functools.cached_property
    def _recorded(self) -> dict[tuple[str, Site, str], list[float]]:
        readings = defaultdict(list)
        for event in read_events(Path(self._first_run)) if self._first_run else ():
            if isinstance(event, ClockRead):
                readings[event.process, event.site, event.clock].append(event.value)
        return readings

    def read(self, clock: str, real: float) -> float:
        if (site := user_site()) is None:
            return real
        turn = self._turns[site, clock]
        self._turns[site, clock] += 1
        if self._first_run is None:
            if turn < _KEPT:
                self._session.report(ClockRead(self._lineage.name, site, clock, real))
            return real
        readings = self._recorded[self._lineage.name, site, clock]
        if turn >= len(readings):
            return real - self._lag.get(clock, 0)
        self._lag[clock] = real - readings[turn]
        return readings[turn]

    def counter(self, clock: str) -> Wrap:
        def wrap(original: Function) -> Function:
            return lambda: self.read(clock, original())

        return wrap

    def cover_datetime(self) -> None:
        real_now = vars(datetime.datetime)["now"]

        def now(cls: Any, tz: Any = None) -> Any:
            moment = real_now(cls, tz)
            if not is_users(sys._getframe().f_back):
                return moment
            reading = self.read("time", moment.timestamp())
            return moment if self._first_run is None else cls.fromtimestamp(reading, tz)

        set_on_builtin(datetime.datetime, "now", classmethod(now))


def install(session: Session, lineage: Lineage, first_run: str | None) -> None:
    readings = _Readings(session, lineage, first_run)
    for name in _CLOCKS:
        for form in (name, f"{name}_ns"):
            replace_for_user(time, form, readings.counter(form))
    readings.cover_datetime()
