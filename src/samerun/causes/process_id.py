"""The process id, which scripts use as a seed that is different for every worker."""

from __future__ import annotations

import os
from typing import Any

from samerun.callsite import user_site
from samerun.causes.base import Definition, Evidence, Explanation, Pinned
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.patching import Function, replace_for_user
from samerun.record.plan import Source

_NO_SUCH_PROCESS = 2**22 + 1
"""Above the highest id that Linux gives out, so that a made-up id never names somebody's process."""


def install(context: Context) -> None:
    made_up: dict[int, int] = {}

    def reading(original: Function) -> Function:
        def getpid() -> int:
            site, real = user_site(), original()
            context.sight(Source.PROCESS_ID, site, "os.getpid()")
            if not context.pins.holds(Source.PROCESS_ID, site):
                return int(real)
            if real not in made_up:
                made_up[real] = _NO_SUCH_PROCESS + context.seeds.small(Source.PROCESS_ID) % 2**20
            return made_up[real]

        return getpid

    def signalling(original: Function) -> Function:
        def kill(pid: int, signal: int) -> Any:
            return original(next((real for real, fake in made_up.items() if fake == pid), pid), signal)

        return kill

    replace_for_user(os, "getpid", reading)
    replace_for_user(os, "kill", signalling)


def _words(_found: Evidence) -> Explanation:
    return Explanation(
        Kind.ENVIRONMENT, "The process id reaches the results.", "use a fixed seed, plus the worker's number"
    )


DEFINITION = Definition(Pinned.IF_SIGHTED, _words, install)
