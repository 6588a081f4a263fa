"""A cause as the experiments leave it, and as the finding that the user reads."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from samerun import causes
from samerun.callsite import at_place
from samerun.causes.base import Evidence, Explanation
from samerun.diagnose.check.experiments import Pin
from samerun.diagnose.compare import Difference
from samerun.diagnose.compare_results import ResultDifference
from samerun.diagnose.quoting import quote
from samerun.findings import Finding, Kind
from samerun.record.results import Evaluation


@dataclass(frozen=True, kw_only=True)
class Cause(Evidence):
    difference: Difference
    """What this cause alone does to the runs."""
    trials: int = 0
    """For a race, the runs that it took to see it with everything else pinned."""
    pin: Pin | None = None
    """For a race, what held it fixed."""
    cured_by_eval: Evaluation | None = None
    """A call in training mode. With the model in evaluation mode there, the generator no longer mattered."""


def _forgotten_eval(call: Evaluation) -> Explanation:
    where = at_place(call.site)
    message = (
        f"`{call.model}` is evaluated in training mode{where}, so its dropout or other random layers still draw, "
        "from a generator that has not been seeded. In evaluation mode the runs agree."
    )
    fix = f"call `{call.model}.eval()` before the call{where}, and `{call.model}.train()` if training goes on after it"
    return Explanation(Kind.UNSEEDED_RNG, message, fix)


def _unknown(cause: Cause) -> Explanation:
    if cause.site is None:
        message = "No source that samerun knows explains the difference, or it strikes too rarely to be caught."
        return Explanation(
            Kind.UNKNOWN, message, "check again with more --runs, and look at what feeds the differing step"
        )
    message = "With every known source pinned, this is the first line whose values differ between runs."
    fix = "look at what it reads: a native library's own generator, another process, the network or a changing file"
    return Explanation(Kind.UNKNOWN, message, fix)


def _evidence(cause: Cause) -> str:
    if not cause.confirmed:
        return "not confirmed: no experiment showed the runs agreeing with this pinned and differing without"
    if cause.trials:
        return (
            f"confirmed: runs agree with this held fixed, and differed within {cause.trials} trials with it left free"
        )
    return "confirmed: runs agree with this held fixed, and differ with it left free"


def _module(cause: Cause) -> str | None:
    """For an op of the model's own `forward`, the one parameter that it affects says more than the model's name."""
    module = cause.op.module if cause.op else None
    if module is None or not module.startswith("<"):
        return module
    tensors = cause.difference.tensors
    return tensors[0].removesuffix(".weight") if len(tensors) == 1 else module.strip("<>")


def finding(cause: Cause, command: Sequence[str]) -> Finding:
    words = causes.definition(cause.source).words(cause) if cause.source else _unknown(cause)
    if cause.cured_by_eval is not None:
        words = _forgotten_eval(cause.cured_by_eval)
    site, difference = cause.site, cause.difference
    stage = cause.op.stage if cause.op else difference.stage
    details: tuple[str, ...] = ()
    if isinstance(difference, ResultDifference):
        stage, details = difference.stage, (f"Through this cause alone, the runs {difference.describe()}.",)
    return Finding(
        kind=words.kind,
        message=words.message,
        fix=words.fix,
        confirmed=cause.confirmed,
        evidence=_evidence(cause),
        fix_evidence="not tried",
        step=difference.first_step,
        stage=stage,
        details=details,
        op=cause.op.op if cause.op else None,
        module=_module(cause),
        **quote(site),
        workaround=words.options and f"samerun run {words.options} -- {shlex.join(command)}",
    )
