"""`samerun.check`, `samerun.audit`, `samerun.watch` and `samerun.align`: the commands, for a caller in Python."""

from __future__ import annotations

import functools
import numbers
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from samerun.api import diagnosing, regression
from samerun.api.child_process import Setting, folder_lock
from samerun.diagnose.lab.commands import parse_command
from samerun.errors import ConfigError
from samerun.findings import Diagnosis

if TYPE_CHECKING:
    from typing_extensions import Unpack

AnyPath = str | os.PathLike[str]
Command = AnyPath | Sequence[AnyPath | float]
Steps = int | Literal["all"] | None

_PYTHON = Path(sys.executable).name


class Where(TypedDict, total=False):
    cwd: AnyPath | None
    """The folder in which the command runs."""
    env: Mapping[str, object] | None
    """Variables to add, or with None to take away."""


class Options(Where, total=False):
    out: AnyPath | None
    """The folder for the records."""
    json_file: AnyPath | None


def _words(command: Command, name: str, setting: Setting) -> list[str]:
    if isinstance(command, os.PathLike) or (isinstance(command, str) and os.path.isfile(setting.folder / command)):
        script = os.fspath(command)
        words = [script if script.endswith(".py") else os.path.join(os.curdir, script)]
    elif isinstance(command, str):
        try:
            is_script = shlex.split(command)[0].endswith(".py")
            words = parse_command(f"{shlex.quote(_PYTHON)} {command}" if is_script else command)
        except (ValueError, IndexError):
            raise ConfigError(f"{name} is empty, or has a quote that is not closed.") from None
    elif isinstance(command, list | tuple) and all(isinstance(w, str | os.PathLike | numbers.Real) for w in command):
        words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command]
    else:
        raise ConfigError(
            f'{name} must be a string such as "python train.py", a path, or a list of words, but this is a '
            f"{type(command).__name__}" + (" with something else in it." if isinstance(command, list | tuple) else ".")
        )
    if not words:
        raise ConfigError(f'{name} is empty. For example: "python train.py"')
    return [_PYTHON, *words] if words[0].endswith(".py") else words


def _count(value: object, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def _limit(steps: Steps) -> int | None:
    return None if steps in (None, "all") else _count(steps, "steps", 1)


def _seconds(timeout: object) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise ConfigError(f"timeout is {timeout!r}, but must be a number of seconds above 0, or None.")
    return float(timeout)


def _path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path).expanduser().absolute()


def _setting(options: Where, allowed: type[Where]) -> Setting:
    if unknown := [name for name in options if name not in allowed.__annotations__]:
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    return Setting.of(_path(options.get("cwd")), options.get("env"))


def _outputs(options: Options) -> dict[str, Any]:
    return {"out": _path(options.get("out")), "json_file": _path(options.get("json_file"))}


def _in_turn(setting: Setting, call: Callable[[], Diagnosis]) -> Diagnosis:
    with folder_lock(setting.folder):
        return setting.diagnose(call)


def check(
    command: Command,
    *,
    steps: Steps = 200,
    runs: int = 2,
    timeout: float | None = None,
    resume_with: Command | None = None,
    patch: AnyPath | None = None,
    **options: Unpack[Options],
) -> Diagnosis:
    """Tell whether a training command repeats, and if not, why. Its files are left as they were.

    With `resume_with`, tell instead whether that command goes on from a checkpoint as if the run had never stopped.
    The command runs in the folder `cwd`, with the variables of `env` added. Records go to `out`, and the result also
    to `json_file`. The edits that were shown to cure the findings go to the file `patch`, for `patch -p1` in `cwd`.
    """
    setting = _setting(options, Options)
    resume = None if resume_with is None else shlex.join(_words(resume_with, "resume_with", setting))
    call = functools.partial(
        diagnosing.check, _words(command, "command", setting), steps=_limit(steps), runs=_count(runs, "runs", 2),
        timeout=_seconds(timeout), resume_with=resume, patch=_path(patch), **_outputs(options),
    )  # fmt: skip
    return _in_turn(setting, call)


def audit(
    command: Command,
    *,
    steps: Steps = 200,
    timeout: float | None = None,
    accept: str | Sequence[str] = (),
    **options: Unpack[Options],
) -> Diagnosis:
    """Find the silent mistakes in one run of a training command. Its files are left as they were.

    Each of `accept` is `KIND` or `KIND:FILE:LINE`. `cwd`, `env`, `out` and `json_file` are those of `check`.
    """
    setting = _setting(options, Options)
    call = functools.partial(
        diagnosing.audit, _words(command, "command", setting), steps=_limit(steps), timeout=_seconds(timeout),
        accept=[accept] if isinstance(accept, str) else list(accept), **_outputs(options),
    )  # fmt: skip
    return _in_turn(setting, call)


def watch(
    command: Command,
    *,
    steps: Steps = "all",
    stop: bool = False,
    resume_with: Command | None = None,
    **options: Unpack[Options],
) -> Diagnosis:
    """Run a command as real training, and if it overflows, find the op and line that made the harmful value.

    Where that takes a rerun, the command `resume_with` is run in its place, to start from the last checkpoint.
    `cwd`, `env`, `out` and `json_file` are those of `check`.
    """
    setting = _setting(options, Options)
    words = _words(command, "command", setting)
    resume = None if resume_with is None else shlex.join(_words(resume_with, "resume_with", setting))
    return setting.diagnose(
        functools.partial(
            diagnosing.watch, words, steps=_limit(steps), stop=stop, resume_with=resume, **_outputs(options)
        )
    )


def align(
    ref: Command,
    port: Command,
    *,
    steps: int = 20,
    mapping: AnyPath | None = None,
    timeout: float | None = None,
    **options: Unpack[Options],
) -> Diagnosis:
    """Find where the command `port` first departs from `ref`. Their files are left as they were.

    `cwd`, `env`, `out` and `json_file` are those of `check`.
    """
    setting = _setting(options, Options)
    call = functools.partial(
        diagnosing.align, shlex.join(_words(ref, "ref", setting)), shlex.join(_words(port, "port", setting)),
        steps=_count(steps, "steps", 1), mapping=_path(mapping), timeout=_seconds(timeout), **_outputs(options),
    )  # fmt: skip
    return _in_turn(setting, call)


def against_record(
    command: Command, record: Path, *, steps: Steps, timeout: float | None, **where: Unpack[Where]
) -> Diagnosis:
    """Run a command once, and compare it with the record in a folder. Its files are left as they were."""
    setting = _setting(where, Where)
    call = functools.partial(
        regression.against_record, _words(command, "command", setting), record.absolute(), steps=_limit(steps),
        timeout=_seconds(timeout),
    )  # fmt: skip
    return _in_turn(setting, call)
