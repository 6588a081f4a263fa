"""What `audit` adds to a whole run of BERT-tiny steps, in time and in memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = sys.argv[1] if len(sys.argv) > 1 else "200"
PAIRS = int(sys.argv[2]) if len(sys.argv) > 2 else 3
SCRIPT = [sys.executable, str(Path(__file__).with_name("bert_steps.py")), STEPS]
WEIGHTS_MB = 4_386_178 * 4 / 2**20


def measured(command: list[str]) -> tuple[float, float, float]:
    """Seconds, CPU seconds of all processes, and the peak megabytes of the largest."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed, or found a mistake.")
        return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


pairs = [(measured(SCRIPT), measured(["samerun", "audit", "--steps", STEPS, "--", *SCRIPT])) for _ in range(PAIRS)]
for index, name in enumerate(("time", "CPU time")):
    ratio = statistics.median(audited[index] / plain[index] for plain, audited in pairs)
    print(f"{name}: {ratio:.3f}x a plain run of {statistics.median(plain[index] for plain, _ in pairs):.1f} s")
added = statistics.median(audited[2] - plain[2] for plain, audited in pairs)
print(f"peak memory: {added:+.0f} MB, where the weights take {WEIGHTS_MB:.0f} MB")
