"""Follow non-finite values through the script's variables, to the line that made one outside any traced op."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from samerun.callsite import Site, is_users, user_file
from samerun.frameworks import nesting
from samerun.frameworks.position import own_work, running
from samerun.frameworks.watch import Value, WatchAdapter
from samerun.probe.core import lineage
from samerun.probe.core.lines import LineWatcher, names_by_line
from samerun.probe.core.variables import is_users_object
from samerun.probe.session import Session
from samerun.probe.watch.taint import FirstHeld
from samerun.record.watch import MadeInWorker

_MOST_ITEMS = 20_000
_SECONDS = 3.0
"""For so long, every visit of a line is followed: in the set-up, and again in the traced steps."""
_HOLDERS = ("dataset", "datasets", "tensors", "data")
"""Where the libraries' loaders and data sets keep their data."""
_RETURNED = "return"
_clock = time.perf_counter


class _NonFinite(NamedTuple):
    """A number, array, table or tensor that is not finite."""

    holder: object
    """The value itself. Holding it keeps its id from being used again."""
    nan: int
    inf: int
    is_mask: bool = False
    memory: Hashable = None
    computed: bool = False

    @classmethod
    def of(cls, holder: object, value: Value) -> _NonFinite:
        stats = value.stats
        return cls(holder, stats.nan, stats.infinite, stats.is_additive_mask, value.memory, bool(value.producer))


class _Sourced(NamedTuple):
    odd: _NonFinite
    first: FirstHeld
    turn: int


def _source(odd: _NonFinite, candidates: Iterable[_Sourced | None]) -> _Sourced | None:
    """The candidate that a non-finite value most likely comes from. An infinity can turn into NaN, but not back."""

    def fit(held: _Sourced) -> tuple[bool, bool, bool, int]:
        same_counts = (held.odd.nan, held.odd.inf) == (odd.nan, odd.inf)
        return held.odd.is_mask == odd.is_mask, bool(odd.nan and held.odd.nan), same_counts, held.turn

    others = (held for held in candidates if held is not None and held.odd.holder is not odd.holder)
    return max((held for held in others if odd.nan or held.odd.inf), key=fit, default=None)


