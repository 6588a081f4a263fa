"""Align many pairs at little cost: each run is a fork of this process, which has imported both frameworks.

    python warm.py FOLDER...

Each folder holds ref.py and port.py, or a file commands with two lines. It may hold mapping.yaml or a file small-disk,
and gets result.json. A command with `--nproc_per_node N` is forked N times, as torchrun would start it.
"""

import atexit
import contextlib
import gc
import os
import runpy
import signal
import socket
import sys
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401

with contextlib.redirect_stderr(None):
    import paddle

from samerun import frameworks
from samerun.api import diagnosing
from samerun.diagnose.lab.files.supervised import Supervisor
from samerun.probe import entry
from samerun.record import supervision


def _run(words, environment):
    os.setsid()
    os.environ.update(environment)
    sys.argv = words[next(at for at, word in enumerate(words) if word.endswith(".py")) :]
    sys.path.insert(0, os.getcwd())
    atexit._clear()
    leave = os._exit
    try:
        frameworks.NAMES = ("paddle" if "import paddle" in Path(sys.argv[0]).read_text() else "torch",)
        paddle.disable_static()  # its mode is per thread, and the reference is forked from a second one
        entry.enter()
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        sys.last_value = error
        traceback.print_exc()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    leave(hasattr(sys, "last_value"))


def _ranks(words):
    """The variables of each process."""
    if "--nproc_per_node" not in words:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    size = words[words.index("--nproc_per_node") + 1]
    meeting |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return [meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(int(size))]


class Forked:
    """As much of a supervised run as a launch uses."""

    def __init__(self, request, output):
        self.status, self.statuses = None, {}
        for variables in _ranks(request.command):
            if not (pid := os.fork()):
                os.dup2(output, 1)
                os.dup2(output, 2)
                _run(list(request.command), request.environment | variables)
            self.statuses[pid] = None

    def poll(self):
        for pid in [pid for pid, status in self.statuses.items() if status is None]:
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                self.statuses[pid] = os.waitstatus_to_exitcode(ended[1])
        if any(self.statuses.values()) or None not in self.statuses.values():
            self.status = next(filter(None, self.statuses.values()), 0)
        return self.status

    def kill(self):
        for pid in [pid for pid, status in self.statuses.items() if status is None]:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


@contextlib.contextmanager
def running(_supervisor, request, _stdin, output):
    (marker := request.folder / supervision.RUNNING_FILE).write_text(supervision.machine())
    run = Forked(request, output)
    try:
        yield run
    finally:
        run.kill()
        marker.unlink()


def align(folder):
    os.chdir(folder)
    os.environ["SAMERUN_TAPE_BYTES"] = "1" if os.path.exists("small-disk") else str(1 << 30)
    mapping = Path("mapping.yaml") if os.path.exists("mapping.yaml") else None
    commands = Path("commands").read_text() if os.path.exists("commands") else "python ref.py\npython port.py"
    return diagnosing.align(*commands.splitlines(), mapping=mapping, timeout=120, json_file=Path("result.json"))


gc.freeze()
Supervisor.running = running
supervision.is_seen_by_supervisor = lambda folder: True  # the files of these runs need no protection
diagnosing.leave_page = lambda diagnosis: diagnosis

if __name__ == "__main__":
    for each in [Path(name).absolute() for name in sys.argv[1:]]:
        align(each)
