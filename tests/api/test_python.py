"""`samerun.check` and its kin, the assertions, and the pytest plugin."""

import concurrent.futures
import dataclasses
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from projects import SCRIPTS

import samerun
from samerun.testing import assert_repeatable, assert_resumes, assert_same_run

TELLS = """
    import json, os, sys
    print("saw", json.dumps([sys.prefix, sys.argv[1:], os.environ.get("RATE"), os.environ.get("HOME")]))
"""
HANGS = """
    import os, pathlib, sys, time
    pathlib.Path("best.txt").write_text("overwritten")
    os.mkdir(sys.argv[1] + f"/{os.getpid()}")
    time.sleep(120)
"""


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("python 'my train.py' --tag 'a b'", ["--tag", "a b"]),
        pytest.param("true && python my*.py $RATE", ["0.1"], marks=pytest.mark.slow),
        pytest.param("my train.py", [], marks=pytest.mark.slow),
        ("'my train.py' $RATE", ["0.1"]),
        (["my train.py", "--lr", 0.5, Path("数据"), "$RATE"], ["--lr", "0.5", "数据", "$RATE"]),
    ],
)
def test_a_command_runs_as_given_in_this_python_without_activation(project, monkeypatch, command, arguments):
    project.write("my train.py", TELLS)
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    found = samerun.check(command, cwd=project.folder, env={"RATE": 0.1, "HOME": None})
    assert isinstance(found, samerun.Diagnosis) and found.verdict == "inconclusive"
    assert json.loads(found.summary.partition("saw ")[2]) == [sys.prefix, arguments, "0.1", None]
    assert Path(found.folder, "run-1", "run.json").is_file()


def test_a_module_in_the_users_folder_does_not_hide_a_library(project):
    project.write("pickle.py", "raise SystemExit(7)")
    assert "did not start" in samerun.check("true", cwd=project.folder).summary


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"command": ""}, "command is empty"),
        ({"command": []}, "command is empty"),
        ({"command": "python 'train.py"}, "quote"),
        ({"command": print}, "must be a string"),
        ({"command": ["python", None]}, "something else"),
        ({"resume_with": " "}, "resume_with is empty"),
        ({"steps": 0}, "steps is 0"),
        ({"runs": 1}, "at least 2"),
        ({"timeout": -1}, "timeout is -1"),
        ({"cwd": "no such place"}, "no folder"),
    ],
)
def test_a_wrong_argument_raises(options, words):
    with pytest.raises(samerun.SamerunError, match=words):
        samerun.check(**{"command": "true", **options})


def test_threads_take_turns_in_a_folder_and_no_conclusion_never_passes(project):
    project.write("train.py", "import time; time.sleep(0.5); raise ValueError('out of rows')")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        calls = [pool.submit(each, "train.py", cwd=project.folder) for each in (assert_repeatable, assert_resumes)]
    for call in calls:
        with pytest.raises(AssertionError, match=r"(?s)inconclusive.*out of rows"):
            call.result()


def until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_when_the_caller_is_stopped_the_run_ends_and_the_files_come_back(project, tmp_path, number):
    project.write("train.py", HANGS)
    project.write("best.txt", "precious")
    (mailbox := tmp_path / ".cache").mkdir()
    code = "import samerun, signal, sys; signal.signal(2, signal.default_int_handler); samerun.check(sys.argv[1:])"
    project.environment["TMPDIR"] = str(tmp_path)
    caller = project.start(sys.executable, "-c", code, "train.py", str(mailbox))
    until(lambda: os.listdir(mailbox))
    (pid,) = os.listdir(mailbox)
    caller.send_signal(number)
    output, errors = caller.communicate(timeout=100)
    assert "interrupted" in output and ("KeyboardInterrupt" in errors) == (number == signal.SIGINT)
    assert (project / "best.txt").read_text() == "precious"
    assert not Path("/proc", pid).exists()


@pytest.mark.slow
def test_watch_shows_the_training_where_a_notebook_would(project, capsys):
    project.script("import tiny\nprint('第一轮')\ntiny.train()")
    found = samerun.watch(project / "train.py", cwd=project.folder, json_file=str(project / "result.json"))
    assert (found.verdict, found.steps) == (samerun.Verdict.FINITE, 4)
    assert found.summary == json.loads((project / "result.json").read_text())["summary"]
    assert "第一轮" in capsys.readouterr().out
    assert "<svg" in found._repr_html_()


