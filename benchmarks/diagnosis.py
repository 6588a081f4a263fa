"""What a whole `samerun check` costs, in plain runs of the same script, and how good its first estimate is.

python benchmarks/diagnosis.py FOLDER    where each FOLDER/*/train.py is a script to check
"""

import contextlib
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ESTIMATE = re.compile(r"Expect (?P<identical>\d+ \w+) more if it repeats, and about (?P<diverged>\d+ \w+) if")


@contextlib.contextmanager
def copied(script: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "work")).mkdir()
        for source in script.parent.glob("*.py"):
            shutil.copyfile(source, folder / source.name)
        yield folder


def plain_seconds(script: Path) -> float:
    with copied(script) as folder:
        start = time.perf_counter()
        subprocess.run([sys.executable, script.name], cwd=folder, capture_output=True, check=True)
        return time.perf_counter() - start


def diagnose(script: Path) -> tuple[float, dict, float | None]:
    """Its seconds, its result, and its first estimate divided by the time that was then left."""
    command = ["samerun", "check", "--json", "../result.json", "--", sys.executable, script.name]
    with copied(script) as folder:
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            said = [(time.perf_counter(), found) for line in run.stderr if (found := ESTIMATE.search(line))]
        end, result = time.perf_counter(), json.loads((folder.parent / "result.json").read_text())
    if not said or result["verdict"] == "inconclusive":
        return end - start, result, None
    moment, found = said[0]
    number, unit = found[result["verdict"]].split()
    return end - start, result, int(number) * {"s": 1, "min": 60}[unit] / (end - moment)


ratios: dict[str, list[float]] = {"identical": [], "diverged": [], "inconclusive": []}
errors = []
for script in sorted(Path(sys.argv[1]).glob("*/train.py")):
    before = plain_seconds(script)
    whole, result, estimate = diagnose(script)
    plain = min(before, plain_seconds(script))
    ratios[result["verdict"]].append(whole / plain)
    line = (
        f"{script.parent.name:28} {result['verdict']:10} {result['runs']:2} runs {whole:5.1f} s {whole / plain:5.1f}x"
    )
    if estimate:
        errors.append(max(estimate, 1 / estimate))
        line += f", estimate {estimate:.2f} of the time left"
    print(line, file=sys.stderr)
for name, values in {"all": [value for each in ratios.values() for value in each], **ratios}.items():
    if values:
        print(f"{name}: median {statistics.median(values):.1f} plain runs, at most {max(values):.1f}, of {len(values)}")
close = sum(error <= 1.5 for error in errors)
print(f"first estimate: off by a median factor of {statistics.median(errors):.2f}, at most {max(errors):.1f}", end="")
print(f"; within 1.5 for {close} of {len(errors)}")
