"""A diagnosis as JSON."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from samerun.findings import Diagnosis, Verdict
from samerun.record import drafts
from samerun.report import text

FORMAT = 1


def fields(diagnosis: Diagnosis) -> dict[str, Any]:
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


def write(diagnosis: Diagnosis, path: Path) -> None:
    drafts.write_text(path, encode(fields(diagnosis)))
