"""How `watch` follows a value to its origin, and when a rerun counts as the same, without starting a framework."""

import pytest

from samerun.callsite import Site
from samerun.diagnose import diff
from samerun.diagnose.watch.reruns import parting
from samerun.findings import Stage, Verdict
from samerun.frameworks.protocols import Place
from samerun.frameworks.watch import Call, Value
from samerun.probe.watch.taint import Taints
from samerun.record.run import Ending, Run, RunManifest
from samerun.record.steps import Layout, Part, Step, StreamWriter
from samerun.record.watch import TensorStats

FINITE = Value(TensorStats("float32", (4,), 0.0, 1.0))


def nan(memory):
    return Value(TensorStats("float32", (4,), None, None, nan=4), memory)


def backward(op, line, inputs, output):
    return Call(op, Place(Site("train.py", line), None), inputs, [output], forward_inputs=[FINITE])


def test_gradients_that_are_moved_unseen_keep_their_origin():
    taints = Taints(lambda _: None, lambda _: None)
    taints.stage = Stage.BACKWARD
    taints.ran(backward("aten.sqrt", 1, [FINITE], nan("slope")))
    taints.ran(backward("aten.empty", 2, [], nan("scratch")))
    taints.ran(backward("aten.div", 2, [nan("packed by a collective")], nan("shard")))
    origin = taints.origin(nan("shard"), Place(None, None))
    assert (origin.op, origin.place.site.line, origin.made) == ("aten.sqrt", 1, True)


def watched(folder, losses):
    folder.mkdir()
    writer = StreamWriter(folder, "main")
    for index, loss in enumerate(losses):
        digests = {Part.LOSS: repr(loss), Part.GRADIENTS: "0"}
        writer.write(Step(index, digests, Layout((), ("norms",)), {}, loss, norms=(2.0, 3.0)))
    writer.close()
    RunManifest(["python"], "2024-05-06T07:08:09+00:00", {}).sealed(folder, Ending.FINISHED, 0, 1.0).write(folder)
    return Run.load(folder)


@pytest.mark.parametrize(
    ("losses", "parted_at"), [((3.0, 2.0, 1.000001), None), ((3.0, 2.000001, 1.0), 1), ((3.0, 2.0, 1.01), 2)]
)
def test_only_traced_steps_may_round_differently(tmp_path, losses, parted_at):
    first, rerun = watched(tmp_path / "first", (3.0, 2.0, 1.0)), watched(tmp_path / "rerun", losses)
    assert parting(first, rerun, before=3, traced_from=2) == parted_at


def test_records_of_watch_can_differ_but_are_never_identical(tmp_path):
    first, same, other = (watched(tmp_path / name, [loss]) for name, loss in zip("abc", (1.0, 1.0, 2.0), strict=True))
    assert diff.diff(first, same).verdict is Verdict.INCONCLUSIVE
    assert diff.diff(first, other).verdict is Verdict.DIVERGED
