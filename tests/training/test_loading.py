import copy

import numpy
import paddle
import pytest
import safetensors.torch
import torch
from ckpt_models import PaddleNet, TorchNet, in_paddle, in_torch, same, save_paddle, save_torch, train, values

from samerun.errors import CheckpointError
from samerun.training.loading import load_checkpoint, warm_start

NEXT = range(5, 15)
BUILD = {"torch": in_torch, "paddle": in_paddle}


def save(folder, model, optimizer):
    if isinstance(model, torch.nn.Module):
        return save_torch(folder / "run.pt", model, optimizer)
    return save_paddle(folder / "run", model, optimizer)


def refused(path, model, optimizer, words):
    weights, keys = values(model), optimizer and repr(optimizer.state_dict())
    with pytest.raises(CheckpointError, match=words):
        load_checkpoint(path, model, optimizer)
    assert same(values(model), weights)
    assert (optimizer and repr(optimizer.state_dict())) == keys


@pytest.mark.parametrize("stepped", [0, 2])
@pytest.mark.parametrize("target", BUILD)
@pytest.mark.parametrize("source", BUILD)
def test_a_run_continues(tmp_path, source, target, stepped):
    model, optimizer = BUILD[source](steps=5)
    other, other_optimizer = BUILD[target](steps=stepped, seed=1)
    loaded = load_checkpoint(str(save(tmp_path, model, optimizer)), other, other_optimizer)
    assert (loaded.step, loaded.skipped, loaded.drawn) == (5, {}, ())
    expected = train(model, optimizer, NEXT)
    assert train(other, other_optimizer, NEXT) == (expected if source == target else pytest.approx(expected, abs=1e-5))


def test_a_second_paddle_optimizer_and_its_scheduler(tmp_path):
    def schedule():
        return paddle.optimizer.lr.LinearWarmup(paddle.optimizer.lr.CosineAnnealingDecay(0.1, 20), 2, 0.0, 0.1)

    rate, other_rate = schedule(), schedule()
    model, optimizer = in_paddle("Momentum", 5, learning_rate=rate)
    for _ in range(5):
        rate.step()
    other, _ = in_paddle("Momentum", 1, seed=1)
    second = paddle.optimizer.Momentum(other_rate, parameters=other.parameters())
    refused(save(tmp_path / "fixed", *in_paddle("Momentum", 1)), other, second, "no scheduler was saved")
    load_checkpoint(save(tmp_path, model, optimizer).with_suffix(".pdparams"), other, second)
    assert train(other, second, NEXT) == train(model, optimizer, NEXT)
    assert other_rate.state_dict() == rate.state_dict()


def test_a_paddle_optimizer_without_its_weights_has_its_names_repaired(tmp_path):
    model, optimizer = in_paddle(steps=5)
    paddle.save(optimizer.state_dict(), str(tmp_path / "alone.pdopt"))
    other, other_optimizer = in_paddle()
    other.set_state_dict(model.state_dict())
    assert "no weights" in load_checkpoint(tmp_path / "alone.pdopt", other, other_optimizer).describe()
    assert train(other, other_optimizer, NEXT) == train(model, optimizer, NEXT)


def test_paddles_master_weights_are_restored(tmp_path):
    def build():
        model = paddle.nn.Linear(3, 2)
        model.to(dtype="float16")
        return model, paddle.optimizer.Momentum(0.1, parameters=model.parameters(), multi_precision=True)

    model, _ = build()
    name, master = model.weight.name, paddle.rand([3, 2])
    paddle.save(model.state_dict(), str(tmp_path / "run.pdparams"))
    state = {f"{name}_fp32_master_0_velocity_0": paddle.ones([3, 2]), "master_weights": {name: master}}
    paddle.save(state, str(tmp_path / "run.pdopt"))
    other, optimizer = build()
    load_checkpoint(tmp_path / "run", other, optimizer)
    assert optimizer.state_dict()["master_weights"][other.weight.name].tolist() == master.tolist()
    assert optimizer.state_dict()[f"{other.weight.name}_fp32_master_0_velocity_0"].sum() == 6


