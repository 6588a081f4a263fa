"""The ONNX exports that the docs show, on each kind of text model. `make test-onnx` installs what they need."""

import importlib.util
import re
import shutil

import pytest
import torch
from projects import ROOT, TESTS
from texts import one_thread  # noqa: F401

from samerun.api import training
from samerun.api.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("onnxscript"), reason="needs ONNX")]

BLOCKS = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/serving.md").read_text("utf-8"))
BATCHES = (["酒店房间很好早餐不好", "服务", "好不好"], ["好"])
NEZHA = "architecture={model_type: nezha, max_relative_position: 2}"


@pytest.fixture
def export(project, monkeypatch):
    """Train a model into a run's folder, and run the example that names that folder. Gives the example's variables."""
    shutil.copytree(TESTS / "released/project", project.folder, dirs_exist_ok=True)
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(project / "modules"))

    def run(name, folder, overrides, auto_class=""):
        task, config = training.read_config(project / f"{name}.yaml", ["train.steps=3", *overrides])
        Trainer(**vars(task.prepare(config, print))).fit(project / folder, procs=1)
        (example,) = (block for block in BLOCKS if f'"{folder}' in block)
        variables = {}
        exec(example.replace("AutoModelForSequenceClassification", auto_class), variables)
        return variables

    return run


def assert_same(inputs, expected):
    import onnxruntime

    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    served = session.run(None, {name: ids.numpy() for name, ids in inputs.items()})[0]
    torch.testing.assert_close(torch.from_numpy(served), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "overrides", "auto_class"),
    [
        ("mlm", ["architecture={model_type: bert}"], "AutoModelForMaskedLM"),
        ("mlm", [NEZHA], "AutoModelForMaskedLM"),
        ("classify", [], "AutoModelForSequenceClassification"),
        ("classify", [NEZHA], "AutoModelForSequenceClassification"),
        ("classify", ["architecture={model_type: ernie, use_task_id: true}"], "AutoModelForSequenceClassification"),
        ("pair", [], "AutoModel"),
        ("simcse", [NEZHA], "AutoModel"),
        ("tag-bert", [], "AutoModelForTokenClassification"),
    ],
)
def test_an_encoder(export, name, overrides, auto_class):
    example = export(name, "runs/hotel", overrides, auto_class)
    for batch in BATCHES:
        inputs = example["tokenizer"](batch, padding=True, return_tensors="pt")
        assert_same(inputs, example["model"](**inputs)[0])


def test_an_lstm_crf(export):
    tagger = export("tag-lstm-crf", "runs/tag", [])["tagger"]
    for sentences in (*BATCHES, [["酒店", "很", "Good"]]):
        batch = tagger.tagging.collate(tagger.tagging.encode(sentences))
        assert_same(batch, tagger.model(batch))


def test_a_stacked_lstm_crf_is_not_exported(export):
    with pytest.raises(torch.onnx.OnnxExporterError, match="data-dependent"):
        export("tag-lstm-crf", "runs/tag", ["architecture.form=stacked"])
