"""The fix of a resume is what an experiment did, and a script that is edited as it says resumes exactly."""

import itertools
import linecache
import re
import textwrap

import pytest
from forked_resume import diagnose, follow
from forks import ForkServer
from projects import SCRIPTS

from samerun.callsite import Site
from samerun.diagnose.resume.search import smallest_part
from samerun.findings import Verdict
from samerun.record.resume_trail import statement_at

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def paddle_server():
    with ForkServer("paddle") as server:
        yield server


@pytest.fixture(scope="module")
def torch_server():
    with ForkServer("torch") as server:
        yield server


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def write(folder, script, faults):
    text = (SCRIPTS / "resume" / f"{script}.py").read_text()
    (folder / "train.py").write_text(text.replace('os.environ.get("FAULTS", "")', repr(faults)))


def words_of(diagnosis):
    return " ".join(f"{finding.message} {finding.fix}" for finding in diagnosis.findings)


@pytest.mark.parametrize(
    ("fault", "kinds", "words"),
    [
        (
            "ahead",
            ["lost-data-position", "lost-rng"],
            '`ahead = checkpoint["ahead"]` after train.py:35. Keep what is loaded until then: train.py:34',
        ),
        (
            "sampler",
            ["lost-data-position"],
            "`shuffler.epoch` is never saved with the checkpoint: it is 0 instead of 1",
        ),
        pytest.param("stream", ["lost-data-position"], "`for _ in range(done): next(stream)`", marks=slow),
        pytest.param("repeat", ["lost-data-position"], "starts with `epoch` at 0 instead of 1", marks=slow),
        pytest.param("rebuilt", ["lost-optimizer"], "at train.py:30, but train.py:33 then replaces it", marks=slow),
        pytest.param("best", ["lost-buffers"], "a worse model overwrites the best one", marks=slow),
    ],
)
def test_a_script_that_is_edited_as_the_fix_says_resumes_exactly(paddle_server, folder, fault, kinds, words):
    write(folder, "paddle_advice", fault)
    diagnosis = diagnose(paddle_server, folder)
    found = sorted((finding.kind.value, finding.fix_verified) for finding in diagnosis.findings)
    assert found == [(kind, True) for kind in kinds], diagnosis
    assert words in words_of(diagnosis)
    assert "printed" not in words_of(diagnosis)
    follow(diagnosis.findings, folder, load='paddle.load("last.pd")')
    linecache.checkcache()
    assert diagnose(paddle_server, folder).verdict is Verdict.IDENTICAL


MASTER_WEIGHTS = """
    import sys
    import torch
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1).bfloat16()
    class Exact(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                state = self.state[weight]
                state["exact"] = state.get("exact", weight.data).float() - 0.01 * weight.grad.float()
                weight.data.copy_(state["exact"])
    optimizer, first = Exact(net.parameters(), {}), 0
    if "--resume" in sys.argv:
        saved = torch.load("last.pt")
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["done"]
    for step in range(first, 12):
        optimizer.zero_grad()
        net(torch.ones(2, 4).bfloat16()).square().mean().backward()
        optimizer.step()
        if step == 3:
            torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict(), "done": 4}, "last.pt")
"""


@slow
def test_a_load_that_casts_is_told_with_both_types_and_cured(torch_server, folder):
    (folder / "train.py").write_text(textwrap.dedent(MASTER_WEIGHTS))
    (finding,) = diagnose(torch_server, folder).findings
    assert "train.py:16 casts `exact` from float32 to bfloat16" in finding.message and finding.fix_verified
    follow([finding], folder, load='torch.load("last.pt")')
    linecache.checkcache()
    assert diagnose(torch_server, folder).verdict is Verdict.IDENTICAL


EPOCH_FUNCTION = """
    import sys
    import numpy as np
    import torch
    torch.manual_seed(0)
    np.random.seed(0)
    net, first = torch.nn.Linear(4, 1), 0
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    class Holder:
        def __init__(self, **parts):
            vars(self).update(parts)
    left, right = Holder(gain=Holder(now=1.0)), Holder(gain=Holder(now=2.0))
    def train(epoch):
        np.random.seed(epoch) if epoch == first else None
        for _ in range(2):
            optimizer.zero_grad()
            (net(torch.Tensor(np.random.rand(2, 4)) * left.gain.now) - right.gain.now).square().mean().backward()
            optimizer.step()
            left.gain.now *= 0.9
            right.gain.now += 0.5
    if "--resume" in sys.argv:
        saved = torch.load("last.pt")
        net.load_state_dict(saved["net"])
        first = saved["done"]
    for epoch in range(first, 4):
        train(epoch)
        if epoch == 1:
            torch.save({"net": net.state_dict(), "done": 2}, "last.pt")
"""


@slow
def test_the_words_hold_all_that_the_trial_did(torch_server, folder):
    (folder / "train.py").write_text(textwrap.dedent(EPOCH_FUNCTION))
    findings = diagnose(torch_server, folder).findings
    fixes = " ".join(finding.fix for finding in findings)
    assert all(finding.fix_verified for finding in findings)
    assert "after train.py:14, the first time only" in fixes
    assert "Pass `weights_only=False` at train.py:22" in fixes
    assert len(set(re.findall(r"`(checkpoint\S*) = ", fixes))) == 3, fixes


