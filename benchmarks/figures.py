"""Run the benchmarks of docs/figures.md again, and put what they print into the page.

A benchmark is a `console` block whose first line is `$ python benchmarks/NAME.py ...`. One whose command names a
variable, such as $DATA, runs only where that is set. Nothing else on the page changes.
"""

import argparse
import os
import re
import shlex
import string
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?ms)^```console\n\$ (?P<command>python [^\n]*)\n(?P<output>.*?)^```$")


def measured(command: str) -> str:
    """Raises KeyError for a variable that is not set."""
    arguments = [string.Template(word).substitute(os.environ) for word in shlex.split(command)[1:]]
    print(f"$ {command}", flush=True)
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8", check=True)
    print(done.stdout, flush=True)
    return done.stdout.rstrip("\n") + "\n"


def replaced(text: str, command: str, output: str) -> str:
    block = next(block for block in BLOCK.finditer(text) if block["command"] == command)
    return text[: block.start("output")] + output + text[block.end("output") :]


def regenerate(page: Path, only: list[str]) -> int:
    commands = [block["command"] for block in BLOCK.finditer(page.read_text("utf-8"))]
    if unknown := [word for word in only if not any(word in command for command in commands)]:
        sys.exit(f"No command in {page} holds {unknown[0]}.")
    failures = 0
    for command in commands:
        if only and not any(word in command for word in only):
            continue
        try:
            output = measured(command)
        except KeyError as error:
            print(f"kept as it was, since ${error.args[0]} is not set: {command}")
        except subprocess.CalledProcessError as error:
            print(f"kept as it was, since it failed with status {error.returncode}: {command}")
            failures += 1
        else:
            page.write_text(replaced(page.read_text("utf-8"), command, output), "utf-8")
    return failures


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="*", help="run only the commands that hold one of these words")
parser.add_argument("--page", type=Path, default=ROOT / "docs" / "figures.md")
options = parser.parse_args()
sys.exit(bool(regenerate(options.page, options.only)))
