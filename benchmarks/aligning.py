"""Time, memory and disk of `samerun align`, against plain runs of its two commands.

python benchmarks/aligning.py [tiny|base|split] [STEPS]

`tiny` and `base` are sizes of the Sentence-BERT port. `split` is one process against two that accumulate.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

CASE = sys.argv[1] if len(sys.argv) > 1 else "tiny"
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 20
EXAMPLES = Path(__file__).absolute().parent.parent / "examples"


def commands(steps: int) -> list[list[str]]:
    """The reference's and the port's."""
    if CASE != "split":
        scripts = (EXAMPLES / "port" / name for name in ("ref.py", "port.py"))
        return [[sys.executable, str(script), "--size", CASE, "--stop", str(steps)] for script in scripts]
    training = [str(EXAMPLES / "split" / "train.py"), "--width", "256", "--steps", str(steps)]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node", "2"]
    return [[sys.executable, *training], [sys.executable, *launcher, *training, "--batch", "4", "--accumulate", "2"]]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int
    """The peak of the resident memory of all its processes together."""
    disk: int

    def __str__(self) -> str:
        times = f"{self.seconds:.0f} s ({self.cpu_seconds:.0f} s of CPU)"
        return f"{times}, {self.memory / 1e9:.2f} GB of memory, {self.disk / 1e9:.2f} GB of disk"


def measure(command: list[str]) -> Cost:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        began, cpu, memory, disk = time.monotonic(), sum(os.times()[2:4]), 0, 0
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                memory = max(memory, sum(each.memory_info().rss for each in [process, *process.children(True)]))
                disk = max(disk, sum(path.stat().st_size for path in Path(folder).rglob("*")))
            time.sleep(0.1)
        if process.returncode:
            output.seek(0)
            sys.exit(output.read())
        return Cost(time.monotonic() - began, sum(os.times()[2:4]) - cpu, memory, disk)


def align(steps: int) -> Cost:
    ref, port = map(shlex.join, commands(steps))
    samerun = str(Path(sys.executable).with_name("samerun"))
    return measure([samerun, "align", "--steps", str(steps), "--ref", ref, "--port", port])


aligned = align(STEPS)
print(f"align: {aligned}", flush=True)
ref, port = map(measure, commands(STEPS))
print(f"the reference alone: {ref}\nthe port alone: {port}")
print(f"CPU time: {aligned.cpu_seconds / (ref.cpu_seconds + port.cpu_seconds):.1f}x that of the two plain runs")
print(f"memory: {aligned.memory / ref.memory:.1f}x the reference's, {aligned.memory / port.memory:.1f}x the port's")
if CASE == "split":
    print(f"memory over {4 * STEPS} steps: {align(4 * STEPS).memory / aligned.memory:.2f}x that over {STEPS}")
