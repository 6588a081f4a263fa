"""The user's files are as before when a check ends, however it ends."""

import os
import shlex
import shutil
import signal
import sqlite3
import time

import psutil
import pytest

from samerun.diagnose import folders
from samerun.diagnose.restore import restore_all
from samerun.diagnose.workspace import protecting
from samerun.record.journal import Journal, is_exempt

WAITS_AFTER_SAVING = """
    import os, pathlib, subprocess, sys, time, tiny
    pathlib.Path("best.pt").write_text("overwritten")
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep({helper})"], start_new_session=True)
    def wait(step):
        os.system(f"echo {{os.getpid()}} {{helper.pid}} > ../pids.new; mv ../pids.new ../pids")
        time.sleep(0.2)
    try:
        tiny.train(steps=150, after_step=wait)
    finally:
        os.system("touch ../unwound")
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


def start_and_wait(project, *options, helper=100):
    project.script(WAITS_AFTER_SAVING.format(helper=helper))
    project.write("best.pt", "the real one")
    before, pids = project.files(), project.folder.parent / "pids"
    check = project.start("samerun", "check", *options, "--", "python", "train.py")
    wait_for(pids.exists)
    assert (project / "best.pt").read_text() == "overwritten"
    return check, before, [int(pid) for pid in pids.read_text().split()]


def test_every_kind_of_write_is_undone(project):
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
    assert (project / result["folder"] / "files/last/best.pt").read_bytes().startswith(b"PK")


def test_what_a_shell_script_changes_is_undone_and_what_others_change_is_not(project):
    project.write("checkpoints/epoch1", "weights")
    project.write("train.log", "an old log")
    project.write("notes.md", "before")
    project.script("import os, tiny\ntiny.train()\nos.system('sh ../colleague')")
    project.write("../colleague", "sh ../hidden")
    project.write("../hidden", "echo after > notes.md")
    project.write("go.sh", "OUT=checkpoints\nrm -rf $OUT; mkdir $OUT; touch $OUT/new\npython train.py > train.log")
    before = project.files()
    result = project.check(command=("sh", "go.sh"))
    after = project.files()
    assert (after.pop("notes.md")[0], before.pop("notes.md")[0]) == (b"after\n", b"before")
    assert after == before
    assert [path.read_text() for path in project.folder.glob(".samerun/recovered-*/before/notes.md")] == ["before"]
    assert any("notes.md" in note for note in result["notes"])


@pytest.mark.parametrize(
    "change",
    [
        pytest.param("os.system('rm -rf out'); os.mkdir('out'); write('out/best.pt')", id="shell, then Python"),
        pytest.param("os.system('mv out/best.pt best.bak'); write('out/best.pt')", id="moved aside"),
        pytest.param("os.system('echo x > made'); write('made')", id="made by the shell"),
        pytest.param("os.system('rm -rf disk/old')", id="through a link"),
        pytest.param(
            "os.system('rm -f latest'); os.makedirs('latest', exist_ok=True); write('latest/best.pt')", id="link"
        ),
        pytest.param("os.remove('latest'); os.mkdir('latest'); write('latest/best.pt')", id="link to folder"),
        pytest.param(
            "write('new'); sys.audit('os.rename', 'new', '../far.pt', -1, -1); write('../far.pt')", id="failed rename"
        ),
    ],
)
def test_changes_in_sequence(tmp_path, project, change):
    for name in ("out/best.pt", "../far.pt", "../disk/old/w"):
        project.write(name, f"original {name}")
    (project / "latest").symlink_to("out")
    (project / "disk").symlink_to("../disk")
    project.write("train.py", f"import os, sys\nwrite = lambda name: open(name, 'w').write('new')\n{change}")
    before = project.files()
    assert "took no step" in project.check()["summary"]
    assert project.files() == before
    assert [(project / name).read_text()[:8] for name in ("../far.pt", "disk/old/w")] == ["original"] * 2


def test_a_config_edited_during_the_check_stays_edited(project):
    project.write("config.yaml", "lr: 1")
    project.write("../editor", "sh ../hidden")
    project.write("../hidden", "echo 'lr: 2' > config.yaml")
    project.write("train.py", "import os\nopen('config.yaml').read()\nos.system('sh ../editor')")
    assert "config.yaml changed during the check" in project.check()["notes"][1]
    assert (project / "config.yaml").read_text() == "lr: 2\n"


def test_an_original_that_cannot_go_back_is_rescued_and_the_rest_are_restored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    journal = Journal(tmp_path / "journal")
    journal.folder.mkdir()
    for name in ("a/file", "b"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("original")
        journal.save(str(tmp_path / name))
        (tmp_path / name).unlink()
    (tmp_path / "a").rmdir()
    (tmp_path / "a").write_text("in the way")
    _, (note,) = restore_all(journal, tmp_path / "keep", tmp_path / "rescue")
    assert "a/file could not be put back" in note
    assert [(tmp_path / name).read_text() for name in ("rescue/a/file", "b")] == ["original"] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_check_reports_and_leaves_nothing_behind(project, number):
    check, before, pids = start_and_wait(project)
    second = project.check()
    assert second["status"] == 2
    assert "Another samerun diagnosis is running" in second["summary"]
    check.send_signal(number)
    stdout, _ = check.communicate(timeout=60)
    assert check.returncode == 2
    assert "interrupted" in stdout
    assert all(map(gone, pids))
    assert project.files() == before
    assert not (project.folder.parent / "unwound").exists()


@pytest.mark.parametrize("retrained", [False, True])
def test_the_next_start_mends_what_a_killed_check_left(project, retrained):
    check, before, pids = start_and_wait(project, helper=0)
    check.kill()
    check.communicate()
    wait_for(lambda: gone(pids[0]))
    if retrained:
        project.write("best.pt", "trained since")
        os.utime(project / ".samerun/originals/heartbeat", (time.time() - 3600,) * 2)
    done = project.call("samerun", "run", "--", "true")
    if retrained:
        assert (project / "best.pt").read_text() == "trained since"
        assert [path.read_text() for path in project.folder.glob(".samerun/recovered-*/before/best.pt")] == [
            "the real one"
        ]
    else:
        assert "put back" in done.stderr
        assert project.files() == before


def test_a_run_is_stopped_without_unwinding(project):
    project.script(WAITS_AFTER_SAVING.format(helper=100))
    result = project.check("--steps", "2")
    assert (result["verdict"], result["steps"], result["complete"]) == ("identical", 2, False)
    assert not (project.folder.parent / "unwound").exists()
    assert all(gone(int(pid)) for pid in (project.folder.parent / "pids").read_text().split())


def test_a_script_that_refuses_an_existing_folder_is_still_compared(project):
    project.script("import os, tiny\nos.mkdir('out')\nopen('out/log', 'w').close()\ntiny.train()")
    result = project.check()
    assert result["verdict"] == "identical"
    assert "fails when it finds the files" in result["notes"][0] and "FileExistsError" in result["text"]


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


@pytest.mark.parametrize(
    ("command", "undone"),
    [
        ("python train.py --out runs/b", {"runs/b/best.pt"}),
        ("sh -c 'python src/train.py --out runs/b'", {"runs/b/best.pt"}),
        ("sh -c 'python src/train.py --out runs/b_$SEED'", {"runs/a/best.pt", "runs/b/best.pt"}),
        ("sh -c 'mkdir -p new/deep; python src/train.py'", {"new/deep/made"}),
    ],
)
def test_another_training_and_the_users_edits_are_not_undone(project, monkeypatch, command, undone):
    monkeypatch.chdir(project.folder)
    project.write("src/train.py", 'native.save(out + "/best.pt")')
    names = ["runs/a/best.pt", "runs/b/best.pt", "src/kernel.cu"]
    for name in names:
        project.write(name, "before")
    with protecting(project / "../records", shlex.split(command)) as workspace:
        for name in (names := [*names, "new/deep/made"]):
            project.write(name, "afterwards")
    left = {name for name in names if (project / name).exists() and (project / name).read_text() == "afterwards"}
    assert set(names) - left == undone
    assert any("src/kernel.cu" in note for note in workspace.notes)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_that_moved_after_a_kill_is_mended_where_it_is(project, carry):
    project.write("best.pt", "the real one")
    project.write("train.py", "import os\nopen('best.pt', 'w').write('new')\nos.kill(os.getppid(), 9)")
    assert project.call("samerun", "check", "--", "python", "train.py").returncode == -signal.SIGKILL
    old, project.folder = project.folder, carry(project.folder, project.folder.with_name("moved"))
    assert "put back" in project.call("samerun", "run", "--", "true").stderr
    assert (project / "best.pt").read_text() == "the real one"
    assert not old.exists() or (old / "best.pt").read_text() == "new"


def test_align_undoes_what_the_ports_shell_did(project):
    project.write("out/best.pt", "the real one")
    project.script("import tiny\ntiny.train()")
    before = project.files()
    result = project.diagnose("align", "--ref", "python train.py", "--port", "rm -rf out; true")
    assert (result["runs"], project.files()) == (3, before), result["text"]


def test_only_the_compilers_own_folder_is_left_out_of_the_journal():
    assert is_exempt("/tmp/torchinductor_me/ab/kernel.py")
    assert not is_exempt("/home/me/torchinductor_bench/best.pt")
