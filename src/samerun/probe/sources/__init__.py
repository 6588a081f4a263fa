"""Install the sources that the plan pins, or has to see."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType

from samerun import causes
from samerun.callsite import Site
from samerun.causes.base import Pinned
from samerun.frameworks import position
from samerun.frameworks.protocols import Framework
from samerun.probe import imports
from samerun.probe.lineage import Lineage
from samerun.probe.lines import Entering, Leaving, LineWatcher
from samerun.probe.session import Session
from samerun.probe.sources import pauses, readings
from samerun.probe.sources.seeds import Seeds
from samerun.record.plan import Source


class _Context:
    """The probe's side of `causes.context.Context`."""

    def __init__(self, session: Session, lines: LineWatcher, lineage: Lineage) -> None:
        self.plan, self.created, self.seeds = session.plan, session.created, Seeds(session.plan, lineage)
        self.sight, self.after_import = session.sight, imports.after_import
        self._lines, self._lineage = lines, lineage
        self._for_frameworks: list[Callable[[Framework], None]] = []

    @property
    def forked(self) -> bool:
        return self._lineage.forked

    def with_framework(self, action: Callable[[Framework], None]) -> None:
        self._for_frameworks.append(action)

    def before_line(self, action: Entering) -> None:
        self._lines.entering.append(action)

    def after_line(self, action: Leaving) -> None:
        def unrecorded(site: Site | None, frame: FrameType) -> None:
            with position.flagged("inside_probe"):
                action(site, frame)

        self._lines.leaving.append(unrecorded)

    def attach(self, framework: Framework) -> None:
        for action in self._for_frameworks:
            action(framework)


def install(session: Session, lines: LineWatcher) -> Callable[[Framework], None]:
    """Apply the plan to Python itself. The result applies it to a framework, once that is imported."""
    plan = session.plan
    if plan.pauses:
        pauses.install(imports.after_import)
    if not plan.pins:
        return lambda _: None
    lineage = Lineage(session.folder)
    context = _Context(session, lines, lineage)
    wanted = {*plan.pins, *(causes.pinned(Pinned.IF_SIGHTED) if plan.experiment else ())}
    for definition in dict.fromkeys(causes.definition(source) for source in Source if source in wanted):
        definition.install(context)
    if plan.watching is not None:
        readings.install(session, lineage, plan.watching.first_run)
    return context.attach
