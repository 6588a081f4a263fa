"""What the first run of `watch` finds by itself, and that the training cannot tell."""

import os

import pytest
from forks import ForkServer
from projects import SCRIPTS

from samerun.record.plan import Plan
from samerun.record.watch import Blame, Fault, Outcome, Replayed, WatchPlan

FOLDER = SCRIPTS / "watch" / "replay"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def servers():
    started = {}
    yield lambda name: started.get(name) or started.setdefault(name, ForkServer(name))
    for server in started.values():
        server.__exit__()


@pytest.fixture
def watch(servers, tmp_path):
    """Watches a script, and demands that it prints what it prints when it is only recorded."""

    def run(framework, words):
        printed = []
        for name, plan in (("recorded", None), ("watched", Plan(WatchPlan(os.getpid())))):
            (folder := tmp_path / name).mkdir()
            record = servers(framework).record(folder, FOLDER / f"with_{framework}.py", *words.split(), plan=plan)
            errors = (folder / "errors.txt").read_text().splitlines()
            printed.append([(folder / "output.txt").read_text(), *(e for e in errors if not e.startswith("samerun:"))])
        assert printed[0] == printed[1]
        assert [fault.step for fault in record.events(Fault)] == [2], errors
        return record

    return run


@pytest.mark.parametrize(
    ("framework", "words", "stage", "op"),
    [
        ("torch", "log talk hook half", "forward", "aten.log"),
        ("torch", "root talk hook accumulate checkpoint", "backward", "aten.sqrt"),
        slow("torch", "log reentrant", "forward", "aten.log"),
        slow("torch", "function", "backward", "aten.div"),
        slow("torch", "ratio", "forward", "aten.div"),
        slow("torch", "buffer", "forward", "aten.div"),
        slow("torch", "rate", "update", "aten.addcdiv_"),
        ("paddle", "root", "backward", "paddle.sqrt"),
        slow("paddle", "log", "forward", "paddle.log"),
        slow("paddle", "buffer", "forward", "paddle.batch_norm"),
        slow("paddle", "rate", "update", "paddle.full_"),
    ],
)
def test_the_op_and_its_line_are_found_in_the_running_process(watch, framework, words, stage, op):
    run, fault = watch(framework, words), words.split()[0]
    assert not run.events(Replayed)
    (blame,) = run.events(Blame)
    lines = (FOLDER / f"with_{framework}.py").read_text().splitlines()
    assert (blame.stage.value, blame.op) == (stage, op)
    assert lines[blame.site.line - 1].endswith(f"# {fault}")
    assert blame.rows == [5] or fault != "log"


@pytest.mark.parametrize(
    ("framework", "words", "reason"),
    [
        ("torch", "log write", "calls open"),
        ("torch", "log add_up", "writes to a tensor"),
        slow("torch", "log rebind", "other values"),
        slow("paddle", "log rebind", "other values"),
        slow("paddle", "log set_value", "writes to a tensor"),
        slow("torch", "log reduce", "other ranks"),
        slow("torch", "log tick", "reaches a count"),
        slow("torch", "log in_place", "changed in place"),
        slow("torch", "root reentrant", "raised RuntimeError"),
        slow("torch", "data", "no op of the step"),
        slow("paddle", "log add_up", "writes to a tensor"),
        ("paddle", "root reentrant", "recompute"),
        slow("paddle", "data", "no op of the step"),
    ],
)
def test_a_replay_that_could_harm_or_mislead_is_left_to_the_rerun(watch, framework, words, reason):
    run = watch(framework, words)
    (replayed,) = run.events(Replayed)
    assert replayed.outcome is Outcome.FAILED and reason in replayed.reason
    assert not run.events(Blame)


@pytest.mark.parametrize(
    ("framework", "words", "outcome"),
    [
        ("torch", "transient", Outcome.TRANSIENT),
        ("torch", "none misfire", Outcome.FINITE),
        slow("paddle", "transient", Outcome.TRANSIENT),
    ],
)
def test_a_fault_is_transient_only_if_all_that_the_step_reads_was_kept(watch, framework, words, outcome):
    assert [each.outcome for each in watch(framework, words).events(Replayed)] == [outcome]


def test_a_crash_between_the_model_and_the_backward_pass_keeps_its_traceback(servers, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch\n"
        "scores = torch.nn.Linear(2, 3)(torch.ones(4, 2))\n"
        "try:\n"
        "    torch.nn.functional.cross_entropy(scores, torch.zeros(5).long())\n"
        "except ValueError as error:\n"
        "    sys.excepthook(ValueError, error, error.__traceback__)\n"
    )
    printed = []
    for name, plan in (("recorded", None), ("watched", Plan(WatchPlan(os.getpid())))):
        (folder := tmp_path / name).mkdir()
        servers("torch").record(folder, script, plan=plan)
        printed.append((folder / "errors.txt").read_text())
    assert printed[0] == printed[1] and "in cross_entropy" in printed[0]


def test_a_warning_from_a_wrapped_constructor_names_the_scripts_line(servers, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import torch\ntorch.amp.GradScaler()\ntorch.cuda.amp.GradScaler()\n")
    (folder := tmp_path / "watched").mkdir()
    servers("torch").record(folder, script, plan=Plan(WatchPlan(os.getpid())))
    printed = (folder / "errors.txt").read_text()
    assert "train.py:3: FutureWarning" in printed and "patching.py" not in printed
