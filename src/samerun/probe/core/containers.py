"""Copy what one of the script's dicts, lists, sets or deques holds, and put that back into the same object.

Only the methods of the built-in type are called. A subclass may give them another meaning: `Counter.update` adds.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any


def _built_in_type(container: object) -> Any:
    return next(kind for kind in (OrderedDict, dict, list, set, deque) if issubclass(type(container), kind))


def contents(container: Any) -> Any:
    """A shallow copy, as a plain dict, set or list."""
    kind = _built_in_type(container)
    if issubclass(kind, dict):
        return dict(kind.items(container))
    items = kind.__iter__(container)
    return set(items) if kind is set else list(items)


def holds(container: Any, saved: Any) -> bool:
    """Whether the container holds the very objects that `saved` does, in the same order."""
    now = contents(container)
    if isinstance(now, set):
        return bool(now == saved)
    if isinstance(now, dict):
        now, saved = [*now, *now.values()], [*saved, *saved.values()]
    return list(map(id, now)) == list(map(id, saved))


def refill(container: Any, saved: Any) -> None:
    """Give the container what an earlier call of `contents` has returned."""
    if holds(container, saved):
        return
    kind = _built_in_type(container)
    if not issubclass(kind, dict):
        kind.clear(container)
        (kind.update if kind is set else kind.extend)(container, saved)
        return
    # With the same keys it is not cleared, so that another thread never finds it empty.
    if list(contents(container)) != list(saved):
        kind.clear(container)
    for key, value in saved.items():
        kind.__setitem__(container, key, value)
