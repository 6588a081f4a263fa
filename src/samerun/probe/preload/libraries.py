"""Import the libraries of a script's opening, and run none of the script's own code."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Mapping
from types import CodeType
from typing import Any

from samerun.callsite import Site
from samerun.errors import SamerunError
from samerun.patching import Function, replace
from samerun.probe.preload import opening
from samerun.probe.preload.opening import Action, Statement


def _decisive(statement: Statement) -> bool:
    """Whether the statement bears on the libraries' imports. An edit may add a standard module or a constant."""
    return statement.action not in (Action.IMPORT_STANDARD, Action.ASSIGN)


class Libraries:
    def __init__(self, main: str, *, is_module: bool) -> None:
        self._main, self._is_module = main, is_module
        self.running: CodeType | None = None
        """The statement that is being carried out."""
        self.read_early: dict[str, str | None] = {}
        """The environment variables that were read sooner than in a fresh process, and their values then."""
        self._done: list[Statement] = []
        self._namespaces: dict[str, dict[str, Any]] = {}
        self._script_path: list[str] = []
        """`sys.path` as the opening leaves it."""

    def _run(self, site: Site, code: str) -> None:
        """Under the user's file and line, so that what a library does meanwhile is sighted and pinned there."""
        self.running = compile("\n" * (site.line - 1) + code, site.file, "exec", dont_inherit=True)
        exec(self.running, self._namespaces.setdefault(site.file, {"__file__": site.file, "__name__": "__main__"}))

    def load(self) -> None:
        """Raises if the script, run from its start in this process, might not find what it would in a fresh one."""
        added_folders: list[str] = []
        variables: dict[str, str] = {}
        for statement in opening.statements(self._main, {}, is_module=self._is_module):
            path = list(sys.path)
            try:
                self._run(statement.site, statement.code)
            except (NameError, ModuleNotFoundError):  # it uses a definition of the user's, or an optional library
                if statement.action is Action.ASSIGN:
                    continue
                break
            self._done.append(statement)
            if statement.action is Action.EXTEND_PATH:
                added_folders += [each for each in set(sys.path) if sys.path.count(each) > path.count(each)]
            elif statement.action is Action.SET_VARIABLE:
                named = (name for name in os.environ if repr(name) in statement.code)
                variables |= {name: os.environ[name] for name in named}
        imports = [each.site for each in self._done if each.action is Action.IMPORT_LIBRARY]
        if imports and "torch" in sys.modules:
            self._load_compiler(imports[-1])
        if not variables.items() <= os.environ.items():
            raise SamerunError("A library has changed a variable that the script would set again.")
        self._script_path = list(sys.path)
        for folder in added_folders:  # the script adds them again
            sys.path.remove(folder)

    def _load_compiler(self, site: Site) -> None:
        """The first optimizer imports torch's compiler, which takes as long as torch itself."""

        def noting(original: Function) -> Function:
            def get(environment: Any, name: Any) -> Any:
                self.read_early[os.fsdecode(name)] = None
                return original(environment, name)

            return get

        environment = type(os.environ)
        original = environment.__getitem__
        replace(environment, "__getitem__", noting)
        try:
            self._run(site, "import torch._dynamo")
        finally:
            environment.__getitem__ = original  # type: ignore[method-assign]
        self.read_early = {name: os.environ.get(name) for name in self.read_early}

    def suit(self, edited: Mapping[str, str]) -> bool:
        """Whether the edited script opens as the original does."""
        done = list(filter(_decisive, self._done))
        path, sys.path = sys.path, self._script_path
        try:
            found = filter(_decisive, opening.statements(self._main, edited, is_module=self._is_module))
            return list(itertools.islice(found, len(done))) == done
        finally:
            sys.path = path
