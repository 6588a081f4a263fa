"""`samerun audit` as a whole: its verdicts, its notes, and what it leaves alone."""

import shutil

import pytest
from forks import ForkServer
from projects import SCRIPTS

from samerun import testing
from samerun.callsite import Site
from samerun.diagnose.audit.accepting import Acceptance
from samerun.diagnose.audit.diagnosis import judge
from samerun.diagnose.compare import compare_steps
from samerun.errors import SamerunError
from samerun.findings import AUDIT_KINDS, Kind, Verdict
from samerun.record.audit import AuditPlan, Mistake
from samerun.record.plan import Plan

IN_TORCH = SCRIPTS / "audit" / "in_torch.py"
ONE_OF_EACH_KIND = (
    "bypassed_wrapper,left_in_eval_mode,left_out_of_optimizer,never_cleared,unread_key,order_by_hand,softmax_twice,"
    "prefixed_keys,reshaped_state,leaked_rows"
)
LOOP = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), {rate})
for _ in range({steps}):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()  {comment}
    {clear}
"""


def loop(steps=6, rate=0.01, comment="", clear=""):
    return LOOP.format(steps=steps, rate=rate, comment=comment, clear=clear).lstrip()


@pytest.fixture(scope="module")
def server():
    with ForkServer("torch") as server:
        yield server


@pytest.fixture
def audited(server, tmp_path):
    def run(text):
        (tmp_path / "train.py").write_text(text)
        return server.record(tmp_path, tmp_path / "train.py", plan=Plan(AuditPlan()))

    return run


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.finds(*(kind.value for kind in AUDIT_KINDS))
def test_one_run_shows_every_kind_of_mistake_and_its_files_are_undone(project):
    shutil.copyfile(IN_TORCH, project / "train.py")
    project.environment["GLOO_SOCKET_IFNAME"] = "lo"
    result = project.diagnose("audit", "--", "python", "train.py", ONE_OF_EACH_KIND, "wrong")
    assert (result["verdict"], result["status"], result["runs"]) == ("faulty", 1, 1), result["text"]
    assert not (project / "optimizer.pt").exists()
    (page,) = project.folder.glob(".samerun/audit-*/report.html")
    assert "weight_decay_rate" in page.read_text("utf-8")


@pytest.mark.slow
def test_assert_clean_stops_the_run_and_fails_with_the_line(project):
    project.write("train.py", loop(steps=10**9))
    with pytest.raises(AssertionError, match=r"the first 8 steps[\s\S]*train\.py:6"):
        testing.assert_clean("train.py", steps=8, cwd=project.folder)
    passed = testing.assert_clean("train.py", steps=8, accept="wrong-gradient:train.py:6", cwd=project.folder)
    assert (passed.verdict, passed.complete) == (Verdict.CLEAN, False)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "kinds"), [("wrong", ["replica-drift"]), ("mended", [])])
def test_the_ranks_of_paddles_launcher_are_compared_but_not_their_statistics(project, version, kinds):
    shutil.copyfile(SCRIPTS / "audit" / "in_paddle.py", project / "train.py")
    launch = ("python", "-m", "paddle.distributed.launch", "--nproc_per_node=2", "--host=127.0.0.1", "train.py")
    result = project.diagnose("audit", "--", *launch, "bypassed_wrapper", version)
    assert ([each["kind"] for each in result["findings"]], result["status"]) == (kinds, len(kinds)), result["text"]


def test_a_comment_accepts_a_finding_of_its_kind(audited):
    diagnosis = judge(audited(loop(comment="# samerun: accept wrong-mode, wrong-gradient")))
    assert diagnosis.verdict is Verdict.CLEAN
    assert diagnosis.notes[0].startswith("Accepted: wrong-gradient at ")


def test_another_kind_or_line_accepts_nothing(audited, tmp_path):
    run = audited(loop(comment="# samerun: accept wrong-mode"))
    diagnosis = judge(run, [Acceptance.parse(f"wrong-gradient:{tmp_path / 'train.py'}:5")])
    assert diagnosis.verdict is Verdict.FAULTY
    assert diagnosis.notes == ("--accept wrong-gradient matched nothing at line 5.",)


def test_a_kind_alone_accepts_any_line():
    mistake = Mistake(Kind.WRONG_LOSS, None, Site("train.py", 3), "", "")
    assert Acceptance.parse("wrong-loss").covers(mistake)
    assert not Acceptance.parse("wrong-mode").covers(mistake)


@pytest.mark.parametrize("text", ["", "clock", "wrong-loss:train.py", "wrong-loss:train.py:x"])
def test_a_bad_acceptance_is_refused_with_the_kinds(text):
    with pytest.raises(SamerunError, match=r"KIND:FILE:LINE.*failed-load"):
        Acceptance.parse(text)


def test_clean_says_what_was_not_examined(audited):
    examined, lacking = judge(audited(loop(clear="optimizer.zero_grad()"))).summary.split("\n")[1:]
    assert "an optimizer" in examined
    assert all(subject in lacking for subject in ("an evaluation", "several ranks", "epoch"))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (loop(steps=0) + "model.eval()(torch.ones(4))\n", "no step"),
        (loop(steps=30, rate=1e9, clear="optimizer.zero_grad()"), "NaN or infinite"),
    ],
    ids=["no step", "overflow"],
)
def test_a_run_that_shows_no_training_is_inconclusive(audited, text, reason):
    diagnosis = judge(audited(text))
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert reason in diagnosis.summary


def test_a_run_without_a_step_names_the_optimizer_that_was_never_stepped(audited):
    diagnosis = judge(audited(loop().replace("optimizer.step()", "optimizer.step")))
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert "train.py:3): This optimizer was never stepped" in diagnosis.notes[0]


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        (("statistics_in_evaluation,dropout_in_evaluation,detached,reads_ahead,batch_as_time", "wrong"), 84),
        (("scripted",), 24),
        (("busy_forward",), 12),
    ],
    ids=["eager", "scripted", "with side effects"],
)
def test_the_experiments_leave_the_training_as_it_was(server, tmp_path, arguments, steps):
    runs = []
    for name, plan in (("plain", None), ("audited", Plan(AuditPlan()))):
        (tmp_path / name).mkdir()
        runs.append(server.record(tmp_path / name, IN_TORCH, *arguments, plan=plan))
    comparison = compare_steps(*runs)
    assert (comparison.steps, comparison.difference) == (steps, None)


READ_IN_A_THREAD = """
import queue, random, threading, time, torch
class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.tensor([random.random() for _ in range(4)])
class Slow(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.01)
        return super().forward(inputs)
