"""Whatever two checkpoints hold, a difference in it is no `identical`."""

import argparse
import collections
import pickle
from pathlib import Path

import numpy
import paddle
import pytest
import torch
from ckpt_models import ckpt, convert, in_paddle, in_torch, save_paddle, save_torch

WEIGHTS = {"fc.weight": torch.ones(2, 3)}


def status(first, second):
    statuses = {ckpt("diff", *pair).status for pair in ((first, second), (second, first))}
    assert len(statuses) == 1
    return statuses.pop()


def saved(folder, *trees):
    for at, tree in enumerate(trees):
        torch.save(tree, folder / f"{at}.pt")
    return [folder / f"{at}.pt" for at in range(len(trees))]


def bundle(state, **settings):
    return {"model": WEIGHTS, "optimizer": {"state": state, "param_groups": [{"params": [0], "lr": 1, **settings}]}}


@pytest.mark.parametrize(
    "make",
    [
        lambda n: b"ab%d" % n,
        lambda n: Path(f"run{n}"),
        lambda n: numpy.array(["cat", "dog"][:: 1 - 2 * n]),
        lambda n: collections.deque([n]),
        lambda n: argparse.Namespace(betas=[0.9, n]),
        lambda n: argparse.Namespace(weights={f"class{n}": 1}),
    ],
)
def test_what_an_object_of_an_unknown_class_holds_is_compared(tmp_path, make):
    first, same, other = saved(tmp_path, *({"model": WEIGHTS, "more": make(n)} for n in (0, 0, 1)))
    assert (status(first, same), status(first, other)) == (0, 1)


@pytest.mark.parametrize("make", [lambda x: [x, x], lambda x: {"inner": x}])
def test_optimizer_state_in_lists_is_compared_and_never_dropped(tmp_path, make):
    states = ({0: {"exp_avg": torch.ones(2, 3), "more": make(torch.ones(2) * n)}} for n in (1, 1, 2))
    first, same, other = saved(tmp_path, *map(bundle, states))
    assert (status(first, same), status(first, other)) == (0, 1)
    assert "NOT converted" in ckpt("convert", first, tmp_path / "out.pt").text


def test_an_unknown_optimizer_is_not_sgd(tmp_path):
    assert status(*saved(tmp_path, bundle({0: {"exp_avg": torch.ones(2, 3)}}), bundle({}, dampening=0))) == 1


def test_state_that_only_one_side_holds(tmp_path):
    for layers in (1, 2):
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers)))
        optimizer = torch.optim.Adam(model.parameters())
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step()
        torch.save(model.state_dict(), tmp_path / f"model_{layers}.pt")
        torch.save(optimizer.state_dict(), tmp_path / f"optimizer_{layers}.pt")
    assert status(tmp_path / "optimizer_1.pt", tmp_path / "optimizer_2.pt") == 1


@pytest.mark.parametrize(
    "tree",
    [
        {"model": WEIGHTS, "loss": float("nan")},
        {"attention.in_proj_weight": torch.tensor([float("inf")])},
        {"norm.gamma": torch.tensor([float("inf")])},
    ],
)
def test_equal_values_that_are_not_finite(tmp_path, tree):
    assert status(*saved(tmp_path, tree, tree)) == 1


def test_the_verdict_does_not_depend_on_how_a_path_is_given(tmp_path):
    (folder := tmp_path / "torch").mkdir()
    torch.save({"model": WEIGHTS, "epoch": 1}, folder / "model.pt")
    torch.save({"last_epoch": 1, "base_lrs": [1]}, folder / "scheduler.pt")
    assert status(folder, *saved(tmp_path, {"model": WEIGHTS, "epoch": 2})) == 1
    prefix = save_paddle(tmp_path / "paddle/latest", *in_paddle(steps=1))
    paddle.save({"epoch": 3}, f"{prefix}.states")
    assert status(prefix.parent, prefix) == 0


def test_a_complex_parameter_has_state_like_any_other(tmp_path):
    model = torch.nn.Linear(2, 2, dtype=torch.cfloat)
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.ones(2, dtype=torch.cfloat)).abs().sum().backward()
    optimizer.step()
    assert status(path := save_torch(tmp_path / "a.pt", model, optimizer), path) == 0
    assert status(path, save_torch(tmp_path / "b.pt", *in_torch())) == 1


