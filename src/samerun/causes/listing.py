"""The order in which the file system lists a folder. glob, os.walk and pathlib all go through these two functions."""

from __future__ import annotations

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from samerun.callsite import Site, libraries_between, user_site
from samerun.causes.base import Definition, Evidence, Explanation, InTraining, Likelihood, Pinned, Ranked, Seen
from samerun.causes.context import Context
from samerun.findings import Kind
from samerun.patching import Function, replace
from samerun.record.plan import Source

_PLAIN_CALLERS = {"os", "glob", "pathlib"}
_INDIFFERENT = {"importlib", "importlib_metadata", "shutil"}


def matters() -> bool:
    return not _INDIFFERENT.intersection(libraries_between())


def is_direct() -> bool:
    return _PLAIN_CALLERS.issuperset(libraries_between())


class _Entries:
    """What `os.scandir` returns, over entries that are already in order."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def install(context: Context) -> None:
    pins = context.pins

    def ordered(folder: Any, entries: list[Any], name_of: Callable[[Any], Any]) -> list[Any]:
        # What this run has itself written goes in the order of writing, so that random names make no difference.
        top = "" if isinstance(folder, int) else os.path.realpath(os.fsdecode(folder or "."))

        def place(entry: Any) -> tuple[float, str]:
            name = os.fsdecode(name_of(entry))
            return context.created.get(os.path.join(top, name), math.inf), name

        entries.sort(key=place)
        site = user_site()
        if not pins.experiment and len(entries) > 1:
            context.sight(Source.LISTING, site, "a folder listing", direct=is_direct())
        if site is None or not pins.releases(Source.LISTING, site):
            return entries
        if pins.variant == 1:
            return entries[::-1]
        return sorted(entries, key=lambda entry: xxhash.xxh3_64_intdigest(os.fsencode(name_of(entry)), pins.variant))

    def listing(original: Function) -> Function:
        def listdir(path: Any = None) -> Any:
            return ordered(path, original(path), lambda name: name) if matters() else original(path)

        return listdir

    def scanning(original: Function) -> Function:
        def scandir(path: Any = None) -> Any:
            if not matters():
                return original(path)
            with original(path) as entries:
                return _Entries(ordered(path, list(entries), lambda entry: entry.name))

        return scandir

    replace(os, "listdir", listing)
    replace(os, "scandir", scanning)
    os.supports_fd.update((os.listdir, os.scandir))
    # In Python 3.10 and 3.13, pathlib goes through private classes that took the functions when they were imported.
    for module, holder in (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber")):
        if (cls := getattr(sys.modules.get(module), holder, None)) is not None:
            for name in {"listdir", "scandir"}.intersection(vars(cls)):
                setattr(cls, name, staticmethod(getattr(os, name)))


def _suspects(seen: Seen) -> Ranked:
    """A folder that the file system lists in the same order every time is no cause here, whatever that order is."""
    orders: dict[tuple[Site, str], set[frozenset[str]]] = defaultdict(set)
    for sightings in (*seen.natural, seen.baseline):
        in_run: dict[tuple[Site, str], set[str]] = defaultdict(set)
        for sighting in sightings:
            if sighting.site is not None and sighting.value:
                listing, order = sighting.value.split()
                in_run[sighting.site, listing].add(order)
        for key, values in in_run.items():
            orders[key].add(frozenset(values))
    return ((site, Likelihood.SEEN_TO_VARY) for (site, _), values in orders.items() if len(values) > 1)


def _words(_found: Evidence) -> Explanation:
    message = "The file system lists this folder in another order from run to run, and that order reaches the results."
    return Explanation(
        Kind.FILE_ORDER, message, "wrap the listing in sorted(...), and give the files stable names", "--pin"
    )


DEFINITION = Definition(Pinned.ALWAYS, _words, install, suspects=_suspects, in_training=InTraining("folder listings"))
