"""When runs that did not differ may be called identical, and why a run gives no conclusion."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Iterable, Sequence

from samerun.callsite import at_place, place
from samerun.diagnose.compare import Difference, RunComparison
from samerun.diagnose.compare_results import ResultComparison
from samerun.findings import Diagnosis, Verdict
from samerun.record.events import Entered, Landmark, NotFollowed, Passed, Problem, Training
from samerun.record.run import Ending, Run
from samerun.wording import counted, enumerated

_OUTPUT_LINES = 45
"""Enough to reach past the summary that torchrun prints after the real error."""


def last_output(run: Run) -> str:
    # A progress bar redraws its line after a carriage return.
    lines = [line.rstrip().rpartition("\r")[2] for line in run.output.split("\n") if line.strip()]
    return "".join(["\nIts last output:", *(f"\n  {line[:400]}" for line in lines[-_OUTPUT_LINES:])]) if lines else ""


def unwatched(run: Run) -> list[str]:
    """Notes on the processes that the probe could not enter, beside one that it did."""
    problems = run.events(Problem) if not run.is_empty and run.ending is not Ending.BROKEN else ()
    return list(dict.fromkeys(f"Not every process was watched: {each.message}" for each in problems))


def _exit(status: int | None) -> str:
    if status is None:
        return "went on although one of its trainings had crashed or been killed, and was stopped"
    if -status in list(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}" if status else "exited with status 0, but its training crashed or was killed"


def flaw(run: Run, name: str) -> str | None:
    """Why this run cannot support a verdict of identical."""
    problems = list(dict.fromkeys(problem.message for problem in run.events(Problem)))
    steps = counted(run.step_count, "step")
    if run.ending is Ending.BROKEN:
        guess = "The disk may be full, or the command may have deleted the record, as `git clean -x` does."
        cause = problems[0] if problems else guess
        return f"{name} could not be recorded to its end. {cause}{last_output(run)}"
    if run.ending is Ending.FAILED:
        return f"{name} {_exit(run.manifest.exit_status)} after {steps}.{last_output(run)}"
    if run.ending is Ending.TIMED_OUT:
        advice = f"Give a --timeout above {run.manifest.seconds:.0f}"
        advice += f", or --steps {run.step_count // 2}." if run.step_count > 1 else "."
        return f"{name} timed out after {run.manifest.seconds:.0f} s and {steps}. {advice}{last_output(run)}"
    if run.ending is Ending.UNFINISHED:
        return f"{name} has no end: it is still running, or was killed after {steps}."
    if not run.is_empty:
        return None
    if problems:
        return f"the probe could not enter the command's Python. {problems[0]}"
    if not run.events(Entered):
        return (
            "the probe did not start in any process of the command. It needs a Python with samerun installed, "
            "started without -S, -I or -E, with the environment passed on, and with this folder at the same path."
        )
    return (
        f"{name} took no step and made no evaluation: no model of torch or Paddle was updated or called. Not seen are "
        "Paddle's static programs, calls within a compiled function, and in `align` updates by hand."
        f"{last_output(run)}"
    )


def inconclusive(reason: str, steps: int = 0) -> Diagnosis:
    return Diagnosis(Verdict.INCONCLUSIVE, f"inconclusive: {reason}", steps)


def _unseen_ranks(run: Run) -> list[NotFollowed]:
    """A rank leaves no trace if it is started without the environment, as by ssh, or does not see the folder."""
    trainings, entered = run.events(Training), run.events(Entered)
    size = max((event.world_size for event in trainings), default=1)
    # The ranks that a script spawns start without numbers, and not all of them need to train.
    if size == 1 or (len(entered) > size and any(event.worker for event in trainings)):
        return []
    seen = {next(iter(event.numbers.values()), None) for event in entered}
    streams = {*run.manifest.steps, *run.result_streams}
    unseen = [rank for rank in range(size) if rank not in seen and (f"rank{rank}" if rank else "main") not in streams]
    if not unseen:
        return []
    needs = "Every rank needs samerun, the command's environment variables, and this folder at the same path"
    return [NotFollowed(f"{len(unseen)} of the {size} ranks, such as rank {unseen[0]}. {needs}", None)]


def passing(diagnosis: Diagnosis, runs: Iterable[Run]) -> Diagnosis:
    """Every pass of every command goes through here. It stands only if the probe followed all that it met."""
    gaps = {gap.what: gap for run in runs for gap in (*run.events(NotFollowed), *_unseen_ranks(run))}
    if not gaps:
        return diagnosis
    reasons = [
        (f"at {place(gap.site)}, " if gap.site else "") + f"samerun could not follow {gap.what.removesuffix('.')}."
        for gap in gaps.values()
    ]
    summary = f"inconclusive: nothing was wrong in what was seen, but {' Also, '.join(reasons)}"
    return dataclasses.replace(diagnosis, verdict=Verdict.INCONCLUSIVE, summary=summary)


def without_difference(runs: Sequence[tuple[str, Run]], comparison: RunComparison, more: str) -> Diagnosis:
    """The verdict on runs in which no difference was found. `more` says how to look further."""
    steps = comparison.steps
    for name, run in runs:
        if reason := flaw(run, name):
            agreed = f"the runs agree for {counted(steps, 'step')}, but " if steps else ""
            return inconclusive(agreed + reason, steps)
    if comparison.incomparable:
        return inconclusive(f"{comparison.incomparable} cannot be compared.")
    if steps == 0 and (not comparison.results.evaluations or any(run.step_count for _, run in runs)):
        return inconclusive("the runs have no step or evaluation in common.")
    if comparison.only_norms:
        reason = "the losses and gradient norms agree, but a record of `watch` holds nothing more"
        return inconclusive(f"{reason}. To compare runs bit for bit, record them with `samerun run`.", steps)
    if comparison.non_finite is not None:
        reason = f"by step {comparison.non_finite} the loss or the weights are NaN or infinite in every run"
        return inconclusive(f"{reason}, and such values agree whatever made them. Fix the overflow first.", steps)
    if comparison.all_skipped:
        return inconclusive("the gradient scaler skipped every update, so no training was compared.", steps)
    complete = all(run.ending is Ending.FINISHED for _, run in runs)
    what = f"{counted(len(runs), 'run')} agree bit for bit in {compared(comparison, complete=complete)}"
    summary = f"identical: {what}" if complete else f"identical so far: {what}. {_reach(runs[0][1], comparison)} {more}"
    notes = picture_notes(comparison)
    notes += [
        f"{name} holds only steps, so no evaluation or saved model was compared."
        for name, run in runs
        if not run.has_results
    ]
    passed = Diagnosis(Verdict.IDENTICAL, summary.strip(), steps, complete, notes=tuple(notes))
    return passing(dataclasses.replace(passed, evaluations=comparison.results.evaluations), (run for _, run in runs))


def results_compared(results: ResultComparison) -> list[str]:
    counts = (results.evaluations, "evaluation call"), (results.scores, "score"), (results.saves, "saved model")
    return [counted(count, noun) for count, noun in counts if count]


def compared(comparison: RunComparison, *, complete: bool) -> str:
    results = enumerated(results_compared(comparison.results))
    if not comparison.steps:
        return f"{results}; they take no training step"
    steps = f"{'all' if complete else 'the first'} {counted(comparison.steps, 'step')}"
    return f"batch, loss, gradients and weights, over {steps}" + (f", and in {results}" if results else "")


def _reach(run: Run, comparison: RunComparison) -> str:
    passed = {event.landmark for event in run.events(Passed) if event.steps < comparison.steps}
    epoch = "crossed the end of an epoch" if Landmark.EPOCH in passed else "crossed no end of an epoch that was seen"
    evaluation = "an evaluation" if Landmark.EVALUATION in passed else "no evaluation"
    return f"The runs were stopped there. They {epoch}, and made {evaluation}."


def picture_notes(comparison: RunComparison) -> list[str]:
    return [
        f"The sample that is drawn for a picture{at_place(site)} differs between the runs. "
        "The steps, the other evaluations, the reported scores and the saved models agree."
        for site in comparison.results.pictures
    ]


def diverged(comparison: RunComparison, difference: Difference, runs: Iterable[Run]) -> Diagnosis:
    """The verdict before any cause is known."""
    return Diagnosis(
        Verdict.DIVERGED,
        difference.describe(),
        comparison.steps,
        complete=all(run.ending is Ending.FINISHED for run in runs),
        first_step=difference.first_step,
        tensors=difference.tensors,
        evaluations=comparison.results.evaluations,
    )
