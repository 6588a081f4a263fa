"""Whatever leaves no conclusion says why, as `inconclusive` with exit status 2."""

import json
import resource
import subprocess
import sys
import venv

import pytest

from samerun.record.plan import PLAN_VARIABLE


def assert_inconclusive(result, *words):
    assert (result["verdict"], result["status"], result["findings"]) == ("inconclusive", 2, []), result["text"]
    reason = result["notes"][0] + result["text"].partition("Its last output")[2]  # only the terminal has the output
    for word in words:
        assert word in result["text"]
        assert word in reason
    assert "Traceback" not in result["text"].partition("Its last output")[0]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ((), ["no command"]),
        (("pyhton", "train.py"), ["pyhton", "not found"]),
        (("train.py",), ["python train.py"]),
        (("python train.py",), ["separate words"]),
        (("python", "missing.py"), ["status 2", "missing.py"]),
        (("python", "-c", "print('only this')"), ["took no step", "only this"]),
        (("python", "-c", "import os; os.abort()"), ["SIGABRT"]),
        (("python", "-I", "-c", "pass"), ["-I"]),
        (("python", "-S", "-c", "pass"), ["did not start", "-S"]),
        (("true",), ["did not start"]),
    ],
)
def test_commands_that_cannot_be_checked(project, command, words):
    project.script("")
    assert_inconclusive(project.check(command=command), *words)


def test_a_crash_shows_the_last_output(project):
    project.script("import tiny\ntiny.train()\nraise ValueError('[bold]\\x1b[2J out of rows')")
    result = project.check()
    assert_inconclusive(result, "status 1 after 4 steps", "out of rows")
    assert "[bold]\\x1b[2J" in result["text"]


@pytest.mark.parametrize("crash", ["raise ValueError", "os.kill(os.getpid(), 9)"])
def test_a_crash_that_a_pipe_hides(project, crash):
    project.script(f"import os, tiny\ntiny.train()\n{crash}")
    assert_inconclusive(project.check(command=("sh", "-c", "python train.py | cat")), "training crashed")