@pytest.mark.slow
def test_align_gives_the_fields_of_its_json(project):
    project.script("import tiny\ntiny.train()")
    project.write("my port.py", (project / "tiny.py").read_text().replace("SGD(0.01", "SGD(0.02") + "train()")
    found = samerun.align("train.py", ["my port.py"], steps=3, cwd=project.folder, json_file=project / "result.json")
    (finding,) = found.findings
    assert (found.exit_status, finding.kind, finding.file) == (1, samerun.Kind.PORT_MISMATCH, "my port.py")
    assert finding.stage is samerun.Stage.UPDATE and "SGD(0.02" in finding.code
    written = json.loads((project / "result.json").read_text())
    assert json.loads(json.dumps(dataclasses.asdict(found))) | {"format": 1, "folder": written["folder"]} == written


@pytest.mark.slow
def test_the_finding_is_the_failure_message(project):
    project.script("import random, tiny\nvalues = [random.random()]\ntiny.train(values)")
    with pytest.raises(AssertionError, match=r"(?s)unseeded generator.*train.py:2 .*fix: call `random.seed"):
        assert_repeatable("python train.py", cwd=project.folder)
    project.script("import tiny\ntiny.train()")
    assert assert_repeatable("python train.py", cwd=project.folder, runs=3).runs == 3


@pytest.mark.slow
def test_lost_state_is_the_failure_message(project):
    project.adopt(SCRIPTS / "resume" / "paddle_steps.py")
    commands = "train.py", ["train.py", "--resume"]
    assert assert_resumes(*commands, cwd=project.folder).verdict == "identical"
    with pytest.raises(AssertionError, match="lost optimizer"):
        assert_resumes(*commands, cwd=project.folder, env={"FAULTS": "optimizer"})


def test_the_plugin_imports_nothing_until_it_is_used(project):
    project.write("test_other.py", "import sys\ndef test_it(): print(*(n for n in sys.modules if 'samerun' in n))")
    # As under `samerun run -- pytest`, where the package is imported before pytest is.
    done = project.call(sys.executable, "-c", "import samerun, pytest; pytest.main(['-qs', '-Werror'])")
    loaded = done.stdout.splitlines()[0].split()
    assert loaded == ["samerun", "samerun.integrations", "samerun.integrations.pytest_plugin"], done.stderr
    assert "1 passed" in done.stdout


@pytest.mark.slow
@pytest.mark.ci
def test_the_fixture_compares_with_a_record_that_the_flag_stores(project):
    def run_pytest(*options):
        done = project.call(sys.executable, "-m", "pytest", "-q", "--show-capture=no", *options)
        return done.returncode, done.stdout

    script = "import tiny\ntiny.train([1, 2, {}, 4])\nopen('model.txt', 'w').close()"
    project.script(script.format(3))
    test = """
        import pytest
        @pytest.mark.parametrize("config", ["../a.yaml"])
        def test_bits(same_run, config):
            same_run(["train.py", config], steps="all")
    """
    project.write("tests/test_train.py", test)
    status, text = run_pytest()
    assert status == 1 and "no record" in text and "--samerun-update" in text
    assert run_pytest("--samerun-update")[0] == 0
    (record,) = (project / "tests/records/test_train").iterdir()
    stored = {path: path.read_bytes() for path in record.iterdir()}
    project.script(script.format(3.5))
    status, text = run_pytest()
    assert status == 1 and "diverged at step 2: the batch differs" in text and "--samerun-update" in text
    assert stored == {path: path.read_bytes() for path in record.iterdir()}
    assert not (project / "model.txt").exists()


def test_only_a_record_is_ever_replaced(project):
    project.write("notes/mine.txt", "precious")
    with pytest.raises(samerun.SamerunError, match="overwrites nothing else"):
        assert_same_run("true", project / "notes", update=True, cwd=project.folder)
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_same_run("true", project / "new", update=True, cwd=project.folder)
    assert (project / "notes/mine.txt").exists() and not (project / "new").exists()


@pytest.mark.slow
def test_a_record_is_kept_until_it_no_longer_holds(project):
    def same(**options):
        return assert_same_run("train.py", project / "record", cwd=project.folder, **options)

    project.script("import tiny\ntiny.train(steps=6)")
    same(update=True, steps=3)
    with pytest.raises(AssertionError, match="holds 3 steps, and this run took 6"):
        same()
    same(update=True)
    assert same().steps == 6
    stored = (project / "record/run.json").read_text()
    same(update=True)
    project.script("import random, tiny\ntiny.train([random.random()])")
    with pytest.raises(AssertionError, match="unseeded generator"):
        same(update=True)
    assert (project / "record/run.json").read_text() == stored
    project.script("import tiny\ntiny.train(steps=5)")
    with pytest.raises(AssertionError, match="one run ends here"):
        same()


def test_a_misspelt_option_is_refused():
    for call in (samerun.check, samerun.watch, assert_repeatable):
        with pytest.raises(TypeError, match="'cdw'"):
            call("train.py", cdw=".")
