"""samerun's side of the supervisor: start it, and have it start and end reruns."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from multiprocessing.connection import Connection
from pathlib import Path

from samerun import signals
from samerun.diagnose.lab import processes
from samerun.diagnose.lab.commands import cannot_start
from samerun.diagnose.lab.files.workspace import Workspace
from samerun.errors import SamerunError
from samerun.record.supervision import RUNNING_FILE

NO_SECCOMP_VARIABLE = "SAMERUN_NO_SECCOMP"
# The user's folder is taken off the path first: it may hold a `select.py` of its own.
_MAIN = f"import sys; sys.path[:] = filter(None, sys.path); from {__package__}.supervisor import main; main()"


class Order(Enum):
    START = b"s"
    """Comes with a new connection, and the command's input and output. Shutting that connection ends the run."""
    STOP_WATCHING = b"w"
    """Comes with a new connection, which the supervisor closes when it is done."""
    QUIT = b"q"


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    environment: dict[str, str]
    folder: Path
    is_preloader: bool = False
    fork_of: Path | None = None
    """The folder of the preloader that is to start the run, in place of the command."""


class NotForkedError(Exception):
    """The preloader cannot start this run, or no preloader can be used here. The script has not begun."""


@contextlib.contextmanager
def _needing_supervisor() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise SamerunError("the process that supervises the reruns has died, so they were ended.") from None


class SupervisedRun:
    """The supervisor sends None once the command has started, and then its exit status; or an error at any time."""

    def __init__(self, connection: Connection) -> None:
        self.status: int | None = None
        self._connection = connection

    def receive(self) -> None:
        with _needing_supervisor():
            message = self._connection.recv()
        if isinstance(message, Exception):
            raise message
        self.status = message

    def poll(self) -> int | None:
        if self.status is None and self._connection.poll():
            self.receive()
        return self.status


class Supervisor:
    def __init__(self, workspace: Workspace, records: Path) -> None:
        self._control, theirs = socket.socketpair()
        paths = workspace.claim.file, workspace.journal.folder, records.resolve()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def _order(self, order: Order, *descriptors: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, _needing_supervisor():
            socket.send_fds(self._control, [order.value], [theirs.fileno(), *descriptors])
        return ours

    @contextlib.contextmanager
    def running(self, request: Request, stdin: int, output: int) -> Iterator[SupervisedRun]:
        """All the command's processes are gone when the block has ended."""
        link = self._order(Order.START, stdin, output)
        with link, Connection(link.dup().detach()) as connection:
            try:
                with _needing_supervisor():
                    connection.send(request)
                run = SupervisedRun(connection)
                try:
                    run.receive()
                except OSError as error:
                    raise cannot_start(request.command, error) from error
                yield run
            finally:
                with signals.uninterrupted():
                    with contextlib.suppress(OSError):
                        link.shutdown(socket.SHUT_WR)
                        while link.recv(4096):
                            pass
                    if (request.folder / RUNNING_FILE).exists():  # the supervisor has died
                        processes.end_all(str(request.folder))
                        (request.folder / RUNNING_FILE).unlink()

    def stop_watching(self) -> None:
        """Before samerun itself changes the user's files."""
        with contextlib.suppress(SamerunError, OSError), self._order(Order.STOP_WATCHING) as link:
            link.recv(1)

    def dismiss(self) -> None:
        with self._control, contextlib.suppress(OSError):
            self._control.send(Order.QUIT.value)
        self._process.wait()
