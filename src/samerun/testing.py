"""Assertions for a regression test, under pytest or unittest. A run that gives no conclusion fails them too.

Each also takes `cwd` and `env`, as `samerun.check` does.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from samerun.api import calling, regression
from samerun.api.calling import AnyPath, Command, Steps, Where
from samerun.findings import Diagnosis
from samerun.report import terminal

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["assert_aligned", "assert_clean", "assert_repeatable", "assert_resumes", "assert_same_run"]
__tracebackhide__ = __unittest = True  # both runners then show the failure at the test's own line


def _require_pass(diagnosis: Diagnosis, *advice: str) -> Diagnosis:
    if diagnosis.exit_status:
        raise AssertionError(
            terminal.as_text(dataclasses.replace(diagnosis, notes=(*diagnosis.notes, *advice))).rstrip()
        )
    return diagnosis


def assert_repeatable(
    command: Command, *, steps: Steps = 200, runs: int = 2, timeout: float | None = None, **where: Unpack[Where]
) -> Diagnosis:
    """Fail, with the cause and the fix, unless the runs of a training command agree bit for bit."""
    return _require_pass(calling.check(command, steps=steps, runs=runs, timeout=timeout, **where))


def assert_clean(
    command: Command,
    *,
    steps: Steps = 200,
    timeout: float | None = None,
    accept: str | Sequence[str] = (),
    **where: Unpack[Where],
) -> Diagnosis:
    """Fail, with the line and the fix, unless an audit of a training command finds no mistake."""
    return _require_pass(calling.audit(command, steps=steps, timeout=timeout, accept=accept, **where))


def assert_resumes(
    command: Command,
    resume_with: Command | None = None,
    *,
    steps: Steps = 200,
    timeout: float | None = None,
    **where: Unpack[Where],
) -> Diagnosis:
    """Fail, with the state that is lost, unless a run that is killed and resumed agrees with an unbroken one.

    Without `resume_with`, the command is expected to find its checkpoint by itself.
    """
    resume = command if resume_with is None else resume_with
    return _require_pass(calling.check(command, resume_with=resume, steps=steps, timeout=timeout, **where))


def assert_aligned(
    ref: Command,
    port: Command,
    *,
    steps: int = 20,
    mapping: AnyPath | None = None,
    timeout: float | None = None,
    **where: Unpack[Where],
) -> Diagnosis:
    """Fail, with what differs and its line, unless two commands compute the same up to rounding.

    They may be two splits of a batch, a switch off and on, an evaluated and a served model, or a model and its port.
    """
    return _require_pass(calling.align(ref, port, steps=steps, mapping=mapping, timeout=timeout, **where))


def assert_same_run(
    command: Command,
    record: AnyPath,
    *,
    update: bool = False,
    steps: Steps = 200,
    timeout: float | None = None,
    how_to_update: str = "pass update=True",
    **where: Unpack[Where],
) -> Diagnosis:
    """Fail unless a run agrees with the record in a folder. With `update`, store it there if the command repeats."""
    folder = Path(record).expanduser().resolve()
    if update:
        check = functools.partial(calling.check, command, steps=steps, timeout=timeout, **where)
        return _require_pass(regression.renew(folder, check))
    found = calling.against_record(command, folder, steps=steps, timeout=timeout, **where)
    return _require_pass(found, f"To make the run as it is now the record, {how_to_update}.")
