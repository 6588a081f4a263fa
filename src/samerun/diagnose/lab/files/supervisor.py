"""The supervisor: a process that starts the reruns of one diagnosis, journals their changes, and outlives samerun.

It has a session of its own, so that whatever kills samerun leaves it to end the runs and put the files back. It must be
the runs' ancestor, since many systems let a process read only its descendants' memory, where their file names are.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from samerun.diagnose.lab import processes
from samerun.diagnose.lab.files import backup, seccomp, system_calls, workspace
from samerun.diagnose.lab.files.claim import Claim
from samerun.diagnose.lab.files.interception import Interception
from samerun.diagnose.lab.files.scratch import ScratchFiles
from samerun.diagnose.lab.files.supervised import NO_SECCOMP_VARIABLE, NotForkedError, Order, Request
from samerun.errors import SamerunError, explain
from samerun.record import supervision
from samerun.record.file_changes import Change, Effect
from samerun.record.journal import Mark

_PR_SET_CHILD_SUBREAPER = 36
_TICK_MILLISECONDS, _GATHERING_MILLISECONDS = 100, 2
_PATIENCE_SECONDS = 10


@dataclass(eq=False)
class _Run:
    connection: Connection
    folder: Path
    leader: int | None = None
    has_exited: bool = False
    listener: int | None = None
    """Where its held calls arrive."""
    starting: socket.socket | None = None
    """Open until the command's program has been started. An error number comes through it if that fails."""
    orders: socket.socket | None = None
    """For a preloader, where it is asked for forks."""
    scratch: ScratchFiles | None = None
    """For a preloader, the only files that it may change."""
    preloader: _Run | None = None
    """For a fork, whose it is. Its id comes through `starting`, and it borrows the preloader's listener."""

    def tell(self, message: object) -> None:
        with contextlib.suppress(OSError):  # samerun is gone, which the main loop is about to see
            self.connection.send(message)


def _fork_with_filter(*, wanted: bool) -> tuple[int, socket.socket, int | None]:
    """As `os.fork`. Both sides also get a socket to the other, and the parent gets the child's listener."""
    parent_end, child_end = socket.socketpair()
    if pid := os.fork():
        child_end.close()
        listeners = socket.recv_fds(parent_end, 1, 1)[1] if wanted else []
        for listener in listeners:
            os.set_inheritable(listener, False)
        return pid, parent_end, next(iter(listeners), None)
    try:
        if wanted:
            socket.send_fds(child_end, [b"."], [listener := seccomp.install(system_calls.HELD)])
            os.close(listener)  # or, should the parent die, the child would wait for an answer from itself
    except BaseException:
        os._exit(1)
    return 0, child_end, None


def _why_kernel_cannot_tell(folder: Path) -> str | None:
    """Sandboxes refuse different parts of the mechanism, so all of it is tried on a child that makes one call."""
    if os.environ.get(NO_SECCOMP_VARIABLE):
        return f"{NO_SECCOMP_VARIABLE} is set"
    if sys.platform != "linux" or os.uname().machine not in seccomp.MACHINES or sys.maxsize < 2**32:
        return "only Linux, on x86-64 or 64-bit Arm, reports them"
    pid, link, listener = _fork_with_filter(wanted=True)
    if not pid:
        with contextlib.suppress(OSError):
            os.rmdir(folder)  # it is not empty
        os._exit(0)
    works = False
    if listener is not None:
        with contextlib.suppress(OSError, system_calls.UnreadableCallError):
            if call := seccomp.receive(listener):
                seen = system_calls.intent(call).changes
                seccomp.answer(listener, call)
                works = seen == [Change(str(folder), Effect.REMOVED)]
        os.close(listener)
    link.close()
    os.waitpid(pid, 0)
    return None if works else "this kernel, or the sandbox around it, does not report them"


