"""The result that a diagnosis leaves in its folder, from which its page can be drawn on any day and machine."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.errors import RecordError
from samerun.findings import Diagnosis, Verdict
from samerun.record import drafts, typed
from samerun.report import as_json, excerpts, text
from samerun.report.excerpts import Excerpt

FILE = "diagnosis.json"


@dataclass(frozen=True)
class SavedDiagnosis:
    diagnosis: Diagnosis
    excerpts: tuple[Excerpt, ...] = ()


def save(diagnosis: Diagnosis, folder: Path) -> SavedDiagnosis:
    kept = SavedDiagnosis(diagnosis, tuple(excerpts.of(diagnosis)))
    fields = as_json.fields(diagnosis, text.fit_to_share) | {"excerpts": list(map(dataclasses.asdict, kept.excerpts))}
    drafts.write_text(folder / FILE, as_json.encode(fields))
    return kept


def load(folder: Path) -> SavedDiagnosis | None:
    if not (path := folder / FILE).is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) != as_json.FORMAT:
            raise RecordError(f"{path} has format {version}, and this release reads {as_json.FORMAT}. Upgrade samerun.")
        if fields["verdict"] == Verdict.INCONCLUSIVE:  # its first note repeats the summary
            fields["notes"] = fields["notes"][1:]
        return typed.built(SavedDiagnosis, {"excerpts": fields.pop("excerpts", []), "diagnosis": fields})
    except typed.MALFORMED as error:
        raise RecordError(f"{path} is cut short or damaged. Copy the folder again.") from error


def load_if_of(diagnosis: Diagnosis, folder: Path) -> SavedDiagnosis | None:
    """The folder's saved result, if it is this diagnosis. After a change of working folder, it may be another."""

    def essence(each: Diagnosis) -> Any:
        return as_json.fields(each, text.fit_to_share) | {"folder": None}

    try:
        kept = load(folder)
    except (RecordError, OSError):
        return None
    return kept if kept is not None and essence(kept.diagnosis) == essence(diagnosis) else None
