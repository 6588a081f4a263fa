"""Spare a diagnostic run the garbage collections that find nothing, and the teardown at its exit.

Importing a framework makes half a million objects that all stay. The collector would go through them again and again
during the import, and several times more at exit. Real training is left as it is.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from samerun.callsite import user_file
from samerun.patching import Function, replace
from samerun.probe.session import Session
from samerun.record.plan import CheckPlan

_THRESHOLD = 1_000_000
"""New objects between two collections. Not infinite: an installed package may do all its work as it is imported."""
_LARGE_IMPORT = 10_000
_exit = os._exit  # before the tracker follows it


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


def _ran_to_last_line() -> bool:
    """No exit handler learns the status. But Python takes `__file__` from a script only if that did not call `exit`."""
    main = sys.modules["__main__"]
    was_file = isinstance(getattr(main, "__loader__", None), SourceFileLoader)
    return was_file and not hasattr(main, "__file__") and not hasattr(sys, "last_value")


def _exit_quickly(session: Session) -> None:
    """Runs after all other exit handlers."""
    plan = session.plan
    # The teardown is what flushes a file that was never closed, so only the command's last process may skip it.
    if isinstance(plan.command, CheckPlan) and plan.command.files_unread and os.getppid() == plan.supervisor:
        if _ran_to_last_line():
            _exit(0)
        gc.freeze()


def install(session: Session) -> None:
    if session.plan.is_rerun:
        replace(SourceFileLoader, "exec_module", _collecting_less)
        atexit.register(_exit_quickly, session)
