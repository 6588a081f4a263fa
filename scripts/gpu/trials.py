"""One claim's own copy of the project, and the commands that a user would type in it."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
SAMERUN = (sys.executable, "-m", "samerun")
"""That of this checkout, whether or not one is installed."""


class RefutedError(Exception):
    pass


class CannotShowError(Exception):
    """On this machine, the claim can be neither shown nor refuted."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise RefutedError(otherwise)


def _end(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            with contextlib.suppress(psutil.Error):
                child.kill()
    process.kill()
    process.wait()


class Trial:
    def __init__(self, folder: Path, device: str, gpus: int, deadline: float) -> None:
        self.device, self.gpus, self.deadline = device, gpus, deadline
        self.folder, self.log = folder / "project", folder / "log.txt"
        shutil.copytree(Path(__file__).with_name("project"), self.folder)
        self.log.touch()
        self._json = folder / "result.json"
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
            "SAMERUN_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",  # claims run side by side
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        if device == "cpu":
            self._environment["CUDA_VISIBLE_DEVICES"] = ""

    def script(self, name: str, *options: str) -> tuple[str, ...]:
        return sys.executable, name, self.device, *options

    def line_of(self, name: str, text: str) -> int:
        lines = (self.folder / name).read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if text in line)

    def check_time(self) -> None:
        expect(time.monotonic() < self.deadline, "the time was up")

    @contextlib.contextmanager
    def started(self, *command: str) -> Iterator[subprocess.Popen[str]]:
        """Its standard error goes to the log."""
        self.check_time()
        with self.log.open("a") as log:
            print("$", shlex.join(command), file=log, flush=True)
            files = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
            process = subprocess.Popen(command, cwd=self.folder, env=self._environment, text=True, **files)
        try:
            yield process
        finally:
            _end(process)

    def call(self, *command: str, statuses: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
        start = self.log.stat().st_size
        with self.started(*command) as process:
            try:
                output = process.communicate(timeout=self.deadline - time.monotonic())[0]
            except subprocess.TimeoutExpired:
                raise RefutedError("the time was up") from None
        errors = self.log.read_bytes()[start:].decode(errors="replace")
        with self.log.open("a") as log:
            log.write(output)
        expect(process.returncode in statuses, f"a command exited with status {process.returncode}")
        return subprocess.CompletedProcess(command, process.returncode, output.strip(), errors)

    def samerun(self, *words: str) -> subprocess.CompletedProcess[str]:
        return self.call(*SAMERUN, *words)

    def result(self, command: str, *words: str) -> dict[str, Any]:
        """Of a command that takes --json."""
        self._json.unlink(missing_ok=True)
        self.call(*SAMERUN, *command.split(), "--json", str(self._json), *words, statuses=(0, 1, 2))
        expect(self._json.exists(), f"{command} gave no result")
        return json.loads(self._json.read_text("utf-8"))

    def expect_verdict(self, verdict: str, command: str, *words: str) -> None:
        found = self.result(command, *words)["verdict"]
        expect(found == verdict, f"{command} said {found}, not {verdict}")

    def expect_repeats(self, options: list[str], script: tuple[str, ...]) -> str:
        """Two runs under these options of `samerun run` agree. Returns what it said of the first."""
        first, second = (self.samerun("run", "--out", out, *options, "--", *script) for out in ("first", "second"))
        expect(first.stdout == second.stdout != "", f"two runs under {shlex.join(options)} differ")
        self.expect_verdict("identical", "diff", "first", "second")
        return first.stderr


def only_finding(result: dict[str, Any], **wanted: object) -> dict[str, Any]:
    findings = result["findings"]
    expect(len(findings) == 1, f"the verdict is {result['verdict']}, with {len(findings)} findings")
    for field, value in wanted.items():
        expect(findings[0][field] == value, f"the finding's {field} is {findings[0][field]}, not {value}")
    return findings[0]
