import json

import numpy as np
import pytest
import texts
import torch
import transformers
from sklearn import metrics
from texts import one_thread  # noqa: F401

from samerun.errors import ConfigError, DataError
from samerun.models import packing
from samerun.tasks.tokens import with_micro_batch
from samerun.training.settings import TrainSettings


def rows(count, seed):
    pairs = zip(texts.sentences(count, seed), texts.sentences(count, seed + 100), strict=True)
    return [(title[:4], body, "好评" if "好" in body else "差评") for title, body in pairs]


def write(project, name, rows):
    project.write(name, texts.csv_text(("title", "body", "label"), *rows))


@pytest.fixture
def project(project):
    texts.write_bert(project / "bert")
    write(project, "train.csv", rows(40, 0))
    write(project, "valid.csv", rows(30, 1))
    data = {"train": "train.csv", "valid": "valid.csv", "text": ["title", "body"], "label": "label", "max_length": 32}
    train = {"steps": 4, "batch_size": 16, "micro_batch": 4, "eval_every": 0}
    texts.write_config(project, task="classify", model="bert", pretrained=False, data=data, train=train)
    return project


def test_neither_the_number_of_processes_nor_a_stop_changes_a_bit(project):
    assert len(set(texts.weights_three_ways(project, "class_weights=balanced"))) == 1


@pytest.mark.parametrize("kind", ["bert", "nezha", "roberta", "xlm-roberta", "camembert", "ernie", "electra"])
def test_packed_texts_give_the_outputs_and_gradients_of_padded_ones(project, kind):
    trainer = texts.trainer(
        project, f"architecture={{model_type: {kind}, initializer_range: 0.3, num_hidden_layers: 2}}"
    )
    torch.manual_seed(0)
    model, batch = trainer.model().eval(), trainer.collate([trainer.data[index] for index in range(16)])
    del batch["labels"]
    shapes, real = [], batch["attention_mask"].bool()
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: shapes.append(inputs[0].numel()))
    treated = []
    for layer in model.base_model.encoder.layer:
        layer.intermediate.register_forward_hook(lambda _, inputs, output: treated.append(output[..., 0].numel()))
    logits = packing.call(model, batch, first_only=True).logits, model(**batch).logits
    torch.testing.assert_close(*logits)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().mean(), model.parameters()) for each in logits))
    torch.testing.assert_close(packing.call(model.base_model, batch)[0][real], model.base_model(**batch)[0][real])
    assert shapes[0] < 0.85 * shapes[1]
    assert treated[:2] == [real.sum(), 16]


@pytest.mark.parametrize("setting", ["gradient_checkpointing", "chunk_size_feed_forward"])
def test_an_encoder_that_runs_its_layers_in_parts_or_twice_is_not_packed(project, setting):
    path = project / "bert" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {setting: 1}))
    assert texts.trainer(project, "data.valid=null", "train.steps=1").fit(project / "out", procs=1).steps == 1


def test_packing_works_in_bfloat16(project):
    result = texts.trainer(project, "train.precision=bf16", "train.micro_batch=16").fit(project / "out", procs=1)
    assert 0 <= result.metrics["auc"] <= 1


@pytest.mark.parametrize(
    ("width", "layers", "tokens", "size"),
    [(128, 2, 14, 32), (128, 2, 28, 16), (128, 2, 128, 8), (768, 12, 22, 16), (768, 12, 128, 8)],
)
def test_a_micro_batch_holds_enough_tokens_to_pay_for_its_gradient(width, layers, tokens, size):
    config = transformers.BertConfig(hidden_size=width, num_hidden_layers=layers, num_attention_heads=2)
    assert with_micro_batch(TrainSettings(device="cpu"), config, tokens).micro_batch == size
    assert with_micro_batch(TrainSettings(device="cpu", micro_batch=3), config, tokens).micro_batch == 3


def test_class_weights_give_the_weighted_mean_of_the_undivided_batch(project):
    def loss(trainer, model):
        batch = trainer.collate([trainer.data[index] for index in range(40)])
        labels = batch.pop("labels")
        return torch.nn.functional.cross_entropy(model(**batch).logits, labels, torch.tensor([7.0, 1.0]))

    torch.testing.assert_close(*texts.step_and_undivided(project, loss, "class_weights={好评: 7}"))


