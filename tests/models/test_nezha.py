import json
import subprocess
import sys

import pytest
import torch
import transformers
from projects import TESTS
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from samerun.models import nezha

RECORDING = TESTS / "support" / "recorded" / "nezha.safetensors"
with safe_open(RECORDING, "pt") as recording:
    SETTINGS = json.loads(recording.metadata()["settings"])
WEIGHTS, INPUTS, LABELS, RESULTS, GRADIENTS = (
    {name.split("/")[1]: value for name, value in load_file(RECORDING).items() if name.startswith(group)}
    for group in ("weights", "inputs", "labels", "results", "gradients")
)
HEADS = {
    "masked": nezha.NezhaForMaskedLM,
    "sequences": nezha.NezhaForSequenceClassification,
    "tokens": nezha.NezhaForTokenClassification,
}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def assert_tied(model):
    assert model.cls.predictions.decoder.weight is model.nezha.embeddings.word_embeddings.weight
    assert model.cls.predictions.decoder.bias is model.cls.predictions.bias


def write_checkpoint(folder, naming="transformers", file="model.safetensors"):
    weights, settings, config_file = dict(WEIGHTS), SETTINGS | {"model_type": "nezha"}, "config.json"
    if naming != "transformers":
        weights = {name.replace("nezha.", "bert."): value for name, value in weights.items()}
        weights["cls.predictions.decoder.weight"] = weights["bert.embeddings.word_embeddings.weight"].clone()
    if naming == "huawei":
        weights = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
            for name, value in weights.items()
        }
        settings, config_file = SETTINGS | {"use_relative_position": True}, "bert_config.json"
    if naming == "lonepatient":
        weights["bert.encoder.layer.0.attention.self.relative_positions_encoding.positions_encoding"] = torch.ones(2)
        weights["cls.predictions.decoder.bias"] = weights["cls.predictions.bias"].clone()
        settings = SETTINGS | {"model_type": "bert", "use_relative_position": True}
    (torch.save if file.endswith(".bin") else save_file)(weights, folder / file)
    (folder / config_file).write_text(json.dumps(settings))
    return folder


@pytest.fixture
def model(tmp_path_factory):
    return nezha.NezhaForMaskedLM.from_pretrained(write_checkpoint(tmp_path_factory.mktemp("nezha")))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("naming", ["transformers", "huawei", "lonepatient"])
def test_every_naming_gives_the_results_of_transformers_4(tmp_path, naming, file):
    write_checkpoint(tmp_path, naming, file)
    for head, kind in HEADS.items():
        model, report = kind.from_pretrained(tmp_path, output_loading_info=True)
        assert not report["missing_keys"]
        assert not [name for name in report["unexpected_keys"] if "encoder" in name]
        output = model(**INPUTS, labels=LABELS[head])
        assert_close(output.logits, RESULTS[f"{head}.logits"])
        assert_close(output.loss, RESULTS[f"{head}.loss"])

    encoder = transformers.AutoModel.from_pretrained(tmp_path, config=nezha.load_config(tmp_path))
    encoded = encoder(**INPUTS, output_hidden_states=True, output_attentions=True)
    assert_close(torch.stack(encoded.hidden_states), RESULTS["hidden_states"])
    assert_close(torch.stack(encoded.attentions), RESULTS["attentions"])
    assert_close(encoded.pooler_output, RESULTS["pooler_output"])


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_are_those_of_transformers_4(model, recompute):
    if recompute:
        model.gradient_checkpointing_enable()
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    model(**INPUTS, labels=LABELS["masked"]).loss.backward()
    assert_close({name: model.get_parameter(name).grad for name in GRADIENTS}, GRADIENTS)


def test_a_resized_model_saves_under_the_usual_names_and_stays_tied(tmp_path):
    model = nezha.NezhaForMaskedLM.from_pretrained(write_checkpoint(tmp_path, "huawei"))
    assert_tied(model)
    model.resize_token_embeddings(35, mean_resizing=False)
    assert_tied(model)
    model.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved" / "model.safetensors").keys() <= WEIGHTS.keys()

    (tmp_path / "saved" / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n好\n", "utf-8")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")("好").input_ids == [2, 5, 3]
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "saved")
    assert type(loaded) is nezha.NezhaForMaskedLM
    assert_tied(loaded)
    assert torch.equal(loaded(**INPUTS).logits, model(**INPUTS).logits)
    assert_close(loaded(**INPUTS).logits[..., :30], RESULTS["masked.logits"])


