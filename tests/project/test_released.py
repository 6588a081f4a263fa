"""What a release has stored still opens, compares, reports, resumes and predicts. See tests/released/README.md."""

import json
import re
import shutil

import pytest
import torch
from projects import TESTS
from safetensors.torch import load_file
from texts import one_thread  # noqa: F401

import samerun
from samerun import api
from samerun.api import ckpt, predicting, reporting, training
from samerun.findings import Kind, Verdict
from samerun.record.run import Run
from samerun.report import result_file
from tests.released import make
from tests.released.project import own_model

PROJECT, STORED = TESTS / "released" / "project", TESTS / "released" / "16d6a65"
each_task = pytest.mark.parametrize("task", make.PREDICTION_INPUTS)
# The verdict, the first step at fault, the finding, and words of a figure that is drawn from the records.
DIAGNOSES = {
    "check-identical": (Verdict.IDENTICAL, None, None, "Loss"),
    "check-diverged": (Verdict.DIVERGED, 2, Kind.UNSEEDED_RNG, "Loss"),
    "resume": (Verdict.DIVERGED, 4, Kind.LOST_OPTIMIZER, "resumed at step 4"),
    "watch": (Verdict.NON_FINITE, 3, Kind.NON_FINITE, "first fault, step 3"),
    "align": (Verdict.DIVERGED, 0, Kind.PORT_MISMATCH, "The error is the largest difference"),
}


@pytest.fixture
def project(project, monkeypatch):
    shutil.copytree(PROJECT, project.folder, dirs_exist_ok=True)
    monkeypatch.chdir(project.folder)
    return project


def page(project, *folders):
    reporting.report(folders, project / "page.html")
    return (project / "page.html").read_text("utf-8")


def test_every_record_is_read_to_its_end():
    runs = [Run.load(manifest.parent) for manifest in STORED.rglob("run.json")]
    assert {run.folder.relative_to(STORED).parts[0] for run in runs} == {path.name for path in STORED.iterdir()}
    for run in runs:
        assert len(list(run.steps("main"))) == run.step_count
        assert len(run.events(object)) == len((run.folder / "events.jsonl").read_bytes().splitlines())


def test_records_compare_and_report(project):
    assert api.diff(STORED / "run", STORED / "same-run").verdict is Verdict.IDENTICAL
    other = api.diff(STORED / "run", STORED / "run-faster")
    assert (other.verdict, other.first_step, other.tensors) == (Verdict.DIVERGED, 0, ("weight", "bias"))
    assert "python exact.py against python exact.py --faster" in "".join(other.notes)
    assert "the updated weights are not" in page(project, STORED / "run", STORED / "run-faster")


def test_a_run_of_today_has_the_bits_of_the_same_run_record(project):
    """The script rounds nothing, so this holds on every processor."""
    assert samerun.testing.assert_same_run("python exact.py", STORED / "same-run").steps == 4


@pytest.mark.parametrize("name", DIAGNOSES)
def test_a_diagnosis_opens_and_is_drawn_from_its_records(project, name):
    verdict, step, kind, figure = DIAGNOSES[name]
    diagnosis = result_file.load(STORED / name).diagnosis
    assert (diagnosis.verdict, diagnosis.first_step) == (verdict, step)
    assert [finding.kind for finding in diagnosis.findings] == ([kind] if kind else [])
    html = page(project, STORED / name)
    assert figure in html and "No curves are shown" not in html
    assert all(f"faulty.py:{finding.line}" in html for finding in diagnosis.findings)


def test_a_stopped_trainer_goes_on_to_the_weights_of_the_unbroken_run(project, capsys):
    run = shutil.copytree(STORED / "trainer-stopped", project / "run")
    result = own_model.trainer().fit(run, procs=1, resume=True)
    assert "resuming after step 3" in capsys.readouterr().err
    assert (result.steps, Run.load(run).step_count) == (8, 8)
    expected = load_file(STORED / "trainer-finished" / "model" / "model.safetensors")
    torch.testing.assert_close(dict(result.model.state_dict()), expected, rtol=1e-4, atol=1e-5)


def test_a_trainers_checkpoint_is_described_and_loads_into_a_loop(project):
    assert ckpt.inspect(STORED / "trainer-stopped", json_file=project / "held.json") == 0
    held = json.loads((project / "held.json").read_bytes())
    assert (held["optimizer"], held["step"]) == ("adam", 3)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    assert samerun.load_checkpoint(STORED / "trainer-stopped", model, optimizer).step == 3
    folder = STORED / "trainer-stopped" / "checkpoints" / "step-00000003"
    assert torch.equal(model.weight, load_file(folder / "model.safetensors")["weight"])
    assert torch.equal(
        optimizer.state[model.weight]["exp_avg"], load_file(folder / "optimizer.safetensors")["weight/exp_avg"]
    )


@each_task
def test_a_config_resumes_its_checkpoint_and_the_run_is_reported(project, task, capsys):
    before = json.loads((STORED / task / "result.json").read_bytes())
    assert before["fingerprint"] in page(project, STORED / task)
    run = shutil.copytree(STORED / task, project / "run", ignore=shutil.ignore_patterns("model", "result.json"))
    module, config = training.read_config(project / f"{task}.yaml", [])
    result = samerun.Trainer(**vars(module.prepare(config, print))).fit(run, procs=1, resume=True)
    assert f"resuming after step {before['steps'] - 2}" in capsys.readouterr().err
    assert result.steps == Run.load(run).step_count == before["steps"]
    # Two further steps at the end of the schedule change little, whatever this processor draws and rounds.
    ours, theirs = (load_file(folder / "model" / "model.safetensors") for folder in (run, STORED / task))
    learned = {name: tensor for name, tensor in theirs.items() if "running_" not in name}
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close({name: ours[name] for name in learned}, learned, rtol=0, atol=0.02)


def approximately(value):
    if isinstance(value, dict):
        return {name: approximately(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


@pytest.mark.parametrize("task", [task for task in make.PREDICTION_INPUTS if task != "detect"])
def test_a_text_model_predicts_as_it_did(project, task):
    predicting.predict(STORED / task, project / make.PREDICTION_INPUTS[task], project / "predicted.jsonl")
    texts = ((folder / "predicted.jsonl").read_text("utf-8") for folder in (project, STORED / task))
    ours, theirs = (list(map(json.loads, text.splitlines())) for text in texts)
    assert theirs and ours == approximately(theirs)


def test_a_detector_finds_its_polygons_again_to_a_pixel(project):
    predicting.predict(STORED / "detect", project / "images.txt", project / "predicted.txt")
    texts = ((folder / "predicted.txt").read_text("utf-8") for folder in (project, STORED / "detect"))
    ours, theirs = (
        [int(value) for point in re.findall(r"\[(\d+), (\d+)\]", text) for value in point] for text in texts
    )
    assert theirs and ours == pytest.approx(theirs, abs=1)
