"""`samerun train`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from samerun import frameworks, system, tasks
from samerun.api import status
from samerun.api.trainer import Trainer
from samerun.checkpoints import own
from samerun.errors import CheckpointError, ConfigError, SamerunError
from samerun.report import terminal
from samerun.tasks import config_file
from samerun.tasks.config import TaskConfig, TextData
from samerun.tasks.paddleocr import Translation, translated
from samerun.training import folder, setup
from samerun.training.job import Result
from samerun.training.sections import validated
from samerun.training.settings import SKIP_EMPTY
from samerun.training.storage import Start

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def _say_once(text: str) -> None:
    if _leads():
        terminal.say(text)


@contextlib.contextmanager
def _in_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError("\n".join(f"{path}: {line}" for line in str(error).splitlines())) from None


@contextlib.contextmanager
def _in_the_users_keys(given: Translation) -> Iterator[None]:
    try:
        yield
    except SamerunError as error:
        error.args = (given.reworded(str(error)),)
        raise


def _read(path: Path, overrides: Sequence[str], init_from: Path | None = None) -> Translation:
    values = config_file.read(path, overrides)
    with _in_file(path):
        return translated(values, path.parent, init_from)


def _checked(path: Path, given: Translation) -> tuple[tasks.Task, TaskConfig]:
    with _in_the_users_keys(given), _in_file(path):
        task = tasks.named(given.values.get("task"))
        values = config_file.with_defaults(given.values, task.Config.defaults)
        return task, validated(task.Config, values, context={"folder": given.folder})


def read_config(path: Path, overrides: Sequence[str]) -> tuple[tasks.Task, TaskConfig]:
    """As the command reads it, for a script that changes the job before it trains."""
    return _checked(path, _read(path, overrides))


def _encoded_as_begun(config: TaskConfig, run: Path) -> TaskConfig:
    """A run whose checkpoints have format 1 left empty texts out of its pairs, and must go on doing so."""
    data = getattr(config, "data", None)
    if not isinstance(data, TextData) or "skip_empty" in data.model_fields_set or len(data.text) < 2:
        return config
    for checkpoint in reversed(own.folders(run)):
        with contextlib.suppress(CheckpointError):  # the trainer reports it, and takes the one before
            manifest = own.read_manifest(checkpoint)[0]
            skipped = manifest.format == 1 or manifest.settings.get(SKIP_EMPTY, False)
            return config.model_copy(update={"data": data.model_copy(update={"skip_empty": skipped})})
    return config


def _keep_freed_memory() -> None:
    """glibc returns each large block to the system at once, and the next step pays a page fault for every 4 KB."""
    if not system.WINDOWS and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def _relaunch_on_gpus(config: TaskConfig, procs: int | None) -> None:
    """A process that has looked at a GPU cannot fork workers, so torchrun starts them instead."""
    backend = frameworks.backend("torch")
    if (procs or 1) > 1 and backend.collectives.launched() is None and setup.device_for(config.train, backend) == "gpu":
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--nnodes=1"]
        launcher = [sys.executable, "-m", "samerun.frameworks.torch.launcher", *local, f"--nproc-per-node={procs}"]
        os.execv(sys.executable, [*launcher, "-m", "samerun", *sys.argv[1:]])


def _train(
    path: Path, out: Path | None, procs: int | None, resume: bool, init_from: Path | None, overrides: Sequence[str]
) -> Result:
    given = _read(path, overrides, init_from)
    if (out := out or given.out) is None:
        raise ConfigError("--out is missing. Give a folder for the model, the checkpoints and the record.")
    start = Start(resume, given.init_from, given.resume_from)
    if _leads():
        folder.check_free(out, resume=start.resumes_in(out))
    task, config = _checked(path, given)
    config = _encoded_as_begun(config, out) if start.resumes_in(out) else config
    if not system.WINDOWS:
        _relaunch_on_gpus(config, procs)
    for note in given.notes:
        _say_once(note)
    if given.wants_gpu and not frameworks.backend("torch").runtime.gpus():
        _say_once("warning: Global.use_gpu is true, but torch finds no GPU. Training goes on with the CPU")
    _keep_freed_memory()
    with _in_the_users_keys(given):
        trainer = Trainer(**vars(task.prepare(config, lambda text: _say_once(given.reworded(text)))))
        gc.freeze()  # else each worker's first collection copies every page of the imported modules
        return trainer.fit(out, procs=procs, **vars(start))


def command(
    config: Path, out: Path | None, *, procs: int | None, resume: bool, init_from: Path | None, overrides: Sequence[str]
) -> int:
    """Returns the exit status."""
    work = functools.partial(_train, config, out, procs, resume, init_from, overrides)
    return status.of(work, "training", "interrupted. To go on from the last checkpoint, add --resume.")
