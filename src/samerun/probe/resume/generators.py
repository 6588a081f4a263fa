"""Follow a script's random generators up to the opening of one step, or lead them there as another run went.

When a step opens, its batch has already been drawn, so it is too late to restore a generator. The first run therefore
notes each generator's state before each moment at which it draws. A moment is a line, the start of a pass over a
loader, or the fetch of certain samples. The second run is given that state when it comes to the same moment.
"""

from __future__ import annotations

import random
import sys
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from samerun.callsite import Site, user_frames, user_site
from samerun.frameworks.position import own_work, running
from samerun.frameworks.protocols import Framework
from samerun.generators import GeneratorAccess, global_generator
from samerun.patching import announce
from samerun.probe import imports
from samerun.probe.core import variables
from samerun.probe.core.generators import private_generators
from samerun.probe.session import Session
from samerun.record.events import Restored
from samerun.record.plan import Source

_MOST_MOMENTS = 2000
_DEPTH_AT_LINES = 2


def _is_import(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") not in ("__main__", "__mp_main__")


@dataclass
class GeneratorHistory:
    """What the generators of a run did before a step opened, by their names."""

    moments: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    saved: dict[str, str] = field(default_factory=dict)
    """The mark of each generator's state when the last checkpoint was written."""


class Generators:
    def __init__(self, session: Session, *, has_private: bool) -> None:
        """Without `has_private`, an earlier run has shown that the global generators are all there is to follow."""
        self._has_private = has_private
        self.frameworks: list[Framework] = []
        self.drawn_at: dict[str, Site] = {}
        self._session = session
        self._global: dict[str, GeneratorAccess] = {}
        self._found: dict[str, GeneratorAccess] = {}
        self._seedings: Counter[str] = Counter()
        self._following = False
        self._leading: Sequence[str] | None = None
        self._history = GeneratorHistory()
        self._visits: Counter[Hashable] = Counter()
        self._scanned: set[Hashable] = set()
        self._open: tuple[Hashable, Site | None, dict[str, tuple[GeneratorAccess, Any, str]]] | None = None
        self._explained: set[str] = set()
        """The generators that the probe has written to. Finding one in its saved state does not prove a restore."""
        self.running_fetches = 0
        self._add_module(Source.PYTHON_RNG.value, random)
        imports.after_import(
            "numpy.random", lambda: self._add_module(Source.NUMPY_RNG.value, sys.modules["numpy.random"])
        )

    def _add_module(self, name: str, module: ModuleType) -> None:
        self._global[name] = global_generator(module, lambda: self._seedings[name])
        announce(module, "seed", 0, (), lambda _: self._seedings.update([name]))

    def attach(self, framework: Framework) -> None:
        self.frameworks.append(framework)
        self._global[framework.generators.GLOBAL_NAME] = framework.generators.global_generator()

    def find(self) -> dict[str, GeneratorAccess]:
        """All generators that the user's variables lead to now, each under its shortest name."""
        self._found = self._global | self._among(variables.walk())
        return self._found

    def _among(self, candidates: Iterable[variables.Variable]) -> dict[str, GeneratorAccess]:
        return dict(private_generators(candidates, self.frameworks)) if self._has_private else {}

    def is_global(self, name: str) -> bool:
        return name in self._global

    def follow(self) -> None:
        self._following = True

    def pause(self) -> None:
        self._following = False

    def lead(self, history: GeneratorHistory, names: Sequence[str]) -> None:
        self._following, self._history, self._leading = True, history, names

    def opening(self) -> GeneratorHistory:
        self.moment("opening")
        return self._history

    def stop(self) -> None:
        self._following = False
        sys.settrace(None)

    def next_step(self) -> None:
        self._visits.clear()

    def saving(self) -> None:
        if self._following and self._leading is None:
            self._history.saved = {name: generator.mark(generator.read()) for name, generator in self.find().items()}

    def at_line(self, _left: Site | None, frame: FrameType) -> None:
        if self._following and not (self.running_fetches or running.modules or own_work.active):
            frames = user_frames()
            if not self._session.steps and any(map(_is_import, frames)):
                return
            # The instruction tells the start of a loop from its next turn, and the callers a set-up from a step.
            place = tuple((each.f_code.co_filename, each.f_lasti) for each in frames)
            self._visits[place] += 1
            self.moment((place, self._visits[place]), site=user_site(frame), scan=place[-1:])

    def moment(self, key: Hashable, *, site: Site | None = None, scan: Hashable = None) -> None:
        """`scan` names a place at which it is enough to look for new generators once."""
        if not self._following or threading.current_thread() is not threading.main_thread():
            return
        with self._session.guarded(), own_work():
            if scan is None or scan not in self._scanned or (self._leading and key in self._history.moments):
                self._scanned.add(scan)
                if site is None:
                    self.find()
                else:  # a large project has thousands of lines, and a whole walk at each would take minutes
                    self._found |= self._global | self._among(variables.walk_running(_DEPTH_AT_LINES))
            states = {name: (generator, generator.read()) for name, generator in self._found.items()}
            now = {name: (generator, state, generator.mark(state)) for name, (generator, state) in states.items()}
            if self._leading is None:
                self._close_moment()
                self._open = key, site or user_site(), now
            else:
                self._lead_through(key, {name: mark for name, (_, _, mark) in now.items()})

    def _close_moment(self) -> None:
        if self._open is None:
            return
        (key, site, before), moments = self._open, self._history.moments
        drew = {
            name: state for name, (generator, state, mark) in before.items() if generator.mark(generator.read()) != mark
        }
        moments.pop(key, None)
        if drew and key is not None:
            moments[key] = drew
        if site is not None and self._session.steps:
            self.drawn_at |= {name: site for name in drew if name not in self.drawn_at}
        if len(moments) > _MOST_MOMENTS:
            del moments[next((each for each in moments if str(each).startswith("fetch")), next(iter(moments)))]

    def _lead_through(self, key: Hashable, marks: dict[str, str]) -> None:
        for name in set(self._leading or ()).intersection(marks):
            is_as_saved = marks[name] == self._history.saved.get(name)
            if is_as_saved and name not in self._explained:
                self._session.report_once(Restored(name))
            elif not is_as_saved:
                self._explained.discard(name)
            if (state := self._history.moments.get(key, {}).get(name)) is not None:
                self._found[name].write(state)
                self._explained.add(name)
