"""The page for two runs of 100,000 steps: its size, and the time to write and to open it.

The records are made up, with the 199 tensors of BERT, noisy losses, spikes and NaNs. They part at step 60,000.
Opening needs Chromium, and is timed from its start to a screenshot, beside an empty page.
"""

import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from samerun.record.run import Ending, RunManifest
from samerun.record.steps import Layout, Part, Step, StreamWriter, tag

STEPS, PARTING = 100_000, 60_000
NAMES = tuple(f"encoder.layer.{index // 16}.part{index % 16}.weight" for index in range(199))


def record(folder: Path, *, parts: bool) -> None:
    folder.mkdir()
    (folder / "plan.json").write_text("{}")
    noise, writer, layout = random.Random(0), StreamWriter(folder, "main"), Layout(NAMES, ("xxh3",))
    tags = [tag([int(at >= len(NAMES) - count) for at in range(len(NAMES))]) for count in range(0, 220, 20)]
    for index in range(STEPS):
        since = max(0, index - PARTING + 1) * parts
        loss = (0.5 + 6 * math.exp(-index / 15_000)) * noise.lognormvariate(0, 0.12 + min(0.05, since * 1e-5))
        loss = {23_456: 14.0, 81_234: 9.0, 90_001: math.nan}.get(index, loss)
        digests = dict.fromkeys((Part.GRADIENTS, Part.WEIGHTS), f"{index + since:016x}")
        digests |= {Part.BATCH: f"{index:016x}", Part.LOSS: loss.hex()}
        differing = dict.fromkeys((Part.GRADIENTS, Part.WEIGHTS), tags[min(since, len(tags) - 1)])
        writer.write(Step(index, digests, layout, differing, loss))
    writer.close()
    RunManifest(["python", "train.py"], "", {}).sealed(folder, Ending.FINISHED, 0, 1.0).write(folder)


def seconds(*command: str | Path) -> float:
    """Of processor time, which other work on the machine disturbs little."""
    start = sum(os.times()[2:4])
    assert subprocess.run(command, capture_output=True).returncode in (0, 1)
    return sum(os.times()[2:4]) - start


def opening(browser: str, page: Path) -> float:
    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-component-update", "--disable-sync", *["--no-sandbox"] * (os.geteuid() == 0)]
    options += [f"--user-data-dir={page.parent / 'profile'}", "--window-size=1280,3000"]
    start = time.perf_counter()
    subprocess.run([browser, *options, f"--screenshot={page}.png", page.as_uri()], capture_output=True, check=True)
    Path(f"{page}.png").unlink()
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as name:
    folder = Path(sys.argv[1] if sys.argv[1:] else name).resolve()
    runs, page, empty = [folder / "first", folder / "second"], folder / "page.html", folder / "empty.html"
    for run in runs:
        record(run, parts=run is runs[1])
    megabytes = sum(path.stat().st_size for run in runs for path in run.iterdir()) / 1e6
    one, both = (seconds("samerun", "report", *runs[:count], "--html", page) for count in (1, 2))
    print(f"records: {megabytes:.0f} MB; page: {page.stat().st_size / 1e6:.2f} MB")
    print(f"writing: {one:.1f} s of processor time for one run, {both:.1f} s for both")
    if browser := shutil.which("chromium"):
        empty.write_text("<p>")
        pairs = [(opening(browser, page), opening(browser, empty)) for _ in range(5)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        print(f"opening: {ours:.2f} s; an empty page: {theirs:.2f} s; ratio {ours / theirs:.2f}")
