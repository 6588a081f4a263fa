"""The ways in which runs differ, one module for each member of `Source`.

A module holds all that is known of its source: the probe takes the pin from it, and the diagnosis the rest.
"""

from __future__ import annotations

import functools
import importlib

from samerun.causes.base import Definition, Pinned
from samerun.record.plan import GLOBAL_GENERATORS, Source


@functools.cache
def definition(source: Source) -> Definition:
    name = "generators" if source in GLOBAL_GENERATORS else source.name.lower()
    found: Definition = importlib.import_module(f"{__name__}.{name}").DEFINITION
    return found


def pinned(when: Pinned) -> tuple[Source, ...]:
    return tuple(source for source in Source if definition(source).pinned is when)
