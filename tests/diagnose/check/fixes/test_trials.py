"""Running the edited source, and what counts as a cure."""

import subprocess
import sys

import pytest

from samerun.diagnose.lab.launch import environment_for
from samerun.record.events import SeedUsed, read_events
from samerun.record.plan import SEED_REPORTER, CheckPlan, Plan

MAIN = """\
import inspect, multiprocessing, sys
import part
def show(where):
    print(where, VALUE, part.VALUE, __file__, sys._getframe().f_lineno, inspect.getsource(part).strip(), flush=True)
VALUE = "old"
if __name__ == "__main__":
    show(sys.argv[1:])
    worker = multiprocessing.get_context("spawn").Process(target=show, args=["worker"])
    worker.start()
    worker.join()
    sys.exit(3)
"""


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"]], ids=" ".join)
def test_an_edited_run_does_what_the_patched_files_would(project, tmp_path, start):
    edited = {"train.py": "\n" + MAIN.replace("old", "new"), "part.py": "VALUE = 'new'\n"}
    project.write("train.py", MAIN)
    project.write("part.py", "VALUE = 'old'\n")
    (tmp_path / "record").mkdir()
    for name, text in edited.items():
        (tmp_path / f"copy-of-{name}").write_text(text.replace('"new"', f'{SEED_REPORTER}("new")'))
    plan = Plan(
        CheckPlan(edited={str((project / name).resolve()): str(tmp_path / f"copy-of-{name}") for name in edited})
    )
    (plan_file := tmp_path / "record" / "plan.json").write_text(plan.to_json())
    environment = environment_for(plan, plan_file)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command, before = [sys.executable, *start, "-x"], project.files()
    tried = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True)
    assert project.files() == before
    assert not list(project.folder.rglob("*.pyc"))
    assert [each.value for each in read_events(plan_file.parent) if isinstance(each, SeedUsed)] == ["'new'"] * 2
    for name, text in edited.items():
        (project / name).write_text(text)
    patched = project.call(*command)
    assert (tried.returncode, tried.stdout, tried.stderr) == (3, patched.stdout, "")
    assert patched.stdout.count("new new") == 2


@pytest.mark.slow
@pytest.mark.ci
def test_the_patch_cures_causes_in_two_files(project):
    project.write("data.py", "def values():\n    return [len(word) for word in {'a', 'bb', 'ccc', 'dddd', 'eeeee'}]\n")
    project.script("""
        import random, data, tiny
        tiny.train([value + random.random() for value in data.values()])
    """)
    before = project.files()
    result = project.check("--patch", "../fix.diff")
    assert project.files() == before
    assert [each["fix_verified"] for each in result["findings"]] == [True, True], result["text"]
    assert result["text"].index("hash order") < result["text"].index("try the fix")
    assert "+random.seed(1234)" in result["text"]
    assert "+random.seed(1234)" in (project / result["folder"] / "report.html").read_text()
    assert project.call("patch", "-p1", "-i", result["patch"]).returncode == 0
    outputs = {project.call("python", "train.py").stdout for _ in range(3)}
    assert [output[:5] for output in outputs] == ["final"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_seed_that_every_worker_would_get_is_no_cure(project):
    project.script("""
        import multiprocessing, random
        noise = random.random()
        def work(results):
            results.put(noise)
        if __name__ == "__main__":
            import tiny
            context = multiprocessing.get_context("spawn")
            results, values = context.SimpleQueue(), []
            for _ in range(2):
                context.Process(target=work, args=[results]).start()
                values.append(results.get())
            tiny.train(values)
    """)
    result = project.check("--patch", "fix.diff")
    (finding,) = result["findings"]
    assert (finding["confirmed"], finding["fix_verified"], finding["diff"], result["patch"]) == (
        True,
        False,
        None,
        None,
    )
    assert "the same seed was used 3 times" in finding["fix_evidence"]
    assert not (project / "fix.diff").exists()


@pytest.mark.slow
def test_an_edit_that_leaves_a_coin_is_no_cure(project):
    """With the first set sorted, two plain runs would agree half of the time."""
    project.script("""
        import tiny
        values = [len(word) for word in {"a", "bb", "ccc", "dddd", "eeeee", "ffffff"}]
        values += [len(word) for word in {"x", "yy"}]
        tiny.train(values)
    """)
    (finding,) = project.check("--patch", "fix.diff")["findings"]
    assert (finding["fix_verified"], finding["diff"].count("sorted(")) == (True, 2)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (("--patch", "train.py"), "would overwrite"),
        (("--patch", "missing/fix.diff"), "cannot be written"),
        (("--patch", "fix.diff", "--resume-with", "python train.py"), "does not apply"),
    ],
)
def test_a_patch_that_cannot_be_written_is_refused_before_any_run(project, options, reason):
    project.write("train.py", "print(1)")
    result = project.check(*options)
    assert (result["status"], result["runs"]) == (2, 0)
    assert reason in result["summary"]
