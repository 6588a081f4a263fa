"""`samerun watch` and `samerun run --guard` on whole scripts. A comment `# NAME: stage, step N` marks each fault."""

import json
import pickle
import re

import numpy as np
import pytest
from projects import SCRIPTS
from safetensors.numpy import load_file

from samerun.diagnose.watch import messages
from samerun.findings import Stage
from samerun.record.steps import Layout, Step
from samerun.record.watch import Blame, TensorStats

FOLDER = SCRIPTS / "watch"
PYTHON = ("python", "train.py")
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "train.py")
MARK = re.compile(r"# (\w+): (data|forward|backward|update|evaluation|save), step (\d+|None)(?:, row (\d+))?")
IN_EVERY_RUN = {"paddle_tagger-log", "torch_metric-where"}
slow = pytest.mark.slow


def marks():
    for script in sorted(FOLDER.glob("*.py")):
        for line, text in enumerate(script.read_text().splitlines(), 1):
            if (mark := MARK.search(text)) and script.stem != "paddle_unseeded":
                name = f"{script.stem}-{mark[1]}"
                yield pytest.param(
                    script.stem, line, *mark.groups(), id=name, marks=() if name in IN_EVERY_RUN else slow
                )


def adopt(project, name, fault=None):
    project.adopt(FOLDER / f"{name}.py")
    project.environment |= {"FAULT": fault or "", "OMP_NUM_THREADS": "1"}
    return TORCHRUN if name == "two_ranks" else PYTHON


def watch(project, *options, command=PYTHON):
    return project.diagnose("watch", *options, "--", *command)


def finals(text):
    return re.findall(r"final (.*)", text)


@pytest.mark.finds("non-finite")
@pytest.mark.parametrize(("script", "line", "fault", "stage", "step", "row"), list(marks()))
def test_the_line_that_made_the_harmful_value_is_blamed(project, script, line, fault, stage, step, row):
    result = watch(project, command=adopt(project, script, fault))
    assert (result["verdict"], result["status"], str(result["first_step"])) == ("non-finite", 1, step), result["text"]
    (finding,) = result["findings"]
    assert (finding["stage"], finding["file"], finding["line"]) == (stage, "train.py", line), result["text"]
    assert finding["confirmed"] and finding["fix"], result["text"]
    assert finding["op"] or stage == "data"
    assert result["runs"] == 1 or stage not in ("forward", "backward"), result["text"]
    assert row is None or finding["rows"] == [int(row)]


@pytest.mark.parametrize(
    "script", ["paddle_tagger", *(pytest.param(n, marks=slow) for n in ("torch_metric", "torch_half"))]
)
def test_harmless_infinities_are_finite_and_keep_their_bits(project, script):
    command = adopt(project, script)
    result = watch(project, command=command)
    assert (result["verdict"], result["status"], result["complete"]) == ("finite", 0, True)
    assert result["runs"] == (2 if script == "torch_metric" else 1)  # its metric of 0/0 is traced
    assert finals(result["text"]) == finals(project.call(*command).stdout) != []


@slow
@pytest.mark.parametrize(("script", "cleared"), [("torch_kept", 3), ("paddle_kept", 1)])
def test_masks_that_are_written_later_are_traced_to_their_constants(project, script, cleared):
    result = watch(project, command=adopt(project, script, "masks"))
    assert (result["verdict"], result["runs"]) == ("finite", 1 + cleared), result["text"]
    assert sum("no fault" in note for note in result["notes"]) == cleared
    assert "optimizer state of all" in result["summary"] and "1 other model" in result["summary"]


@slow
def test_inference_alone_passes_on_its_evaluations(project):
    result = watch(project, command=adopt(project, "paddle_kept", "only_inference"))
    assert (result["verdict"], result["steps"], result["evaluations"]) == ("finite", 0, 9), result["text"]


@slow
def test_inference_that_looks_like_training_is_screened(project):
    command = adopt(project, "paddle_kept", "inference")
    project.environment["FORGETS_EVAL"] = "1"
    (finding,) = watch(project, command=command)["findings"]
    assert (finding["stage"], finding["op"], finding["confirmed"]) == ("evaluation", "paddle.truediv", True)


@slow
@pytest.mark.parametrize(("bad", "offered"), [("step == 3", True), ("step >= 3", False)])
def test_the_guard_is_offered_only_where_it_has_helped(project, bad, offered):
    project.script(f"""
        import paddle
        model = paddle.nn.LSTM(3, 4, time_major=True)
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        for step in range(12):
            x = paddle.ones([9, 2, 3])
            x[7, 1] = float("nan") if {bad} else 1.0
            model(x)[0].square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
    """)
    (finding,) = watch(project)["findings"]
    assert (finding["rows"], bool(finding["workaround"])) == ([1], offered)


