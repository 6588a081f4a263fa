"""One function per command: do the work, and write the report."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samerun.api.diagnosing import align, audit, check, diff, run, watch

__all__ = ["align", "audit", "check", "diff", "run", "watch"]


def __getattr__(name: str) -> object:
    """Loaded on first use, so that the other commands do not import the diagnosis."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.diagnosing"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
