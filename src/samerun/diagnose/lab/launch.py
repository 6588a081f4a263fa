"""Start the user's command with the probe in it, and seal the record that it leaves."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import signal
import stat
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import samerun
from samerun import causes, signals
from samerun.diagnose.lab import offline, processes
from samerun.diagnose.lab.commands import start
from samerun.diagnose.lab.files.supervised import Request, SupervisedRun, Supervisor
from samerun.diagnose.lab.monitors import HaltMonitor, OutputMonitor
from samerun.record import supervision
from samerun.record.events import INTACT_FILE, Exited, Training, read_events
from samerun.record.plan import PLAN_FILE, PLAN_VARIABLE, AlignPlan, Plan
from samerun.record.run import MANIFEST_FILE, Ending, Run, RunManifest
from samerun.record.secrets import DIGEST_KEY_VARIABLE, redact, redact_command

_BOOT_FOLDER = str(Path(samerun.__file__).parent / "probe" / "boot")
_DIGEST_KEY = os.urandom(16).hex()
_input_starts: dict[tuple[int, int], int] = {}


def environment_for(plan: Plan, plan_file: Path) -> dict[str, str]:
    environment = dict(os.environ)
    environment[PLAN_VARIABLE] = str(plan_file)
    environment.setdefault(DIGEST_KEY_VARIABLE, _DIGEST_KEY)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT_FOLDER, os.environ.get("PYTHONPATH")]))
    for source in plan.pins.sources:
        environment |= causes.definition(source).variables(plan.pins)
    if isinstance(plan.command, AlignPlan):
        # Both frameworks let cuDNN compute in TF32 by default, which is as coarse as float16.
        environment["NVIDIA_TF32_OVERRIDE"] = "0"
    if plan.is_rerun:
        environment |= offline.variables(environment)
        environment["PYTHONUNBUFFERED"] = "1"  # or a killed run's last output would be lost
    return environment


class Launch:
    """One run, from its empty folder to its sealed record."""

    def __init__(self, command: Sequence[str], folder: Path, plan: Plan, host: dict[str, str]) -> None:
        self._command, self._folder = command, folder
        started = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        self._manifest = RunManifest(redact_command(command), started, host)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PLAN_FILE).write_text(plan.to_json())
        (folder / INTACT_FILE).touch()
        self._manifest.write(folder)
        self._environment = environment_for(plan, folder / PLAN_FILE)
        self._began = time.monotonic()

    def _ended_well(self, only: Collection[str] | None = None) -> bool:
        """The command's status may be that of a shell, which says nothing about the training in it."""
        events = list(read_events(self._folder))
        crashed = {event.stream: event.crashed for event in events if isinstance(event, Exited)}
        trainings = (each for each in events if isinstance(each, Training) and (only is None or each.stream in only))
        return not any(crashed.get(each.stream, not each.worker) for each in trainings)

    def _stopping(self, halts: HaltMonitor) -> Ending:
        """How a halted run ended. It failed if one of its trainings crashed and the shell went on to the next.

        Call this before the kill, which makes further processes crash.
        """
        return Ending.FAILED if (ended := halts.ended()) and not self._ended_well(ended) else Ending.STOPPED

    def _seal(self, ending: Ending | None, status: int | None, output: str = "") -> Run:
        if not (self._folder / INTACT_FILE).exists():
            ending = Ending.BROKEN
        ending = ending or (Ending.FINISHED if status == 0 and self._ended_well() else Ending.FAILED)
        manifest = self._manifest.sealed(self._folder, ending, status, time.monotonic() - self._began)
        try:
            manifest.write(self._folder)
        except OSError:
            manifest = dataclasses.replace(manifest, ending=Ending.BROKEN)
        return Run(self._folder, manifest, redact(output))

    def in_foreground(self) -> Run:
        """The user's real training, with this process's terminal, descriptors and signals."""
        return self._seal(None, wait_in_foreground(self._command, self._environment))

    def in_foreground_until_halted(self) -> Run:
        """The same, but ended once it halts where its plan says."""
        halts = HaltMonitor(self._folder)
        with supervision.running(self._folder), _foreground(self._command, self._environment) as process:
            while process.poll() is None:
                time.sleep(0.1)
                if halts.all_halted():
                    ending = self._stopping(halts)
                    processes.end_all(str(self._folder), below=process.pid)
                    process.kill()
                    process.wait()
                    return self._seal(ending, None)
        return self._seal(None, process.returncode)

    @contextlib.contextmanager
    def preloading(self, supervisor: Supervisor) -> Iterator[SupervisedRun]:
        """Have the command import its libraries and wait, until the block ends."""
        request = Request(self._command, self._environment, self._folder, is_preloader=True)
        (self._folder / MANIFEST_FILE).unlink()  # it is no run
        # Python sets up its streams for the kind of file that they are, so they are those of any other run.
        with (
            contextlib.closing(OutputMonitor(self._folder)) as printed,
            _input() as stdin,
            supervisor.running(request, stdin, printed.writing_end) as process,
        ):
            yield process

    def supervised(
        self,
        supervisor: Supervisor,
        timeout: float | None,
        on_progress: Callable[[int], None],
        untimed: Callable[[], bool] = bool,
        *,
        fork_of: Path | None = None,
    ) -> Run:
        """A run of a diagnosis: silent, and ended as soon as it has shown what the plan asked for.

        `untimed` tells that it waits for another run, whose timeout then stands for its own. With `fork_of`, this may
        raise `NotForkedError`, and can then be called again.
        """
        request, ending = Request(self._command, self._environment, self._folder, fork_of=fork_of), None
        printed, halts = OutputMonitor(self._folder), HaltMonitor(self._folder)
        try:
            with _input() as stdin, supervisor.running(request, stdin, printed.writing_end) as process:
                self._began = time.monotonic()
                printed.leave_writing_to_command()
                while ending is None and process.poll() is None:
                    printed.wait()
                    on_progress(printed.steps)
                    if halts.all_halted():
                        ending = self._stopping(halts)
                    elif timeout is not None and time.monotonic() - self._began > timeout and not untimed():
                        ending = Ending.TIMED_OUT
        finally:
            output = printed.close()
        return self._seal(ending, process.status, output)


@contextlib.contextmanager
def _foreground(command: Sequence[str], environment: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    process = start(command, environment, close_fds=False)

    def forward(number: int, _frame: object) -> None:
        if number != signal.SIGINT or not _owns_terminal():  # a terminal sends Ctrl-C to the command itself
            process.send_signal(number)

    with signals.handling(forward, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        yield process


def wait_in_foreground(command: Sequence[str], environment: dict[str, str]) -> int:
    with _foreground(command, environment) as process:
        return process.wait()


def _owns_terminal() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


@contextlib.contextmanager
def _input() -> Iterator[int]:
    """Every run reads a redirected file from where the first did. A pipe or terminal cannot be read twice."""
    is_file = False
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.fstat(0)).st_mode):
            # The offset is shared with the calling shell, which may be reading the same file in a loop.
            offset = _input_starts.setdefault((status.st_dev, status.st_ino), os.lseek(0, 0, os.SEEK_CUR))
            os.lseek(0, offset, os.SEEK_SET)
            is_file = True
    with open(os.devnull, "rb") as nothing:
        yield 0 if is_file else nothing.fileno()
