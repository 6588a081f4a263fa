"""Digest the variables that each line names. Two such traces show where a difference enters, whatever its source."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import xxhash

from samerun.callsite import Site, user_file
from samerun.frameworks import nesting
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Framework, Tensor
from samerun.probe.core import lineage
from samerun.probe.core.lines import LineWatcher, names_by_line
from samerun.probe.core.variables import is_users_object
from samerun.probe.session import Session
from samerun.record.events import ValueTraced
from samerun.record.plan import CheckPlan
from samerun.record.secrets import private_digest

_VISITS = 3
_DEEPEST = 4
_MOST_ITEMS = 2000
"""Per variable. Of an array or tensor every element counts, as one item."""


class ValueTrace:
    def __init__(self, session: Session, plan: CheckPlan, lines: LineWatcher) -> None:
        self.frameworks: list[Framework] = []
        self._session, self._plan, self._lines = session, plan, lines
        self._restarted = plan.trace_step == 0
        lines.leaving.append(self._after_line)

    def _after_line(self, site: Site | None, frame: FrameType) -> None:
        if not self._restarted and self._session.steps == self._plan.trace_step:
            self._restarted = True
            self._lines.visits.clear()
        if site is None or self._lines.visits[site] > _VISITS or user_file(frame.f_code.co_filename) != site.file:
            return
        if own_work.active or not (names := names_by_line(frame.f_code).get(site.line)):
            return
        variables = frame.f_locals
        with own_work():
            text = [self._variable(variables.get(name, frame.f_globals.get(name))) for name in names]
        digest = private_digest(repr(text))
        self._session.report(ValueTraced(lineage.role(None), site, digest))

    def _variable(self, value: object) -> object:
        try:
            return list(map(self._digest, itertools.islice(nesting.leaves(value, self._parts, _DEEPEST), _MOST_ITEMS)))
        except Exception:  # a half-built object, or a container that another thread is changing
            return None

    def _tensors(self, value: Any) -> tuple[Framework, list[Tensor]] | None:
        for framework in self.frameworks:
            if framework.fingerprint.is_tensor(value):
                return framework, [value]
            if framework.state.is_module(value):
                return framework, list(value.parameters())
        return None

    def _parts(self, value: Any) -> Iterable[Any] | None:
        if isinstance(value, str | bytes | int | float | set | frozenset) or self._tensors(value):
            return None
        if (array := _array(value)) is not None:
            return array.ravel()[:_MOST_ITEMS].tolist() if array.dtype.hasobject else None
        if isinstance(value, Mapping):
            return value.items()  # with the keys, whose order may be what differs
        return list(getattr(value, "__dict__", {}).values()) if is_users_object(value) else nesting.items(value)

    def _digest(self, leaf: Any) -> object:
        if isinstance(leaf, str | bytes | int | float):
            return leaf
        if isinstance(leaf, set | frozenset):
            return len(leaf)  # its order matters only once something is made from it
        if found := self._tensors(leaf):
            return found[0].fingerprint.digests(found[1])
        array = _array(leaf)
        return None if array is None or array.dtype.hasobject else xxhash.xxh3_64_intdigest(array.tobytes())


def _array(value: Any) -> Any:
    """The numpy array that a value of numpy or pandas holds, or None."""
    package = type(value).__module__.partition(".")[0]
    if package == "pandas" and hasattr(value, "to_numpy"):
        return value.to_numpy()
    return value if package == "numpy" and hasattr(value, "tobytes") else None
