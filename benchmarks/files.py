"""What the protection of the user's files costs: a whole `samerun check` beside many files, and in an empty folder."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(20):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
torch.save(model.state_dict(), "last.pt")
"""
OPENS = """
import sys, time
start = time.perf_counter()
for turn in range(2000):
    open(sys.argv[1].format(turn), "a").close()
with open(sys.argv[2], "a") as report:
    print((time.perf_counter() - start) / 2000 * 1e3, file=report)
"""


def check(folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run(["samerun", "check", "--", sys.executable, "train.py"], cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - start


def milliseconds_to_open(folder: Path, name: str, *prefix: str) -> float:
    report = folder / "__pycache__" / "report"  # which a check does not undo
    report.parent.mkdir(parents=True)
    subprocess.run([*prefix, sys.executable, "-c", OPENS, name, report], cwd=folder, capture_output=True)
    return float(report.read_text().split()[0])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--files", type=int, default=100_000)
parser.add_argument("--repeats", type=int, default=7)
options = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    empty, full = Path(scratch, "empty"), Path(scratch, "full")
    for folder in (empty, full):
        folder.mkdir()
        (folder / "train.py").write_text(SCRIPT)
    for number in range(options.files):
        (path := full / "data" / str(number % 1000) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"picture")
    check(empty)
    turns = [(check(empty), check(full)) for _ in range(options.repeats)]
    alone, beside = map(statistics.median, zip(*turns, strict=True))
    print(f"a check in an empty folder: {alone:.2f} s; beside {options.files:,} files: {beside:.2f} s", end="; ")
    print(f"{beside / alone:.2f}x")
    for what, name in (("the same file again", "log"), ("a new file", "{}.txt")):
        plain = milliseconds_to_open(Path(scratch, f"plain {what}"), name)
        held = milliseconds_to_open(Path(scratch, f"held {what}"), name, "samerun", "check", "--")
        print(f"opening {what} for writing: {plain:.2f} ms plain, {held:.2f} ms in a rerun")
