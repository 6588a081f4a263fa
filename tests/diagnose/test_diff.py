"""`samerun diff`, and how far a verdict of identical reaches."""

import json
import shutil

import pytest
from projects import Project

SCRIPT = """
    import sys, paddle
    fault = sys.argv[1]
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.BatchNorm1D(2), paddle.nn.Linear(2, 1))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for step in range(3 if fault == "short" else 4):
        late = fault if step == 2 else ""
        target = paddle.ones([4, 1]) * (2 if late == "target" else 1)
        paddle.nn.functional.l1_loss(model(paddle.randn([4, 2])), target).backward()
        if late == "gradient":
            model[2].bias.grad.detach().scale_(2)
        if late == "buffer":
            model[1]._mean.scale_(2)
        optimizer.step()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("diff") / "project")
    project.write("train.py", SCRIPT)
    project.environment |= {"HF_TOKEN": "hf_verysecret", "FLAGS_api_key": "flagsecret", "OMP_NUM_THREADS": "1"}
    project.record("base", command=("python", "train.py", "none", "--password", "hunter2", "x=hf_verysecret"))
    project.environment["OMP_NUM_THREADS"] = "2"
    return project


@pytest.mark.parametrize(
    ("fault", "step", "stage", "tensors"),
    [
        ("target", 2, "data", []),
        ("gradient", 2, "backward", ["2.bias"]),
        ("buffer", 2, "update", ["1._mean"]),
        ("short", 3, None, []),
    ],
)
def test_the_first_difference_and_what_else_differed(recorded, fault, step, stage, tensors):
    recorded.record(fault, command=("python", "train.py", fault))
    result = recorded.diagnose("diff", "base", fault)
    assert (result["status"], result["first_step"], result["tensors"]) == (1, step, tensors)
    assert [(each["stage"], each["confirmed"]) for each in result["findings"]] == [(stage, False)]
    assert "$OMP_NUM_THREADS: 1 against 2" in result["notes"]
    assert any(note.startswith("command:") and note.endswith(fault) for note in result["notes"])


def test_a_record_holds_no_secret(recorded):
    text = "".join(path.read_text() for path in (recorded / "base").iterdir())
    assert "train.py" in text
    assert not [secret for secret in ("hf_verysecret", "flagsecret", "hunter2") if secret in text]


def cut_at_a_line(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda run: cut_at_a_line(run / "steps-main.jsonl"), "cut short"),
        (lambda run: (run / "steps-main.jsonl").unlink(), "missing"),
        (lambda run: (run / "run.json").write_text('{"format": 1, "comm'), "damaged"),
        (lambda run: (run / "run.json").unlink(), "not a run"),
        (lambda run: change(run / "run.json", format=99), "format 99"),
        (lambda run: change(run / "run.json", ending="unfinished"), "still running"),
        (lambda run: change(run / "run.json", ending="failed", exit_status=1), "status 1"),
    ],
)
def test_a_damaged_record_is_never_identical(recorded, tmp_path, damage, words):
    copy = shutil.copytree(recorded / "base", tmp_path / "copy")
    assert recorded.diagnose("diff", "base", str(copy))["verdict"] == "identical"
    damage(copy)
    result = recorded.diagnose("diff", "base", str(copy))
    assert (result["verdict"], result["status"]) == ("inconclusive", 2)
    assert words in result["summary"]


@pytest.mark.parametrize(
    ("steps", "complete", "words"),
    [
        ("1", False, "crossed no end of an epoch that was seen, and made no evaluation"),
        ("3", False, "crossed the end of an epoch, and made an evaluation"),
        ("4", True, "over all 4 steps"),
    ],
)
def test_identical_says_how_far_it_looked(project, steps, complete, words):
    project.script("""
        import paddle
        paddle.seed(0)
        model = paddle.nn.Sequential(paddle.nn.Conv1D(1, 1, 1))
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        loader = paddle.io.DataLoader(paddle.io.TensorDataset([paddle.randn([2, 1, 3])]))
        for epoch in range(2):
            for (batch,) in loader:
                model(batch).mean().backward()
                optimizer.step()
            model.eval()
            model(paddle.to_tensor([[[float(id(object()) % 9973)]]]))
            model.train()
    """)
    result = project.check("--steps", steps)
    assert (result["verdict"], result["steps"], result["complete"]) == ("identical", int(steps), complete)
    assert words in result["summary"]
    assert "nondeterministic on a GPU: convolution" in result["notes"][0]