def test_a_scaler_that_skips_for_good_is_not_identical(project):
    project.script("""
        import torch
        weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD([weight], 0.1)
        for step in range(8):
            scaler.scale(weight.sum() * (1 if step < 2 else torch.nan)).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    assert_inconclusive(project.check(), "step 2", "NaN")


def test_an_interpreter_without_samerun(project):
    venv.create(project.folder.parent / "bare")
    python = project.folder.parent / "bare/bin/python"
    assert_inconclusive(project.check(command=(str(python), "-c", "pass")), str(python), "Install samerun")


def test_an_interpreter_with_another_version(tmp_path):
    (tmp_path / "plan.json").write_text('{"version": "0.0.1"}')
    subprocess.run([sys.executable, "-c", "pass"], env={PLAN_VARIABLE: str(tmp_path / "plan.json")}, check=True)
    event = json.loads((tmp_path / "events.jsonl").read_text().splitlines()[0])
    assert event["event"] == "Problem"
    assert "0.0.1" in event["message"]


def test_a_torch_that_is_too_old_is_named(project):
    project.write("torch.py", "__version__ = '2.1.2'")
    project.write("train.py", "import torch")
    result = project.check()
    assert result["verdict"] == "inconclusive" and "Traceback" not in result["text"]
    assert "needs torch 2.3 or newer, and this is 2.1.2" in result["summary"]


def test_equal_nans_are_not_identical(project):
    project.script("import tiny\ntiny.train([1, 2, float('nan'), 3])")
    assert_inconclusive(project.check(), "step 2", "NaN")


def test_a_nan_that_only_the_last_update_brings_is_not_identical(project):
    project.script("""
        import paddle, tiny
        model = tiny.train()
        (model(paddle.ones([1, 2])) * 0).sqrt().sum().backward()
        paddle.optimizer.SGD(0.1, parameters=model.parameters()).step()
    """)
    assert_inconclusive(project.check(), "step 4", "NaN")


LAST_UPDATE_IN_MAIN = """
    import paddle
    def main():
        paddle.seed(0)
        model = paddle.nn.Linear(1024, 1024)
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        for step in range(7):
            optimizer.set_lr(0.1 if step < 6 else 3e38)
            (model(paddle.ones([1, 1024])).sum() * 4).backward()
            optimizer.step()
            optimizer.clear_grad()
        model.weight.set_value(model.weight * 0)
    main()
"""


@pytest.mark.parametrize(("command", "verdict"), [("check", "inconclusive"), ("watch", "non-finite")])
def test_a_last_nan_is_seen_in_a_model_that_is_freed_before_the_end(project, command, verdict):
    project.script(LAST_UPDATE_IN_MAIN)
    result = project.diagnose(command, "--", "python", "train.py")
    assert result["verdict"] == verdict, result["text"]


def test_weights_that_cannot_be_screened_as_they_are_freed_are_screened_at_the_end(project):
    project.script(
        LAST_UPDATE_IN_MAIN.replace(
            "    main()\n",
            """        broken.start()
    import gc
    from unittest import mock
    broken = mock.patch("samerun.frameworks.paddle.fingerprint.has_nan", side_effect=RuntimeError)
    main()
    gc.collect()
    broken.stop()
""",
        )
    )
    assert_inconclusive(project.check(), "NaN")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "watch"])
@pytest.mark.parametrize(
    "update",
    [
        "model.weight.grad, model.bias.grad = torch.autograd.grad(loss, [*model.parameters()]); optimizer.step()",
        "scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()",
    ],
    ids=["grad", "disabled-scaler"],
)
def test_an_infinite_loss_with_finite_gradients_is_no_pass(project, command, update):
    project.script(f"""
        import torch
        torch.manual_seed(0)
        model, scaler = torch.nn.Linear(2, 1), torch.amp.GradScaler("cpu", enabled=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(8):
            loss = model(torch.ones(2)).sum() + (float("inf") if step == 2 else 0)
            {update}
    """)
    result = project.diagnose(command, "--", "python", "train.py")
    assert result["verdict"] in ("inconclusive", "non-finite") and "step 2" in result["summary"], result["text"]


def test_a_crash_is_no_pass_when_the_shell_goes_on_to_a_run_that_is_stopped(project):
    project.script("import sys, tiny\ntiny.train(steps=int(sys.argv[1]))\nraise ValueError")
    result = project.check("--steps", "3", command=("sh", "-c", "python train.py 2; python train.py 9"))
    assert_inconclusive(result, "one of its trainings had crashed")


def test_a_shell_loop_over_a_file_goes_on_after_a_check(project):
    project.write("names", "a\nb\n")
    loop = "for _ in 1 2 3; do read name && echo $name && samerun check -- true >/dev/null; done < names"
    assert project.call("sh", "-c", loop).stdout.split() == ["a", "b"]


def test_a_hang_ends_at_the_timeout(project):
    assert_inconclusive(project.check("--timeout", "1", command=("sleep", "100")), "timed out")


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_full_disk_ends_a_check_before_a_file_is_lost(project):
    project.script("import tiny\ntry:\n    open('../best.pt', 'w')\nexcept OSError:\n    pass\ntiny.train()")
    best = project.write("../best.pt", "x" * 30_000)
    result = project.diagnose("check", "--", "python", "train.py", preexec_fn=limit_file_size)
    assert_inconclusive(result, "disk is full")
    assert best.read_text() == "x" * 30_000


def test_a_full_disk_does_not_end_real_training(project):
    project.script("import tiny\ntiny.train(steps=200)")
    done = project.call("samerun", "run", "--out", "a", "--", "python", "train.py", preexec_fn=limit_file_size)
    assert (done.returncode, done.stdout[:5]) == (0, "final")
    assert "disk is full" in done.stderr
    assert_inconclusive(project.diagnose("diff", "a", "a"), "could not be recorded")


def test_a_folder_with_files_is_not_used_for_records(project):
    project.write("mine/file", "text")
    assert_inconclusive(project.check("--out", "mine"), "not an empty folder")


@pytest.mark.parametrize("option", [("--steps", "0"), ("--steps", "many"), ("--runs", "1"), ("--json", "no/such/file")])
def test_bad_options(project, option):
    done = project.call("samerun", "check", *option, "--", "touch", "started")
    assert done.returncode == 2
    assert option[0] in done.stderr + done.stdout
    assert not (project / ".samerun").exists()