def _execute(request: Request, stdin: int, output: int, link: socket.socket, orders: int | None) -> NoReturn:
    try:
        if orders is not None:
            os.set_inheritable(orders, True)
            request.environment[supervision.PRELOADER_VARIABLE] = str(orders)
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and an exec would pass that on
            signal.signal(number, signal.SIG_DFL)
        for source, target in ((stdin, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        os.execvpe(request.command[0], list(request.command), request.environment)
    except OSError as error:
        link.send(str(error.errno).encode())
    finally:
        os._exit(127)


class _Supervisor:
    def __init__(self, control: socket.socket, space: workspace.Workspace, records: Path) -> None:
        self._control, self._space, self._records = control, space, records
        self._runs: list[_Run] = []
        self._has_backup = False
        self._children_ended, wakeup = socket.socketpair()
        wakeup.setblocking(False)
        signal.set_wakeup_fd(wakeup.detach(), warn_on_full_buffer=False)
        self._why_unseen = _why_kernel_cannot_tell(space.state)
        self._interception = None if self._why_unseen else Interception(space.journal, str(records), self._back_up)
        self._authorship = self._interception.authorship if self._interception else None

    def serve(self) -> bool:
        """Returns False if samerun is gone without having said so."""
        while True:
            ready = self._wait()
            if self._children_ended.fileno() in ready:
                self._children_ended.recv(4096)
            if self._authorship is not None and self._authorship.descriptor in ready:
                self._authorship.catch_up()
            if self._control.fileno() in ready:
                order, descriptors, _, _ = socket.recv_fds(self._control, 1, 3)
                if order in (b"", Order.QUIT.value):
                    return bool(order)
                self._carry_out(Order(order), descriptors)
            for run in list(self._runs):
                self._serve_run(run, ready)
            self._reap()

    def _wait(self) -> dict[int, int]:
        poll = select.poll()
        sources: list[int | socket.socket | Connection | None] = [self._control, self._children_ended]
        for run in self._runs:
            sources += [run.connection, run.listener, run.starting]
        for source in filter(None, sources):
            poll.register(source, select.POLLIN)
        # Each write to a file makes an event. They are let gather for a moment, or reading them would take a core.
        if ready := poll.poll(_GATHERING_MILLISECONDS):
            return dict(ready)
        if self._authorship is not None and self._authorship.descriptor >= 0:
            poll.register(self._authorship.descriptor, select.POLLIN)
        return dict(poll.poll(_TICK_MILLISECONDS))

    def _carry_out(self, order: Order, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        connection = Connection(descriptors.pop(0))
        try:
            if order is Order.START:
                self._start(connection, *descriptors)
            else:
                with connection:
                    if self._authorship is not None:
                        self._authorship.forget()
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _start(self, connection: Connection, stdin: int, output: int) -> None:
        try:
            request: Request = connection.recv()
        except (EOFError, OSError):  # samerun was interrupted or killed just now
            connection.close()
            return
        self._runs.append(run := _Run(connection, request.folder))
        if request.is_preloader and self._interception is None:  # nothing would keep it from changing files
            run.tell(NotForkedError())
            return
        orders = None
        try:
            if self._why_unseen:
                self._back_up(self._why_unseen)
            (run.folder / supervision.RUNNING_FILE).write_text(supervision.machine())
            if request.fork_of is not None:
                self._ask_for_fork(run, request.fork_of, output)
                return
            if request.is_preloader:
                run.orders, orders = socket.socketpair(type=socket.SOCK_SEQPACKET)
                run.scratch = ScratchFiles(self._records)
            pid, link, listener = _fork_with_filter(wanted=self._interception is not None)
        except (SamerunError, OSError) as error:
            run.tell(SamerunError(explain(error)))
            return
        if not pid:
            _execute(request, stdin, output, link, orders.fileno() if orders else None)
        if orders is not None:
            orders.close()
        run.leader, run.starting, run.listener = pid, link, listener

    def _ask_for_fork(self, run: _Run, folder: Path, output: int) -> None:
        """The preloader answers once its imports are done. That wait counts towards the run's timeout."""
        run.preloader = next(each for each in self._runs if each.folder == folder)
        assert run.preloader.orders is not None
        run.starting, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # it has exited, which the closed socket tells like a refusal
            socket.send_fds(run.preloader.orders, [os.fsencode(run.folder)], [output, theirs.fileno()])
        run.tell(None)

    def _started(self, run: _Run, link: socket.socket) -> None:
        number = link.recv(16)
        if run.preloader is None:
            run.tell(OSError(int(number), os.strerror(int(number))) if number else None)
        elif number:
            run.leader, run.listener, run.preloader.listener = int(number), run.preloader.listener, None
            with contextlib.suppress(OSError):
                link.send(b".")
        else:
            run.tell(NotForkedError())

    def _serve_run(self, run: _Run, ready: dict[int, int]) -> None:
        if run.starting is not None and run.starting.fileno() in ready:
            with run.starting:
                self._started(run, run.starting)
            run.starting = None
        try:
            if run.listener is not None and run.listener in ready:
                self._decide(run, run.listener, has_call=bool(ready[run.listener] & select.POLLIN))
            if not self._has_backup and (self._space.state / supervision.BACKUP_WANTED).exists():
                self._back_up("some of the command's processes run on another host, or in a container")
        except SamerunError as error:
            self._kill(run)
            run.tell(error)
        if run.connection.fileno() in ready:  # samerun has shut its side
            self._end(run)

    def _decide(self, run: _Run, listener: int, *, has_call: bool) -> None:
        if not has_call:  # all its processes have ended
            os.close(listener)
            run.listener = None
        elif self._interception is not None and (call := seccomp.receive(listener)):
            if run.scratch is None or run.scratch.is_harmless(call):
                seccomp.answer(listener, call, self._interception.decide(call))
            elif run.scratch.admits(call):
                seccomp.answer(listener, call)
            else:  # the change would be made once for all experiments, and perhaps under the eyes of another run
                self._kill(run)

    def _back_up(self, reason: str) -> None:
        if not self._has_backup:
            if not os.environ.get(backup.NO_BACKUP_VARIABLE):
                backup.take(self._space.backup, self._space.journal, str(self._records), reason)
            (self._space.state / supervision.BACKUP_READY).write_text(reason)
            self._has_backup = True

    def _reap(self) -> bool:
        """Returns whether any child is left. Orphans among the runs' processes have become children too."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for run in self._runs:
                    if run.leader == ended[0] and not run.has_exited:
                        run.has_exited = True
                        if run.starting is not None:
                            self._serve_run(run, {run.starting.fileno(): select.POLLIN})
                        run.tell(os.waitstatus_to_exitcode(ended[1]))
                        if run.orders is not None:  # it may be ended hours later, when its id is another process's
                            self._kill(run)
                            run.leader = None
        except ChildProcessError:
            return False
        return True

    def _preloaders(self) -> list[int]:
        return [run.leader for run in self._runs if run.orders and run.leader]

    def _is_only_run(self, run: _Run) -> bool:
        """Preloaders do not count."""
        return [each for each in self._runs if each.orders is None] == [run]

    def _has_processes_of_runs(self) -> bool:
        if not self._reap():
            return False
        return not self._preloaders() or bool(processes.children(os.getpid(), spared=self._preloaders()))

    def _kill(self, run: _Run) -> None:
        if self._is_only_run(run):
            processes.end_all(str(run.folder), group=run.leader, below=os.getpid(), spared=self._preloaders())
        else:
            processes.end_all(str(run.folder), group=run.leader, below=None if run.has_exited else run.leader)

    def _end(self, run: _Run) -> None:
        self._kill(run)
        if run.orders is not None and run.leader is not None and not run.has_exited:
            os.waitpid(run.leader, 0)  # a preloader's memory and scratch files are free only once it is gone
        is_last = self._is_only_run(run)
        self._runs.remove(run)
        supervision.end_run(run.folder)
        if is_last:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            # Only once they are reaped has the last thread made its last write.
            while self._has_processes_of_runs() and time.monotonic() < deadline:
                time.sleep(0.001)
            self._note_what_was_left()
        if run.scratch is not None:
            run.scratch.remove()
        if run.listener is not None and run.preloader is not None:
            run.preloader.listener = run.listener
        elif run.listener is not None:
            os.close(run.listener)
        for link in filter(None, (run.starting, run.orders)):
            link.close()
        run.connection.close()

    def _note_what_was_left(self) -> None:
        with contextlib.suppress(SamerunError, OSError):  # the restore meets the same error, and reports it
            if self._authorship is not None:
                self._authorship.all_processes_ended()
            for entry in self._space.journal.entries():
                if entry.is_touched and (entry.writers or entry.last_version is None):
                    self._space.journal.mark(entry.path, Mark.ENDED)

    def end_all(self) -> None:
        for run in self._runs[::-1]:  # a fork before its preloader
            self._end(run)


def _put_back(space: workspace.Workspace) -> None:
    try:
        space.close()
        lines = ["killed. Its runs are ended, and your files are put back.", *space.notes]
    except SamerunError as error:
        lines = [str(error)]
    workspace.leave(space.claim)
    with contextlib.suppress(OSError):
        for line in lines:
            printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
            print(f"samerun: {printable}", file=sys.stderr)


def main() -> None:
    control, (claim, journal, records) = socket.socket(fileno=int(sys.argv[1])), map(Path, sys.argv[2:])
    control.set_inheritable(False)
    # samerun gets these signals too, and decides. Unlike ignoring them, a handler is not passed on to the runs.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) is not signal.SIG_IGN or number is signal.SIGCHLD:
            signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if not claim.exists():  # samerun was killed, and the next one has been faster than this process's start
        return
    space = workspace.Workspace(Claim(claim), journal)
    supervisor = _Supervisor(control, space, records)
    try:
        is_dismissed = supervisor.serve()
    except ConnectionError:
        is_dismissed = False
    finally:
        supervisor.end_all()
    if not is_dismissed:
        _put_back(space)
