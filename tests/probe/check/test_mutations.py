"""Spoil one value somewhere in a healthy training. If that changes what it prints or saves, it must not pass."""

import os
import random

import pytest
from forks import ForkServer
from projects import SCRIPTS

from samerun.diagnose.diff import diff
from samerun.findings import Verdict
from samerun.record.plan import Plan
from samerun.record.watch import Fault, WatchPlan, first_fault

SCRIPT = SCRIPTS / "results" / "mutated.py"
ANY_STEP, EVALUATED = range(12), (3, 7, 11, 12)
TARGETS = {
    **dict.fromkeys(("batch", "weight", "buffer", "optimizer", "average"), ANY_STEP),
    **dict.fromkeys(("evaluation", "evaluation, later", "saved"), EVALUATED),
}


def results(folder):
    return [path.read_bytes() for path in (folder / "output.txt", *sorted(folder.glob("model-*")))]


def mutation(seed):
    rng, target = random.Random(seed), list(TARGETS)[seed % len(TARGETS)]
    return target, rng.choice(TARGETS[target]), rng.randrange(10_000), rng.choice(["nan", rng.randrange(32)])


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.slow)], ids=["few", "many"])
def test_no_mutation_that_changes_a_result_passes(tmp_path, framework, seeds):
    missed, changed = [], 0
    with ForkServer(framework) as server:
        healthy = server.record(tmp_path / "healthy", SCRIPT, framework)
        again = server.record(tmp_path / "again", SCRIPT, framework)
        assert results(tmp_path / "healthy") == results(tmp_path / "again")
        assert diff(healthy, again).verdict is Verdict.IDENTICAL
        for seed in seeds:
            folder, words = tmp_path / str(seed), (SCRIPT, framework, *mutation(seed))
            run = server.record(folder, *words)
            if results(folder) == results(tmp_path / "healthy"):
                continue
            changed += 1
            if diff(healthy, run).verdict is not Verdict.DIVERGED:
                missed.append(("diff", words))
            if words[-1] == "nan":
                watched = server.record(tmp_path / f"watch-{seed}", *words, plan=Plan(WatchPlan(os.getpid())))
                faults = watched.events(Fault)
                # A NaN that the script only reads is in doubt until a rerun has traced it.
                if not (faults if "evaluation, later" in words else first_fault(faults)):
                    missed.append(("watch", words))
    print(f"{changed} of {len(seeds)} mutations changed a result")
    assert not missed
    assert changed > len(seeds) / 2
