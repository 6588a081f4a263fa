"""Try samerun's claims on a real device, and print a table of them to paste into a report. `make gpu` runs this.

It needs no network and no data. It goes on past failures, and exits with 1 if there was one.
"""

import argparse
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from claims import CLAIMS, OVERHEADS, Claim
from trials import CannotShowError, RefutedError, Trial

FAILED, NOT_RUN = "FAILED", "not run"
LOG_LINES_SHOWN = 30


class Outcome(NamedTuple):
    result: str
    remark: str = ""


def outcome_of(claim: Claim, trial: Trial) -> Outcome:
    if claim.only_on not in (None, trial.device):
        return Outcome(NOT_RUN, f"it shows only on a {'GPU' if claim.only_on == 'cuda' else 'CPU'}")
    if missing := [name for name in claim.needs if importlib.util.find_spec(name) is None]:
        return Outcome(NOT_RUN, f"this Python lacks {', '.join(missing)}")
    try:
        remark = claim.experiment(trial)
    except CannotShowError as reason:
        return Outcome(NOT_RUN, str(reason))
    except RefutedError as reason:
        return Outcome(FAILED, str(reason))
    except Exception as error:  # as where a result lacks a field
        with trial.log.open("a") as log:
            traceback.print_exc(file=log)
        return Outcome(FAILED, repr(error))
    return Outcome("measured" if claim is OVERHEADS else "ok", remark or "")


def attempt(claim: Claim, trial: Trial) -> Outcome:
    began = time.monotonic()
    outcome = outcome_of(claim, trial)
    lines = [f"{claim.name}: {outcome.result}, after {time.monotonic() - began:.0f} s"]
    if outcome.result == FAILED:
        lines += [f"    {line}" for line in trial.log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]]
    print("\n".join(lines), file=sys.stderr, flush=True)
    return outcome


def table(outcomes: dict[Claim, Outcome]) -> str:
    rows = [(f"{claim.name}: {claim.text}", *outcome) for claim, outcome in outcomes.items()]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| Claim | Result | Remark |", "|---|---|---|", *lines])


def machine(device: str) -> tuple[str, int]:
    """Its description, and its number of GPUs."""
    import torch

    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    if device == "cpu":
        return f"a CPU, and no GPU; {versions}", 0
    if not torch.cuda.is_available():
        sys.exit(f"{versions}: there is no CUDA device. To try the same scripts on a CPU: make gpu DEVICE=cpu")
    gpus = torch.cuda.device_count()
    return f"{gpus} x {torch.cuda.get_device_name()}; {versions}, cuDNN {torch.backends.cudnn.version()}", gpus


def main() -> int:
    names = [claim.name for claim in (*CLAIMS, OVERHEADS)]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="CLAIM", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--jobs", type=int, default=min(cores, 12), help="how many claims are tried side by side")
    parser.add_argument(
        "--minutes", type=float, help="then the rest fails; by default 7.5, or 90 / jobs if that is more"
    )
    options = parser.parse_args()
    if unknown := set(options.only) - set(names):
        parser.error(f"there is no claim {unknown.pop()}. Choose from: {', '.join(names)}")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")

    began, limit = time.monotonic(), 60 * (options.minutes or max(7.5, 90 / options.jobs))
    description, gpus = machine(options.device)
    folder = Path(tempfile.mkdtemp(prefix="samerun-gpu-"))
    chosen = [claim for claim in (*CLAIMS, OVERHEADS) if not options.only or claim.name in options.only]
    trials = {claim: Trial(folder / claim.name, options.device, gpus, began + limit) for claim in chosen}
    measured = {}
    if OVERHEADS in trials:  # first, so that a claim that hangs cannot take its time, and with a share of the time
        trial = trials.pop(OVERHEADS)
        trial.deadline = began + limit / 3
        measured[OVERHEADS] = attempt(OVERHEADS, trial)
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            outcomes = dict(zip(trials, pool.map(attempt, trials, trials.values()), strict=True)) | measured
        finally:  # after Ctrl-C, no further command is started
            for trial in trials.values():
                trial.deadline = 0

    results = [outcome.result for outcome in outcomes.values()]
    counts = ", ".join(f"{results.count(result)} {result}" for result in dict.fromkeys(results))
    print(f"\nOn {description}; {cores} cores.\n\n{table(outcomes)}\n\n{counts}, in {time.monotonic() - began:.0f} s.")
    if FAILED in results:
        print(f"Each claim's commands, output and records are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
