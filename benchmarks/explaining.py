"""How long `watch` takes to explain a late NaN, beside the plain run, and whether the training keeps its bits."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BAD_STEP = sys.argv[1] if len(sys.argv) > 1 else "5000"
SCRIPT = [sys.executable, str(Path(__file__).with_name("late_nan.py")), BAD_STEP]
TURN_SECONDS = 0.5


class Timed:
    """A command that runs only in its turns. A machine's speed drifts, and commands that take turns share the drift."""

    def __init__(self, command: list[str], output: Path) -> None:
        self._output, self.seconds = output, 0.0
        with output.open("w") as file:
            self.process = subprocess.Popen(
                command, cwd=output.parent, stdout=file, stderr=subprocess.DEVNULL, start_new_session=True
            )
        os.killpg(self.process.pid, signal.SIGSTOP)

    def take_turn(self) -> None:
        start = time.perf_counter()
        os.killpg(self.process.pid, signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(TURN_SECONDS)
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGSTOP)
        self.seconds += time.perf_counter() - start

    def lines(self) -> list[str]:
        """The script prints its seed as it starts, and a digest as it ends."""
        return self._output.read_text().splitlines()[:2]


with tempfile.TemporaryDirectory() as folder:
    watched = Timed(["samerun", "watch", "--json", "result.json", "--", *SCRIPT], Path(folder, "watched.txt"))
    while not watched.lines():
        watched.take_turn()
    plain = Timed([*SCRIPT, "--seed", watched.lines()[0]], Path(folder, "plain.txt"))
    while running := [each for each in (plain, watched) if each.process.returncode is None]:
        for each in running:
            each.take_turn()
    result, same_bits = json.loads(Path(folder, "result.json").read_text()), watched.lines() == plain.lines()
(finding,) = result["findings"]
added = (watched.seconds - plain.seconds) / result["steps"]
print(f"step {result['first_step']}: {finding['op']}, {finding['stage']}, line {finding['line']}")
print(f"runs: {result['runs']}; confirmed: {finding['confirmed']}; the plain run's bits: {same_bits}")
print(f"plain {plain.seconds:.1f} s, watch {watched.seconds:.1f} s, which is {watched.seconds / plain.seconds:.3f}x")
print(f"with the start and the report, that adds {added * 1000:.1f} ms for each step")
