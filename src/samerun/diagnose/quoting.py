"""Quote a line of the user's code in a finding."""

from __future__ import annotations

import linecache
from typing import TypedDict

from samerun.callsite import Site, short_path
from samerun.record import credentials


class Quote(TypedDict):
    """The fields of a `Finding` that place it."""

    file: str | None
    line: int | None
    code: str | None


def quote(site: Site | None) -> Quote:
    if site is None:
        return Quote(file=None, line=None, code=None)
    linecache.checkcache(site.file)  # in a notebook, the script may have been edited since the last diagnosis
    code = credentials.in_source(linecache.getline(*site).strip())
    return Quote(file=short_path(site.file), line=site.line, code=code)
