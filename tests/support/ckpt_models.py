"""One small network in both frameworks, and `samerun ckpt` called in this process."""

import json
from types import SimpleNamespace

import numpy
import paddle
import torch
from typer.testing import CliRunner

from samerun.cli import app


def ckpt(*arguments):
    done = CliRunner().invoke(app, ["ckpt", *map(str, arguments)], catch_exceptions=False)
    return SimpleNamespace(status=done.exit_code, text=done.output)


def as_json(folder, *arguments):
    done = ckpt(*arguments, "--json", folder / "result.out")
    return SimpleNamespace(**json.loads((folder / "result.out").read_text("utf-8")), **vars(done))


def convert(*arguments):
    done = ckpt("convert", *arguments)
    assert done.status == 0, done.text
    return done.text


def refusal(*arguments):
    done = ckpt(*arguments)
    assert done.status == 2, done.text
    return done.text


class TorchNet(torch.nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.conv = torch.nn.Conv2d(1, 2, 3, bias=False)
        self.norm = torch.nn.BatchNorm2d(2)
        self.wide = torch.nn.Linear(8, 4)
        self.square = torch.nn.Linear(4, 4)
        self.head = torch.nn.Linear(4, classes)

    def forward(self, x):
        return self.head(self.square(self.wide(self.norm(self.conv(x)).flatten(1)).tanh()).tanh())


class PaddleNet(paddle.nn.Layer):
    def __init__(self, conv_name=None):
        super().__init__()
        self.conv = paddle.nn.Conv2D(1, 2, 3, weight_attr=paddle.ParamAttr(name=conv_name), bias_attr=False)
        self.norm = paddle.nn.BatchNorm2D(2)
        self.wide = paddle.nn.Linear(8, 4)
        self.square = paddle.nn.Linear(4, 4)
        self.head = paddle.nn.Linear(4, 3)

    forward = TorchNet.forward


def train(model, optimizer, steps):
    """The losses of the given steps."""
    framework, make = (torch, torch.tensor) if isinstance(model, torch.nn.Module) else (paddle, paddle.to_tensor)
    losses = []
    for step in steps:
        random = numpy.random.default_rng(step)
        x, y = make(random.normal(size=(8, 1, 4, 4)).astype("float32")), make(random.integers(0, 3, 8))
        loss = framework.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad() if framework is torch else optimizer.clear_grad()
        losses.append(loss.item())
    return losses


def in_torch(kind="Adam", steps=0, seed=0, **options):
    torch.manual_seed(seed)
    model = TorchNet()
    optimizer = getattr(torch.optim, kind)(model.parameters(), **{"lr": 0.01, **options})
    train(model, optimizer, range(steps))
    return model, optimizer


def in_paddle(kind="Adam", steps=0, seed=0, conv_name=None, **options):
    paddle.seed(seed)
    model = PaddleNet(conv_name)
    optimizer = getattr(paddle.optimizer, kind)(parameters=model.parameters(), **{"learning_rate": 0.01, **options})
    train(model, optimizer, range(steps))
    return model, optimizer


def save_torch(path, model, optimizer, **more):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}, path)
    return path


def save_paddle(prefix, model, optimizer):
    paddle.save(model.state_dict(), f"{prefix}.pdparams")
    paddle.save(optimizer.state_dict(), f"{prefix}.pdopt")
    return prefix


def values(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(numpy.array_equal(first[name], second[name]) for name in first)
