"""The guard as a callback, on the real libraries."""

import importlib
import pickle
import shutil
import sys

import fitters
import numpy as np
import pytest
import torch
from ckpt_models import as_json
from fitters import HuggingFace, Lightning, Paddle, batches

import samerun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(params=[HuggingFace, Lightning, Paddle])
def library(request, tmp_path):
    return request.param(tmp_path)


def done(guard):
    return [(event.step, event.action.value) for event in guard.events]


def is_finite(state):
    return all(np.isfinite(values).all() for values in state)


def test_a_bad_batch_leaves_no_trace(library, caplog):
    data, guard = batches(range(8), bad={0, 4}), library.guard()
    assert not is_finite(library.fit(data))
    assert library.fit(data, guard) == library.fit(batches([1, 2, 3, 5, 6, 7]))
    assert done(guard) == [(0, "skip"), (4, "skip")]
    assert "step 4: the loss is nan; skipped the update" in caplog.text


@pytest.mark.parametrize("bad", [2, 3])
@pytest.mark.slow
def test_under_accumulation_the_whole_update_is_skipped(library, bad):
    guard = library.guard()
    guarded = library.fit(batches(range(7), bad={bad}), guard, accumulate=2)
    assert guarded == library.fit(batches([0, 1, 4, 5, 6]), accumulate=2)
    assert [event.message for event in guard.events] == ["step 1: the loss is nan; skipped the update"]


@pytest.mark.slow
def test_a_scalers_overflows_are_left_to_it_and_a_bad_batch_is_not(library):
    guard = library.guard()
    guarded = library.fit(batches(range(16)), guard, amp=True)
    assert guarded == library.fit(batches(range(16)), amp=True) != library.fit(batches(range(16)))
    assert not guard.events
    assert library.fit(batches(range(17), bad={16}), guard, amp=True) == guarded
    assert [event.action.value for event in guard.events] == ["skip"]


@pytest.mark.slow
def test_limits_apply_to_the_unscaled_gradients(library):
    """Under a scaler's factor every step would be clipped, and without it none is."""
    data = batches(range(12))
    assert library.fit(data, library.guard(clip_norm=100), amp=True) == library.fit(data, amp=True)
    assert library.fit(data, library.guard(clip_norm=0.1), amp=True) != library.fit(data, amp=True)


@pytest.mark.slow
def test_a_spike_is_clipped(library):
    guard = library.guard()
    assert library.fit(batches(range(16), spike={14}), guard) != library.fit(batches(range(16), spike={14}))
    assert done(guard) == [(14, "clip")]


@pytest.mark.parametrize("step", [pytest.param(3, marks=pytest.mark.slow), 8])
def test_a_resumed_run_rolls_back_as_the_unbroken_one(library, step):
    data, first, second = batches(range(11), bad=range(4, 9)), library.guard(), library.guard()
    unbroken = library.fit(data, first, save=True)
    assert done(first)[-1] == (8, "roll back")
    assert unbroken == library.fit(batches([0, 9, 10]))
    assert library.fit(data, second, resume=step) == unbroken
    assert done(second) == [event for event in done(first) if event[0] >= step]


@pytest.mark.slow
def test_it_can_join_a_run_that_was_saved_without_it(library):
    data = batches(range(4))
    unbroken = library.fit(data, save=True)
    assert library.fit(data, library.guard(), resume=2, save=True) == unbroken


@pytest.mark.slow
def test_its_state_does_not_confuse_the_reader_of_checkpoints(library, tmp_path):
    library.fit(batches(range(3)), library.guard(), save=True)
    found = as_json(tmp_path, "inspect", library.checkpoint(3))
    assert (found.status, found.optimizer, found.step) == (0, "adam", 3)
    assert found.tensors == (8 if isinstance(library, Paddle) else 9)


def test_it_gives_up_with_a_diagnosis(library):
    with pytest.raises(samerun.NonFinite, match="No step has been finite"):
        library.fit(batches(range(9), bad=range(9)), library.guard())
    with pytest.raises(samerun.SamerunError, match="clip_norm is 0"):
        library.guard(clip_norm=0)


