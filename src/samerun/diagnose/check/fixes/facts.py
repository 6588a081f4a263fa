"""What the runs have shown about one cause, as far as an edit depends on it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from samerun.callsite import Site
from samerun.diagnose.check.explain import Cause
from samerun.diagnose.check.fixes.source import PythonFile, Sources
from samerun.record.events import RANK_VARIABLES, SEEDED, SEEDED_LATE, Entered, Sighting
from samerun.record.run import Ending, Run


@dataclass(frozen=True)
class Facts:
    cause: Cause
    site: Site
    sources: Sources
    sightings: Sequence[Sighting] = ()
    """Of all sources, in the order in which a run with everything pinned reported them."""
    number: int = 0
    """Tells the causes apart, so that each gets another seed."""
    steps: int = 0
    complete: bool = True
    """That run reached its end, so a line that it passed once is passed only once."""
    rank_variable: str | None = None
    """Where several ranks train, the environment variable that numbers them."""

    @classmethod
    def of(cls, cause: Cause, site: Site, sources: Sources, number: int, baseline: Run) -> Facts:
        rank = None
        if any(stream.startswith("rank") for stream in baseline.manifest.steps):
            given = {name for event in baseline.events(Entered) for name, number in event.numbers.items() if number}
            usual = "RANK" if "torch" in baseline.environment else "PADDLE_TRAINER_ID"  # a script that spawns sets it
            rank = next((name for name in RANK_VARIABLES if name in given), usual)
        complete = baseline.ending is Ending.FINISHED
        return cls(cause, site, sources, baseline.events(Sighting), number, baseline.step_count, complete, rank)

    @property
    def file(self) -> PythonFile:
        return self.sources[self.site.file]

    def _is_the_cause(self, sighting: Sighting) -> bool:
        return (sighting.source, sighting.site) == (self.cause.source, self.site)

    @property
    def at_site(self) -> list[Sighting]:
        """More than one if the line touched the source again, or in another process."""
        return list(filter(self._is_the_cause, self.sightings))

    @property
    def earlier_seedings(self) -> list[Sighting]:
        """Where the script had seeded global generators by the time that it reached the blamed line."""
        before = itertools.takewhile(lambda each: not self._is_the_cause(each), self.sightings)
        return [each for each in before if each.what in (SEEDED, SEEDED_LATE) and each.site is not None]
