"""What the runs were made with: their commands, versions, hardware and settings."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from samerun.diagnose.diff import changed_settings
from samerun.record.events import Training
from samerun.record.run import Run
from samerun.report.page.content import Cell, FactList, Figure, PageTable, Tone

_MOST_COLUMNS = 6
_NONE = "\N{EN DASH}"


def command(run: Run) -> str:
    return shlex.join(run.manifest.command)


def started(run: Run) -> str:
    return run.manifest.started.replace("T", " ")


def _of(run: Run) -> dict[str, str]:
    return {"samerun": run.manifest.samerun, **run.environment}


def _tone(value: str, first: str) -> Tone:
    return Tone.PLAIN if value == first or _NONE in (value, first) else Tone.DOUBTFUL


def figures(runs: Mapping[str, Run], *, commands: bool = False) -> list[Figure]:
    """What differs between the runs, which are given by their labels, and then what they share."""
    # Of a run that failed before it trained, too little is known to compare.
    runs = {label: run for label, run in runs.items() if run.events(Training)} or runs
    known = {label: ({"command": command(run)} if commands else {}) | _of(run) for label, run in runs.items()}
    names = list(dict.fromkeys(name for facts in known.values() for name in facts))
    values = {name: [facts.get(name, _NONE) for facts in known.values()] for name in names}
    first, *others = runs.values()
    changed = {name for run in others for name in changed_settings(first, run)}
    differing = {name: each for name, each in values.items() if name in changed}
    shared = [(name, each[0]) for name, each in values.items() if name not in differing]
    if not differing:
        title = "Environment, the same in each run" if len(runs) > 1 else "Environment"
        return [FactList(title, shared)] if shared else []
    rows = [[Cell(name), *(Cell(value, _tone(value, each[0])) for value in each)] for name, each in differing.items()]
    head, tables = ["", *known], []
    for at in range(1, len(head), _MOST_COLUMNS):
        columns = [0, *range(at, min(len(head), at + _MOST_COLUMNS))]
        title = "What differs in the environment" + (", continued" if at > 1 else "")
        tables.append(
            PageTable(title, [head[each] for each in columns], [[row[each] for each in columns] for row in rows])
        )
    return [*tables, FactList("The same in each run", shared)]