def test_a_key_that_several_files_hold_is_compared(tmp_path):
    same, other = saved(tmp_path, *({"model": WEIGHTS, "epoch": epoch} for epoch in (3, 4)))
    (folder := tmp_path / "folder").mkdir()
    torch.save({"model": WEIGHTS, "epoch": 3}, folder / "pytorch_model.bin")
    (folder / "trainer_state.json").write_text('{"epoch": 3, "global_step": 5}')
    assert (status(folder, same), status(folder, other)) == (0, 1)


def quantized(n):
    return torch.quantize_per_tensor(torch.full((2,), float(n)), 0.5, 0, torch.qint8)


def module_with(**attributes):
    torch.manual_seed(0)
    module = torch.nn.Linear(2, 2)
    for name, value in attributes.items():
        if name == "buffer":
            module.register_buffer(name, value, persistent=not value.is_floating_point() or value.is_sparse)
        else:
            setattr(module, name, value)
    return module


def with_more(**more):
    return {"model": WEIGHTS, "optimizer": bundle({})["optimizer"] | more}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda n: with_more(master=torch.full((2,), n)),
        lambda n: with_more(master_weights=[torch.full((2,), n)]),
        lambda n: bundle({7: {"exp_avg": torch.full((2,), n)}}),
        lambda n: bundle({0: {"scale": 1 + n * 1e-12}}),
        lambda n: {"model": WEIGHTS, "more": argparse.Namespace(packed=quantized(n))},
        lambda n: {"model": WEIGHTS, "more": torch.full((2,), n).untyped_storage()},
        lambda n: module_with(table=torch.full((2,), n)),
        lambda n: module_with(packed=(quantized(n),)),
        lambda n: module_with(buffer=torch.full((2,), n)),
    ],
)
def test_tensors_in_unusual_places(tmp_path, make):
    first, same, other = saved(tmp_path, *map(make, (1.0, 1.0, 2.0)))
    assert (status(first, same), status(first, other)) == (0, 1)


def test_a_whole_module_against_its_state_dict_and_with_a_sparse_buffer(tmp_path):
    module = module_with(table=torch.ones(2))
    assert status(*saved(tmp_path, module, module.state_dict())) == 0
    assert status(*saved(tmp_path, *(module_with(buffer=(n * torch.eye(2)).to_sparse()) for n in (1, 2)))) == 2


@pytest.mark.filterwarnings("ignore")
def test_the_constants_of_a_traced_module(tmp_path):
    for name, n in (("a", 1.0), ("b", 1.0), ("c", 2.0)):
        module = module_with(table=torch.full((2,), n))
        module.forward = lambda x, module=module: x * module.weight * module.table
        torch.jit.trace(module, torch.ones(2), check_trace=False).save(tmp_path / name)
    assert (status(tmp_path / "a", tmp_path / "b"), status(tmp_path / "a", tmp_path / "c")) == (0, 1)


def test_a_paddle_slot_of_an_unknown_name(tmp_path):
    state = in_paddle(steps=1)[1].state_dict()
    for n in (1, 2):
        paddle.save({**state, "linear_0.w_0_lookahead_0": paddle.full([2], n)}, str(tmp_path / f"{n}.pdopt"))
    assert status(tmp_path / "1.pdopt", tmp_path / "2.pdopt") == 1


def test_a_square_matrix_that_may_lie_either_way(tmp_path):
    matrix = numpy.arange(4, dtype="float32").reshape(2, 2)
    (tmp_path / "port.pdparams").write_bytes(pickle.dumps({"a.weight": matrix}))
    assert status(*saved(tmp_path, {"a.weight": torch.tensor(matrix)}), tmp_path / "port.pdparams") == 2


def test_further_weights_that_only_one_framework_holds(tmp_path):
    model, optimizer = in_torch(steps=1)
    convert(save_torch(tmp_path / "a.pt", model, optimizer), tmp_path / "port.pdparams")
    assert status(tmp_path / "a.pt", tmp_path / "port") == 0
    assert status(save_torch(tmp_path / "b.pt", model, optimizer, ema=model.state_dict()), tmp_path / "port") == 2
