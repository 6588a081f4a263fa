"""The findings that the user has accepted, by an option or by a comment on the blamed line."""

from __future__ import annotations

import linecache
import os
import re
from typing import NamedTuple

from samerun.errors import SamerunError
from samerun.findings import AUDIT_KINDS, Kind
from samerun.record.audit import Mistake

_COMMENT = re.compile(r"#.*\bsamerun:\s*accept\s+([\w\s,-]+)")
_OPTION = re.compile(r"(?P<kind>[^:]*)(?::(?P<file>.+):(?P<line>\d+))?")


class Acceptance(NamedTuple):
    kind: Kind
    file: str | None = None
    line: int | None = None

    @classmethod
    def parse(cls, text: str) -> Acceptance:
        kinds = {kind.value: kind for kind in AUDIT_KINDS}
        if (found := _OPTION.fullmatch(text)) is None or found["kind"] not in kinds:
            raise SamerunError(
                f"--accept takes KIND or KIND:FILE:LINE, and got {text!r}. The kinds: {', '.join(kinds)}."
            )
        if found["file"] is None:
            return cls(kinds[found["kind"]])
        return cls(kinds[found["kind"]], os.path.realpath(found["file"]), int(found["line"]))

    def covers(self, mistake: Mistake) -> bool:
        if self.kind is not mistake.kind or self.file is None:
            return self.kind is mistake.kind
        return mistake.site is not None and (os.path.realpath(mistake.site.file), mistake.site.line) == self[1:]


def by_comment(mistake: Mistake) -> bool:
    if mistake.site is None:
        return False
    linecache.checkcache(mistake.site.file)
    found = _COMMENT.search(linecache.getline(*mistake.site))
    return found is not None and mistake.kind.value in re.split(r"[\s,]+", found[1])
