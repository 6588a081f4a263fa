"""Run two sides that have the same model, or that only infer, and give the verdict."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from samerun.callsite import place
from samerun.diagnose import verdicts
from samerun.diagnose.align import blame
from samerun.diagnose.align.blame import PortCause, listed
from samerun.diagnose.align.by_sample import batches, explain, updates
from samerun.diagnose.align.by_sample.comparison import SINGLE, Noise, SideStep, StepComparison, steps_of
from samerun.diagnose.align.by_sample.evidence import Evidence, Lines, OtherDraws, OtherModel, Undecided, innermost
from samerun.diagnose.align.by_sample.runs import Recorded, SampleRuns
from samerun.diagnose.align.by_sample.scan import Parting, Scan
from samerun.findings import Diagnosis, Kind, Stage, Verdict
from samerun.record.align.by_sample import Line
from samerun.record.align.measures import Alignment, save
from samerun.record.run import Ending
from samerun.wording import counted

_NUDGE = 8 * SINGLE
_RETRIALS = 2
_DISPLACEMENT = 2.0**-5
"""Of the weights in a retrial: well above the rounding of any 16-bit type."""
_GROSS = 1e-2
"""In float32, a value that is off by this share is not worth a run that measures rounding."""
_TIPPED = 0.25
"""The same for a gradient, which jumps where a ReLU tips over: by one sample's share of a small batch."""
_DROPOUT_STEPS = 2
_MOST_SHARED_DRAWS = 4


def _may_be_rounding(parting: Parting, noise: Noise) -> bool:
    step, first = parting.step, parting.misses[0]
    if first.what in ("rate", "update") or math.isinf(first.error):
        return False
    if first.stage in (Stage.FORWARD, Stage.BACKWARD) and batches.differing(step):
        return False
    is_coarse, gross = step.epsilon > SINGLE, max(_GROSS, 16 * step.epsilon)
    if first.stage is not Stage.BACKWARD:
        return not noise.is_measured and (is_coarse or first.error < gross * first.scale)
    if step.unevenness > gross or abs((step.gradient_factor or 1) - 1) > gross:
        return False
    share = first.error / first.scale if first.what == "clipping" and first.scale else step.gradient_error
    return noise.retrials < _RETRIALS and share < _TIPPED + gross


def _shuffles_otherwise(step: StepComparison) -> bool:
    """One side shuffles for itself, and the other deals the samples out to more ranks."""
    fewer, more = sorted((step.own, step.ref), key=lambda side: len(side.ranks))
    pairing = batches.differing(step)
    if pairing is None or len(pairing.own) != len(pairing.ref) or pairing.repeats:
        return False
    deals = not more.first.lines.keys().isdisjoint((Line.RANK_SAMPLER, Line.RANDOM_SAMPLER))
    return len(fewer.ranks) < len(more.ranks) and deals and Line.RANDOM_SAMPLER in fewer.first.lines


def _share(drift: float) -> str:
    return f"{drift:.1e}" if drift < 1e-3 else f"{drift:.2%}"


def redrawn_mask(runs: SampleRuns, recomputes: dict[str, int], kind: Kind) -> Diagnosis | None:
    """Run each side that recomputes a dropout with its real masks, from the start to just after the step given."""
    for side, first in recomputes.items():
        recorded = runs.with_dropout(side, first + _DROPOUT_STEPS)
        if failure := recorded.failure("the run with dropout"):
            return verdicts.inconclusive(failure)
        ranks = (each for index in range(first + _DROPOUT_STEPS) for each in recorded.tape.read(index))
        if (step := next((each for each in ranks if each.redrawn_dropout is not None), None)) is not None:
            cause = PortCause(
                Stage.BACKWARD,
                f"When the {'reference' if side == 'ref' else side} recomputes this dropout in the backward pass, it "
                "draws another mask. So the gradients do not belong to the loss that was computed.",
                "restore the random generator for the recomputation: leave `preserve_rng_state` on",
                innermost(step.redrawn_dropout),
                None,
            )
            finding = replace(blame.finding(cause, step.index, [], kind), evidence="seen in a run with dropout on")
            summary = f"diverged at step {step.index}: a recomputed dropout mask differs"
            return Diagnosis(Verdict.DIVERGED, summary, step.index + 1, first_step=step.index, findings=(finding,))
    return None


