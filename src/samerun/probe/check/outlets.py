"""Notice what the script prints as a score, when it draws a picture, and when it reads the clock.

No framework tells these. They decide which of the numbers that a script computes are its results.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from samerun.callsite import direct_caller, is_users
from samerun.patching import Function, before, replace
from samerun.probe import imports

_PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".svg", ".pdf", ".pgm", ".ppm")
_PICTURE_WRITERS = (
    ("PIL.Image", "Image.save"),  # also behind torchvision, TensorBoard and the trackers
    ("cv2", "imwrite"),
    ("matplotlib.figure", "Figure.savefig"),
    ("matplotlib.pyplot", "show"),
)
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_LONGEST_LINE = 4000

_METRICS = (
    "acc|accuracy|auc|auroc|bleu|cer|corr|correlation|dice|err|error|f1|fid|hit|hits|hmean|hr|iou|kappa|logloss|loss|mae|"
    "map|mape|mcc|meteor|metric|miou|mrr|mse|ndcg|nll|pearson|perplexity|ppl|precision|psnr|r2|recall|return|reward|rmse|"
    "rouge[12l]?|score|spearman|ssim|top-?[15]|wer|准确率|精度|召回率|损失|得分"
)
# A name, as in `val_acc@1`, then only punctuation, then a decimal number or a percentage that is no time.
_SCORE = re.compile(
    rf"(?<![a-z])(?P<name>(?:{_METRICS})(?:@\d+)?)[\s'\":=：|│(\[]*(?:(?:np\.float\d+|tensor)\()?"
    r"(?P<number>[-+]?\d+(?:\.\d+(?:e[-+]?\d+)?|(?=%)))(?![\d.]*\s*(?:[mµun]?s|secs?|seconds|mins?|minutes|秒)\b)"
)
_TIME_BEFORE = re.compile(r"(?:time|took|elapsed|seconds)[a-z_/ ]*$")


class PrintedScore(NamedTuple):
    name: str
    number: str
    words: str
    """The words of its line. They tell one score from another of the same name."""


def printed_scores(line: str) -> Iterator[PrintedScore]:
    line = line.lower()
    for match in _SCORE.finditer(line):
        if not _TIME_BEFORE.search(line, max(0, match.start() - 24), match.start()):
            words = " ".join(re.findall(r"[^\W\d]+", line[: match.start()]))
            yield PrintedScore(match["name"], match["number"], words)


class Receiver(Protocol):
    def printed(self, score: PrintedScore) -> None: ...

    def picture_drawn(self) -> None: ...

    def clock_read(self) -> None: ...


class Outlets:
    """One for the process, whichever frameworks it imports. It patches nothing until it has a receiver."""

    def __init__(self) -> None:
        self._receivers: list[Receiver] = []

    def install_clocks(self) -> None:
        """Before the script's first line, which may be `from time import time`."""
        for name in _CLOCKS:
            replace(time, name, self._reading_clock)

    def tell(self, receiver: Receiver) -> None:
        self._receivers.append(receiver)
        if len(self._receivers) > 1:
            return
        for output in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(AttributeError):  # closed, or replaced by an object with slots
                replace(output, "write", self._writing)
        replace(builtins, "open", self._opening)
        io.open = builtins.open
        for module, attribute in _PICTURE_WRITERS:
            imports.after_import(module, functools.partial(self._follow_writer, module, attribute))

    def _each(self, tell: Callable[[Receiver], None]) -> None:
        for receiver in self._receivers:
            tell(receiver)

    def _follow_writer(self, module: str, attribute: str) -> None:
        *owners, name = attribute.split(".")
        owner = functools.reduce(getattr, owners, sys.modules[module])
        before(owner, name, lambda *_, **__: self._each(lambda receiver: receiver.picture_drawn()))

    def _reading_clock(self, original: Function) -> Function:
        def read() -> Any:
            if self._receivers and is_users(direct_caller()):
                self._each(lambda receiver: receiver.clock_read())
            return original()

        return read

    def _opening(self, original: Function) -> Function:
        def open_(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
            opened = original(file, mode, *args, **kwargs)
            is_path = isinstance(file, str | os.PathLike)
            if "w" in mode and is_path and os.fsdecode(file).lower().endswith(_PICTURE_ENDINGS):
                self._each(lambda receiver: receiver.picture_drawn())
            return opened

        return open_

    def _writing(self, original: Function) -> Function:
        unfinished = ""

        def write(text: str) -> Any:
            nonlocal unfinished
            written = original(text)
            *lines, unfinished = (unfinished + text).split("\n")
            unfinished = unfinished[-_LONGEST_LINE:]
            # A progress bar draws its line again and again, at moments that depend on the clock.
            for line in (each for each in lines if "\r" not in each and "\b" not in each):
                for score in printed_scores(line[:_LONGEST_LINE]):
                    for receiver in self._receivers:
                        receiver.printed(score)
            return written

        return write
