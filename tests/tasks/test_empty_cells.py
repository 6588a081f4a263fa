"""A model is trained and served on the same inputs, also where one of its two texts is empty."""

import dataclasses
import json
import shutil

import pytest
import texts
import torch
import transformers
from texts import one_thread  # noqa: F401

from samerun.api import training
from samerun.checkpoints import own
from samerun.errors import ConfigError

ROWS = [("", "房间很干净", 1), ("酒店", "", 0), (" ", "早餐不好", 0), ("位置", "很方便", 1)] * 3


@pytest.fixture
def project(project):
    texts.write_bert(project / "bert")
    project.write("train.csv", texts.csv_text(("title", "body", "label"), *ROWS))
    texts.write_config(
        project,
        task="classify",
        model="bert",
        pretrained=False,
        architecture={"initializer_range": 0.5},
        data={"train": "train.csv", "text": ["title", "body"], "label": "label", "max_length": 16},
        train={"steps": 4, "batch_size": 4, "save_every": 2},
    )
    return project


def served(project, rows):
    """What transformers gives for a batch of these rows."""
    folder = project / "out" / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        inputs = tokenizer(*map(list, zip(*rows, strict=True)), padding=True, return_tensors="pt")
        return inputs, model(**inputs).logits.softmax(1)[:, 1].tolist()


def predicted(project):
    return [row["probabilities"]["1"] for row in texts.predict(project, "out", "train.csv")]


@pytest.mark.parametrize("fill", [None, "好"])
def test_training_and_prediction_encode_as_transformers_does(project, fill):
    trainer = texts.trainer(project, *([f"data.fill={fill}"] if fill else []))
    trainer.fit(project / "out", procs=1)
    inputs, expected = served(project, [[text if text.strip() else fill or text for text in row[:2]] for row in ROWS])
    batch = trainer.collate([trainer.data[index] for index in range(len(ROWS))])
    assert all(torch.equal(batch[name], inputs[name]) for name in inputs)
    assert predicted(project) == pytest.approx(expected, abs=1e-6)


def test_a_masked_lm_fills_in_the_input_that_it_was_trained_on(project):
    trainer = texts.trainer(project, "task=mlm", "masking={whole_word: true, rate: 0.9}")
    assert trainer.data[0]["types"].tolist() == [0, 0, 1, 1, 1, 1, 1, 1]
    model = trainer.fit(project / "out", procs=1).model
    project.write("masked.csv", texts.csv_text(("title", "body"), ("", "[MASK]好"), ("[MASK]好", "")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(project / "out" / "model")
    inputs = tokenizer(["", "[MASK]好"], ["[MASK]好", ""], return_tensors="pt")
    chances = model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id].softmax(1)
    best = [row["candidates"][0][0]["probability"] for row in texts.predict(project, "out", "masked.csv")]
    assert best == pytest.approx(chances[:, len(texts.SPECIAL) :].amax(1).tolist(), abs=1e-6)


def test_a_card_of_format_1_leaves_an_empty_text_out(project):
    texts.trainer(project).fit(project / "out", procs=1)
    path = project / "out" / "model" / "samerun.json"
    card = json.loads(path.read_bytes())
    del card["skip_empty"]
    path.write_text(json.dumps(card | {"format": 1}))
    alone = served(project, [[ROWS[0][1]], [ROWS[1][0]]])[1]
    assert predicted(project)[:2] == pytest.approx(alone, abs=1e-6)
    assert alone != pytest.approx(served(project, [row[:2] for row in ROWS[:2]])[1], abs=1e-3)


def test_a_checkpoint_of_format_1_goes_on_with_the_tokens_that_it_began_with(project):
    texts.trainer(project, "data.skip_empty=true").fit(project / "unbroken", procs=1)
    run = shutil.copytree(project / "unbroken", project / "out", ignore=shutil.ignore_patterns("model", "step-*"))
    checkpoint = own.read(own.folder_for(project / "unbroken", 2))
    del checkpoint.manifest.settings["data.skip_empty"], checkpoint.manifest.loop["scores"]
    old = dataclasses.replace(checkpoint, manifest=dataclasses.replace(checkpoint.manifest, format=1))
    own.write(own.folder_for(run, 2), old)
    for _ in range(2):  # the second time from a checkpoint of today
        assert training.command(project / "config.yaml", run, procs=1, resume=True, init_from=None, overrides=[]) == 0
        assert texts.weights(run) == texts.weights(project / "unbroken")
    assert json.loads((run / "model" / "samerun.json").read_bytes())["skip_empty"]


def test_a_blank_fill_is_refused(project):
    with pytest.raises(ConfigError, match=r"data\.fill .* not blank"):
        texts.trainer(project, "data.fill=' '")
