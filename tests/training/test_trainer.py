"""What the trainer computes, and that it does not depend on the processes."""

import json
import os
import time

import numpy as np
import pytest
import torch
import toys
from safetensors.numpy import load_file
from trainings import both, saved

import samerun
from samerun import api, frameworks
from samerun.errors import ConfigError, DataError, LostPeer
from samerun.training import fit


@both
def test_any_number_of_processes_gives_the_same_bits(framework, tmp_path):
    trainer = toys.trainer(framework, valid=toys.Points(20, 1))
    results = [trainer.fit(tmp_path / str(procs), procs=procs) for procs in (1, 2, 3, 4)]
    assert len({saved(tmp_path / str(procs)) for procs in (1, 2, 3, 4)}) == 1
    assert all(result.metrics == results[0].metrics for result in results)
    assert results[0].metrics["loss"] < results[0].baseline["loss"]
    assert api.diff(tmp_path / "1", tmp_path / "4").verdict.value == "identical"


@both
def test_evaluations_and_checkpoints_change_nothing_but_the_seed_does(framework, tmp_path):
    toys.trainer(framework, train={"average": 0.8}).fit(tmp_path / "plain", procs=1)
    busy = {"average": 0.8, "save_every": 1, "eval_every": 1}
    toys.trainer(framework, train=busy, valid=toys.Points(20, 1)).fit(tmp_path / "busy", procs=1)
    toys.trainer(framework, train={"average": 0.8, "seed": 1}).fit(tmp_path / "other", procs=1)
    assert saved(tmp_path / "plain") == saved(tmp_path / "busy") != saved(tmp_path / "other")
    diagnosis = api.diff(tmp_path / "plain", tmp_path / "other")
    assert (diagnosis.first_step, "train.seed: 0 against 1" in diagnosis.notes) == (0, True)


def contrastive(framework, *, recompute=False):
    def loss(left, right):
        library = __import__(framework)
        return toys.cross_entropy(framework)(left @ right.T, library.arange(len(left)))

    return samerun.Coupled(lambda model, batch: (model(*batch[:2]), model(*batch[:2])), loss, recompute)


@both
def test_a_coupled_loss_gives_the_same_bits_too(framework, tmp_path):
    toys.trainer(framework, loss=contrastive(framework)).fit(tmp_path / "one", procs=1)
    toys.trainer(framework, loss=contrastive(framework)).fit(tmp_path / "three", procs=3)
    toys.trainer(framework, loss=contrastive(framework, recompute=True)).fit(tmp_path / "again", procs=2)
    assert saved(tmp_path / "one") == saved(tmp_path / "three") == saved(tmp_path / "again")


ROWS = [(row.astype("float32"), np.int64(row[0] > 0)) for row in np.random.default_rng(0).normal(size=(11, 4))]


def plain_network(framework):
    library = __import__(framework)
    (library.manual_seed if framework == "torch" else library.seed)(0)
    return library.nn.Sequential(library.nn.Linear(4, 5), library.nn.LayerNorm(5), library.nn.Linear(5, 2))


def whole_batch(framework):
    return frameworks.backend(framework).runtime.collate(ROWS)


def assert_close(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), atol=2e-6)


def losses(framework):
    """Each kind of loss, as the trainer takes it and as a plain loop would compute it."""
    entropy = toys.cross_entropy(framework)

    def mean(model, batch):
        return entropy(model(batch[0]), batch[1])

    def of_positives(model, batch):
        return samerun.Sum((model(batch[0])[:, 0] ** 2 * (batch[1] * 1.0)).sum(), int(batch[1].sum()))

    def coupled(model):
        # The last layer's bias stands in for a learnt temperature.
        return lambda out, y: ((out @ out.T).exp().sum(1).log() * (y + 1.0)).mean() * model[2].bias.exp().sum()

    return {
        "mean": lambda model: (mean, mean),
        "sum": lambda model: (of_positives, lambda *both: of_positives(*both).total / of_positives(*both).count),
        "coupled": lambda model: (
            samerun.Coupled(lambda model, batch: (model(batch[0]), batch[1]), coupled(model)),
            lambda model, batch: coupled(model)(model(batch[0]), batch[1]),
        ),
    }


