"""How `samerun train` and `samerun predict` end: with an exit status, and a plain message in place of a traceback."""

from __future__ import annotations

from collections.abc import Callable

from samerun import tasks
from samerun.errors import NonFinite, SamerunError, explain
from samerun.report import terminal


def of(work: Callable[[], object], doing: str, if_interrupted: str) -> int:
    try:
        work()
    except (SamerunError, OSError) as error:
        terminal.say(explain(error))
        return 1 if isinstance(error, NonFinite) else 2
    except ModuleNotFoundError as error:
        if error.name not in tasks.EXTRAS:
            raise
        terminal.say(f"{doing} needs {error.name}, which is missing: pip install 'samerun[{tasks.EXTRAS[error.name]}]'")
        return 2
    except KeyboardInterrupt:
        terminal.say(if_interrupted)
        return 2
    return 0
