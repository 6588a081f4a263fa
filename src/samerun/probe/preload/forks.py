"""A preloader's life: import the script's libraries under the pins, then fork once for each experiment that suits.

Only the forks run the script. A preloader that cannot stand in for a fresh process exits, and experiments start anew.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samerun import frameworks
from samerun.callsite import user_file
from samerun.errors import SamerunError
from samerun.probe.core.lineage import CLAIMS_FOLDER
from samerun.probe.preload.libraries import Libraries
from samerun.probe.session import Session
from samerun.record import supervision
from samerun.record.events import EVENTS_FILE, INTACT_FILE, Sighting, read_events
from samerun.record.plan import PLAN_FILE, PLAN_VARIABLE, CheckPlan, Pins, Plan

_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}
"""pyarrow starts this one. It only gives freed memory back to the system."""
_OWN_FILES = (PLAN_FILE, INTACT_FILE, supervision.RUNNING_FILE, supervision.PRELOADED_FILE)
_exit = os._exit  # before the tracker follows it
# Unlike `os.fork`, this runs no Python handler. Those would reseed `random`, and name the fork as a worker.
_fork = ctypes.PyDLL(None).fork


def _shared_with_forks() -> set[str]:
    """This process's descriptors and writable shared memory. What one fork did to them, the next would find."""
    maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return {*os.listdir("/proc/self/fd"), *(line for line in maps if line.split()[1] == "rw-s")}


def _has_threads_or_children() -> bool:
    if not (child := _fork()):  # OpenBLAS ends its threads at a fork, and starts them again when it needs them
        _exit(0)
    os.waitpid(child, 0)
    others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    if {Path(f"/proc/self/task/{each}/comm").read_text().strip() for each in others} - _FORK_SAFE_THREADS:
        return True
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _gives_the_same(sighting: Sighting, ours: Pins, theirs: Pins) -> bool:
    def variant(pins: Pins) -> int | None:
        return pins.variant if pins.releases(sighting.source, sighting.site) else None

    return variant(ours) == variant(theirs) and all(line.source is not sighting.source for line in theirs.draws)


class _Preloader:
    def __init__(self, session: Session, orders: int, begin: Callable[[], None]) -> None:
        self._session, self._begin = session, begin
        self._orders = socket.socket(fileno=orders)
        self._orders.set_inheritable(False)
        self._libraries: Libraries | None = None
        self._experiment: int | None = None
        """In a fork, and in the processes that it forks in turn: the id of the one that runs the script."""

    def audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        """The interpreter announces the script when all is set up for it, and runs it once this hook has returned."""
        handlers: dict[str, Callable[..., None]] = {
            "cpython.run_file": lambda path: self._serve(Libraries(path, is_module=False)),
            "cpython.run_module": lambda name: self._serve(Libraries(name, is_module=True)),
            "exec": self._on_code,
            "os.putenv": self._on_variable,
            "os.unsetenv": self._on_variable,
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                with self._session.guarded():
                    handlers[event](*arguments)

        hook.__cantrace__ = True  # type: ignore[attr-defined]
        return hook

    def _on_code(self, code: Any) -> None:
        is_ours = self._libraries is not None and code is self._libraries.running
        if self._experiment is None and not is_ours and user_file(code.co_filename):
            raise SamerunError("A library or a `sitecustomize` runs the user's own code.")

    def _on_variable(self, name: bytes, value: bytes | None = None) -> None:
        """A variable that is set too late to act ends the experiment, which is then repeated in a fresh process."""
        if self._libraries is not None and self._experiment is not None:
            text = None if value is None else os.fsdecode(value)
            if self._libraries.read_early.get(os.fsdecode(name), text) != text:
                os.kill(self._experiment, signal.SIGKILL)

    def _serve(self, libraries: Libraries) -> None:
        """Returns only in a fork."""
        self._libraries = libraries
        with open(os.devnull, "wb") as nothing:  # nobody reads a preloader's output
            os.dup2(nothing.fileno(), 1)
            os.dup2(nothing.fileno(), 2)
        self._load(libraries)
        touched = [each for each in read_events(self._session.folder) if isinstance(each, Sighting)]
        while True:
            message, descriptors, _, _ = socket.recv_fds(self._orders, 4096, 2)
            if not message:
                _exit(0)
            folder, (output, link) = Path(os.fsdecode(message)), descriptors
            plan = Plan.from_json((folder / PLAN_FILE).read_text())
            if self._suits(plan, touched, libraries) and _fork_for_supervisor():
                self._become(plan, folder, output, link)
                return
            os.close(output)
            os.close(link)

    def _load(self, libraries: Libraries) -> None:
        session, shared = self._session, _shared_with_forks()
        libraries.load()
        # A GPU's driver shows in both: it opens its device, and starts threads.
        if _shared_with_forks() != shared or _has_threads_or_children():
            raise SamerunError("A library holds something that a fork cannot take along.")
        if set(os.listdir(session.folder)) - {*_OWN_FILES, EVENTS_FILE, CLAIMS_FOLDER}:
            raise SamerunError("A library has run a model.")
        if not any(name in sys.modules for name in frameworks.NAMES):
            raise SamerunError("The script imports no framework at its start.")
        (session.folder / supervision.PRELOADED_FILE).touch()

    def _suits(self, plan: Plan, touched: list[Sighting], libraries: Libraries) -> bool:
        """Whether the imports would have gone the same way under this plan."""
        command, ours = plan.command, self._session.plan.pins
        return (
            isinstance(command, CheckPlan)
            and command.evaluation_mode_at is None  # its listener is chosen as the framework is imported
            and all(_gives_the_same(sighting, ours, plan.pins) for sighting in touched)
            and (not command.edited or libraries.suit(command.edited))
        )

    def _become(self, plan: Plan, folder: Path, output: int, link: int) -> None:
        os.environ[PLAN_VARIABLE] = str(folder / PLAN_FILE)
        self._experiment = os.getpid()
        self._orders.close()
        os.setsid()
        os.write(link, str(self._experiment).encode())
        if not os.read(link, 1):  # the supervisor now knows this process, or has given up on the run
            _exit(0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.close(link)
        shutil.copytree(self._session.folder, folder, ignore=shutil.ignore_patterns(*_OWN_FILES), dirs_exist_ok=True)
        importlib.invalidate_caches()
        # Under a new process id, `tempfile` would begin another sequence of names. Nothing public prevents that.
        if hasattr(names := getattr(sys.modules.get("tempfile"), "_name_sequence", None), "_rng_pid"):
            vars(names)["_rng_pid"] = self._experiment
        self._session.adopt(plan, folder)
        self._begin()


def _fork_for_supervisor() -> bool:
    """True in the fork. Its parent exits at once, which makes it the supervisor's child, as a fresh run is."""
    if (between := _fork()) != 0:
        if between > 0:
            os.waitpid(between, 0)
        return False
    between = os.getpid()
    if _fork() != 0:
        _exit(0)
    while os.getppid() == between:
        time.sleep(0.001)
    return True


def install(session: Session, orders: int, begin: Callable[[], None]) -> None:
    """`orders` is the socket from the supervisor. Each fork calls `begin` once it has its own plan."""
    sys.addaudithook(_Preloader(session, orders, begin).audit_hook())