@both
@pytest.mark.parametrize("kind", ["mean", "sum", "coupled"])
def test_the_gradients_are_those_of_the_undivided_batch(framework, kind, tmp_path):
    model, reference = plain_network(framework), plain_network(framework)
    divided, undivided = losses(framework)[kind](model)
    train, optimizer = {"steps": 1, "batch_size": 11, "micro_batch": 3}, {"name": "sgd", "lr": 0.1}
    samerun.Trainer(model, ROWS, divided, train=train, optimizer=optimizer).fit(tmp_path, procs=1)
    undivided(reference, whole_batch(framework)).backward()
    for parameter in reference.parameters():
        frameworks.backend(framework).tensors.assign(parameter, parameter - 0.1 * parameter.grad)
    assert_close(model, reference)


@pytest.mark.parametrize(
    ("settings", "build"),
    [
        ({"name": "adamw", "betas": [0.8, 0.9]}, lambda groups: torch.optim.AdamW(groups, betas=(0.8, 0.9))),
        ({"name": "adam", "eps": 1e-3}, lambda groups: torch.optim.Adam(groups, eps=1e-3)),
        ({"name": "sgd"}, lambda groups: torch.optim.SGD(groups, momentum=0.9)),
        ({"name": "rmsprop", "rho": 0.9}, lambda groups: torch.optim.RMSprop(groups, alpha=0.9)),
    ],
)
def test_updates_match_a_plain_loop_with_groups_clipping_and_averaging(settings, build, tmp_path):
    model, reference = plain_network("torch"), plain_network("torch")
    loss, _ = losses("torch")["mean"](model)
    settings = {**settings, "lr": 0.01, "weight_decay": 0.5, "clip": 0.3, "groups": [{"match": "2.*", "lr": 0.03}]}
    train = {"steps": 4, "batch_size": 11, "micro_batch": 4, "average": 1}
    samerun.Trainer(model, ROWS, loss, train=train, optimizer=settings).fit(tmp_path, procs=1)

    groups = [
        {"params": [parameter], "lr": 0.03 if name[0] == "2" else 0.01, "weight_decay": 0.5 * (parameter.ndim == 2)}
        for name, parameter in reference.named_parameters()
    ]
    optimizer, average = build(groups), torch.optim.swa_utils.AveragedModel(reference)
    for _ in range(4):
        optimizer.zero_grad()
        loss(reference, whole_batch("torch")).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        optimizer.step()
        average.update_parameters(reference)
    assert_close(model, average.module)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "rmsprop"])
def test_paddle_updates_as_torch_does(name, tmp_path):
    models = {framework: plain_network(framework) for framework in ("torch", "paddle")}
    for theirs, ours in zip(models["torch"].parameters(), models["paddle"].parameters(), strict=True):
        ours.set_value(theirs.detach().numpy().T.copy())
    # Paddle's RMSProp has its epsilon under the root, so it is made too small to matter.
    settings = {"name": name, "lr": 0.01, "weight_decay": 0.5, "warmup": 3} | ({"eps": 1e-16} if name != "sgd" else {})
    for framework, model in models.items():
        loss, _ = losses(framework)["mean"](model)
        samerun.Trainer(model, ROWS, loss, train={"steps": 4}, optimizer=settings).fit(tmp_path / framework, procs=1)
    for theirs, ours in zip(models["torch"].parameters(), models["paddle"].parameters(), strict=True):
        np.testing.assert_allclose(theirs.detach().numpy().T, ours.numpy(), atol=1e-5)


def test_batch_norm_statistics_move_once_a_step(tmp_path):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    loss, _ = losses("torch")["mean"](model)
    samerun.Trainer(model, ROWS, loss, train={"steps": 1, "micro_batch": 4}).fit(tmp_path, procs=2)
    torch.testing.assert_close(model[0].running_mean, 0.1 * whole_batch("torch")[0].mean(0))
    assert model[0].num_batches_tracked == 1


