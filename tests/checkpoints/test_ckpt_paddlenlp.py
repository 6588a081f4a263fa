"""Model folders between transformers and PaddleNLP, held to a recording of the real PaddleNLP."""

import json
import shutil

import numpy
import pytest
import safetensors.numpy
import texts
import torch
import transformers
from ckpt_models import convert, refusal, same
from encoder_folders import (
    RECORDED,
    TEXTS,
    edit_json,
    output_of,
    read_json,
    read_pdparams,
    write_paddlenlp,
    write_pdparams,
    write_transformers,
)
from projects import TESTS
from texts import one_thread  # noqa: F401
from tiny_encoders import INPUTS, VOCABULARY, difference

from samerun.errors import ConfigError
from samerun.tasks.encoders import Encoder
from samerun.tasks.vocabulary import load_tokenizer

RELEASED = TESTS / "released"
CLASSIFIER = "ErnieForSequenceClassification"


def weights_of(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def edit_weights(folder, change):
    write_pdparams(folder / "model_state.pdparams", change(read_pdparams(folder / "model_state.pdparams")))


def refused(source, *options):
    text = refusal("convert", source, source.with_name("out"), *options)
    assert not source.with_name("out").exists()
    return text


@pytest.mark.parametrize("name", RECORDED)
def test_a_model_computes_what_paddlenlp_did_and_comes_back_whole(tmp_path, name):
    source = write_paddlenlp(tmp_path / "paddle", name)
    convert(source, tmp_path / "torch")
    assert difference(output_of(tmp_path / "torch"), RECORDED[name]["output"]) < 1e-5
    convert(tmp_path / "torch", tmp_path / "back-3.0")
    assert same(*(read_pdparams(folder / "model_state.pdparams") for folder in (source, tmp_path / "back-3.0")))
    before, after = RECORDED[name]["config"], read_json(tmp_path / "back-3.0/config.json")
    defaults = {"fuse", "pool_act", "task_id", "embedding_size", "use_cache", "paddlenlp_version"}
    assert {key: after[key] for key in before.keys() - defaults} == {
        key: before[key] for key in before.keys() - defaults
    }


@pytest.mark.parametrize(
    ("task", "file"),
    [("classify", "reviews.csv"), ("mlm", "masked.txt"), ("pair", "pairs.tsv"), ("tag-bert", "tags.conll")],
)
def test_a_trained_model_predicts_the_same_in_either_layout(project, task, file):
    run = RELEASED / "16d6a65" / task
    shutil.copy(RELEASED / "project" / file, project.folder)
    convert(run, project / "paddle")
    convert(project / "paddle", project / "back")
    assert same(weights_of(run / "model"), weights_of(project / "back"))
    assert {path.name for path in (run / "model").iterdir()} <= {path.name for path in (project / "back").iterdir()}
    expected = texts.predict(project, run, file)
    assert texts.predict(project, "paddle", file) == texts.predict(project, "back", file) == expected


def test_the_head_of_pairs_becomes_a_linear_of_paddle(tmp_path):
    source = write_transformers(tmp_path / "torch", "BertModel")
    head = {
        "pair_head.weight": numpy.arange(72, dtype="float32").reshape(3, 24),
        "pair_head.bias": numpy.ones(3, "float32"),
    }
    safetensors.numpy.save_file(weights_of(source) | head, source / "model.safetensors")
    assert "pair_head.* is in the file" in convert(source, tmp_path / "paddle")
    assert (
        read_pdparams(tmp_path / "paddle/model_state.pdparams")["pair_head.weight"] == head["pair_head.weight"].T
    ).all()
    convert(tmp_path / "paddle", tmp_path / "back")
    assert same(weights_of(source), weights_of(tmp_path / "back"))


def test_labels_and_an_untied_decoder_are_carried(tmp_path):
    labels = {"id2label": {"0": "好", "1": "差", "2": "贵"}, "problem_type": "multi_label_classification"}
    convert(write_transformers(tmp_path / "labels", "NezhaForSequenceClassification", **labels), tmp_path / "a")
    assert labels.items() <= read_json(tmp_path / "a/config.json").items()
    assert "attention_mask" in read_json(tmp_path / "a/tokenizer_config.json")["model_input_names"]
    untied = write_transformers(tmp_path / "untied", "BertForMaskedLM", tie_word_embeddings=False)
    convert(untied, tmp_path / "b")
    convert(tmp_path / "b", tmp_path / "back")
    assert difference(output_of(untied), output_of(tmp_path / "back")) == 0
    edit_json(untied / "config.json", tie_word_embeddings=True)
    assert "differ, but the model ties them" in refused(untied)


def test_older_folders_of_paddlenlp_are_read(tmp_path):
    source = write_paddlenlp(tmp_path / "paddle", CLASSIFIER)
    labelled = ("architectures", "model_type", "id2label", "label2id")
    encoder = {key: value for key, value in RECORDED[CLASSIFIER]["config"].items() if key not in labelled}
    arguments = [{**encoder, "layer_norm_eps": 0.1, "colour": "red", "init_class": "ErnieModel"}]
    (source / "config.json").unlink()
    edit_json(source / "model_config.json", init_args=arguments, init_class=CLASSIFIER, num_classes=3)
    (source / "model_state.pdparams").rename(source / "ernie_v1_chn_base.pdparams")
    (source / "notes.md").touch()
    text = convert(source, tmp_path / "torch")
    assert all(words in text for words in ("layer_norm_eps became 1e-12", "read them: colour", "left out: notes.md"))
    assert difference(output_of(tmp_path / "torch"), RECORDED[CLASSIFIER]["output"]) < 1e-5


def test_a_folder_of_paddlenlp_with_another_head_lends_its_encoder(tmp_path):
    source = write_paddlenlp(tmp_path / "paddle", "ErnieForMaskedLM")
    edit_weights(source, lambda arrays: {key: array for key, array in arrays.items() if ".transform." not in key})
    (source / "config.json").unlink()
    encoder = RECORDED["ErnieModel"]["config"] | {"model_type": None, "init_class": "ErnieModel"}
    edit_json(source / "model_config.json", init_class="UIE", init_args=[encoder])
    assert "names the class UIE" in refused(source)
    _, model = Encoder.load(source, transformers.AutoModel, on_cpu=True)
    output = model(**{key: torch.from_numpy(ids) for key, ids in INPUTS.items()})[0].detach()
    convert(write_paddlenlp(tmp_path / "whole", "ErnieForMaskedLM"), tmp_path / "torch")
    whole = transformers.AutoModel.from_pretrained(tmp_path / "torch")
    assert difference(output, whole(**{key: torch.from_numpy(ids) for key, ids in INPUTS.items()})[0].detach()) == 0


def test_paddlenlps_safetensors_and_huaweis_folders_are_read(tmp_path):
    name = "NeZhaForPretraining"
    source = write_paddlenlp(tmp_path / "paddle", name)
    arrays = read_pdparams(source / "model_state.pdparams")
    safetensors.numpy.save_file(arrays, source / "model.safetensors", {"format": "np"})
    (source / "model_state.pdparams").unlink()
    convert(source, huawei := tmp_path / "huawei")

    state = {
        key.replace("nezha.", "bert.").replace("Norm.weight", "Norm.gamma"): a for key, a in weights_of(huawei).items()
    }
    state["bert.encoder.layer.0.attention.self.relative_positions_encoding.positions_encoding"] = numpy.ones(2)
    torch.save({key: torch.from_numpy(array) for key, array in state.items()}, huawei / "pytorch_model.bin")
    sizes = {key: value for key, value in read_json(huawei / "config.json").items() if isinstance(value, int)}
    edit_json(huawei / "bert_config.json", **sizes, use_relative_position=True)
    for file in ("config.json", "model.safetensors"):
        (huawei / file).unlink()
    convert(huawei, tmp_path / "back")
    assert same(arrays, read_pdparams(tmp_path / "back/model_state.pdparams"))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("BertModel", "pool_act", "relu"),
        ("BertModel", "fuse", True),
        ("BertModel", "hidden_act", "gelu_new"),
        ("BertModel", "hidden_size", "wide"),
        ("BertModel", "model_type", "roberta"),
        ("BertModel", "architectures", ["BertForQuestionAnswering"]),
        ("ErnieModel", "task_id", 1),
        ("ErnieModel", "type_vocab_size", 0),
        ("NeZhaModel", "use_relative_position", False),
    ],
)
def test_a_setting_that_transformers_lacks_is_refused(tmp_path, name, key, value):
    edit_json(write_paddlenlp(tmp_path / "paddle", name) / "config.json", **{key: value})
    assert json.dumps(value).strip('["]') in refused(tmp_path / "paddle")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("BertModel", "position_embedding_type", "relative_key"),
        ("BertModel", "is_decoder", True),
        ("BertModel", "layer_norm_eps", 0.1),
        ("ErnieModel", "layer_norm_eps", 1e-5),
        ("NezhaForMaskedLM", "tie_word_embeddings", False),
        ("NezhaModel", "num_attention_heads", 8),
    ],
)
def test_a_setting_that_paddlenlp_lacks_is_refused(tmp_path, name, key, value):
    assert key in refused(write_transformers(tmp_path / "torch", name, **{key: value}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda arrays: arrays | {"gate.weight": numpy.ones(2)}, "gate.weight, which would be lost"),
        (
            lambda arrays: arrays | {"ernie.encoder.layers.0.linear1.lora_A": numpy.ones(2)},
            "no place for encoder.layers",
        ),
        (
            lambda arrays: {k: v for k, v in arrays.items() if "1.norm2.bias" not in k},
            "lack encoder.layers.1.norm2.bias",
        ),
        (lambda arrays: {k: v.T for k, v in arrays.items()}, "has the shape [8, 12], and not [12, 8]"),
        (lambda arrays: {k: v.astype("int8") for k, v in arrays.items()}, "quantized to int8"),
        (lambda arrays: {"weight": numpy.ones(2)}, "holds no BERT, ERNIE or NeZha"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, words):
    edit_weights(write_paddlenlp(tmp_path / "paddle", CLASSIFIER), change)
    assert words in refused(tmp_path / "paddle")


def test_a_classifier_needs_its_class_and_the_right_number_of_labels(tmp_path):
    source = write_paddlenlp(tmp_path / "paddle", CLASSIFIER)
    edit_json(source / "config.json", id2label={"0": "a", "1": "b"})
    assert "id2label should number the classifier's 3 outputs" in refused(source)
    edit_json(source / "config.json", architectures=["ErnieModel"])
    assert "for texts or for tokens" in refused(source)


def test_nothing_of_the_users_is_replaced_or_mixed_in(tmp_path):
    source, other = (write_paddlenlp(tmp_path / name, name) for name in ("BertModel", "ErnieModel"))
    assert "no option but --force" in refused(source, "--linear", "*")
    assert "another model: model_state.pdparams" in refusal("convert", source, source, "--force")
    convert(source, out := tmp_path / "out")
    (out / "README.md").write_text("mine")
    assert "--force" in refusal("convert", other, out)
    assert read_json(out / "config.json")["model_type"] == "bert"
    convert(other, out, "--force")
    assert (read_json(out / "config.json")["model_type"], (out / "README.md").read_text()) == ("ernie", "mine")
    shutil.copy(out / "model.safetensors", other)
    assert "for both libraries" in refusal("convert", other, tmp_path / "new")
    convert(other / "model_state.pdparams", tmp_path / "new")


def test_weights_alone_get_paddlenlps_names_unless_an_option_is_given(tmp_path):
    source = write_transformers(tmp_path / "torch", CLASSIFIER)
    convert(source, tmp_path / "a.pdparams")
    assert {k: list(v.shape) for k, v in read_pdparams(tmp_path / "a.pdparams").items()} == RECORDED[CLASSIFIER][
        "shapes"
    ]
    convert(source, tmp_path / "b.pdparams", "--embedding", "*embed*", "--linear", "*")
    assert read_pdparams(tmp_path / "b.pdparams").keys() == weights_of(source).keys()


def tokens(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(TEXTS, TEXTS[::-1], truncation=True, **options).data


def test_a_tokenizer_of_transformers_comes_back_the_same(tmp_path):
    source = write_transformers(tmp_path / "torch", "BertModel")
    vocabulary = {token: at for at, token in enumerate(VOCABULARY)}
    tokenizer = transformers.BertTokenizer(vocabulary, do_lower_case=False, model_max_length=9, truncation_side="left")
    tokenizer.add_tokens(["Kettle"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["[新]"]})
    tokenizer.save_pretrained(source)
    assert "30℃" in convert(source, tmp_path / "paddle")
    assert read_json(tmp_path / "paddle/added_tokens.json") == {"Kettle": 12, "[新]": 13}
    convert(tmp_path / "paddle", tmp_path / "back")
    assert tokens(tmp_path / "back") == tokens(source)


def test_a_tokenizer_of_paddlenlp_keeps_its_numbers_and_splits_at_symbols(tmp_path):
    source = write_paddlenlp(tmp_path / "paddle", "ErnieModel")
    lines = [token.replace("play", "30") for token in VOCABULARY]  # a token twice
    (source / "vocab.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert "30℃" not in convert(source, tmp_path / "torch")
    for tokenizer in (load_tokenizer(str(source)), load_tokenizer(str(tmp_path / "torch"))):
        assert tokenizer("30℃", "好").data == {
            "input_ids": [2, 9, 10, 3, 5, 3],
            "token_type_ids": [0, 0, 0, 0, 1, 1],
            "attention_mask": [1] * 6,
        }
    convert(tmp_path / "torch", tmp_path / "back")
    assert (tmp_path / "back/vocab.txt").read_text("utf-8").split()[8:] == lines[8:]
    edit_json(tmp_path / "torch/tokenizer.json", normalizer={"type": "NFKC"})
    assert "its normalizer is not BERT's" in refused(tmp_path / "torch")


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer_config.json", b'{"tokenizer_class": "ErnieTinyTokenizer"}', "names ErnieTinyTokenizer"),
        ("tokenizer_config.json", b'{"do_basic_tokenize": false}', "do_basic_tokenize is false"),
        ("added_tokens.json", b'{"new": 20}', "do not go on from 12"),
        ("vocab.txt", "\n".join(VOCABULARY).encode("gbk"), "not UTF-8"),
        ("vocab.txt", b"a\nb\n", "lacks [PAD]"),
        ("config.json", b'{"hidden_size": ', "not valid JSON"),
    ],
)
def test_a_file_that_cannot_be_carried_is_named(tmp_path, file, content, words):
    (write_paddlenlp(tmp_path / "paddle", "ErnieModel") / file).write_bytes(content)
    assert words in refused(tmp_path / "paddle")


@pytest.mark.parametrize(("task", "name"), [("classify", "ErnieForMaskedLM"), ("mlm", "NeZhaForPretraining")])
def test_training_from_a_paddlenlp_folder_is_training_from_its_conversion(project, task, name):
    source = write_paddlenlp(project / "paddle", name)
    convert(source, project / "torch")
    edit_weights(source, lambda arrays: arrays | {"linear_start.weight": numpy.ones((8, 1), "float32")})
    project.write("rows.csv", texts.csv_text(("text", "label"), *((text, at % 2) for at, text in enumerate(TEXTS * 2))))
    data = {"train": "rows.csv", "text": "text", "max_length": 9} | ({"label": "label"} if task == "classify" else {})
    texts.write_config(project, task=task, model="paddle", data=data, train={"steps": 2, "batch_size": 8})
    for model in ("paddle", "torch"):
        texts.trainer(project, f"model={project / model}").fit(project / f"from-{model}", procs=1)
    assert texts.weights(project / "from-paddle") == texts.weights(project / "from-torch")
    assert tokens(project / "from-paddle/model", max_length=9) == tokens(project / "torch", max_length=9)
    assert "30℃" not in convert(project / "from-paddle", project / "served")
    edit_json(source / "config.json", hidden_act="hardswish")
    with pytest.raises(ConfigError, match=r"model: .*hidden_act"):
        texts.trainer(project)
