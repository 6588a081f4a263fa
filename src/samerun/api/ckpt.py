"""`samerun ckpt`. Each function returns the command's exit status, and imports only what it needs."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samerun.checkpoints import saved, summary
from samerun.checkpoints.stored import Unreadable
from samerun.errors import CheckpointError, SamerunError, explain
from samerun.findings import Verdict
from samerun.report import as_json, terminal
from samerun.report import checkpoints as report

if TYPE_CHECKING:
    from samerun.checkpoints.convert import Hints

_Outcome = tuple[int, Mapping[str, Any]]
_UNDESCRIBED = dict.fromkeys(("framework", "role", "optimizer", "step"))
_STATUS = {Verdict.IDENTICAL: 0, Verdict.DIVERGED: 1, Verdict.INCONCLUSIVE: 2}
_FILE_SUFFIX = re.compile(r"\.([A-Za-z]+|h5)")
"""Unlike the end of a folder's name such as `ernie-3.0-base` or `tagger.v2`."""


def _attempt(work: Callable[[], _Outcome], on_failure: Mapping[str, Any]) -> _Outcome:
    try:
        return work()
    except (SamerunError, OSError) as error:
        message = explain(error).replace("\n", "\\n").replace(" with --out", "")
        terminal.say(message)
        damage = error.damage.value if isinstance(error, Unreadable) else "refused"
        return 2, {**on_failure, "error": damage, "message": message}


def _run(work: Callable[[], _Outcome], on_failure: Mapping[str, Any], json_file: Path | None) -> int:
    if json_file is None:
        return _attempt(work, on_failure)[0]
    try:
        as_json.require_replaceable(json_file)
        status, fields = _attempt(work, on_failure)
        report.write_json(fields, json_file)
    except SamerunError as error:
        terminal.say(str(error))
        return 2
    except OSError as error:
        terminal.say(f"--json {json_file} was not written: {error.strerror}.")
        return 2
    return status


def inspect(path: Path, *, tensors: bool = False, json_file: Path | None = None) -> int:
    """Say what a file, a folder or a prefix holds. A folder of several checkpoints has each described."""

    def describe_each(paths: Iterable[Path]) -> tuple[int, list[Mapping[str, Any]]]:
        each = [_attempt(functools.partial(describe, one), {"path": one, **_UNDESCRIBED}) for one in paths]
        return max((status for status, _ in each), default=0), [fields for _, fields in each]

    def describe(path: Path) -> _Outcome:
        try:
            found = summary.summarise(path)
        except saved.SeveralCheckpoints as several:
            status, each = describe_each(several.choices)
            return status, {"path": path, **_UNDESCRIBED, "checkpoints": each}
        report.show_summary(found, tensors=tensors)
        _, each = describe_each(found.subfolders)  # one that cannot be read has its error in its own entry
        return 0, {**report.summary_fields(found), "subfolders": each}

    return _run(lambda: describe(path), {"path": path, **_UNDESCRIBED}, json_file)


def diff(first: Path, second: Path, *, tolerance: float = 0.0, json_file: Path | None = None) -> int:
    """Compare two checkpoints by name."""
    from samerun.checkpoints import compare

    def work() -> _Outcome:
        comparison = compare.compare(first, second, tolerance)
        report.show_comparison(comparison)
        return _STATUS[comparison.verdict], report.comparison_fields(comparison)

    return _run(work, {"verdict": Verdict.INCONCLUSIVE}, json_file)


def convert(src: Path, dst: Path, hints: Hints, *, force: bool = False) -> int:
    """Write a checkpoint in the format that the suffix of `dst` names, or a model's folder as the other library's."""
    from samerun.checkpoints import writing
    from samerun.checkpoints.convert import Hints
    from samerun.checkpoints.paddlenlp import folder

    def converted() -> writing.Converted:
        names_format = dst.name.endswith(tuple(writing.WRITERS))
        if not names_format and (dst.is_dir() or not _FILE_SUFFIX.fullmatch(dst.suffix)):
            if hints != Hints():
                raise CheckpointError(
                    f"{dst} has no suffix of a file, and a model's folder is converted with no option but --force. "
                    f"Leave the others out, or end the name with one of {', '.join(writing.WRITERS)}."
                )
            return folder.convert(src, dst, force=force)
        if dst.suffix == ".pdparams" and hints == Hints() and folder.is_for_paddlenlp(src):
            return folder.convert_weights(src, dst, force=force)
        return writing.convert_file(src, dst, hints, force=force)

    def work() -> _Outcome:
        report.show_converted(converted())
        return 0, {}

    return _attempt(work, {})[0]
