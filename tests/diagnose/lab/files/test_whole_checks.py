"""The user's files are as before when a check ends, however it ends."""

import os
import select
import shutil
import signal
import sqlite3
import time

import psutil
import pytest

from samerun.diagnose.lab import folders

# A rerun's files are undone, so it reports through a pipe.
WAITS_AFTER_SAVING = """
    import os, pathlib, subprocess, sys, time, tiny
    pathlib.Path("best.pt").write_text("overwritten")
    helper = subprocess.Popen(["sleep", "100"], start_new_session=True, env={})
    def report(text):
        pipe = os.open("../reports", os.O_WRONLY)
        os.write(pipe, f"{text} ".encode())
    report(f"{os.getppid()} {os.getpid()} {helper.pid}")
    try:
        tiny.train(steps=150, after_step=lambda step: time.sleep(0.2))
    finally:
        report("unwound")
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def reports(project):
    project.script(WAITS_AFTER_SAVING)
    os.mkfifo(project / "../reports")
    with open(project / "../reports", "r+b", buffering=0) as pipe:
        yield lambda wait=0: pipe.read(4096).decode().split() if select.select([pipe], [], [], wait)[0] else []


def start_and_wait(project, reports, **options):
    """The process ids are those of the supervisor, the script and its helper."""
    project.write("best.pt", "the real one")
    before = project.files()
    check = project.start("samerun", "check", "--", "python", "train.py", **options)
    pids = list(map(int, reports(wait=120)))
    assert (project / "best.pt").read_text() == "overwritten"
    return check, before, pids


def cut_the_power(check, pids):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (check.pid, *pids):
            os.kill(pid, number)
    check.communicate()
    wait_for(lambda: all(map(gone, pids)))


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.slow
@pytest.mark.ci
def test_every_kind_of_write_is_undone(project, has_kernel):
    project.environment["SAMERUN_NO_SECCOMP"] = "" if has_kernel else "1"
    names = "best.pt a.npy log.txt gone.txt old.txt swap.txt cut.txt linked.txt 模型.pt native.bin"
    outside = ["../outside.txt", "../model.safetensors", "../scratch/keyword.pt", "../scripted.pt"]
    project.environment["HF_HOME"] = str(project / "../scratch")
    for name in [*names.split(), "ckpt-1/deep/w", "ckpt-2/w", *outside]:
        project.write(name, f"original {name}")
    os.link(project / "linked.txt", project / "other-name.txt")
    (project / "latest").symlink_to("ckpt-2")
    (project / "best.pt").chmod(0o600)
    with sqlite3.connect(project / "runs.db") as database:
        database.execute("create table runs (loss)")
    database.close()
    project.script("""
        import ctypes, os, shutil, sqlite3
        import numpy as np, torch
        from safetensors.torch import save_file
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        model(torch.ones(1)).backward()
        torch.optim.SGD(model.parameters()).step()
        for name in ("best.pt", "模型.pt", "../outside.txt"):
            torch.save(model.state_dict(), name)
        save_file(model.state_dict(), "../model.safetensors")
        torch.save(obj=1, f="../scratch/keyword.pt")
        torch.jit.script(model).save("../scripted.pt")
        np.save("a", [1])
        open("log.txt", "a").write("more")
        open("linked.txt", "w").close()
        os.truncate("cut.txt", 1)
        if not os.environ["SAMERUN_NO_SECCOMP"]:
            ctypes.CDLL(None).truncate(b"native.bin", 2)
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into runs values (1)")
        if os.path.exists("gone.txt"):
            os.remove("gone.txt")
            os.replace("old.txt", "swap.txt")
            open("swap.txt", "w").close()
            shutil.rmtree("ckpt-1")
            os.rename("ckpt-2", "ckpt-1")
            os.makedirs("new/deep")
            open("new/deep/w", "w").close()
            os.rename("new", "ckpt-2")
            os.remove("latest")
            os.symlink("ckpt-1", "latest")
    """)
    before = project.files()
    result = project.check()
    assert result["verdict"] == "identical", result["text"]
    assert project.files() == before
    assert [(project / name).read_text() for name in outside] == [f"original {name}" for name in outside]
    assert os.readlink(project / "latest") == "ckpt-2"
    assert (project / "best.pt").stat().st_mode & 0o777 == 0o600
    assert (project / "linked.txt").samefile(project / "other-name.txt")
    assert not list(project.folder.glob(".samerun/recovered-*"))


def test_what_a_shell_script_changes_is_undone(project, kernel):
    project.write("checkpoints/epoch1", "weights")
    project.write("train.log", "an old log")
    project.script("import tiny\ntiny.train()")
    project.write("go.sh", "OUT=checkpoints\nrm -rf $OUT; mkdir $OUT; touch $OUT/new\npython train.py > train.log")
    before = project.files()
    result = project.check(command=("sh", "go.sh"))
    assert (result["verdict"], result["notes"], project.files()) == ("identical", [], before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_check_reports_and_leaves_nothing_behind(project, reports, number):
    check, before, pids = start_and_wait(project, reports)
    second = project.check()
    assert second["status"] == 2
    assert "Another samerun diagnosis is running" in second["summary"]
    check.send_signal(number)
    stdout, _ = check.communicate(timeout=60)
    assert check.returncode == 2
    assert "interrupted" in stdout
    assert all(map(gone, pids))
    assert project.files() == before
    assert reports() == []


def test_after_a_kill_the_runs_end_and_the_files_come_back_unasked(project, reports):
    check, before, pids = start_and_wait(project, reports, start_new_session=True)
    os.killpg(check.pid, signal.SIGKILL)
    assert "your files are put back" in check.communicate(timeout=60)[1]
    wait_for(lambda: all(map(gone, pids)))
    assert (project.files(), reports()) == (before, [])
    assert not (project / ".samerun/originals").exists()


@pytest.mark.parametrize("retrained", [False, True])
def test_after_a_power_cut_the_next_start_puts_the_files_back(project, reports, retrained):
    check, before, pids = start_and_wait(project, reports)
    cut_the_power(check, pids)
    if retrained:
        os.utime(project.write("best.pt", "trained since"), (time.time() + 3600,) * 2)
    done = project.call("samerun", "run", "--", "true")
    if retrained:
        assert (project / "best.pt").read_text() == "trained since"
        (rescued,) = project.folder.glob(".samerun/recovered-*/here/best.pt")
        assert rescued.read_text() == "the real one"
    else:
        assert "put back" in done.stderr
        assert project.files() == before


def test_real_training_goes_on_beside_a_check_and_keeps_its_rights(project, reports):
    check, _, _ = start_and_wait(project, reports)
    plain = project.call("grep", "-E", "NoNewPrivs|Seccomp", "/proc/self/status").stdout
    for name in ("run", "watch"):
        done = project.call("samerun", name, "--", "sh", "-c", f"grep -E 'NoNewPrivs|Seccomp' /proc/$$/status > {name}")
        assert "diagnosis is running" in done.stderr
    check.terminate()
    check.communicate(timeout=60)
    assert [(project / name).read_text() for name in ("run", "watch", "best.pt")] == [plain, plain, "the real one"]


def test_the_first_run_of_watch_finds_its_files_as_ever_and_its_copies_go(project):
    project.write("log", "original")
    project.write("train.py", "import os\nos.rename('log', 'old')\nraise SystemExit(os.system('gzip old') != 0)")
    assert "took no step" in project.diagnose("watch", "--", "python", "train.py")["summary"]
    assert ((project / "old.gz").exists(), list(project.folder.glob(".samerun/*/before"))) == (True, [])


def test_a_run_is_stopped_without_unwinding(project, reports):
    result = project.check("--steps", "2")
    assert (result["verdict"], result["steps"], result["complete"]) == ("identical", 2, False)
    assert all(gone(int(pid)) for pid in reports())


@pytest.mark.slow
@pytest.mark.ci
def test_a_script_that_refuses_an_existing_folder_is_still_compared(project):
    project.script("import os, tiny\nos.mkdir('out')\nopen('out/log', 'w').close()\ntiny.train()")
    result = project.check()
    assert result["verdict"] == "identical"
    assert "FileExistsError" in result["text"]


def test_with_records_elsewhere_nothing_is_added_to_the_folder(project):
    project.check("--out", "../records", command=("true",))
    assert not list(project.folder.iterdir())


def test_an_interrupted_search_reports_the_difference(project):
    project.script("import random, tiny\ntiny.train([random.random()])")
    check = project.start("samerun", "check", "--out", "../records", "--", "python", "train.py")
    wait_for((project / "../records/run-3").exists)
    check.send_signal(signal.SIGINT)
    stdout, _ = check.communicate(timeout=60)
    assert check.returncode == 1
    assert "diverged at step 0" in stdout
    assert "interrupted" in stdout


def test_only_old_folders_of_our_own_are_pruned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = [f"check-20200101-0000{index:02}" for index in range(12)]
    for name in [*old, "check-keep-me", "recovered-20200101-000000", "run-20200101-000000"]:
        (tmp_path / ".samerun" / name).mkdir(parents=True)
    new = folders.new_folder("check", None)
    left = {path.name for path in (tmp_path / ".samerun").iterdir() if path.is_dir()}
    assert left == {*old[3:], new.name, "check-keep-me", "recovered-20200101-000000", "run-20200101-000000"}


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_that_moved_after_a_power_cut_is_mended_where_it_is(project, reports, carry):
    check, _, pids = start_and_wait(project, reports)
    cut_the_power(check, pids)
    old, project.folder = project.folder, carry(project.folder, project.folder.with_name("moved"))
    assert "put back" in project.call("samerun", "run", "--", "true").stderr
    assert (project / "best.pt").read_text() == "the real one"
    assert not old.exists() or (old / "best.pt").read_text() == "overwritten"


def test_align_undoes_what_the_ports_shell_did(project, kernel):
    project.write("out/best.pt", "the real one")
    project.script("import tiny\ntiny.train()")
    before = project.files()
    result = project.diagnose("align", "--ref", "python train.py", "--port", "rm -rf out; true")
    assert (result["runs"], project.files()) == (3, before), result["text"]
