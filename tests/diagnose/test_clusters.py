"""Diagnoses of ranks on other hosts. Those share a folder with samerun, and neither its process ids nor its network."""

import json
import subprocess
import sys

import pytest
import records
from namespaces import OWN_PROCESS_IDS

from samerun.diagnose import verdicts
from samerun.diagnose.lab.monitors import HaltMonitor
from samerun.findings import Diagnosis, Verdict
from samerun.probe.core import lineage
from samerun.record import jsonlines, supervision
from samerun.record.events import Entered, Exited, Halted, Training, write_event
from samerun.record.run import Run

SCRIPT = """
    import os
    import numpy as np
    import torch

    rank = int(os.environ.get("RANK", os.environ["SLURM_PROCID"]))
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    rng = np.random.default_rng({seed})
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        model(torch.tensor(rng.normal(size=(8, 4)), dtype=torch.float32)).square().mean().backward()
        optimizer.step()
        with open("train.log", "a") as log:
            print("a step on", rank, file=log)
        torch.save(model.state_dict(), f"rank{{rank}}.pt")
    torch.distributed.destroy_process_group()
"""
SRUN = ("srun", "python", "train.py")
TORCHRUN = "torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr $MASTER_ADDR train.py"


@pytest.fixture
def diagnose(project, hosts):
    def on_login_node(name, *arguments):
        result = project.folder.parent / "result.json"
        done = project.call(*OWN_PROCESS_IDS, "--net", "samerun", name, "--json", str(result), *arguments)
        assert result.exists(), done.stderr
        assert not hosts.tasks()
        return json.loads(result.read_text("utf-8")) | {"text": done.stderr + done.stdout}

    hosts.start_slurm(project)
    return on_login_node


@pytest.mark.slow
def test_check_finds_and_cures_a_fault_under_srun(project, diagnose):
    project.script(SCRIPT.format(seed=""))
    project.write("train.log", "mine\n")
    before = project.files()
    result = diagnose("check", "--steps", "4", "--", *SRUN)
    (finding,) = result["findings"]
    assert (finding["kind"], finding["line"], finding["confirmed"]) == ("unseeded-rng", 7, True), result["text"]
    assert finding["fix_verified"] and "SLURM_PROCID" in finding["fix"], result["text"]
    assert project.files() == before


@pytest.mark.slow
@pytest.mark.ci
def test_check_passes_a_torchrun_on_two_nodes(project, diagnose):
    project.script(SCRIPT.format(seed="rank"))
    result = diagnose("check", "--steps", "4", "--", "srun", "sh", "-c", TORCHRUN)
    assert (result["verdict"], result["steps"]) == ("identical", 4), result["text"]
    assert not (project / "rank1.pt").exists()


@pytest.mark.slow
def test_a_rank_that_gets_no_environment_is_no_pass(project, diagnose):
    project.script(SCRIPT.format(seed="rank"))
    as_by_ssh = "[ $SLURM_PROCID = 0 ] || unset SAMERUN_PLAN; python train.py"
    result = diagnose("check", "--", "srun", "sh", "-c", as_by_ssh)
    assert result["verdict"] == "inconclusive" and "1 of the 2 ranks" in result["text"], result["text"]


@pytest.mark.slow
def test_watch_stops_ranks_on_other_hosts(project, hosts):
    hosts.start_slurm(project)
    project.script(SCRIPT.format(seed="rank"))
    # The output ends only once the ranks, which write to it, have ended.
    done = project.call(*OWN_PROCESS_IDS, "--net", "samerun", "watch", "--steps", "4", "--", *SRUN)
    assert done.returncode == 0 and "4 steps" in done.stdout + done.stderr, done.stderr


def test_a_run_ends_its_blocked_processes_on_other_hosts_and_undoes_their_writes(project, diagnose):
    project.script("""
        import os, signal
        open(f"started-{os.environ['SLURM_PROCID']}", "w").close()
        signal.pause()
    """)
    command = "srun python train.py & until [ -e started-0 -a -e started-1 ]; do sleep 0.05; done"
    assert "took no step" in diagnose("check", "--", "sh", "-c", command)["text"]
    assert not list(project.folder.glob("started-*"))


def test_a_rank_on_another_host_is_awaited_whatever_its_process_id(tmp_path, monkeypatch):
    monkeypatch.setattr("samerun.diagnose.lab.monitors._GRACE_SECONDS", float("inf"))
    monitor, no_process = HaltMonitor(tmp_path), 2**22 + 1
    write_event(tmp_path, Training(no_process, "main", {}, elsewhere=True, world_size=2))
    for event in (Halted("main", False), Training(no_process, "rank1", {}, elsewhere=True, world_size=2)):
        write_event(tmp_path, event)
        assert not monitor.all_halted() and not monitor.ended()
    write_event(tmp_path, Exited("rank1", True))
    assert monitor.all_halted() and monitor.ended() == {"rank1"}


@pytest.mark.parametrize(
    ("streams", "entered", "spawned", "verdict"),
    [
        (["main"], [{"SLURM_PROCID": 0}] * 3, False, Verdict.INCONCLUSIVE),
        (["main"], [{"SLURM_PROCID": 0}, {"SLURM_PROCID": 1}], False, Verdict.IDENTICAL),
        (["main", "rank1"], [{}, {}], False, Verdict.IDENTICAL),
        (["main"], [{}, {}], True, Verdict.INCONCLUSIVE),
        (["main"], [{}, {}, {}], True, Verdict.IDENTICAL),
    ],
)
def test_a_pass_needs_the_probe_in_every_rank(tmp_path, streams, entered, spawned, verdict):
    events = *(Entered(1, numbers) for numbers in entered), Training(1, "main", {}, spawned, world_size=2)
    run = Run.load(records.record(tmp_path / "run", [1.0], events=events, streams=streams))
    assert verdicts.passing(Diagnosis(Verdict.IDENTICAL, "", 1), [run]).verdict is verdict


@pytest.mark.parametrize(
    ("task", "worker", "stream"),
    [("0", (), "main"), ("0", (2,), "process2"), ("1", (), "rank1"), ("1", (2,), "process2-of-rank1")],
)
def test_the_workers_of_a_slurm_task_keep_streams_of_their_own(monkeypatch, task, worker, stream):
    monkeypatch.setenv("SLURM_PROCID", task)
    monkeypatch.setattr(lineage, "worker_number", lambda: worker)
    assert lineage.role(None) == stream


def test_no_other_process_can_append_to_a_record_meanwhile(tmp_path, monkeypatch):
    """On NFS only a lock makes an append atomic."""

    def others_are_locked_out():
        attempt = "import os, sys; os.lockf(os.open(sys.argv[1], os.O_WRONLY), os.F_TLOCK, 0)"
        return b"BlockingIOError" in subprocess.run([sys.executable, "-Sc", attempt, path], capture_output=True).stderr

    path, while_writing = tmp_path / "events.jsonl", []
    monkeypatch.setattr(jsonlines, "write_all", lambda *_: while_writing.append(others_are_locked_out()))
    jsonlines.append(path, {})
    assert while_writing == [True] and not others_are_locked_out()


def test_equal_process_ids_on_two_hosts_name_different_files(monkeypatch):
    here = supervision.process_name()
    monkeypatch.setattr(supervision, "machine", lambda: "another host")
    assert supervision.process_name() != here
