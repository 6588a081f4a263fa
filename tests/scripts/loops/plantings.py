"""Healthy trainings with one NaN planted in each. It forks for each place, so the framework is imported only once."""

import copy
import importlib
import io
import multiprocessing
import sys

import numpy as np

framework = importlib.import_module(sys.argv[1])
is_torch, nn = sys.argv[1] == "torch", framework.nn
tensor = framework.tensor if is_torch else framework.to_tensor
global_shadow = {}


def plant(values):
    with framework.no_grad():
        values.detach()[(0,) * len(values.shape)] = float("nan")


class Net(nn.Module if is_torch else nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.head, self.unused = nn.Linear(3, 1), nn.Embedding(width, 8)
        self.register_buffer("counts", framework.zeros([4]))
        self.register_buffer("mask", framework.full([2], -np.inf))

    def forward(self, x, spoil=False):
        output = self.head(x)
        if spoil:
            plant(output)
        return output


def second_moment(optimizer):
    if is_torch:
        return next(iter(optimizer.state.values()))["exp_avg_sq"]
    return next(value for name, value in optimizer.state_dict().items() if "moment2" in name)


def train(place, planted_at, width):
    model = Net(width)
    adam = framework.optim.Adam if is_torch else framework.optimizer.Adam
    optimizer = adam(model.parameters()) if is_torch else adam(parameters=model.parameters())
    average = copy.deepcopy(model)
    global_shadow.update(copy.deepcopy(model.state_dict()))
    for step in range(7):
        now = place if step == planted_at else None
        x = tensor(np.random.default_rng(step).normal(size=(4, 3)).astype("float32"))
        if now == "batch":
            plant(x)
        model(x).square().mean().backward()
        optimizer.step()
        saved = copy.deepcopy(model.head.state_dict())
        targets = {
            "weight": model.unused.weight, "buffer": model.counts, "state": second_moment(optimizer),
            "average": average.unused.weight, "shadow": global_shadow["head.bias"], "saved": saved["bias"],
        }  # fmt: skip
        if now in targets:
            plant(targets[now])
        with framework.no_grad():
            model(framework.ones([4, 3]), now == "output")
        framework.save(saved, io.BytesIO())


if is_torch:
    importlib.import_module("torch._dynamo")  # once, for every optimizer below
for word in sys.argv[2:]:
    place, step, width = word.split(":")
    process = multiprocessing.get_context("fork").Process(target=train, args=(place, int(step), int(width)))
    process.start()
    process.join()
    assert process.exitcode == 0, word
