"""Explain a load of the wrong optimizer's state as it happens. The frameworks fail a step later, or never."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from samerun.callsite import place, user_site
from samerun.probe.session import Session
from samerun.record.events import WrongOptimizer


def _mismatch(optimizer: Any, state: Mapping[Any, Any]) -> tuple[str, str] | None:
    from samerun.checkpoints import optimizers

    held, wanted = optimizers.family_of(state), optimizers.family_of_class(type(optimizer))
    if held is None or wanted is None or held == wanted:
        return None
    # In torch these two are one class, which takes its momentum from the state.
    return None if optimizers.is_torch_state(state) and {held, wanted} == {"sgd", "momentum"} else (held, wanted)


def explain(session: Session, optimizer: Any, state: object) -> None:
    """The load goes ahead whatever is found, so that the script computes and exits as it would have."""
    with session.guarded():
        if not isinstance(state, Mapping) or (mismatch := _mismatch(optimizer, state)) is None:
            return
        from samerun.checkpoints.optimizers import wrong_optimizer

        site = user_site()
        source = f"The checkpoint loaded at {place(site)}" if site else "The checkpoint"
        message = wrong_optimizer(source, mismatch[0], type(optimizer).__name__)
        if session.report_once(WrongOptimizer(message, site)):
            session.tell(message)
