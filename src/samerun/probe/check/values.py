"""Digest the variables that each line names. Two such traces show where a difference enters, whatever its source."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import xxhash

from samerun.callsite import Site, user_file
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Framework
from samerun.probe.core import lineage
from samerun.probe.core.lines import LineWatcher, names_by_line
from samerun.probe.session import Session
from samerun.record.events import ValueTraced

_VISITS = 3
_DEEPEST = 4
_MOST_ITEMS = 2000
"""Per variable. Of an array or tensor every element counts, as one item."""


class ValueTrace:
    def __init__(self, session: Session, lines: LineWatcher) -> None:
        self.frameworks: list[Framework] = []
        self._session, self._lines = session, lines
        self._restarted = session.plan.trace_step == 0
        self._budget = 0
        lines.leaving.append(self._after_line)

    def _after_line(self, site: Site | None, frame: FrameType) -> None:
        if not self._restarted and self._session.steps == self._session.plan.trace_step:
            self._restarted = True
            self._lines.visits.clear()
        if site is None or self._lines.visits[site] > _VISITS or user_file(frame.f_code.co_filename) != site.file:
            return
        if own_work.active or not (names := names_by_line(frame.f_code).get(site.line)):
            return
        variables = frame.f_locals
        with own_work():
            text = [self._variable(variables.get(name, frame.f_globals.get(name))) for name in names]
        digest = xxhash.xxh3_64_hexdigest(repr(text).encode(errors="replace"))
        self._session.report(ValueTraced(lineage.role(None), site, digest))

    def _variable(self, value: object) -> object:
        self._budget = _MOST_ITEMS
        try:
            return self._outline(value, _DEEPEST)
        except Exception:  # a half-built object, or a container that another thread is changing
            return None

    def _outline(self, value: Any, depth: int) -> object:
        self._budget -= 1
        if isinstance(value, str | bytes | int | float):
            return value
        if depth == 0 or self._budget < 0:
            return None
        for framework in self.frameworks:
            if framework.fingerprint.is_tensor(value):
                return framework.fingerprint.digests([value])
            if framework.state.is_module(value):
                return framework.fingerprint.digests(list(value.parameters()))
        package = type(value).__module__.partition(".")[0]
        if package == "pandas" and hasattr(value, "to_numpy"):
            return self._outline(value.to_numpy(), depth)
        if package == "numpy" and hasattr(value, "tobytes"):
            if value.dtype.hasobject:
                return self._outline(value.ravel()[:_MOST_ITEMS].tolist(), depth)
            return xxhash.xxh3_64_intdigest(value.tobytes())
        if isinstance(value, set | frozenset):
            return len(value)  # its order matters only once something is made from it
        if isinstance(value, Mapping):
            value = list(itertools.islice(value.items(), _MOST_ITEMS))
        elif user_file(getattr(sys.modules.get(type(value).__module__), "__file__", None) or "<built-in>"):
            value = list(getattr(value, "__dict__", {}).values())
        if isinstance(value, list | tuple):
            return [self._outline(item, depth - 1) for item in value[: max(0, self._budget)]]
        return None
