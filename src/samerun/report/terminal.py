"""A diagnosis, and the progress towards it, as terminal text."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TextIO

from rich.console import Console
from rich.status import Status
from rich.text import Text

from samerun.findings import Diagnosis, Finding
from samerun.report import text as words

_COLOURS = ("green", "red", "yellow")
"""By exit status."""
_TENSORS_SHOWN = 6
_DIFF_STYLES = {"+": "green", "-": "red"}
Piece = str | tuple[str, str]
"""Some text, or some text and its style."""
output_is_saved = ContextVar("output_is_saved", default=False)
"""What is printed lands in a notebook or a test report. It then shows the command as records store it."""


def console(file: TextIO) -> Console:
    """Plain off a terminal. Under NO_COLOR it has no styles at all, where rich would still dim and embolden."""
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(
        file=file,
        soft_wrap=True,
        highlight=False,
        color_system=None if plain else "auto",
        no_color=plain,
        # Notebooks and CI logs set FORCE_COLOR, but would keep every frame of an animation.
        force_interactive=None if file is not None and file.isatty() else False,
    )


class Screen:
    """Prints text as text: never as markup, and never as a command to the terminal."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.console = console(file)

    def line(self, *pieces: Piece) -> None:
        text, encoding = Text(), self.console.encoding
        for piece in pieces:
            plain, style = (piece, "") if isinstance(piece, str) else piece
            text.append(words.visible(plain).encode(encoding, "backslashreplace").decode(encoding), style)
        # Left to write by itself, rich would go round a progress bar's stand-in for stderr, and exit on a closed pipe.
        try:
            with self.console.capture() as captured:
                self.console.print(text)
            print(captured.get(), end="", file=self._file, flush=True)
        except OSError as error:  # `| head`, or a log on a full disk: neither may end the work or change its status
            # Python would fail again on the unwritten rest when it exits.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._file.fileno())
            if self._file is not sys.stderr and not isinstance(error, BrokenPipeError):
                say(f"the output is lost ({error.strerror}).")


def _place(file: str, line: int | None, code: str | None) -> tuple[Piece, Piece]:
    return (words.one_line(f"  {file}:{line}"), "cyan"), words.one_line(f"   {code or ''}")


def _indented(text: str) -> str:
    """Indent all lines but the first, so that none can be mistaken for a verdict."""
    return re.sub(r"\n(?! )", "\n  ", text)


def _cause(finding: Finding) -> Iterator[tuple[Piece, ...]]:
    yield ((words.title(finding), "bold"),)
    if finding.file is not None:
        yield _place(finding.file, finding.line, finding.code)
    if finding.ref_file is not None and (finding.ref_file, finding.ref_line) != (finding.file, finding.line):
        yield *_place(finding.ref_file, finding.ref_line, finding.ref_code), ("   (reference)", "dim")
    for text in (finding.message, *finding.details):
        yield (f"  {_indented(text)}",)
    yield ((f"  {_indented(finding.evidence)}", "dim" if finding.confirmed else "yellow"),)


def _finding(finding: Finding) -> Iterator[tuple[Piece, ...]]:
    yield from _cause(finding)
    yield ("  fix: ", "bold"), _indented(finding.fix)
    for line in finding.diff.split("\n") if finding.diff else ():
        yield ((f"    {line}", _DIFF_STYLES.get(line[:1], "dim")),)
    if finding.fix_evidence:
        yield ((f"  {_indented(finding.fix_evidence)}", "dim" if finding.fix_verified else "yellow"),)
    if finding.workaround is not None:
        yield ("  or, unchanged: ", "bold"), _indented(finding.workaround)


def _lines(diagnosis: Diagnosis) -> Iterator[tuple[Piece, ...]]:
    diagnosis = words.with_command_once(diagnosis)
    headline, _, rest = words.visible(diagnosis.summary).partition("\n")
    yield ((headline, f"bold {_COLOURS[diagnosis.exit_status]}"),)
    if rest:
        yield (rest,)
    if diagnosis.tensors:
        yield (words.tensors(diagnosis, _TENSORS_SHOWN),)
    for finding in diagnosis.findings:
        yield ()
        yield from _finding(finding)
    if diagnosis.notes or diagnosis.folder:
        yield ()
    for note in diagnosis.notes:
        yield ("note: ", "bold"), _indented(note)
    if diagnosis.patch is not None:
        yield ("to apply the fixes: ", "bold"), words.one_line(words.patch_command(diagnosis.patch))
    if diagnosis.folder is not None:
        yield ((words.one_line(f"records: {diagnosis.folder}"), "dim"),)


def show(diagnosis: Diagnosis) -> None:
    screen = Screen(sys.stdout)
    if output_is_saved.get():
        diagnosis = words.reworded(diagnosis, words.with_stored_command)
    for pieces in _lines(diagnosis):
        screen.line(*pieces)


def as_text(diagnosis: Diagnosis) -> str:
    """What `show` prints, without styles. It is for test reports, so the command is as records store it."""
    diagnosis = words.reworded(diagnosis, words.with_stored_command)
    lines = ("".join(piece if isinstance(piece, str) else piece[0] for piece in each) for each in _lines(diagnosis))
    return "".join(f"{words.visible(line)}\n" for line in lines)


def show_page(path: os.PathLike[str]) -> None:
    Screen(sys.stdout).line(("page: ", "bold"), words.one_line(os.fspath(path)))


def say(text: str) -> None:
    """A word from samerun itself, kept apart from the command's output."""
    Screen(sys.stderr).line(("samerun: ", "bold"), text)


class TerminalProgress:
    """One line per run on stderr, and on a terminal a live count of its steps."""

    def __init__(self) -> None:
        self._screen = Screen(sys.stderr)
        self._status: Status | None = None
        self._began = 0.0

    def __enter__(self) -> TerminalProgress:
        if self._screen.console.is_interactive:
            self._status = self._screen.console.status("", refresh_per_second=4)
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status is not None:
            self._status.stop()
        self._screen.line()

    def begin(self, run: int, purpose: str) -> None:
        self._began = time.monotonic()
        self._screen.line((f"run {run}: {purpose}", "dim"))

    def advance(self, steps: int) -> None:
        if self._status is not None:
            self._status.update(f"{steps} steps, {time.monotonic() - self._began:.0f} s")

    def say(self, text: str) -> None:
        self._screen.line(text)

    def found(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            for pieces in [(), *_cause(finding)]:
                self._screen.line(*pieces)
        self._screen.line("\nTrying a fix on a copy of your source. Ctrl-C ends this and keeps the findings.")
