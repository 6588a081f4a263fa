"""Find every cause of a difference by experiment.

A baseline is run with all sources pinned. Suspects are then released in groups. One is confirmed when the runs agree
with it pinned and differ with it released, everything else being equal; the search ends when all the rest, released
together, change nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from samerun.callsite import place
from samerun.causes.entropy import INSIDE
from samerun.diagnose.check import locate, suspects
from samerun.diagnose.check.experiments import Experiment, Experiments
from samerun.diagnose.check.explain import Cause
from samerun.diagnose.check.races import TRIALS, Races
from samerun.diagnose.check.suspects import shortest_prefix
from samerun.diagnose.compare import Difference
from samerun.diagnose.compare_results import Aspect, ResultDifference
from samerun.diagnose.lab.files.workspace import Changes
from samerun.diagnose.lab.reruns import ExperimentError, ExperimentTimeoutError
from samerun.findings import Stage
from samerun.record.plan import NOWHERE, CheckPlan, Source, Suspect
from samerun.record.results import Evaluation
from samerun.record.run import Run

_VARIANTS = 5
"""How many values a fruitless search tries. One may by chance give the same result, as in a choice between two."""
_LIKELIEST = 2


def _describe(group: Sequence[Suspect]) -> str:
    source, site = group[-1]
    name = source.value.replace("-rng", "'s generator") + (f" at {place(site)}" if site and site != NOWHERE else "")
    return f"unpin {name}" + (f", and {len(group) - 1} more" if len(group) > 1 else "")


class _UnsettledError(Exception):
    """Two runs under the same plan differed: something is not pinned yet."""

    def __init__(self, difference: Difference) -> None:
        self.difference = difference


class _ForksMisleadError(Exception):
    """The baseline was a fork, and a fresh process under the same plan differed from it."""


class Search:
    def __init__(self, experiments: Experiments, natural: Sequence[Run], difference: Difference, left: Changes) -> None:
        """`natural` are the runs in which the user saw `difference`, and `left` is what they left on disk."""
        self.causes: list[Cause] = []
        """Grows as the search goes, so that an interrupted one has something to show."""
        self.searched_to: int | None = None
        """Set if an unexplained difference kept the later steps from being searched."""
        self.baseline: Run
        self.suspects: list[Suspect] = []
        self.variant = 1
        """The values under which the causes showed."""
        self._experiments, self._natural, self._difference, self._left = experiments, natural, difference, left
        self._races = Races(experiments)
        self._leftovers: Changes = {}
        self._agreements = 0
        self._holds_in_other_process = False
        """A run has agreed with the baseline that was no fork of the same preloader."""

    def run(self) -> None:
        self._races.pin_shared_weights(self._natural[0])
        if self._difference.stage is Stage.BACKWARD:
            self._races.try_kernels_first(self._difference.step)
        while True:
            try:
                self._search()
                break
            except ExperimentError as error:
                # A pin that the script has already borne is not what made it hang, and what it has shown must stay.
                timed_out = isinstance(error, ExperimentTimeoutError)
                if (timed_out and self.causes) or not self._races.retract():
                    raise
                if timed_out:
                    self._experiments.notes.append(f"The search went on without one of its pins, because {error}")
                self.causes.clear()
            except _ForksMisleadError:
                self.causes.clear()
                self._experiments.lab.preloaders.close()
            except _UnsettledError as unsettled:
                self.causes.clear()
                if not self._races.pin_more(self.baseline, unsettled.difference, self._agreements + 2):
                    self._give_up_at(unsettled.difference)
                    return
        for at, cause in enumerate(self.causes):
            with self._optional("What the fix should be"):
                self.causes[at] = self._with_first_value(self._with_evaluation_mode(cause))
        for cause in self._races.confirm(self.baseline):
            self.causes.append(cause)
        if not self.causes:
            self.causes.append(self._races.too_rare(self._difference))

    @contextlib.contextmanager
    def _optional(self, question: str) -> Iterator[None]:
        """Around experiments that only add to a cause. If one fails, the cause stands and the search goes on."""
        try:
            yield
        except ExperimentError as error:
            self._experiments.notes.append(f"{question} could not be found out: {error}")

    def _with_first_value(self, cause: Cause) -> Cause:
        in_library = cause.source is Source.ENTROPY and (cause.site is None or INSIDE in cause.what(""))
        return locate.first_value(self._experiments, cause, self.variant) if in_library else cause

    def _with_evaluation_mode(self, cause: Cause) -> Cause:
        """Find out whether a generator matters only because a model is evaluated in training mode."""
        found = cause.difference
        if cause.source not in (Source.TORCH_RNG, Source.PADDLE_RNG) or not isinstance(found, ResultDifference):
            return cause
        call = found.ours
        if (
            found.aspect is not Aspect.OUTPUTS
            or found.tensors
            or not (isinstance(call, Evaluation) and call.in_training_mode)
        ):
            return cause
        forced = Experiment(tracing=CheckPlan(evaluation_mode_at=call.site), limit=found.step + 1)
        pinned = self._experiments.run("call eval()", forced)
        released = replace(forced, released=(Suspect(cause.source),), variant=self.variant)
        if self._experiments.difference("call eval(), and unpin the generator", pinned, released):
            return cause
        return replace(cause, cured_by_eval=call)

    def _give_up_at(self, difference: Difference) -> None:
        unexplained = self._races.unexplained(difference)
        self.searched_to = difference.step
        try:
            if self._difference.step < difference.step:
                self._experiments.limit = difference.step
                self._search()
        except _UnsettledError:
            self.causes.clear()
        finally:
            self.causes.append(unexplained)

    def _search(self) -> None:
        self.baseline = self._experiments.run("pin everything", Experiment(survey=True, keeps_files=bool(self._left)))
        self._agreements, self._holds_in_other_process = 0, not self._experiments.is_fork(self.baseline)
        # Prefer the baseline's version of each file: a natural run's would bring that run's other causes along.
        left_by_baseline = self._experiments.lab.changes[self.baseline.folder]
        self._leftovers = {path: left_by_baseline.get(path, kept) for path, kept in self._left.items()}
        ranked = suspects.rank(self.baseline, self._natural, has_leftovers=bool(self._leftovers))
        self.suspects = list(ranked)
        racy = not self._difference.precedes_kernels and self._difference.stage in (Stage.BACKWARD, Stage.UPDATE)
        if (racy and not self._races.pins) or self._races.may_lurk(self.baseline):
            self._repeat_baseline()
        if ranked[0] == Suspect(Source.LEFTOVER):
            # Files that are read may be a cache. Left in place, that would hide the causes of what it holds.
            self.variant = 1
            self._clear([ranked.pop(0)])
        for self.variant in range(1, _VARIANTS + 1):
            self._clear(ranked)
            if self.causes or self._races.pins:
                break
        self._repeat_baseline_in_other_process()
        while self._agreements < self._races.agreements_wanted:
            self._repeat_baseline()
        self.causes[:] = [replace(cause, confirmed=True) for cause in self.causes]

    def _repeat_baseline(self) -> None:
        if difference := self._experiments.difference("pin everything again", self.baseline):
            raise _UnsettledError(difference)
        self._agreements += 1

    def _repeat_baseline_in_other_process(self) -> None:
        """Forks of one preloader share what no pin reaches, such as addresses or a native library's own seed.

        If that matters, they agree although runs do not, and any other process seems to differ for what it releases.
        """
        if self._holds_in_other_process:
            return
        if self._experiments.difference("pin everything in a fresh process", self.baseline, Experiment(is_fresh=True)):
            raise _ForksMisleadError
        self._holds_in_other_process = True
        self._agreements += 1

    def _releasing(self, released: Sequence[Suspect]) -> Experiment:
        files = self._leftovers if Suspect(Source.LEFTOVER) in released else None
        draws = locate.own_streams(released[-1].source, self.baseline)
        return Experiment(tuple(released), self.variant, draws, files=files)

    def _clear(self, remaining: list[Suspect]) -> None:
        """Find which suspects are causes. The others stay released, as they are in the user's own runs."""
        innocent: list[Suspect] = []
        outcomes: dict[int, tuple[Run, Difference]] = {}

        def differs(count: int) -> bool:
            purpose = "unpin all other suspects" if count == len(remaining) > 1 else _describe(remaining[:count])
            experiment = self._releasing(innocent + remaining[:count])
            run = self._experiments.run(purpose, experiment, self.baseline)
            difference = self._experiments.made_by(experiment, self.baseline, run)
            is_other_process = not self._experiments.share_preloader(self.baseline, run)
            if difference is None:
                self._agreements += 1
                self._holds_in_other_process |= is_other_process
            else:
                if is_other_process:
                    self._repeat_baseline_in_other_process()
                outcomes[count] = (run, difference)
            return difference is not None

        while remaining:
            outcomes.clear()
            expects_one = not self.causes and not self._races.pins and self.variant == 1
            # The natural runs differed, so some suspect probably matters. Try the likeliest before releasing them all.
            likeliest = range(1, min(_LIKELIEST, len(remaining) - 1) + 1) if expects_one else range(0)
            if not (count := next(filter(differs, likeliest), 0)):
                if not differs(len(remaining)):
                    return
                if not self._agreements and (self._races.pins or len(self.causes) > 1):
                    self._repeat_baseline()
                count = shortest_prefix(differs, len(likeliest), len(remaining))
            self._convict(innocent + remaining[:count], *outcomes[count])
            innocent, remaining = innocent + remaining[: count - 1], remaining[count:]

    def _convict(self, released: list[Suspect], run: Run, difference: Difference) -> None:
        source, site = released[-1]
        if not difference.precedes_kernels or self._races.may_lurk(self.baseline):
            self._rule_out_a_race(released, run, difference)
        seen = suspects.sightings(run if source is Source.LEFTOVER else self.baseline, source)
        # Listed before its line is known, and as confirmed only once runs with it pinned have agreed.
        self.causes.append(Cause(source, None if site == NOWHERE else site, seen, difference=difference))
        if site is None:
            if not seen and not self._agreements:
                self._repeat_baseline()
            with self._optional("The line of one cause"):
                self.causes[-1] = self._located(self.causes[-1], source, run, self._releasing(released))

    def _located(self, cause: Cause, source: Source, run: Run, experiment: Experiment) -> Cause:
        if source is Source.LEFTOVER:
            return locate.leftovers(self._experiments, cause, self.baseline, experiment)
        site = locate.line_of(self._experiments, source, self.baseline, run, cause.difference, experiment)
        return replace(cause, site=site)

    def _rule_out_a_race(self, released: list[Suspect], run: Run, difference: Difference) -> None:
        """Repeat the experiment. A rare race could pass for the released suspect, but would not repeat exactly."""
        experiment = replace(self._releasing(released), limit=difference.step + 1)
        if Suspect(Source.CLOCK) in released:
            # With the real clock no run repeats exactly. So the difference must show again, and not without the clock.
            self._repeat_baseline()
            repeats = (
                self._experiments.difference("rule out a race", self.baseline, experiment) for _ in range(TRIALS)
            )
            if not any(repeats):
                raise _UnsettledError(difference)
        elif again := self._experiments.difference("rule out a race", run, experiment):
            raise _UnsettledError(again)
