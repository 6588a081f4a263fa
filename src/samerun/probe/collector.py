"""Spare a diagnostic run the garbage collections that find nothing.

Importing a framework makes half a million objects that all stay. The collector would go through them again and again
during the import, and several times more at exit. Real training is left as it is.
"""

from __future__ import annotations

import atexit
import gc
import os
from importlib.machinery import SourceFileLoader
from types import ModuleType

from samerun.callsite import user_file
from samerun.patching import Function, replace
from samerun.record.plan import CheckPlan, Plan

_THRESHOLD = 1_000_000
"""New objects between two collections. Not infinite: an installed package may do all its work as it is imported."""
_LARGE_IMPORT = 10_000


def _collecting_less(original: Function) -> Function:
    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        usual = gc.get_threshold()
        if not 0 < usual[0] < _THRESHOLD or user_file(loader.path):
            original(loader, module)
            return
        gc.set_threshold(_THRESHOLD)
        try:
            original(loader, module)
        finally:
            if gc.get_count()[0] > _LARGE_IMPORT:  # together, these move all objects to the oldest generation
                gc.freeze()
                gc.unfreeze()
            if gc.get_threshold()[0] == _THRESHOLD:
                gc.set_threshold(*usual)

    return exec_module


def install(plan: Plan) -> None:
    if plan.is_rerun:
        replace(SourceFileLoader, "exec_module", _collecting_less)


def skip_at_exit(plan: Plan) -> None:
    # The last collection is what flushes a file that was never closed, so only the command's last process may skip it.
    if isinstance(plan.command, CheckPlan) and plan.command.files_unread and os.getppid() == plan.supervisor:
        atexit.register(gc.freeze)
