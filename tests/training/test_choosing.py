"""The best model, an early stop, and the loss scale of fp16."""

import json
import shutil

import pytest
import torch
import toys
from trainings import both, saved

import samerun
from samerun.checkpoints import own
from samerun.errors import CheckpointError, ConfigError, NonFinite
from samerun.training import loss_scale
from samerun.training.evaluation import since_best


def scored(framework="torch", baseline=None, **train):
    """`size` is that of a running mean, which grows from 0 for these few steps. As a loss it is best at once."""

    def summarize(results):
        size = sum(float(abs(result).sum()) for result in results)
        return {"size": size, "size_loss": size}

    def running_mean(model, batch):
        return model.norm.running_mean if framework == "torch" else model.norm._mean

    metrics = samerun.Metrics(running_mean, summarize, baseline)
    train = {"steps": 12, "eval_every": 2, "save_every": 1, "keep": 12, **train}
    return toys.trainer(framework, train=train, valid=toys.Points(8, 1), metrics=metrics)


def test_best_by_names_the_metric_of_the_best_model(tmp_path):
    assert scored().fit(tmp_path / "first", procs=1).best["step"] == 12
    assert scored(best_by="size_loss").fit(tmp_path / "named", procs=1).best["step"] == 2


@both
def test_an_early_stop_comes_at_the_same_step_after_any_kill(tmp_path, framework):
    settings = {"best_by": "size_loss", "patience": 2}
    result = scored(framework, **settings).fit(tmp_path / "unbroken", procs=1)
    assert (result.steps, result.best["step"]) == (6, 2)
    for step, procs in ((3, 1), (4, 2), (6, 1)):
        later = [own.folder_for(tmp_path, each).name for each in range(step + 1, 7)]
        run = shutil.copytree(tmp_path / "unbroken", tmp_path / str(step), ignore=shutil.ignore_patterns(*later))
        assert scored(framework, **settings).fit(run, procs=procs, resume=True).steps == 6
        assert saved(run) == saved(tmp_path / "unbroken")
    with pytest.raises(CheckpointError, match=r"train\.eval_every: was 2, is now 1"):
        scored(framework, **settings, eval_every=1).fit(run, procs=1, resume=True)


@pytest.mark.parametrize(
    ("values", "count"), [([1], 0), ([1, 2, 2, 1], 2), ([1, 0, 3], 0), ([float("nan"), 1, float("nan")], 1)]
)
def test_only_a_better_score_renews_the_patience(values, count):
    assert since_best([{"f1": value} for value in values], "f1") == count


@pytest.mark.parametrize(
    ("trainer", "words"),
    [
        (lambda: scored(baseline={"size": 0}, best_by="f1"), "the metrics are: size, size_loss"),
        (lambda: scored(patience=1, eval_every=0), "eval_every is 0"),
        (lambda: toys.trainer(train={"patience": 1}), "needs validation data"),
        (lambda: toys.trainer(train={"precision": "fp16"}, guard={"clip_error": 1}), "hide the overflows"),
        (lambda: toys.trainer("paddle", train={"precision": "fp16", "device": "cpu"}), "only on a GPU"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_a_step(tmp_path, trainer, words):
    with pytest.raises(ConfigError, match=words):
        trainer().fit(tmp_path, procs=1)
    assert not own.folders(tmp_path)


def test_fp16_has_the_same_bits_on_any_processes_and_its_scale_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_BEFORE_DOUBLING", 2)
    train = {"precision": "fp16", "save_every": 1, "keep": 9}
    for procs in (1, 2, 3):
        toys.trainer(train=train).fit(tmp_path / str(procs), procs=procs)
    factors = [own.read_manifest(each)[0].loop["loss_scale"]["factor"] for each in own.folders(tmp_path / "1")]
    assert factors[0] < 2**16
    assert len(set(factors)) > 1
    shutil.copytree(tmp_path / "1", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-0000000[5-9]"))
    toys.trainer(train=train).fit(tmp_path / "resumed", procs=2, resume=True)
    assert len({saved(tmp_path / name) for name in ("1", "2", "3", "resumed")}) == 1
    manifests = (json.loads((own.folder_for(tmp_path / name, 9) / own.MANIFEST_FILE).read_bytes()) for name in "13")
    assert [each["loop"]["updates"] for each in manifests] == [9, 9]


@pytest.mark.parametrize("is_coupled", [False, True])
def test_the_scale_keeps_gradients_that_fp16_would_lose(tmp_path, is_coupled):
    def moved(precision):
        torch.manual_seed(0)
        model, rows = torch.nn.Linear(4, 1, bias=False), list(torch.rand(8, 4))
        torch.nn.init.zeros_(model.weight)

        def tiny(outputs):
            return outputs.float().mean() * 1e-8

        loss = samerun.Coupled(lambda model, x: model(x), tiny) if is_coupled else lambda model, x: tiny(model(x))
        train = {"steps": 1, "precision": precision}
        trainer = samerun.Trainer(model, rows, loss, train=train, optimizer={"name": "sgd", "lr": 1e8})
        return trainer.fit(tmp_path / precision, procs=1).model.weight

    torch.testing.assert_close(moved("fp16"), moved("fp32"), rtol=0.01, atol=0)


def test_a_gradient_that_no_scale_makes_finite_ends_the_run(tmp_path):
    def loss(model, batch):
        return (model(*batch[:2]).float() * 0).sqrt().mean()

    with pytest.raises(NonFinite, match="At step 0, the gradient"):
        toys.trainer(train={"precision": "fp16"}, loss=loss).fit(tmp_path, procs=1)
