"""Align many pairs at little cost: each run is a fork of this process, which has imported both frameworks.

    python warm.py FOLDER...

Each folder holds ref.py and port.py, maybe mapping.yaml or a file small-disk, and gets result.json.
"""

import atexit
import contextlib
import gc
import os
import runpy
import sys
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401

with contextlib.redirect_stderr(None):
    import paddle

from samerun import frameworks
from samerun.api import diagnosing
from samerun.diagnose.lab import launch
from samerun.probe import entry


def _run(script, environment):
    os.setsid()
    os.environ.update(environment)
    sys.argv = [script]
    atexit._clear()
    leave = os._exit
    try:
        frameworks.NAMES = ("paddle" if "import paddle" in Path(script).read_text() else "torch",)
        paddle.disable_static()  # its mode is per thread, and the reference is forked from a second one
        entry.enter()
        runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        sys.last_value = error
        traceback.print_exc()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    leave(hasattr(sys, "last_value"))


class Forked:
    """As much of Popen as a launch uses."""

    def __init__(self, command, environment, **_):
        reading, writing = os.pipe()
        self.pid, self.returncode = os.fork(), None
        if not self.pid:
            os.dup2(writing, 1)
            os.dup2(writing, 2)
            _run(command[1], environment)
        os.close(writing)
        self.stdout = os.fdopen(reading, "rb")

    def wait(self, options=0):
        if self.returncode is None and (ended := os.waitpid(self.pid, options))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def poll(self):
        return self.wait(os.WNOHANG)


def align(folder):
    os.chdir(folder)
    os.environ["SAMERUN_TAPE_BYTES"] = "1" if os.path.exists("small-disk") else str(1 << 30)
    mapping = Path("mapping.yaml") if os.path.exists("mapping.yaml") else None
    return diagnosing.align("python ref.py", "python port.py", mapping=mapping, json_file=Path("result.json"))


gc.freeze()
launch.start = Forked
diagnosing.leave_page = lambda diagnosis: diagnosis

if __name__ == "__main__":
    for each in [Path(name).absolute() for name in sys.argv[1:]]:
        align(each)
