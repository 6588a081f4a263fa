"""Experiments that start as forks of a preloader, against fresh processes under the same plans."""

import contextlib
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from samerun.callsite import Site
from samerun.diagnose.check.experiments import ALL_RELEASED, BASELINE, Experiment, Experiments
from samerun.diagnose.compare import compare
from samerun.diagnose.lab import folders
from samerun.diagnose.lab.reruns import ExperimentError, open_lab
from samerun.record.events import Problem, read_events
from samerun.record.plan import CheckPlan, Source, Suspect

DRAWS_EVERYWHERE = """
    import os
    os.environ["SET_EARLY"] = "3"
    import random, tempfile, time
    import numpy as np
    import library, tiny
    name = sum(map(ord, next(tempfile._get_candidate_names())))
    with open("log.txt", "a") as log:
        log.write("trained")
    values = [library.SETTING, library.OWN.random(), random.random(), np.random.rand(), hash("text") % 997, name]
    tiny.train([*values, time.time(), random.Random().random(), os.path.getsize("log.txt")])
    """
LIBRARY = """
    import os, random, tempfile
    SETTING, OWN = float(os.environ["SET_EARLY"]), random.Random()
    os.rmdir(tempfile.mkdtemp())
    """


@pytest.fixture
def experiments(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("PYTHONPATH", str(project / "site-packages"))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    silent = SimpleNamespace(begin=lambda *_: None, advance=lambda _: None)

    @contextlib.contextmanager
    def opened(*command):
        records = folders.new_folder("check", None)
        with open_lab(command or [sys.executable, "train.py"], records, silent, 120) as lab:
            yield Experiments(lab, None)
        if any("could not see every change" in note for note in lab.workspace.notes):
            pytest.skip("the kernel does not report changes to files")

    return opened


def forked_and_fresh(experiments, experiment):
    forked, fresh = (experiments.run("", replace(experiment, is_fresh=is_fresh)) for is_fresh in (False, True))
    assert not experiments.is_fork(fresh)
    assert compare(forked, fresh).difference is None
    return forked


def untrained(experiments):
    """The run of a script that takes no step. Returns what it printed, and why the preloader gave up."""
    run = experiments.lab.trial("", experiments._plan(BASELINE, None))
    events = read_events(run.folder.with_name("preloader-1"))
    assert not experiments.is_fork(run)
    return run.output.strip(), [event.message for event in events if isinstance(event, Problem)]


def test_forks_give_the_bits_of_fresh_processes_and_leave_nothing_behind(project, experiments):
    project.script(DRAWS_EVERYWHERE)
    project.write("site-packages/library.py", LIBRARY)
    before, processes = project.files(), psutil.Process().children(recursive=True)
    with experiments() as running:
        baseline = running.run("", BASELINE)
        released = forked_and_fresh(running, Experiment((Suspect(Source.NUMPY_RNG),)))
        started = set(psutil.Process().children(recursive=True)) - set(processes)
    assert running.share_preloader(baseline, released)
    assert compare(baseline, released).difference.step == 3
    assert len(started) == 2
    assert not any(process.is_running() for process in started)
    assert project.files() == before
    assert not list(baseline.folder.parent.glob("preloader*"))


@pytest.mark.slow
@pytest.mark.ci
def test_what_imports_have_used_is_never_taken_from_another_plan(project, experiments):
    script = project.script(DRAWS_EVERYWHERE)
    project.write("site-packages/library.py", LIBRARY)
    copies = {}
    for name, old, new in [("late", "time.time()", "5.5"), ("early", '"3"', '"4"')]:
        copy = project.write(f"{name}.py", script.read_text().replace(old, new))
        copies[name] = Experiment(tracing=CheckPlan(edited={str(script): str(copy)}))
    at_import = Suspect(Source.ENTROPY, Site(str(script), 5))
    with experiments() as running:
        baseline = forked_and_fresh(running, BASELINE)
        for experiment, is_fork, step in [
            (Experiment((at_import,)), False, 1),
            (Experiment((Suspect(Source.HASH),)), True, 4),
            (copies["late"], True, 6),
            (copies["early"], False, 0),
        ]:
            run = running.run("", experiment)
            assert (running.is_fork(run), compare(baseline, run).difference.step) == (is_fork, step)
        without_clock = tuple(each for each in ALL_RELEASED.released if each.source is not Source.CLOCK)
        assert running.is_fork(forked_and_fresh(running, Experiment(without_clock)))


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import threading, time\nthreading.Thread(target=time.sleep, args=(99,), daemon=True).start()", "holds"),
        ("import subprocess\nCHILD = subprocess.Popen(['sleep', '99'])", "holds"),
        ("FILE = open(__file__)", "holds"),
        ("import mmap\nMEMORY = mmap.mmap(-1, 4096)", "holds"),
        ("import plugin", "user's own code"),
        ("import os\nos.environ['SET_EARLY'] = '2'", "changed a variable"),
        ("import tempfile\ntempfile.mkdtemp()", "no framework"),
    ],
)
def test_a_preloader_gives_up_where_a_fork_would_differ(project, experiments, tmp_path, library, reason):
    project.write("site-packages/library.py", library)
    project.write("plugin.py", "")
    project.write("train.py", "import os\nos.environ['SET_EARLY'] = '1'\nimport library\nprint('ran')")
    with experiments() as running:
        printed, problems = untrained(running)
    assert printed == "ran"
    assert reason in problems[0]
    assert not os.listdir(tmp_path / "temporary")