class VariableTrace:
    def __init__(self, session: Session, lines: LineWatcher) -> None:
        self.adapters: list[tuple[Callable[[object], bool], WatchAdapter]] = []
        """For each framework: the test for its tensors, and its adapter."""
        self._session, self._lines, self._seconds_left = session, lines, _SECONDS
        self._held: dict[int, _Sourced] = {}
        self._by_memory: dict[Hashable, FirstHeld] = {}
        self._named: dict[tuple[int, str], _Sourced] = {}
        """What each variable of a frame last held. A line such as `x = f(x)` has overwritten its own input."""
        self._returned: _Sourced | None = None
        self._seen_on_return = False
        self._turns = itertools.count()
        os.register_at_fork(after_in_child=self.follow_all_visits)
        lines.leaving.append(self._after_line)
        lines.returning.append(self._on_return)

    def follow_first_visits(self) -> None:
        self._seconds_left = 0

    def follow_all_visits(self) -> None:
        self._seconds_left = _SECONDS
        self._lines.visits.clear()

    def _is_numeric(self, value: object) -> bool:
        package = type(value).__module__.partition(".")[0]
        return (
            isinstance(value, float) or package in ("numpy", "pandas") or any(test(value) for test, _ in self.adapters)
        )

    def _parts(self, value: object) -> Iterable[Any] | None:
        if self._is_numeric(value) or isinstance(value, str | bytes | int | type | ModuleType):
            return None
        if (items := nesting.items(value)) is not None:
            return items
        fields = getattr(value, "__dict__", {})
        return (
            list(fields.values()) if is_users_object(value) else [fields[name] for name in _HOLDERS if name in fields]
        )

    def _count(self, leaf: Any) -> _NonFinite | None:
        if isinstance(leaf, float):
            return (
                None if math.isfinite(leaf) else _NonFinite(leaf, math.isnan(leaf), math.isinf(leaf), math.isinf(leaf))
            )
        for is_tensor, adapter in self.adapters:
            if is_tensor(leaf):
                value = adapter.value(leaf)
                return None if value is None or value.stats.finite else _NonFinite.of(leaf, value)
        if not hasattr(leaf, "shape"):  # a generator, or a grouping
            return None
        numpy = sys.modules["numpy"]
        array = numpy.asarray(leaf.select_dtypes("floating") if hasattr(leaf, "select_dtypes") else leaf)
        if array.dtype.kind != "f" or numpy.isfinite(array).all():
            return None
        is_mask = bool(((array == 0) | (array == -math.inf)).all())
        return _NonFinite(leaf, int(numpy.isnan(array).sum()), int(numpy.isinf(array).sum()), is_mask)

    def _non_finite(self, value: object) -> list[_NonFinite]:
        odd: list[_NonFinite] = []
        with contextlib.suppress(Exception):  # a half-built object, or a container that another thread is changing
            leaves = itertools.islice(nesting.leaves(value, self._parts), _MOST_ITEMS)
            odd += filter(None, map(self._count, filter(self._is_numeric, leaves)))
        return odd

    @staticmethod
    def _variables(frame: FrameType, line: int) -> dict[str, object]:
        local = frame.f_locals
        return {name: local.get(name, frame.f_globals.get(name)) for name in names_by_line(frame.f_code).get(line, ())}

    def _see(self, site: Site, frame: FrameType, variables: dict[str, object]) -> list[_Sourced]:
        """A new non-finite value comes from an older one that the line names, or else from the line."""
        found = {name: self._non_finite(value) for name, value in variables.items()}
        present = {id(odd.holder): odd for entries in found.values() for odd in entries}
        earlier = [*map(self._held.get, present), *(self._named.pop((id(frame), name), None) for name in found)]
        for key, odd in present.items():
            before = self._held.get(key)
            if before is None or odd.nan + odd.inf > before.odd.nan + before.odd.inf:
                source = _source(odd, [*earlier, self._returned])
                here = FirstHeld(site, running.modules[-1] if running.modules else None, odd.computed)
                self._held[key] = source._replace(odd=odd) if source else _Sourced(odd, here, next(self._turns))
            if odd.memory is not None:
                self._by_memory.setdefault(odd.memory, self._held[key].first)
        for name, entries in found.items():
            if entries and name != _RETURNED:
                self._named[id(frame), name] = self._held[id(entries[0].holder)]
        return [self._held[id(odd.holder)] for odd in found.get(_RETURNED, ())]

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        start = _clock()
        with own_work():
            yield
        self._seconds_left -= _clock() - start
        if self._seconds_left > 0:
            self._lines.visits.clear()

    def _after_line(self, site: Site | None, frame: FrameType) -> None:
        seen, self._seen_on_return = self._seen_on_return, False
        if seen or site is None or own_work.active or user_file(frame.f_code.co_filename) != site.file:
            return
        if site.line in names_by_line(frame.f_code):
            with self._working():
                self._see(site, frame, self._variables(frame, site.line))
            # A loader calls `__getitem__` many times before its own line ends.
            self._returned = None if frame.f_back is None or is_users(frame.f_back) else self._returned

    def _on_return(self, frame: FrameType, result: object) -> None:
        if not own_work.active and (file := user_file(frame.f_code.co_filename)):
            with self._working():
                variables = self._variables(frame, frame.f_lineno) | {_RETURNED: result}
                returned = self._see(Site(file, frame.f_lineno), frame, variables)
            self._returned, self._seen_on_return = returned[0] if returned else self._returned, True
            # Paddle's loader reads ahead on a thread, even without workers.
            aside = lineage.worker_number() or threading.current_thread() is not threading.main_thread()
            for held in returned if aside and not is_users(frame.f_back) else ():
                if not held.odd.is_mask:
                    self._session.report_once(MadeInWorker(held.first.site))
            self._named = {key: held for key, held in self._named.items() if key[0] != id(frame)}

    def line(self, value: Value) -> FirstHeld | None:
        """Where the non-finite values of this tensor first stood in a variable."""
        if value.memory in self._by_memory:
            return self._by_memory[value.memory]
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if is_users(frame):
                at_hand = (
                    odd for each in self._variables(frame, frame.f_lineno).values() for odd in self._non_finite(each)
                )
                candidates = [self._returned, *(self._held.get(id(odd.holder)) for odd in at_hand)]
                if source := _source(_NonFinite.of(value, value), candidates):
                    return source.first
            frame = frame.f_back
        return None
