import errno
import itertools
import os
import pickle

import numpy
import paddle
import pytest
import safetensors.torch
import torch
from ckpt_models import (
    PaddleNet,
    TorchNet,
    as_json,
    ckpt,
    convert,
    in_paddle,
    in_torch,
    refusal,
    same,
    save_paddle,
    save_torch,
    train,
    values,
)

NEXT = range(5, 15)
TWINS = [
    ("Adam", {}, "Adam", {}, []),
    ("Adam", {"betas": (0.5, 0.99)}, "Adam", {"beta1": 0.5, "beta2": 0.99}, []),
    ("Adam", {"amsgrad": True}, "Adam", {"amsgrad": True}, []),
    ("AdamW", {}, "AdamW", {}, ["--set", "weight_decay=0.01"]),
    ("SGD", {"momentum": 0.9}, "Momentum", {}, []),
    ("Adagrad", {"eps": 1e-6}, "Adagrad", {}, []),
    ("Adamax", {}, "Adamax", {}, []),
    ("Adadelta", {"rho": 0.95}, "Adadelta", {}, []),
    (
        *("RMSprop", {"alpha": 0.95, "eps": 1e-12, "momentum": 0.5}),
        *("RMSProp", {"epsilon": 1e-24, "momentum": 0.5}),
        ["--set", "eps=1e-12", "--set", "momentum=0.5"],
    ),
]
twins = pytest.mark.parametrize(("torch_kind", "torch_options", "paddle_kind", "paddle_options", "settings"), TWINS)


@pytest.fixture(autouse=True)
def as_a_fresh_process():
    with paddle.utils.unique_name.guard():
        yield


def load_paddle(model, path):
    assert model.set_state_dict(paddle.load(str(path))) == ([], [])
    return model


@twins
def test_a_torch_run_continues_in_paddle(tmp_path, torch_kind, torch_options, paddle_kind, paddle_options, settings):
    model, optimizer = in_torch(torch_kind, 5, **torch_options)
    convert(save_torch(tmp_path / "run.pt", model, optimizer), tmp_path / "port.pdparams")
    port, port_optimizer = in_paddle(paddle_kind, **paddle_options)
    load_paddle(port, tmp_path / "port.pdparams")
    port_optimizer.set_state_dict(paddle.load(str(tmp_path / "port.pdopt")))
    assert train(port, port_optimizer, NEXT) == pytest.approx(train(model, optimizer, NEXT), abs=1e-5)
    assert ckpt("diff", tmp_path / "run.pt", tmp_path / "port").status == 0


@twins
def test_a_paddle_run_continues_in_torch(tmp_path, torch_kind, torch_options, paddle_kind, paddle_options, settings):
    model, optimizer = in_paddle(paddle_kind, 5, conv_name="conv1_1_weights", **paddle_options)
    convert(save_paddle(tmp_path / "run", model, optimizer), tmp_path / "port.pt", "--set", "lr=0.01", *settings)
    port, port_optimizer = in_torch(torch_kind, **torch_options)
    bundle = torch.load(tmp_path / "port.pt", weights_only=True, mmap=True)
    port.load_state_dict(bundle["model"])
    port_optimizer.load_state_dict(bundle["optimizer"])
    assert train(port, port_optimizer, NEXT) == pytest.approx(train(model, optimizer, NEXT), abs=1e-5)


def test_a_torch_target_lends_its_optimizers_settings(tmp_path):
    model, optimizer = in_paddle(steps=5)
    port, port_optimizer = in_torch()
    fresh = save_torch(tmp_path / "fresh.pt", port, port_optimizer)
    assert "ASSUMED" not in convert(
        save_paddle(tmp_path / "run", model, optimizer), tmp_path / "port.pt", "--like", fresh
    )
    bundle = torch.load(tmp_path / "port.pt")
    port.load_state_dict(bundle["model"])
    port_optimizer.load_state_dict(bundle["optimizer"])
    assert train(port, port_optimizer, NEXT) == pytest.approx(train(model, optimizer, NEXT), abs=1e-5)


def test_an_optimizer_in_a_file_of_its_own(tmp_path):
    model, optimizer = in_torch(steps=5)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert "--weights" in refusal("convert", tmp_path / "optimizer.pt", tmp_path / "a.pdopt")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    convert(tmp_path / "optimizer.pt", tmp_path / "a.pdopt")
    assert "ASSUMED lr=0.001" in convert(tmp_path / "a.pdopt", tmp_path / "back.pt")
    convert(tmp_path / "optimizer.pt", tmp_path / "slots.safetensors")
    convert(tmp_path / "slots.safetensors", tmp_path / "again.pt")
    for name in ("back.pt", "again.pt"):
        torch.testing.assert_close(
            torch.load(tmp_path / name)["state"], optimizer.state_dict()["state"], atol=0, rtol=0
        )


