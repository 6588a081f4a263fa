"""For each known difference: torch and Paddle differ as its row says, and agree once its advice is taken."""

import numpy as np
import paddle
import paddle.nn.functional as P
import pytest
import torch
import torch.nn.functional as T
from paddle import nn as pn
from paddle import optimizer as po
from projects import ROOT
from torch import nn as tn
from torch import optim as to

from samerun.diagnose.align.known_differences import TABLE

X = np.random.default_rng(0).normal(size=(4, 4, 4, 4)).astype("float32")
LABELS = np.random.default_rng(0).integers(0, 4, (4, 4, 4))
t, p = torch.tensor, paddle.to_tensor
PROOFS = {}


def proof(function):
    """It returns torch's result, Paddle's when written alike, Paddle's as advised, and torch's if that changes too."""
    PROOFS[function.__name__.replace("_", "-")] = function
    return function


def stepped(framework, build, gradients=(1e-3, -2e-3, 1e-4), each=lambda optimizer: None):
    """How far these gradients move a weight."""
    weight = tn.Parameter(torch.ones(1)) if framework is torch else paddle.create_parameter([1], "float32")
    if framework is paddle:
        weight.set_value(paddle.ones([1]))
    optimizer = build([weight])
    for gradient in gradients:
        if gradient is not None:
            (weight * gradient).sum().backward()
        optimizer.step()
        each(optimizer)
        if framework is torch:
            optimizer.zero_grad()
        elif gradients[-1] is not None:
            optimizer.clear_grad()
    return weight - 1


def optimizers(in_torch, alike, mended, **options):
    ref = stepped(torch, in_torch, **options)
    return ref, *(stepped(paddle, lambda w, b=build: b(parameters=w), **options) for build in (alike, mended))


@proof
def attention_mask():
    ref, port, x, hide = tn.MultiheadAttention(4, 1, batch_first=True), pn.MultiHeadAttention(4, 1), X[0], np.eye(4) > 0
    weights = [*ref.in_proj_weight.chunk(3), ref.out_proj.weight]
    for layer, weight in zip((port.q_proj, port.k_proj, port.v_proj, port.out_proj), weights, strict=True):
        layer.weight.set_value(weight.detach().numpy().T.copy())
    return ref(t(x), t(x), t(x), attn_mask=t(hide))[0], port(p(x), attn_mask=p(hide)), port(p(x), attn_mask=p(~hide))


def after_a_batch(layer, x):
    layer(x)
    return layer


@proof
def batch_norm_momentum():
    ports = (after_a_batch(pn.BatchNorm2D(4, **given), p(X))._mean for given in ({"momentum": 0.1}, {}))
    return after_a_batch(tn.BatchNorm2d(4), t(X)).running_mean, *ports


@proof
def running_variance():
    port = after_a_batch(pn.BatchNorm2D(4, momentum=0.0), p(X))._variance
    return after_a_batch(tn.BatchNorm2d(4, momentum=1.0), t(X)).running_var, port, port * 64 / 63


@proof
def instance_norm():
    layers = tn.InstanceNorm2d(4), pn.InstanceNorm2D(4), pn.InstanceNorm2D(4, weight_attr=False, bias_attr=False)
    return [len(list(layer.parameters())) for layer in layers]


@proof
def recurrent_layout():
    x, layers = X[0, :3], (pn.LSTM(4, 4), pn.LSTM(4, 4, time_major=True))
    return list(tn.LSTM(4, 4)(t(x))[1][0].shape), *(list(layer(p(x))[1][0].shape) for layer in layers)


@proof
def padding_row():
    table, ids = X[0, 0], np.arange(4)
    port, zeroed = P.embedding(p(ids), p(table), padding_idx=0), table * (ids > 0)[:, None]
    return T.embedding(t(ids), t(table), 0), port, port, T.embedding(t(ids), t(zeroed), 0)


@proof
def average_pooling():
    return T.avg_pool2d(t(X), 3, 1, 1), P.avg_pool2d(p(X), 3, 1, 1), P.avg_pool2d(p(X), 3, 1, 1, exclusive=False)


@proof
def resize():
    ports = (P.interpolate(p(X), [7, 7], mode="bilinear", **given) for given in ({"align_mode": 1}, {}))
    return T.interpolate(t(X), [7, 7], mode="bilinear"), *ports


@proof
def class_axis():
    ports = P.cross_entropy(p(X), p(LABELS)), P.cross_entropy(p(X), p(LABELS), axis=1)
    return T.cross_entropy(t(X), t(LABELS)), *ports


@proof
def ignore_index():
    x, labels = X[0, 0], np.array([0, -100, 2, 1])
    ports = P.cross_entropy(p(x), p(labels)), P.cross_entropy(p(x), p(labels), reduction="sum") / 3
    return T.cross_entropy(t(x), t(labels)), *ports


@proof
def softmax_axis():
    with pytest.warns(UserWarning, match="Implicit dimension"):
        return T.softmax(t(X)), P.softmax(p(X)), P.softmax(p(X), 1)


@proof
def pad_order():
    return T.pad(t(X[0, 0]), [1, 0, 0, 1]), P.pad(p(X[0, 0]), [1, 0, 0, 1]), P.pad(p(X[0, 0]), [0, 1, 1, 0])


@proof
def split():
    x = np.arange(6)
    return len(torch.split(t(x), 2)), len(paddle.split(p(x), 2)), len(paddle.split(p(x), [2, 2, 2]))


@proof
def median():
    return t(X).median(), p(X).median(), paddle.median(p(X), mode="min")


@proof
def smooth_l1():
    ports = (P.smooth_l1_loss(p(X[0]), p(X[1]), delta=0.5, **given) for given in ({}, {"is_huber": False}))
    return T.smooth_l1_loss(t(X[0]), t(X[1]), beta=0.5), *ports


