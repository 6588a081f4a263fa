"""`samerun diff`: compare two records, wherever and whenever they were made."""

from __future__ import annotations

import dataclasses
import shlex

from samerun.diagnose import verdicts
from samerun.diagnose.compare import compare
from samerun.findings import Diagnosis, Finding, Kind
from samerun.record import secrets
from samerun.record.run import Run


def _settings(run: Run) -> dict[str, str]:
    return {"command": shlex.join(run.manifest.command), "samerun": run.manifest.samerun, **run.environment}


def changed_settings(first: Run, second: Run) -> dict[str, str]:
    """A note on each, by its name. A value that is hidden in only one of the records is no change."""
    ours, theirs = _settings(first), _settings(second)

    def is_same(name: str) -> bool:
        if name == "command":
            return secrets.same_command(first.manifest.command, second.manifest.command)
        return name in ours and name in theirs and secrets.same_value(ours[name], theirs[name])

    names = [name for name in {**ours, **theirs} if not is_same(name)]
    return {name: f"{name}: {ours.get(name, 'none')} against {theirs.get(name, 'none')}" for name in names}


def diff(first: Run, second: Run) -> Diagnosis:
    changes, comparison = changed_settings(first, second), compare(first, second)
    notes = (*changes.values(), *dict.fromkeys([*verdicts.unwatched(first), *verdicts.unwatched(second)]))
    runs = [(str(run.folder), run) for run in (first, second)]
    difference = comparison.difference
    if difference is None or first.is_empty or second.is_empty:
        verdict = verdicts.without_difference(runs, comparison, "")
        return dataclasses.replace(verdict, notes=notes + verdict.notes)
    check = f"samerun check -- {shlex.join(second.manifest.command)}"
    if changes:
        kind, message = Kind.ENVIRONMENT, f"The runs also differ in: {', '.join(changes)}."
        fix = f"make these equal one at a time; to see whether the script repeats at all: {check}"
    else:
        kind, message = Kind.UNKNOWN, "The recorded versions, hardware, threads, flags and arguments are all equal."
        fix = f"find the cause with: {check}"
    evidence = "not confirmed: diff runs no experiments"
    return dataclasses.replace(
        verdicts.diverged(comparison, difference, (first, second)),
        findings=(Finding(kind, message, fix, evidence=evidence, step=difference.first_step, stage=difference.stage),),
        notes=notes + tuple(filter(None, (verdicts.flaw(run, name) for name, run in runs))),
    )
