"""Try edits by running the edited source.

Two plain runs may agree by chance. So the edited script first faces the experiment that convicted the original: one
run with every source pinned, and one with all of them released, to the same values that showed the causes. A thorough
trial goes on with plain runs, and with more of them for a race.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from samerun.callsite import Site
from samerun.causes.base import sites
from samerun.diagnose import verdicts
from samerun.diagnose.check.experiments import BASELINE, RERUN_PINS, Experiment, Experiments, with_timed
from samerun.diagnose.check.fixes import edits
from samerun.diagnose.check.fixes.facts import Facts
from samerun.diagnose.check.fixes.source import CannotEditError, Edit, Sources, by_file
from samerun.diagnose.check.search import Search
from samerun.diagnose.compare import compare
from samerun.diagnose.lab.reruns import STANDARD_PINS, ExperimentError
from samerun.findings import Verdict
from samerun.record.events import SeedUsed
from samerun.record.plan import CheckPlan, Pins, Plan, Source, Suspect
from samerun.record.run import Ending, Run
from samerun.wording import counted

Choice = dict[int, Edit]
"""An edit for some of the causes, by their place in `Search.causes`."""
_REVERSED_SETS = 2
"""The variant that reverses every set."""


@dataclass(frozen=True)
class FixOutcome:
    """What became of the fix for one cause."""

    evidence: str
    cure: Edit | None = None


class _NoCureError(Exception):
    """Its text says what the edited runs did."""


class Trials:
    def __init__(self, experiments: Experiments, search: Search, *, thorough: bool, starts_afresh: bool) -> None:
        """Unless `thorough`, it takes two runs at most. With `starts_afresh`, no run finds an earlier one's files."""
        self._experiments, self._search, self._causes = experiments, search, search.causes
        self._thorough, self._starts_afresh = thorough, starts_afresh
        self.outcomes: dict[int, FixOutcome] = {}
        self.whole_cure: list[Edit] = []
        """Edits that, together and with nothing else held fixed, were shown to cure all causes."""
        self._tried: dict[frozenset[tuple[int, Edit]], tuple[bool, str]] = {}
        self._candidates: dict[int, list[Edit]] = {}
        sources = Sources()
        for number, cause in enumerate(self._causes):
            if cause.site is not None and all(each.confirmed for each in self._causes):
                found = edits.candidates(Facts.of(cause, cause.site, sources, number, search.baseline))
                if found and not thorough and self._takes_more_runs(number):
                    self.outcomes[number] = FixOutcome("not tried: that takes more than two runs, which --patch allows")
                elif found:
                    self._candidates[number] = found

    @property
    def has_work(self) -> bool:
        return bool(self._candidates)

    def _uses_more_sets(self, number: int) -> bool:
        """Another line may then still depend on a small set, whose order two hash seeds often leave the same."""
        cause = self._causes[number]
        return cause.source is Source.HASH and len(sites(cause.sightings)) > 1

    def _takes_more_runs(self, number: int) -> bool:
        return self._is_race(number) or self._uses_more_sets(number)

    def _is_race(self, number: int) -> bool:
        return self._causes[number].source not in (*STANDARD_PINS, Source.PROCESS_ID)

    def run(self) -> None:
        first = {number: found[0] for number, found in self._candidates.items()}
        if self._cures(first) or not self._thorough:
            return
        cures: Choice = {}
        for number, found in self._candidates.items():
            if edit := next((edit for edit in found if self._cures({number: edit})), None):
                cures[number] = edit
        if len(cures) > 1:
            self._cures(cures)

    def _cures(self, choice: Choice) -> bool:
        """Try the edits together, and note the outcome for each."""
        if (key := frozenset(choice.items())) not in self._tried:
            self._tried[key] = self._try(choice)
        cures, evidence = self._tried[key]
        self.outcomes |= {number: FixOutcome(evidence, edit if cures else None) for number, edit in choice.items()}
        if cures and len(choice) == len(self._causes):
            self.whole_cure = list(choice.values())
        return cures

    def _try(self, choice: Choice) -> tuple[bool, str]:
        """Whether the edits cure, and the evidence."""
        is_whole = len(choice) == len(self._causes)
        try:
            with _edited_copies(choice) as plan:
                if not is_whole or not all(map(self._is_race, choice)):
                    self._pin_and_release(choice, plan)
                if is_whole and self._thorough:
                    self._run_plainly(choice, plan)
        except CannotEditError:
            return False, "not tried: the edits for several causes overlap"
        except (_NoCureError, ExperimentError) as error:
            attempt = "; ".join(edit.words for edit in choice.values())
            has_other_ways = not self._thorough and sum(map(len, self._candidates.values())) > 1
            more = " --patch tries further edits." if has_other_ways else ""
            reason = str(error).partition("\n")[0]
            return False, f"not tried as worded. An attempt to {attempt} showed no cure: {reason}{more}"
        return True, self._evidence_of_cure(choice)

    def _evidence_of_cure(self, choice: Choice) -> str:
        these, baseline = "this edit" if len(choice) == 1 else "the edits shown", self._search.baseline
        agree = "runs agree"
        if baseline.ending is not Ending.FINISHED:
            agree += f" for the first {counted(baseline.step_count, 'step')}"
        if len(choice) < len(self._causes):
            return f"tried: with {these}, {agree} as long as the other causes are held fixed"
        if self._thorough:
            return f"tried: with {these} and nothing pinned, {self._agreements_wanted(choice) + 1} {agree}"
        return f"tried: with {these}, {agree} with every source left free"

    def _agreements_wanted(self, choice: Choice) -> int:
        """A race must stay away for twice as many runs as it took to show."""
        return max(2 * max(self._causes[number].trials, 2) if self._is_race(number) else 1 for number in choice)

    def _released(self, choice: Choice) -> tuple[Suspect, ...]:
        """All but the causes that have no edit. Of the listings, only those that were seen to vary."""
        held = [cause for number, cause in enumerate(self._causes) if number not in choice]
        by_line = {Source.LISTING, *(cause.source for cause in held)}
        changes = {file.path: (file, replacements) for file, replacements in by_file(choice.values()).items()}

        def moved(site: Site) -> Site:
            file, replacements = changes.get(os.path.realpath(site.file), (None, []))
            return site if file is None else Site(site.file, file.moved(site.line, replacements))

        lines = [
            Suspect(source, moved(site))
            for source, site in self._search.suspects
            if source in by_line and site and not any((cause.source, cause.site) == (source, site) for cause in held)
        ]
        return *(Suspect(source) for source in STANDARD_PINS if source not in by_line), *lines

    def _pin_and_release(self, choice: Choice, plan: CheckPlan) -> None:
        race_pins = tuple(cause.pin for number, cause in enumerate(self._causes) if cause.pin and number not in choice)
        pinned = Experiment(race_pins=race_pins, tracing=plan)
        first = self._experiments.run("try the fix", pinned)
        _require_distinct_seeds(first)
        variants = [self._search.variant] * self._agreements_wanted(choice)
        if any(map(self._uses_more_sets, choice)):
            variants.append(1 if self._search.variant == _REVERSED_SETS else _REVERSED_SETS)
        for variant in variants:
            released = replace(pinned, released=self._released(choice), variant=variant)
            second = self._experiments.run("try the fix, and unpin the causes", released, first)
            self._require_agreement(first, second, released)

    def _run_plainly(self, choice: Choice, edited: CheckPlan) -> None:
        """As `check` itself would run the patched script. The last run finds the files of the first."""
        lab, purpose = self._experiments.lab, "try the fix, with nothing pinned"
        plan = Plan(edited, Pins(), self._experiments.limit)
        first = lab.trial(purpose, plan, keep=not self._starts_afresh)
        self._require_agreement(first, first, BASELINE)  # it may have crashed
        _require_distinct_seeds(first)
        left = lab.changes[first.folder]
        for remaining in reversed(range(self._agreements_wanted(choice))):
            files = None if remaining else left
            rerun = lab.trial(purpose, replace(plan, pins=RERUN_PINS, against=str(first.folder)), files=files)
            self._require_agreement(first, rerun, Experiment(files=files))

    def _require_agreement(self, first: Run, second: Run, experiment: Experiment) -> None:
        """By the rules of `identical`, so that two runs that crash or overflow alike do not count."""
        if self._experiments.made_by(experiment, first, second) is not None:
            raise _NoCureError("the runs still differed.")
        named = [(f"run {run.folder.name.removeprefix('run-')}", run) for run in (first, second)]
        result = verdicts.without_difference(named, compare(with_timed(first, self._experiments.timed), second), "")
        if result.verdict is not Verdict.IDENTICAL:
            raise _NoCureError(result.summary.removeprefix("inconclusive: "))


def _require_distinct_seeds(run: Run) -> None:
    """With the same seed in each pass of a loop, or in each worker, a script repeats but means something else."""
    if (most := max(Counter(run.events(SeedUsed)).values(), default=0)) > 1:
        raise _NoCureError(
            f"the same seed was used {counted(most, 'time')}, which makes draws equal that should differ."
        )


@contextlib.contextmanager
def _edited_copies(choice: Choice) -> Iterator[CheckPlan]:
    """They lie outside the records, since source may hold secrets."""
    with tempfile.TemporaryDirectory(prefix="samerun-") as folder:
        copies = {}
        for number, (file, replacements) in enumerate(by_file(choice.values()).items()):
            (copy := Path(folder, f"{number}.py")).write_bytes(file.edited(replacements, reporting_seeds=True))
            copies[file.path] = str(copy)
        yield CheckPlan(edited=copies)
