"""A Python file of the user's, and edits to it that leave every other byte as it is."""

from __future__ import annotations

import ast
import io
import itertools
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from samerun.callsite import Site, place
from samerun.record import credentials
from samerun.record.plan import SEED_REPORTER

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_NEW_SEED = re.compile("\0(.*?)\0", re.DOTALL)
"""No Python source holds this character."""


class CannotEditError(Exception):
    """The source has a form that no safe edit is known for."""


def new_seed(code: str) -> str:
    """Mark an expression as a seed that the edit adds. A trial checks that it never has the same value twice."""
    return f"\0{code}\0"


def name_of(node: ast.AST) -> str:
    """The last name of a variable, an attribute or a called function, as `seed` for `np.random.seed(0)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def binds(node: ast.AST, name: str) -> bool:
    """Whether a variable of this name is assigned anywhere in the node."""
    return any(
        isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Store) for each in ast.walk(node)
    )


class Replacement(NamedTuple):
    """Puts `text` in place of the characters from `start` to `end`."""

    file: PythonFile
    start: int
    end: int
    text: str


class Edit(NamedTuple):
    words: str
    """The fix, as the user reads it."""
    replacements: tuple[Replacement, ...]

    @classmethod
    def of(cls, words: str, *replacements: Replacement) -> Edit:
        """The code that the words quote is put on one line, and loses its secrets."""
        words = re.sub("`(.*?)`", lambda code: f"`{credentials.in_source(code[1])}`", " ".join(words.split()))
        return cls(words.replace("\0", ""), replacements)


class PythonFile:
    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.data = path, data
        try:
            self._encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
            self.text = data.decode(self._encoding)
            self.tree = ast.parse(self.text)
        except (SyntaxError, ValueError, RecursionError) as error:
            raise CannotEditError from error
        if self.text.encode(self._encoding) != data:
            raise CannotEditError
        self._lines: list[str] = _LINE.findall(self.text)
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def _offset(self, line: int, column: int) -> int:
        """The syntax tree counts columns in bytes of UTF-8, whatever the file's encoding."""
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())

    def span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def code(self, node: ast.expr | ast.stmt) -> str:
        return self.text[slice(*self.span(node))]

    def place(self, node: ast.expr | ast.stmt) -> str:
        return place(Site(self.path, node.lineno))

    def parent(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Innermost first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def scope(self, node: ast.AST) -> ast.AST:
        return next((each for each in self.ancestors(node) if isinstance(each, FUNCTIONS)), self.tree)

    def blocks_around(self, node: ast.AST) -> list[ast.AST]:
        """The ancestors within the node's own function, innermost first."""
        return list(itertools.takewhile(lambda each: each is not self.scope(node), self.ancestors(node)))

    def is_in_loop(self, node: ast.AST) -> bool:
        return any(isinstance(each, LOOPS) for each in self.blocks_around(node))

    def statement_at(self, line: int) -> ast.stmt:
        """The innermost one."""
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        found = [node for node in statements if _first_line(node) <= line <= (node.end_lineno or 0)]
        if not found:
            raise CannotEditError
        return found[-1]

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *self.ancestors(node)) if isinstance(each, ast.stmt))

    def expressions_at(self, line: int) -> list[ast.expr]:
        """Those that begin on the line come first, then the others of its statement."""
        statement = self.statement_at(line)
        # Before Python 3.12, the positions within an f-string may be wrong.
        quoted = {part for node in ast.walk(statement) if isinstance(node, ast.JoinedStr) for part in ast.walk(node)}
        found = (node for node in ast.walk(statement) if isinstance(node, ast.expr) and node not in quoted)
        return sorted(
            (node for node in found if self.statement_of(node) is statement), key=lambda node: node.lineno != line
        )

    def calls_at(self, line: int, *names: str) -> list[ast.Call]:
        """With `names`, only the calls of functions that have one of them."""
        calls = (node for node in self.expressions_at(line) if isinstance(node, ast.Call))
        return [call for call in calls if not names or name_of(call) in names]

    def replace(self, node: ast.expr | ast.stmt, text: str) -> Replacement:
        return Replacement(self, *self.span(node), text)

    def rename(self, call: ast.Call, name: str) -> Replacement:
        """Call another method, or another function of the same module."""
        if not isinstance(call.func, ast.Attribute):
            raise CannotEditError
        end = self.span(call.func)[1]
        return Replacement(self, end - len(call.func.attr), end, name)

    def wrap(self, node: ast.expr, before: str, after: str) -> tuple[Replacement, Replacement]:
        start, end = self.span(node)
        return Replacement(self, start, start, before), Replacement(self, end, end, after)

    def add_argument(self, call: ast.Call, code: str) -> Replacement:
        """As the last one. It goes right after the one before, since a comma or a comment may follow that."""
        ends = [self.span(each)[1] for each in (*call.args, *(keyword.value for keyword in call.keywords))]
        closing = self.span(call)[1] - 1
        if not ends:
            return Replacement(self, closing, closing, code)
        if max(ends) > closing:  # a lone generator expression shares the call's brackets
            raise CannotEditError
        between = re.sub(r"#[^\r\n]*", lambda comment: " " * len(comment[0]), self.text[max(ends) : closing])
        at = max(ends) + between.rfind(")") + 1
        return Replacement(self, at, at, f", {code}")

    def _indent(self, statement: ast.stmt) -> str:
        indent = self.text[self._starts[statement.lineno - 1] : self.span(statement)[0]]
        if indent.strip() or self.code(statement).startswith("elif"):
            raise CannotEditError
        return indent

    def _newline(self, line: int) -> str:
        """That of this line, or for a last line without one, that of the line before."""
        endings = (text[len(text.rstrip("\r\n")) :] for text in reversed(self._lines[:line]))
        return next(filter(None, endings), "\n")

    def insert_before(self, statement: ast.stmt, code: str) -> Replacement:
        """On a line of its own, above the comments that belong to the statement."""
        line, indent = _first_line(statement), self._indent(statement)
        ends = (node.end_lineno or 0 for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        # Lines 1 and 2 may name the interpreter and the encoding, and a string's last line may look like a comment.
        floor = max([2, *(end for end in ends if end < line)])
        while line - 1 > floor and self._lines[line - 2].startswith(f"{indent}#"):
            line -= 1
        at = self._starts[line - 1]
        return Replacement(self, at, at, indent + code + self._newline(line))

    def insert_after(self, statement: ast.stmt, code: str) -> Replacement:
        line = statement.end_lineno or statement.lineno
        at, newline, indent = self._starts[line], self._newline(line), self._indent(statement)
        if self.text[self.span(statement)[1] : at].strip()[:1] not in ("", "#"):
            raise CannotEditError
        has_ending = self._lines[line - 1].endswith(("\r", "\n"))
        return Replacement(self, at, at, indent + code + newline if has_ending else newline + indent + code)

    def top_statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.tree.body if each in (node, *self.ancestors(node)))

    def module(self, module: str, used_in: ast.AST) -> tuple[str, tuple[Replacement, ...]]:
        """The name by which a top-level module is known in or just before a node, and the import that it lacks."""
        line = self.statement_of(used_in).lineno
        taken = self._other_names(module)
        for block in self.ancestors(used_in):
            body = block.body if isinstance(block, ast.Module | ast.FunctionDef | ast.If | ast.With) else []
            for statement in (each for each in body if isinstance(each, ast.Import) and each.lineno < line):
                for alias in statement.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    if (alias.name if alias.asname else name) == module and name not in taken:
                        return name, ()
        name = module if module not in taken else f"{module}_module"
        code = f"import {module}" + (f" as {name}" if name != module else "")
        top = self.top_statement(used_in)
        imports = [
            each
            for each in self.tree.body[: self.tree.body.index(top)]
            if isinstance(each, ast.Import | ast.ImportFrom)
        ]
        return name, (self.insert_after(imports[-1], code) if imports else self.insert_before(top, code),)

    def _other_names(self, module: str) -> set[str]:
        """The names that stand for something other than the module, anywhere in the file."""
        names = set()
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.arg):
                names.add(node.arg)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.ImportFrom):
                names.update(alias.asname or alias.name for alias in node.names)
            elif isinstance(node, ast.Import):
                names.update(alias.asname for alias in node.names if alias.asname and alias.name != module)
        return names

    def edited(self, replacements: Sequence[Replacement], *, reporting_seeds: bool = False) -> bytes:
        pieces, at = [], 0
        for _, start, end, text in replacements:
            if start < at:
                raise CannotEditError
            pieces += [self.text[at:start], _NEW_SEED.sub(rf"{SEED_REPORTER}(\1)" if reporting_seeds else r"\1", text)]
            at = end
        try:
            data = "".join([*pieces, self.text[at:]]).encode(self._encoding)
            compile(data, self.path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise CannotEditError from error
        return data

    def moved(self, line: int, replacements: Iterable[Replacement]) -> int:
        """The number of a line once the replacements are made."""
        start = self._starts[min(line, len(self._lines)) - 1]
        above = (each for each in replacements if each.end <= start)
        return line + sum(_breaks(each.text) - _breaks(self.text[each.start : each.end]) for each in above)


def _breaks(text: str) -> int:
    return len(re.findall(r"\r\n|\r|\n", text))


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


class Sources:
    """The user's files, each read once."""

    def __init__(self) -> None:
        self._files: dict[str, PythonFile] = {}

    def __getitem__(self, name: str) -> PythonFile:
        if (path := os.path.realpath(name)) not in self._files:
            try:
                self._files[path] = PythonFile(path, Path(path).read_bytes())
            except OSError as error:  # the command may have generated it
                raise CannotEditError from error
        return self._files[path]


def by_file(edits: Iterable[Edit]) -> dict[PythonFile, list[Replacement]]:
    """In the order of the text. Two edits may add the same import."""
    files: dict[PythonFile, list[Replacement]] = {}
    replacements = dict.fromkeys(replacement for edit in edits for replacement in edit.replacements)
    for replacement in sorted(replacements, key=lambda each: (each.start, each.end)):
        files.setdefault(replacement.file, []).append(replacement)
    return files
