"""Updates without an optimizer are steps, and what a script does by hand around an optimizer is none.

One recorded process forks once for each loop, so that the framework is imported only once.
"""

import shutil

import numpy as np
import pytest
from projects import SCRIPTS
from safetensors.numpy import load_file

from samerun.record.run import Run

LOOPS = SCRIPTS / "loops"
STEPS = {
    "torch": {
        "without_gradients": 4, "through_data": 4, "new_data": 4, "returned_gradients": 4, "bare": 4, "replaced": 4,
        "accumulated": 2, "evaluated": 4, "two_models": 8, "with_penalty": 4, "never_updated": 0,
        "saliency": 0, "around_an_optimizer": 4, "attacked": 4, "after_an_optimizer": 5,
    },
    "paddle": {
        "set_value": 4, "in_place": 4, "returned_gradients": 4, "bare": 4, "replaced": 4, "never_updated": 0,
        "around_an_optimizer": 4,
    },
}  # fmt: skip


PAST_A_NAN = {"past_a_nan": 5, "accumulated_past_a_nan": 5}


def start(project, framework):
    shutil.copyfile(LOOPS / f"{framework}_loops.py", project / "train.py")
    project.environment["OMP_NUM_THREADS"] = "1"
    return ("python", "train.py", *STEPS[framework])


def steps_by_loop(folder, loops):
    run = Run.load(folder)
    streams = {name: f"process{number}" for number, name in enumerate(loops, 1)}
    return {name: list(run.steps(each)) if each in run.manifest.steps else [] for name, each in streams.items()}


@pytest.mark.parametrize("framework", STEPS)
def test_each_update_is_one_step(project, framework):
    past_a_nan = PAST_A_NAN if framework == "torch" else {}
    done = project.record("record", command=(*start(project, framework), *past_a_nan))
    assert done.returncode == 0, done.stderr
    steps = steps_by_loop(project / "record", STEPS[framework] | past_a_nan)
    assert {name: len(steps.pop(name)) for name in past_a_nan} == past_a_nan
    assert {name: len(each) for name, each in steps.items()} == STEPS[framework]
    for name, taken in steps.items():
        for part in ("loss", "gradients", "weights"):
            # The successors of the last tensors to be replaced are never seen.
            expected = len(taken) - ((name, part) == ("replaced", "weights"))
            assert len({step.digests[part] for step in taken}) == expected, (name, part)
    # The same arithmetic, however it is written down.
    first, *others = list(STEPS[framework])[: 4 if framework == "torch" else 3]
    assert all(steps[name] == steps[first] for name in others)
    assert steps["bare"][0].layout.names == steps["replaced"][2].layout.names == ("bias", "weight")
    assert steps["bare"][:3] == steps["replaced"][:3]


@pytest.mark.slow
@pytest.mark.parametrize("framework", STEPS)
def test_watch_counts_the_same_steps_and_no_bit_changes(project, framework):
    command = start(project, framework)
    result = project.diagnose("watch", "--", *command)
    assert result["verdict"] == "finite", result["text"]
    steps = steps_by_loop(project / result["folder"] / "run-1", STEPS[framework])
    assert {name: len(each) for name, each in steps.items()} == STEPS[framework]
    plain = project.call(*command).stdout
    assert plain and plain in result["text"]
    assert project.record("record", command=command).stdout == plain


RESUMING = """
    import sys, paddle
    paddle.seed(0)
    model = paddle.nn.Linear(3, 1)
    speeds, first = [paddle.zeros_like(each) for each in model.parameters()], 0
    if "--resume" in sys.argv:
        saved = paddle.load("state.pdparams")
        first = saved["step"]
        {restore}
    for step in range(first, 6):
        model(paddle.sin(paddle.arange(6.0).reshape([2, 3]) + step)).square().mean().backward()
        for parameter, speed in zip(model.parameters(), speeds):
            speed.set_value(0.9 * speed + parameter.grad)
            parameter.set_value(parameter - 0.1 * speed)
        model.clear_gradients()
        if step == 2:
            paddle.save({{"model": model.state_dict(), "speeds": speeds, "step": step + 1}}, "state.pdparams")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("restore", "lost"),
    [
        ('model.set_state_dict(saved["model"]); speeds = saved["speeds"]', None),
        ('speeds = saved["speeds"]', "model"),
        ('model.set_state_dict(saved["model"])', "speeds"),
    ],
)
def test_a_resume_without_an_optimizer(project, restore, lost):
    project.write("train.py", RESUMING.format(restore=restore))
    result = project.check("--resume-with", "python train.py --resume")
    assert (result["verdict"], result["first_step"]) == (("diverged", 3) if lost else ("identical", None)), result[
        "text"
    ]
    found = [(lost in each["message"], each["confirmed"]) for each in result["findings"]]
    assert found == [(True, True)] * bool(lost), result["text"]


OVERFLOWING = """
    import paddle

    def main():
        paddle.seed(0)
        model = paddle.nn.Linear(2, 1, bias_attr=False)
        for step in range(4):
            model.clear_gradients(set_to_zero=False)
            model(paddle.randn([4, 2]) * (step != {step})).square().sum().sqrt().backward()
            gradient = model.weight.grad
            {update}

    main()
"""
DESCEND = "model.weight.set_value(model.weight - 0.1 * {})"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "update", "said"),
    [
        (3, DESCEND.format("gradient"), "the gradients are NaN"),
        (1, "if paddle.isfinite(gradient).all(): " + DESCEND.format("gradient"), "made no update from it"),
        (1, DESCEND.format("(gradient.nan_to_num() + 1)"), "cleaned them before the update"),
    ],
    ids=["in the last update", "skipped", "cleaned"],
)
def test_what_the_script_does_with_gradients_that_overflow(project, step, update, said):
    project.write("train.py", OVERFLOWING.format(step=step, update=update))
    result = project.diagnose("watch", "--", "python", "train.py")
    assert said in result["text"]
    found = [(each["step"], each["stage"], each["line"], each["confirmed"]) for each in result["findings"]]
    assert found == [(step, "backward", 8, True)] * ("cleaned" not in said), result["text"]
    for path in project.folder.glob(".samerun/*/run-1/weights.safetensors"):
        assert np.isfinite(load_file(path)["weight"]).all()
    if step == 3:
        assert project.check()["verdict"] == "inconclusive"
