"""What code that is only imported adds to the test of a resume: 60 modules of 40 functions, against none.

The script forgets a generator of its own, so the test looks for generators, and tries a fix.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MODULES, FUNCTIONS = 60, 40
SCRIPT = """\
import random, sys
import paddle
{imports}
paddle.seed(0)
noise = random.Random(0)
model = paddle.nn.Linear(2, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
first = 0
if "--resume" in sys.argv:
    saved = paddle.load("last.pd")
    model.set_state_dict(saved["model"])
    first = saved["done"]
for step in range(first, 8):
    model(paddle.full([1, 2], noise.random())).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    if step == 3:
        paddle.save({{"model": model.state_dict(), "done": step + 1}}, "last.pd")
"""


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measured(modules: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        functions = "".join(f"def function{index}():\n    pass\n" for index in range(FUNCTIONS))
        for index in range(modules):
            (folder / f"module{index}.py").write_text(functions)
        imports = "\n".join(f"import module{index}" for index in range(modules))
        (folder / "train.py").write_text(SCRIPT.format(imports=imports))
        check = ["samerun", "check", "--json", "result.json", "--resume-with", f"{sys.executable} train.py --resume"]
        before = processor_seconds()
        subprocess.run([*check, "--", sys.executable, "train.py"], cwd=folder, capture_output=True)
        seconds = processor_seconds() - before
        result = json.loads((folder / "result.json").read_text())
    if [(each["kind"], each["fix_verified"]) for each in result["findings"]] != [("lost-rng", True)]:
        sys.exit(f"The lost generator was not found and cured: {result}")
    print(f"{modules} imported modules: {seconds:.1f} s of processor time, {result['runs']} runs")
    return seconds


bare, large = measured(0), measured(MODULES)
print(f"added: {large / bare - 1:.0%}")
