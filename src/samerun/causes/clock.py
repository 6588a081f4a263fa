"""The clock. An experiment gives the user's code one that ticks once per reading; real training keeps the real one."""

from __future__ import annotations

import datetime
import threading
import time
from typing import Any

from samerun.callsite import libraries_between, user_site
from samerun.causes.base import Definition, Evidence, Explanation, InTraining, Lines, Pinned, Sightings, sites
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.patching import Function, Wrap, replace, replace_for_user, set_on_builtin
from samerun.record.plan import Source, Suspect

_TICK_NS = 1_234_567
_SHIFT_NS = 61_123_456_789
"""Each further variant moves a released clock on by a minute and a bit, for scripts that use only whole minutes."""
_STOPWATCHES = ("perf_counter", "monotonic", "process_time", "thread_time")
_CALENDARS = ("localtime", "gmtime", "ctime")
_real_ns, _localtime = time.time_ns, time.localtime


class _Elapsed(threading.local):
    ns = 0


class _Clock:
    def __init__(self, context: Context) -> None:
        self._context, self._pins = context, context.pins
        self._elapsed = {Source.CLOCK: _Elapsed(), Source.LIBRARY_CLOCK: _Elapsed()}

    def read(self, what: str, *, for_user: bool = False) -> int | None:
        """Nanoseconds since the epoch, or None where the caller is to get the real clock."""
        pins = self._pins
        source = Source.CLOCK if for_user or not libraries_between() else Source.LIBRARY_CLOCK
        if source is Source.LIBRARY_CLOCK and source not in pins.sources:
            return None
        site = user_site()
        self._context.sight(source, site, what, direct=source is Source.CLOCK, pinned=pins.experiment)
        if not pins.experiment:
            return None
        elapsed = self._elapsed[source]
        elapsed.ns += _TICK_NS
        if Suspect(source) in pins.released or (site is not None and Suspect(source, site) in pins.released):
            return _real_ns() + (pins.variant - 1) * _SHIFT_NS
        return int(pins.clock_origin * 1e9) + elapsed.ns

    def counter(self, name: str, *, for_user: bool = True) -> Wrap:
        def wrap(original: Function) -> Function:
            def read() -> Any:
                if (now := self.read(f"time.{name}()", for_user=for_user)) is None:
                    return original()
                # A stopwatch may be compared with one that a library read, so it stays near the real one.
                now -= self._stopwatch_offset if name.startswith(_STOPWATCHES) else 0
                return now if name.endswith("_ns") else now / 1e9

            return read

        return wrap

    @property
    def _stopwatch_offset(self) -> int:
        return int((self._pins.clock_origin - self._pins.stopwatch_origin) * 1e9)

    def calendar(self, name: str) -> Wrap:
        def wrap(original: Function) -> Function:
            def read(seconds: float | None = None) -> Any:
                now = self.read(f"time.{name}()", for_user=True) if seconds is None else None
                return original(seconds if now is None else now / 1e9)

            return read

        return wrap

    def formatting(self, original: Function) -> Function:
        def strftime(pattern: str, *moment: Any) -> Any:
            now = None if moment else self.read("time.strftime()", for_user=True)
            return original(pattern, *(moment if now is None else [_localtime(now / 1e9)]))

        return strftime

    def sleeping(self, original: Function) -> Function:
        def sleep(seconds: float) -> None:
            self._elapsed[Source.CLOCK].ns += int(seconds * 1e9)
            original(seconds)

        return sleep

    def pin_datetime(self) -> None:
        real_now, real_utcnow = vars(datetime.datetime)["now"], vars(datetime.datetime)["utcnow"]

        def now(cls: Any, tz: Any = None) -> Any:
            moment = self.read("datetime.now()")
            return real_now(cls, tz) if moment is None else cls.fromtimestamp(moment / 1e9, tz)

        def utcnow(cls: Any) -> Any:
            if (moment := self.read("datetime.utcnow()")) is None:
                return real_utcnow(cls)
            return cls.fromtimestamp(moment / 1e9, datetime.timezone.utc).replace(tzinfo=None)

        set_on_builtin(datetime.datetime, "now", classmethod(now))
        set_on_builtin(datetime.datetime, "utcnow", classmethod(utcnow))


def install(context: Context) -> None:
    clock = _Clock(context)
    # Libraries time their waits, so they keep the real clock unless nothing else explains a difference.
    if Source.LIBRARY_CLOCK in context.pins.sources:
        for name in ("time", "time_ns"):
            replace(time, name, clock.counter(name, for_user=False))
    for name in ("time", *_STOPWATCHES):
        for form in (name, f"{name}_ns"):
            if name != "time" or Source.LIBRARY_CLOCK not in context.pins.sources:
                replace_for_user(time, form, clock.counter(form))
    for name in _CALENDARS:
        replace_for_user(time, name, clock.calendar(name))
    replace_for_user(time, "strftime", clock.formatting)
    replace_for_user(time, "sleep", clock.sleeping)
    clock.pin_datetime()


def _lines(_baseline: Sightings, released: Sightings) -> Lines:
    """Last first: of the two readings behind an elapsed time, the later is where it is used."""
    return Lines(sites(released)[::-1], complete=True)


def words(found: Evidence) -> Explanation:
    where = " inside a library" if found.source is Source.LIBRARY_CLOCK else ""
    message = f"The time that {found.what('the clock')} gives{where} reaches the results."
    return Explanation(Kind.CLOCK, message, "use a fixed seed, and count steps instead of seconds")


DEFINITION = Definition(Pinned.ALWAYS, words, install, lines=_lines, in_training=InTraining(None, loose="the clock"))
