"""Run a release of samerun on `project/`, and keep what it stores.

    python tests/released/make.py OUT

The release must be installed, with all its extras, in a virtual environment at /tmp/environment. OUT is a new folder.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

# Records hold the paths of the project and of the libraries, so both lie in neutral places.
PROJECT, ENVIRONMENT = Path("/tmp/project"), Path("/tmp/environment")
PREDICTION_INPUTS = {
    "mlm": "masked.txt",
    "pair": "pairs.tsv",
    "simcse": "reviews.csv",
    "classify": "reviews.csv",
    "tag-bert": "tags.conll",
    "tag-lstm-crf": "tags.conll",
    "detect": "images.txt",
}
FAULTY = "python faulty.py"
STORE_RECORD = "import samerun; samerun.testing.assert_same_run('python exact.py', 'out/same-run', update=True)"
# Each with the exit status that it must have.
COMMANDS = [
    ("samerun run --out out/run -- python exact.py", 0),
    ("samerun run --pin --out out/run-faster -- python exact.py --faster", 0),
    (f'python -c "{STORE_RECORD}"', 0),
    ("samerun check --out out/check-identical -- python exact.py", 0),
    (f"samerun check --out out/check-diverged -- {FAULTY} --unseeded", 1),
    (f"samerun check --out out/resume --resume-with '{FAULTY} --resume' -- {FAULTY}", 1),
    (f"samerun watch --out out/watch -- {FAULTY} --overflow", 1),
    (f"samerun align --out out/align --steps 4 --ref '{FAULTY}' --port '{FAULTY} --other-rate'", 1),
    ("python own_model.py out/trainer-finished", 0),
    ("python own_model.py out/trainer-stopped --stop", 0),
]


def call(command, status=0):
    variables = {
        "PATH": f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.defpath}",
        "HOME": str(PROJECT),
        "LANG": "C.UTF-8",
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(shlex.split(command), cwd=PROJECT, env=variables, check=False)
    if done.returncode != status:
        sys.exit(f"{command} exited with status {done.returncode}, not {status}.")


def train_and_predict(task, inputs):
    run = PROJECT / "out" / task
    predictions = "predicted.txt" if task == "detect" else "predicted.jsonl"
    call(f"samerun train {task}.yaml --out out/{task} --procs 1")
    call(f"samerun predict out/{task} {inputs} --out out/{task}/{predictions}")
    # To save room, only the checkpoint from two steps before the end is kept.
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    shutil.rmtree(run / "predicted_pictures", ignore_errors=True)


def main(out):
    shutil.copytree(Path(__file__).with_name("project"), PROJECT)
    try:
        for command, status in COMMANDS:
            call(command, status)
        for task, inputs in PREDICTION_INPUTS.items():
            train_and_predict(task, inputs)
        # samerun reads no page back, so the pages are left out.
        shutil.copytree(PROJECT / "out", out, ignore=shutil.ignore_patterns("report.html"))
    finally:
        shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
