"""Time, memory and disk of `samerun align` on the Sentence-BERT pair, against plain runs of its two scripts.

python benchmarks/aligning.py [tiny|base] [STEPS]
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

SIZE = sys.argv[1] if len(sys.argv) > 1 else "tiny"
STEPS = sys.argv[2] if len(sys.argv) > 2 else "20"
EXAMPLE = Path(__file__).absolute().parent.parent / "examples" / "port"
REF, PORT = ([sys.executable, str(EXAMPLE / name), "--size", SIZE, "--stop", STEPS] for name in ("ref.py", "port.py"))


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


samerun = str(Path(sys.executable).with_name("samerun"))
aligned = measure([samerun, "align", "--ref", shlex.join(REF), "--port", shlex.join(PORT)])
print(f"align: {aligned}", flush=True)
ref, port = measure(REF), measure(PORT)
print(f"the reference alone: {ref}\nthe port alone: {port}")
print(f"CPU time: {aligned.cpu_seconds / (ref.cpu_seconds + port.cpu_seconds):.1f}x that of the two plain runs")
print(f"memory: {aligned.memory / ref.memory:.1f}x the reference's, {aligned.memory / port.memory:.1f}x the port's")
