"""DeepSpeed's engine, on the CPU. `make test-deepspeed` installs it and runs these."""

import importlib.util
import re
import shutil

import pytest
from projects import SCRIPTS, TORCHRUN

from samerun.record.run import Run
from samerun.record.steps import Part

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")]

ALONE = ("python", "train.py")
LAUNCH = ("python", "-m", "torch.distributed.run", *TORCHRUN[1:-1])
"""The `torchrun` program belongs to the environment that holds torch, which has no DeepSpeed."""
TWO_RANKS = (*LAUNCH, "train.py")
UPDATES, BAD_UPDATE = 12, 7
NAMES = ("embed.weight", "embed.bias", "head.weight", "head.bias")


@pytest.fixture
def project(project):
    shutil.copytree(SCRIPTS / "deepspeed", project.folder, dirs_exist_ok=True)
    project.environment |= {"DS_ACCELERATOR": "cpu"}
    return project


def line_of(mark, path):
    return next(number for number, line in enumerate(path.read_text().splitlines(), 1) if f"# {mark}" in line)


def results(done):
    """For each mode: how many updates DeepSpeed says that it skipped, and the last weights."""
    assert done.returncode == 0, done.stderr
    return {mode: (int(skips), last) for mode, skips, last in re.findall(r"result (\S+) (\d+) (.*)", done.stdout)}


@pytest.mark.parametrize("launcher", [ALONE, TWO_RANKS], ids=["one rank", "two ranks"])
def test_each_update_is_one_step_with_the_models_own_tensors(project, launcher):
    trained = results(project.record("record", command=(*launcher, "all")))
    assert trained == results(project.call(*launcher, "all"))
    assert trained["zero2-fp16"][0] > 0
    run, tags = Run.load(project / "record"), {}
    for stream in run.manifest.steps:
        steps = list(run.steps(stream))
        assert len(steps) == UPDATES * len(trained)
        assert {step.layout.names for step in steps} == {NAMES}
        for at, (mode, (skips, _)) in enumerate(trained.items()):
            own = steps[at * UPDATES : (at + 1) * UPDATES]
            assert sum(step.skipped for step in own) == skips, mode
            tags.setdefault(mode, []).append(own)
    # Each tensor's gradient and weights change with every update that is made, on the ranks that hold them.
    for mode, ranks in tags.items():
        for part in (Part.GRADIENTS, Part.WEIGHTS):
            for start in (0, 4, 8):  # head.bias is one number, which may recur in 16 bits
                made = [each for each in zip(*ranks, strict=True) if not each[0].skipped]
                seen = {tuple(step.tags[part][start : start + 4] for step in each) for each in made}
                assert len(seen) == len(made), (mode, part, NAMES[start // 4])


def test_a_healthy_training_is_identical_and_finite(project):
    checked = project.check(command=(*TWO_RANKS, "zero3-fp16"))
    assert (checked["verdict"], checked["steps"]) == ("identical", UPDATES), checked["text"]
    watched = project.diagnose("watch", "--", *TWO_RANKS, "all")
    assert watched["verdict"] == "finite", watched["text"]
    assert watched["steps"] == UPDATES * watched["text"].count("result ")


def test_an_audit_does_not_call_the_engine_clean(project):
    audited = project.diagnose("audit", "--", *ALONE, "zero2-bf16")
    assert (audited["verdict"], audited["findings"]) == ("inconclusive", []), audited["text"]
    assert "within the engine of DeepSpeed" in audited["text"]


def test_an_unseeded_training_diverges_at_its_cause(project):
    checked = project.check(command=(*ALONE, "zero2-bf16", "unseeded"))
    assert checked["verdict"] == "diverged"
    found = [(each["kind"], each["line"], each["confirmed"]) for each in checked["findings"]]
    assert found == [("unseeded-rng", line_of("cause", project / "train.py"), True)]


@pytest.mark.parametrize(
    ("launcher", "mode"),
    [(ALONE, "zero2-fp16"), (ALONE, "plain-bf16"), (TWO_RANKS, "zero2-bf16"), (TWO_RANKS, "zero3-fp16")],
)
def test_nan_gradients_are_found_at_their_line(project, launcher, mode):
    """They arise in the first micro-batch of the last rank."""
    watched = project.diagnose("watch", "--", *launcher, mode, "nan")
    assert (watched["verdict"], watched["first_step"]) == ("non-finite", BAD_UPDATE), watched["text"]
    (found,) = watched["findings"]
    assert (found["op"], found["line"]) == ("aten.sqrt", line_of("root", project / "train.py"))
    assert found["confirmed"]
    assert "embed.weight" in watched["text"]
    assert "--guard" not in watched["text"]


def test_what_cannot_be_followed_is_inconclusive(project):
    project.write(
        "pipeline.py",
        """
        import deepspeed, torch, train
        train.join()
        deepspeed.init_distributed()
        model = deepspeed.PipelineModule([torch.nn.Linear(2, 2)], num_stages=1, loss_fn=torch.nn.MSELoss())
        config = {"train_batch_size": 1, "zero_optimization": {"stage": 1}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
        engine.train_batch(iter([(torch.ones(1, 2), torch.ones(1, 2))]))
        train.train("zero3", "bypassed")
        """,
    )
    watched = project.diagnose("watch", "--", "python", "pipeline.py")
    assert (watched["verdict"], watched["status"]) == ("inconclusive", 2)
    assert "could not follow DeepSpeed's pipeline parallelism" in watched["text"]
    assert "stepped without its engine" in watched["text"]


def test_the_guard_declines_and_leaves_the_training_alone(project):
    command = (*ALONE, "zero2-fp16", "nan")
    guarded = project.record("record", "--guard", command=command)
    assert results(guarded) == results(project.call(*command))
    assert "DeepSpeed is not guarded" in guarded.stderr
    assert "never had to act" not in guarded.stderr


def test_under_the_trainer_of_transformers(project):
    command = (*LAUNCH, "hugging_face.py")
    checked = project.check(command=(*command, "3"))
    assert (checked["verdict"], checked["steps"]) == ("identical", 5), checked["text"]
    watched = project.diagnose("watch", "--", *command, "2", "nan")
    assert (watched["verdict"], watched["first_step"]) == ("non-finite", 2), watched["text"]
    assert watched["findings"][0]["line"] == line_of("root", project / "hugging_face.py")


@pytest.mark.parametrize("mode", ["plain", "zero1", "zero2-bf16", "zero3"])
def test_align_follows_the_engine_on_two_ranks_against_plain_torch(project, mode):
    result = project.diagnose("align", "--ref", "python split.py", "--port", f"{' '.join(LAUNCH)} split.py {mode}")
    assert (result["verdict"], result["steps"]) == ("aligned", 4), result["text"]


def test_align_finds_a_loss_that_is_divided_for_the_engine(project):
    port = f"{' '.join(LAUNCH)} split.py zero3 divided"
    (finding,) = project.diagnose("align", "--ref", "python split.py", "--port", port)["findings"]
    assert "0.5 times" in finding["message"] and finding["line"] == line_of("divided", project / "split.py"), finding
