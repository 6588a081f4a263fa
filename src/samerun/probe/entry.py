"""Start the probe, before the first line of the user's script."""

from __future__ import annotations

import functools
import itertools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from types import TracebackType

from samerun import __version__, frameworks
from samerun.frameworks import check
from samerun.frameworks.watch_replay import RELAY_NAME
from samerun.patching import Function, replace
from samerun.probe import collector, commands, files, imports, sources, uploads
from samerun.probe.check.ops import PinnedOps, RememberedResults, Tracer
from samerun.probe.check.values import ValueTrace
from samerun.probe.core import lineage
from samerun.probe.core.lines import LineWatcher
from samerun.probe.core.tracker import Tracker
from samerun.probe.session import Session
from samerun.record.events import Entered, NotFollowed, Problem, write_event
from samerun.record.plan import PLAN_VARIABLE, CheckPlan, Plan
from samerun.record.supervision import PRELOADER_VARIABLE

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
        _stay_out(path.parent, problem)
    elif sys.flags.ignore_environment:
        problem = f"{sys.executable} runs with -I or -E, which shuts out the probe and its pins. Drop that option."
        _stay_out(path.parent, problem)
    else:
        session = Session(Plan.from_json(text), path.parent)
        with session.guarded():
            _install(session)


def _stay_out(folder: Path, problem: str) -> None:
    """A tool that the script starts needs no probe. A process that uses a framework may make results."""
    write_event(folder, Problem(problem))
    for name in frameworks.NAMES:
        gap = NotFollowed(f"a process that imports {name}: {problem}", None)
        imports.after_import(name, functools.partial(write_event, folder, gap))


def _last_added_frame(entry: TracebackType) -> TracebackType | None:
    """If samerun has added this frame to the stack, the last of those that go with it."""
    code, following = entry.tb_frame.f_code, entry.tb_next
    if code.co_filename.startswith(_OUR_FOLDER) or code.co_name == RELAY_NAME:
        return entry
    # A function of torch hands its call to a mode, which calls the function anew.
    if following is not None and following.tb_frame.f_code.co_name == "handle_torch_function" and following.tb_next:
        return following if following.tb_next.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER) else None
    return None


def _without_our_frames(original: Function) -> Function:
    """A crash prints the traceback that it would have printed unrecorded."""

    def excepthook(kind: type[BaseException], error: BaseException, first: TracebackType | None) -> None:
        entry = first
        while entry is not None and entry.tb_next is not None:
            if (last := _last_added_frame(entry.tb_next)) is not None:
                entry.tb_next = last.tb_next
            else:
                entry = entry.tb_next
        original(kind, error, first)

    return excepthook


def _at_callers_line(original: Function) -> Function:
    """A warning that is meant for a function's caller names that caller, and not our wrapper between the two."""

    def show(message: warnings.WarningMessage) -> None:
        if message.filename.startswith(_OUR_FOLDER):
            lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
            outwards = itertools.dropwhile((message.filename, message.lineno).__ne__, lines)
            callers = (line for line in outwards if not line[0].startswith(_OUR_FOLDER))
            message.filename, message.lineno = next(callers, (message.filename, message.lineno))
        original(message)

    return show


def _install(session: Session) -> None:
    """What must be in place before the first import. It is the same for all experiments that share a preloader."""
    replace(sys, "excepthook", _without_our_frames)
    replace(warnings, "_showwarnmsg", _at_callers_line)  # the public `showwarning` is the script's to replace
    collector.install(session)
    lines = LineWatcher()
    session.on_new_plan.append(lines.reset)
    guard = files.install(session)
    pins = sources.install(session, lines)
    add_listeners = commands.choose(session, lines, guard)
    trackers: dict[str, Tracker] = {}

    def attach(name: str) -> None:
        framework = frameworks.load(name)
        tracker = trackers[name] = Tracker(session, framework)
        tracker.install()  # before the pins, which import torch's compiler: it notes what `Module.__call__` is
        if session.plan.is_rerun:
            framework.hooks.prevent_hangs(tracker)
        if guard is not None:
            tracker.before_write = guard.before_write
        pins(framework)
        add_listeners(tracker)

    for name in frameworks.NAMES:
        imports.after_import(name, session.guard(functools.partial(attach, name)))
    if orders := os.environ.pop(PRELOADER_VARIABLE, None):
        from samerun.probe.preload import forks

        forks.install(session, int(orders), functools.partial(_begin, session, lines, trackers))
        lines.start()
    else:
        _begin(session, lines, trackers)


def _begin(session: Session, lines: LineWatcher, trackers: dict[str, Tracker]) -> None:
    """What this one run does besides."""
    plan = session.plan
    session.report(Entered(os.getpid(), lineage.numbers_from_environment()))
    session.end_with_run()
    tracing = plan.command if isinstance(plan.command, CheckPlan) else CheckPlan()
    if tracing.edited:
        from samerun.probe.check import edited

        edited.install(session, tracing.edited)
    values = ValueTrace(session, tracing, lines) if tracing.trace_values else None

    def trace(name: str) -> None:
        tracker = trackers[name]
        if values is not None:
            values.frameworks.append(tracker.framework)
        if tracing.trace_ops or plan.pins.ops or plan.pins.switched_ops or plan.pins.remembered_ops:
            tracer = Tracer(tracker, tracing) if tracing.trace_ops else None
            check.adapter(name).intercept(tracer, PinnedOps(session), RememberedResults(tracker))

    for name in frameworks.NAMES:
        imports.after_import(name, session.guard(functools.partial(trace, name)))
    lines.start()
