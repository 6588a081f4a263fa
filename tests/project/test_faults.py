"""Every kind of write, under kills, full disks and read-only folders. And odd paths in an odd locale."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy
import pytest
import texts
import torch
import toys
from records import record
from strikes import KINDS, apart, on_a_disk, struck
from trainings import saved

from samerun import api
from samerun.api import ckpt, reporting
from samerun.checkpoints import own
from samerun.checkpoints.convert import Hints
from samerun.data import outputs
from samerun.diagnose.lab import folders
from samerun.diagnose.lab.files import workspace
from samerun.diagnose.lab.launch import Launch
from samerun.errors import RecordError
from samerun.record import drafts
from samerun.record.file_changes import Effect
from samerun.record.plan import Plan, RunPlan
from samerun.record.run import Ending, Run
from samerun.tasks import cache

each_kind = pytest.mark.parametrize("kind", KINDS)


def mostly_slow(name, values, *quick):
    marked = [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
    return pytest.mark.parametrize(name, marked)


def some_or_all(every):
    return mostly_slow("every", (every, 1), every)


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    record(project / "甲 run", [1.0, 2.0])
    own.write_arrays(project / "权重 1.safetensors", {"a.weight": numpy.ones((3, 2)), "a.bias": numpy.ones(3)}, "torch")
    return project


def empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def predictions(path):
    with outputs.writing(path, ["text"]) as write:
        for number in range(20):
            write({"text": f"第 {number} 行"})


def convert(path):
    return ckpt.convert(Path("权重 1.safetensors"), path, Hints(), force=True)


WRITERS = {
    "page.html": lambda path: reporting.command([Path("甲 run")], path),
    "diff.json": lambda path: api.diff(Path("甲 run"), Path("甲 run"), json_file=path).exit_status,
    "inspect.json": lambda path: ckpt.inspect(Path("权重 1.safetensors"), json_file=path),
    "predicted.csv": predictions,
    **dict.fromkeys(("new.pt", "new.pdparams", "new.safetensors"), convert),
}


@mostly_slow("name", WRITERS, "diff.json", "predicted.csv", "new.safetensors")
def test_a_result_is_the_old_one_or_the_new_one(project, name):
    path = Path("结 果", name)
    path.parent.mkdir()
    WRITERS[name](path)
    size, old = path.stat().st_size, '{"format": 1, "verdict": "finite"}'  # --json replaces only a result
    for kind in KINDS:
        work, before = functools.partial(WRITERS[name], path), functools.partial(path.write_text, old)
        for ending in struck(work, kind, before=before):
            assert path.stat().st_size in {"failed": [len(old)], "done": [size], "killed": [len(old), size]}[ending]
            assert ending == "killed" or os.listdir(path.parent) == [name]
    assert os.listdir(path.parent) == [name], "the next writer removes what a killed one left"


def test_two_writers_of_one_file_keep_apart_and_its_mode_and_links_stay(project):
    project.write("real", "old").chmod(0o600)
    (link := project / "link").symlink_to("real")
    with drafts.replacing(link) as first:
        first.write_text("first")
        drafts.write_text(link, "second")
        assert link.read_text() == "second"
    assert (link.is_symlink(), link.read_text(), link.stat().st_mode & 0o777) == (True, "first", 0o600)


def test_json_can_go_to_a_pipe_and_a_full_log_costs_no_verdict(project):
    done = project.call("samerun", "ckpt", "inspect", "权重 1.safetensors", "--json", "/dev/stderr")
    assert json.loads(done.stderr)["tensors"] == 2
    with open("/dev/full", "w") as full:
        done = project.call("samerun", "diff", "甲 run", "甲 run", "--json", "out.json", stdout=full)
    assert (done.returncode, json.loads(Path("out.json").read_text())["verdict"]) == (0, "identical")
    assert done.stderr == "samerun: the output is lost (No space left on device).\n"


@mostly_slow("kind", KINDS, "kill")
def test_a_struck_record_never_passes_for_a_finished_one(project, kind):
    def work():
        return 2 * (Launch(["false"], project / "r", Plan(RunPlan()), {}).in_foreground().ending is Ending.FINISHED)

    for _ in struck(work, kind, before=lambda: empty(project / "r")):
        try:
            assert Run.load(project / "r").ending in (Ending.UNFINISHED, Ending.FAILED, Ending.BROKEN)
        except RecordError as error:
            assert "it has no run.json" in str(error)


def diagnosis():
    """As a check does: a run that changes files, and an experiment that starts from what it left."""
    changes = [
        ("模型.pt", Effect.EMPTIED, lambda path: path.write_text("overwritten by an experiment")),
        ("old/1.pt", Effect.REMOVED, Path.unlink),
        ("old", Effect.REMOVED, Path.rmdir),
        ("link", Effect.REMOVED, Path.unlink),
        ("new", Effect.CREATED, Path.mkdir),
        ("new/2.pt", Effect.OPENED, lambda path: path.write_text("made by an experiment")),
    ]
    with workspace.protecting(folders.new_folder("check", None)) as space:
        for name, effect, change in changes:
            with space.changing(os.path.abspath(name), effect):
                change(Path(name))
        space.lay(space.restore(keep=True))


@pytest.fixture
def users_files(project):
    """Lays them out anew, and gives a function that does so."""

    def lay():
        empty(project.folder)
        os.chdir(project.folder)
        for name in ("模型.pt", "old/1.pt"):
            os.utime(project.write(name, f"{name} is precious. " * 5), (1, 1))
        os.symlink("模型.pt", "link")

    lay()
    return lay


@each_kind
@some_or_all(19)
def test_the_users_files_come_back_after_a_struck_check(project, users_files, kind, every):
    before = project.files()
    for _ in struck(diagnosis, kind, before=users_files, every=every):
        workspace.recover()
        assert project.files() == before


@each_kind
@some_or_all(19)
def test_they_come_back_after_a_struck_recovery_too(project, users_files, kind, every):
    def killed_check():
        users_files()
        apart(lambda: setattr(workspace.Workspace, "restore", lambda *_, **__: os._exit(1)) or diagnosis())

    before = project.files()
    for _ in struck(lambda: print(*workspace.recover()), kind, before=killed_check, every=every):
        workspace.recover()
        assert project.files() == before


@mostly_slow("kind", KINDS, "torn")
def test_a_struck_token_cache_is_made_again(token_cache, kind):
    def rows():
        made = cache.cached("key", {"ids": "<i4"}, lambda notes: [{"ids": [range(30), [7]]}], print)
        assert [each.tolist() for each in made.each("ids")] == [list(range(30)), [7]]

    for _ in struck(rows, kind, before=lambda: empty(token_cache)):
        rows()
        assert sorted(path.name for path in token_cache.glob("tokens/*/*")) == ["lock", "rows"]


def train(out):
    settings = {"steps": 3, "batch_size": 4, "save_every": 1, "keep": 1, "eval_every": 2}
    fields = {"model": lambda: torch.nn.Linear(6, 1), "loss": lambda model, batch: model(batch[0]).square().mean()}
    points = toys.Points(4)
    toys.trainer(train=settings, data=points, valid=points, **fields).fit(out, procs=1, resume=True)


@each_kind
@some_or_all(37)
def test_struck_training_resumes_to_the_same_files(project, kind, every):
    def names(folder):
        paths = (str(path.relative_to(folder)) for path in folder.rglob("*"))
        return {path for path in paths if not re.search("tfevents|/step-00000002", path)}  # pruned by the next save

    whole, out = project / "whole", project / "训练 1"
    train(whole)
    for _ in struck(lambda: train(out), kind, before=lambda: empty(out), every=every):
        train(out)
        assert (saved(out), names(out)) == (saved(whole), names(whole))
        assert api.diff(out, whole).verdict.value == "identical"


@pytest.mark.parametrize(("options", "words"), [("ro", "Read-only file system"), ("nr_inodes=1", "No space left")])
def test_a_folder_that_takes_no_file_is_named(project, options, words):
    disk, command = Path("磁 盘"), ["python", "train.py"]
    works = [functools.partial(write, disk / name) for name, write in WRITERS.items()]
    works += [lambda: train(disk), lambda: api.run(command, out=disk), lambda: api.check(command, out=disk).exit_status]
    for work in works:
        ending, said = on_a_disk(disk, options, work)
        assert (ending, words in said, "磁 盘" in said, "samerun-draft" in said) == ("failed", True, True, False), said


@pytest.mark.parametrize("used_before", [False, True])
def test_a_check_works_in_a_read_only_folder(project, used_before):
    def work():
        os.chdir(project / "disk")
        if used_before:
            folders.home()
        subprocess.check_call(["mount", "-o", "remount,ro", project / "disk"])
        api.check(["false"], out=project / "records")

    assert "the command exited with status 1" in on_a_disk(project / "disk", "size=1m", work)[1]


@pytest.mark.slow
def test_training_on_a_disk_that_fills_up_goes_on_once_there_is_room(project):
    def work():
        with pytest.raises(OSError, match="No space left"):
            train(disk)
        subprocess.check_call(["mount", "-o", "remount,size=1m", disk])
        train(disk)
        assert saved(disk) == saved(project / "whole")

    disk = project / "disk"
    train(project / "whole")
    for kilobytes in range(4, 40, 4):
        assert on_a_disk(disk, f"size={kilobytes}k", work)[0] == "done"


@pytest.mark.slow
def test_the_users_files_come_back_on_a_disk_that_fills_up(project, users_files):
    def work():
        shutil.copytree(template, project.folder, symlinks=True, dirs_exist_ok=True)
        os.chdir(project.folder)
        ending, said = apart(diagnosis)
        assert ending == "done" or "disk is full" in said
        if "not yet put back" in said:
            subprocess.check_call(["mount", "-o", "remount,size=1m,nr_inodes=999", project.folder])
            workspace.recover()
        assert project.files() == before
        print(ending)

    before, template = project.files(), shutil.copytree(project.folder, project / "../template", symlinks=True)
    sizes = [*(f"size={size}k" for size in range(12, 120, 4)), *(f"nr_inodes={count}" for count in range(6, 50))]
    assert {on_a_disk(project.folder, size, work) for size in sizes} == {("done", "failed\n"), ("done", "done\n")}


@pytest.fixture
def ascii_locale(project):
    """Then Python takes file names and the terminal to be ASCII."""
    project.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def samerun(*words, status=0):
        done = project.call("samerun", *words, encoding="utf-8")
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
        return done.stdout + done.stderr

    return samerun


def test_results_in_an_ascii_locale(project, ascii_locale):
    assert "权重 1.safetensors" in ascii_locale("ckpt", "inspect", "权重 1.safetensors", "--json", "结果.json")
    assert json.loads(Path("结果.json").read_bytes())["path"] == "权重 1.safetensors"


@pytest.mark.slow
def test_diagnoses_in_an_ascii_locale(project, ascii_locale):
    project.write("训练 脚本.py", """
        import random, sys, torch
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({"编码器": torch.nn.Linear(2, 1)})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model["编码器"](torch.ones(2) * random.random()).sum().backward()  # 没有种子
        optimizer.step()
        torch.save(model.state_dict(), sys.argv[1])
    """)  # fmt: skip
    project.write("模型.pt", "precious")
    before, script = project.files(), ("--", "python", "训练 脚本.py", "模型.pt")
    assert "训练 脚本.py:5" in ascii_locale("check", "--out", "../检查", *script, status=1)
    assert project.files() == before
    plain = ("env", "PYTHONUTF8=1", "samerun", "check", "--out", "../混合", "--", "env", "PYTHONUTF8=0", *script[1:])
    assert project.call(*plain).returncode == 1, "samerun and the script spell the paths differently"
    assert project.files() == before
    ascii_locale("watch", *script)
    ascii_locale("run", "--pin", "--out", "乙", *script)
    ascii_locale("diff", "乙", "乙")
    ascii_locale("report", "../检查", "乙", "--html", "页 面.html")
    assert "训练 脚本.py" in Path("页 面.html").read_text("utf-8")
    for suffix in ("safetensors", "pdparams"):
        ascii_locale("ckpt", "convert", "模型.pt", f"转换.{suffix}", "--rename", "编码器=网络")
        assert "网络.weight" in ascii_locale("ckpt", "inspect", f"转换.{suffix}", "--tensors")


@pytest.mark.slow
def test_training_in_an_ascii_locale(project, ascii_locale):
    texts.write_bert(project / "模型 bert")
    rows = [(text, "好坏"[at % 2]) for at, text in enumerate(texts.sentences(8))]
    project.write("数据 1.csv", texts.csv_text(("文本", "标签"), *rows))
    data = {"train": "数据 1.csv", "text": "文本", "label": "标签", "max_length": 32}
    texts.write_config(project, task="classify", model="模型 bert", pretrained=False, data=data, train={"steps": 2})
    ascii_locale("train", "config.yaml", "--out", "输出 1", "--set", "data.valid=数据 1.csv")
    ascii_locale("predict", "输出 1", "数据 1.csv", "--text", "文本", "--out", "预测.jsonl")
    assert len(Path("预测.jsonl").read_bytes().splitlines()) == 8
