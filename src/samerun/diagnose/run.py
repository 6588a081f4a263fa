"""`samerun run`: record the user's real training, pinned on request."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samerun import causes
from samerun.callsite import place
from samerun.diagnose import verdicts
from samerun.diagnose.lab import launch
from samerun.record import host
from samerun.record.events import NoCpuKernel, OpPinned, Problem, Sighting
from samerun.record.plan import PLAN_VARIABLE, Pins, Plan, RunPlan, Source
from samerun.record.run import Ending, Run
from samerun.record.supervision import process_name
from samerun.record.watch import GuardActed
from samerun.wording import counted

_PINS = {source: words for source in Source if (words := causes.definition(source).in_training)}
_LINES_SHOWN = 4
_GUARD_ACTIONS = {
    "skip": ("skipped {}", "update"),
    "clip": ("clipped {}", "update"),
    "roll back": ("rolled back {}", "time"),
}


@dataclass(frozen=True)
class Recording:
    exit_status: int
    """As `subprocess` gives it: negative for a signal."""
    lines: tuple[str, ...]
    """What to tell the user."""


def plan_for(*, pin: bool, ops: Sequence[str], seed: int, guard: bool = False) -> Plan:
    return Plan(RunPlan(), Pins(tuple(_PINS) if pin else (), tuple(ops), seed), guard=guard)


def record(command: Sequence[str], folder: Path, plan: Plan) -> Recording:
    pins = {"--pin": f"seed {plan.pins.seed}" if plan.pins.sources else "", "--pin-op": " ".join(plan.pins.ops)}
    pins["--guard"] = "on" if plan.guard else ""
    facts = host.facts() | {name: value for name, value in pins.items() if value}
    run = launch.Launch(command, folder, plan, facts).in_foreground()
    evaluations = f" and {counted(run.evaluation_count, 'evaluation call')}" if run.evaluation_count else ""
    lines = [f"recorded {counted(run.step_count, 'step')}{evaluations} in {os.path.relpath(folder)}"]
    if run.ending is not Ending.FAILED and (flaw := verdicts.flaw(run, "the command")):
        lines.append(flaw)
    return Recording(run.manifest.exit_status or 0, (*lines, *_pin_report(run, plan), *_guard_report(run, plan)))


def enclosing_diagnosis() -> Path | None:
    """The plan of the `samerun check` that started this process, if one did."""
    path = Path(os.environ.get(PLAN_VARIABLE, ""))
    return path if path.is_file() and Plan.from_json(path.read_text()).is_rerun else None


def pin_within(outer_file: Path, command: Sequence[str], plan: Plan) -> Recording:
    """For `samerun check -- samerun run --pin -- ...`: add the pins to the diagnosis, which does the recording."""
    outer = Plan.from_json(outer_file.read_text())
    theirs, ours = outer.pins, plan.pins
    pins = dataclasses.replace(
        theirs,
        sources=tuple(dict.fromkeys(theirs.sources + ours.sources)),
        ops=theirs.ops + ours.ops,
        seed=ours.seed if ours.sources else theirs.seed,
        # The diagnosis must not release a source that --pin holds.
        released=tuple(one for one in theirs.released if one.source not in ours.sources or one.source is Source.CLOCK),
        draws=tuple(one for one in theirs.draws if one.source not in ours.sources),
    )
    merged = dataclasses.replace(outer, pins=pins, guard=outer.guard or plan.guard)
    merged_file = outer_file.with_name(f"plan-{process_name()}.json")
    merged_file.write_text(merged.to_json())
    return Recording(launch.wait_in_foreground(command, launch.environment_for(merged, merged_file)), ())


def _guard_report(run: Run, plan: Plan) -> list[str]:
    events = run.events(GuardActed)
    if not plan.guard:
        return []
    steps: dict[str, set[int]] = {}  # ranks act alike, and count once
    for event in events:
        steps.setdefault(event.action, set()).add(event.step)
    done = [
        words.format(counted(len(steps[action]), noun)) + f" (first at step {min(steps[action])})"
        for action, (words, noun) in _GUARD_ACTIONS.items()
        if action in steps
    ]
    done += [f"gave up at step {min(steps['give up'])}"] if "give up" in steps else []
    gaps = list(dict.fromkeys(event.message for event in events if not event.action))
    if run.ending is Ending.BROKEN:
        gaps.append("the record is incomplete, so the guard's own lines on stderr are the only account of what it did")
    elif not (run.step_count or events):
        gaps.append("nothing was guarded: no update was seen")
    elif run.events(Problem):
        gaps.append("a process that the probe could not enter was not guarded")
    if done:
        return [f"the guard {', '.join(done)}", *gaps]
    return gaps or ["the guard never had to act, so it changed nothing"]


def _op_report(run: Run, pin: str) -> list[str]:
    if OpPinned(pin) not in run.events(OpPinned):
        return [f"not pinned: no op named {pin} ran. Use the name that `samerun check` gives."]
    stayed = [
        f"{event.op} has no CPU kernel, so it ran on its device, under the determinism switch"
        if event.switched
        else f"not pinned: {event.op} has neither a CPU kernel nor a deterministic form"
        for event in dict.fromkeys(run.events(NoCpuKernel))
        if event.pin == pin
    ]
    return stayed or [f"ran {pin} on one CPU thread"]


def _pin_report(run: Run, plan: Plan) -> list[str]:
    lines = [line for pin in plan.pins.ops for line in _op_report(run, pin)]
    if not plan.pins.sources or run.is_empty:
        return lines
    *held, last = dict.fromkeys(words.pinned for words in _PINS.values() if words.pinned)
    lines.append(f"pinned, with seed {plan.pins.seed}: {', '.join(held)}, and {last}")
    loose: dict[str, dict[str, None]] = {}
    for sighting in run.events(Sighting):
        if not sighting.pinned:
            form = _PINS[sighting.source].loose if sighting.source in _PINS else "{}"
            lines_of = loose.setdefault(form.format(sighting.what), {})
            lines_of.update({place(sighting.site): None} if sighting.site else {})
    for what, places in loose.items():
        more = ", and more" if len(places) > _LINES_SHOWN else ""
        where = f" ({', '.join(list(places)[:_LINES_SHOWN])}{more})" if places else ""
        lines.append(f"not pinned: {what}{where}")
    if loose:
        lines.append(
            "What is not pinned matters only if it reaches the training. `samerun check` tells whether it does."
        )
    return lines
