"""What PyYAML lacks for users' files: a limit on nesting, and words for slips of typing."""

from __future__ import annotations

import re
from typing import Any

import yaml

_STRAY = re.compile(r"：|:[\u00a0\u3000]|^ *[\u00a0\u3000]", re.MULTILINE)


class ShallowScanner(yaml.scanner.Scanner):
    """PyYAML takes quadratic time over open brackets."""

    deepest = 64

    def fetch_flow_collection_start(self, kind: Any) -> None:
        if self.flow_level >= self.deepest:
            problem = f"it is nested over {self.deepest} deep"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())  # type: ignore[attr-defined]
        super().fetch_flow_collection_start(kind)


def hints(text: str, problem: str | None = None) -> str:
    """Sentences to append to an error about `text`, each with a space in front. `problem` is the parser's."""
    found = " Indent with spaces, not tabs." * ("'\\t'" in str(problem))
    if stray := _STRAY.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        found += f" Line {line} has a full-width or non-breaking colon or space, which YAML takes for text."
    return found
