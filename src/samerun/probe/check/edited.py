"""Run the script as it would be with a patch applied, while its files stay as they are.

Python gets the source of a file in four ways: as the main script, by an import, through `runpy` (as a spawned worker
does), and through `linecache` (as compilers and tracebacks do). Each is given the edited copy, under the original name.
"""

from __future__ import annotations

import builtins
import linecache
import os
import runpy
import sys
import tokenize
from collections import Counter
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from samerun.callsite import Site, user_site
from samerun.patching import Function, replace
from samerun.probe.session import Session
from samerun.record.events import SeedUsed
from samerun.record.plan import SEED_REPORTER

_SEEDS_REPORTED = 32
"""For each line and process. Among many more, two that were drawn at random might be equal."""


class _EditedFiles:
    def __init__(self, copies: dict[str, str]) -> None:
        self._copies = copies

    def _copy_of(self, name: object) -> str | None:
        return self._copies.get(os.path.realpath(name)) if isinstance(name, str) else None

    def _code(self, name: str) -> CodeType | None:
        copy = self._copy_of(name)
        return None if copy is None else compile(Path(copy).read_bytes(), name, "exec", dont_inherit=True)

    def importing(self, original: Function) -> Function:
        """The edited code is neither read from a bytecode cache nor written to one."""
        return lambda loader, name: self._code(loader.path) or original(loader, name)

    def running_path(self, original: Function) -> Function:
        def get_code_from_file(*args: Any) -> Any:
            found = original(*args)
            if isinstance(found, tuple):  # before Python 3.12
                return self._code(found[1]) or found[0], found[1]
            return self._code(found.co_filename) or found

        return get_code_from_file

    def quoting(self, original: Function) -> Function:
        def getlines(name: str, module_globals: Any = None) -> Any:
            if (copy := self._copy_of(name)) is None:
                return original(name, module_globals)
            with tokenize.open(copy) as file:
                return file.readlines()

        return getlines

    def take_over_main_script(self) -> None:
        """The interpreter reads its main script in C. The audit event just before that is the only place to step in."""

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "cpython.run_file" and (code := self._code(name := arguments[0])) is not None:
                variables = vars(sys.modules["__main__"])
                variables.update(__file__=name, __cached__=None, __loader__=SourceFileLoader("__main__", name))
                exec(code, variables)
                variables.pop("__file__", None)  # as the interpreter does
                raise SystemExit

        hook.__cantrace__ = True  # type: ignore[attr-defined]
        sys.addaudithook(hook)


def install(session: Session, copies: dict[str, str]) -> None:
    files = _EditedFiles(copies)
    replace(SourceFileLoader, "get_code", files.importing)
    replace(runpy, "_get_code_from_file", files.running_path)  # `run_path` has no public hook
    replace(linecache, "getlines", files.quoting)
    files.take_over_main_script()
    uses: Counter[Site | None] = Counter()

    def report_seed(seed: object) -> object:
        uses[site := user_site()] += 1
        if uses[site] <= _SEEDS_REPORTED:
            session.report(SeedUsed(site, repr(seed)))
        return seed

    setattr(builtins, SEED_REPORTER, report_seed)
