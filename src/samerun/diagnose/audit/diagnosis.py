"""Run a command once with all checks in it, and judge what they report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from samerun.callsite import at_place
from samerun.diagnose import verdicts
from samerun.diagnose.audit import accepting, ranks, workers
from samerun.diagnose.audit.accepting import Acceptance
from samerun.diagnose.lab.reruns import WHAT_IS_UNDONE, LabProgress, open_lab, remarks
from samerun.diagnose.quoting import quote
from samerun.findings import Diagnosis, Finding, Kind, Stage, Verdict
from samerun.record.audit import AuditPlan, Examined, Mistake, Subject
from samerun.record.outline import RunRole
from samerun.record.plan import Plan
from samerun.record.run import Ending, Run
from samerun.wording import counted, enumerated


def audit(
    command: Sequence[str],
    folder: Path,
    progress: LabProgress,
    *,
    steps: int | None,
    timeout: float | None,
    accepted: Sequence[Acceptance],
) -> Diagnosis:
    with open_lab(command, folder, progress, timeout) as lab:
        reach = "all steps" if steps is None else f"up to {counted(steps, 'step')}"
        progress.say(f"Auditing {reach} of one run. {WHAT_IS_UNDONE}")
        run = lab.trial("audit", Plan(AuditPlan(), limit=steps), role=RunRole.AUDITED)
    diagnosis = judge(run, accepted)
    notes = dict.fromkeys([*diagnosis.notes, *remarks(lab), *lab.workspace.notes])
    return dataclasses.replace(diagnosis, notes=tuple(notes), runs=lab.runs)


def _mistakes(run: Run) -> list[Mistake]:
    """One for each cause, whichever ranks have reported it."""
    shared_data = ranks.same_batches(run) or workers.same_samples(run) or workers.same_draws(run)
    found: dict[object, Mistake] = {}
    for each in sorted([*run.events(Mistake), *ranks.drift(run), *shared_data], key=lambda each: each.maybe_meant):
        found.setdefault((each.kind, each.site, each.fix), each)
    mistakes = list(found.values())
    if any(each.kind is Kind.SAMPLE_MIXING and not each.maybe_meant for each in mistakes):
        # A wrong reshape also brings later tokens to earlier positions.
        mistakes = [each for each in mistakes if (each.kind, each.stage) != (Kind.DATA_LEAK, Stage.FORWARD)]
    return sorted(mistakes, key=lambda each: each.step or 0)


def _finding(mistake: Mistake) -> Finding:
    evidence = "confirmed by an experiment on the model" if mistake.by_experiment else "measured in this run"
    return Finding(
        mistake.kind, mistake.message, mistake.fix, confirmed=True, evidence=evidence, step=mistake.step,
        stage=mistake.stage, module=mistake.module, **quote(mistake.site),
    )  # fmt: skip


def _label(mistake: Mistake) -> str:
    return mistake.kind.value + at_place(mistake.site)


def _coverage(run: Run) -> str:
    seen = {each.subject for each in run.events(Examined)}
    if ranks.has_several(run):
        seen.add(Subject.RANKS)
    examined = ["weights", "losses", *(each.value for each in Subject if each in seen)]
    lacking = [each.value for each in Subject if each not in seen]
    return f"Examined: {enumerated(examined)}." + (
        f"\nNot met, so not examined: {enumerated(lacking)}." if lacking else ""
    )


def _obstacle(run: Run) -> str | None:
    """Why the run cannot be called clean."""
    if reason := verdicts.flaw(run, "the command"):
        return reason
    if not run.step_count:
        return "the command took no step, so there was nothing to audit."
    steps = [step for stream in run.manifest.steps for step in run.steps(stream)]
    if (overflow := min((step.index for step in steps if not step.finite), default=None)) is not None:
        return f"by step {overflow} the loss or the weights are NaN or infinite. Find the cause with `samerun watch`."
    if all(step.skipped for step in steps):
        return "the gradient scaler skipped every update, so no training was seen."
    return None


def judge(run: Run, accepted: Sequence[Acceptance] = ()) -> Diagnosis:
    findings, notes, mistakes = [], verdicts.unwatched(run), _mistakes(run)
    for mistake in mistakes:
        if accepting.by_comment(mistake) or any(each.covers(mistake) for each in accepted):
            notes.append(f"Accepted: {_label(mistake)}.")
        elif mistake.maybe_meant:
            notes.append(f"This may be meant ({_label(mistake)}): {mistake.message} If it is not, {mistake.fix}.")
        else:
            findings.append(_finding(mistake))
    notes += [
        f"--accept {each.kind.value} matched nothing{f' at line {each.line}' if each.line else ''}."
        for each in accepted
        if not any(map(each.covers, mistakes))
    ]
    steps, complete, obstacle = run.step_count, run.ending is Ending.FINISHED, _obstacle(run)
    reach = f"{'all' if complete else 'the first'} {counted(steps, 'step')}"
    if findings:
        notes += [f"There may be more: {obstacle}"] if obstacle else []
        first = min((each.step for each in findings if each.step is not None), default=None)
        summary = f"faulty: {counted(len(findings), 'mistake')}, after examining {reach}"
        return Diagnosis(Verdict.FAULTY, summary, steps, complete, first, findings=tuple(findings), notes=tuple(notes))
    if obstacle:
        return dataclasses.replace(verdicts.inconclusive(obstacle, steps), notes=tuple(notes))
    summary = f"clean: no mistake was found in {reach}\n{_coverage(run)}"
    return verdicts.passing(Diagnosis(Verdict.CLEAN, summary, steps, complete, notes=tuple(notes)), [run])