def test_a_missing_library_gives_the_command(library, monkeypatch):
    name = library.module.rpartition(".")[2]
    library.guard()
    monkeypatch.delitem(sys.modules, library.module)
    for hidden in (name, f"{name}.pytorch", f"pytorch_{name}"):
        monkeypatch.setitem(sys.modules, hidden, None)
    with pytest.raises(ImportError, match=rf"needs {name}.* pip install \S*{name}"):
        importlib.import_module(library.module)


@pytest.mark.slow
def test_a_bert_batch_in_which_nothing_is_masked_is_skipped(tmp_path):
    """Its loss is NaN and its gradients are finite, so only the loss tells."""
    import transformers

    def fit(masked, guard=None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "num_hidden_layers": 1}
        quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=9, **sizes, **quiet))
        trainer = library.trainer([], guard, model=model, per_device_train_batch_size=1)
        trainer.train_dataset = [{"input_ids": [1, 2, 3], "labels": [-100, label, -100]} for label in masked]
        trainer.train()
        return fitters.plain(model, trainer.optimizer)

    library = HuggingFace(tmp_path)
    assert fit([4, -100, 5], guard := library.guard()) == fit([4, 5]) != fit([4, -100, 5])
    assert [event.message for event in guard.events] == ["step 1: the loss is nan; skipped the update"]


@pytest.mark.slow
def test_the_trainers_own_clipping_and_restored_callbacks(tmp_path):
    library, data = HuggingFace(tmp_path), batches(range(11), bad=range(4, 9))
    options = {"max_grad_norm": 1.0, "restore_callback_states_from_checkpoint": True}
    unbroken = library.fit(data, library.guard(clip_value=0.2), save=True, **options)
    assert unbroken == library.fit(batches([0, 9, 10]), library.guard(clip_value=0.2), **options)
    assert library.fit(data, library.guard(clip_value=0.2), resume=6, **options) == unbroken


@pytest.mark.slow
def test_the_trainer_finds_the_state_of_its_own_run_only(tmp_path, caplog):
    ours, other, data = HuggingFace(tmp_path / "a"), HuggingFace(tmp_path / "b"), batches(range(11), bad=range(4, 9))
    unbroken = ours.fit(data, ours.guard(), save=True)
    other.fit(batches(range(20, 24)), other.guard(), save=True)
    assert ours.fit(data, ours.guard(), resume=3, output_dir=str(other.folder)) == unbroken
    shutil.copy(other.checkpoint(3) / "samerun.guard", ours.checkpoint(3))
    ours.fit(data[:4], ours.guard(), resume=3)
    assert "found no samerun.guard of step 3" in caplog.text
    (ours.checkpoint(3) / "samerun.guard").write_bytes(b"PK")
    with pytest.raises(samerun.SamerunError, match=r"samerun\.guard cannot be read"):
        ours.fit(data, ours.guard(), resume=3)


def test_afterwards_the_model_and_the_callback_can_be_pickled(tmp_path):
    library, model = HuggingFace(tmp_path), fitters.Regressor()
    library.fit(batches(range(3)), guard := library.guard(clip_error=0.01), model=model)
    assert not any(module._forward_hooks for module in pickle.loads(pickle.dumps((guard, model)))[1].modules())


def test_sharded_training_is_refused(tmp_path):
    from torch.distributed.fsdp import FSDPModule

    library, model = HuggingFace(tmp_path), fitters.Regressor()
    model.spare = torch.nn.Identity()
    model.spare.__class__ = type("Sharded", (torch.nn.Identity, FSDPModule), {})  # as `fully_shard` does
    with pytest.raises(samerun.SamerunError, match="under FSDP"):
        library.fit(batches(range(2)), library.guard(), model=model)


@pytest.mark.slow
def test_a_compiled_model_is_not_compiled_again_for_each_batch(tmp_path):
    library, graphs = HuggingFace(tmp_path), []
    model, guard = fitters.Regressor(), library.guard()
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    guarded = library.fit(batches(range(36), bad={13}), guard, model=model, accumulate=12)
    assert guarded == library.fit(batches([*range(12), *range(24, 36)]), accumulate=12)
    assert len(graphs) == 1 and "the loss is nan" in guard.events[0].message


def test_lightning_under_its_older_name(tmp_path):
    library, name = Lightning(tmp_path), "pytorch_lightning"
    guarded = library.fit(batches(range(3), bad={1}), library.guard(), model=library.model(name), package=name)
    assert guarded == library.fit(batches([0, 2]))


