"""What happens to lost state between a checkpoint and the next step, and the statements with which a fix is tried."""

from __future__ import annotations

import ast
import functools
import linecache
from dataclasses import dataclass
from typing import NamedTuple

from samerun.callsite import Site


class Followed(NamedTuple):
    """A value that the probe reads after each statement."""

    name: str
    """The user's expression for its owner, after `function:` for a local one. For a global generator, its key."""
    read: str
    """Code, with the field `name`."""


class Part(NamedTuple):
    """A number, a tensor or a list within a followed value."""

    value: str
    """A number as itself, and anything else as `#` and a digest."""
    dtype: str = ""


class Snapshot(NamedTuple):
    """A followed value, as the checkpoint was written or read, or after a statement that changed it."""

    followed: Followed
    statement: Site
    place: Site
    name: str
    """The user's code can reach the owner under this name after `place`: `statement`, or a statement that calls it."""
    parts: dict[str, Part]
    """By their subscripts. Empty as long as the value does not exist."""
    changed: bool
    replaced: bool
    """The name now stands for another object."""
    at_checkpoint: bool
    """The statement writes the checkpoint's file, or reads it."""
    from_numpy: bool = False
    """The value holds an array or a number of numpy's."""
    thread_from: Site | None = None
    """The statement that started the newest thread that ran beside this one, and may have made the change."""


class Stored(NamedTuple):
    """Whether a followed value is among what one statement saves."""

    followed: Followed
    statement: Site
    subscripts: str | None
    """Where the saved object holds all of it."""
    dtype: str = ""
    """Set if the saved object holds it in this other type."""


@dataclass(frozen=True)
class Trail:
    """The way from the checkpoint to the opening of the next step."""

    statements: list[Site]
    snapshots: list[Snapshot]
    stored: list[Stored]
    keys: list[str]
    """The names under which the checkpoint holds something."""


class Insertion(NamedTuple):
    """A statement that the resumed run executes once, as if the user had written it there."""

    place: Site
    last_line: int
    """It runs once the script has left the lines from `place` to this one, or with `before`, as it comes to them."""
    code: str
    """`SAVED` in it stands for the kept value."""
    snapshot: int | None = None
    """The index of the unbroken run's snapshot whose value was kept."""
    before: bool = False


SAVED = "__saved__"


class Statement(NamedTuple):
    """A simple statement, the head of a compound one, or a whole `with open(...)` block."""

    first: int
    last: int
    loops: tuple[tuple[int, int], ...] = ()
    """The first and last line of each loop that it belongs to, outermost first."""
    assigns: tuple[str, ...] = ()
    """The variables and attributes on the left of its `=`."""
    function: int = 0
    """The first line of the function that it belongs to. 0 outside any."""


def _opens_file(node: ast.stmt) -> bool:
    return isinstance(node, ast.With) and any("open(" in ast.unparse(item) for item in node.items)


def _assigned(node: ast.stmt) -> tuple[str, ...]:
    targets = node.targets if isinstance(node, ast.Assign) else []
    return tuple(ast.unparse(each) for target in targets for each in getattr(target, "elts", [target]))


def _collect(parent: ast.AST, found: dict[int, Statement], loops: tuple[tuple[int, int], ...], function: int) -> None:
    for node in ast.iter_child_nodes(parent):
        around = loops
        if isinstance(node, ast.For | ast.While):
            around = (*loops, (node.lineno, node.end_lineno or node.lineno))
        if isinstance(node, ast.stmt):
            last, body = node.end_lineno or node.lineno, getattr(node, "body", None)
            has_loop = any(isinstance(each, ast.For | ast.While) for each in ast.walk(node))
            is_unit = not body or (_opens_file(node) and not has_loop)
            if body and not is_unit:
                last = max(node.lineno, body[0].lineno - 1)
            statement = Statement(node.lineno, last, around, _assigned(node), function)
            found |= dict.fromkeys(range(node.lineno, last + 1), statement)
            if is_unit:
                continue
        _collect(node, found, around, node.lineno if isinstance(node, ast.FunctionDef) else function)


@functools.lru_cache(maxsize=32)
def _statements(source: str) -> dict[int, Statement]:
    found: dict[int, Statement] = {}
    _collect(ast.parse(source), found, (), 0)
    return found


def statement_at(site: Site) -> Statement:
    return _statements("".join(linecache.getlines(site.file))).get(site.line, Statement(site.line, site.line))


def source_of(site: Site) -> str:
    statement = statement_at(site)
    return "".join(linecache.getlines(site.file)[statement.first - 1 : statement.last])


def start_of(site: Site) -> Site:
    """The first line of the statement that a line belongs to. Trails name a statement by it."""
    return Site(site.file, statement_at(site).first)
