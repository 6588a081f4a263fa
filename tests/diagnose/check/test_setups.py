"""Real libraries and ways of launching. Each script in scripts/setups/ repeats, unless FAULT is set."""

import shutil

import pytest
from projects import SCRIPTS

from samerun.record.run import Run

SETUPS = SCRIPTS / "setups"
STEPS = {"two_optimizers_and_scaler": 6}
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "train.py")
SLOW = {"accumulation", "compiled", "two_optimizers_and_scaler", "with_accelerate", "with_lightning"}


def each_setup(in_ci=()):
    def setup(name):
        marks = [pytest.mark.slow] if name in SLOW or name in in_ci else []
        if name in in_ci:
            marks.append(pytest.mark.ci)
        return pytest.param(name, marks=marks)

    return pytest.mark.parametrize("name", [setup(path.stem) for path in sorted(SETUPS.glob("*.py"))])


def command_of(name):
    return TORCHRUN if name == "two_ranks" else ("python", "train.py")


def final(done):
    assert done.returncode == 0, done.stderr
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("final"))
    return line


@each_setup(in_ci={"two_optimizers_and_scaler", "hugging_face", "two_ranks", "workers"})
def test_checking_sees_every_step_and_changes_no_bit(project, name):
    project.adopt(SETUPS / f"{name}.py")
    # Each run of the check appends its last line to a file that the journal does not cover.
    outputs = project.write("../__pycache__/outputs", "")
    wrapper = ("sh", "-c", '"$@" >> "$0"', str(outputs), *command_of(name))
    before = project.files()
    result = project.check(command=wrapper)
    assert (result["verdict"], result["complete"]) == ("identical", True), result["text"]
    assert result["steps"] == STEPS.get(name, 4)
    assert project.files() == before
    checked = [line for line in outputs.read_text().splitlines() if line.startswith("final")]
    assert checked == [final(project.call(*command_of(name)))] * result["runs"]
    run = Run.load(project / result["folder"] / "run-1")
    assert set(run.manifest.steps) == ({"main", "rank1"} if name == "two_ranks" else {"main"})
    steps = list(run.steps("main"))
    assert [step.index for step in steps if step.skipped] == ([3] if name == "two_optimizers_and_scaler" else [])
    for part in ("batch", "loss", "gradients"):
        assert len({step.digests[part] for step in steps}) == len(steps), part


@pytest.mark.slow
@each_setup()
def test_a_planted_fault_is_found(project, name):
    expected = project.adopt(SETUPS / f"{name}.py")
    project.environment["FAULT"] = "1"
    result = project.check(command=command_of(name))
    assert [(each["kind"], each["line"]) for each in result["findings"]] == expected, result["text"]
    assert result["findings"][0]["confirmed"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_module_started_by_a_shell_script_that_replaces_pythonpath(project):
    project.script("")
    project.write("src/job/train.py", "import random, tiny\ntiny.train([random.random()])\n")
    shutil.move(project / "tiny.py", project / "src")
    project.write("go.sh", "PYTHONPATH=src python -m job.train\ntouch went-on\n")
    result = project.check(command=("sh", "go.sh"))
    assert [(each["file"], each["line"]) for each in result["findings"]] == [("src/job/train.py", 2)]
    assert not (project / "went-on").exists()


def test_a_recorded_script_sees_and_does_what_a_plain_one_does(project):
    project.write("site/sitecustomize.py", "import builtins\nbuiltins.GREETING = 'hello'\n")
    project.environment["PYTHONPATH"] = str(project / "site")
    project.script("""
        import pickle, sys
        print(GREETING, sys.modules["sitecustomize"].__file__, sys.path, sys.argv, __name__, input())
        print(sorted({"torch", "paddle", "numpy"} & set(sys.modules)))
        import paddle, tiny
        print(pickle.loads(pickle.dumps(paddle.nn.functional.mse_loss)).__name__)
        tiny.train()
        paddle.nn.Linear(2, 2)(None)
    """)
    command, typed = ("python", "train.py", "--out", "a b"), project.write("typed", "yes\n")
    with typed.open() as first, typed.open() as second:
        plain = project.call(*command, stdin=first)
        recorded = project.call("samerun", "run", "--", *command, stdin=second)
    assert (recorded.returncode, recorded.stdout) == (1, plain.stdout)
    assert plain.stderr[plain.stderr.index("Traceback") :] in recorded.stderr
    assert "hello" in plain.stdout
    assert "recorded 4 steps" in recorded.stderr
