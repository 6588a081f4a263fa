"""What `--json` may replace, and that no record of `run` is pruned."""

import json
import os

import numpy
import pytest
from records import record
from safetensors.numpy import save_file

from samerun.api import ckpt, diagnosing
from samerun.diagnose import verdicts
from samerun.diagnose.lab import folders

STARTS = "touch started"
COMMANDS = {
    "check": lambda path: diagnosing.check(STARTS.split(), json_file=path).exit_status,
    "watch": lambda path: diagnosing.watch(STARTS.split(), json_file=path).exit_status,
    "align": lambda path: diagnosing.align(STARTS, STARTS, json_file=path).exit_status,
    "diff": lambda path: diagnosing.diff(path.parent / "run", path.parent / "run", json_file=path).exit_status,
    "ckpt inspect": lambda path: ckpt.inspect(path.parent / "w.safetensors", json_file=path),
    "ckpt diff": lambda path: ckpt.diff(path.parent / "w.safetensors", path.parent / "w.safetensors", json_file=path),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "run", [1.0])
    save_file({"w": numpy.ones(2)}, tmp_path / "w.safetensors")
    return tmp_path / "out.json"


@pytest.mark.parametrize("command", COMMANDS)
def test_another_file_is_refused_before_any_work(path, capsys, command):
    theirs = (b"import torch", b"\xff\x00", b"[1]", b'{"format": 1, "steps": 5}', b'{"format": 1, "verdict": "guilty"}')
    for content in theirs:
        path.write_bytes(content)
        assert COMMANDS[command](path) == 2
        assert "no result of samerun's" in "".join(capsys.readouterr())
        assert path.read_bytes() == content
    assert sorted(os.listdir()) == ["out.json", "run", "w.safetensors"]


def test_an_empty_file_and_each_kind_of_result_are_replaced(path):
    path.touch()
    assert ckpt.inspect(path.parent / "missing", json_file=path) == 2
    for command, field in (("diff", "findings"), ("ckpt inspect", "role"), ("ckpt diff", "differences")) * 2:
        assert COMMANDS[command](path) == 0
        assert field in json.loads(path.read_text())


def test_a_file_that_the_training_wrote_meanwhile_stays(path, capsys):
    def diagnose():
        path.write_text('{"accuracy": 0.9}')
        return verdicts.inconclusive("it ran.")

    diagnosing.conclude(diagnose, path)
    assert path.read_text() == '{"accuracy": 0.9}' and "was not written" in capsys.readouterr().err


def test_a_log_behind_standard_output_keeps_its_lines(path, project):
    path.write_text("earlier\n")
    with path.open("a") as log:
        done = project.call("samerun", "diff", "../run", "../run", "--json", "/dev/stdout", stdout=log)
    text = path.read_text()
    assert (done.returncode, json.loads(text[text.index("{") :])["verdict"]) == (0, "identical")
    assert text.startswith("earlier\n")


def test_no_record_of_run_is_pruned(path):
    old = [record(folders.home() / f"run-20200101-0000{index:02}", [1.0]) for index in range(60)]
    for command in ("run", "check", "watch", "align"):
        folders.new_folder(command, None)
    assert all((folder / "run.json").is_file() for folder in old)
