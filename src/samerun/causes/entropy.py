"""Entropy from the operating system: generators without a seed, `os.urandom`, uuids and temporary names."""

from __future__ import annotations

import os
import random
import sys
from typing import TYPE_CHECKING, Any

from samerun.callsite import is_users, libraries_between, place, user_site
from samerun.causes.base import (
    Definition,
    Evidence,
    Explanation,
    InTraining,
    Likelihood,
    Pinned,
    Ranked,
    Seen,
    only_imports,
)
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.patching import Function, replace
from samerun.record.plan import NOWHERE, Source

if TYPE_CHECKING:
    from samerun.causes.context import Framework

_PLAIN_CALLERS = {"random", "numpy", "torch", "paddle", "secrets"}
_NEVER_PINNED = {"multiprocessing", "ssl", "socket", "psutil"}
"""Their random names and keys must be unique across processes, and never reach a model."""
_NAMING = {"uuid", "tempfile"}
_LONGEST_SEED = 8
"""More bytes than this may be a key, which real training must not be able to predict."""
_LIKE_A_KEY = ", called as for a key,"
_SEED_PARAMETERS = ("seed", "random_state", "random_seed")
INSIDE = " inside "


def _makes_a_secret() -> bool:
    frame = sys._getframe()
    names: set[str] = set()
    while frame.f_back and len(names) < 6:
        frame = frame.f_back
        names.add(frame.f_code.co_name)
    return bool(names & {"token_bytes", "choice", "choices"})


def _library_name(libraries: list[str]) -> str:
    """The one that the user's line called. A call may first pass through a decorator of the standard library."""
    return next((name for name in reversed(libraries) if name not in sys.stdlib_module_names), libraries[-1])


def _unused_seed_parameter() -> str:
    """The outermost library function on the stack that takes a seed and was given none, and that parameter."""
    found, frame = "", sys._getframe().f_back
    while frame is not None and not is_users(frame):
        code, values = frame.f_code, frame.f_locals
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name in _SEED_PARAMETERS:
            if name in parameters and values.get(name) is None:
                function = type(values.get("self")).__name__ if code.co_name == "__init__" else code.co_name
                found = f"{function} {name}"
        frame = frame.f_back
    return found


def install(context: Context) -> None:
    experiment = context.pins.experiment

    def fresh(what: str, *, may_be_secret: bool = False) -> int | None:
        """Bits to use in place of entropy, or None where real entropy must stay."""
        libraries, site = libraries_between(), user_site()
        if _NEVER_PINNED.intersection(libraries[:2]):
            return None
        others = [name for name in libraries if name not in _PLAIN_CALLERS and name != "importlib"]
        direct = not others and "importlib" not in libraries
        if not experiment and (may_be_secret or _NAMING.intersection(libraries)):
            if direct or others == ["uuid"]:
                context.sight(Source.ENTROPY, site, what if direct else "uuid", pinned=False)
            return None
        seen = what
        if others:
            seen += INSIDE + _library_name(others)
        elif may_be_secret:
            seen += _LIKE_A_KEY
        parameter = _unused_seed_parameter() if others and context.pins.survey else ""
        context.sight(Source.ENTROPY, site, seen, direct=direct, value=parameter)
        return context.seeds.draw(Source.ENTROPY, site, f"{what} {others[:1]}")

    def seeding(original: Function) -> Function:
        def seed(generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
            if a is None:
                a = fresh("random.seed()" if generator is random._inst else "random.Random()")
            original(generator, a, *args, **kwargs)

        return seed

    def reading(what: str) -> Any:
        def wrap(original: Function) -> Function:
            def urandom(size: int) -> bytes:
                in_library = not {"random", "secrets"}.issuperset(libraries_between())
                may_be_secret = size > _LONGEST_SEED or in_library or _makes_a_secret()
                bits = fresh(what, may_be_secret=may_be_secret)
                return original(size) if bits is None else random.Random(bits).randbytes(size)

            return urandom

        return wrap

    def pin_numpy() -> None:
        def drawing(original: Function) -> Function:
            def randbits(count: int) -> int:
                bits = fresh("a numpy generator without a seed")
                return original(count) if bits is None else random.Random(bits).getrandbits(count)

            return randbits

        # Every unseeded generator of numpy gets its seed through this name, and there is no public hook.
        replace(sys.modules["numpy.random.bit_generator"], "randbits", drawing)

    def pin_framework(framework: Framework) -> None:
        framework.pins.pin_entropy(lambda what: (fresh(what) or int.from_bytes(os.urandom(8), "little")) % 2**63)

    replace(random.Random, "seed", seeding)
    random.seed = random._inst.seed  # the module's functions are bound methods of this one instance
    replace(os, "urandom", reading("os.urandom()"))
    replace(random, "_urandom", reading("random.SystemRandom"))
    context.after_import("numpy.random", pin_numpy)
    context.with_framework(pin_framework)


def _suspects(seen: Seen) -> Ranked:
    for sighting in seen.baseline:
        if sighting.site is not None:
            in_library = Likelihood.UNSEEN if only_imports(sighting.site) else Likelihood.UNLIKELY
            yield sighting.site, Likelihood.LIKELY if sighting.direct else in_library
    yield NOWHERE, Likelihood.UNSEEN


def _words(found: Evidence) -> Explanation:
    what = found.what("A library")
    if INSIDE in what or not found.sighting:
        library = what.rpartition(INSIDE)[2]
        message = f"{library} takes fresh entropy from the operating system here, whatever the global seeds are."
        if found.first_value is not None and found.first_value[0] != found.site:
            message += f" The first values that differ come from {place(found.first_value[0])}: {found.first_value[1]}"
        if library in ("uuid", "tempfile"):
            return Explanation(
                Kind.UNSEEDED_RNG, message, "keep the random name out of the data, its order and the seeds"
            )
        fix = "seed the object that this line builds or calls, with its own seed parameter or method"
        if found.sighting and found.sighting.value:
            fix = "give {} its `{}`".format(*found.sighting.value.split())
        return Explanation(Kind.UNSEEDED_RNG, message, fix, "--pin")
    if what.endswith(".seed()"):
        message = f"{what} without a value reseeds the generator from the operating system's entropy."
        fix = "seed it with a fixed value; to go back to an earlier stream, save the generator's state and restore it"
    elif what.startswith(("os.", "random.System")):
        message = f"{what} reads the operating system's entropy, which no seed controls."
        fix = "draw from a seeded generator, such as random.Random(SEED)"
        if what.endswith(_LIKE_A_KEY):  # which `run --pin` leaves alone
            return Explanation(Kind.UNSEEDED_RNG, message, fix)
    else:
        message = f"This line makes {what}, which takes fresh entropy and ignores the global seeds."
        fix = "give it a seed; in a DataLoader worker, derive one from the worker's own seed"
    return Explanation(Kind.UNSEEDED_RNG, message, fix, "--pin")


DEFINITION = Definition(Pinned.ALWAYS, _words, install, suspects=_suspects, in_training=InTraining(None))
