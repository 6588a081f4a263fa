"""Hear when objects are built and loaded, also those of subclasses that never call the base's method."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samerun.patching import Function, replace_below
from samerun.record.resuming import Role


def after_init(cls: type, built: Callable[[Role, Any], None], role: Role) -> None:
    def announcing(original: Function) -> Function:
        def initialize(instance: Any, *args: Any, **kwargs: Any) -> None:
            original(instance, *args, **kwargs)
            built(role, instance)

        return initialize

    replace_below(cls, "__init__", announcing)


def before_load(cls: type, method: str, loading: Callable[[Any], None]) -> None:
    def announcing(original: Function) -> Function:
        def load(instance: Any, *args: Any, **kwargs: Any) -> Any:
            loading(instance)
            return original(instance, *args, **kwargs)

        return load

    replace_below(cls, method, announcing)
