"""Kills, signals, resumes, damaged checkpoints and shared folders."""

import os
import random
import resource
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import toys
from trainings import both, saved, unbroken, wait_for_step

from samerun import SamerunError, api
from samerun.checkpoints import own
from samerun.errors import CheckpointError, Stopped
from samerun.training import identity

TOYS = str(Path(toys.__file__))


def at_micro_batch(number, action):
    calls = iter(range(10**6))
    return lambda: next(calls) == number and action()


def stop_early(folder, framework="torch", number=signal.SIGTERM, **fields):
    """In step 5 of 9, which is mid-epoch."""
    stop = at_micro_batch(20, lambda: os.kill(os.getpid(), number))
    with pytest.raises(Stopped, match="after step 5, and saved"):
        toys.trainer(framework, before_loss=stop, **fields).fit(folder, procs=1)


@both
@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsprop"])
def test_a_stopped_run_resumes_to_the_same_bits_on_other_processes(framework, name, tmp_path):
    fields = {"optimizer": {"name": name}, "train": {"average": 0.7}}
    toys.trainer(framework, **fields).fit(tmp_path / "whole", procs=1)
    stop_early(tmp_path / "cut", framework, signal.SIGINT if name == "sgd" else signal.SIGTERM, **fields)
    toys.trainer(framework, **fields).fit(tmp_path / "cut", procs=2, resume=True)
    assert saved(tmp_path / "cut") == saved(tmp_path / "whole")
    diagnosis = api.diff(tmp_path / "cut", tmp_path / "whole")
    assert (diagnosis.verdict.value, diagnosis.steps) == ("identical", 9)


def test_weights_in_bf16_are_saved_and_resumed(tmp_path):
    def loss(model, batch):
        return model(batch[0].bfloat16()).float().square().mean()

    def model():
        return torch.nn.Linear(6, 2).bfloat16()

    fields = {"model": model, "loss": loss, "optimizer": {"schedule": "constant"}}
    toys.trainer(**fields).fit(tmp_path / "whole", procs=1)
    for steps, procs in ((3, 1), (9, 2)):
        toys.trainer(train={"steps": steps}, **fields).fit(tmp_path / "grown", procs=procs, resume=True)
    assert saved(tmp_path / "grown") == saved(tmp_path / "whole")


@both
def test_kills_at_random_moments_change_nothing(framework, project):
    moments, out = random.Random(0), project / "out"
    for step, procs in ((4, "2"), (16, "3")):
        process = project.start(sys.executable, TOYS, framework, "out", procs, "0.01")
        wait_for_step(process, out, step)
        workers = psutil.Process(process.pid).children()
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        process.communicate(timeout=60)  # returns only once the workers, which share its pipes, are gone too
        assert len(workers) == int(procs) - 1
    assert not (out / "result.json").exists()
    toys.trainer(framework, train=toys.LONG, valid=toys.Points(20, 1)).fit(out, procs=1, resume=True)
    assert saved(out) == unbroken(framework, project / "whole")
    assert (out / "best" / "best.json").read_text() == (project / "whole" / "best" / "best.json").read_text()
    assert api.diff(out, project / "whole").verdict.value == "identical"
    assert [path.name for path in sorted((out / "checkpoints").iterdir())] == [f"step-000000{n}" for n in (36, 38, 40)]