def test_an_unseeded_script_is_replayed_and_its_first_run_keeps_its_files(project):
    adopt(project, "paddle_unseeded")
    project.write("start.txt", "0.5")
    result = watch(project)
    (finding,) = result["findings"]
    assert (result["first_step"], finding["op"], finding["confirmed"]) == (5, "paddle.exp", True), result["text"]
    (pid,) = re.findall(r"done (\d+)", result["text"])
    assert [path.read_text() for path in (project / "out").iterdir()] == [pid] * 8
    assert (project / "start.txt").read_text() == "7.5"
    first = project / result["folder"] / "run-1"
    assert load_file(first / "batch-main.safetensors")["input0"].shape == (6, 4)
    assert np.isfinite(load_file(first / "weights.safetensors")["0.weight"]).all()


@slow
def test_a_fault_that_does_not_come_back_is_reported_unconfirmed(project):
    project.script("""
        import os, tiny
        tiny.train([1, 2, 3 if os.environ.get("WANDB_MODE") else float("nan"), 4])  # only reruns are set offline
    """)
    result = watch(project)
    (finding,) = result["findings"]
    assert (result["verdict"], result["first_step"], finding["stage"]) == ("non-finite", 2, "data")
    assert not finding["confirmed"] and "stayed finite" in finding["evidence"]


@pytest.mark.parametrize(
    ("name", "verdict"), [("SIGFPE", "non-finite"), pytest.param("SIGSEGV", "inconclusive", marks=slow)]
)
def test_a_death_by_signal_has_its_step_and_stack(project, name, verdict):
    project.script(f"""
        import resource, signal, tiny
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def report(step):
            if step == 1:
                signal.raise_signal(signal.{name})
        tiny.train(after_step=report)
    """)
    result = watch(project)
    assert (result["verdict"], result["first_step"]) == (verdict, 2)
    assert name in result["summary"] and "train.py:5 in report" in result["text"]


def test_no_step_is_never_finite(project):
    project.script("print('hello')")
    result = watch(project)
    assert (result["verdict"], result["status"]) == ("inconclusive", 2) and "hello" in result["text"]


@slow
def test_steps_and_stop_end_the_training(project):
    project.script("import tiny; tiny.train([1] * 5 + [float('nan')], 10**9, lambda step: print('after', step))")
    result = watch(project, "--steps", "3")
    assert (result["verdict"], result["steps"], result["complete"]) == ("finite", 3, False)
    assert "after 2" in result["text"]
    result = watch(project, "--stop")
    assert (result["first_step"], result["complete"], result["findings"][0]["confirmed"]) == (5, False, True)


@slow
def test_the_wrong_optimizer_is_explained(project):
    project.script("""
        import torch
        model = torch.nn.Linear(2, 1)
        old, new = torch.optim.RMSprop(model.parameters()), torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        old.step()
        new.load_state_dict(old.state_dict())
    """)
    assert any("RMSProp" in note and "train.py:6" in note for note in watch(project)["notes"])


@slow
@pytest.mark.parametrize("script", ["compiled", "with_accelerate", "workers"])
def test_watching_changes_no_bits(project, script):
    project.adopt(FOLDER.parent / "setups" / f"{script}.py")
    result = watch(project)
    assert result["verdict"] == "finite", result["text"]
    assert finals(result["text"]) == finals(project.call(*PYTHON).stdout) != []


def actions(project):
    events = map(json.loads, (project / "record/events.jsonl").read_text().splitlines())
    return sorted({(event["step"], event["action"]) for event in events if event["event"] == "GuardActed"})


@pytest.mark.parametrize(
    ("script", "fault", "step"),
    [
        ("paddle_tagger", "acos", 2),
        pytest.param("torch_metric", "statistic", 2, marks=slow),
        pytest.param("torch_half", "half", 12, marks=slow),
        pytest.param("with_lightning", "root", 2, marks=slow),
        pytest.param("hugging_face", "label", 2, marks=slow),
        pytest.param("two_ranks", "root", 3, marks=slow),
    ],
)
def test_the_guard_carries_an_unchanged_script_past_a_bad_step(project, script, fault, step):
    done = project.record("record", "--guard", "--pin", command=adopt(project, script, fault))
    assert done.returncode == 0, done.stderr
    assert actions(project) == [(step, "skip")], done.stderr
    assert done.stderr.count("skipped the update") == 1 and "the guard skipped 1 update" in done.stderr
    assert finals(done.stdout) and not re.search(r"\[[^]]*(nan|inf)|^nan", finals(done.stdout)[0])


@slow
@pytest.mark.parametrize("script", ["paddle_tagger", "torch_half"])
def test_a_guard_that_never_acts_keeps_the_bits(project, script):
    command = adopt(project, script)
    done = project.record("record", "--guard", command=command)
    assert "never had to act" in done.stderr and done.stdout == project.call(*command).stdout != ""


