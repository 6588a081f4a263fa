"""What a rerun may and may not do to files, on commands that do not train."""

import contextlib
import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from strikes import apart, on_a_disk

from samerun.diagnose.lab.files import backup, claim, seccomp, workspace
from samerun.diagnose.watch.rewind import rewind
from samerun.errors import SamerunError
from samerun.record.file_changes import Change, Effect, is_exempt, of_rename
from samerun.record.journal import Journal, Mark
from samerun.record.plan import CheckPlan, Plan

LARGE = "w" * (2 << 20)


def replace(name, text):
    Path("draft").write_text(text)
    os.replace("draft", name)


def append(name, text):
    with open(name, "a") as file:
        file.write(text)


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("original", ["original", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("edit", [lambda name, text: Path(name).write_text(text), replace], ids=["in place", "rename"])
def test_of_a_file_that_both_changed_both_versions_stay(project, reruns, either_way, edit, original, times):
    project.write("best.pt", original)
    code = "with open('best.pt', 'w') as file: file.write('ours')\npause()"
    reruns.python(code, times=times, meanwhile=lambda: edit("best.pt", "theirs"))
    assert Path("best.pt").read_text() == "theirs"
    assert set(reruns.rescued().values()) == {original}
    assert "best.pt was changed both by the command and by something else" in reruns.notes[0]


def test_an_edit_before_the_commands_write_is_what_comes_back(project, reruns, kernel):
    project.write("best.pt", "original")
    reruns.python("pause(); open('best.pt', 'w').close()", meanwhile=lambda: replace("best.pt", "theirs"))
    assert (Path("best.pt").read_text(), reruns.notes) == ("theirs", [])


@pytest.mark.parametrize("stays_open", [False, True])
def test_a_log_that_both_hold_open_loses_no_line(project, reruns, kernel, stays_open):
    project.write("log", "old ")
    with open("log", "a", buffering=1) if stays_open else contextlib.nullcontext() as log:
        write = (lambda: print("theirs", file=log)) if stays_open else (lambda: append("log", "theirs\n"))
        reruns.python("log = open('log', 'a'); pause(); log.write('ours')", meanwhile=write)
    assert (Path("log").read_text(), reruns.rescued()) == ("old theirs\nours", {"log": "old "})


@pytest.mark.parametrize(("code", "is_changed"), [("write('ours')", True), ("read()", False)])
def test_nothing_is_written_back_into_a_database_that_another_program_has_open(
    project, reruns, kernel, code, is_changed
):
    with open(project.write("runs.db", "original"), "r+"):
        reruns.python(f"open('runs.db', 'r+').{code}")
    expected = ("oursinal", {"runs.db": "original"}) if is_changed else ("original", {})
    assert (Path("runs.db").read_text(), reruns.rescued()) == expected


def test_a_look_into_a_database_is_no_change(project, reruns, kernel):
    project.write("runs.db", "original")
    reruns.run("sh", "-c", "echo ours >> runs.db; cat ../gate", meanwhile=lambda: open("runs.db", "r+").close())
    assert (Path("runs.db").read_text(), reruns.notes) == ("original", [])


@pytest.mark.parametrize(
    ("ours", "theirs", "path"),
    [
        ("(echo ours; cat ../gate) >> out/log 2>> out/log", "echo theirs >> out/log", "out/log"),
        ("mkdir tmp; echo ours > tmp/log; mv tmp final; cat ../gate", "echo theirs >> final/log", "final/log"),
        ("mv out old; cat ../gate", "echo theirs > old/draft; mv old/draft old/log", "old/log"),
        ("echo ours >> out/log; cat ../gate", "mv out/log mine; echo theirs >> mine", "mine"),
    ],
)
def test_their_line_stays_wherever_the_file_has_gone(project, reruns, kernel, ours, theirs, path):
    project.write("out/log", "original")
    reruns.run("sh", "-c", ours, meanwhile=lambda: os.system(theirs))
    assert "theirs" in Path(path).read_text()
    assert reruns.rescued().get("out/log") == "original" or Path("out/log").read_text() == "original"


def test_an_edit_during_the_restore_stays(project, reruns, kernel, monkeypatch):
    project.write("config", "original")
    unlink = os.unlink
    with reruns.lab("sh", "-c", "echo ours > config; touch made") as lab:
        lab.observe("", Plan(CheckPlan()))
        monkeypatch.setattr(
            os, "unlink", lambda path: (str(path).endswith("made") and append("config", "theirs"), unlink(path))
        )
        lab.restore()
        monkeypatch.setattr(os, "unlink", unlink)
    assert (Path("config").read_text(), reruns.rescued()) == ("ours\ntheirs", {"config": "original"})


@pytest.mark.parametrize("save", ["open(own, 'w').close(); os.replace(own, 'last')", "open('last', 'a').write('ours')"])
def test_ranks_that_write_one_file_are_not_taken_for_somebody_else(project, reruns, either_way, save):
    project.write("last", "original")
    reruns.python(f"child = os.fork(); own = str(os.getpid())\nfor _ in range(150): {save}\nchild and os.wait()")
    assert (Path("last").read_text(), reruns.rescued()) == ("original", {})


def test_a_handler_of_sigchld_makes_no_call_fail(reruns, kernel):
    reruns.python("""
import signal
signal.signal(signal.SIGCHLD, lambda *_: None)
if not (sender := os.fork()):
    while True:
        os.kill(os.getppid(), signal.SIGCHLD)
        os.sched_yield()
for _ in range(30):
    os.mkdir("folder")
    os.rmdir("folder")
os.kill(sender, signal.SIGKILL)
""")


def test_tools_that_mind_links_or_walk_the_whole_folder_work(project, reruns, kernel):
    project.write("log", "original")
    before = reruns.tree(".")
    run = reruns.run("sh", "-ec", "echo new >> log; gzip log; chmod -R g+w .")
    assert (run.manifest.exit_status, reruns.tree(".")) == (0, before), run.output


def test_a_volume_shows_the_command_no_hidden_folder(project, reruns, kernel):
    def work():
        os.chmod(disk, 0o755)
        (disk / "step-1").write_text("trained")
        assert reruns.run("sh", "-c", "rm ../disk/*; ls -A ../disk").output == ""
        assert (disk / "step-1").read_text() == "trained"

    disk = project / "../disk"
    assert on_a_disk(disk, "size=1m", work) == ("done", "")


def test_a_name_that_the_command_failed_to_make_is_not_its_own(project, reruns, kernel):
    def make():
        for name in ("missing/file", "removed"):
            project.write(name, "theirs")

    reruns.run("sh", "-c", "touch missing/file; rm removed; cat ../gate", meanwhile=make)
    assert ([Path(name).read_text() for name in ("missing/file", "removed")], reruns.notes) == (["theirs"] * 2, [])


def test_an_original_whose_name_is_taken_is_rescued_and_the_rest_are_restored(project, reruns, kernel):
    project.write("a", "original a")
    project.write("b", "original b")
    reruns.run("sh", "-c", "rm a b; mkdir a; cat ../gate", meanwhile=lambda: project.write("a/theirs", "theirs"))
    assert [Path(name).read_text() for name in ("a/theirs", "b")] == ["theirs", "original b"]
    assert reruns.rescued() == {"a": "original a"}
    assert reruns.notes[0].startswith("a could not be put back (Directory not empty). Its earlier version is .samerun/")


def test_read_only_folders_and_bytecode_do_not_keep_a_new_folder(project, reruns, kernel):
    project.write("code/module.py", "")
    before = reruns.tree(".")
    reruns.run("sh", "-c", "cp -r code copy; mkdir copy/__pycache__; touch copy/__pycache__/x; chmod 500 copy code")
    assert reruns.tree(".") == before


def test_the_command_cannot_delete_the_originals(project, reruns, either_way):
    project.write("best.pt", "original")
    reruns.run(sys.executable, "-c", "import os, shutil; os.remove('best.pt'); shutil.rmtree('.samerun/originals')")
    assert Path("best.pt").read_text() == "original"


def test_what_the_runs_wrote_is_not_left_in_the_records(reruns, kernel):
    with reruns.lab("sh", "-c", "echo printed > log") as lab:
        lab.observe("", Plan(CheckPlan()))
        (kept,) = lab.restore(keep=True).values()
        assert (kept.read_text(), Path(".samerun/originals").stat().st_mode & 0o777) == ("printed\n", 0o700)
    assert not [path for path in Path().rglob("*") if path.is_file() and path.read_text() == "printed\n"]


@pytest.mark.parametrize("change", ['rm "$0"', 'echo new > "$0"', 'mv "$0" "$0.old"', 'cp ../small "$0"'])
@pytest.mark.parametrize("is_far", [False, True])
def test_a_large_file_needs_no_room_for_a_copy(project, reruns, kernel, change, is_far):
    def work():
        os.chdir(project.folder if is_far else disk)
        (large := disk / "large").write_text(LARGE)
        (disk / "../small").write_text("new")
        before = reruns.tree(disk)
        with reruns.lab("sh", "-c", change, str(large)) as lab:
            assert lab.observe("", Plan(CheckPlan())).manifest.exit_status == 0
            assert not large.exists() or large.read_text().strip() == "new"
            assert (
                sum(path.stat().st_size for path in Path(".samerun").rglob("*") if path.suffix in (".copy", ".data"))
                == 0
            )
        assert reruns.tree(disk)[str(large)] == before[str(large)]
        assert set(os.listdir(disk)) <= {"large", ".samerun"}

    disk = project / "../disk"
    assert on_a_disk(disk, "size=3m", work) == ("done", "")


def test_a_run_is_stopped_before_a_change_that_cannot_be_undone(project, reruns, either_way, monkeypatch):
    def work():
        os.chdir(disk)
        Path("large").write_text(LARGE)
        try:
            run = reruns.run(sys.executable, "-c", "open('large', 'a').write('more'); open('../went-on', 'w')")
            print(run.output)
        finally:
            assert Path("large").read_text() == LARGE

    monkeypatch.setenv(backup.NO_BACKUP_VARIABLE, "1")
    disk = project / "../disk"
    _, said = on_a_disk(disk, "size=3m", work)
    assert "stopped before it changed large, because the original could not be saved: the disk is full" in said
    assert not (project / "../went-on").exists()


def test_without_the_kernel_unseen_changes_stay_and_the_earlier_versions_are_kept(project, reruns, no_kernel):
    for name in ("by-python", "by-shell", "old/deep/gone", "untouched", "../disk/far"):
        project.write(name, f"original {name}")
    Path("disk").symlink_to("../disk")
    reruns.python("open('by-python', 'w').close(); os.system('echo new > by-shell; rm -r old disk/far')")
    assert [Path(name).read_text() for name in ("by-python", "by-shell")] == ["original by-python", "new\n"]
    assert reruns.rescued() == {name: f"original {name}" for name in ("by-shell", "old/deep/gone")}
    assert "changed or deleted ../disk/far, by-shell, old/deep/gone. That was not undone" in reruns.notes[1]
    assert not Path(".samerun/originals").exists()


def test_without_the_kernel_and_without_room_for_the_copy_nothing_starts(project, reruns, no_kernel):
    def work():
        os.chdir(disk)
        Path("large").write_text(LARGE)
        with pytest.raises(SamerunError, match=r"SAMERUN_NO_SECCOMP is set.*afford to copy.*SAMERUN_NO_BACKUP=1"):
            reruns.run("touch", "started")
        assert not Path("started").exists()
        os.environ[backup.NO_BACKUP_VARIABLE] = "1"
        assert reruns.run("true").manifest.exit_status == 0

    disk = project / "../disk"
    assert on_a_disk(disk, "size=3m", work) == ("done", "")


def test_python_is_journalled_without_proc(project, reruns):
    def work():
        subprocess.check_call(["mount", "-t", "tmpfs", "tmpfs", "/proc"])
        reruns.python("import shutil; shutil.rmtree('old'); assert not os.path.exists('old')")
        assert (reruns.tree("old"), reruns.rescued()) == (before, {})
        print(*reruns.notes)

    project.write("old/deep/weights", "trained")
    before = reruns.tree("old")
    assert "could not see every change" in on_a_disk(project / "../disk", "size=1m", work)[1]


def test_a_sandbox_that_has_its_own_listener_gets_the_other_way(project, reruns, kernel):
    def work():
        seccomp.install({})
        reruns.python("os.remove('best.pt')")
        print(Path("best.pt").read_text(), *reruns.notes)

    project.write("best.pt", "original")
    assert apart(work)[1].startswith("original samerun could not see every change to your files, because this kernel")


@pytest.mark.parametrize("starter", ["srun", "other-starter"])
def test_a_rank_that_is_no_child_of_the_command_is_journalled_by_its_probe(project, reruns, kernel, starter):
    """As under a cluster's scheduler, a server that was there before starts it, with the command's environment."""

    def serve():
        with server.accept()[0] as client:
            environment = json.loads(client.makefile().readline())
            code = "import os; open('by-python', 'w').close(); os.system('rm by-shell')"
            subprocess.check_call([sys.executable, "-c", code], env=environment)

    for name in ("by-python", "by-shell"):
        project.write(name, "original")
    with socket.create_server(("127.0.0.1", 0)) as server:
        project.write(f"../{starter}", f"""
            #!{sys.executable}
            import json, os, socket
            client = socket.create_connection({server.getsockname()})
            client.sendall(json.dumps(dict(os.environ)).encode() + b"\\n")
            client.recv(1)
        """).chmod(0o755)  # fmt: skip
        threading.Thread(target=serve, daemon=True).start()
        reruns.run(f"../{starter}")
    assert (Path("by-python").read_text(), reruns.rescued()) == ("original", {"by-shell": "original"})
    assert ("through srun" if starter == "srun" else "on another host") in reruns.notes[0]


def test_the_files_come_back_if_the_supervisor_is_killed(project, reruns, kernel):
    project.write("best.pt", "original")
    with pytest.raises(SamerunError, match="supervises the reruns has died"):
        reruns.run("sh", "-c", "echo new > best.pt; kill -9 $PPID; sleep 100")
    assert Path("best.pt").read_text() == "original"


def test_a_command_gets_the_usual_signals_and_only_its_own_descriptors(reruns, kernel):
    code = "grep -E 'Sig(Ign|Blk)' /proc/$$/status; ls /proc/$$/fd"
    plain = subprocess.run(["sh", "-c", code], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    with pytest.raises(SamerunError, match="Cannot start no-such-program: command not found"):
        reruns.run("no-such-program")
    assert reruns.run("sh", "-c", code).output.split()[4:] == plain.stdout.split()[4:]
    assert reruns.run("sh", "-c", "yes | head -1").output == "y\n"


def claim_of_another_host(age):
    file = Path(".samerun/originals/claim-1")
    file.parent.mkdir()
    file.write_text(json.dumps(["another host", 2**22 + 1, 0.0]) + "\n")
    os.utime(file, (time.time() - age,) * 2)
    return file


def test_a_live_claim_is_never_taken_and_no_lock_is_needed(reruns, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    with reruns.lab("true"), pytest.raises(SamerunError, match="Another samerun diagnosis is running"):
        reruns.run("true")
    file, done = claim_of_another_host(age=0), threading.Event()
    (toucher := threading.Thread(target=lambda: [os.utime(file) for _ in iter(lambda: done.wait(0.05), True)])).start()
    try:
        assert "diagnosis is running in this folder" in workspace.recover()[0]
    finally:
        done.set()
        toucher.join()
    assert os.listdir(file.parent) == [file.name]


def test_a_claim_that_another_host_has_long_left_alone_lapses(reruns):
    claim_of_another_host(age=3600)
    assert reruns.run("true").manifest.exit_status == 0
    assert not Path(".samerun/originals").exists()


def test_a_diagnosis_that_has_lost_its_claim_touches_nothing(project, reruns, kernel):
    with reruns.lab("touch", "made") as lab:
        lab.observe("", Plan(CheckPlan()))
        shutil.rmtree(".samerun/originals")
        other = claim.Claim.take(Path(".samerun/originals"))
        other.file.write_text("")
        with pytest.raises(SamerunError, match="suspended"):
            lab.restore()
    assert (Path("made").exists(), other.file.exists()) == (True, True)


def test_rewinding_shows_the_old_files_and_is_undone(project, reruns):
    def contents():
        return {str(path): path.is_file() and path.read_text() for path in Path().glob("[!.]*/**/*")}

    (before := Journal(project / "../before")).folder.mkdir()
    for name in ("work/old/best", "work/last"):
        project.write(name, "old")
    before.save(Change(os.path.abspath("work/last"), Effect.EMPTIED))
    for name in ("old", "old/best", "new", "new/best", "shared", "shared/ours"):
        before.save(Change(os.path.abspath(f"work/{name}"), Effect.REPLACED))
    shutil.rmtree("work/old")
    for name in ("last", "new/best", "shared/ours", "shared/theirs"):
        project.write(f"work/{name}", "new")
    after = reruns.tree("work")
    with reruns.lab(sys.executable, "-c", "open('work/last', 'w').write('rerun')") as lab:
        rewind(before, lab.workspace)
        old = {"old": False, "old/best": "old", "last": "old", "shared": False, "shared/theirs": "new"}
        assert contents() == {f"work/{name}": content for name, content in old.items()}
        lab.trial("", Plan(CheckPlan()))
    assert reruns.tree("work") == after


def test_without_hard_links_a_file_whose_mode_alone_changed_is_never_deleted(project, reruns):
    path = project.write("best.pt", "original")
    with workspace.protecting(project / "../records") as space:
        Journal(space.journal.folder, links=False).save(Change(str(path), Effect.ATTRIBUTES))
        os.replace(shutil.copy2(path, "copy"), path)  # some network file systems change a file's inode number
        path.chmod(0o600)
    assert (path.read_text(), path.stat().st_mode & 0o044) == ("original", 0o044)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_a_renamed_folder_of_another_user_is_renamed_back(reruns, other_disk):
    def work():
        os.chdir(other_disk)
        os.setuid(65534)
        old, new = str(other_disk / "out"), str(other_disk / "out.old")
        with workspace.protecting(other_disk) as space:
            for change in of_rename(old, new):
                space.journal.save(change)
                space.journal.mark(change.path, Mark.BEGUN, "command")
            os.rename(old, new)
        print(*space.notes, end="")

    (other_disk / "out/private").mkdir(0o700, parents=True)
    for name in ("out/weights", "out/private/weights"):
        (other_disk / name).write_text("trained")
    os.chown(other_disk, 65534, 65534)
    before = reruns.tree(other_disk / "out")
    assert apart(work) == ("done", "")
    assert (reruns.tree(other_disk / "out"), os.listdir(other_disk)) == (before, ["out"])


def test_only_the_caches_own_folders_are_left_out_of_the_journal():
    assert is_exempt("/tmp/torchinductor_me/ab/kernel.py")
    assert not is_exempt("/home/me/torchinductor_bench/best.pt")
    assert not is_exempt("/home/me/__pycache__.old/best.pt")