def test_weight_decay_groups_and_a_schedule_move_to_a_target_with_shifted_names(tmp_path):
    model = TorchNet()
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == wanted]} for wanted in (False, True)]
    optimizer = torch.optim.Adam(groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in range(5):
        train(model, optimizer, [step])
        scheduler.step()
    PaddleNet()
    port, port_optimizer = in_paddle(learning_rate=paddle.optimizer.lr.StepDecay(0.01, 2, 0.5))
    paddle.save(port.state_dict(), str(tmp_path / "fresh.pdparams"))
    save_torch(tmp_path / "run.pt", model, optimizer, scheduler=scheduler.state_dict())
    convert(tmp_path / "run.pt", tmp_path / "port.pdparams", "--like", tmp_path / "fresh.pdparams")
    load_paddle(port, tmp_path / "port.pdparams")
    port_optimizer.set_state_dict(paddle.load(str(tmp_path / "port.pdopt")))
    assert train(port, port_optimizer, NEXT) == pytest.approx(train(model, optimizer, NEXT), abs=1e-5)


def test_groups_that_could_be_swapped_are_not_guessed(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam([{"params": layer.parameters()} for layer in reversed(model)])
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save_torch(tmp_path / "run.pt", model, optimizer)
    assert "by position" in refusal("convert", tmp_path / "run.pt", tmp_path / "a.pdopt")
    assert "optimizer was NOT converted" in convert(tmp_path / "run.pt", tmp_path / "a.pdparams")
    assert not (tmp_path / "a.pdopt").exists()


def sequence_model(nn):
    first = {"batch_first": True} if nn is torch.nn else {}
    both = {"bidirectional": True} if nn is torch.nn else {"direction": "bidirect"}
    return nn.Sequential(
        nn.Embedding(4, 4),
        nn.Linear(4, 4, **{"bias" if nn is torch.nn else "bias_attr": False}),
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, **first),
        nn.LSTM(4, 3, 2, **first, **both),
    )


def outputs(model):
    make = torch.tensor if isinstance(model, torch.nn.Module) else paddle.to_tensor
    return model(make([[0, 1, 2], [3, 1, 1]]))[0].detach().numpy()


def test_an_embedding_is_never_guessed(tmp_path):
    model, port = sequence_model(torch.nn), sequence_model(paddle.nn)
    torch.save(model.state_dict(), tmp_path / "m.pt")
    assert "0.weight [4, 4], 1.weight [4, 4]" in refusal("convert", tmp_path / "m.pt", tmp_path / "a.pdparams")
    assert list(tmp_path.iterdir()) == [tmp_path / "m.pt"]
    paddle.save(port.state_dict(), str(tmp_path / "fresh.pdparams"))
    convert(tmp_path / "m.pt", tmp_path / "a.pdparams", "--like", tmp_path / "fresh.pdparams")
    convert(tmp_path / "m.pt", tmp_path / "b.pdparams", "--embedding", "0", "--linear", "*")
    for name in ("a.pdparams", "b.pdparams"):
        assert numpy.allclose(outputs(load_paddle(port, tmp_path / name)), outputs(model), atol=1e-5)
        table = pickle.loads((tmp_path / name).read_bytes())["StructuredToParameterName@@"]
        assert table == {key: tensor.name for key, tensor in port.state_dict().items()}
        assert ckpt("diff", tmp_path / "m.pt", tmp_path / name).status == 0


def test_paddles_own_names_tell_an_embedding(tmp_path):
    model, port = sequence_model(paddle.nn), sequence_model(torch.nn)
    paddle.save(model.state_dict(), str(tmp_path / "m.pdparams"))
    convert(tmp_path / "m.pdparams", tmp_path / "m.pt")
    port.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True))
    assert numpy.allclose(outputs(port), outputs(model), atol=1e-5)


def test_a_decoder_layer_there_and_back(tmp_path):
    model = torch.nn.TransformerDecoderLayer(4, 2, 8)
    torch.save(model.state_dict(), tmp_path / "m.pt")
    convert(tmp_path / "m.pt", tmp_path / "m.pdparams")
    load_paddle(paddle.nn.TransformerDecoderLayer(4, 2, 8), tmp_path / "m.pdparams")
    convert(tmp_path / "m.pdparams", tmp_path / "back.pt")
    assert list(torch.load(tmp_path / "back.pt")) == list(model.state_dict())
    assert ckpt("diff", tmp_path / "m.pt", tmp_path / "back.pt").status == 0


