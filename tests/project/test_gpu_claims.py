"""`make gpu`, as far as a CPU can show it."""

import re
import sys

import pytest
from projects import ROOT


def results(project, *words):
    project.environment["TMPDIR"] = str(project.folder)
    done = project.call(sys.executable, str(ROOT / "scripts" / "gpu"), "--device", "cpu", *words)
    return done.returncode, dict(re.findall(r"(?m)^\| ([\w-]+): .*? \| (.*?) \|", done.stdout))


def test_it_goes_on_past_a_failure_and_passes_nothing_that_it_has_not_run(project):
    found = results(project, "--minutes", "1e-9", "attention", "guard", "ckpt")
    assert found == (1, {"attention": "not run", "guard": "FAILED", "ckpt": "FAILED"})
    assert list(project.folder.glob("samerun-gpu-*/guard/log.txt"))


@pytest.mark.slow
def test_claims_hold_on_a_cpu(project):
    assert results(project, "guard", "not-pinned") == (0, {"guard": "ok", "not-pinned": "ok"})
    assert not list(project.folder.glob("samerun-gpu-*"))
