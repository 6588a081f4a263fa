"""What the first run of `watch` sees, without any rerun."""

import itertools
import os
import sys

import pytest
from projects import SCRIPTS

from samerun.diagnose.lab.launch import Launch
from samerun.record.plan import Plan
from samerun.record.run import Ending
from samerun.record.watch import Fault, Screened, Symptom, WatchPlan

SYMPTOMS = {
    "nothing": None, "batch": Symptom.LOSS, "weight": Symptom.WEIGHTS, "buffer": Symptom.STATISTICS,
    "state": Symptom.STATE, "average": Symptom.KEPT, "shadow": Symptom.KEPT, "output": Symptom.EVALUATION,
    "saved": Symptom.SAVED,
}  # fmt: skip
SMALL, LARGE, LAST = 4, 70_000, 6


@pytest.mark.parametrize("framework", ["paddle", pytest.param("torch", marks=[pytest.mark.slow, pytest.mark.ci])])
def test_a_nan_is_found_wherever_it_is_planted(tmp_path, monkeypatch, framework):
    """A large model is not read at its last step, and all is freed before the process ends."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    plantings = [(place, *when) for place, when in itertools.product(SYMPTOMS, [(2, SMALL), (LAST, LARGE)])]
    words = [":".join(map(str, each)) for each in plantings]
    command = [sys.executable, str(SCRIPTS / "loops/plantings.py"), framework, *words]
    run = Launch(command, tmp_path / "run", Plan(WatchPlan(os.getpid())), {}).in_foreground()
    assert run.ending is Ending.FINISHED
    for number, (place, step, _) in enumerate(plantings, 1):
        faults = [fault for fault in run.events(Fault) if fault.stream == f"process{number}"]
        # The next update carries a NaN from the optimizer's state into the weights.
        expected = Symptom.WEIGHTS if place == "state" and step < LAST else SYMPTOMS[place]
        assert [fault.symptom for fault in faults] == ([expected] if expected else []), (place, step)
        assert all(not fault.doubtful and fault.since - 1 <= step <= fault.seen for fault in faults), faults
    assert run.events(Screened)[0] == Screened(evaluations=7, saves=7, kept_models=1)