def test_a_torch_schedule_is_handed_back(tmp_path):
    model, optimizer = in_torch(steps=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.step()
    scheduler.step()
    save_torch(tmp_path / "run.pt", model, optimizer, scheduler=scheduler.state_dict(), epoch=3)
    other, other_optimizer = in_torch()
    loaded = load_checkpoint(tmp_path / "run.pt", other, other_optimizer)
    assert (loaded.scheduler, loaded.epoch) == (scheduler.state_dict(), 3)
    assert other_optimizer.param_groups[0]["lr"] == 0.005


def pair(framework, order):
    base = torch.nn.Module if framework is torch else paddle.nn.Layer

    class Pair(base):
        def __init__(self):
            super().__init__()
            for name in order:
                setattr(self, name, framework.nn.Linear(16, 16))

        def forward(self, x):
            return self.b(self.a(x.flatten(1)).tanh())

    model = Pair()
    if framework is torch:
        return model, torch.optim.Adam(model.parameters(), 0.01)
    return model, paddle.optimizer.Adam(0.01, parameters=model.parameters())


@pytest.mark.parametrize("framework", [torch, paddle])
def test_layers_built_in_another_order_keep_their_own_moments(tmp_path, framework):
    with paddle.utils.unique_name.guard():
        model, optimizer = pair(framework, "ab")
        train(model, optimizer, range(5))
    with paddle.utils.unique_name.guard():
        other, other_optimizer = pair(framework, "ba")
        load_checkpoint(save(tmp_path, model, optimizer), other, other_optimizer)
        assert train(other, other_optimizer, NEXT) == train(model, optimizer, NEXT)


def test_an_optimizer_in_its_own_order_needs_saved_names(tmp_path):
    model, optimizer = pair(torch, "ab")
    other, _ = pair(torch, "ab")
    turned = torch.optim.Adam([*other.b.parameters(), *other.a.parameters()], 0.01)
    train(model, optimizer, range(5))
    refused(save(tmp_path, model, optimizer), other, turned, "another order")
    optimizer = torch.optim.Adam(model.named_parameters(), 0.01)
    train(model, optimizer, range(5))
    load_checkpoint(save(tmp_path, model, optimizer), other, turned)
    assert train(other, turned, NEXT) == train(model, optimizer, NEXT)


def test_frozen_layers_and_groups(tmp_path):
    def build(seed):
        model, _ = in_torch(seed=seed)
        model.wide.requires_grad_(False)
        groups = [{"params": model.head.parameters(), "lr": 0.1}, {"params": model.square.parameters()}]
        return model, torch.optim.Adam(groups, 0.01)

    (model, optimizer), (other, other_optimizer) = build(0), build(1)
    train(model, optimizer, range(5))
    load_checkpoint(save(tmp_path, model, optimizer), other, other_optimizer)
    assert train(other, other_optimizer, NEXT) == train(model, optimizer, NEXT)
    refused(tmp_path / "run.pt", *in_torch(), "different settings")
    refused(save(tmp_path, *in_torch(steps=1)), other, other_optimizer, "does not train")


@pytest.mark.parametrize(
    ("source", "held", "target", "wanted", "words"),
    [
        ("paddle", "RMSProp", "paddle", "Adam", r"run\.pdopt holds RMSProp state, but the optimizer is Adam\. To cont"),
        ("paddle", "SGD", "paddle", "Adam", "holds SGD state"),
        ("paddle", "Adamax", "paddle", "Adagrad", "holds Adamax state"),
        ("paddle", "Adam", "torch", "SGD", "holds Adam state, but the optimizer is SGD"),
        ("torch", "RMSprop", "torch", "Adam", "holds RMSProp state"),
        ("torch", "AdamW", "torch", "Adam", "holds AdamW state, but the optimizer is Adam"),
        ("torch", "Adam", "paddle", "AdamW", "holds Adam state, but the optimizer is AdamW"),
        ("torch", "Adam", "torch", "NAdam", "needs mu_product"),
        ("paddle", "Adam", "paddle", "NAdam", "needs"),
    ],
)
def test_the_wrong_optimizer_is_refused(tmp_path, source, held, target, wanted, words):
    if {held, wanted} == {"Adam", "AdamW"} and "decoupled_weight_decay" not in in_torch()[1].defaults:
        pytest.skip("the files of an older torch do not tell Adam from AdamW")
    refused(save(tmp_path, *BUILD[source](held, 2)), *BUILD[target](wanted, seed=1), words)


@pytest.mark.parametrize("target", [lambda: in_torch(betas=(0.9, 0.98)), lambda: in_paddle(beta2=0.98)])
def test_other_betas_are_refused(tmp_path, target):
    refused(save(tmp_path, *in_paddle(steps=2)), *target(), "betas")


def test_a_partial_fit_loads_nothing(tmp_path):
    path = save(tmp_path, *in_torch(steps=1))
    refused(path, TorchNet(classes=5), None, r"head.weight: it is \[3, 4\], and the model's is \[5, 4\]")
    model = TorchNet()
    model.extra = torch.nn.Linear(1, 1)
    refused(path, model, None, "nothing for extra.weight, extra.bias")
    torch.save(TorchNet().state_dict(), tmp_path / "weights.pt")
    refused(tmp_path / "weights.pt", *in_torch(), "no optimizer state")


def test_a_damaged_optimizer_stops_a_resume_but_not_a_warm_start(tmp_path):
    prefix = save(tmp_path, *in_paddle(steps=1))
    prefix.with_suffix(".pdopt").write_bytes(prefix.with_suffix(".pdopt").read_bytes()[:-9])
    refused(prefix, *in_paddle(seed=1), "truncated")
    refused(prefix.with_suffix(".pdparams"), *in_paddle(seed=1), "truncated")
    assert not warm_start(prefix, PaddleNet()).drawn


def language_model(base, head=None):
    body = torch.nn.ModuleDict(
        {"words": torch.nn.Embedding(4, 4), "LayerNorm": torch.nn.LayerNorm(4), "dense": torch.nn.Linear(4, 4, False)}
    )
    torch.nn.init.normal_(body.LayerNorm.weight)
    if base is None:
        return body
    model = torch.nn.ModuleDict({base: body, "decoder": torch.nn.Linear(4, 4)})
    model.decoder.weight = body.words.weight
    if head:
        model["classifier"] = torch.nn.Linear(4, head)
    return model


def test_warm_start_through_prefixes_old_names_and_ties(tmp_path):
    source, model = language_model("bert", head=2), language_model("nezha", head=3)
    old = {
        "module." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): t
        for name, t in source.state_dict().items()
        if name != "decoder.weight"
    }
    safetensors.torch.save_file({**old, "module.pooler.bias": torch.ones(1)}, tmp_path / "model.safetensors")
    loaded = warm_start(tmp_path, model)
    assert same(values(model.nezha), values(source.bert))
    assert same(values(model.decoder), values(source.decoder))
    assert loaded.drawn == ("classifier.weight", "classifier.bias")
    assert loaded.describe().splitlines()[2:] == [
        "  skipped (it is [2, 4], and the model's is [3, 4]): module.classifier.weight",
        "  skipped (it is [2], and the model's is [3]): module.classifier.bias",
        "  skipped (the model has no such tensor): module.pooler.bias",
        "  newly drawn: classifier.weight, classifier.bias",
        "  note: the prefix bert. was read as nezha.",
    ]


