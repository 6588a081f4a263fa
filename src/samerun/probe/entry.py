"""Start the probe, before the first line of the user's script."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from samerun import __version__, frameworks
from samerun.frameworks.protocols import Framework
from samerun.patching import Function, replace
from samerun.probe import collector, files, imports, loads, sources, uploads
from samerun.probe.by_hand import HandSteps
from samerun.probe.lines import LineWatcher
from samerun.probe.recorder import Recorder
from samerun.probe.session import Session
from samerun.probe.tracing import Tracer
from samerun.probe.values import ValueTrace
from samerun.record.events import Entered, OpPinned, Problem, write_event
from samerun.record.plan import PLAN_VARIABLE, Plan
from samerun.record.porting.plan import Aligning

_OUR_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


def enter_without_pythonpath() -> None:
    """Called by `samerun.pth`, for commands that replace the PYTHONPATH that would have started the probe."""
    boot = os.path.join(os.path.dirname(__file__), "boot")
    if boot not in sys.path and os.path.isfile(os.environ[PLAN_VARIABLE]):
        enter()


@functools.cache
def enter() -> None:
    if any(word.startswith("from multiprocessing.resource_tracker") for word in sys.orig_argv):
        return
    path = Path(os.environ[PLAN_VARIABLE])
    text = path.read_text()
    uploads.install(json.loads(text))
    if (version := json.loads(text)["version"]) != __version__:
        problem = f"{sys.executable} has samerun {__version__}, and this is {version}. Install the same in both."
        write_event(path.parent, Problem(problem))
    elif sys.flags.ignore_environment:
        problem = f"{sys.executable} runs with -I or -E, which shuts out the probe and its pins. Drop that option."
        write_event(path.parent, Problem(problem))
    else:
        session = Session(Plan.from_json(text), path.parent)
        with session.guarded():
            _install(session)


def _without_our_frames(original: Function) -> Function:
    """A crash prints the traceback that it would have printed unrecorded."""

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        entry = traceback
        while entry is not None and entry.tb_next is not None:
            if entry.tb_next.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
                entry.tb_next = entry.tb_next.tb_next
            else:
                entry = entry.tb_next
        original(kind, error, traceback)

    return excepthook


def _side(session: Session, plan: Aligning, framework: Framework) -> Recorder:
    from samerun.probe.port import follower, leader  # they import numpy, which must wait for the script

    return (leader.Leader if plan.side == "ref" else follower.Follower)(session, plan, framework)


def _recorders(session: Session, lines: LineWatcher, guard: files.FileGuard | None) -> Callable[[Framework], Recorder]:
    plan = session.plan
    if plan.watching is not None:
        from samerun.probe.overflow import makers, retracer, watcher

        if plan.watching.first_run is None:
            return functools.partial(watcher.Watcher, session)
        return functools.partial(
            retracer.Retracer, makers.Makers(session, lines) if plan.watching.find_lines else None, session
        )
    if plan.aligning is not None:
        return functools.partial(_side, session, plan.aligning)
    if plan.guard and plan.resuming is None:
        from samerun.probe.guarding import Guarding

        return functools.partial(Guarding, session)
    if plan.resuming is None or guard is None:
        return functools.partial(Recorder, session)
    from samerun.probe.resume.rehearsal import Rehearsal, Stage

    return functools.partial(Rehearsal, Stage(session, plan.resuming, lines, guard))


def _install(session: Session) -> None:
    plan = session.plan
    session.report(Entered(os.getpid()))
    replace(sys, "excepthook", _without_our_frames)
    collector.install(plan)
    lines = LineWatcher()
    guard = files.install(session)
    pins = sources.install(session, lines)
    values = ValueTrace(session, lines) if plan.trace_values else None
    recorder_for = _recorders(session, lines, guard)

    def on_pin(op: str) -> None:
        session.report_once(OpPinned(op))

    def attach(name: str) -> None:
        framework = frameworks.load(name)
        recorder = recorder_for(framework)
        if plan.aligning is None:
            steps = HandSteps(recorder, framework)
            framework.hooks.install(steps)
            framework.passes.follow(steps)
        else:
            framework.hooks.install(recorder)
        framework.hooks.watch_optimizer_loads(functools.partial(loads.explain, session))
        if guard is not None:
            framework.hooks.guard_saves(guard.before_write)
        if values is not None:
            values.frameworks.append(framework)
        pins(framework)
        recorder.attach()
        if plan.trace_ops or plan.pinned_ops:
            tracer = Tracer(session, recorder.models, framework.state.rank) if plan.trace_ops else None
            framework.ops.intercept(tracer, plan.pinned_ops, on_pin)

    for name in frameworks.NAMES:
        imports.after_import(name, session.guard(functools.partial(attach, name)))
    lines.start()