random.seed(0)
model, batches, seen = Slow(4, 2), queue.Queue(), set()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
threading.Thread(target=lambda: [batches.put(each) for each in torch.utils.data.DataLoader(Noise(), 8)]).start()
for _ in range(8):
    seen.update((batch := batches.get())[:, 0].tolist())
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
assert len(seen) == 64
"""


def test_an_experiment_takes_back_no_draws_of_a_thread_that_reads_ahead(audited):
    diagnosis = judge(audited(READ_IN_A_THREAD))
    assert diagnosis.verdict is Verdict.CLEAN, diagnosis


SHARDED = """
import torch
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)))
optimizer = torch.optim.SGD(model[0].parameters(), 0.01)
"""
EXCHANGING = """
import torch
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
class Network(torch.nn.Linear):
    def forward(self, inputs):
        torch.distributed.all_to_all_single(inputs, inputs.clone())
        return super().forward(inputs)
model = Network(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
WITH_BACKWARD = """
import torch
class Network(torch.nn.Linear):
    def forward(self, inputs):
        super().forward(inputs).mean().backward()
        return super().forward(inputs)
model = Network(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""


@pytest.mark.parametrize(
    ("start", "reason"),
    [(SHARDED, "a sharded model"), (EXCHANGING, "could not be called again"), (WITH_BACKWARD, "repeat the backward")],
    ids=["FSDP", "all to all", "backward in the call"],
)
def test_a_model_that_allows_no_experiment_is_not_clean(audited, monkeypatch, start, reason):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    steps = "for" + loop(clear="model.zero_grad()").partition("for")[2]
    diagnosis = judge(audited(start + steps))
    assert diagnosis.verdict is Verdict.INCONCLUSIVE, diagnosis
    assert reason in diagnosis.summary
