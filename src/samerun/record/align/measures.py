"""What `align` measured, in short. It stays in the diagnosis's folder, for the report."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from samerun.errors import RecordError
from samerun.findings import Stage
from samerun.record import drafts, typed

FORMAT = 1
FILE = "alignment.json"


@dataclass(frozen=True)
class Measure:
    """One compared thing, at the step where it came nearest to its tolerance, or passed it."""

    stage: Stage
    what: str
    """Such as `output`, `loss`, `gradient`, `rate` or `update`."""
    name: str
    """The port's name for the layer or the parameter."""
    step: int
    error: float
    """Op by op, the largest difference of any element. By sample, a norm of the differences. Infinite where one side is
    NaN or infinite and the other is not."""
    tolerance: float
    scale: float
    """The size of the reference's values, taken in the same way."""

    @property
    def excess(self) -> float:
        return self.error / self.tolerance if self.tolerance else float("inf") if self.error else 0.0


@dataclass(frozen=True)
class Alignment:
    measures: tuple[Measure, ...]
    """In the order in which a step meets them."""
    ref_losses: tuple[float | None, ...]
    port_losses: tuple[float | None, ...]
    pairs: dict[str, str]
    """For each of the port's parameters the reference's, as a mapping file would give it."""


def save(alignment: Alignment, folder: Path) -> None:
    drafts.write_text(folder / FILE, json.dumps({"format": FORMAT, **dataclasses.asdict(alignment)}, indent=1) + "\n")


def load(folder: Path) -> Alignment | None:
    if not (path := folder / FILE).is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format") > FORMAT:
            raise RecordError(f"{path} was written by a newer samerun. Upgrade samerun to read it.")
        return typed.built(Alignment, fields)
    except typed.MALFORMED as error:
        raise RecordError(f"{path} cannot be read ({error!r}). Run `samerun align` again.") from error
