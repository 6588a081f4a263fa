"""Read the opening of a script: the statements before the first that might change how a later import goes.

The opening holds imports, definitions, constants, and changes to `sys.path` and to environment variables. It goes on
through the user's own modules as they are imported, and ends with the first imports of a function that the script then
calls, such as `main`. Its libraries can therefore be imported before the script starts, in the script's order and under
the script's variables.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from samerun.callsite import Site, user_file

_HARMLESS_CALLS = re.compile(
    r"(os\.path|osp)\.(abspath|realpath|normpath|dirname|basename|join|split)|os\.getcwd"
    r"|(pathlib\.)?Path(\(.*\)[.\w]*\.(resolve|absolute))?|str|int|float|dict|list|tuple|range"
    r"|logging\.getLogger|re\.compile|(typing\.)?TypeVar|(collections\.)?namedtuple"
)
_PATH_CALLS = ("sys.path.append", "sys.path.insert")
_WARNING_CALLS = ("warnings.filterwarnings", "warnings.simplefilter")


class Action(Enum):
    IMPORT_LIBRARY = auto()
    IMPORT_STANDARD = auto()
    """From Python's own library."""
    ASSIGN = auto()
    """To a name, which a change to `sys.path` may need."""
    EXTEND_PATH = auto()
    SET_VARIABLE = auto()


class Statement(NamedTuple):
    action: Action
    site: Site
    code: str


class _EndOfOpeningError(Exception):
    pass


class _Module(NamedTuple):
    """One of the user's."""

    file: str | None
    """None for a folder without `__init__.py`."""
    folders: Sequence[str]
    """Where its submodules lie."""


@functools.cache
def _parsed(path: str) -> list[ast.stmt]:
    return ast.parse(Path(path).read_bytes(), path).body


def _submodule(package: _Module, name: str) -> _Module | None:
    paths = [os.path.join(folder, name) for folder in package.folders]
    for path in paths:
        if os.path.isfile(file := os.path.join(path, "__init__.py")):
            return _Module(file, [path])
        if os.path.isfile(file := f"{path}.py"):
            return _Module(file, [])
    folders = list(filter(os.path.isdir, paths))
    return _Module(None, folders) if folders else None


def _top_module(name: str) -> _Module | None:
    """None for a library."""
    if name in sys.modules or (spec := importlib.util.find_spec(name)) is None:
        return None
    folders = list(spec.submodule_search_locations or ())
    if spec.origin is None:
        is_installed = any(os.path.basename(os.path.dirname(folder)).endswith("-packages") for folder in folders)
        return None if is_installed else _Module(None, folders)
    return _Module(spec.origin, folders) if user_file(spec.origin) else None


def _assigns_names(node: ast.stmt) -> bool:
    if isinstance(node, ast.AnnAssign):
        return isinstance(node.target, ast.Name)
    return isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets)


def _only_defines(node: ast.stmt) -> bool:
    if isinstance(node, ast.ClassDef):
        return all(_only_defines(each) or _assigns_names(each) for each in node.body)
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Pass)


def _is_harmless(*nodes: ast.AST) -> bool:
    calls = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call))
    return all(_HARMLESS_CALLS.fullmatch(ast.unparse(call.func)) for call in calls)


def _action(node: ast.stmt) -> Action | None:
    """For a statement that is no import and has no block. None if there is nothing to do."""
    match node:
        case ast.Assign(targets=[ast.Subscript(value=owner, slice=ast.Constant())], value=ast.Constant()):
            if ast.unparse(owner) == "os.environ":
                return Action.SET_VARIABLE
        case ast.Expr(value=ast.Call(func=function, args=arguments, keywords=keywords)):
            name = ast.unparse(function)
            if name == "os.environ.setdefault" and all(isinstance(each, ast.Constant) for each in arguments):
                return Action.SET_VARIABLE
            if name in (*_PATH_CALLS, *_WARNING_CALLS) and _is_harmless(*arguments, *keywords):
                return Action.EXTEND_PATH if name in _PATH_CALLS else None
    if _only_defines(node):
        return None
    if _assigns_names(node) and _is_harmless(node):
        return Action.ASSIGN
    raise _EndOfOpeningError


def _first_imports(function: ast.FunctionDef) -> list[ast.stmt]:
    """Those that a call is sure to begin with."""
    if function.decorator_list or any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(function)):
        return []
    body = function.body[1:] if ast.get_docstring(function) is not None else function.body
    return list(itertools.takewhile(lambda node: isinstance(node, ast.Import | ast.ImportFrom), body))


