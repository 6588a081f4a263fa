"""Whole diagnoses of the scripts in scripts/resume/, each of which commits the faults that FAULTS names."""

import shutil
import signal
import time

import pytest
from projects import SCRIPTS

FOLDER = SCRIPTS / "resume"
RESUME = "python train.py --resume"
slow = pytest.mark.slow

SAVING = """
    import os, sys, time
    import paddle
    paddle.seed(0)
    model = paddle.nn.Linear(2, 1)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    first = 0
    if "--resume" in sys.argv:
        saved = paddle.load("last.pd")
        model.set_state_dict(saved["model"])
        first = saved["done"]
        {on_resume}
    for step in range(first, {steps}):
        model(paddle.full([1, 2], {value})).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        if {saves}:
            paddle.save({{"model": model.state_dict(), "done": step + 1}}, "last.pd")
"""


def saving(project, on_resume="", steps=6, value="step % 3 / 3", saves="step % 2"):
    project.write("train.py", SAVING.format(on_resume=on_resume, steps=steps, value=value, saves=saves))


def diagnose(project, script, faults, resume=RESUME):
    shutil.copyfile(FOLDER / f"{script}.py", project / "train.py")
    project.environment["FAULTS"] = faults
    before = project.files()
    result = project.check("--resume-with", resume)
    assert project.files() == before
    assert not list((project / ".samerun").rglob("*.pickle"))
    return result


def case(script, faults, expected, *, quick=False, ci=False):
    marks = [pytest.mark.finds(*expected)]
    if not quick:
        marks.append(slow)
    if ci:
        marks.append(pytest.mark.ci)
    return pytest.param(script, faults, expected, id=f"{script}-{faults}", marks=marks)


# Each kind, with words that its finding must hold.
FAULTY = [
    case(
        "paddle_steps",
        "optimizer sampler",
        {"lost-optimizer": "self.optimizer.set_state_dict(", "lost-rng": "self.sampler.set_state("},
        quick=True,
    ),
    case("paddle_steps", "buffers dropout", {"lost-buffers": "self.net", "lost-rng": "paddle.set_rng_state("}, ci=True),
    case(
        "paddle_steps",
        "cursor early",
        {"lost-data-position": "self.cursor", "lost-scheduler": "not before it"},
        ci=True,
    ),
    case("paddle_steps", "seen", {"lost-scheduler": 'self.seen = checkpoint["seen"]'}),
    case("paddle_steps", "repeat", {"lost-data-position": "repeats 1 step"}),
    case("paddle_fit", "shuffle optimizer", {"lost-rng": "np.random.set_state(", "lost-optimizer": "Momentum"}),
    case("paddle_carry", "accumulation", {"lost-optimizer": "being accumulated"}),
    case("paddle_carry", "in-place", {"lost-data-position": "order"}),
    case("paddle_carry", "decay", {"lost-scheduler": "is 0.1 instead of 0.05"}),
    case(
        "torch_epochs",
        "half early shuffler",
        {"lost-weights": "saved as float16", "lost-scheduler": "not before it", "lost-rng": "shuffler.set_state("},
        ci=True,
    ),
    case("torch_epochs", "head noise", {"lost-weights": "head.weight, head.bias", "lost-rng": "random.setstate("}),
    case("torch_epochs", "buffers optimizer", {"lost-buffers": "`net`", "lost-optimizer": "AdamW"}, ci=True),
    case("torch_epochs", "repeat", {"lost-data-position": "repeats 3 steps"}),
    case("torch_epochs", "skip", {"lost-data-position": "skips 3 steps"}),
    case("torch_epochs", "mode", {"lost-buffers": "model.train()"}),
    case("torch_steps", "restart", {"lost-data-position": "repeats 4 steps"}, ci=True),
    case("torch_steps", "reshuffle", {"lost-rng": "the state with which the epoch began"}),
    case(
        "torch_steps",
        "teacher warm-up optimizer",
        {"lost-weights": "`teacher`", "lost-scheduler": "updates", "lost-optimizer": "SGD"},
    ),
    case("torch_steps", "assign", {"lost-optimizer": "assign=True"}),
    case("torch_scaler", "", {"lost-scaler": "scaler.load_state_dict("}, ci=True),
    case("lightning_fit", "shuffle", {"lost-rng": "on_load_checkpoint"}),
    case("lightning_fit", "mid-epoch", {"lost-data-position": "batch of step 0"}),
    case("masked_lm", "masking", {"lost-rng": "reads one batch ahead"}),
]


