"""Name the slips of typing that YAML's own errors hide."""

from __future__ import annotations

import re

_STRAY = re.compile(r"：|:[\u00a0\u3000]|^ *[\u00a0\u3000]", re.MULTILINE)


def hints(text: str, problem: str | None = None) -> str:
    """Sentences to append to an error about `text`, each with a space in front. `problem` is the parser's."""
    found = " Indent with spaces, not tabs." * ("'\\t'" in str(problem))
    if stray := _STRAY.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        found += f" Line {line} has a full-width or non-breaking colon or space, which YAML takes for text."
    return found
