"""Notice the scores that a script prints or logs, its pictures, its other files, and its inference engines.

No framework tells of these. They decide which of the numbers that a script computes are its results.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, Protocol

from samerun.callsite import direct_caller, is_users
from samerun.frameworks.predictors import Prediction, Predictors
from samerun.patching import Function, before, replace
from samerun.probe import imports
from samerun.probe.session import Session
from samerun.record.file_changes import is_exempt

_PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".svg", ".pdf", ".pgm", ".ppm")
_PICTURE_WRITERS = (
    ("PIL.Image", "Image.save"),  # also behind torchvision, TensorBoard and the trackers
    ("cv2", "imwrite"),
    ("matplotlib.figure", "Figure.savefig"),
    ("matplotlib.pyplot", "show"),
)
# Each of these is a method that takes a name and a value, or a dict of them.
_LOGGERS = (
    ("lightning.pytorch.core.module", "LightningModule.log"),
    ("pytorch_lightning.core.module", "LightningModule.log"),
    ("torch.utils.tensorboard.writer", "SummaryWriter.add_scalar"),
    ("tensorboardX.writer", "SummaryWriter.add_scalar"),
    ("visualdl.writer.writer", "LogWriter.add_scalar"),
    ("wandb.sdk.wandb_run", "Run.log"),
)
_LONGEST_LINE = 4000
_MOST_LOGGED = 100

_METRICS = (
    "acc|accuracy|auc|auroc|bleu|cer|corr|correlation|dice|f1|fid|hit|hits|hmean|hr|iou|kappa|logloss|loss|mae|map|mape|"
    "mcc|meteor|metric|miou|mrr|mse|ndcg|nll|pearson|perplexity|ppl|precision|psnr|r2|recall|return|reward|rmse|"
    "rouge[12l]?|score|spearman|ssim|top-?[15]|wer|准确率|精度|召回率|损失|得分|"
    "(?:test|val|valid|validation|mean|absolute|squared)[ _/]err(?:or)?|error[ _]rate"
)
_TIME = r"(?<![a-z])(?:time|runtime|took|elapsed|latency|speed|secs?|seconds)(?![a-z])|耗时|用时"
_UNIT = r"\s*\(?(?:[mµun]?s|secs?|seconds|mins?|minutes|[kmg]i?b|[a-z]+/s|秒)(?![a-z])"
# A name, a few words of the same clause, and a decimal number, a percentage or a count such as 21/64.
_SCORE = re.compile(
    rf"(?<![a-z])(?P<name>(?:{_METRICS})(?:@\d+)?)(?![a-z])(?P<between>[^,;/\\\n]{{0,40}}?)(?<![\d.])"
    rf"(?P<number>[-+]?\d+(?:\.\d+(?:e[-+]?\d+)?|/\d+|(?= ?%)))(?![\d.]*(?:\d|{_UNIT}))"
)
_HELD_OUT = re.compile(r"(?:(?<![a-z])(?:val|valid|validation|dev|test|eval)(?![a-z])|验证|测试)(?!.*train)")
_TIME_BEFORE = re.compile(rf"(?:{_TIME})[a-z_/ ]*$")


class NamedScore(NamedTuple):
    name: str
    number: str
    words: str
    """The words before the number. They tell one score from another of the same name."""

    @property
    def is_of_held_out_data(self) -> bool:
        """As in "val_loss" or "test set accuracy"."""
        return bool(_HELD_OUT.search(self.words))


def named_scores(line: str) -> Iterator[NamedScore]:
    line = line.lower()
    for match in _SCORE.finditer(line):
        if not _TIME_BEFORE.search(line, max(0, match.start() - 24), match.start()) and not re.search(
            _TIME, match["between"]
        ):
            words = " ".join(re.findall(r"[^\W\d]+", line[: match.start("number")]))
            yield NamedScore(match["name"], match["number"], words)


class Receiver(Protocol):
    def reported(self, score: NamedScore) -> None: ...

    def logged(self, value: object) -> None:
        """Something other than a plain number is given to a logger, such as a tensor or a metric object."""

    def picture_drawn(self) -> None: ...

    def file_opened(self, path: str, file: IO[Any], *, binary: bool) -> None:
        """To be written anew. It is no picture."""

    def predicted(self, prediction: Prediction) -> None: ...


class Outlets:
    """One for the process, whichever frameworks it imports. It patches nothing until it has a receiver."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._receivers: list[Receiver] = []

    def tell(self, receiver: Receiver) -> None:
        self._receivers.append(receiver)
        if len(self._receivers) > 1:
            return
        for output in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(AttributeError):  # closed, or replaced by an object with slots
                replace(output, "write", self._writing)
        replace(builtins, "open", self._opening)
        io.open = builtins.open
        _follow(_PICTURE_WRITERS, self._drawing)
        _follow(_LOGGERS, self._logging)
        _follow([("json", "dump")], self._dumping)
        Predictors(receiver.predicted, self._session.guarded).follow(imports.after_import)

    def _drawing(self, *_: Any, **__: Any) -> None:
        for receiver in self._receivers:
            receiver.picture_drawn()

    def _report(self, line: str) -> None:
        for score in named_scores(line[:_LONGEST_LINE]):
            for receiver in self._receivers:
                receiver.reported(score)

    def _logging(self, _logger: object, name: object = None, value: object = None, *_: Any, **__: Any) -> None:
        entries = list(name.items())[:_MOST_LOGGED] if isinstance(name, dict) else [(name, value)]
        for key, each in entries:
            if isinstance(each, float) or (type(each).__module__ == "numpy" and getattr(each, "ndim", 1) == 0):
                self._report(f"{key}: {each}")
            elif type(each) is dict and isinstance(name, dict):
                self._logging(None, {f"{key} {inner}": part for inner, part in each.items() if type(part) is not dict})
            else:
                for receiver in self._receivers:
                    receiver.logged(each)

    def _dumping(self, value: object = None, *_: Any, **__: Any) -> None:
        if isinstance(value, dict) and is_users(direct_caller()):
            self._logging(None, value)

    def _opening(self, original: Function) -> Function:
        def open_(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
            opened = original(file, mode, *args, **kwargs)
            if "w" not in mode or not isinstance(file, str | os.PathLike):
                return opened
            if (path := os.fsdecode(file)).lower().endswith(_PICTURE_ENDINGS):
                self._drawing()
            elif not is_exempt(os.path.abspath(path)) and "tfevents" not in path:
                for receiver in self._receivers:
                    receiver.file_opened(os.path.abspath(path), opened, binary="b" in mode)
            return opened

        return open_

    def _writing(self, original: Function) -> Function:
        unfinished = ""

        def write(text: str) -> Any:
            nonlocal unfinished
            written = original(text)
            *lines, unfinished = (unfinished + text).split("\n")
            unfinished = unfinished[-_LONGEST_LINE:]
            for line in lines:
                # A progress bar redraws itself at moments that depend on the clock. tqdm wipes it before a message.
                message = re.split(r"\r +\r", line)[-1]
                if "\r" not in message and "\b" not in message:
                    self._report(message)
            return written

        return write


def _follow(functions: Iterable[tuple[str, str]], action: Callable[..., None]) -> None:
    """Call `action` before each of these, once its module has been imported."""

    def patch(module: str, attribute: str) -> None:
        *owners, name = attribute.split(".")
        with contextlib.suppress(AttributeError):  # a release without it
            before(functools.reduce(getattr, owners, sys.modules[module]), name, action)

    for module, attribute in functions:
        imports.after_import(module, functools.partial(patch, module, attribute))
