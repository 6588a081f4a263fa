"""What recording adds to a step of a small BERT and to its evaluation, beside torch's own DebugMode."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = [sys.executable, str(Path(__file__).with_name("bert_steps.py"))]
WARM_UP = 4
PAIRS = 150


def step_seconds(command: list[str], threads: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout)[WARM_UP:]


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def script(size: str, batch: str, pairs: int) -> list[str]:
    return [*SCRIPT, f"--size={size}", f"--batch={batch}", str(WARM_UP + 2 * pairs)]


def recorded_and_not(size: str, batch: str, threads: int, *options: str) -> tuple[list[float], list[float]]:
    seconds = step_seconds(["samerun", "run", "--", *script(size, batch, PAIRS), "--alternate", *options], threads)
    return seconds[::2], seconds[1::2]


for threads in (1, 2):
    recorded, plain = recorded_and_not("2x128", "32x64", threads)
    peer = step_seconds([*script("2x128", "32x64", 2), "--peer"], threads)
    print(
        f"2x128, batch 32x64, {threads} thread(s): a step takes {statistics.median(plain) * 1000:.0f} ms; "
        f"samerun {ratio(recorded, plain):.3f}x, DebugMode {ratio(peer[1::2], peer[::2]):.2f}x"
    )
    recorded, plain = recorded_and_not("2x128", "32x64", threads, "--evaluate")
    print(f"  an evaluation takes {statistics.median(plain) * 1000:.0f} ms; samerun {ratio(recorded, plain):.3f}x")

# Steps of seconds vary by far more than recording adds. That grows with the weights, so a tiny batch shows it.
added = statistics.median(one - other for one, other in zip(*recorded_and_not("6x384", "1x8", 2), strict=True))
peer = step_seconds([*script("6x384", "32x128", 2), "--peer"], 2)
step = min(peer[::2])
print(
    f"6x384, batch 32x128, 2 thread(s): a step takes {step * 1000:.0f} ms; samerun adds {added * 1000:.1f} ms at batch "
    f"1x8, which is {1 + added / step:.3f}x; DebugMode {ratio(peer[1::2], peer[::2]):.2f}x"
)
