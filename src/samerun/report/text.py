"""Words that the terminal and the page share, and how users' text is kept as text in both."""

from __future__ import annotations

import re

from samerun.findings import Diagnosis, Finding, Kind, Verdict
from samerun.record.secrets import redact

# Control characters but tab and line feed, marks that reorder or break a line, and bytes that were not UTF-8.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNDECODED = re.compile(r"[\udc80-\udcff]+")
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_OUTPUT = re.compile(r"\nIts last output:(\n  .*)+")
"""As `verdicts.last_output` writes it."""
_LONGEST_TEXT, _LONGEST_SECRET = 4000, 1000


def decoded(text: str) -> str:
    """In an ASCII locale, Python keeps a Chinese file name as one stand-in for each byte."""
    return _UNDECODED.sub(lambda run: run[0].encode(errors="surrogateescape").decode(errors="surrogateescape"), text)


def visible(text: str) -> str:
    """With escapes such as `\\x1b` for all that a terminal or a browser would obey rather than show."""
    text = _OUTPUT.sub(lambda found: _COLOUR_CODES.sub("", found[0]), text)
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], decoded(text))


def one_line(name: str) -> str:
    """A name must not be able to forge a line of the report."""
    return name.replace("\n", "\\n")


def without_output(text: str) -> str:
    """What a script prints may hold secrets that no pattern finds."""
    return _OUTPUT.sub("\nIts last output was shown on the terminal, and is not kept.", text)


def fit_to_share(text: str) -> str:
    """Without secrets, without the script's output, and not endless."""
    text = without_output(text)
    if len(text) <= _LONGEST_TEXT + _LONGEST_SECRET:
        return redact(text)
    # A secret that the cut goes through is no longer recognised, so the end is dropped after the search.
    return f"{redact(text[: _LONGEST_TEXT + _LONGEST_SECRET])[:-_LONGEST_SECRET]}... (of {len(text):,} characters)"


def title(finding: Finding) -> str:
    words = finding.kind.value.replace("-", " ").replace("rng", "generator")
    if finding.kind is Kind.UNKNOWN:
        words = "unknown cause"
    if finding.kind is Kind.NON_FINITE:
        words = "non-finite value" + (f" in the {finding.stage.value}" if finding.stage and not finding.op else "")
    if finding.kind is Kind.PORT_MISMATCH and finding.stage and not finding.op:
        words += f" in the {finding.stage.value}" + (f" of {finding.module}" if finding.module else "")
    if finding.op is not None:
        words += f": {finding.op}"
        if finding.stage is not None:
            words += f", {finding.stage.value}" + (f" of {finding.module}" if finding.module else "")
    return one_line(words if finding.step is None else f"{words}, from step {finding.step}")


def tensors(diagnosis: Diagnosis, most: int) -> str:
    names = diagnosis.tensors
    which = "non-finite" if diagnosis.verdict is Verdict.NON_FINITE else "differing"
    more = f", and {len(names) - most} more" if len(names) > most else ""
    return one_line(f"{which} tensors: {', '.join(names[:most])}{more}")
