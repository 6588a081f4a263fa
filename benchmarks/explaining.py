"""How long `watch` takes to explain a late NaN, beside the plain run, and whether the training keeps its bits."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BAD_STEP = sys.argv[1] if len(sys.argv) > 1 else "5000"
SCRIPT = [sys.executable, str(Path(__file__).with_name("late_nan.py")), BAD_STEP]


def timed(command: list[str], folder: str) -> tuple[float, str]:
    """The seconds, and the line with the seed and the digest that the script prints."""
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return time.perf_counter() - start, done.stdout.splitlines()[0]


with tempfile.TemporaryDirectory() as folder:
    watched, printed = timed(["samerun", "watch", "--json", "result.json", "--", *SCRIPT], folder)
    plain, expected = timed([*SCRIPT, "--seed", printed.split()[0]], folder)
    result = json.loads(Path(folder, "result.json").read_text())
(finding,) = result["findings"]
print(f"step {result['first_step']}: {finding['op']}, {finding['stage']}, line {finding['line']}")
print(f"runs: {result['runs']}; confirmed: {finding['confirmed']}; the plain run's bits: {printed == expected}")
print(f"plain {plain:.1f} s, watch {watched:.1f} s, which is {watched / plain:.3f}x")
print(f"with the start and the report, that adds {(watched - plain) / result['steps'] * 1000:.1f} ms for each step")