@both
def test_a_killed_worker_ends_the_run(framework, tmp_path):
    parent = os.getpid()
    die = at_micro_batch(3, lambda: os.getpid() != parent and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(SamerunError, match="process 1 was killed by SIGKILL"):
        toys.trainer(framework, before_loss=die).fit(tmp_path, procs=2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_two_nodes_under_torchrun_need_no_shared_folder(project):
    project.environment["GLOO_SOCKET_IFNAME"] = "lo"
    common = ("torchrun", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    nodes = [project.start(*common, f"--node-rank={rank}", TOYS, "torch", f"node{rank}", "0") for rank in (0, 1)]
    outputs = [node.communicate(timeout=300) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "on 2 CPU processes" in outputs[0][1]
    assert saved(project / "node0") == unbroken("torch", project / "whole")
    assert not (project / "node1").exists()


@pytest.mark.slow
def test_paddles_own_launcher(project):
    project.environment["GLOO_SOCKET_IFNAME"] = "lo"
    launch = (sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node=2", "--host=127.0.0.1")
    done = project.call(*launch, TOYS, "paddle", "out", "0")
    assert "on 2 CPU processes" in done.stdout + done.stderr
    assert saved(project / "out") == unbroken("paddle", project / "whole")


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, damage, tmp_path, capsys):
    toys.trainer().fit(tmp_path / "whole", procs=1)
    stop_early(tmp_path / "cut", train={"save_every": 2})
    file = own.folder_for(tmp_path / "cut", 5) / name
    content = file.read_bytes()
    file.write_bytes(content[:-40] + (bytes([content[-40] ^ 1]) + content[-39:]) * (damage == "flip"))
    if damage == "delete":
        file.unlink()
    toys.trainer().fit(tmp_path / "cut", procs=1, resume=True)
    assert saved(tmp_path / "cut") == saved(tmp_path / "whole")
    said = capsys.readouterr().err
    assert "warning: checkpoint step-00000005 is damaged" in said
    assert "resuming after step 4" in said


def test_with_every_checkpoint_damaged_nothing_is_touched(project):
    stop_early(project.folder)
    (own.folder_for(project.folder, 5) / "model.safetensors").write_bytes(b"")
    before = project.files()
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        toys.trainer().fit(project.folder, procs=1, resume=True)
    assert project.files() == before


def test_a_full_disk_loses_nothing(tmp_path):
    fields = {"train": {"save_every": 2, "keep": 1}, "optimizer": {"name": "adam"}}
    toys.trainer(**fields).fit(tmp_path / "whole", procs=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = at_micro_batch(12, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1])))
    try:
        with pytest.raises(OSError, match="step-00000004"):
            toys.trainer(before_loss=fill, **fields).fit(tmp_path / "cut", procs=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "cut" / "checkpoints") == ["step-00000002"]
    toys.trainer(**fields).fit(tmp_path / "cut", procs=1, resume=True)
    assert saved(tmp_path / "cut") == saved(tmp_path / "whole")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"optimizer": {"name": "rmsprop"}}, "optimizer.name: was adamw, is now rmsprop"),
        ({"optimizer": {"lr": 0.5}}, "optimizer.lr: was 0.02, is now 0.5"),
        ({"train": {"batch_size": 10}}, "train.batch_size: was 20, is now 10"),
        ({"train": {"micro_batch": 5}}, "train.micro_batch"),
        ({"train": {"steps": 20}}, "train.steps: was 9, is now 20"),
        ({"data": toys.Points(seed=5)}, "training data"),
        ({"model": lambda: toys.network("torch").first}, "weights"),
    ],
)
def test_a_resume_with_a_change_is_refused(fields, words, project):
    stop_early(project.folder)
    before = project.files()
    with pytest.raises(CheckpointError, match=words):
        toys.trainer(**fields).fit(project.folder, procs=1, resume=True)
    assert project.files() == before


def test_a_run_of_another_release_goes_on_with_a_warning_if_its_settings_are_the_same(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as earlier:
        earlier.setattr(identity, "__version__", "0.0.1")
        stop_early(tmp_path)
    with pytest.raises(CheckpointError, match=r"train\.micro_batch"):
        toys.trainer(train={"micro_batch": 5}).fit(tmp_path, procs=1, resume=True)
    assert toys.trainer().fit(tmp_path, procs=1, resume=True).steps == 9
    assert "samerun: was 0.0.1" in capsys.readouterr().err


def test_a_run_at_a_constant_rate_can_be_made_longer(tmp_path):
    constant = {"schedule": "constant"}
    toys.trainer(optimizer=constant).fit(tmp_path / "whole", procs=1)
    for steps in (3, 9, 9):
        toys.trainer(optimizer=constant, train={"steps": steps}).fit(tmp_path / "grown", procs=1, resume=True)
    assert saved(tmp_path / "grown") == saved(tmp_path / "whole")


def test_a_lost_record_does_not_pass_for_a_whole_one(tmp_path):
    toys.trainer().fit(tmp_path / "whole", procs=1)
    stop_early(tmp_path / "cut")
    shutil.copytree(tmp_path / "cut" / "checkpoints", tmp_path / "moved" / "checkpoints")
    toys.trainer().fit(tmp_path / "moved", procs=1, resume=True)
    assert saved(tmp_path / "moved") == saved(tmp_path / "whole")
    assert api.diff(tmp_path / "moved", tmp_path / "whole").verdict.value == "inconclusive"


def test_a_folder_is_neither_shared_nor_overwritten(project):
    def second_run():
        with pytest.raises(SamerunError, match="Another run is using"):
            toys.trainer().fit(project / "run", procs=1, resume=True)
        tried.append(True)

    tried = []
    toys.trainer(before_loss=at_micro_batch(3, second_run)).fit(project / "run", procs=1)
    assert tried
    project.write("mine/model/notes.txt", "precious")
    shutil.copytree(project / "run", project / "pruned", ignore=shutil.ignore_patterns("checkpoints"))
    before = project.files()
    for name, resume, words in (("run", False, "--resume"), ("mine", True, "model"), ("pruned", True, "--init-from")):
        with pytest.raises(SamerunError, match=words):
            toys.trainer().fit(project / name, procs=1, resume=resume)
    assert project.files() == before