@slow
def test_the_guard_gives_up_and_says_what_it_cannot_guard(project):
    project.script("""
        import torch
        weight = torch.nn.Parameter(torch.ones(2))
        def closure():
            weight.grad = None
            loss = (weight - 3).pow(4).sum()
            loss.backward()
            return loss
        torch.optim.LBFGS([weight]).step(closure)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(50):
            (weight * torch.nan).sum().backward()
            optimizer.step()
    """)
    done = project.record("record", "--guard")
    assert done.returncode == 1 and "The guard gave up at step 4" in done.stderr
    assert "LBFGS is not guarded" in done.stderr and "gave up at step 5" in done.stderr


@slow
def test_watch_keeps_no_graph_alive(project):
    project.script("""
        import weakref, torch
        model, criterion = torch.nn.Linear(2, 1), torch.nn.MSELoss()
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.eval()
        outputs = model(torch.ones(2))
        criterion(outputs, torch.ones(1)).item()
        outputs = weakref.ref(outputs)
        print("freed" if outputs() is None else "kept")
    """)
    assert "freed" in watch(project)["text"]


@pytest.mark.parametrize(
    ("history", "diverges"),
    [
        ([], False),
        ([(13, 1.7, 13), (12, 1.1, None), (13, 1.6, 15)], False),
        ([(13, 1.7, 13)], True),
        ([(13, 1.7, 13), (12, 40, 13), (13, 2e5, 15)], True),
        ([(13, 1.7, 13), (12, 1.1, 13), (13, 1.6, 1e9)], True),
        ([(1e20, 1, 13)] * 3, True),
    ],
)
def test_the_rate_is_not_blamed_for_a_sudden_overflow_in_a_steady_training(history, diverges):
    steps = [Step(at, {}, Layout((), ()), {}, loss, norms=tuple(norms)) for at, (loss, *norms) in enumerate(history)]
    operand, result = TensorStats("float32", (8, 5), 1e37, 2e38), TensorStats("float32", (8,), None, None, plus_inf=8)
    blame = Blame("main", len(steps), Stage.FORWARD, "aten.sum", None, None, [operand], result, [], [], made=True)
    fix = messages.explain(blame, steps).fix
    assert ("lower the learning rate" in fix, "logsumexp" in fix) == (diverges, not diverges)


def test_a_large_models_last_update_is_screened_as_it_is_freed(project):
    """Large weights are screened only every few steps, and these are gone before the script ends."""
    project.script("""
        import torch
        def train():
            table = torch.nn.Embedding(9000, 64)
            optimizer = torch.optim.SGD(table.parameters())
            for rate in [0.1] * 6 + [float("nan")]:
                optimizer.param_groups[0]["lr"] = rate
                optimizer.zero_grad()
                table(torch.tensor([1, 2])).sum().backward()
                optimizer.step()
        train()
    """)
    result = project.diagnose("watch", "--", "python", "train.py")
    assert (result["verdict"], [each["line"] for each in result["findings"]]) == ("non-finite", [9]), result["text"]


RESUMABLE = """
    import sys, numpy, paddle
    paddle.seed(0)
    model, start = paddle.nn.Linear(2, 1), 0
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    if "--resume" in sys.argv:
        saved = paddle.load(sys.argv[-1])
        model.set_state_dict(saved["model"])
        start = saved["step"]
    for step in range(start, 20):
        counts = numpy.array([[2, 3], [0 if step == 13 else 2 + step % 3, 4]], "float32")
        features = numpy.log(counts)
        model(paddle.to_tensor(features)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        if step % 5 == 4:
            paddle.save({"model": model.state_dict(), "step": step + 1}, "last.pd")
        if step == 4:
            paddle.save({"model": model.state_dict(), "step": step + 1}, "early.pd")
"""


@slow
@pytest.mark.parametrize(("checkpoint", "start"), [pytest.param("last.pd", 10, marks=pytest.mark.ci), ("early.pd", 5)])
def test_a_rerun_starts_from_the_checkpoint_that_there_was_at_the_fault(project, checkpoint, start):
    project.script(RESUMABLE)
    result = watch(project, "--resume-with", f"python train.py --resume {checkpoint}")
    (finding,) = result["findings"]
    assert (result["first_step"], result["runs"], finding["stage"], finding["line"]) == (13, 2, "data", 11)
    assert finding["confirmed"] and f"checkpoint of step {start}" in finding["evidence"], result["text"]
    assert pickle.loads((project / "last.pd").read_bytes())["step"] == 20


@slow
def test_a_transient_fault_is_named_so_without_a_rerun(project):
    project.adopt(FOLDER / "replay" / "with_paddle.py")
    result = watch(project, command=(*PYTHON, "transient"))
    (finding,) = result["findings"]
    assert (result["verdict"], result["runs"], finding["confirmed"]) == ("non-finite", 1, False)
    assert "transient" in finding["message"]