def test_a_preloader_is_ended_before_it_changes_a_file(project, experiments):
    project.write("site-packages/library.py", "with open('log.txt', 'a') as log:\n    log.write('imported')")
    project.write("train.py", "import library\nprint(open('log.txt').read())")
    with experiments() as running:
        assert untrained(running) == ("imported", [])
    assert not (project / "log.txt").exists()


@pytest.mark.parametrize("words", [["sh", "-c", "{} train.py"], ["{}", "-I", "train.py"], ["{}", "-c", "import train"]])
def test_other_commands_get_no_preloader(project, experiments, words):
    with experiments(*(word.format(sys.executable) for word in words)) as running:
        assert running.lab.preloaders.for_plan(running._plan(BASELINE, None)) is None


@pytest.mark.slow
@pytest.mark.ci
def test_a_variable_for_the_compiler_acts_although_it_is_set_after_the_imports(project, experiments):
    script = """
        import os
        import torch
        model = torch.nn.Linear(2, 1)
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        print(torch._dynamo.config.verbose)
        model(torch.ones(2)).backward()
        optimizer.step()
        """
    project.write("train.py", script)
    with experiments() as running:
        run = running.run("", BASELINE)
    assert (run.output.strip(), running.is_fork(run), len(running.lab.forked_from)) == ("True", False, 1)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("ending", ["raise SystemExit(3)", "raise ValueError"])
def test_a_fork_that_fails_at_its_last_line_has_failed(project, experiments, ending):
    project.script(f"import tiny\ntiny.train()\n{ending}")
    with experiments() as running, pytest.raises(ExperimentError):
        running.run("", BASELINE)
    assert (running.lab.runs, len(running.lab.forked_from)) == (2, 1)


@pytest.mark.slow
def test_a_seed_that_a_library_takes_from_the_clock_at_import_is_not_blamed_on_hashing(project):
    project.write("site-packages/library.py", "import time\nSEED = time.time_ns() % 1_000_003")
    project.environment["PYTHONPATH"] = str(project / "site-packages")
    project.script("import library, tiny\ntiny.train([library.SEED])")
    result = project.check()
    assert [(each["kind"], each["confirmed"]) for each in result["findings"]] == [("clock", True)]
    assert "pin everything in a fresh process" in result["text"]
