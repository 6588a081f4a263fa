"""What recording adds to a step of a small BERT, beside torch's own DebugMode."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = [sys.executable, str(Path(__file__).with_name("bert_steps.py"))]
WARM_UP = 4
SETTINGS = [("2x128", "32x64", 1, 150), ("2x128", "32x64", 2, 150), ("6x384", "32x128", 2, 30)]


def step_seconds(command: list[str], threads: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout)[WARM_UP:]


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


for size, batch, threads, pairs in SETTINGS:
    script = [*SCRIPT, f"--size={size}", f"--batch={batch}"]
    recorded = step_seconds(["samerun", "run", "--", *script, str(WARM_UP + 2 * pairs), "--alternate"], threads)
    peer = step_seconds([*script, str(WARM_UP + 4), "--peer"], threads)
    print(
        f"{size}, batch {batch}, {threads} thread(s): a step takes {statistics.median(recorded[1::2]) * 1000:.0f} ms; "
        f"samerun {ratio(recorded[::2], recorded[1::2]):.3f}x, DebugMode {ratio(peer[1::2], peer[::2]):.2f}x"
    )
