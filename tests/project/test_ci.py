"""CI runs a whole diagnosis of every kind of finding. conftest.py holds each `finds` marker to its word."""

import subprocess
import sys

from projects import ROOT, TESTS

from samerun.findings import Kind

LIST_KINDS = """
import sys, pytest

class ListKinds:
    def pytest_collection_finish(self, session):
        for item in session.items:
            for marker in item.iter_markers("finds"):
                for kind in marker.args:
                    print("finds:", kind)

sys.exit(pytest.main(["--collect-only", "-qq", *sys.argv[1:]], plugins=[ListKinds()]))
"""
RUN_IN_CI = "(ci or not slow) and not (gpu or skip or skipif or xfail)"


def test_every_kind_of_finding_has_a_whole_diagnosis_in_ci():
    # Collecting the other modules would import both frameworks.
    modules = [path for path in sorted(TESTS.rglob("test_*.py")) if "mark.finds" in path.read_text("utf-8")]
    command = [sys.executable, "-c", LIST_KINDS, "-m", RUN_IN_CI, *modules]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = {line.removeprefix("finds: ") for line in done.stdout.splitlines() if line.startswith("finds: ")}
    assert found == {kind.value for kind in Kind}