@pytest.mark.slow
def test_a_saved_folder_loads_without_samerun(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "saved")
    torch.save(INPUTS, tmp_path / "inputs.pt")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    script = (
        "import sys, torch, transformers; sys.modules['samerun'] = None\n"
        "model = transformers.AutoModelForMaskedLM.from_pretrained('saved', trust_remote_code=True)\n"
        "torch.save(model(**torch.load('inputs.pt')).logits, 'logits.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "logits.pt"), RESULTS["masked.logits"])


def test_a_head_that_the_checkpoint_lacks_is_initialised(model, tmp_path):
    model.nezha.save_pretrained(tmp_path)
    # In this mode torch fills uninitialised memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        loaded = nezha.NezhaForMaskedLM.from_pretrained(tmp_path)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_tied(loaded)
    assert not loaded.cls.predictions.bias.any()
    assert loaded(**INPUTS).logits.isfinite().all()
    assert_close(loaded.nezha(**INPUTS)[0], RESULTS["hidden_states"][-1])


def test_berts_config_gives_a_new_nezha():
    config = nezha.NezhaConfig(**transformers.BertConfig(**SETTINGS, architectures=["BertForMaskedLM"]).to_dict())
    model = transformers.AutoModelForMaskedLM.from_config(config)
    assert (config.model_type, config.architectures) == ("nezha", None)
    assert_tied(model)
    assert not list(model.buffers())
    assert model.nezha.encoder.layer[0].intermediate.dense.weight.std().item() == pytest.approx(0.02, rel=0.3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model_type": "nezha"}, True),
        ({"use_relative_position": True}, True),
        ({"model_type": "bert", "max_relative_position": 64}, True),
        ({"model_type": "bert", "max_relative_position": 64, "use_relative_position": False}, False),
        ({"model_type": "bert"}, False),
        ({"model_type": "other", "use_relative_position": True}, False),
        ({}, False),
    ],
)
def test_which_configs_are_nezha(settings, expected):
    assert nezha.is_nezha(settings) is expected


def test_a_hook_on_the_encoder_may_keep_only_the_masked_positions(model):
    chosen = LABELS["masked"] != -100
    model.base_model.register_forward_hook(lambda module, inputs, output: (output[0][chosen],))
    output = model(**INPUTS, labels=LABELS["masked"][chosen])
    assert_close(output.logits, RESULTS["masked.logits"][chosen])
    assert_close(output.loss, RESULTS["masked.loss"])


def test_other_forms_of_the_same_input_agree(model):
    ids, mask, types = INPUTS["input_ids"], INPUTS["attention_mask"], INPUTS["token_type_ids"]
    expected = RESULTS["masked.logits"]
    (logits,) = model(None, mask, types, inputs_embeds=model.get_input_embeddings()(ids), return_dict=False)
    assert_close(logits, expected)
    assert_close(model(ids, mask[:, None].expand(-1, 13, -1).bool(), types).logits, expected)
    assert_close(model(ids[2:, :2]).logits, expected[2:, :2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_row_of_padding_gives_no_nan_in_any_precision(model, dtype):
    inputs = INPUTS | {"attention_mask": INPUTS["attention_mask"] * torch.tensor([[1], [1], [0]])}
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        torch.testing.assert_close(model(**inputs).logits[:2].float(), RESULTS["masked.logits"][:2], atol=0.2, rtol=0)
        loss = model.train()(**inputs, labels=LABELS["masked"]).loss
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_dropout_has_its_rate_and_scale_and_follows_the_seed(model):
    def dropped(seed):
        torch.manual_seed(seed)
        return model.train().nezha.embeddings.dropout(torch.ones(100_000))

    assert dropped(0).unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert dropped(0).mean().item() == pytest.approx(1, abs=0.005)
    assert torch.equal(dropped(0), dropped(0))
    assert not torch.equal(dropped(0), dropped(1))


def test_bad_input_is_named(model, tmp_path):
    with pytest.raises(OSError, match=r"bert_config\.json"):
        nezha.load_config(tmp_path)
    with pytest.raises(ValueError, match="exactly one"):
        model()
    with pytest.raises(ValueError, match=r"needs \[3, 13\]"):
        model(INPUTS["input_ids"], INPUTS["attention_mask"].T)
    for name, value in {"num_attention_heads": 3, "max_relative_position": 0, "is_decoder": True}.items():
        with pytest.raises(ValueError, match=name):
            nezha.NezhaModel(nezha.NezhaConfig(**SETTINGS | {name: value}))
