"""Make a diagnosis in a process of its own.

A diagnosis takes over the working folder, the environment and the signals. A notebook, a test session or a program
with threads cannot hand those over.
"""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from samerun import system
from samerun.errors import ConfigError, SamerunError
from samerun.findings import Diagnosis
from samerun.report import terminal

# The user's folder is taken off the path first: it may hold a `random.py` of its own.
_SERVE = "import sys; sys.path[:] = filter(None, sys.path); from samerun.api.child_process import serve; serve()"
_CALL, _RESULT = "call", "result"
_POLL_SECONDS = 0.2


@contextlib.contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Wait for other threads and test workers: a folder bears one diagnosis at a time."""
    import fcntl  # Windows lacks it, and must get as far as the refusal in `Setting.of`

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a network file system may have no lock for a folder
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork of the caller would keep it
        yield


@dataclass(frozen=True)
class Setting:
    """Where the command runs, and with which variables."""

    folder: Path
    environment: Mapping[str, str] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, folder: Path | None, variables: Mapping[str, object] | None) -> Setting:
        system.require_probe()
        if folder is not None and not folder.is_dir():
            raise ConfigError(f"cwd is {folder}, which is no folder.")
        # Kernels and test runners are often started without their environment being activated.
        search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        merged = {**os.environ, "PATH": search, **(variables or {})}
        return cls(folder or Path.cwd(), {name: str(value) for name, value in merged.items() if value is not None})

    def diagnose(self, call: Callable[[], Diagnosis]) -> Diagnosis:
        with tempfile.TemporaryDirectory(prefix="samerun-") as name:
            exchange = Path(name)
            (exchange / _CALL).write_bytes(pickle.dumps(call))
            status = self._run([sys.executable, "-c", _SERVE, name, str(os.getpid())])
            if status or not (exchange / _RESULT).exists():
                raise SamerunError(f"samerun's own process ended with status {status}. Its output, above, says why.")
            diagnosis: Diagnosis = pickle.loads((exchange / _RESULT).read_bytes())
        if diagnosis.folder is None:
            return diagnosis
        return dataclasses.replace(diagnosis, folder=os.path.relpath(self.folder.resolve() / diagnosis.folder))

    def _run(self, command: list[str]) -> int:
        # A notebook shows what goes to `sys.stdout`, which there is not this process's own output.
        relayed = sys.stdout is not sys.__stdout__ and sys.stdout is not None
        output, errors = (subprocess.PIPE, subprocess.STDOUT) if relayed else (None, None)
        # In a session of its own, so that it gets each Ctrl-C once, from here.
        process = subprocess.Popen(
            command, cwd=self.folder, env=self.environment, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            return _wait(process)
        except BaseException as error:
            process.send_signal(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
            _insist(process)
            raise
        finally:
            if process.stdout is not None:
                process.stdout.close()


def _wait(process: subprocess.Popen[bytes]) -> int:
    if process.stdout is None:
        return process.wait()
    decode, pipe = codecs.getincrementaldecoder("utf-8")("replace").decode, select.poll()
    pipe.register(process.stdout, select.POLLIN)
    while True:
        ended = process.poll() is not None  # a daemon that the command has left behind keeps the pipe open
        if pipe.poll(0 if ended else _POLL_SECONDS * 1000):
            if not (data := os.read(process.stdout.fileno(), 1 << 20)):
                return process.wait()
            sys.stdout.write(decode(data))
            sys.stdout.flush()
        if ended:
            return process.returncode


def _insist(process: subprocess.Popen[bytes]) -> None:
    """Wait until the user's files are back, and pass on each further Ctrl-C."""
    while process.returncode is None:
        try:
            _wait(process)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)


def _end_with(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def serve() -> None:
    exchange, caller = Path(sys.argv[1]), int(sys.argv[2])
    threading.Thread(target=_end_with, args=(caller,), daemon=True).start()
    terminal.output_is_saved.set(not sys.stdout.isatty())
    call = pickle.loads((exchange / _CALL).read_bytes())
    (exchange / _RESULT).write_bytes(pickle.dumps(call()))
