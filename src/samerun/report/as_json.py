"""A diagnosis as JSON, and which files `--json` may replace."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samerun.errors import SamerunError
from samerun.findings import Diagnosis, Verdict
from samerun.record import drafts, typed
from samerun.report import text

FORMAT = 1
_LARGEST_RESULT_BYTES = 1 << 27


def fields(diagnosis: Diagnosis, clean: Callable[[str], str] = text.without_secrets) -> dict[str, Any]:
    """The diagnosis as JSON fields, with each message passed through `clean`."""
    diagnosis = text.reworded(diagnosis, clean)
    fields = {"format": FORMAT, **dataclasses.asdict(diagnosis)}
    if diagnosis.verdict is Verdict.INCONCLUSIVE:  # a reader that knows only the fixed fields finds the reason there
        fields["notes"] = [diagnosis.summary, *diagnosis.notes]
    return fields


def encode(fields: dict[str, Any]) -> str:
    """A file name that is not UTF-8 becomes a JSON escape."""
    return (
        text.decoded(json.dumps(fields, indent=2, ensure_ascii=False)).encode("utf-8", "backslashreplace").decode()
        + "\n"
    )


def _is_result(path: Path) -> bool:
    """Whether `--json` wrote it: a diagnosis and `ckpt diff` have a verdict, and `ckpt inspect` has none."""
    if path.stat().st_size > _LARGEST_RESULT_BYTES:
        return False
    try:
        found = json.loads(path.read_bytes())
        is_inspection = {"path", "framework", "role", "optimizer", "step"} <= found.keys()
        return isinstance(found["format"], int) and (is_inspection or found["verdict"] in list(Verdict))
    except typed.MALFORMED:
        return False


def require_replaceable(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise SamerunError(f"--json {path} cannot be written: give a file in a folder that exists.")
    if path.exists() and not drafts.is_stream(path) and path.stat().st_size and not _is_result(path):
        raise SamerunError(f"--json {path} would overwrite a file that is no result of samerun's. Choose another name.")


def write(result: dict[str, Any], path: Path) -> None:
    require_replaceable(path)  # again, since the user's training may have written the file meanwhile
    drafts.write_text(path, encode(result))