def test_it_learns_and_its_scores_are_those_of_its_predictions(project):
    write(project, "train.csv", rows(200, 0))
    settings = ("train={steps: 40, eval_every: 0, micro_batch: 32}", "optimizer.lr=1e-2", "data.text=body")
    result = texts.trainer(project, *settings).fit(project / "out", procs=1)
    predicted = texts.predict(project, "out", "valid.csv")
    gold = [row["label"] for row in predicted]

    def scores(answers, chances):
        auc = metrics.roc_auc_score([label == "好评" for label in gold], chances)
        f1 = metrics.f1_score(gold, answers, average="macro")
        return pytest.approx({"accuracy": metrics.accuracy_score(gold, answers), "macro_f1": f1, "auc": auc})

    chances = [row["probabilities"]["好评"] for row in predicted]
    assert result.metrics == scores([row["prediction"] for row in predicted], chances)
    assert result.baseline == scores([max(gold, key=gold.count)] * 30, [0] * 30)
    assert result.metrics["accuracy"] > 0.9


def test_a_useless_model_ends_with_warnings(project):
    write(project, "train.csv", [*rows(40, 0), *rows(30, 1)[:3]])
    settings = ("class_weights={好评: 1000}", "optimizer.lr=0.1")
    overlap, one_class, baseline = texts.trainer(project, *settings).fit(project / "out", procs=1).warnings
    assert "overlaps the training data in 3 of its 30 rows" in overlap
    assert "predicts one class, '好评'" in one_class
    assert "does not beat the baseline" in baseline


@pytest.mark.parametrize("kind", ["bert", "nezha", pytest.param("distilbert", marks=pytest.mark.slow)])
def test_from_a_masked_lm_to_a_pipeline_with_the_same_outputs(project, kind):
    pretraining = ("task=mlm", f"architecture={{model_type: {kind}, initializer_range: 0.3}}", "data.valid=null")
    texts.trainer(project, *pretraining, "train.steps=1").fit(project / "mlm", procs=1)
    texts.trainer(project, "model=mlm", "pretrained=true", "data.max_length=20").fit(project / "out", procs=1)
    pipeline = transformers.pipeline("text-classification", str(project / "out" / "model"), top_k=None)
    theirs = pipeline([{"text": title, "text_pair": body} for title, body, _ in rows(30, 1)], truncation=True)
    for ours, scores in zip(texts.predict(project, "out", "valid.csv"), theirs, strict=True):
        assert ours["probabilities"] == pytest.approx({each["label"]: each["score"] for each in scores}, abs=1e-5)


@pytest.mark.parametrize(
    ("cells", "names", "kept"),
    [
        ([" pos ", "pos", "NA", ""], ["NA", "pos"], [1, 1, 0]),
        (["10", "2.0", "2", '"2,0"', "nan", " "], ["2", "10"], [1, 0, 0, 0]),
        (["1.1", "1.10", "01", "1"], ["01", "1", "1.1", "1.10"], [2, 3, 0, 1]),
        (["TRUE", "False", "true"], ["false", "true"], [1, 0, 1]),
    ],
)
def test_labels_are_read_as_people_write_them(project, capsys, cells, names, kept):
    write(project, "train.csv", [*(("", "好", cell) for cell in cells), (" ", "", "other")])
    trainer = texts.trainer(project, "data.valid=null", "class_weights=balanced")
    assert list(trainer.model().config.id2label.values()) == names
    assert trainer.data.values("label").tolist() == kept
    assert trainer.facts["class_weights"] == pytest.approx(len(kept) / len(names) / np.bincount(kept))
    said = capsys.readouterr().out
    assert ("no text" in said, "no label" in said) == (True, len(kept) < len(cells))


def test_an_unseen_label_is_refused_at_its_line_even_with_cached_tokens(project):
    texts.trainer(project)
    write(project, "train.csv", [("好", "好", "好评"), ("不", "不", "差评了")])
    line = 2 + [row[2] for row in rows(30, 1)].index("差评")
    with pytest.raises(DataError, match=f"valid.csv, line {line}: the label '差评' .* Did you mean '差评了'"):
        texts.trainer(project)


@pytest.mark.parametrize(
    ("override", "error", "words"),
    [
        ("class_weights={中评: 2}", ConfigError, "'中评' is no label"),
        ("class_weights={好评: -1}", ConfigError, "positive number"),
        ("class_weights=even", ConfigError, "should be balanced"),
        ("data.label=null", ConfigError, "data.label"),
        ("data.train=sorted.csv", DataError, "every row has the label '1'"),
    ],
)
def test_bad_input_is_named(project, override, error, words):
    write(project, "sorted.csv", [("好", "好", 1), ("不", "不", 1.0)])
    with pytest.raises(error, match=words):
        texts.trainer(project, override)
