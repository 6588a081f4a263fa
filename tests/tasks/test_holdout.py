"""`data.valid` as a share of the training rows."""

import collections
import random

import pytest
import texts
from texts import one_thread  # noqa: F401

from samerun.errors import ConfigError, DataError
from samerun.tasks import holdout

LABELS = ["common"] * 900 + ["rare"] * 90 + ["rarer"] * 9 + ["once"]
ROWS = [(holdout.key_of([f"text {number}"]), [label]) for number, label in enumerate(LABELS)]


def chosen(rows, share=0.1, seed=0):
    return holdout.choose(rows, share, seed, print)


def test_each_label_gives_its_share_and_keeps_a_row():
    keys = chosen(ROWS)
    assert collections.Counter(label for key, (label,) in ROWS if key in keys) == {"common": 90, "rare": 9, "rarer": 1}
    most = chosen(ROWS, 0.999)
    assert {label for key, (label,) in ROWS if key not in most} == set(LABELS)


def test_the_seed_decides_and_the_order_does_not():
    assert chosen(ROWS) == chosen(random.Random(0).sample(ROWS, len(ROWS))) != chosen(ROWS, seed=1)


def test_further_rows_leave_most_of_the_choice_as_it_was():
    assert len(chosen(ROWS[50:]) - chosen(ROWS)) < 10


def test_copies_have_one_key_and_count_as_rows():
    assert (
        holdout.key_of(["\uff27ood  Room", "b"])
        == holdout.key_of([" b", "good room"])
        != holdout.key_of(["good roomb"])
    )
    assert len(chosen(ROWS[:100] * 5)) == 10


def test_a_share_that_takes_no_row_is_refused():
    with pytest.raises(DataError, match="sets 0 of the 3 rows aside"):
        chosen(ROWS[:3])


@pytest.fixture
def project(project):
    texts.write_bert(project / "bert")
    rows = [(first, second, int(kept > 2)) for first, second, kept in texts.scored_pairs(40)]
    project.write("train.csv", texts.csv_text(("a", "b", "y"), *rows, *rows[:20]))
    data = {"train": "train.csv", "valid": 0.25, "text": ["a", "b"], "label": "y", "max_length": 24}
    train = {"steps": 4, "batch_size": 16, "micro_batch": 4, "eval_every": 0}
    texts.write_config(project, task="classify", model="bert", pretrained=False, data=data, train=train)
    return project


@pytest.mark.parametrize(
    "settings",
    [["task=classify"], ["task=mlm"], ["task=pair"], ["task=pair", "objective=cosent"], ["task=simcse"]],
    ids=" ".join,
)
def test_every_task_validates_on_rows_that_it_does_not_train_on(project, settings):
    trainer = texts.trainer(project, *settings, "train.steps=1")
    samples_per_row = 2 if settings == ["task=simcse"] else 1
    assert (len(trainer.data) / samples_per_row, len(trainer.valid)) in ((45, 15), (46, 14))
    result = trainer.fit(project / "out", procs=1)
    assert result.metrics
    assert not any("overlaps" in warning for warning in result.warnings)


def test_all_the_settings_for_choosing_a_model_keep_the_bits(project):
    settings = (
        "class_weights=balanced",
        "train={steps: 9, batch_size: 16, micro_batch: 4, eval_every: 2, patience: 2}",
    )
    settings += ("train.precision=fp16", "data.fill=好")
    assert len(set(texts.weights_three_ways(project, *settings, when_stopped=(), stop_at_batch=30))) == 1
    assert texts.trainer(project, *settings).train.best_by == "macro_f1"


@pytest.mark.parametrize("share", ["0", "1", "10"])
def test_a_number_that_is_no_share_is_refused(project, share):
    with pytest.raises(ConfigError, match="between 0 and 1"):
        texts.trainer(project, f"data.valid={share}")