class BySample:
    def __init__(self, runs: SampleRuns, folder: Path, *, same_script: bool) -> None:
        self._runs, self._folder, self._same_script = runs, folder, same_script
        self._kind = Kind.SPLIT_MISMATCH if same_script else Kind.PORT_MISMATCH
        self._noise = Noise()

    def _measure_rounding(self, ref: Recorded, epsilon: float) -> None:
        twin = self._runs.twin(max(_NUDGE, epsilon))
        if failure := twin.failure("the second run of the reference"):
            raise Undecided(failure)
        self._noise.is_measured = True
        for step in steps_of(twin.tape, ref.tape):
            self._noise.add(step)
            outputs = (each.error / each.scale for each in step.readings if each.what == "evaluation" and each.scale)
            if max(step.gradient_error, *outputs, 0.0) > 2 * _TIPPED:
                raise Undecided(
                    "the reference does not follow itself: moving its weights by the size of rounding changes its "
                    "results by over a half. Run samerun check on it."
                )

    def _scan(self) -> Scan:
        """Run both sides, and measure the rounding if that may be all that sets them apart."""
        ref, self._noise = self._runs.reference(), Noise()
        if not SideStep(ref.tape, 0):
            raise Undecided(ref.idle("the reference"))
        port = self._runs.port()
        while True:
            scan = Scan(port, ref, self._noise, same_script=self._same_script)
            if scan.parting is None or not scan.parting.misses or not _may_be_rounding(scan.parting, self._noise):
                break
            if not self._noise.is_measured:
                self._measure_rounding(ref, scan.parting.step.epsilon)
                continue
            own, displaced = self._runs.displaced(-_DISPLACEMENT if self._noise.retrials else _DISPLACEMENT)
            self._noise.add_retrial(steps_of(own.tape, displaced.tape))
        if scan.measures:
            ref_losses, losses = (tuple(each[side] for each in scan.losses) for side in (0, 1))
            save(Alignment(tuple(scan.measures.values()), ref_losses, losses, {}), self._folder)
        return scan

    def _diverged(self, scan: Scan, parting: Parting) -> Diagnosis:
        step, misses = parting.step, parting.misses
        evidence = Evidence(step, self._runs, same_script=self._same_script)
        cause = parting.cause or explain.cause(evidence, self._noise, misses)
        alike = [each for each in misses if each.what == misses[0].what]
        worst = [max(alike, key=lambda each: each.excess)] if alike else []
        # What is evaluated, kept or saved between two updates is a result of the first.
        is_result = cause.stage in (Stage.EVALUATION, Stage.SAVE) or any(
            each.what in ("state", "evaluation") for each in worst
        )
        blamed_step = max(step.index - 1, 0) if is_result else step.index
        index = blamed_step if step.trains else None
        what = (
            "the batch"
            if cause.stage is Stage.DATA
            else blame.subject(worst[0])
            if worst
            else f"the {cause.stage.value}"
        )
        finding = blame.finding(cause, index, worst, self._kind)
        return Diagnosis(
            Verdict.DIVERGED,
            f"diverged{'' if index is None else f' at step {index}'}: {what} differs",
            0 if index is None else max(scan.steps, index + 1),
            first_step=index,
            findings=(finding if worst else replace(finding, evidence="seen in the records of both runs"),),
            evaluations=scan.evaluations + sum(model.calls for model in step.evaluations),
        )

    def _made_equal(self, scan: Scan) -> str:
        made = []
        if copied := updates.copied_weights(SideStep(scan.port.tape, 0)):
            made.append(f"the initial values of {listed(copied, 3)}, which the port draws otherwise")
        if scan.steps:
            made.append("each step's gradients and weights, once they had been compared")
        if scan.recomputes:
            made.append("dropout masks (rates, kinds, modes and recomputed masks were compared apart)")
        elif scan.dropout:
            made.append("dropout masks (rates, kinds and modes were compared)")
        if self._runs.shuffle_seed is not None:
            made.append("the order of shuffling")
        if self._runs.shared_draws:
            made.append(f"the random numbers drawn at {listed(list(map(place, self._runs.shared_draws)))}")
        return f"Made equal: {'; '.join(made)}." if made else "Nothing was made equal."

    def _flaw(self, scan: Scan) -> str | None:
        """Why runs that have not parted are no pass."""
        agreed = f"the two agree for {counted(scan.steps, 'step')}, but " if scan.steps else ""
        if failure := scan.port.failure("the port") or scan.ref.failure("the reference"):
            return agreed + failure
        if scan.doubts:
            return f"{agreed}{scan.doubts[0]}."
        if self._runs.shared_draws and scan.samples_alike:
            return (
                f"the two draw other random numbers at {listed(list(map(place, self._runs.shared_draws)))}. Equal "
                "numbers make all samples of an update the same, which hides how they are weighted and mixed. Seed "
                "each draw by the sample."
            )
        if scan.steps:
            return None if scan.trained else "the reference's gradients are all zero, so no training was compared."
        for name, side in (("the reference", scan.ref), ("the port", scan.port)):
            if not (first := SideStep(side.tape, 0)) or first.first.passes or not first.evaluation_calls:
                return side.idle(name)
        return None if scan.evaluations else "the two have no sample in common. Give both the same samples."

    def _aligned(self, scan: Scan) -> Diagnosis:
        if flaw := self._flaw(scan):
            return verdicts.inconclusive(flaw, scan.steps)
        first = StepComparison(scan.port.tape, scan.ref.tape, 0)
        if cause := updates.not_drawn(Lines(first, same_script=self._same_script), self._runs):
            return self._diverged(scan, Parting(first, [], cause))
        if redrawn := redrawn_mask(self._runs, scan.recomputes, self._kind):
            return redrawn
        complete = scan.port.run.ending is scan.ref.run.ending is Ending.FINISHED
        reach = [f"{'all' if complete else 'the first'} {counted(scan.steps, 'step')}"] if scan.steps else []
        if scan.evaluations:
            reach.append(f"{counted(scan.evaluations, 'call')} of a model in evaluation")
        drift = "They agree bit for bit."
        if moved := [f"the {what} by {_share(share)}" for what, share in scan.drift.items() if share]:
            drift = (
                f"Rounding{' to lower precision' if scan.epsilon > SINGLE else ''} moves {' and '.join(moved)} at most."
            )
        summary = (
            f"aligned: the port follows the reference over {' and '.join(reach)}, sample by sample.\n"
            f"{drift}\n{self._made_equal(scan)}"
        )
        diagnosis = Diagnosis(Verdict.ALIGNED, summary, scan.steps, complete, evaluations=scan.evaluations)
        return verdicts.passing(diagnosis, (scan.ref.run, scan.port.run))

    def _verdict(self, scan: Scan) -> Diagnosis:
        diagnosis = self._aligned(scan) if scan.parting is None else self._diverged(scan, scan.parting)
        return replace(diagnosis, notes=tuple(dict.fromkeys(scan.notes)))

    def _conclude(self) -> Diagnosis:
        runs, scan = self._runs, self._scan()
        diagnosis = self._verdict(scan)
        if scan.parting is None or runs.shuffle_seed is not None or not _shuffles_otherwise(step := scan.parting.step):
            return diagnosis
        runs.shuffle_seed = step.own.first.shuffle_seed or step.ref.first.shuffle_seed or 0
        scan = self._scan()
        if scan.parting is not None and scan.parting.step.index <= step.index and batches.differing(scan.parting.step):
            return diagnosis  # the order was not all
        return self._verdict(scan)

    def diagnose(self) -> Diagnosis:
        """Raises `OtherModel` if the sides train models whose weights cannot be paired by name."""
        shared = self._runs.shared_draws
        try:
            return self._conclude()
        except OtherModel:
            raise
        except OtherDraws as error:
            if error.site is None or error.site in shared or len(shared) == _MOST_SHARED_DRAWS:
                return verdicts.inconclusive(str(error))
            shared.append(error.site)
        except Undecided as error:
            return verdicts.inconclusive(str(error))
        return self.diagnose()
