"""Hash order. PYTHONHASHSEED pins it; the probe finds the lines where the order is used, and turns it at one."""

from __future__ import annotations

import builtins
import itertools
import numbers
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from samerun.callsite import is_users, place, user_site
from samerun.causes.base import Definition, Evidence, Explanation, InTraining, Likelihood, Pinned, Ranked, Seen, sites
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.patching import Function, replace, replace_slot
from samerun.record.plan import Pins, Source, Suspect

BY_ADDRESS = "the order of a set of objects"
HASH_CALL = "hash() of a string"
_OUR_SEED = "SAMERUN_HASH_SEED"
_SAMPLE = 8
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, tuple | frozenset):
        for part in itertools.islice(value, _SAMPLE):
            yield from _leaves(part)
    else:
        yield value


def _salted(value: object) -> bool:
    """Whether the value's hash may vary between runs. Those of numbers do not."""
    return not all(isinstance(leaf, numbers.Number) for leaf in _leaves(value))


def _by_address(value: object) -> bool:
    """Whether the value is hashed by its address, which no hash seed fixes."""
    return any(
        type(leaf).__hash__ is object.__hash__ or (type(leaf).__hash__ is not None and hash(leaf) == id(leaf))
        for leaf in _leaves(value)
    )


def _content(value: object) -> str:
    return _ADDRESS.sub("", repr((value, getattr(value, "__dict__", None))))


def _turns_all(pins: Pins) -> bool:
    """Whether to reverse every set. The second try does, since another seed often leaves a small set's order."""
    return pins.releases(Source.HASH) and pins.variant == 2


def _seed_is_the_users() -> bool:
    """Whether the user set PYTHONHASHSEED, in their shell or in a wrapper within the command."""
    return os.environ.get("PYTHONHASHSEED", "") not in ("", "random", os.environ.get(_OUR_SEED))


def _variables(pins: Pins) -> dict[str, str]:
    if _seed_is_the_users():
        return {}
    other = pins.releases(Source.HASH) and not _turns_all(pins)
    return dict.fromkeys(("PYTHONHASHSEED", _OUR_SEED), str((pins.seed + (pins.variant if other else 0)) % 2**32))


def install(context: Context) -> None:
    pins = context.pins
    if not pins.experiment:
        return
    varies = _by_address if _seed_is_the_users() else _salted

    def iterating(original: Function) -> Function:
        def iterate(members: Any) -> Any:
            if len(members) < 2 or not is_users(sys._getframe().f_back):
                return original(members)
            sample = list(itertools.islice(original(members), _SAMPLE))
            if not any(map(varies, sample)):
                return original(members)
            site, by_address = user_site(), any(map(_by_address, sample))
            context.sight(Source.HASH, site, BY_ADDRESS if by_address else "the order of a set")
            turned = _turns_all(pins) or Suspect(Source.HASH, site) in pins.released
            if not turned and (not by_address or pins.releases(Source.HASH)):
                return original(members)
            ordered = sorted(original(members), key=_content) if by_address else list(original(members))
            return iter(ordered[::-1] if turned else ordered)

        return iterate

    def hashing(original: Function) -> Function:
        def salted_hash(value: object, /) -> int:
            result: int = original(value)
            if not is_users(sys._getframe().f_back) or not varies(value):
                return result
            site = user_site()
            context.sight(Source.HASH, site, HASH_CALL)
            return original((result, pins.variant)) if Suspect(Source.HASH, site) in pins.released else result

        return salted_hash

    for cls in (set, frozenset):
        replace_slot(cls, "__iter__", iterating)
    if pins.survey or any(suspect.source is Source.HASH and suspect.site for suspect in pins.released):
        replace(builtins, "hash", hashing)


def _suspects(seen: Seen) -> Ranked:
    yield None, Likelihood.POSSIBLE if seen.baseline else Likelihood.UNLIKELY


def _words(found: Evidence) -> Explanation:
    what = found.what("the order of a set, or a string's hash,")
    if what == BY_ADDRESS:
        message = "The order of a set of objects follows their addresses in memory, which change from run to run."
        return Explanation(Kind.HASH_ORDER, message, "keep the objects in a list or a dict, or sort them by name")
    message = (
        f"{what.capitalize()} reaches the results, and Python salts string hashes anew in every process. "
        "Setting PYTHONHASHSEED from within the script comes too late."
    )
    if others := [place(site) for site in sites(found.sightings) if site != found.site]:
        message += f" These lines use hash order too, and may need the same fix: {', '.join(others[:5])}."
    fix = "use a stable hash, such as zlib.crc32(text.encode())" if what == HASH_CALL else "use sorted(...)"
    return Explanation(Kind.HASH_ORDER, message, f"{fix}, or set PYTHONHASHSEED=0 in the shell", "--pin")


DEFINITION = Definition(
    Pinned.ALWAYS, _words, install, _variables, suspects=_suspects, in_training=InTraining("string hashing")
)