@pytest.mark.parametrize(("script", "faults", "expected"), FAULTY)
def test_exactly_the_state_that_matters_is_named(project, script, faults, expected):
    result = diagnose(project, script, faults)
    assert (result["verdict"], result["status"]) == ("diverged", 1), result["text"]
    assert sorted(each["kind"] for each in result["findings"]) == sorted(expected), result["text"]
    for finding in result["findings"]:
        assert finding["confirmed"] and finding["file"] == "train.py", result["text"]
        assert expected[finding["kind"]] in finding["message"] + finding["fix"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_sound_resume_is_identical_and_rotates_no_checkpoint_away(project):
    for name in ("step-001", "step-002"):
        project.write(f"out/{name}/net.pdparams", "a week of training")
    result = diagnose(project, "paddle_steps", "")
    assert (result["verdict"], result["status"], result["findings"]) == ("identical", 0, [])
    assert (result["steps"], result["complete"], result["runs"]) == (9, True, 5)
    assert ["without effect" in note and "job.unused" in note for note in result["notes"]] == [True]


@slow
@pytest.mark.parametrize("script", ["torch_steps", "paddle_fit", "lightning_fit", "masked_lm"])
def test_sound_resumes(project, script):
    result = diagnose(project, script, "")
    assert (result["verdict"], result["complete"]) == ("identical", True), result["text"]


@slow
def test_a_scale_that_changes_no_update_is_a_note_and_a_script_may_resume_by_itself(project):
    result = diagnose(project, "torch_epochs", "scaler", resume="python train.py")
    assert result["verdict"] == "identical", result["text"]
    assert any("`scaler` (GradScaler)" in note for note in result["notes"])


@slow
def test_each_rank_gets_its_own_state_back(project):
    shutil.copyfile(FOLDER / "two_ranks.py", project / "train.py")
    result = project.check("--resume-with", RESUME)
    assert [(each["kind"], each["confirmed"]) for each in result["findings"]] == [("lost-rng", True)], result["text"]


@slow
def test_a_best_beside_a_last_and_a_generator_in_another_file(project):
    project.write("noise.py", "import random\nsource = random.Random(0)\ndraw = lambda: source.random()\n")
    saving(project, steps=12, value="draw()", saves="step % 4 == 3", on_resume='paddle.load("best.pd")')
    best = '    step % 4 == 3 or paddle.save(model.state_dict(), "best.pd")\n'
    project.write("train.py", f"from noise import draw\n{(project / 'train.py').read_text()}{best}")
    result = project.check("--resume-with", RESUME)
    assert [(each["kind"], each["step"], each["line"]) for each in result["findings"]] == [("lost-rng", 4, 9)]
    assert "noise.source.setstate(" in result["findings"][0]["fix"]


@slow
@pytest.mark.ci
@pytest.mark.finds("unknown")
def test_a_difference_out_of_reach_is_not_confirmed(project):
    saving(project, on_resume="paddle.Tensor.square = paddle.Tensor.abs")
    result = project.check("--resume-with", RESUME)
    assert result["status"] == 1
    assert [(each["kind"], each["confirmed"]) for each in result["findings"]] == [("unknown", False)], result["text"]


@slow
def test_a_script_that_repeats_only_when_pinned(project):
    saving(project, value="__import__('random').random()")
    pinned = ("samerun", "run", "--pin", "--", "python", "train.py")
    result = project.check("--resume-with", f"{' '.join(pinned)} --resume", command=pinned)
    assert [(each["kind"], each["confirmed"]) for each in result["findings"]] == [("lost-rng", True)], result["text"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"saves": "False"}, "never saves a checkpoint"),
        pytest.param({"value": "time.time() % 1"}, "does not repeat", marks=slow),
        pytest.param({"saves": "step == 5"}, "saves only after the last", marks=slow),
        pytest.param({"value": "time.time() % 1 if step == 5 else 1"}, "does not repeat", marks=slow),
        pytest.param({"on_resume": "raise KeyError('epoch')"}, "KeyError: 'epoch'", marks=slow),
        pytest.param({"on_resume": "first = 6"}, "took no step", marks=slow),
        pytest.param({"value": "float('nan')"}, "NaN", marks=slow),
    ],
)
def test_what_cannot_be_judged_is_inconclusive(project, change, reason):
    saving(project, **change)
    result = project.check("--resume-with", RESUME)
    assert (result["verdict"], result["status"], result["findings"]) == ("inconclusive", 2, [])
    assert reason in result["text"]


