"""Keep a rerun from publishing anything to the Hugging Face Hub or to an experiment tracker.

Each client is stopped at its narrowest point. Calls that are known to read go through, and all others are answered
here, so that the script runs on. No client has a public switch for that, hence the private names in these modules;
tests/probe/test_uploads.py and tests/probe/test_trackers.py fail when one changes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from samerun.probe import imports
from samerun.probe.uploads import clearml, comet, hub, mlflow, modes, wandb


def _apply(patch: Callable[[Any], None], module: str) -> None:
    patch(sys.modules[module])


def install(plan: dict[str, Any]) -> None:
    """Takes the plan as plain JSON and needs only the standard library: it also serves a Python without the probe."""
    if plan.get("supervisor") is None:  # the user's real training
        return
    for client in (hub, wandb, mlflow, comet, clearml, modes):
        for module, patch in client.PATCHES.items():
            imports.after_import(module, functools.partial(_apply, patch, module))
