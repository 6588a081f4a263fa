"""Install the sources that the plan pins, or has to see."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from types import FrameType

import xxhash

from samerun import causes
from samerun.callsite import Site
from samerun.causes.base import Pinned
from samerun.frameworks.position import own_work
from samerun.frameworks.protocols import Framework
from samerun.probe import imports
from samerun.probe.core.lineage import Lineage
from samerun.probe.core.lines import Entering, Leaving, LineWatcher
from samerun.probe.session import Session
from samerun.probe.sources import pauses
from samerun.record.plan import GLOBAL_GENERATORS, Pins, Source
from samerun.record.watch import WatchPlan


class Seeds:
    """They stand in for entropy: equal from run to run, and different for every process, thread and request."""

    def __init__(self, pins: Pins, lineage: Lineage) -> None:
        self._pins, self._lineage = pins, lineage
        self._requests: Counter[tuple[object, ...]] = Counter()
        os.register_at_fork(after_in_child=self._requests.clear)

    def rewind_generators(self) -> None:
        """So that a global generator gets the seed that it would get first."""
        for key in [key for key in self._requests if Source(key[0]) in GLOBAL_GENERATORS]:
            del self._requests[key]

    def draw(self, source: Source, site: Site | None = None, purpose: str = "") -> int:
        """128 bits. In real training they do not depend on the line, so that editing the script keeps them."""
        pins = self._pins
        key = (source.value, tuple(site or ()) if pins.experiment else (), purpose, threading.current_thread().name)
        self._requests[key] += 1
        variant = pins.variant if pins.releases(source, site) else 0
        process = self._lineage.name
        return xxhash.xxh3_128_intdigest(ascii((pins.seed, process, key, self._requests[key], variant)).encode())

    def small(self, source: Source, site: Site | None = None, purpose: str = "") -> int:
        """A seed that every generator takes whole. Paddle reads 0 as no seed."""
        return self.draw(source, site, purpose) % (2**31 - 1) + 1


class _Context:
    """The probe's side of `causes.context.Context`."""

    def __init__(self, session: Session, lines: LineWatcher, lineage: Lineage) -> None:
        self.pins, self.created, self.seeds = session.plan.pins, session.created, Seeds(session.plan.pins, lineage)
        self.sight, self.after_import = session.sight, imports.after_import
        self.on_new_plan = session.on_new_plan
        self.on_new_plan.append(self.seeds.rewind_generators)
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
            with own_work():
                action(site, frame)

        self._lines.leaving.append(unrecorded)

    def attach(self, framework: Framework) -> None:
        for action in self._for_frameworks:
            action(framework)


def install(session: Session, lines: LineWatcher) -> Callable[[Framework], None]:
    """Apply the plan to Python itself. The result applies it to a framework, once that is imported."""
    pins, command = session.plan.pins, session.plan.command
    if pins.pauses:
        pauses.install(imports.after_import)
    if not pins.sources:
        return lambda _: None
    lineage = Lineage(session.folder)
    context = _Context(session, lines, lineage)
    wanted = {*pins.sources, *(causes.pinned(Pinned.IF_SIGHTED) if pins.experiment else ())}
    for definition in dict.fromkeys(causes.definition(source) for source in Source if source in wanted):
        definition.install(context)
    if isinstance(command, WatchPlan):
        from samerun.probe.watch import clock

        clock.install(session, lineage, command.first_run)
    return context.attach
