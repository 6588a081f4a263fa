import contextlib
import os
import shutil
import stat
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from samerun.diagnose.lab import folders
from samerun.diagnose.lab.reruns import open_lab
from samerun.record.journal import extended_attributes
from samerun.record.plan import CheckPlan, Plan

PAUSE = "import os\ndef pause(): os.path.exists('../gate') and open('../gate').read()\n"


class Silent:
    begin = advance = say = staticmethod(lambda *_: None)


class Reruns:
    """Runs commands as a diagnosis does, in the working folder, with no training in them."""

    def __init__(self):
        self.notes = []

    @contextlib.contextmanager
    def lab(self, *command):
        with open_lab(command, folders.new_folder("check", None), Silent(), 120) as lab:
            yield lab
        self.notes = lab.workspace.notes

    def run(self, *command, times=1, meanwhile=None):
        """`meanwhile` is called while the first run reads `../gate`, as `pause()` does."""
        other = threading.Thread(target=self._at_gate, args=(meanwhile,), daemon=True)
        if meanwhile:
            os.mkfifo("../gate")
            other.start()
        with self.lab(*command) as lab:
            runs = [lab.observe("", Plan(CheckPlan())) for _ in range(times)]
        assert not other.is_alive(), runs[0].output
        return runs[-1]

    def python(self, code, **options):
        run = self.run(sys.executable, "-c", PAUSE + code, **options)
        assert run.manifest.exit_status == 0, run.output
        return run

    @staticmethod
    def _at_gate(meanwhile):
        with open("../gate", "w"):
            os.unlink("../gate")
            meanwhile()

    @staticmethod
    def rescued():
        files = sorted(path for path in Path(".samerun").glob("recovered-*/here/**/*") if path.is_file())
        return {str(Path(*path.parts[3:])): path.read_text() for path in files}

    @staticmethod
    def tree(*tops):
        """All that a user could notice of each path."""
        found, first_names = {}, {}
        for path in sorted(path for top in tops for path in [Path(top), *Path(top).rglob("*")]):
            if ".samerun" not in path.parts:
                status = path.lstat()
                kind = stat.S_IFMT(status.st_mode)
                content = {stat.S_IFREG: Path.read_bytes, stat.S_IFLNK: os.readlink}.get(kind, str)(path)
                same_as = first_names.setdefault((status.st_dev, status.st_ino), str(path))
                found[str(path)] = content, status.st_mode, status.st_mtime_ns, same_as, extended_attributes(str(path))
        return found


@pytest.fixture
def reruns(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    folders.home()
    return Reruns()


@pytest.fixture
def kernel(reruns):
    reruns.run("true")
    if reruns.notes:
        pytest.skip(reruns.notes[0])


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setenv("SAMERUN_NO_SECCOMP", "1")


@pytest.fixture(params=["kernel", "no_kernel"])
def either_way(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def other_disk(tmp_path):
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("no second file system")
    yield (folder := Path(tempfile.mkdtemp(dir="/dev/shm")))
    shutil.rmtree(folder)
