"""The global generators of Python, numpy, torch and Paddle, from the start until the script seeds them."""

from __future__ import annotations

import os
import random
import sys
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from samerun.callsite import Site, place
from samerun.causes.base import (
    Definition,
    Evidence,
    Explanation,
    InTraining,
    Likelihood,
    Lines,
    Pinned,
    Ranked,
    Seen,
    Sightings,
    only_imports,
    sites,
)
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.generators import global_generator
from samerun.patching import Function, replace
from samerun.record.events import SEEDED, SEEDED_LATE
from samerun.record.plan import Source, Suspect

if TYPE_CHECKING:
    from samerun.causes.context import Framework, GlobalGenerator

FORKED = "a draw in a forked process"
_NAMES = {
    Source.PYTHON_RNG: ("Python's global generator", "random.seed(SEED)"),
    Source.NUMPY_RNG: ("numpy's global generator", "numpy.random.seed(SEED)"),
    Source.TORCH_RNG: ("torch's global generator", "torch.manual_seed(SEED)"),
    Source.PADDLE_RNG: ("Paddle's global generator", "paddle.seed(SEED)"),
}


def name_of(generator: Source) -> str:
    return _NAMES[generator][0]


class _ModuleGenerator:
    """The generator behind the functions of `random` or `numpy.random`. Neither tells whether it was seeded."""

    def __init__(self, module: ModuleType, getter: str, setter: str) -> None:
        self._seed, self._access = module.seed, global_generator(module)
        self._unseeded = True
        self._saved_unseeded: set[object] = set()
        replace(module, "seed", self._seeding)
        replace(module, getter, self._saving)
        replace(module, setter, self._restoring)

    def _seeding(self, original: Function) -> Function:
        def seed(*args: Any, **kwargs: Any) -> None:
            self._unseeded = False
            original(*args, **kwargs)

        return seed

    def _saving(self, original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            if self._unseeded:
                self._saved_unseeded.add(self.position())
            return original(*args, **kwargs)

        return save

    def _restoring(self, original: Function) -> Function:
        def restore(state: Any) -> None:
            original(state)
            self._unseeded = self.position() in self._saved_unseeded

        return restore

    def seed(self, seed: int) -> None:
        self._seed(seed)
        self._unseeded = True

    def unseeded(self) -> bool:
        return self._unseeded

    def position(self) -> object:
        return self._access.mark(self._access.read())


class _Generators:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._generators: dict[Source, GlobalGenerator] = {}
        self._positions: dict[Source, object] = {}
        self._drawn: set[Source] = set()

    def add(self, source: Source, generator: GlobalGenerator) -> None:
        self._generators[source] = generator
        self.restart(source)

    def restart(self, source: Source) -> None:
        generator = self._generators[source]
        generator.seed(self._context.seeds.small(source))
        if self._context.pins.survey:
            self._positions[source] = generator.position()

    def restart_untouched(self) -> None:
        for source, generator in self._generators.items():
            if generator.unseeded() and source not in self._drawn:
                self.restart(source)

    def own_stream(self, site: Site, _visits: int) -> None:
        pins = self._context.pins
        for source, generator in self._generators.items():
            if (line := Suspect(source, site)) in pins.draws and generator.unseeded():
                generator.seed(self._context.seeds.small(source, site, "changed" if line in pins.released else ""))

    def see_draws(self, site: Site | None, _frame: FrameType) -> None:
        for source, generator in list(self._generators.items()):
            if not generator.unseeded():
                if site is not None and (source in self._drawn or source in self._positions):
                    self._context.sight(source, site, SEEDED_LATE if source in self._drawn else SEEDED)
                    self._drawn.discard(source)
                self._positions.pop(source, None)
                continue
            before, self._positions[source] = self._positions.get(source), generator.position()
            if site is not None and before not in (None, self._positions[source]):
                self._drawn.add(source)
                forked = source is Source.PYTHON_RNG and self._context.forked
                self._context.sight(source, site, FORKED if forked else "draw")


def install(context: Context) -> None:
    pins, generators = context.pins, _Generators(context)

    def add_numpy() -> None:
        generators.add(Source.NUMPY_RNG, _ModuleGenerator(sys.modules["numpy.random"], "get_state", "set_state"))

    def add_framework(framework: Framework) -> None:
        generators.add(Source(f"{framework.name}-rng"), framework.pins.generator())

    def follow_lines() -> None:
        if pins.survey:
            context.after_line(generators.see_draws)
        if pins.draws:
            context.before_line(generators.own_stream)

    generators.add(Source.PYTHON_RNG, _ModuleGenerator(random, "getstate", "setstate"))
    # Python reseeds `random` from entropy in every forked child. The other generators are inherited.
    os.register_at_fork(after_in_child=lambda: generators.restart(Source.PYTHON_RNG))
    context.after_import("numpy.random", add_numpy)
    context.with_framework(add_framework)
    context.on_new_plan.extend([generators.restart_untouched, follow_lines])
    follow_lines()


def _suspects(seen: Seen) -> Ranked:
    if lines := sites(seen.baseline):
        yield None, Likelihood.UNLIKELY if all(map(only_imports, lines)) else Likelihood.LIKELY
    else:
        yield None, Likelihood.UNSEEN


def _lines(baseline: Sightings, _released: Sightings) -> Lines:
    return Lines(sorted(sites(baseline), key=only_imports), complete=True)


def _words(found: Evidence) -> Explanation:
    assert found.source is not None
    name, call = _NAMES[found.source]
    if found.what("") == FORKED:
        message = f"This line draws from {name} in a forked process, where Python reseeds it from entropy."
        return Explanation(Kind.UNSEEDED_RNG, message, f"call {call} in the worker, with a seed per task", "--pin")
    late = next((sighting.site for sighting in found.sightings if sighting.what == SEEDED_LATE), None)
    state = f"is seeded only later, at {place(late)}" if late else "has not been seeded"
    message = f"This line, or a library that it calls, draws from {name}, which {state}."
    return Explanation(Kind.UNSEEDED_RNG, message, f"call {call} before this line, at the top of the script", "--pin")


DEFINITION = Definition(
    Pinned.ALWAYS, _words, install, suspects=_suspects, lines=_lines, in_training=InTraining("unseeded generators")
)
