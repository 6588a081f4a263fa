"""Converted models in the real PaddleNLP. `make test-paddlenlp` installs it and runs these."""

import os
import shlex
import shutil

import pytest
import transformers
from ckpt_models import convert
from encoder_folders import TEXTS, edit_json, output_of, read_json, write_paddlenlp, write_transformers
from projects import SCRIPTS, TESTS, Project
from tiny_encoders import PADDLENLP_CLASSES, difference

PYTHON = os.environ.get("PADDLENLP_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="needs PaddleNLP")]

HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification", "ForTokenClassification")
CLASSES = [family + head for family in ("Bert", "Ernie", "Nezha") for head in HEADS]
EXPORTED = {f"from-{name}": (name, {}) for name in CLASSES if name != "NezhaForPreTraining"} | {
    "untied": ("ErnieForMaskedLM", {"tie_word_embeddings": False}),
    "epsilon": ("BertForMaskedLM", {"layer_norm_eps": 1e-3}),
    "multi-label": ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}),
    "added-tokens": ("ErnieModel", {"use_task_id": False}),
    "nezha-gelu_new": ("NezhaForMaskedLM", {"hidden_act": "gelu_new"}),
    **{
        f"{family}-{activation}": (f"{family}ForMaskedLM", {"hidden_act": activation})
        for family in ("Bert", "Nezha")
        for activation in ("relu", "silu", "swish")
    },
}
WITH_SYMBOLS = 2
"""The place in TEXTS of the one that PaddleNLP splits otherwise than BERT."""


@pytest.fixture(scope="module")
def computed(tmp_path_factory):
    """One start of PaddleNLP serves all the cases."""
    project = Project(tmp_path_factory.mktemp("paddlenlp"))
    for case, (name, settings) in EXPORTED.items():
        source = write_transformers(project / "torch" / case, name, **settings)
        if case == "added-tokens":
            tokenizer = transformers.AutoTokenizer.from_pretrained(source)
            tokenizer.add_tokens(["Kettle"])
            tokenizer.add_special_tokens({"extra_special_tokens": ["[新]"]})
            tokenizer.save_pretrained(source)
        convert(source, project / "paddle" / case)
    project.environment["PYTHONPATH"] = str(TESTS / "support")
    done = project.call(PYTHON, str(SCRIPTS / "paddlenlp/compute.py"), *TEXTS)
    assert done.returncode == 0, done.stderr
    return project, read_json(project / "computed.json")


def tokens_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, TEXTS[::-1])


@pytest.mark.parametrize("case", EXPORTED)
def test_to_paddlenlp(computed, case):
    project, results = computed
    assert difference(output_of(project / "torch" / case), results[case]["output"]) < 1e-5
    ours, theirs = tokens_of(project / "torch" / case), results[case]
    for row in range(len(TEXTS)):
        has_symbols = WITH_SYMBOLS in (row, len(TEXTS) - 1 - row)
        assert (ours["input_ids"][row] != theirs["input_ids"][row]) == has_symbols
    assert ours["token_type_ids"][0] == theirs["token_type_ids"][0]
    assert ("attention_mask" in theirs) == EXPORTED[case][0].startswith("Nezha")


@pytest.mark.parametrize("name", PADDLENLP_CLASSES)
def test_from_paddlenlp(computed, tmp_path, name):
    project, results = computed
    convert(project / "paddle" / name, tmp_path)
    assert difference(output_of(tmp_path), results[name]["output"]) < 1e-5
    for key in ("input_ids", "token_type_ids"):
        assert tokens_of(tmp_path)[key] == results[name][key]


def aligned(project):
    shutil.copy(SCRIPTS / "paddlenlp/serve.py", project.folder)
    project.environment["HF_MODULES_CACHE"] = str(project.folder.parent / "modules")
    port = f"{shlex.quote(PYTHON)} serve.py paddlenlp paddle"
    return project.diagnose("align", "--ref", "python serve.py transformers torch", "--port", port)


@pytest.mark.parametrize("family", ["Bert", "Nezha"])
def test_align_passes_a_model_that_went_to_paddlenlp(project, family):
    convert(write_transformers(project / "torch", f"{family}ForSequenceClassification"), project / "paddle")
    result = aligned(project)
    assert (result["status"], result["verdict"]) == (0, "aligned"), result["text"]


def test_align_passes_a_model_that_came_from_paddlenlp_until_it_is_changed(project):
    convert(write_paddlenlp(project / "paddle", "ErnieForSequenceClassification"), project / "torch")
    result = aligned(project)
    assert (result["status"], result["verdict"]) == (0, "aligned"), result["text"]
    edit_json(project / "torch/config.json", hidden_act="relu")
    result = aligned(project)
    assert (result["status"], result["verdict"]) == (1, "diverged"), result["text"]
