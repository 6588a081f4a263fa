"""The commands that work on an unchanged script: `check`, `audit`, `watch`, `align`, `diff` and `run`.

What launches a script is imported only after `system.require_probe`, so that `diff` works on Windows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from samerun import system
from samerun.diagnose import diff as diffing
from samerun.diagnose import verdicts
from samerun.diagnose.lab import folders
from samerun.diagnose.lab.commands import parse_command
from samerun.errors import SamerunError, explain
from samerun.findings import Diagnosis
from samerun.record.run import Run
from samerun.report import as_json, notebook, terminal

_SECONDS_TO_FIRST_RUN = 1


def leave_page(diagnosis: Diagnosis) -> Diagnosis:
    """Write the page into the diagnosis's folder, if it has one. The same result comes back, fit for a notebook."""
    if diagnosis.folder is not None:
        try:
            from samerun.api import reporting

            reporting.leave_page(diagnosis, Path(diagnosis.folder))
        except (SamerunError, OSError) as error:
            terminal.say(f"the page was not written: {explain(error)}")
        except (Exception, KeyboardInterrupt) as error:  # no fault in the drawing may cost the user a verdict
            terminal.say(f"the page was not written: {error!r}")
    return notebook.Diagnosis.of(diagnosis)


def _prepare_page() -> None:
    with contextlib.suppress(Exception):  # `leave_page` meets the same error, and reports it
        from samerun.report.page import rendering

        rendering.compile_templates()


def conclude(diagnose: Callable[[], Diagnosis], json_file: Path | None) -> Diagnosis:
    """Whatever goes wrong ends as `inconclusive`, on the terminal and in the JSON."""
    writable = False
    preparing = threading.Timer(_SECONDS_TO_FIRST_RUN, _prepare_page)  # this process then only waits for the runs
    preparing.start()
    try:
        if json_file is not None:
            as_json.require_replaceable(json_file)
            writable = True
        diagnosis = diagnose()
    except (SamerunError, OSError) as error:
        diagnosis = verdicts.inconclusive(explain(error))
    except KeyboardInterrupt:
        diagnosis = verdicts.inconclusive("interrupted.")
    finally:
        preparing.cancel()
    terminal.show(diagnosis)
    if json_file is not None and writable:
        try:
            as_json.write(as_json.fields(diagnosis), json_file)
        except (SamerunError, OSError) as error:
            terminal.say(f"{json_file} was not written: {explain(error)}")
            leave_page(diagnosis)
            diagnosis = verdicts.inconclusive(explain(error))
    return leave_page(diagnosis)


def _require(command: Sequence[str], name: str) -> None:
    if not command:
        raise SamerunError(f"no command was given. For example: samerun {name} -- python train.py")


def check(
    command: Sequence[str],
    *,
    steps: int | None = 200,
    runs: int = 2,
    timeout: float | None = None,
    resume_with: str | None = None,
    patch: Path | None = None,
    out: Path | None = None,
    json_file: Path | None = None,
) -> Diagnosis:
    """Tell whether a command repeats over `steps` steps (None: all of them), and if not, why.

    With `resume_with`, tell instead whether that command goes on from a checkpoint as if the run had never stopped.
    The edits that were shown to cure the findings go to the file `patch`.
    """

    def diagnose() -> Diagnosis:
        system.require_probe()
        from samerun.diagnose.check import diagnosis as checking
        from samerun.diagnose.check.fixes import patches
        from samerun.diagnose.resume import diagnosis as resuming

        _require(command, "check")
        resume = None if resume_with is None else parse_command(resume_with)
        if resume and runs != 2:
            raise SamerunError("--runs does not apply to --resume-with. Check that the command repeats first.")
        if patch is not None:
            if resume:
                raise SamerunError("--patch does not apply to --resume-with, whose fixes are given in words.")
            if json_file is not None and os.path.realpath(patch) == os.path.realpath(json_file):
                raise SamerunError(f"--patch and --json both name {patch}. Give each a file of its own.")
            patches.require_replaceable(patch)
        folder = folders.new_folder("check", out)
        with terminal.TerminalProgress() as progress:
            if resume:
                diagnosis = resuming.check(command, resume, folder, progress, steps=steps, timeout=timeout)
            else:
                diagnosis = checking.check(
                    command, folder, progress, steps=steps, runs=runs, timeout=timeout, patch=patch
                )
        return dataclasses.replace(diagnosis, folder=os.path.relpath(folder))

    return conclude(diagnose, json_file)


