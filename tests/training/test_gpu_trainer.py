"""The trainer's guarantees on a CUDA device, for every task."""

import json
import shutil
import signal
import time

import pytest
import texts
from paddleocr_project import TINY, lay_images
from projects import ROOT

pytestmark = pytest.mark.gpu

EXAMPLES = ROOT / "examples"
ENCODER = {"model": "bert", "pretrained": False}
TEXTS, PAIRS = (
    {"train": "rows.csv", "valid": "rows.csv", "max_length": 32, "text": text} for text in ("a", ["a", "b"])
)
TAGS = {"train": str(EXAMPLES / "tag-train.conll"), "valid": str(EXAMPLES / "tag-dev.conll")}
# The task, then what tells two cases of it apart.
CONFIGS = {
    "mlm": ENCODER | {"data": TEXTS},
    "mlm-bf16": ENCODER | {"data": TEXTS, "train": {"precision": "bf16"}},
    "mlm-nezha": ENCODER | {"data": TEXTS, "architecture": {"model_type": "nezha"}},
    "pair": ENCODER | {"data": PAIRS | {"label": "kept"}, "objective": "cosent"},
    "simcse": ENCODER | {"data": {"train": "rows.csv", "text": "a", "max_length": 32}},
    "classify": ENCODER | {"data": PAIRS | {"label": "kept"}, "class_weights": "balanced"},
    "tag": {"model": "lstm-crf", "data": TAGS},
    "tag-bert": ENCODER | {"data": TAGS | {"max_length": 32}},
    "detect": {
        "model": "sast",
        "architecture": TINY,
        "data": {"train": "train.txt", "valid": "valid.txt"},
        "augment": {"size": 128},
        "detection": {"resize_long": 128},
        "train": {"batch_size": 4, "micro_batch": 2},
    },
}


def configure(project, name, **train):
    texts.write_bert(project / "bert")
    lay_images(project)
    project.write("masked.csv", "a\n酒[MASK]\n")
    project.write("rows.csv", texts.csv_text(("a", "b", "kept"), *texts.scored_pairs(100)))
    train = {"steps": 8, "batch_size": 16, "micro_batch": 4, "save_every": 4, "device": "gpu"} | train
    config = CONFIGS[name] | {"train": train | CONFIGS[name].get("train", {})}
    texts.write_config(project, task=name.partition("-")[0], **config)


def fingerprint(project, out, *options):
    done = project.call("samerun", "train", "config.yaml", "--out", out, *options)
    assert done.returncode == 0, done.stderr
    assert "GPU process" in done.stderr + done.stdout
    return json.loads((project / out / "result.json").read_text())["fingerprint"]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_task_repeats_resumes_and_predicts_on_any_number_of_processes(project, name):
    configure(project, name)
    one, two = fingerprint(project, "one", "--procs=1"), fingerprint(project, "two", "--procs=2")
    shutil.copytree(project / "two/checkpoints/step-00000004", project / "resumed/checkpoints/step-00000004")
    assert one == two == fingerprint(project, "resumed", "--resume")
    source = {"detect": "valid.txt", "mlm": "masked.csv", "tag": TAGS["valid"]}.get(name.partition("-")[0], "rows.csv")
    done = project.call("samerun", "predict", "one", source, "--out", "predicted.jsonl")
    assert done.returncode == 0, done.stderr
    assert (project / "predicted.jsonl").read_text("utf-8")


def test_a_killed_run_resumes_to_the_same_bits(project):
    configure(project, "mlm", steps=120, save_every=10)
    process = project.start("samerun", "train", "config.yaml", "--out", "killed")
    while process.poll() is None and not any((project / "killed/checkpoints").glob("step-*0")):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL, process.stderr.read()
    assert fingerprint(project, "killed", "--resume") == fingerprint(project, "unbroken")


def test_the_trainer_runs_twice_on_the_cpu_beside_a_gpu(project):
    project.script("""
        import samerun, torch
        data, train = list(torch.ones(16, 2).cumsum(0)), {"steps": 2, "batch_size": 16, "device": "cpu"}
        torch.cuda.is_available()
        for out in "ab":
            trainer = samerun.Trainer(
                model=lambda: torch.nn.Linear(2, 1), data=data, loss=lambda model, x: model(x).mean(), train=train
            )
            print(trainer.fit(out, procs=2).fingerprint)
    """)
    done = project.call("python", "train.py")
    assert done.returncode == 0, done.stderr
    first, second = done.stdout.split()
    assert first == second
