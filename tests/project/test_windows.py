"""On an imitation of Windows, what needs no probe works, and the rest is refused."""

import json
import shlex
import shutil
import sys

import pytest
from projects import SCRIPTS, TESTS

from samerun.record.run import Run

RELEASED = TESTS / "released"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the imitation reads the open files from /proc")
# One process for many commands, since importing the frameworks takes most of the time.
COMMANDS = """
    import json, sys
    from samerun.cli import main

    for arguments, expected in json.loads(sys.argv[1]):
        sys.argv[1:] = arguments
        try:
            main()
        except SystemExit as ending:
            assert ending.code == expected, f"{arguments} exited with status {ending.code}"
"""


@pytest.fixture
def project(project):
    shutil.copytree(RELEASED / "project", project.folder, dirs_exist_ok=True)
    shutil.copytree(RELEASED / "16d6a65", project / "stored")
    return project


def on_windows(project, script, *arguments):
    """Run a script that must succeed. Returns its output."""
    project.write("script.py", script)
    python = sys.executable, "-X", "warn_default_encoding", str(SCRIPTS / "as_on_windows.py")
    done = project.call(*python, "script.py", *arguments, encoding="cp1252")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def commands(project, statuses):
    """Each command must exit with the status that it is given."""
    return on_windows(project, COMMANDS, json.dumps([(shlex.split(line), code) for line, code in statuses.items()]))


def test_checkpoints_and_records_are_read_and_results_written(project):
    weights, records = "stored/classify/model/model.safetensors", sorted((project / "stored").iterdir())
    project.write("页面.html", "an earlier page")
    project.write(".页面.html.1.samerun-draft/页面.html", "left by a kill")
    statuses = {
        "--help": 0,
        "ckpt inspect stored/trainer-stopped --json inspect.json": 0,
        f"ckpt convert {weights} 权重.pt": 0,
        "ckpt convert 权重.pt again.safetensors": 0,
        "ckpt convert stored/check-diverged/files/natural/state.pt paddle.pdparams": 0,
        f"ckpt diff {weights} again.safetensors": 0,
        "diff stored/run stored/same-run": 0,
        "diff stored/run stored/run-faster --json diff.json": 1,
        f"report {shlex.join(map(str, records))} --html 页面.html": 0,
    }
    assert "权重.pt".encode("cp1252", "backslashreplace").decode() in commands(project, statuses)
    assert json.loads((project / "inspect.json").read_bytes())["optimizer"] == "adam"
    assert json.loads((project / "diff.json").read_bytes())["first_step"] == 0
    assert "non-finite at step 3" in (project / "页面.html").read_text("utf-8")
    assert not list(project.folder.glob(".*draft"))


def test_what_needs_the_probe_is_refused_before_anything_runs(project):
    script = "python faulty.py"
    refused = [
        f"{name} -- {script}" for name in ("check", "check --resume-with python", "audit", "watch", "run", "run --pin")
    ]
    refused.append(f"align --ref '{script}' --port '{script}'")
    assert commands(project, dict.fromkeys(refused, 2)).count("do not work on Windows. Use them in WSL") == len(refused)
    assert not (project / ".samerun").exists() and not (project / "state.pt").exists()


def test_python_functions_and_the_pytest_plugin_load_and_refuse(project):
    tests = """
        import pytest, samerun
        from samerun import testing

        def test_of_something_else():
            assert all(getattr(samerun, name) for name in samerun.__all__)

        @pytest.mark.parametrize("call", [
            samerun.check, samerun.watch, lambda command: samerun.align(command, command),
            testing.assert_repeatable, testing.assert_resumes,
            lambda command: testing.assert_same_run(command, "stored/same-run"),
            lambda command: testing.assert_same_run(command, "new", update=True),
        ])
        def test_refusal(call):
            with pytest.raises(samerun.SamerunError, match="Use them in WSL"):
                call("python exact.py")

        def test_fixture(same_run):
            with pytest.raises(samerun.SamerunError, match="Use them in WSL"):
                same_run("python exact.py")
    """
    project.write("test_mine.py", tests)
    assert "9 passed" in on_windows(project, "import pytest; raise SystemExit(pytest.main(['test_mine.py']))")


def test_tasks_train_resume_and_predict_in_one_process(project):
    short = "--set train.steps=3 --set train.save_every=1 --set optimizer.schedule=constant --set optimizer.warmup=0"
    statuses = {
        f"train classify.yaml --out 训练 --procs 2 --set train.micro_batch=2 {short}": 0,
        f"train classify.yaml --out 训练 --resume --set train.micro_batch=2 {short} --set train.steps=5": 0,
        f"train tag-lstm-crf.yaml --out tagger {short}": 0,
        f"train pair.yaml --out pairs {short}": 0,
        f"train detect.yaml --out detector {short}": 0,
        "predict 训练 reviews.csv --out 结果.csv": 0,
        "predict tagger tags.conll --out tags.jsonl": 0,
        "predict stored/detect images.txt --out polygons.txt": 0,
    }
    said = commands(project, statuses)
    assert "resuming after step 3" in said and "2 CPU processes" not in said
    assert Run.load(project / "训练").step_count == 5
    assert (
        b"\r"
        not in (project / "训练" / "steps-main.jsonl").read_bytes() + (project / "训练" / "events.jsonl").read_bytes()
    )
    assert "prediction" in (project / "结果.csv").read_text("utf-8")


def test_the_trainer_the_guard_and_load_checkpoint_work(project):
    script = """
        import pytest, samerun, torch
        from own_model import trainer

        whole = trainer().fit("whole")
        with pytest.raises(samerun.Stopped):
            trainer(stop=True).fit("resumed")
        assert trainer().fit("resumed", resume=True).fingerprint == whole.fingerprint

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        assert samerun.load_checkpoint("whole", model, optimizer).step == 8
        assert torch.equal(model.weight, whole.model.weight)

        guard = samerun.Guard(model, optimizer)
        for value, allowed in ((1.0, True), (torch.nan, False)):
            optimizer.zero_grad()
            (loss := model(torch.full((2,), value)).sum()).backward()
            assert guard.allows(loss) == allowed
    """
    on_windows(project, script)
