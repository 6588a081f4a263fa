"""Parse a user's YAML 1.2 within limits, and explain the usual typing mistakes."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError

from samerun.patching import override

_DEEPEST = 64
_WIDE_COLON_OR_SPACE = re.compile(r"：|:[\u00a0\u3000]|^ *[\u00a0\u3000]", re.MULTILINE)


def compose(text: str, most_values: float = math.inf, longest_list: float = math.inf) -> Any:
    """The root node, or None for an empty document. Raises YAMLError or ValueError."""
    count = itertools.count(1)

    class LimitedComposer(Composer):
        nesting = 0

        @override
        def compose_node(self, parent: Any, index: Any) -> Any:
            if next(count) > most_values:
                raise ValueError(f"it has over {most_values:,} values")
            if isinstance(index, int) and index >= longest_list:
                problem = f"this list has over {longest_list:,} items"
                raise MarkedYAMLError(problem=problem, problem_mark=parent.start_mark)
            # ruamel.yaml has a limit of its own only from 0.19, which SpeechBrain's HyperPyYAML does not allow.
            if self.nesting == _DEEPEST:
                raise MarkedYAMLError(problem=f"it is nested over {_DEEPEST} deep", problem_mark=parent.start_mark)
            self.nesting += 1
            node = super().compose_node(parent, index)
            self.nesting -= 1
            return node

    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = LimitedComposer
    return yaml.compose(text)


def explain(error: MarkedYAMLError, source: str, text: str) -> str:
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
    tabs = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
    return f"{source}{line}: {error.problem}.{tabs}{hint(text)}"


def hint(text: str) -> str:
    """A sentence to append to an error about `text`, with a space in front. Usually empty."""
    if not (found := _WIDE_COLON_OR_SPACE.search(text)):
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f" Line {line} has a full-width or non-breaking colon or space, which YAML takes for text."
