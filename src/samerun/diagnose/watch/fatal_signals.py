"""A training process that a signal killed: which signal, at which step, and on which line."""

from __future__ import annotations

import re
from dataclasses import dataclass

from samerun.callsite import Site, short_path, user_file
from samerun.record.run import Run
from samerun.record.watch import STACK_FILES

_SIGNALS = {"Floating": "SIGFPE", "Segmentation": "SIGSEGV", "Aborted": "SIGABRT", "Bus": "SIGBUS", "Illegal": "SIGILL"}
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_OUR_FILES = re.compile(r"[/\\]samerun[/\\](frameworks|probe)[/\\]")
_FRAMES_SHOWN = 20


@dataclass(frozen=True)
class FatalSignal:
    signal: str
    stream: str
    step: int
    site: Site | None
    stack: tuple[str, ...]

    def describe(self) -> str:
        who = "the training" if self.stream == "main" else self.stream
        return f"{who} was killed by {self.signal} at step {self.step}"


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[found.lastindex or 1], 16)), text)


def find(run: Run) -> FatalSignal | None:
    """The process that a signal killed, if any. Deletes the empty stack files of the other processes."""
    found = []
    for path in sorted(run.folder.glob(STACK_FILES)):
        text, stream = path.read_text(errors="replace"), path.stem.partition("-")[2]
        if not (header := re.search(r"Fatal Python error: (\w+)", text)):
            path.unlink()
            continue
        frames = [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in _FRAME.findall(text)]
        frames = [frame for frame in frames if not _OUR_FILES.search(frame[0])]
        site = next((Site(own, line) for file, line, _ in frames if (own := user_file(file))), None)
        lines = [f"  {short_path(file)}:{line} in {name}" for file, line, name in frames[:_FRAMES_SHOWN]]
        stack = ("Python stack, innermost first:", *lines) if lines else ("The thread was running no Python code.",)
        step = run.manifest.steps.get(stream, run.step_count)
        found.append(FatalSignal(_SIGNALS.get(header[1], "a signal"), stream, step, site, stack))
    # The other ranks abort when they lose their peer.
    return min(found, key=lambda fatal: (fatal.signal == "SIGABRT", fatal.step), default=None)
