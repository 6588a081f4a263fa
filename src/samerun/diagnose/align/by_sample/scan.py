"""Go through the steps of two runs until they part, and keep what has agreed up to there."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from samerun.diagnose.align.blame import PortCause
from samerun.diagnose.align.by_sample import batches, forward, updates
from samerun.diagnose.align.by_sample.comparison import Noise, SideStep, StepComparison, steps_of
from samerun.diagnose.align.by_sample.evidence import Lines, Undecided
from samerun.diagnose.align.by_sample.outputs import ModelComparison
from samerun.diagnose.align.by_sample.runs import Recorded
from samerun.findings import Stage
from samerun.record.align.by_sample import Line
from samerun.record.align.measures import Measure
from samerun.record.run import Ending
from samerun.wording import counted


class Parting(NamedTuple):
    step: StepComparison
    misses: list[Measure]
    cause: PortCause | None = None
    """Given where it is plain without any measure."""


def uncompared(step: StepComparison, only_in_reference: Iterable[str]) -> list[str]:
    """Why the models that have no counterpart in this step's evaluations forbid a pass."""
    of_port = [
        f"the port's calls of {name} outside training have no counterpart in the reference. Give both the same "
        "samples, and call the same model, as a whole"
        for name in step.incomparable
    ]
    return of_port + [
        f"only the reference calls {name.rstrip('.') or 'its first model'} outside training, so what that adds to its "
        "results was not compared. Call the same models on both sides"
        for name in only_in_reference
    ]


def _trains_twice(side: SideStep) -> bool:
    ranks = [each.rank for each in side.processes if each.update is not None]
    return len(set(ranks)) < len(ranks)


