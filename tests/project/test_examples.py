import json
import sys

import pytest
from projects import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own_model_torch.py", "own_model_paddle.py"])
def test_an_own_model_learns_and_repeats(project, name):
    for procs in "13":
        done = project.call(sys.executable, str(EXAMPLES / name), procs, procs)
        assert done.returncode == 0, done.stderr
    one, three = (json.loads((project / procs / "result.json").read_text()) for procs in "13")
    assert one["fingerprint"] == three["fingerprint"]
    assert one["metrics"] and not one["warnings"]