@proof
def ties():
    picked, shared = (torch.ones(2, requires_grad=True) for _ in range(2))
    port = p([1.0, 1.0], stop_gradient=False)
    picked.max(0).values.backward()
    shared.amax(0).backward()
    port.max(0).backward()
    return picked.grad, port.grad, port.grad, shared.grad


@proof
def to_tensor():
    ref, port = torch.ones(1, requires_grad=True) * 2, p([1.0], stop_gradient=False) * 2
    return torch.as_tensor(ref).requires_grad, not p(port).stop_gradient, not port.astype("float64").stop_gradient


@proof
def clearing():
    def port(**given):
        return stepped(paddle, lambda w: po.Momentum(1.0, 0.9, w), (1.0, None), lambda each: each.clear_grad(**given))

    return stepped(torch, lambda w: to.SGD(w, 1.0, 0.9), (1.0, None)), port(), port(set_to_zero=False)


@proof
def group_rate():
    def port(rate):
        return stepped(paddle, lambda w: po.SGD(4.0, [{"params": w, "learning_rate": rate}]))

    return stepped(torch, lambda w: to.SGD([{"params": w, "lr": 2.0}], 4.0)), port(2.0), port(0.5)


def halving(in_torch, in_paddle):
    """`in_paddle` gets the scheduler and the weights."""
    schedulers, rate = [], po.lr.StepDecay(1.0, 1, 0.5)

    def build(weights):
        schedulers.append(to.lr_scheduler.StepLR(optimizer := in_torch(weights), 1, 0.5))
        return optimizer

    ref = stepped(torch, build, each=lambda _: schedulers[0].step())
    return ref, stepped(paddle, lambda w: in_paddle(rate, w), each=lambda _: rate.step())


@proof
def scheduler():
    ref, ignored = halving(lambda w: to.SGD(w, 1.0), lambda rate, w: po.SGD(1.0, w))
    return ref, ignored, halving(lambda w: to.SGD(w, 1.0), po.SGD)[1]


@proof
def clipping():
    ref, weights = [tn.Parameter(torch.ones(1)) for _ in range(2)], [paddle.create_parameter([1], "float32")] * 2
    ref[0].grad, ref[1].grad = t([3.0]), t([4.0])
    tn.utils.clip_grad_norm_(ref, 1.0)
    pairs = list(zip(weights, (p([3.0]), p([4.0])), strict=True))
    return ref[0].grad, pn.ClipGradByNorm(1.0)(pairs)[0][1], pn.ClipGradByGlobalNorm(1.0)(pairs)[0][1]


@proof
def rmsprop():
    ports = (lambda **w: po.RMSProp(0.1, **w)), lambda **w: po.RMSProp(0.1, 0.99, 1e-16, **w)
    return optimizers(lambda w: to.RMSprop(w, 0.1), *ports, gradients=(0.1, 0.2))


@proof
def rmsprop_momentum():
    def in_torch(weights):
        return to.RMSprop(weights, 1.0, eps=1e-12, momentum=0.9)

    def in_paddle(rate, weights):
        return po.RMSProp(rate, 0.99, 1e-24, 0.9, parameters=weights)

    return *halving(in_torch, in_paddle), stepped(paddle, lambda w: in_paddle(1.0, w)), stepped(torch, in_torch)


@proof
def sparse_adam():
    def trained(table, optimizer, tensor):
        for rows in ([0, 1], [1]):
            (table(tensor(rows)) ** 2).sum().backward()
            optimizer.step()
            (optimizer.zero_grad if tensor is t else optimizer.clear_grad)()
        return table.weight

    def ref(optimizer, sparse):
        table = tn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=sparse)
        return trained(table, optimizer(table.parameters(), 0.1), t)

    def port(sparse, **more):
        table = pn.Embedding(3, 1, sparse=sparse, weight_attr=pn.initializer.Constant(1))
        return trained(table, po.Adam(0.1, parameters=table.parameters(), **more), p)

    # Row 0 is looked up in the first step only. Adam moves it by the rate, and the second step's correction by less.
    assert port(True, lazy_mode=True)[0].item() == pytest.approx(1 - 0.1 * (0.1 / 0.19) * 1.999**0.5, abs=1e-4)
    return ref(to.SparseAdam, True), port(True), port(False), ref(to.Adam, False)


@proof
def adagrad():
    ports = (lambda **w: po.Adagrad(0.1, **w)), lambda **w: po.Adagrad(0.1, 1e-10, **w)
    return optimizers(lambda w: to.Adagrad(w, 0.1), *ports, gradients=(1e-5,))


@proof
def adadelta():
    return optimizers(to.Adadelta, po.Adadelta, lambda **w: po.Adadelta(1.0, rho=0.9, **w), gradients=(0.1, 0.2))


@proof
def adamax():
    return optimizers(to.Adamax, po.Adamax, lambda **w: po.Adamax(0.002, **w), gradients=(0.1, 0.2))


def agree(first, second):
    first, second = (np.array(each.tolist() if hasattr(each, "tolist") else each, float) for each in (first, second))
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("key", TABLE)
def test_the_row_holds(key):
    torch.manual_seed(0)
    ref, alike, mended, *other_ref = PROOFS[key]()
    assert not agree(ref, alike)
    assert agree(other_ref[0] if other_ref else ref, mended)


def test_the_page_shows_the_table():
    page = (ROOT / "docs/torch-and-paddle.md").read_text("utf-8")
    rows = [line for line in page.splitlines() if line.startswith("| ")][1:]
    assert rows == [f"| {row.topic} | {row.torch} | {row.paddle} | {row.match} |" for row in TABLE.values()]
