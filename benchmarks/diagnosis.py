"""What a whole `samerun check` costs, in plain runs of the same script.

python benchmarks/diagnosis.py FOLDER    where each FOLDER/*/train.py is a script to check
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(script: Path, command: list[str]) -> tuple[float, dict]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, result = Path(scratch, "work"), Path(scratch, "result.json")
        folder.mkdir()
        for source in script.parent.glob("*.py"):
            shutil.copyfile(source, folder / source.name)
        start = time.perf_counter()
        subprocess.run([*command, sys.executable, script.name], cwd=folder, capture_output=True)
        return time.perf_counter() - start, json.loads(result.read_text()) if command else {}


ratios: dict[str, list[float]] = {"identical": [], "diverged": [], "inconclusive": []}
for script in sorted(Path(sys.argv[1]).glob("*/train.py")):
    before, _ = timed(script, [])
    whole, result = timed(script, ["samerun", "check", "--json", "../result.json", "--"])
    plain = min(before, timed(script, [])[0])
    ratios[result["verdict"]].append(whole / plain)
    line = f"{script.parent.name:28} {result['verdict']:10} {result['runs']:2} runs {whole:5.1f} s"
    print(f"{line} {whole / plain:5.1f}x", file=sys.stderr)
for name, values in {"all": [value for each in ratios.values() for value in each], **ratios}.items():
    if values:
        print(f"{name}: median {statistics.median(values):.1f} plain runs, at most {max(values):.1f}, of {len(values)}")