ACCUMULATED_STREAM = """
    import itertools, sys
    import torch
    torch.manual_seed(0)
    width, accumulation, done = 3, 3, 0
    net = torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    if "--resume" in sys.argv:
        saved = torch.load("last.pt")
        net.load_state_dict(saved["net"])
        done = saved["done"]
    stream = (torch.full((2, width), index / 50) for index in itertools.count())
    batch = next(stream)
    while done < 8:
        if done == 4:
            print("a sample:", torch.rand(1))
            torch.save({"net": net.state_dict(), "done": done}, "last.pt")
        for _ in range(accumulation):
            loss = net(batch).square().mean()
            batch = next(stream)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        done += 1
"""


@slow
def test_a_stream_is_advanced_by_every_micro_batch_and_the_generator_restored_after_it(torch_server, folder):
    (folder / "train.py").write_text(textwrap.dedent(ACCUMULATED_STREAM))
    diagnosis = diagnose(torch_server, folder)
    assert [finding.fix_verified for finding in diagnosis.findings] == [True, True], diagnosis
    assert "`for _ in range(done * accumulation): next(stream)` after train.py:12" in words_of(diagnosis)
    follow(diagnosis.findings, folder, load='torch.load("last.pt")')
    linecache.checkcache()
    assert diagnose(torch_server, folder).verdict is Verdict.IDENTICAL


SECOND_LOADER = """
    import sys
    import torch
    from torch.utils.data import DataLoader
    torch.manual_seed(0)
    net, first = torch.nn.Linear(3, 1), 0
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    speech, noises = DataLoader(torch.rand(8, 3), 2), DataLoader(torch.rand(6, 3), 2)
    def endless():
        while True:
            yield from noises
    noise = endless()
    if "--resume" in sys.argv:
        saved = torch.load("last.pt")
        net.load_state_dict(saved["net"])
        first = saved["done"]
    for epoch in range(first, 3):
        # start of the epoch
        for batch in speech:
            optimizer.zero_grad()
            net(batch + next(noise)).square().mean().backward()
            optimizer.step()
        torch.save({"net": net.state_dict(), "done": epoch + 1}, "last.pt")
"""


@slow
def test_a_second_loader_whose_pass_outlasts_the_epoch_is_named(torch_server, folder):
    script = textwrap.dedent(SECOND_LOADER)
    (folder / "train.py").write_text(script)
    (finding,) = diagnose(torch_server, folder).findings
    assert finding.line == 11 and "start a new pass over the loader that train.py:11 reads" in finding.fix
    mended = script.replace("# start of the epoch", "torch.manual_seed(epoch); noise = endless()")
    (folder / "train.py").write_text(mended)
    linecache.checkcache()
    assert diagnose(torch_server, folder).verdict is Verdict.IDENTICAL


@slow
@pytest.mark.parametrize(("fault", "words"), [("reshuffle", "was tried, and is not enough"), ("assign", "assign=True")])
def test_a_fix_that_no_run_has_shown_to_work_is_not_called_verified(torch_server, folder, fault, words):
    write(folder, "torch_steps", fault)
    diagnosis = diagnose(torch_server, folder)
    assert [(finding.confirmed, finding.fix_verified) for finding in diagnosis.findings] == [(True, False)]
    assert words in words_of(diagnosis)


@pytest.mark.parametrize(
    ("purpose", "confirmed"),
    [("run unbroken again", False), pytest.param("resume with a fix", True, marks=slow)],
)
def test_a_timeout_keeps_the_finding_and_names_its_run(paddle_server, folder, purpose, confirmed):
    write(folder, "paddle_advice", "rebuilt")
    diagnosis = diagnose(paddle_server, folder, times_out=purpose)
    assert diagnosis.verdict is Verdict.DIVERGED
    found = [(finding.kind.value, finding.confirmed, finding.fix_verified) for finding in diagnosis.findings]
    assert ("lost-optimizer", confirmed, False) in found
    assert f"ended early: run {diagnosis.runs} ({purpose}" in diagnosis.notes[0]


def test_a_first_run_that_times_out_is_told_how_many_steps_would_fit(paddle_server, folder):
    write(folder, "paddle_advice", "")
    diagnosis = diagnose(paddle_server, folder, times_out="run unbroken")
    assert diagnosis.verdict is Verdict.INCONCLUSIVE and "Use --steps 3" in diagnosis.summary


def test_the_smallest_part_is_exactly_what_is_needed():
    items = range(7)
    for count in (1, 2, 3):
        for needed in itertools.combinations(items, count):
            assert smallest_part(items, set(needed).issubset) == list(needed)


def test_a_fix_is_never_placed_within_a_statement_or_before_a_file_is_read(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("with open('a') as file:\n    a = load(file)\nfor b in a:\n    c, d.e = f(\n        b)\n")
    statements = [statement_at(Site(str(script), line)) for line in (1, 3, 5)]
    assert [(each.first, each.last) for each in statements] == [(1, 2), (3, 3), (4, 5)]
    assert (statements[2].loops, statements[2].assigns) == (((3, 5),), ("c", "d.e"))