class Scan:
    def __init__(self, port: Recorded, ref: Recorded, noise: Noise, *, same_script: bool) -> None:
        self.port, self.ref, self._noise, self._same_script = port, ref, noise, same_script
        self.steps = self.evaluations = 0
        self.measures: dict[tuple[str, str], Measure] = {}
        """Each at the step where it came nearest to its tolerance."""
        self.losses: list[tuple[float | None, float | None]] = []
        self.drift = {"gradient": 0.0, "outputs": 0.0}
        self.epsilon = 0.0
        self.trained = self.dropout = False
        self.samples_alike = False
        """In some update, a model got the same input for every sample."""
        self.recomputes: dict[str, int] = {}
        """For each side that recomputes a dropout, the first step that does."""
        self.notes: list[str] = []
        self.doubts: list[str] = []
        """What was met and could not be compared."""
        self._evaluating_alone: set[str] = set()
        self._trained_models: set[str] = set()
        self.parting = next(filter(None, map(self._step, steps_of(port.tape, ref.tape))), None)

    def _step(self, step: StepComparison) -> Parting | None:
        lines = Lines(step, same_script=self._same_script)
        if cause := self._before_measuring(step, lines):
            return Parting(step, [], cause)
        for measure in self._noise.measures(step):
            known = self.measures.get((measure.what, measure.name))
            if known is None or not measure.excess <= known.excess:
                self.measures[measure.what, measure.name] = measure
        if step.both_update:
            self.losses.append((step.ref.loss, step.own.loss))
        if misses := self._noise.misses(step):
            return Parting(step, misses)
        if cause := self._without_effect(step, lines) or self._other_length(step, lines):
            return Parting(step, [], cause)
        self._count(step)
        self._note_one_sided(step)
        for model in step.evaluations:
            self._note_unpaired(step, model)
        return None

    def _before_measuring(self, step: StepComparison, lines: Lines) -> PortCause | None:
        """A difference that the measures would miss or misname."""
        if _trains_twice(step.own) or _trains_twice(step.ref):
            raise Undecided("one of the commands starts several trainings. Give it only one.")
        if not step.index and (cause := updates.at_start(lines)):
            return cause
        if not step.both_update:
            return None
        if any(not any(each.rules or each.skipped for each in side.updates) for side in (step.own, step.ref)):
            raise Undecided(f"the gradients that the optimizer gets at step {step.index} cannot be seen.")
        if not step.ref.updates[0].skipped and not all(math.isfinite(each.ref) for each in step.gradients.values()):
            raise Undecided(
                f"the reference's gradients are NaN or infinite at step {step.index}. Fix that first: samerun watch "
                "finds the op."
            )
        for side, run in ((step.own, self.port.run), (step.ref, self.ref.run)):
            if len(side.updates) < len(side.ranks) and run.ending is Ending.FINISHED:
                message = "Only some of the ranks make this update."
                return PortCause(Stage.UPDATE, message, "give every rank as many batches", lines.line(Line.STEP), None)
        return updates.skipped(lines) or updates.other_weights(lines)

    def _without_effect(self, step: StepComparison, lines: Lines) -> PortCause | None:
        """A difference that has moved none of the values that both sides have."""
        has_failed = self.port.failure("the port") is not None
        for model in () if has_failed else step.evaluations:
            if batches.are_left_out(step, model):
                return batches.not_evaluated(lines, model)
        for model in () if step.own.compiles or step.ref.compiles else step.training:
            own, ref = model.pairing.own[0].call.call, model.pairing.ref[0].call.call
            if cause := forward.other_dropout(lines, own, ref, Stage.FORWARD):
                return cause
        return updates.other_settings(lines)

    def _other_length(self, step: StepComparison, lines: Lines) -> PortCause | None:
        if bool(step.own.updates) == bool(step.ref.updates):
            return None
        ended, recorded = (step.ref, self.ref) if step.own.updates else (step.own, self.port)
        shorter, longer = ("reference", "port") if step.own.updates else ("port", "reference")
        if recorded.run.ending is not Ending.FINISHED:
            return None
        if not step.index:
            raise Undecided(recorded.idle(f"the {shorter}"))
        if self._same_script or ended.first.passes:
            return updates.other_length(lines)
        self.notes.append(f"The {shorter} ends after {counted(step.index, 'step')}, and the {longer} goes on.")
        return None

    def _count(self, step: StepComparison) -> None:
        self.steps += step.both_update
        self.evaluations += sum(model.calls for model in step.evaluations)
        self.epsilon = max(self.epsilon, step.epsilon)
        self.dropout |= any(each.call.dropouts for each in step.own.training_calls)
        self.samples_alike |= any(model.pairing.are_all_alike for model in step.training)
        if step.both_update and not step.ref.updates[0].skipped:
            self.trained |= any(each.ref for each in step.gradients.values())
            if step.rate_undoes_gradient:
                self.notes.append("The port's gradient differs by a factor, and its learning rate undoes that factor.")
            else:
                self.drift["gradient"] = max(self.drift["gradient"], step.gradient_error)
        for each in self._noise.measures(step):
            if each.what in ("sample", "evaluation") and each.scale and each.excess <= 1:
                self.drift["outputs"] = max(self.drift["outputs"], each.error / each.scale)
        for name, side in (("port", step.own), ("ref", step.ref)):
            if any(each.recomputed_dropout for each in side.ranks):
                self.recomputes.setdefault(name, step.index)
        self._trained_models |= {each.call.model for each in step.own.training_calls}
        alone, trained = step.only_in_reference, self._trained_models
        if trained.intersection(alone) and trained.isdisjoint(each.call.model for each in step.own.evaluation_calls):
            # The port calls only a teacher, say, and does not evaluate after this step.
            self.notes.append("Some evaluations are made only by the reference, and were not compared.")
            alone = []
        self.doubts += uncompared(step, alone)

    def _note_one_sided(self, step: StepComparison) -> None:
        own, ref = (any(not each.call.learning for each in side.evaluation_calls) for side in (step.own, step.ref))
        if own == ref or step.own.cut_short or step.ref.cut_short:
            return
        name, other = ("port", step.ref) if own else ("reference", step.own)
        self.notes.append(f"Some evaluations are made only by the {name}, and were not compared.")
        self._evaluating_alone.add(name)
        if len(self._evaluating_alone) > 1:
            self.doubts.append(
                "they evaluate after different steps, so those evaluations cannot be compared. Let both evaluate "
                "after the same number of updates"
            )
        if other.compiles:
            self.doubts.append(
                "an evaluation may run within a compiled function, where its calls are not seen. Compile the model "
                "instead of the function that calls it"
            )

    def _note_unpaired(self, step: StepComparison, model: ModelComparison) -> None:
        pairing = model.pairing
        own, ref = len(pairing.own_only) - len(model.guessed), len(pairing.ref_only) - len(model.guessed)
        if own > 0 and ref > 0 and not (step.own.cut_short and step.ref.cut_short):
            self.doubts.append(
                f"the port evaluates {counted(own, 'sample')} that the reference does not, and the reference {ref} "
                "that the port does not. Give both the same samples"
            )
        elif own > 0 or ref > 0:
            self.notes.append("Some samples are evaluated by only one side, and were not compared.")
        if pairing.is_partial:
            name = pairing.own[0].call.call.model.rstrip(".")
            what = f"rows that the port gives to {name} in an evaluation" if name else "samples that the port evaluates"
            self.notes.append(f"Of the {len(pairing.own):,} {what}, {len(pairing.pairs):,} were compared.")
        if pairing.repeats and len(pairing.own) % len(pairing.ref):
            self.notes.append(
                "The port evaluates some samples twice, as when a sampler fills up the ranks. See that its metric "
                "counts them once."
            )
