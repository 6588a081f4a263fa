"""A user's project folder, and where the files that tests read are."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"
SCRIPTS = TESTS / "scripts"
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "train.py")


class Project:
    """A user's folder, with the commands that they would type in it."""

    def __init__(self, folder):
        self.folder = folder
        self.kinds_found = set()
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), "utf-8")
        return path

    def adopt(self, script):
        """Copy in a script from the tests as train.py. Returns the (kind, line) that its `# cause:` comments mark."""
        shutil.copyfile(script, self.folder / "train.py")
        shutil.copyfile(SCRIPTS / "tiny.py", self.folder / "tiny.py")
        marks = (re.search(r"# cause: ([\w-]+)", line) for line in script.read_text().splitlines())
        return sorted((mark[1], number) for number, mark in enumerate(marks, 1) if mark)

    def script(self, text):
        """Write train.py, which may import `tiny`."""
        shutil.copyfile(SCRIPTS / "tiny.py", self.folder / "tiny.py")
        return self.write("train.py", text)

    def start(self, *command, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, **pipes | options)

    def call(self, *command, **options):
        process = self.start(*command, **options)
        stdout, stderr = process.communicate(timeout=400)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def diagnose(self, name, *arguments, **options):
        """Run a command that takes --json. Returns the JSON, with the exit status and the terminal text added."""
        result = self.folder.parent / "result.json"
        result.unlink(missing_ok=True)
        done = self.call("samerun", name, "--json", str(result), *arguments, **options)
        assert result.exists(), done.stderr
        diagnosis = json.loads(result.read_text("utf-8"))
        self.kinds_found |= {finding["kind"] for finding in diagnosis.get("findings", ())}
        return {**diagnosis, "status": done.returncode, "text": done.stderr + done.stdout}

    def check(self, *options, command=("python", "train.py")):
        return self.diagnose("check", *options, "--", *command)

    def record(self, out, *options, command=("python", "train.py")):
        return self.call("samerun", "run", "--out", out, *options, "--", *command)

    def files(self):
        """Every path outside .samerun, with a file's content and time of change."""
        paths = (path for path in self.folder.rglob("*") if not {".samerun", "__pycache__"}.intersection(path.parts))
        return {
            str(path.relative_to(self.folder)): path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)
            for path in paths
        }
