"""See in which order the file system lists folders, whether or not listings are pinned."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from typing import Any

import xxhash

from samerun.callsite import Site, user_site
from samerun.causes.listing import is_direct, matters
from samerun.probe.session import Session
from samerun.record.events import Sighting
from samerun.record.plan import Source

_list_folder = os.listdir
_LISTINGS_SEEN = 32


class ListingEvidence:
    """Reports the order that the file system gives, without touching what the script gets."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._listings: Counter[Site] = Counter()

    def observe(self, folder: Any) -> None:
        if not matters() or (site := user_site()) is None or self._listings[site] >= _LISTINGS_SEEN:
            return
        self._listings[site] += 1
        with contextlib.suppress(OSError):
            names = _list_folder(folder)
            if not isinstance(folder, int):
                self._see_leftovers(os.path.realpath(os.fsdecode(folder or ".")), site)
            # The order as a permutation, so that it can be compared where the names themselves are random.
            order = xxhash.xxh3_64_hexdigest(str(sorted(range(len(names)), key=names.__getitem__)).encode())
            value = f"{self._listings[site]}/{len(names)} {order}"
            self._session.report(Sighting(Source.LISTING, site, "a folder listing", is_direct(), value=value))

    def _see_leftovers(self, folder: str, site: Site) -> None:
        if any(path.startswith(os.path.join(folder, "")) for path in self._session.plan.leftovers):
            self._session.report_once(Sighting(Source.LEFTOVER, site, "listed", direct=False, value=folder))