def test_a_square_weight_of_unknown_layout_is_refused(tmp_path):
    safetensors.torch.save_file(torch.nn.Linear(2, 2).state_dict(), tmp_path / "m.safetensors")
    assert "--from" in refusal("convert", tmp_path / "m.safetensors", tmp_path / "m.pdparams")
    assert "transposed: weight" in convert(tmp_path / "m.safetensors", tmp_path / "m.pdparams", "--from", "torch")


def test_types_ties_and_views_survive(tmp_path):
    table = torch.arange(6.0).view(2, 3)
    tensors = {"a.x": table, "b.x": table, "c.x": table.t(), "d.x": torch.tensor(3), "e.x": torch.zeros(0, 2)}
    tensors |= {f"f.{kind}": table.to(getattr(torch, kind)) for kind in ("bfloat16", "half", "bool", "double")}
    torch.save({f"module.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "0.pt")
    names = ["0.pt", "1.pt", "2.pdparams", "3.safetensors", "4.pt"]
    for src, dst in itertools.pairwise(names):
        convert(tmp_path / src, tmp_path / dst)
    tied = torch.load(tmp_path / "1.pt")
    assert tied["a.x"].data_ptr() == tied["b.x"].data_ptr()
    assert paddle.load(str(tmp_path / "2.pdparams"))["f.bfloat16"].dtype == paddle.bfloat16
    assert b"numpy._core" not in (tmp_path / "2.pdparams").read_bytes()
    for back in (safetensors.torch.load_file(tmp_path / "3.safetensors"), torch.load(tmp_path / "4.pt")):
        torch.testing.assert_close(back, tensors, atol=0, rtol=0)


def test_two_paddle_tensors_of_one_name_are_not_tied(tmp_path):
    table = {"a.bias": "linear_0.b_0", "b.bias": "linear_0.b_0"}
    state = {"a.bias": numpy.zeros(2), "b.bias": numpy.ones(2), "StructuredToParameterName@@": table}
    (tmp_path / "merged.pdparams").write_bytes(pickle.dumps(state))
    convert(tmp_path / "merged.pdparams", tmp_path / "merged.pt")
    assert [tensor.tolist() for tensor in torch.load(tmp_path / "merged.pt").values()] == [[0, 0], [1, 1]]


def test_renaming_and_choosing_among_weights(tmp_path):
    average = TorchNet()
    ema = {f"net.{name}": tensor for name, tensor in average.state_dict().items()}
    torch.save({"model": TorchNet().state_dict(), "ema": ema}, tmp_path / "run.pt")
    convert(tmp_path / "run.pt", tmp_path / "ema.pt", "--key", "ema", "--rename", "net.=")
    assert same({name: tensor.numpy() for name, tensor in torch.load(tmp_path / "ema.pt").items()}, values(average))
    assert "same name" in refusal("convert", tmp_path / "run.pt", tmp_path / "x.pt", "--rename", "wide=head")


def test_nothing_is_overwritten(tmp_path, monkeypatch):
    source, other = save_torch(tmp_path / "run.pt", *in_torch(steps=1)), tmp_path / "other.pdopt"
    (tmp_path / "link.pt").symlink_to(source)
    other.write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "never overwritten" in refusal("convert", source, tmp_path / "link.pt", "--force")
    assert "--force" in refusal("convert", source, tmp_path / "other.pdparams")
    assert "names no format" in refusal("convert", source, tmp_path / "run.onnx")

    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "disk is full" in refusal("convert", source, tmp_path / "other.pdparams", "--force")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_diff_says_what_differs_and_by_how_much(tmp_path):
    first = TorchNet().state_dict()
    second = {f"module._orig_mod.{name}": tensor.clone() for name, tensor in first.items() if name != "head.bias"}
    second["module._orig_mod.wide.weight"][0, 0] += 0.25
    second["module._orig_mod.square.bias"][1] = float("nan")
    second["module._orig_mod.head.weight"] = torch.ones(4, 3)
    torch.save(first, tmp_path / "a.pt")
    safetensors.torch.save_file(second, tmp_path / "b.safetensors")
    found = as_json(tmp_path, "diff", tmp_path / "a.pt", tmp_path / "b.safetensors")
    assert (found.status, found.verdict) == (1, "diverged")
    assert [(one["name"], one["kind"]) for one in found.differences] == [
        *[("square.bias", "non-finite"), ("head.bias", "missing")],
        *[("head.weight", "reshaped"), ("wide.weight", "changed")],
    ]
    assert found.differences[-1]["max_abs"] == pytest.approx(0.25)
    assert "wide.weight" not in ckpt("diff", tmp_path / "a.pt", tmp_path / "b.safetensors", "--tolerance", "0.3").text


@pytest.mark.parametrize(
    ("tensors", "status"),
    [
        ({"a.weight": torch.tensor([float("nan")])}, 1),
        ({"a.weight": torch.tensor([float("inf")])}, 1),
        ({"a.mask": torch.tensor([0, -float("inf")])}, 0),
        ({"a.weight": torch.ones(1), "a.graph": torch.eye(2).to_sparse()}, 2),
        ({}, 2),
    ],
)
def test_diff_gives_no_false_pass(tmp_path, tensors, status):
    torch.save(tensors, tmp_path / "a.pt")
    assert ckpt("diff", tmp_path / "a.pt", tmp_path / "a.pt").status == status


def test_diff_finds_a_square_weight_that_a_port_did_not_transpose(tmp_path):
    torch.save(TorchNet().state_dict(), tmp_path / "a.pt")
    convert(tmp_path / "a.pt", tmp_path / "b.pdparams", "--embedding", "square")
    port = load_paddle(PaddleNet(), tmp_path / "b.pdparams")
    paddle.save(port.state_dict(), str(tmp_path / "c.pdparams"))
    found = as_json(tmp_path, "diff", tmp_path / "a.pt", tmp_path / "c.pdparams")
    assert [one["name"] for one in found.differences] == ["square.weight"]


def test_diff_does_not_transpose_without_a_sign_of_paddle(tmp_path):
    tensors = {"a.weight": torch.rand(2, 2), "b.weight": torch.rand(2, 3)}
    torch.save(tensors, tmp_path / "a.pt")
    safetensors.torch.save_file({name: t.t().contiguous() for name, t in tensors.items()}, tmp_path / "b.safetensors")
    found = as_json(tmp_path, "diff", tmp_path / "a.pt", tmp_path / "b.safetensors")
    assert [one["kind"] for one in found.differences] == ["reshaped", "changed"]


def test_diff_covers_the_optimizer_and_the_rest(tmp_path):
    model, optimizer = in_torch(steps=2)
    save_torch(tmp_path / "a.pt", model, optimizer, epoch=1)
    optimizer.state[model.head.bias]["exp_avg"] += 1
    optimizer.param_groups[0]["lr"] = 0.5
    found = as_json(tmp_path, "diff", tmp_path / "a.pt", save_torch(tmp_path / "b.pt", model, optimizer, epoch=2))
    assert [one["name"] for one in found.differences] == ["head.bias/exp_avg", "optimizer: lr of group 0", "epoch"]


def test_diff_sees_through_shifted_paddle_names(tmp_path):
    for name in "ab":
        paddle.save(in_paddle(steps=2)[1].state_dict(), str(tmp_path / f"{name}.pdopt"))
    assert ckpt("diff", tmp_path / "a.pdopt", tmp_path / "b.pdopt").status == 0
    paddle.save(PaddleNet().state_dict(), str(tmp_path / "c.pdparams"))
    assert "nothing of one kind" in refusal("diff", tmp_path / "a.pdopt", tmp_path / "c.pdparams")


def test_a_scripts_own_step_count_stays_and_a_second_scheduler_is_named(tmp_path):
    model, optimizer = in_torch(steps=2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3).state_dict()
    source = save_torch(tmp_path / "a.pt", model, optimizer, global_step=8, scheduler=schedule, d_scheduler=schedule)
    assert "left out: d_scheduler\n" in convert(source, tmp_path / "b.pt")
    assert torch.load(tmp_path / "b.pt")["global_step"] == 8


def test_paddles_schedule_is_named_where_torch_cannot_take_it(tmp_path):
    prefix = save_paddle(tmp_path / "a", *in_paddle(steps=2, learning_rate=paddle.optimizer.lr.StepDecay(0.01, 3)))
    assert "left out: LR_Scheduler" in convert(prefix, tmp_path / "b.pt")


def test_an_optimizer_that_paddle_lacks_is_left_out_with_a_note(tmp_path):
    assert "NOT converted" in convert(save_torch(tmp_path / "a.pt", *in_torch("Rprop")), tmp_path / "b.pdparams")


def test_an_optimizer_beside_weights_of_no_known_layout(tmp_path):
    model = torch.nn.Conv2d(1, 2, 3, bias=False)
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.ones(1, 3, 3)).sum().backward()
    optimizer.step()
    (folder := tmp_path / "run").mkdir()
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    assert "Adam state for 1" in convert(folder, tmp_path / "b.safetensors")