@pytest.mark.parametrize(("amp", "accumulate"), [(False, 1), (True, 1), (True, 2)])
@pytest.mark.slow
def test_lightning_with_a_fused_optimizer_and_steps_that_return_none(tmp_path, amp, accumulate):
    library = Lightning(tmp_path)
    data, guard, options = batches(range(20)), library.guard(clip_norm=100), {"amp": amp, "accumulate": accumulate}
    data[17] = (None, None)
    guarded = library.fit(
        data + batches([0], bad={0}) + data[17:18] * (accumulate == 1),
        guard,
        model=library.model(fused=True),
        **options,
    )
    assert guarded == library.fit(data, model=library.model(fused=True), **options)
    assert len(guard.events) == 1


def test_lightning_with_two_optimizers_by_hand(tmp_path):
    library = Lightning(tmp_path)

    class Manual(type(library.model())):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.net[:2], self.net[2])]

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(super().training_step(batch))
            for optimizer in self.optimizers():
                optimizer.step()

    guard = library.guard()
    guarded = library.fit(batches(range(4), bad={2}), guard, model=Manual())
    assert guarded == library.fit(batches([0, 1, 3]), model=Manual())
    assert done(guard) == [(2, "skip")] * 2


def test_lightning_with_lbfgs_is_refused(tmp_path):
    library = Lightning(tmp_path)
    model = library.model()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    with pytest.raises(samerun.SamerunError, match="L-BFGS"):
        library.fit(batches(range(2)), library.guard(), model=model)


def test_paddle_judges_no_evaluation_and_fits_again_after_giving_up(tmp_path):
    import paddle

    def tensors(data):
        return [[paddle.to_tensor(part) for part in batch] for batch in data]

    guard, model = Paddle(tmp_path).guard(), paddle.Model(paddle.nn.Linear(3, 1))
    model.prepare(paddle.optimizer.SGD(parameters=model.parameters()), paddle.nn.MSELoss())
    with pytest.raises(samerun.NonFinite):
        model.fit(tensors(batches(range(9), bad=range(9))), verbose=0, callbacks=guard)
    guard.events.clear()
    model.fit(tensors(batches(range(2))), tensors(batches([0], bad={0})), epochs=2, verbose=0, callbacks=guard)
    assert not guard.events and isinstance(model._loss, paddle.nn.MSELoss)


def test_paddles_own_checkpoints_get_the_state(tmp_path):
    import paddle

    library, model = Paddle(tmp_path), paddle.Model(paddle.nn.Linear(3, 1))
    model.prepare(paddle.optimizer.SGD(parameters=model.parameters()), paddle.nn.MSELoss())
    data = [[paddle.to_tensor(part) for part in batch] for batch in batches(range(3))]
    model.fit(data, epochs=2, verbose=0, save_dir=str(tmp_path), callbacks=library.guard())
    steps = {path.stem: paddle.load(str(path))["guards"][0]["policy"]["step"] for path in tmp_path.glob("*.pdguard")}
    assert steps == {"0": 3, "1": 6, "final": 6}
    with pytest.raises(samerun.SamerunError, match=r"there is no .*7\.pdparams"):
        library.guard(resume=tmp_path / "7")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["HuggingFace", "Lightning"])
def test_two_ranks_skip_together(project, kind):
    shutil.copy(fitters.__file__, project.folder)
    project.environment["GLOO_SOCKET_IFNAME"] = "lo"
    project.script(f"""
        import json, os, pathlib, fitters
        library = fitters.{kind}(pathlib.Path("out"))
        options = {{"devices": 2, "strategy": "ddp"}} if "{kind}" == "Lightning" else {{"ddp_backend": "gloo"}}
        state = library.fit(fitters.batches(range(8), bad={{3}}), guard := library.guard(), save=True, **options)
        result = json.dumps([state[:2], [event.action for event in guard.events]], allow_nan=False)
        pathlib.Path(os.environ["RANK"]).write_text(result)
    """)
    local = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    result = project.call("torchrun", "--nproc-per-node=2", *local, "train.py")
    assert result.returncode == 0, result.stderr
    assert (project / "0").read_text() == (project / "1").read_text()
    assert (project / "0").read_text().endswith('["skip"]]')
