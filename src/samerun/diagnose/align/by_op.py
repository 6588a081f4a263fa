"""Run a port against its reference op by op, and give the verdict."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from samerun.diagnose import verdicts
from samerun.diagnose.align import ambiguities, backward, blame, data, forward, notes, structure, update
from samerun.diagnose.align.blame import PortCause, StepGraphs
from samerun.diagnose.align.by_sample import evaluations
from samerun.diagnose.align.by_sample.comparison import SideStep
from samerun.diagnose.align.runs import AlignRuns, Attempt
from samerun.diagnose.align.split import first_layer, split
from samerun.errors import SamerunError
from samerun.findings import Diagnosis, Kind, Stage, Verdict
from samerun.record.align import batches
from samerun.record.align import mapping as mappings
from samerun.record.align.by_sample import Tape
from samerun.record.align.measures import Alignment, Measure, save
from samerun.record.align.outcome import Outcome
from samerun.record.align.step_files import Arrays
from samerun.record.align.steps import AlignStep
from samerun.record.plan import AlignPlan
from samerun.wording import counted

_UNREPEATABLE = 1e-2
_MOST_ATTEMPTS = 16


def _explain(outcome: Outcome) -> tuple[PortCause, list[Measure]] | None:
    graphs, misses = StepGraphs(outcome), outcome.misses
    measures = [miss.measure for miss in misses[:1]]
    kinds = {miss.measure.what for miss in misses}
    loss = misses[0] if "loss" in kinds else None
    if loss and (cause := update.accumulation(graphs)):
        return cause, measures
    # A slight difference may leave the loss alone, and still show in the gradients.
    layer_differs = "gradient" in kinds and first_layer(outcome)
    found = split(outcome) if loss or layer_differs else None
    if cause := structure.cause(graphs, found) or (structure.untied(graphs) if misses and not loss else None):
        return cause, measures
    if not misses:
        return None
    if "gradient" in kinds and not loss and (cause := backward.evident(graphs, misses)):
        return cause, measures
    if found is not None:
        return forward.cause(found, loss), found.measures() + measures
    if loss or "gradient" in kinds:
        return backward.cause(graphs, misses), measures
    if misses[0].measure.what == "statistic":
        return forward.statistic(graphs, misses[0]), measures
    return update.cause(graphs, misses), measures


def _in_data(difference: data.BatchDifference) -> PortCause:
    own, ref = difference.describe()
    return PortCause(
        Stage.DATA,
        f"The port's batches hold other values, and on the reference's it agrees for longer. {difference.reason}",
        "prepare the data as the reference does: the same scaling, layout, padding and labels. If the samples are "
        "augmented at random, turn that off on both sides for this comparison",
        difference.batch.site,
        difference.ref_site,
        details=(f"port:      {own}", f"reference: {ref}"),
    )


def _other_dropout(own: AlignStep, ref: AlignStep) -> PortCause | None:
    ours, theirs = ({each.setting: each.site for each in step.dropouts} for step in (own, ref))
    if ours.keys() == theirs.keys():
        return None
    odd = [site for rate, site in ours.items() if rate not in theirs]
    missing = [site for rate, site in theirs.items() if rate not in ours]
    return PortCause(
        Stage.FORWARD,
        f"All else agrees, but the port's dropout is {notes.dropouts(own)}, and the reference's {notes.dropouts(ref)}.",
        "use the reference's rates and kinds of dropout, and train in training mode",
        next(iter([*odd, *ours.values()]), own.calls.get("backward")),
        next(iter([*missing, *theirs.values()]), ref.calls.get("backward")),
    )


def _batch_shape(step: AlignStep) -> tuple[int, ...]:
    return next((node.sketch.shape for node in step.nodes.values() if node.entered), (0,))


class ByOpResult(NamedTuple):
    diagnosis: Diagnosis
    try_by_sample: bool
    """A comparison by sample would tell more, if the two sides have the same model."""
    obstacle: str
    """What keeps the diagnosis from standing, if anything."""
    recomputes: dict[str, int]
    """For each side that recomputes a dropout in its backward pass, the first step that does."""


class ByOp:
    def __init__(self, runs: AlignRuns, folder: Path, plan: AlignPlan, kind: Kind) -> None:
        self.notes: list[str] = []
        self._runs, self._folder, self._plan, self._kind = runs, folder, plan, kind
        self._attempts = 0
        self._chosen: Attempt | None = None

    def _attempt(self, purpose: str, plan: AlignPlan) -> Attempt:
        self._attempts += 1
        return self._runs.attempt(purpose, plan)

    def _batches(self, attempt: Attempt) -> tuple[data.Pairs, Arrays, Arrays]:
        return attempt.outcome.batches, Arrays(attempt.batches), self._runs.step_files.batches("ref")

    def _best(self) -> Attempt:
        """The run of the port that agreed for longest."""

        def better(other: Attempt) -> bool:
            return other.failure is None and ambiguities.progress(other.outcome) > ambiguities.progress(best.outcome)

        best = self._attempt("the port", self._plan)
        if best.outcome.misses and data.differ(*self._batches(best)):
            fed = self._attempt("the port, on the reference's batches", replace(self._plan, feed=True))
            best = fed if better(fed) else best
        tried: set[str] = set()
        while others := list(ambiguities.alternatives(best.outcome, best.plan.choices, tried)):
            for choices in others[: max(0, _MOST_ATTEMPTS - self._attempts)]:
                other = self._attempt(
                    "the port, with like weights paired otherwise", replace(best.plan, choices=choices)
                )
                if better(other):
                    best = other
                    if not ambiguities.in_doubt(best.outcome, set(choices)):
                        break
        if best.plan.feed and (constants := data.constants(*self._batches(best))):
            plan = replace(best.plan, unfed=[batches.label(each) for each in constants])
            return self._attempt("the port, with its own constants", plan)
        return best

    def _save(self, outcome: Outcome) -> None:
        losses = tuple(outcome.ref_losses), tuple(outcome.losses)
        save(Alignment(tuple(outcome.measures.values()), *losses, outcome.pairs), self._folder)

    def _check_mapping(self, outcome: Outcome) -> None:
        names = [each.name for each in (*outcome.step.weights.values(), *outcome.step.idle)] if outcome.step else []
        for name in self._plan.mapping if names else ():
            if name not in names:
                raise mappings.unknown(name, "port", names)

    def _diverged(self, outcome: Outcome, cause: PortCause, step: int, measures: list[Measure]) -> Diagnosis:
        what = "the batch" if cause.stage is Stage.DATA else blame.subject(measures[0]) if measures else "the model"
        tensors = tuple(dict.fromkeys(miss.measure.name for miss in outcome.misses if miss.weight is not None))
        return Diagnosis(
            Verdict.DIVERGED,
            f"diverged at step {step}: {what} differs",
            max(outcome.steps, step + 1),
            first_step=step,
            tensors=() if cause.stage is Stage.DATA or "loss" in (each.what for each in measures) else tensors,
            findings=(blame.finding(cause, step, measures, self._kind),),
        )

    def _aligned(self, attempt: Attempt) -> Diagnosis:
        runs, outcome, steps = self._runs, attempt.outcome, attempt.outcome.steps
        if steps == self._plan.steps or outcome.went_on:
            runs.finish()
        if failure := runs.ref_failure():
            return verdicts.inconclusive(f"the two agree for {counted(steps, 'step')}, but {failure}", steps)
        if not any(each.what == "gradient" and each.scale for each in outcome.measures.values()):
            return verdicts.inconclusive("the reference's gradients are all zero, so no training was compared.", steps)
        if outcome.first is not None and (cause := _other_dropout(*outcome.first)):
            return self._diverged(outcome, cause, 0, [])
        noise = max((share for (what, _), share in runs.twin.noise.items() if what == "output"), default=0.0)
        evaluated = evaluations.compare(attempt.calls, Tape(runs.step_files.calls("ref")), noise)
        if evaluated.cause is not None:
            return self._diverged(outcome, evaluated.cause, evaluated.step, evaluated.measures)
        if evaluated.doubt is not None:
            return verdicts.inconclusive(f"the two agree for {counted(steps, 'step')}, but {evaluated.doubt}.", steps)
        ref_steps = runs.step_files.steps()
        if outcome.went_on or ref_steps > steps:
            shorter, longer = ("reference", "port") if outcome.went_on else ("port", "reference")
            self.notes.append(f"The {shorter} ends after {counted(steps, 'step')}, and the {longer} goes on.")
        nearest = max((each for each in outcome.measures.values() if each.what != "output"), key=lambda m: m.excess)
        complete = runs.both_finished()
        reach = f"{'all' if complete else 'the first'} {counted(steps, 'step')}"
        summary = (
            f"aligned: the port follows the reference over {reach}, "
            f"in loss, gradients, statistics and updates.\n{counted(len(outcome.pairs), 'tensor')} paired. Nearest to "
            f"its tolerance came {blame.subject(nearest)}, at {nearest.excess:.0%} of it.\n"
            "Made equal: the initial weights, each step's results once they had been compared, the order of shuffling, "
            "random tensors, and dropout masks (their rates and kinds were compared)."
        )
        diagnosis = Diagnosis(Verdict.ALIGNED, summary, steps, complete, evaluations=evaluated.calls)
        return verdicts.passing(diagnosis, filter(None, (runs.ref_run(), attempt.run)))

    def diagnose(self) -> ByOpResult:
        try:
            diagnosis = self._diagnose()
        except SamerunError as error:
            diagnosis = verdicts.inconclusive(str(error))
        diagnosis, files = replace(diagnosis, notes=tuple(self.notes)), self._runs.step_files
        if files.several_processes.exists():
            return ByOpResult(diagnosis, True, "one side runs on several processes", {})
        if self._chosen is None or self._chosen.outcome.first is None:
            return ByOpResult(diagnosis, not files.steps(), "", {})
        own, ref = self._chosen.outcome.first
        same_framework, shapes = own.framework == ref.framework, (_batch_shape(own), _batch_shape(ref))
        if diagnosis.verdict is not Verdict.ALIGNED:
            is_split = own.passes != ref.passes and own.passes * shapes[0][0] == ref.passes * shapes[1][0]
            obstacle = "the two divide the batch into other micro-batches" if is_split else ""
            return ByOpResult(
                diagnosis, same_framework and (own.passes, shapes[0]) != (ref.passes, shapes[1]), obstacle, {}
            )
        sides = {"port": SideStep(self._chosen.calls, 0), "ref": SideStep(Tape(files.calls("ref")), 0)}
        compiled = [side.compiles for side in sides.values()]
        obstacle = (
            "one side is compiled, and its ops can be seen only in an eager run" if compiled.count(True) == 1 else ""
        )
        recomputes = {name: 0 for name, side in sides.items() if any(each.recomputed_dropout for each in side.ranks)}
        return ByOpResult(diagnosis, same_framework and any(compiled), obstacle, recomputes)

    def _diagnose(self) -> Diagnosis:
        runs = self._runs
        runs.start()
        runs.measure_rounding()
        if runs.twin_failure and not runs.twin.steps:
            return verdicts.inconclusive(runs.twin_failure)
        best = self._chosen = self._best()
        outcome = best.outcome
        self._check_mapping(outcome)
        if best.failure or outcome.step is None:
            agreed = f"the two agree for {counted(outcome.steps, 'step')}, but " if outcome.steps else ""
            reason = best.failure or runs.ref_failure() or "the port took no step."
            return verdicts.inconclusive(agreed + reason, outcome.steps)
        self._save(outcome)
        if outcome.non_finite is not None:
            reason = f"the reference's loss or gradients are NaN or infinite at step {outcome.non_finite}"
            return verdicts.inconclusive(f"{reason}. Fix that first: samerun watch finds the op.", outcome.steps)
        if mismatch := structure.other_architecture(StepGraphs(outcome)):
            return verdicts.inconclusive(mismatch)
        if outcome.misses and runs.twin.noise.get(("loss", 0), 0.0) > _UNREPEATABLE:
            return verdicts.inconclusive(
                "the reference does not follow itself, even from the same weights and seeds. Run samerun check on it."
            )
        self.notes += notes.about(outcome)
        if best.plan.feed:
            judged = data.judge(*self._batches(best))
            if isinstance(judged, data.BatchDifference):
                return self._diverged(outcome, _in_data(judged), judged.batch.step, [judged.measure()])
            if judged.samples:
                self.notes.append(judged.note())
        if explained := _explain(outcome):
            return self._diverged(outcome, explained[0], outcome.step.index, explained[1])
        if unpaired := [*outcome.unpaired.values(), *outcome.ref_unpaired.values()]:
            return verdicts.inconclusive(f"{blame.listed([each.name for each in unpaired])} could not be paired.")
        return self._aligned(best)
