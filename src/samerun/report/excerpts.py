"""The user's source around each blamed line, read while it is still as it was run."""

from __future__ import annotations

import ast
import textwrap
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass

from samerun.findings import Diagnosis
from samerun.record import credentials

_AROUND = 2
_LONGEST_LINE = 400


@dataclass(frozen=True)
class Excerpt:
    file: str
    line: int
    """The blamed one."""
    first: int
    lines: tuple[str, ...]


def _within_strings(source: str) -> set[int]:
    """The numbers of the lines that begin inside a string. Taken alone, they would pass for code."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    strings = (node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr))
    return {line for node in strings for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)}


def _read(file: str, line: int, code: str) -> Excerpt | None:
    try:
        with tokenize.open(file) as source:
            lines = source.read().split("\n")
    except (OSError, SyntaxError, ValueError):
        return None
    if not 0 < line <= len(lines) or credentials.in_source(lines[line - 1].strip()) != credentials.in_source(code):
        return None
    near = [at for at in range(max(1, line - _AROUND), min(len(lines), line + _AROUND) + 1) if lines[at - 1].strip()]
    if any(len(lines[at - 1]) > _LONGEST_LINE for at in near):  # data rather than code
        return None
    for at in _within_strings("\n".join(lines)).intersection(near):
        lines[at - 1] = credentials.in_users_text(lines[at - 1])
    shown = credentials.in_source(textwrap.dedent("\n".join(lines[near[0] - 1 : near[-1]])))
    return Excerpt(file, line, near[0], tuple(shown.split("\n")))


def of(diagnosis: Diagnosis) -> Iterator[Excerpt]:
    for each in diagnosis.findings:
        for file, line, code in ((each.file, each.line, each.code), (each.ref_file, each.ref_line, each.ref_code)):
            if file and line and code and (excerpt := _read(file, line, code)):
                yield excerpt