def _called_name(node: ast.stmt) -> str | None:
    """For `f(...)`, `x = f(...)` and `sys.exit(f(...))`, if nothing happens before that call."""
    call = node.value if isinstance(node, ast.Expr | ast.Assign) else None
    if isinstance(call, ast.Call) and ast.unparse(call.func) == "sys.exit" and call.args:
        call = call.args[0]
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and _is_harmless(*call.args, *call.keywords):
        return call.func.id
    return None


class _Reader:
    def __init__(self, edited: Mapping[str, str]) -> None:
        self._edited = edited
        self._imported: dict[str, _Module] = {}
        self._functions: dict[tuple[str, str | None], ast.FunctionDef] = {}
        """By their file and name."""

    def file(self, path: str, package: str, *, is_main: bool = False) -> Iterator[Statement]:
        if not path.endswith(".py") or user_file(path) is None:
            raise _EndOfOpeningError
        yield from self._block(_parsed(self._edited.get(os.path.realpath(path), path)), path, package, is_main)

    def main_module(self, name: str) -> Iterator[Statement]:
        """As `python -m` runs it."""
        yield from self._load(package := name.rpartition(".")[0])
        module = self._find(name)
        if module is not None and module.folders:
            yield from self.main_module(f"{name}.__main__")
        elif module is not None and module.file is not None:
            yield from self.file(module.file, package, is_main=True)

    def _block(self, body: list[ast.stmt], path: str, package: str, is_main: bool) -> Iterator[Statement]:
        for node in body:
            site = Site(path, node.lineno)
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self._import(alias.name, (), site, ast.Import([alias]))
            elif isinstance(node, ast.ImportFrom):
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from self._import(name, [alias.name for alias in node.names], site, node)
            elif isinstance(node, ast.Try):  # a statement that fails ends the preloading
                yield from self._block([*node.body, *node.orelse, *node.finalbody], path, package, is_main)
            elif isinstance(node, ast.If):
                known = {"__name__ == '__main__'": is_main, "TYPE_CHECKING": False, "typing.TYPE_CHECKING": False}
                if (is_true := known.get(ast.unparse(node.test))) is None:
                    raise _EndOfOpeningError
                yield from self._block(node.body if is_true else node.orelse, path, package, is_main)
            elif isinstance(node, ast.FunctionDef):
                self._functions[path, node.name] = node
            elif (function := self._functions.get((path, _called_name(node)))) is not None:
                yield from self._block(_first_imports(function), path, package, is_main)
                raise _EndOfOpeningError
            elif (action := _action(node)) is not None:
                for target in node.targets if isinstance(node, ast.Assign) else ():
                    self._functions.pop((path, ast.unparse(target)), None)
                yield Statement(action, site, ast.unparse(node))

    def _import(self, name: str, members: Sequence[str], site: Site, node: ast.stmt) -> Iterator[Statement]:
        top = name.partition(".")[0]
        yield from self._load(name)
        if top not in self._imported:
            action = Action.IMPORT_STANDARD if top in sys.stdlib_module_names else Action.IMPORT_LIBRARY
            yield Statement(action, site, ast.unparse(node))
        elif name not in self._imported:  # compiled, or missing
            raise _EndOfOpeningError
        else:
            for member in members:
                yield from self._load(f"{name}.{member}")

    def _find(self, name: str) -> _Module | None:
        package, _, last = name.rpartition(".")
        if not package:
            return _top_module(name)
        return _submodule(self._imported[package], last) if package in self._imported else None

    def _load(self, name: str) -> Iterator[Statement]:
        """Go through a module and the packages above it, if they are the user's and not yet imported."""
        if not name or name in self._imported:
            return
        yield from self._load(package := name.rpartition(".")[0])
        module = self._find(name)
        if module is not None and name not in self._imported:
            self._imported[name] = module
            if module.file is not None:
                yield from self.file(module.file, name if module.folders else package)


def statements(main: str, edited: Mapping[str, str], *, is_module: bool) -> Iterator[Statement]:
    """Carry out each before asking for the next, since `sys.path` decides what an import finds.

    `main` is the script's path, or the name of its module. `edited` is as in `CheckPlan`.
    """
    reader = _Reader(edited)
    with contextlib.suppress(_EndOfOpeningError, OSError, SyntaxError, ImportError):
        yield from reader.main_module(main) if is_module else reader.file(main, "", is_main=True)
