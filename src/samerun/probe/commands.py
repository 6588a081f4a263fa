"""Each command as a list of listeners, in the order in which they hear of an event."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from samerun.callsite import Site
from samerun.frameworks.predictors import Prediction, Predictors
from samerun.probe import imports
from samerun.probe.check.fingerprints import StepFingerprints
from samerun.probe.check.outlets import Outlets
from samerun.probe.check.results import ForcedEvaluationMode, ResultFingerprints
from samerun.probe.check.shared_weights import SharedWeights
from samerun.probe.core.events import Listener
from samerun.probe.core.lines import Leaving, LineWatcher
from samerun.probe.core.listeners import LiveOptimizers, StepLimit, WrongOptimizerLoads
from samerun.probe.core.tracker import Tracker
from samerun.probe.files import FileGuard
from samerun.probe.session import Session
from samerun.record.audit import AuditPlan
from samerun.record.plan import AlignBySamplePlan, AlignPlan, CheckPlan
from samerun.record.resume import ResumePlan
from samerun.record.watch import WatchPlan

# A command's own modules are imported only when it runs. Those of `align` import numpy, which must wait for the script.
if TYPE_CHECKING:
    from samerun.probe.resume.listeners import ProcessState
    from samerun.probe.watch.variables import VariableTrace


def choose(session: Session, lines: LineWatcher, files: FileGuard | None) -> Callable[[Tracker], None]:
    """Set up what the plan's command needs before the script starts. The result gives a tracker its listeners."""
    plan, outlets = session.plan.command, Outlets(session)
    if isinstance(plan, WatchPlan):
        from samerun.probe.watch.variables import VariableTrace

        follows_variables = plan.first_run is not None and plan.find_lines
        return functools.partial(_watch, plan, VariableTrace(session, lines) if follows_variables else None)
    if isinstance(plan, AuditPlan):
        return _audit
    if isinstance(plan, AlignPlan):
        return functools.partial(_align, plan)
    if isinstance(plan, AlignBySamplePlan):
        return _align_by_sample(session, plan, lines)
    if isinstance(plan, ResumePlan) and files is not None:
        from samerun.probe.resume.listeners import ProcessState

        return functools.partial(_resume, ProcessState(session, plan, lines, files), outlets)
    return functools.partial(_guard if session.plan.guard else _check, outlets)


def _recording(tracker: Tracker) -> list[Listener]:
    return [WrongOptimizerLoads(tracker.session), StepLimit(tracker), StepFingerprints(tracker)]


def _check(outlets: Outlets, tracker: Tracker) -> None:
    plan = tracker.session.plan.command
    # A step that differs ends the run as it is recorded, so shared weights must have been seen by then.
    listeners = [SharedWeights(tracker), *_recording(tracker), ResultFingerprints(tracker, outlets)]
    if isinstance(plan, CheckPlan) and plan.evaluation_mode_at is not None:
        listeners.append(ForcedEvaluationMode(tracker, plan.evaluation_mode_at))
    tracker.listen(listeners)


def _guard(outlets: Outlets, tracker: Tracker) -> None:
    from samerun.probe.guard import OptimizerGuards

    optimizers = LiveOptimizers(tracker.framework)
    # The guard comes first, so that the fingerprint covers the gradients as it has left them.
    tracker.listen(
        [optimizers, OptimizerGuards(tracker, optimizers), *_recording(tracker), ResultFingerprints(tracker, outlets)]
    )


def _resume(process: ProcessState, outlets: Outlets, tracker: Tracker) -> None:
    from samerun.probe.resume.listeners import Fetches, StepOpenings

    # The state and the batch are put back before they are fingerprinted.
    listeners = [StepOpenings(tracker, process), *_recording(tracker), ResultFingerprints(tracker, outlets)]
    if process.plan.capture or process.plan.donor:
        listeners.append(Fetches(process.generators))
    tracker.listen(listeners)


