"""How `watch` follows a value to its origin, and when a rerun counts as the same, without starting a framework."""

from types import SimpleNamespace

import pytest

from samerun.callsite import Site
from samerun.diagnose import diff
from samerun.diagnose.watch import messages
from samerun.diagnose.watch.reruns import parting
from samerun.findings import Stage, Verdict
from samerun.frameworks.protocols import Place
from samerun.frameworks.watch import Call, Value
from samerun.probe.watch.rows import BatchAxis
from samerun.probe.watch.taint import FirstHeld, Taints
from samerun.record.run import Ending, Run, RunManifest
from samerun.record.steps import Layout, Part, Step, StreamWriter
from samerun.record.watch import Blame, TensorStats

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


@pytest.mark.parametrize(
    ("producer", "held", "stage"),
    [
        ("Root", None, Stage.FORWARD),
        (None, FirstHeld(Site("train.py", 3), "a module", computed=False), Stage.FORWARD),
        ("Root", FirstHeld(Site("train.py", 3), None, computed=False), Stage.DATA),
        (None, None, Stage.DATA),
    ],
)
def test_a_value_that_no_traced_op_made_is_data_only_if_no_model_wrote_it(producer, held, stage):
    taints = Taints(lambda _: None, lambda _: held)
    taints.stage = Stage.FORWARD
    origin = taints.origin(nan("result")._replace(producer=producer), Place(None, None))
    assert (origin.stage, origin.untraced) == (stage, stage is Stage.FORWARD)


def test_uninitialised_memory_is_not_blamed_once_a_kernel_has_filled_it():
    taints, place = Taints(lambda _: None, lambda _: None), Place(None, None)
    garbage = Value(TensorStats("float32", (4,), 0.0, 9.0, nan=1), "memory")
    taints.ran(Call("aten.empty", place, [], [garbage]))
    assert taints.origin(garbage, place).op == "aten.empty"
    assert taints.origin(nan("memory")._replace(producer="Root"), place).op == "Root"


@pytest.mark.parametrize(
    ("facts", "said"),
    [({"hand_written": True}, "divides by zero"), ({"forward_finite": False}, "discards"), ({}, "slope")],
)
def test_only_a_result_that_was_not_finite_is_called_discarded(facts, said):
    blame = Blame("main", 0, Stage.BACKWARD, "aten.div", None, None, [], nan(0).stats, [], [], made=True, **facts)
    assert said in messages.explain(blame, []).message


@pytest.mark.parametrize(
    ("shape", "layer", "loader", "labels", "rows"),
    [
        ((12, 2, 3), (1, 2), None, None, [1]),
        ((12, 2, 3), (0, 12), None, None, [9]),
        ((12, 2, 3), None, 2, None, [1]),
        ((12, 2, 3), None, None, 12, [9]),
        ((12, 2), None, None, None, [9]),
        ((12, 2, 3), None, None, None, []),
        ((12, 12, 3), (1, 12), None, None, []),
    ],
)
def test_rows_are_named_only_along_a_known_batch_axis(shape, layer, loader, labels, rows):
    fingerprint = SimpleNamespace(is_tensor=lambda value: hasattr(value, "shape"), is_floating=lambda _: True)
    axis = BatchAxis(SimpleNamespace(models=None, framework=SimpleNamespace(fingerprint=fingerprint)))
    axis.epoch_begins(SimpleNamespace(batch_size=loader))
    axis.begin([SimpleNamespace(shape=shape)])
    if layer:
        axis.declared(*layer)
    if labels:
        axis.targets_given([SimpleNamespace(shape=(labels,))])
    assert axis.rows([Value(TensorStats("float32", shape, 0.0, 1.0, nan=1), indices=((9,), (1,)))]) == rows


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
