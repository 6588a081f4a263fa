"""Edits as a unified diff: exact for `patch -p1`, or for the eye."""

from __future__ import annotations

import difflib
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from samerun.callsite import short_path
from samerun.diagnose.check.fixes.source import Edit, PythonFile, by_file
from samerun.errors import SamerunError
from samerun.record import credentials, drafts

_HEADER = b"Written by samerun check. Apply it in the folder of the check with: patch -p1 < FILE\n\n"
_LONGEST_LINE = 400


def _file_name(prefix: bytes, path: str) -> bytes:
    """`patch` reads a name up to a tab, and takes odd characters only within quotes."""
    name = prefix + os.fsencode(os.path.relpath(path))
    escaped = re.sub(rb'[\x00-\x1f"\\]', lambda odd: b"\\%03o" % odd[0][0], name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" if b" " in name else name


def _diff(file: PythonFile, edited: bytes) -> Iterator[bytes]:
    old, new = (io.BytesIO(data).readlines() for data in (file.data, edited))
    names = _file_name(b"a/", file.path), _file_name(b"b/", file.path)
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, *names):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def exact(edits: Iterable[Edit]) -> bytes:
    """In each file's own encoding and line ends."""
    diffs = (line for file, changes in by_file(edits).items() for line in _diff(file, file.edited(changes)))
    return b"".join([_HEADER, *diffs])


def out_of_reach(edits: Iterable[Edit]) -> list[str]:
    """The edited files that lie outside the working folder, which `patch` refuses to change."""
    return [file.path for file in by_file(edits) if not Path(file.path).is_relative_to(os.path.realpath(os.curdir))]


def shown(edit: Edit) -> str:
    """Only the changed lines, without secrets."""
    lines = []
    for file, changes in by_file([edit]).items():
        old, new = (
            re.split(r"\r\n|\r|\n", text) for text in (file.text, PythonFile(file.path, file.edited(changes)).text)
        )
        name = short_path(file.path).replace("\n", "\\n")
        diff = list(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=0, lineterm=""))
        lines += [*diff[:2], *(line[0] + credentials.in_source(line[1:])[:_LONGEST_LINE] for line in diff[2:])]
    return "\n".join(lines)


def require_replaceable(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise SamerunError(f"--patch {path} cannot be written: give a file in a folder that exists.")
    if path.exists() and not drafts.is_stream(path):
        with path.open("rb") as file:
            if file.read(len(_HEADER)) not in (b"", _HEADER):
                raise SamerunError(
                    f"--patch {path} would overwrite a file that is no patch of samerun's. Choose another name."
                )


def write(patch: bytes, path: Path) -> None:
    require_replaceable(path)  # again, since it may have been made meanwhile
    drafts.write_bytes(path, patch)
