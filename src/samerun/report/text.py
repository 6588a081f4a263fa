"""Words that the terminal and the page share, and how users' text is kept as text in both."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Callable

from samerun.findings import Diagnosis, Finding, Kind, Verdict
from samerun.record.credentials import HIDDEN
from samerun.record.secrets import redact, redact_command

# Control characters but tab and line feed, marks that reorder or break a line, and bytes that were not UTF-8.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNDECODED = re.compile(r"[\udc80-\udcff]+")
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_OUTPUT = re.compile(r"\nIts last output:(\n  .*)+")
"""As `verdicts.last_output` writes it."""
_COMMAND = re.compile(r"(^command: |samerun (?:run|check)(?: --[\w-]+(?: [^\s-]\S*)?)* -- )(.+)", re.DOTALL)
"""The user's command in a message. It is quoted by `shlex.join`, and always ends the message."""
_LONGEST_TEXT, _KEPT_OF_LONGER = 5000, 4000
_LONGEST_REPEATED_COMMAND = 60


def decoded(text: str) -> str:
    """In an ASCII locale, Python keeps a Chinese file name as one stand-in for each byte."""
    return _UNDECODED.sub(lambda run: run[0].encode(errors="surrogateescape").decode(errors="surrogateescape"), text)


def visible(text: str) -> str:
    """With escapes such as `\\x1b` for all that a terminal or a browser would obey rather than show."""
    text = _OUTPUT.sub(lambda found: _COLOUR_CODES.sub("", found[0]), text)
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], decoded(text))


def one_line(name: str) -> str:
    """Escape line breaks too, so that a name cannot forge a line of the report."""
    return name.replace("\n", "\\n")


def _as_stored(command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError:  # it has been cut short
        return HIDDEN
    kept = redact_command(words)
    return command if kept == words else shlex.join(kept)


def with_stored_command(text: str) -> str:
    """With the command in it, if any, as a record would store it."""
    if (found := _COMMAND.search(text)) is None:
        return text
    commands = found[2].split(" against ") if found[1] == "command: " else [found[2]]  # a note of `diff` has two
    return text[: found.start(2)] + " against ".join(map(_as_stored, commands))


def without_secrets(text: str) -> str:
    """Also without the script's output, which may hold secrets that no pattern finds."""
    text = _OUTPUT.sub("\nIts last output was shown on the terminal, and is not kept.", text)
    if (found := _COMMAND.search(text)) is None:
        return redact(text)
    return redact(text[: found.start()]) + with_stored_command(found[0])


def fit_to_share(text: str) -> str:
    """Without secrets, and not endless."""
    text = without_secrets(text)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_KEPT_OF_LONGER]}... (of {len(text):,} characters)"


def reworded(diagnosis: Diagnosis, change: Callable[[str], str]) -> Diagnosis:
    """With each of its messages changed. Names of files, ops and tensors stay, as programs look things up by them."""

    def of_finding(each: Finding) -> Finding:
        return dataclasses.replace(
            each,
            message=change(each.message),
            fix=change(each.fix),
            evidence=change(each.evidence),
            fix_evidence=change(each.fix_evidence),
            workaround=each.workaround and change(each.workaround),
            details=tuple(map(change, each.details)),
        )

    return dataclasses.replace(
        diagnosis,
        summary=change(diagnosis.summary),
        findings=tuple(map(of_finding, diagnosis.findings)),
        notes=tuple(map(change, diagnosis.notes)),
    )


def with_command_once(diagnosis: Diagnosis) -> Diagnosis:
    """A long command stands in full only in the first message that names it."""
    shown: set[str] = set()

    def shortened(text: str) -> str:
        if (found := _COMMAND.search(text)) is None or len(found[2]) <= _LONGEST_REPEATED_COMMAND:
            return text
        if found[2] in shown:
            return f"{text[: found.start(2)]}<the same command>"
        shown.add(found[2])
        return text

    return reworded(diagnosis, shortened)


def title(finding: Finding) -> str:
    words = finding.kind.value.replace("-", " ").replace("rng", "generator")
    if finding.kind is Kind.UNKNOWN:
        words = "unknown cause"
    if finding.kind is Kind.NON_FINITE:
        words = "non-finite value" + (f" in the {finding.stage.value}" if finding.stage and not finding.op else "")
    if finding.kind in (Kind.PORT_MISMATCH, Kind.SPLIT_MISMATCH) and finding.stage and not finding.op:
        words += f" in the {finding.stage.value}" + (f" of {finding.module}" if finding.module else "")
    if finding.op is not None:
        words += f": {finding.op}"
        if finding.stage is not None:
            words += f", {finding.stage.value}" + (f" of {finding.module}" if finding.module else "")
    return one_line(words if finding.step is None else f"{words}, from step {finding.step}")


def patch_command(patch: str) -> str:
    return f"patch -p1 < {shlex.quote(patch)}"


def tensors(diagnosis: Diagnosis, most: int) -> str:
    names = diagnosis.tensors
    which = "non-finite" if diagnosis.verdict is Verdict.NON_FINITE else "differing"
    more = f", and {len(names) - most} more" if len(names) > most else ""
    return one_line(f"{which} tensors: {', '.join(names[:most])}{more}")