@pytest.mark.finds("lost-weights")
def test_a_resume_that_starts_from_scratch_is_a_fault(project):
    saving(project)
    result = project.check("--resume-with", "python train.py")
    assert (result["status"], [each["kind"] for each in result["findings"]]) == (1, ["lost-weights"])
    assert "reads none of the files" in result["findings"][0]["message"]


@slow
def test_an_older_checkpoint_is_not_taken_for_the_new_one(project):
    saving(project)
    assert project.call("python", "train.py").returncode == 0
    (project / "last.pd").rename(project / "old.pd")
    project.write("again.py", (project / "train.py").read_text().replace('load("last.pd")', 'load("old.pd")'))
    result = project.check("--resume-with", "python again.py --resume")
    assert result["status"] == 2 and "old.pd, which was there before the test" in result["summary"]


@slow
def test_steps_count_from_the_first_checkpoint_and_a_shell_may_pick_it(project):
    saving(project, steps=1000, saves="step % 20 == 19")
    result = project.check("--steps", "5", "--resume-with", "MODE=1 python train.py $(echo --resume)")
    assert (result["verdict"], result["steps"], result["complete"]) == ("identical", 5, False), result["text"]


@slow
def test_an_interrupt_puts_the_checkpoint_back(project, tmp_path):
    reached = tmp_path / "reached"
    saving(project, on_resume=f"open({str(reached)!r}, 'w'); time.sleep(300)")
    project.write("last.pd", "a week of training")
    before = project.files()
    process = project.start("samerun", "check", "--resume-with", RESUME, "--", "python", "train.py")
    while not reached.exists() and process.poll() is None:
        time.sleep(0.05)
    assert (project / "last.pd").read_bytes() != b"a week of training"
    process.send_signal(signal.SIGINT)
    assert "interrupted" in process.communicate(timeout=60)[0]
    assert (process.returncode, project.files()) == (2, before)


@pytest.mark.parametrize(
    ("options", "reason"),
    [([" "], "is empty"), (["python 'train.py"], "Check its quotes"), ([RESUME, "--runs", "3"], "--runs does not")],
)
def test_bad_options_are_refused_before_any_run(project, options, reason):
    result = project.check("--resume-with", *options)
    assert (result["status"], result["runs"]) == (2, 0) and reason in result["summary"]


WRONG_OPTIMIZER = {
    "paddle": """
        import paddle
        def train(optimizer, state=None):
            with paddle.utils.unique_name.guard():
                model = paddle.nn.Linear(2, 1)
                optimizer = optimizer(0.1, parameters=model.parameters())
                state and optimizer.set_state_dict(state)
                print("loaded", flush=True)
                model(paddle.ones([1, 2])).sum().backward()
                optimizer.step()
            return optimizer.state_dict()
        state = train(paddle.optimizer.RMSProp, train(paddle.optimizer.RMSProp))
        train(paddle.optimizer.Adam, state)
    """,
    "torch": """
        import torch
        def train(optimizer, state=None):
            model = torch.nn.Linear(2, 1)
            optimizer = optimizer(model.parameters())
            model(torch.ones(1, 2)).sum().backward()
            state and optimizer.load_state_dict(state_dict=state)
            print("loaded", flush=True)
            optimizer.step()
            return optimizer.state_dict()
        state = train(torch.optim.RMSprop, train(torch.optim.RMSprop))
        train(torch.optim.Adam, state)
    """,
}


@pytest.mark.parametrize("framework", ["paddle", pytest.param("torch", marks=slow)])
def test_the_wrong_optimizer_is_explained_and_the_script_goes_on_as_it_would(project, framework):
    project.write("train.py", WRONG_OPTIMIZER[framework])
    alone, recorded = project.call("python", "train.py"), project.record("record")
    assert (recorded.returncode, recorded.stdout) == (alone.returncode, alone.stdout) == (1, "loaded\n" * 3)
    explanation = "samerun: The checkpoint loaded at train.py:6 holds RMSProp state, but the optimizer is Adam."
    assert recorded.stderr.count("holds") == 1
    assert recorded.stderr.index(explanation) < recorded.stderr.index("Traceback")


@slow
def test_a_check_gives_the_same_explanation(project):
    project.write("train.py", WRONG_OPTIMIZER["paddle"])
    result = project.check()
    assert result["status"] == 2 and "holds RMSProp state, but the optimizer is Adam" in result["notes"][-1]
