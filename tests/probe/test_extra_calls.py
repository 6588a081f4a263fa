"""The replay of `watch` and the experiments of `audit` call a model once more. The script must not be able to tell."""

import os
from collections import Counter, OrderedDict, deque

import pytest
from forks import ForkServer

from samerun.diagnose.audit.diagnosis import judge
from samerun.probe.core import containers
from samerun.record.audit import AuditPlan
from samerun.record.plan import Plan
from samerun.record.watch import Blame, WatchPlan

COUNTING = """
import collections
import sys
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        calls["forward"] += 1
        return super().forward(x)

torch.manual_seed(0)
calls, model = getattr(collections, sys.argv[1])({"forward": 0}), Model(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for value in (1.0, 1.0, -1.0, 1.0):
    x = torch.full((4, 2), value)
    outputs = model(x)
    (outputs * x.log()).sum().backward()
    optimizer.step()
print(calls["forward"])
"""

NOISY = """
import sys
import numpy
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        x = x + torch.rand(x.shape, generator=noise) / 100 + float(jitter["scale"].random()) / 100
        return super().forward(x * x.softmax(int(sys.argv[1])))

torch.manual_seed(0)
noise, jitter, model = torch.Generator().manual_seed(0), {"scale": numpy.random.default_rng(0)}, Model(6, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(6, 16, 6):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
print(model.weight.tolist())
"""


class ReadOnly(OrderedDict):
    def update(self, *_):
        raise TypeError


@pytest.fixture(scope="module")
def server():
    with ForkServer("torch") as started:
        yield started


@pytest.mark.parametrize(
    ("container", "change"),
    [
        (Counter(a=1), lambda counter: counter.update(a=1)),
        (ReadOnly(a=1, b=2), lambda table: table.move_to_end("a")),
        ({"a": 1}, lambda table: table.update(b=2)),
        ([1, 2], list.reverse),
        ({1, 2}, set.pop),
        (deque([1, 2], 2), lambda queue: queue.append(3)),
    ],
)
def test_a_container_gets_its_contents_back(container, change):
    before, saved = repr(container), containers.contents(container)
    change(container)
    assert not containers.holds(container, saved)
    containers.refill(container, saved)
    assert repr(container) == before and containers.holds(container, saved)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Counter", "UserDict", "ChainMap"])
def test_a_replay_leaves_the_counts_of_the_script_alone(server, tmp_path, kind):
    (script := tmp_path / "train.py").write_text(COUNTING)
    run = server.record(tmp_path, script, kind, plan=Plan(WatchPlan(os.getpid())))
    assert [each.op for each in run.events(Blame)] == ["aten.log"]
    assert (tmp_path / "output.txt").read_text() == "4\n"


@pytest.mark.slow
@pytest.mark.parametrize(("softmax_axis", "kinds"), [(0, ["sample-mixing"]), (1, [])])
def test_an_experiment_repeats_the_draws_of_generators_outside_the_model(server, tmp_path, softmax_axis, kinds):
    (script := tmp_path / "train.py").write_text(NOISY)
    for name in ("audited", "recorded"):
        (tmp_path / name).mkdir()
    server.record(tmp_path / "recorded", script, softmax_axis)
    diagnosis = judge(server.record(tmp_path / "audited", script, softmax_axis, plan=Plan(AuditPlan())))
    assert [each.kind.value for each in diagnosis.findings] == kinds, diagnosis
    assert diagnosis.verdict.value == ("faulty" if kinds else "clean")
    assert (tmp_path / "audited/output.txt").read_text() == (tmp_path / "recorded/output.txt").read_text()


@pytest.mark.slow
def test_a_step_that_writes_to_raw_memory_is_not_replayed(server, tmp_path):
    counting = COUNTING.replace('getattr(collections, sys.argv[1])({"forward": 0})', 'array.array("i", [0])')
    (script := tmp_path / "train.py").write_text("import array" + counting.replace('["forward"]', "[0]"))
    run = server.record(tmp_path, script, plan=Plan(WatchPlan(os.getpid())))
    assert not run.events(Blame) and (tmp_path / "output.txt").read_text() == "4\n"