def test_the_best_model_the_result_and_the_curves_are_kept(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scores = iter([0.1, 0.5, 0.9, 0.05])
    metrics = samerun.Metrics(lambda model, batch: model(*batch[:2]), lambda results: {"f1": next(scores)})
    train = {"eval_every": 3, "save_every": 3}
    result = toys.trainer(train=train, valid=toys.Points(9), metrics=metrics).fit(tmp_path, procs=1)
    at_best = load_file(tmp_path / "checkpoints" / "step-00000006" / "model.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "best" / "model.safetensors"), at_best)
    written = json.loads((tmp_path / "result.json").read_text())
    assert (written["format"], written["steps"], written["fingerprint"]) == (1, 9, result.fingerprint)
    assert (written["metrics"], written["baseline"], written["best"]["step"]) == ({"f1": 0.05}, {"f1": 0.1}, 6)
    assert "does not beat the baseline" in written["warnings"][0]
    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.step for point in curves.Scalars("train/loss")] == list(range(1, 10))
    assert [point.step for point in curves.Scalars("valid/f1")] == [0, 3, 6, 9]


def test_bf16_is_used_and_repeats(tmp_path):
    for name, precision, procs in (("one", "bf16", 1), ("two", "bf16", 2), ("full", "fp32", 1)):
        toys.trainer(train={"precision": precision}).fit(tmp_path / name, procs=procs)
    assert saved(tmp_path / "one") == saved(tmp_path / "two") != saved(tmp_path / "full")


def test_the_callers_threads_are_given_back(tmp_path):
    seen, before = set(), torch.get_num_threads()
    toys.trainer(before_loss=lambda: seen.add(torch.get_num_threads())).fit(tmp_path, procs=1)
    assert (seen, torch.get_num_threads()) == ({1}, before)


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"optimizer": {"weight_decay_rate": 0.1}}, ConfigError, "Did you mean optimizer.weight_decay?"),
        ({"optimizer": {"groups": [{"match": "frist.*"}]}}, ConfigError, "matches 'frist"),
        ({"optimizer": {"momentum": 0.9}}, ConfigError, "momentum has no effect with adamw"),
        ({"data": []}, DataError, "no samples"),
        ({"data": torch.utils.data.DataLoader([1])}, DataError, "DataLoader, which cannot be indexed"),
        ({"loss": lambda model, batch: model(*batch[:2])}, samerun.SamerunError, r"shape \[4, 2\]"),
        ({"loss": lambda model, batch: model(*batch[:2]).sum().detach()}, samerun.SamerunError, "no trainable"),
    ],
)
def test_bad_input_is_named_and_leaves_the_folder_free(fields, error, words, tmp_path):
    with pytest.raises(error, match=words):
        toys.trainer(**fields).fit(tmp_path, procs=1)
    assert toys.trainer(train={"steps": 1}).fit(tmp_path, procs=1).steps == 1


@both
def test_a_workers_error_ends_the_run_with_its_traceback(framework, tmp_path):
    def fail_in_a_worker(parent=os.getpid()):  # noqa: B008
        if os.getpid() != parent:
            raise KeyError("no such picture")

    with pytest.raises(LostPeer, match=r"(?s)process \d failed.*fail_in_a_worker.*no such picture"):
        toys.trainer(framework, before_loss=fail_in_a_worker).fit(tmp_path, procs=3)


@pytest.mark.slow
def test_a_silent_worker_ends_the_run(tmp_path):
    def hang_in_a_worker(parent=os.getpid()):  # noqa: B008
        if os.getpid() != parent:
            time.sleep(2)

    with pytest.raises(LostPeer, match="silent for 1 s"):
        toys.trainer(before_loss=hang_in_a_worker, train={"timeout": 1, "micro_batch": 10}).fit(tmp_path, procs=2)


@both
def test_a_launchers_processes_add_up_the_same_bits_as_forks(framework, tmp_path, monkeypatch):
    """They have neither pipes nor shared memory."""
    toys.trainer(framework, train={"steps": 4}).fit(tmp_path / "forks", procs=1)
    monkeypatch.setattr(fit, "ForkLinks", lambda *_: None)
    toys.trainer(framework, train={"steps": 4}).fit(tmp_path / "launched", procs=3)
    assert api.diff(tmp_path / "forks", tmp_path / "launched").verdict.value == "identical"


def test_processes_that_drift_apart_are_no_success(tmp_path):
    def meddling(model, batch):
        model.last.bias.data += batch[0].mean()
        return model(*batch[:2]).square().mean()

    with pytest.raises(samerun.SamerunError, match="hold different weights"):
        toys.trainer(loss=meddling).fit(tmp_path, procs=2)