@pytest.mark.parametrize(("saved_as", "built_as"), [("bert", None), (None, "bert")])
def test_warm_start_with_a_prefix_on_one_side(tmp_path, saved_as, built_as):
    source, model = language_model(saved_as), language_model(built_as)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    warm_start(tmp_path / "w.pt", model)
    assert same(values(getattr(model, "bert", model)), values(getattr(source, "bert", source)))


def test_an_untied_head_does_not_overwrite_the_embedding(tmp_path):
    source, model = language_model("bert"), language_model("bert")
    source.decoder.weight = torch.nn.Parameter(torch.zeros(4, 4))
    torch.save(source.state_dict(), tmp_path / "w.pt")
    refused(tmp_path / "w.pt", model, None, "ties it to bert.words.weight")
    assert list(warm_start(tmp_path / "w.pt", model).skipped) == ["decoder.weight"]
    assert torch.equal(model.bert.words.weight, source.bert.words.weight)


def test_the_live_model_tells_a_square_linear_from_an_embedding(tmp_path):
    source = language_model(None).bfloat16()
    torch.save(source.state_dict(), tmp_path / "w.pt")
    model = paddle.nn.LayerDict({"words": paddle.nn.Embedding(4, 4), "dense": paddle.nn.Linear(4, 4, bias_attr=False)})
    warm_start(tmp_path / "w.pt", model)
    expected = values(source.float())
    assert same(values(model), {"words.weight": expected["words.weight"], "dense.weight": expected["dense.weight"].T})


def test_a_static_graphs_folder_is_matched_by_internal_names(tmp_path):
    weight = paddle.rand([2, 1, 3, 3])
    paddle.save(weight, str(tmp_path / "old" / "stem_weights"), use_binary_format=True)
    model = PaddleNet("stem_weights")
    assert warm_start(tmp_path / "old", model).loaded == ("conv.weight",)
    assert numpy.array_equal(model.conv.weight.numpy(), weight.numpy())


def test_matching_nothing_is_an_error(tmp_path):
    torch.save({"other.weight": torch.ones(3, 4), "other.bias": torch.ones(3)}, tmp_path / "w.pt")
    with pytest.raises(CheckpointError, match=r"nothing in .* fits the model"):
        warm_start(tmp_path / "w.pt", TorchNet())


def test_two_models_that_fit_equally_are_not_chosen_between(tmp_path):
    model = TorchNet()
    torch.save({"student": model.state_dict(), "teacher": copy.deepcopy(model).state_dict()}, tmp_path / "w.pt")
    with pytest.raises(CheckpointError, match=r"equally well .*student.*teacher"):
        warm_start(tmp_path / "w.pt", model)
