"""`classify` with several labels for a row."""

import json

import numpy as np
import pytest
import texts
import torch
import transformers
from sklearn import metrics
from texts import one_thread  # noqa: F401

from samerun.errors import ConfigError, DataError

TOPICS = ("房间", "早餐", "服务")


def topics(text):
    return [topic for topic in TOPICS if topic in text]


def write(project, name, count, seed):
    rows = [
        (text, "|".join(topics(text)), *(int(topic in text) for topic in TOPICS))
        for text in texts.sentences(count, seed)
    ]
    project.write(name, texts.csv_text(("text", "topics", *TOPICS), *rows))


@pytest.fixture
def project(project):
    texts.write_bert(project / "bert")
    write(project, "train.csv", 40, 0)
    write(project, "valid.csv", 30, 1)
    data = {"train": "train.csv", "valid": "valid.csv", "text": "text", "label": "topics", "label_separator": "|"}
    train = {"steps": 4, "batch_size": 16, "micro_batch": 4, "eval_every": 0}
    texts.write_config(
        project, task="classify", model="bert", pretrained=False, data=data | {"max_length": 32}, train=train
    )
    return project


IN_COLUMNS = (f"data.label=[{', '.join(TOPICS)}]", "data.label_separator=null")


def test_a_separator_columns_and_json_lists_give_the_same_data(project):
    lines = [json.dumps({"text": text, "topics": topics(text)}) for text in texts.sentences(40, 0)]
    project.write("train.jsonl", "\n".join(lines))
    trainers = [texts.trainer(project, *each) for each in ((), IN_COLUMNS, ("data.train=train.jsonl",))]
    assert len({trainer.data.fingerprint for trainer in trainers}) == 1
    expected = [int(topic in text) for text in texts.sentences(40, 0) for topic in TOPICS]
    assert trainers[0].data.values("label").tolist() == expected


def test_neither_the_number_of_processes_nor_a_stop_changes_a_bit(project):
    assert len(set(texts.weights_three_ways(project, "class_weights=balanced"))) == 1


def test_the_loss_is_that_of_transformers_on_the_undivided_batch(project):
    def loss(trainer, model):
        batch = trainer.collate([trainer.data[index] for index in range(40)])
        return model(**batch | {"labels": batch["labels"].view(40, -1).float()}).loss

    torch.testing.assert_close(*texts.step_and_undivided(project, loss))


def test_it_learns_and_its_scores_are_those_of_its_predictions_and_of_a_pipeline(project):
    write(project, "train.csv", 300, 0)
    settings = ("train={steps: 120, eval_every: 0, micro_batch: 32}", "optimizer.lr=1e-2")
    result = texts.trainer(project, *settings).fit(project / "out", procs=1)
    predicted = texts.predict(project, "out", "valid.csv")
    truth = np.array([[topic in row["text"] for topic in TOPICS] for row in predicted])

    def scores(given):
        f1 = {
            f"{kind}_f1": metrics.f1_score(truth, given, average=kind, zero_division=0) for kind in ("micro", "macro")
        }
        return f1 | {"accuracy": metrics.accuracy_score(truth, given)}

    assert result.metrics == pytest.approx(
        scores([[each in row["prediction"] for each in TOPICS] for row in predicted])
    )
    constants = [scores([answer] * len(truth)) for answer in np.ndindex(2, 2, 2)]
    assert result.baseline == pytest.approx({name: max(each[name] for each in constants) for name in result.metrics})
    assert result.metrics["micro_f1"] > result.baseline["micro_f1"] + 0.1
    pipeline = transformers.pipeline("text-classification", str(project / "out" / "model"), top_k=None)
    for ours, theirs in zip(predicted, pipeline([row["text"] for row in predicted]), strict=True):
        assert ours["probabilities"] == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-5)


def test_rows_that_are_set_aside_leave_every_label_to_train_on(project):
    trainer = texts.trainer(project, "data.valid=0.25")
    assert (len(trainer.data), len(trainer.valid)) == (30, 10)
    assert trainer.data.values("label").reshape(-1, 3).any(0).all()


@pytest.mark.parametrize(
    ("row", "settings", "error", "words"),
    [
        ("好,房间|位置,1,0,0", (), DataError, "valid.csv, line 2: the label '位置' does not occur"),
        ("好,房间,yes,0,0", IN_COLUMNS, DataError, "line 2: '房间' is 'yes', but"),
        ("好,房间,1,0,0", IN_COLUMNS[:1], ConfigError, "label_separator is for one column"),
        ("好,房间,1,0,0", ("data.label=[房间, 房间]",), ConfigError, "each column once"),
    ],
)
def test_bad_input_is_named(project, row, settings, error, words):
    project.write("valid.csv", f"text,topics,{','.join(TOPICS)}\n{row}\n")
    with pytest.raises(error, match=words):
        texts.trainer(project, *settings)
