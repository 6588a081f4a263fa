"""`check`, `watch` and `run` on whole projects, healthy and with a planted fault.

In scripts/workloads/, a comment marks the guilty line of `--fault NAME`: `# NAME: KIND` for runs that differ, and
`# NAME: STAGE, step N` for an overflow. With WORKLOAD_DEVICE=cuda the torch projects train on a GPU.
"""

import os
import re
import shutil
from typing import NamedTuple

import pytest
from projects import SCRIPTS, TORCHRUN

from samerun.record.run import Run

pytestmark = pytest.mark.slow
FOLDER = SCRIPTS / "workloads"
DEVICE = os.environ.get("WORKLOAD_DEVICE", "cpu")
PYTHON = ("python", "train.py")
LAUNCH = ("python", "-m", "paddle.distributed.launch", "--nproc_per_node=2", "--host=127.0.0.1", "train.py")
MARK = re.compile(r"# (\w+): ([a-z-]+)(?:, step (\d+))?$")
OUTPUT = re.compile(r"^(?:final|step|turn|batch|sample|epoch) \w+(?:: .*)?$", re.MULTILINE)
NOT_PINNED = {"clock": "not pinned: the clock", "leftover-state": "best.pt"}


class Workload(NamedTuple):
    folder: str
    steps: int
    command: tuple[str, ...] = PYTHON
    guard: str = "the guard skipped"
    """What `run --guard` says of its overflow."""
    harmless: str = ""
    """A fault that has no effect with this command."""


WORKLOADS = {
    "gan": Workload("gan", 8),
    "dqn": Workload("dqn", 8),
    "lora": Workload("lora", 8),
    "sentences": Workload("sentences", 6, guard="gave up"),
    "lbfgs": Workload("lbfgs", 5, guard="LBFGS is not guarded"),
    "by_hand": Workload("by_hand", 6, guard="by hand are not guarded"),
    "sparse": Workload("sparse", 8),
    "checkpointing": Workload("checkpointing", 6),
    "stream": Workload("stream", 8),
    "epochs": Workload("epochs", 9),
    "ddp": Workload("ddp", 4, TORCHRUN),
    "fsdp": Workload("fsdp", 5, TORCHRUN),
    "paddle_by_hand": Workload("paddle_by_hand", 6, guard="by hand are not guarded"),
    "paddle_amp": Workload("paddle_amp", 6),
    "paddle_static": Workload("to_static", 5),
    # A whole graph runs on the executor's own threads, where each kernel has one.
    "paddle_full_graph": Workload("to_static", 5, (*PYTHON, "--full-graph"), harmless="race"),
    "paddle_launch": Workload("paddle_launch", 5, LAUNCH),
}


class Fault(NamedTuple):
    workload: str
    name: str
    file: str
    line: int
    kind: str
    """For an overflow, its stage."""
    step: int | None


def faults():
    for name, workload in WORKLOADS.items():
        for path in sorted((FOLDER / workload.folder).glob("*.py")):
            for line, text in enumerate(path.read_text().splitlines(), 1):
                if (mark := MARK.search(text)) and mark[1] != workload.harmless:
                    yield Fault(name, mark[1], path.name, line, mark[2], mark[3] and int(mark[3]))


def each(chosen, in_ci=()):
    def case(fault):
        name = f"{fault.workload}-{fault.name}"
        marks = [pytest.mark.ci, pytest.mark.finds(fault.kind)] if name in in_ci else []
        return pytest.param(fault, id=name, marks=marks)

    return pytest.mark.parametrize("fault", [case(fault) for fault in chosen])


DIFFERENCES = [fault for fault in faults() if fault.step is None]
each_difference = each(DIFFERENCES)
each_overflow = each([fault for fault in faults() if fault.step is not None])


def adopt(project, name, fault=None):
    workload = WORKLOADS[name]
    for path in (*FOLDER.glob("*.py"), *(FOLDER / workload.folder).glob("*.py")):
        shutil.copy(path, project.folder)
    project.environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    return (*workload.command, "--device", DEVICE, *(("--fault", fault) if fault else ()))


def printed(text):
    lines = OUTPUT.findall(text)
    assert lines and lines[-1].startswith("final"), text
    return lines


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_healthy_project_passes_and_keeps_its_bits(project, name):
    command, steps = adopt(project, name), WORKLOADS[name].steps
    before = project.files()
    checked = project.check(command=command)
    assert (checked["verdict"], checked["steps"], checked["complete"]) == ("identical", steps, True), checked["text"]
    assert project.files() == before

    plain = project.call(*command)
    recorded = project.record("record", command=command)
    assert (recorded.returncode, printed(recorded.stdout)) == (0, printed(plain.stdout + plain.stderr))
    records = [list(Run.load(project / path).steps("main")) for path in ("record", f"{checked['folder']}/run-1")]
    assert records[0] == records[1]
    for part in ("loss", "gradients", "weights"):  # two optimizers may share one loss
        assert len({step.digests[part] for step in records[0]}) > steps // 2, part

    watched = project.diagnose("watch", "--", *command)
    assert (watched["verdict"], watched["steps"], watched["notes"]) == ("finite", steps, []), watched["text"]
    assert printed(watched["text"]) == printed(recorded.stdout)


@each(DIFFERENCES, in_ci={"epochs-warm", "lbfgs-seed", "lora-vocabulary", "stream-listing"})
def test_check_names_the_line_of_a_difference(project, fault):
    result = project.check(command=adopt(project, fault.workload, fault.name))
    found = [(each["kind"], each["file"], each["line"], each["confirmed"]) for each in result["findings"]]
    assert found == [(fault.kind, fault.file, fault.line, True)], result["text"]


@each_difference
def test_run_pins_a_difference_or_says_that_it_cannot(project, fault):
    command = adopt(project, fault.workload, fault.name)
    first, second = (project.record(out, "--pin", command=command) for out in ("first", "second"))
    if fault.kind in NOT_PINNED:
        assert NOT_PINNED[fault.kind] in second.stderr
    else:
        assert printed(first.stdout) == printed(second.stdout)
    assert project.call("samerun", "diff", "first", "second").returncode == (fault.kind in NOT_PINNED)


@each_overflow
def test_watch_names_the_line_of_an_overflow(project, fault):
    result = project.diagnose("watch", "--", *adopt(project, fault.workload, fault.name))
    assert (result["verdict"], result["first_step"]) == ("non-finite", fault.step), result["text"]
    found = [(each["stage"], each["file"], each["line"], each["confirmed"]) for each in result["findings"]]
    assert found == [(fault.kind, fault.file, fault.line, True)], result["text"]


@each_overflow
def test_an_overflow_is_never_identical_and_is_guarded_if_it_can_be(project, fault):
    command = adopt(project, fault.workload, fault.name)
    checked = project.check(command=command)
    assert checked["verdict"] == "inconclusive", checked["text"]
    guarded = project.record("guarded", "--guard", command=command)
    assert WORKLOADS[fault.workload].guard in guarded.stderr


def test_a_buffer_that_held_nan_before_a_collective_filled_it_is_not_blamed(project):
    (fault,) = (each for each in faults() if (each.workload, each.name) == ("fsdp", "root"))
    command, options = adopt(project, fault.workload, fault.name), project / "options.py"
    # In this mode, torch fills new memory with NaN.
    options.write_text(options.read_text() + "\nimport torch\ntorch.use_deterministic_algorithms(True)\n")
    result = project.diagnose("watch", "--", *command)
    assert [(each["op"], each["line"]) for each in result["findings"]] == [("aten.sqrt", fault.line)], result["text"]
