"""Memory that the user's code allocates and does not initialise. Pinned, it holds zeros; released, something else."""

from __future__ import annotations

import sys

from samerun.callsite import libraries_between, user_site
from samerun.causes.base import Definition, Evidence, Explanation, InTraining, Likelihood, Pinned, Ranked, Seen, sites
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.patching import Function, replace_for_user
from samerun.record.plan import Source

_LARGEST = 256 * 2**20
"""A larger buffer comes zeroed from the kernel, which may not have the memory to back all of it."""
_OFTEN_ZEROED = 128 * 2**10
"""From this size glibc may take fresh pages. A rerun that filled those would show what the user's runs never do."""


def install(context: Context) -> None:
    pins = context.pins
    largest = _OFTEN_ZEROED if pins.released and not pins.experiment else _LARGEST

    def filler(size: int, *, through_library: bool = False) -> float | None:
        if not 0 < size < largest or (not through_library and libraries_between()) or (site := user_site()) is None:
            return None
        context.sight(Source.MEMORY, site, "an allocation without initial values")
        # Small, so that a script that reads it trains on and does not overflow.
        return pins.variant / 64 if pins.releases(Source.MEMORY, site) else 0.0

    def filling(original: Function) -> Function:
        def allocate(*args: object, **kwargs: object) -> object:
            array = original(*args, **kwargs)
            kind = array.dtype.kind if type(array).__name__ == "ndarray" else "other"
            if kind in "biufc" and (value := filler(array.nbytes)) is not None:
                array.fill(value if kind in "fc" else bool(value))
            return array

        return allocate

    def pin_numpy() -> None:
        for name in ("empty", "empty_like"):
            replace_for_user(sys.modules["numpy"], name, filling)

    context.after_import("numpy", pin_numpy)
    context.with_framework(lambda framework: framework.pins.fill_empty(filler))


def _suspects(seen: Seen) -> Ranked:
    return ((site, Likelihood.POSSIBLE) for site in sites(seen.baseline))


def _words(_found: Evidence) -> Explanation:
    message = "This line allocates memory without filling it, and some of it is read before it is written."
    return Explanation(
        Kind.UNINITIALIZED_MEMORY, message, "allocate it with zeros(...), or initialise all of it", "--pin"
    )


DEFINITION = Definition(
    Pinned.ALWAYS, _words, install, suspects=_suspects, in_training=InTraining("uninitialised memory")
)