def _watch(plan: WatchPlan, variables: VariableTrace | None, tracker: Tracker) -> None:
    from samerun.frameworks import watch
    from samerun.probe.watch import evidence
    from samerun.probe.watch.faults import Faults
    from samerun.probe.watch.first_run import FirstRun
    from samerun.probe.watch.rerun import Rerun
    from samerun.probe.watch.response import Response
    from samerun.probe.watch.results import ResultScreen
    from samerun.probe.watch.rows import BatchAxis
    from samerun.probe.watch.screener import Screener
    from samerun.probe.watch.tape_recorder import TapeRecorder
    from samerun.probe.watch.trace import Trace
    from samerun.probe.watch.weights import WeightScreen

    framework, adapter = tracker.framework, watch.adapter(tracker.framework.name)
    optimizers, weights = LiveOptimizers(framework), WeightScreen(framework, adapter, tracker.models)

    def screening(response: Response) -> list[Listener]:
        faults = Faults(tracker, weights, response)
        screens = Screener(tracker, optimizers, faults), ResultScreen(tracker, faults)
        return [WrongOptimizerLoads(tracker.session), StepLimit(tracker), optimizers, *screens]

    evidence.keep_stack(tracker.session.folder)
    batch_axis = BatchAxis(tracker)
    if plan.first_run is None:
        recorder = TapeRecorder(tracker)
        first_run = FirstRun(tracker, plan, weights, recorder, batch_axis)
        tracker.listen([batch_axis, *screening(first_run), first_run, recorder])
        return
    if variables is not None:
        variables.adapters.append((framework.fingerprint.is_tensor, adapter))
    trace = Trace(tracker, weights, batch_axis, variables)
    rerun = Rerun(tracker, plan, weights, trace, variables)
    # Before `listen`, whose hooks hide some of Paddle's bindings.
    start_tracing = adapter.follow(trace.ran, batch_axis.declared)
    tracker.listen([batch_axis, *screening(rerun), trace, rerun])
    rerun.begin(start_tracing)


def _audit(tracker: Tracker) -> None:
    from samerun.frameworks.audit import AuditEvents
    from samerun.probe.audit.calls import Calls
    from samerun.probe.audit.checks import CHECKS
    from samerun.probe.audit.context import Audit

    calls = Calls(audit := Audit(tracker))
    checks = [check(audit, calls) for check in CHECKS]
    tracker.listen([*_recording(tracker), audit, calls, *checks], more_events=AuditEvents)
    audit.adapter.follow(audit.emit, tracker.after_import)


def _align(plan: AlignPlan, tracker: Tracker) -> None:
    from samerun.frameworks.align import Dropout
    from samerun.probe.align.by_sample.setup import Evaluations
    from samerun.probe.align.port import Port
    from samerun.probe.align.reference import Reference
    from samerun.probe.align.side import Side

    side = Side(tracker, plan, Reference if plan.side == "ref" else Port)
    evaluations = Evaluations(tracker, str(side.step_files.calls(plan.side)), side.dropped)
    side.adapter.follow(side)
    side.adapter.replace_dropout(Dropout(evaluations.dropped))
    side.adapter.shuffle_by(side.graph.draws.permutation)
    side.adapter.follow_calls(side.called_by_script, side.clipped)
    # The evaluations come after the side, which gives the port the reference's weights as a call begins.
    tracker.listen([*_recording(tracker), side, evaluations, evaluations.calls], by_hand=False)


def _align_by_sample(session: Session, plan: AlignBySamplePlan, lines: LineWatcher) -> Callable[[Tracker], None]:
    after_lines: list[Leaving] = []

    def line_ended(site: Site | None, frame: FrameType) -> None:
        for tell in after_lines:
            tell(site, frame)

    def predicted(prediction: Prediction) -> None:
        from samerun.probe.align.by_sample import setup

        setup.log_of(session, plan.tape).predicted(prediction)

    def listen(tracker: Tracker) -> None:
        from samerun.probe.align.by_sample import setup

        tracker.listen([*_recording(tracker), *setup.listeners(tracker, plan, lines, after_lines)], by_hand=False)

    if plan.traced_step is not None:
        lines.leaving.append(line_ended)
    Predictors(predicted, session.guarded).follow(imports.after_import)
    return listen