def audit(
    command: Sequence[str],
    *,
    steps: int | None = 200,
    timeout: float | None = None,
    accept: Sequence[str] = (),
    out: Path | None = None,
    json_file: Path | None = None,
) -> Diagnosis:
    """Find the silent mistakes in one run of a command. Each of `accept` is `KIND` or `KIND:FILE:LINE`."""

    def diagnose() -> Diagnosis:
        system.require_probe()
        from samerun.diagnose.audit import diagnosis as auditing
        from samerun.diagnose.audit.accepting import Acceptance

        _require(command, "audit")
        accepted = list(map(Acceptance.parse, accept))
        folder = folders.new_folder("audit", out)
        with terminal.TerminalProgress() as progress:
            diagnosis = auditing.audit(command, folder, progress, steps=steps, timeout=timeout, accepted=accepted)
        return dataclasses.replace(diagnosis, folder=os.path.relpath(folder))

    return conclude(diagnose, json_file)


def watch(
    command: Sequence[str],
    *,
    steps: int | None = None,
    stop: bool = False,
    resume_with: str | None = None,
    out: Path | None = None,
    json_file: Path | None = None,
) -> Diagnosis:
    """Run a command as real training, and if it overflows, find the op and line that made the harmful value.

    Where that takes a rerun, the command `resume_with` is run in its place, to start from the last checkpoint.
    """

    def diagnose() -> Diagnosis:
        system.require_probe()
        from samerun.diagnose.lab.files import workspace
        from samerun.diagnose.watch import diagnosis as watching

        _require(command, "watch")
        resume = None if resume_with is None else parse_command(resume_with)
        for note in workspace.recover():
            terminal.say(note)
        folder = folders.new_folder("watch", out)
        diagnosis = watching.watch(command, folder, terminal.TerminalProgress, steps=steps, stop=stop, resume=resume)
        return dataclasses.replace(diagnosis, folder=os.path.relpath(folder))

    return conclude(diagnose, json_file)


def align(
    ref: str,
    port: str,
    *,
    steps: int = 20,
    mapping: Path | None = None,
    timeout: float | None = None,
    out: Path | None = None,
    json_file: Path | None = None,
) -> Diagnosis:
    """Find where the training or inference of the command `port` first departs from `ref`, within `steps` steps.

    `mapping` is a YAML file that gives, for parameters of the port, the reference's.
    """

    def diagnose() -> Diagnosis:
        system.require_probe()
        from samerun.diagnose.align import diagnosis as aligning
        from samerun.diagnose.align import mapping_file

        commands = parse_command(ref, "--ref", "python ref.py"), parse_command(port, "--port", "python port.py")
        if steps < 1:
            raise SamerunError(f"--steps is {steps}, but at least one step must be compared.")
        given = {} if mapping is None else mapping_file.read(mapping)
        folder = folders.new_folder("align", out)
        with terminal.TerminalProgress() as progress:
            diagnosis = aligning.align(*commands, folder, progress, steps=steps, mapping=given, timeout=timeout)
        return dataclasses.replace(diagnosis, folder=os.path.relpath(folder))

    return conclude(diagnose, json_file)


def diff(first: Path, second: Path, *, json_file: Path | None = None) -> Diagnosis:
    """Compare the records in two folders."""
    return conclude(lambda: diffing.diff(Run.load(first), Run.load(second)), json_file)


def run(
    command: Sequence[str],
    *,
    pin: bool = False,
    pin_ops: Sequence[str] = (),
    seed: int = 0,
    guard: bool = False,
    out: Path | None = None,
) -> int:
    """Record a command at full length. Returns its exit status, negative for a signal, or 2 if it cannot start."""
    try:
        system.require_probe()
        from samerun.diagnose import run as running
        from samerun.diagnose.lab.files import workspace

        _require(command, "run")
        plan = running.plan_for(pin=pin, ops=pin_ops, seed=seed, guard=guard)
        if outer := running.enclosing_diagnosis():
            return running.pin_within(outer, command, plan).exit_status
        for note in workspace.recover():
            terminal.say(note)
        result = running.record(command, folders.new_folder("run", out), plan)
    except (SamerunError, OSError) as error:
        terminal.say(explain(error))
        return 2
    for line in result.lines:
        terminal.say(line)
    return result.exit_status
